"""What a solve by products cannot resolve: columns that are collinear on a few enormous rows.

Those rows fill the Hessian's diagonal and the gradient's digits, so they *swamp* the typical rows,
which alone curve such a direction. The damping would pass it off as an exact dependence.
"""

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


def rounding_of(hessian: Hessian, survey: Survey, point: Point) -> Theta:
    """The gradient's, squared. No row has more slope than loss, so it fades with the objective."""
    eps = tolerances(point.theta.dtype).eps
    return (4 * eps) ** 2 * jnp.minimum(survey.concentration, point.size) * hessian.diagonal


def is_swamped(hessian: Hessian, survey: Survey, point: Point) -> Bool[Array, "*k p"]:
    """Whether a slope lost in that rounding could gain the tolerance on the typical rows."""
    penalty, limits = hessian.objective.penalty, tolerances(point.theta.dtype)
    held = point.size * jnp.abs(penalty.stiffness(hessian.theta))
    if penalty.l1 is not None:  # As a ridge that matches it at the largest weight that it allows.
        held += penalty.l1**2
    # A typical entry is one in the solver's units, or in the user's if that is more.
    unit = jnp.minimum(in_turn(hessian.objective.design.frame.scale, point.theta), 1) ** 2
    held = point.size * point.variance[..., None] + held * unit
    is_lost = _ABSORBED * rounding_of(hessian, survey, point) * unit > limits.default_tol * held
    return is_lost & (hessian.diagonal > limits.negligible_loss)  # Not so an absent class.


def is_suspect(hessian: Hessian, survey: Survey, point: Point) -> Bool[Array, "*k p"]:
    """It takes two columns to be collinear, and the less swamped curves their difference.

    So a column that dwarfs all the others need not be probed.
    """
    return is_swamped(hessian, survey, point) & (survey.squares < _ALONE * survey.total_square)


def probe(hessian: Hessian, survey: Survey, point: Point) -> Theta:
    """An uneven slope the size of the gradient's rounding. A flat direction makes it a long step.

    Columns with the same enormous entries round alike, so nothing else would show one.
    """
    slope = rough_root(rounding_of(hessian, survey, point))
    for index in np.indices(slope.shape, sparse=True):
        slope *= (2 * ((index + 1) * _GOLDEN % 1)).astype(slope.dtype)
    return jnp.where(is_suspect(hessian, survey, point), slope, 0)
