"""The shift of all of a softmax's classes, found from the penalty alone.

The loss does not see it. On a column of large numbers the penalty's curvature is so far below the
loss's that a solve for both would miss the shift, or magnify its rounding. In the penalty's own
coordinates, and without the loss, it is well scaled.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._core.control import symmetric_solve, while_loop
from .._core.devices import vary_like
from .._core.tolerances import tolerances
from .._designs import Frame
from .._likelihoods import Likelihood
from .._newton import Face, System, active_at
from .._objective import Objective
from .._penalties import Mask, Penalty, PriorTerm, Theta

Columns = Bool[Array, " p"]

_ROUNDINGS = 16  # Of a penalty's value, or of its slope summed over the classes.
_MOST_STEPS = 12  # One does for a quadratic penalty, and a group lasso takes a few.


def has_own_shift(objective: Objective) -> bool:
    """The elastic net's is known."""
    loss, penalty = objective.loss, objective.penalty
    is_softmax = bool(loss.by_class) and loss.is_log_loss
    return is_softmax and penalty.is_smooth_on_faces and not penalty.is_elastic_net


def pull_at(objective: Objective, theta: Theta) -> Theta:
    """The penalty's slope in its own coordinates. It is whole in the `free_columns`."""
    penalty, frame = _as_smooth(objective)
    return penalty.slope(frame.to_user(theta))


def free_columns(objective: Objective, active: Mask) -> Columns:
    """Those whose shift no kink holds, given the `active` coefficients.

    A posterior holds every shift firmly enough for the solve with the loss.
    """
    free = jnp.ones(len(objective.is_free_bias), bool)
    for prior in (term for term in objective.penalty.smooth if isinstance(term, PriorTerm)):
        free &= ~prior.is_posterior
    if active is None:
        return free
    return free & (objective.loss.without_absent(1 - active) == 0).all(0)


def without_shift(objective: Objective, change: Theta, free: Columns) -> Theta:
    shift = objective.loss.without_absent(change - objective.loss.balance(change))
    return change - free * shift


def of_least_penalty(objective: Objective, theta: Theta, face: Face | None) -> Theta:
    """`theta` after Newton's steps along the shift, which stop at any bound."""
    penalty, loss = objective.penalty, objective.loss
    # These steps do not stop at a kink. With no face, they keep to the columns that have no `l1`.
    free = free_columns(objective, active_at(penalty, 0 * theta if face is None else theta, face))
    stated, frame = _as_smooth(objective)

    def step(state: tuple[Theta, Array]) -> tuple[Theta, Array]:
        theta, left = state
        at = frame.to_user(theta)
        slopes = stated.slope(at)
        terms = (jnp.abs(slopes) + jnp.abs(stated.stiffness(at) * at)).sum(0)
        # Along a singular matrix's null space, rounding alone would make a long step.
        rounding = _ROUNDINGS * tolerances(theta.dtype).eps * terms
        is_pulled = free & (jnp.abs(loss.without_absent(slopes).sum(0)) > rounding)
        moved = theta + shift_against(objective, theta, slopes, is_pulled)
        back = penalty.project(moved) - moved
        back = _in_each_class(loss, theta, back.max(0, initial=0) + back.min(0, initial=0))
        return penalty.project(moved + back), jnp.where(is_pulled.any(), left - 1, 0)

    start = _balanced_if_harmless(objective, theta, free), jnp.int32(_MOST_STEPS)
    return while_loop(lambda state: state[1] > 0, step, start, penalty)[0]


def _balanced_if_harmless(objective: Objective, theta: Theta, free: Columns) -> Theta:
    """Most penalties are least at a mean of zero, and that guess has none of a slope's rounding.

    Where a term links the columns, that rounding could keep Newton's steps from undoing it.
    """
    penalty, guess = objective.penalty, without_shift(objective, theta, free)
    is_centred = penalty.is_diagonal or (pull_at(objective, 0 * theta) == 0).all()
    before = penalty.value(theta)
    rounding = _ROUNDINGS * tolerances(theta.dtype).eps * jnp.abs(before)
    return jnp.where(is_centred & (penalty.stated_value(guess) <= before + rounding), guess, theta)


def shift_against(objective: Objective, theta: Theta, force: Theta, free: Columns) -> Theta:
    """The shift whose pull cancels a `force`, which is given as in `pull_at`. It is linear."""
    penalty, frame = _as_smooth(objective)
    operands = penalty, objective.loss, frame.to_user(theta), force, free
    penalty, loss, at, force, free = vary_like(operands, operands)

    def summed(values: Theta) -> Float[Array, " p"]:
        return jnp.where(free, loss.without_absent(values + jnp.zeros_like(at)).sum(0), 0)

    fixed, point = lax.stop_gradient((penalty, at))
    linking = tuple(term for term in fixed.smooth if not term.is_diagonal)
    diagonal, blur = summed(fixed.stiffness(point)), fixed.replace(smooth=linking).blur(point)
    damping = 0 if blur is None else summed(blur)

    def product(shift: Array) -> Array:
        return summed(penalty.curve(at, _in_each_class(loss, at, shift))) + damping * shift

    def solve(rhs: Array) -> Array:
        unit = jnp.where(diagonal > 0, lax.rsqrt(diagonal), 0)
        system = System(lambda x: unit * product(unit * x), lambda residual: residual)
        return unit * system.solve_for_a_derivative(unit * rhs)

    shift = symmetric_solve(product, -summed(force), solve)
    return frame.from_user(_in_each_class(loss, at, shift))


def _in_each_class(loss: Likelihood, like: Theta, shift: Array) -> Theta:
    return loss.without_absent(jnp.broadcast_to(shift, like.shape))


def _as_smooth(objective: Objective) -> tuple[Penalty, Frame]:
    penalty, frame = objective.penalty_as_stated()
    return penalty.on_a_face(), frame
