"""What a solve by products cannot resolve: columns that are collinear on a few enormous rows.

Those rows fill the Hessian's diagonal and the gradient's digits, so they *swamp* the typical rows,
which alone curve such a direction. The damping would pass it off as an exact dependence.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from .._core.exact import rough_root
from .._core.kernels import in_turn
from .._core.tolerances import tolerances
from .._objective import Point, Survey
from .._penalties import Theta
from .hessian import Hessian

_ABSORBED = 16  # A sum that holds enormous terms drops small ones whole, and not at random.
_ALONE = 0.9  # A column with this share of all the mean squares dwarfs the others.
_GOLDEN = (5**0.5 - 1) / 2  # The fractions of its multiples keep neighbours far apart.


class Swamping(NamedTuple):
    """
    Attributes:
        rounding: the gradient's, squared.
        is_swamped: whether a slope lost in it could gain the tolerance on the typical rows.
        is_suspect: whether a swamped column may be collinear with another.
    """

    rounding: Theta
    is_swamped: Bool[Array, "*k p"]
    is_suspect: Bool[Array, "*k p"]

    def probe(self) -> Theta:
        """An uneven slope the size of the rounding. A flat direction makes it a long step.

        Columns with the same enormous entries round alike, so nothing else would show one.
        """
        slope = rough_root(self.rounding)
        for index in np.indices(slope.shape, sparse=True):
            slope *= (2 * ((index + 1) * _GOLDEN % 1)).astype(slope.dtype)
        return jnp.where(self.is_suspect, slope, 0)


def swamping_of(hessian: Hessian, survey: Survey, point: Point) -> Swamping:
    penalty, limits = hessian.objective.penalty, tolerances(point.theta.dtype)
    # No row has more slope than loss, so the rounding fades with the objective.
    rounding = (4 * limits.eps) ** 2 * jnp.minimum(survey.concentration, point.size)
    rounding *= hessian.diagonal
    held = point.size * jnp.abs(penalty.stiffness(hessian.theta))
    if penalty.l1 is not None:  # As a ridge that matches it at the largest weight that it allows.
        held += penalty.l1**2
    # A typical entry is one in the solver's units, or in the user's if that is more.
    unit = jnp.minimum(in_turn(hessian.objective.design.frame.scale, point.theta), 1) ** 2
    held = point.size * point.variance[..., None] + held * unit
    is_swamped = _ABSORBED * rounding * unit > limits.default_tol * held
    is_swamped &= hessian.diagonal > limits.negligible_loss  # Not so an absent class.
    # It takes two columns to be collinear, and the less swamped curves their difference. So a
    # column that dwarfs all the others need not be probed.
    has_rival = survey.squares < _ALONE * survey.total_square
    return Swamping(rounding, is_swamped, is_swamped & has_rival)
