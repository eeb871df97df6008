"""The shift of all of a softmax's classes, found from the penalty alone.

The loss does not see it. On a column of large numbers the penalty's curvature is so far below the
loss's that a solve for both would miss the shift, or magnify its rounding. In the user's own
coordinates, and without the loss, it is well scaled.
"""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._core.arrays import fixed_noise
from .._core.devices import vary_like
from .._core.tolerances import tolerances
from .._newton import Face, conjugate_gradients
from .._objective import Objective
from .._penalties import Theta

Columns = Bool[Array, " p"]

_ROUNDINGS = 16  # Of a penalty's slope, summed over the classes.


def has_own_shift(objective: Objective) -> bool:
    """The elastic net's is known. A posterior holds it firmly, and in coordinates of its own."""
    loss, penalty = objective.loss, objective.penalty
    if any(term.reaches_bias and not term.is_diagonal for term in penalty.smooth):
        return False
    return bool(loss.by_class) and loss.is_log_loss and not penalty.is_elastic_net


def free_columns(objective: Objective, theta: Theta, face: Face | None) -> Columns:
    """Those whose shift the kinked part does not hold, or holds by under half of the digits."""
    if face is None:
        kinkless = objective.penalty.active(0 * theta)
        return jnp.ones(theta.shape[-1], bool) if kinkless is None else kinkless.all(0)
    pattern = 1 + fixed_noise(theta.shape[-1:], theta.dtype) / 2
    probe = _in_each_class(objective, theta, pattern) / jnp.sqrt(face.steps)
    held = jnp.abs(face.jacobian(objective.penalty)(probe) - probe)
    return (held <= tolerances(theta.dtype).eps ** 0.5 * probe).all(0)


def without_shift(objective: Objective, change: Theta, free: Columns) -> Theta:
    shift = objective.loss.without_absent(change - objective.loss.balance(change))
    return change - free * shift


def of_least_penalty(objective: Objective, theta: Theta, face: Face | None) -> Theta:
    """`theta` after a Newton step along the shift, which stops at any bound."""
    free, penalty = free_columns(objective, theta, face), objective.penalty
    if face is not None:  # A proximal term shows no slope that weak, but most treat classes alike.
        theta = jnp.where(free, objective.best_shift(theta), theta)
    stated, at = objective.stated_penalty, objective.to_user(theta)
    slopes, terms = stated.smooth_gradient(at), stated.stiffness(at) * jnp.abs(at)
    # Along a singular matrix's null space, rounding alone would make a long step.
    rounding = _ROUNDINGS * tolerances(theta.dtype).eps * (jnp.abs(slopes) + terms).sum(0)
    is_pulled = jnp.abs(objective.loss.without_absent(slopes).sum(0)) > rounding
    moved = theta + shift_against(objective, theta, slopes, free & is_pulled)
    back = penalty.project(moved) - moved
    back = back.max(0, initial=0) + back.min(0, initial=0)
    return penalty.project(moved + _in_each_class(objective, theta, back))


def shift_against(objective: Objective, theta: Theta, force: Theta, free: Columns) -> Theta:
    """The shift whose pull cancels a `force` on the user's coefficients. It is linear in that."""
    operands = objective.stated_penalty, objective.to_user(theta), force, free
    penalty, at, force, free = vary_like(operands, operands, objective.loss)

    def summed(values: Theta) -> Float[Array, " p"]:
        return jnp.where(free, objective.loss.without_absent(values + jnp.zeros_like(at)).sum(0), 0)

    fixed, point = lax.stop_gradient((penalty, at))
    linking = tuple(term for term in fixed.smooth if not term.is_diagonal)
    diagonal, blur = summed(fixed.stiffness(point)), fixed.replace(smooth=linking).blur(point)
    damping = 0 if blur is None else summed(blur)

    def product(shift: Array) -> Array:
        return summed(penalty.curve(at, _in_each_class(objective, at, shift))) + damping * shift

    def solve(product: Any, rhs: Array) -> Array:
        unit = jnp.where(diagonal > 0, lax.rsqrt(diagonal), 0)
        size = jnp.abs(unit * rhs).max()  # Squares of a tiny cotangent would underflow.
        found = conjugate_gradients(
            lambda x: unit * product(unit * x),
            lambda residual: residual,
            unit * rhs / jnp.where(size > 0, size, 1),
            lambda decrement: tolerances(theta.dtype).derivative_accuracy * decrement,
            True,
        )
        return size * unit * found.x

    shift = lax.custom_linear_solve(product, -summed(force), solve, symmetric=True)
    return objective.from_user(_in_each_class(objective, at, shift))


def _in_each_class(objective: Objective, like: Theta, shift: Array) -> Theta:
    return objective.loss.without_absent(jnp.broadcast_to(shift, like.shape))
