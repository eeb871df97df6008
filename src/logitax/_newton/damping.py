"""What the damping of a solve by products may hide. It keeps rounding from making long steps."""

import jax.numpy as jnp
from jaxtyping import Array, Bool

from .._core.tolerances import tolerances
from .._core.transforms import totals
from .._objective import Survey
from .._penalties import Scalar, Theta
from .hessian import Hessian


def noise_variance(survey: Survey) -> Scalar:
    """The square of a few times the rounding in a gradient, over the Hessian's diagonal."""
    return (4 * jnp.finfo(survey.squares.dtype).eps) ** 2 * survey.concentration


def _is_bare(hessian: Hessian) -> Bool[Array, "*k p"]:
    """The coefficients in which the penalty has less curvature than the damping."""
    return hessian.objective.penalty.stiffness(hessian.theta) < hessian.damping * hessian.diagonal


def weakly_held(hessian: Hessian) -> Bool[Array, "*k p"]:
    """The bare coefficients on which a penalty may still pull."""
    penalty, is_bare = hessian.objective.penalty, _is_bare(hessian)
    return is_bare & (penalty.stiffness(hessian.theta) > 0) if penalty.is_smooth else is_bare


def held_back(
    hessian: Hessian, survey: Survey, step: Theta, decrement: Scalar, slope: Scalar
) -> tuple[Bool[Array, ""], Scalar]:
    """Whether the damping, and not the Hessian, limits a step whose slope is more than rounding.

    Along exactly collinear columns the damping limits every step, but the rows show no slope.
    A weak penalty may have one that rounding hides. So the second result is what the slope that
    the damping leaves would gain, if it held until the coefficients were gone.
    """
    damping, limits = hessian.damping, tolerances(step.dtype)
    length, at_stake = totals(
        _is_bare(hessian) * hessian.diagonal * hessian.objective.loss.balance(step) ** 2,
        weakly_held(hessian) * damping * hessian.diagonal * jnp.abs(step * hessian.theta),
    )
    held = jnp.minimum(damping * length, slope)
    # The barrier's rows each weigh one, so its sums are not means.
    is_barrier = hessian.objective.loss.is_barrier
    rows = 1 if is_barrier is None else jnp.where(is_barrier, 1 / survey.concentration, 1)
    is_real = (held > decrement / 100) & (held * held > noise_variance(survey) * rows * length)
    return is_real | ((damping < limits.curvature_floor) & (held > decrement / 4)), at_stake
