"""Following a penalty along a Newton step, where it departs from its quadratic model.

That reads no data, so it is far cheaper than a trial.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from .._core.control import select, while_loop
from .._objective import Objective, Point, Survey
from .._penalties import Penalty, Scalar, Theta

_LOOK_AHEAD = 4  # Steps that a penalty's curvature must last for its model to be trusted.
_LEAST_HOLD = 1e-4  # Of a column's own curvature: what is left beside a correlation of 0.9999.
_SLOPE_ROUNDINGS = 16  # By which a penalty's slope may miss its forecast.
_LEAST_SQUARE = 1e-6  # Stands in for an empty column's mean square.
_VANISHED, _MOST_BISECTIONS = 10, 40  # A line search ends once the slope is this much smaller.


def beyond_the_model(objective: Objective, survey: Survey, point: Point, step: Theta) -> Scalar:
    """What may be gained where a penalty's curvature fades within a few steps, as |w|'s does."""
    penalty, theta = objective.penalty, point.theta
    ahead, slope = theta + _LOOK_AHEAD * step, penalty.smooth_gradient(theta)
    forecast, found = penalty.curve(theta, ahead - theta), penalty.smooth_gradient(ahead) - slope
    rounding = jnp.abs(slope) + jnp.abs(penalty.stiffness(theta) * theta)
    shortfall = jnp.abs(forecast) / 2 - jnp.sign(forecast) * found
    shortfall = jnp.maximum(shortfall - _SLOPE_ROUNDINGS * jnp.finfo(theta.dtype).eps * rounding, 0)
    # Only the loss and the ridge then hold a coefficient, and correlated columns hardly do.
    held = _LEAST_HOLD * point.size * jnp.maximum(survey.squares, _LEAST_SQUARE) + penalty.l2
    return (shortfall * shortfall / held).sum()


def best_length(
    penalty: Penalty, theta: Theta, step: Theta, decrement: Scalar, enabled: Bool[Array, ""]
) -> Scalar:
    """Where the loss's model and the true penalty are least, if that is before the step's end.

    Backtracking would only ever approach the narrow bend of a rounded |w|. This lands in it.
    """
    at_start, forecast = penalty.smooth_gradient(theta), penalty.curve(theta, step)

    def slope(length: Array) -> Scalar:
        excess = penalty.smooth_gradient(theta + length * step) - at_start - length * forecast
        return (length - 1) * decrement + (excess * step).sum()

    return first_zero(slope, step.dtype, enabled)[0]


def first_zero(
    slope: Callable[[Array], Array], dtype: DTypeLike, enabled: Bool[Array, ""]
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """A length up to one at which a rising `slope` has all but vanished, and the slope at one.

    It errs past a kink, not short of it, so that the next step sees the new face.
    """

    def unfinished(state: tuple) -> Array:
        _, _, at_upper, count = state
        is_steep = ~(at_upper <= -at_start / _VANISHED)  # It is NaN beyond a barrier.
        return enabled & (at_start < 0) & is_steep & (count < _MOST_BISECTIONS)

    def bisect(state: tuple) -> tuple:
        lower, upper, at_upper, count = state
        at_middle = slope(middle := (lower + upper) / 2)
        halves = (middle, upper, at_upper), (lower, middle, at_middle)
        return *select(at_middle < 0, *halves), count + 1

    at_start, at_end = jax.vmap(slope)(jnp.array([0, 1], dtype))
    start = jnp.zeros_like(at_end), jnp.ones_like(at_end), at_end, jnp.int32(0)
    return while_loop(unfinished, bisect, start, enabled)[1], at_end
