"""What a solve by products cannot see: columns that are collinear on a few enormous rows alone.

Those rows fill the Hessian's diagonal and the gradient's digits, but only the typical rows and the
penalty curve such a direction. A slope along it gains far more than the diagonal says.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool

from .._core.arrays import fixed_noise
from .._core.exact import rough_reciprocal, rough_root
from .._core.kernels import in_turn
from .._core.tolerances import tolerances
from .._objective import Point, Survey
from .._penalties import Scalar, Theta
from .hessian import Hessian

_ALONE = 0.9  # A column with this share of all the mean squares dwarfs the others.


class Swamping(NamedTuple):
    """
    Attributes:
        ratio: each column's curvature, over what its typical entries and the penalty would give it.
            It takes two columns to be collinear, so it is zero for one that dwarfs all the others.
        noise: the square of the gradient's rounding, over the Hessian's diagonal.
        matters: whether that rounding could hide the default tolerance, in such a column too.
    """

    ratio: Theta
    noise: Scalar
    matters: Bool[Array, "*k p"]

    @staticmethod
    def of(hessian: Hessian, survey: Survey, point: Point) -> "Swamping":
        objective, limits = hessian.objective, tolerances(point.theta.dtype)
        held, l1 = jnp.abs(objective.penalty.stiffness(hessian.theta)), objective.penalty.l1
        if l1 is not None:  # As a ridge that matches it at the largest weight that it allows.
            held += l1 * l1 * rough_reciprocal(point.size)
        # A typical entry is one in the solver's units, or in the user's if that is more.
        unit = jnp.minimum(in_turn(objective.design.frame.scale, point.theta), 1) ** 2
        ratio = hessian.diagonal * unit * rough_reciprocal(point.variance[..., None] + held * unit)
        # No row has more slope than loss, so the rounding is less once all of them have faded.
        noise = (4 * limits.eps) ** 2 * jnp.minimum(survey.concentration, point.size)
        matters = noise * ratio > limits.default_tol * point.size
        is_alone = survey.squares > _ALONE * survey.total_square
        return Swamping(jnp.where(is_alone, 0, ratio), noise, matters)

    def probe(self, diagonal: Theta) -> Theta:
        """A slope of the size that rounding may have taken from the gradient, where that matters.

        Columns with the same enormous entries round alike, so nothing else would show a solve that
        they are collinear. Where they are not, it changes the step no more than rounding does.
        """
        pattern = fixed_noise(diagonal.shape, diagonal.dtype)
        return jnp.where(self.matters, pattern * rough_root(self.noise * diagonal), 0)
