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
PerColumn = Float[Array, " p"]

_ROUNDINGS = 16  # Of a penalty's value, or of its slope summed over the classes.
_MOST_STEPS = 12  # One does for a quadratic penalty, and a group lasso takes a few.


def has_own_shift(objective: Objective) -> bool:
    """The elastic net's is known."""
    loss, penalty = objective.loss, objective.penalty
    is_softmax = bool(loss.by_class) and loss.is_log_loss
    return is_softmax and penalty.is_smooth_on_faces and not penalty.is_elastic_net


def pull_at(objective: Objective, theta: Theta) -> PerColumn:
    """The penalty's slope along each shift, in its own coordinates. It is whole in a free one."""
    penalty, frame = _as_smooth(objective, theta)
    loss, at = objective.loss, frame.to_user(theta)
    pull = _summed(loss, at, penalty.smooth_gradient(at))
    if penalty.l1 is None:
        return pull
    # Equal strengths must cancel exactly, since the rest may be far weaker.
    above, below = (_summed(loss, at, penalty.l1 * side) for side in (at > 0, at < 0))
    return pull + (above - below)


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


def of_least_penalty(
    objective: Objective, theta: Theta, face: Face | None
) -> tuple[Theta, Face | None]:
    """`theta` after steps along the shift, which stop at any bound, and the face that it is on.

    It is a primal-dual active set method (Hintermüller, Ito and Kunisch, 2002). Each column alone
    finds whether a kink of the L1 norm holds it, and the others then take Newton's step together.
    """
    penalty, loss, (stated, frame) = objective.penalty, objective.loss, _as_smooth(objective, theta)
    l1 = None if stated.l1 is None else loss.without_absent(stated.l1 + jnp.zeros_like(theta))
    active, has_l1 = active_at(penalty, theta, face), False
    if l1 is not None and active is not None:  # A column of zeros may be a dropped group's.
        active, has_l1 = active | ((theta == 0) & (l1 > 0) & theta.any(0)), l1.any(0)
    movable = free_columns(objective, active)

    def shifted(theta: Theta, shift: Theta) -> Theta:
        back = penalty.project(theta + shift) - (theta + shift)
        back = _in_each_class(loss, theta, back.max(0, initial=0) + back.min(0, initial=0))
        return penalty.project(theta + (shift + back))

    def step(state: tuple[Theta, Array]) -> tuple[Theta, Array]:
        (theta, left), free, has_changed = state, movable, False
        if l1 is not None:
            shift = jnp.where(movable & has_l1, _each_alone(stated, loss, frame.to_user(theta)), 0)
            theta = shifted(theta, frame.from_user(_in_each_class(loss, theta, shift)))
            free &= ~((theta == 0) & (l1 > 0)).any(0)
            has_changed = (jnp.sign(theta) != jnp.sign(state[0])).any()
        at, pull = frame.to_user(theta), pull_at(objective, theta)
        terms = (jnp.abs(stated.smooth_gradient(at)) + jnp.abs(stated.stiffness(at) * at)).sum(0)
        # Along a singular matrix's null space, rounding alone would make a long step.
        is_pulled = free & (jnp.abs(pull) > _ROUNDINGS * tolerances(theta.dtype).eps * terms)
        theta = shifted(theta, shift_against(objective, theta, pull, is_pulled))
        return theta, jnp.where(is_pulled.any() | has_changed, left - 1, 0)

    start = _balanced_if_harmless(objective, theta, movable & ~jnp.asarray(has_l1))
    best, _ = while_loop(lambda state: state[1] > 0, step, (start, jnp.int32(_MOST_STEPS)), penalty)
    if l1 is None or face is None:
        return best, face
    subgradient = _with_whole_l1(penalty, theta).l1 * jnp.where(best == 0, 0.5, jnp.sign(best))
    v = jnp.where((best == 0) == (theta == 0), face.v, best + face.steps * subgradient)
    return best, face._replace(v=v)


def _each_alone(penalty: Penalty, loss: Likelihood, at: Theta) -> PerColumn:
    """The best shift of each column if the others stay. With no smooth part, a weighted median.

    Between two kinks the model is stationary at a point that falls as the kinks rise, and the
    minimum is where the two cross.
    """
    slope, curvature = (
        _summed(loss, at, f(at)) for f in (penalty.smooth_gradient, penalty.stiffness)
    )
    strengths = loss.without_absent(penalty.l1 + jnp.zeros_like(at))
    kinks, strengths = lax.sort((-at, strengths), dimension=0)
    passed = jnp.pad(lax.cumsum(strengths), ((1, 0), (0, 0)))
    ahead = jnp.pad(lax.cumsum(strengths, reverse=True), ((0, 1), (0, 0)))
    slopes = slope + (passed - ahead)
    stationary = jnp.where(slopes == 0, 0, -slopes / curvature)
    return jnp.minimum(stationary, jnp.pad(kinks, ((0, 1), (0, 0)), constant_values=jnp.inf)).max(0)


def _balanced_if_harmless(objective: Objective, theta: Theta, free: Columns) -> Theta:
    """Most penalties are least at a mean of zero, and that guess has none of a slope's rounding.

    Where a term links the columns, that rounding could keep Newton's steps from undoing it.
    """
    penalty, guess = objective.penalty, without_shift(objective, theta, free)
    is_centred = penalty.is_diagonal or (pull_at(objective, 0 * theta) == 0).all()
    before = penalty.value(theta)
    rounding = _ROUNDINGS * tolerances(theta.dtype).eps * jnp.abs(before)
    return jnp.where(is_centred & (penalty.stated_value(guess) <= before + rounding), guess, theta)


def shift_against(objective: Objective, theta: Theta, force: PerColumn, free: Columns) -> Theta:
    """The shift whose pull cancels a `force`, which is given as in `pull_at`. It is linear."""
    penalty, frame = _as_smooth(objective, theta)
    operands = penalty, objective.loss, frame.to_user(theta), force, free
    penalty, loss, at, force, free = vary_like(operands, operands)

    def summed(values: Theta) -> PerColumn:
        return jnp.where(free, _summed(loss, at, values), 0)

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

    shift = symmetric_solve(product, jnp.where(free, -force, 0), solve)
    return frame.from_user(_in_each_class(loss, at, shift))


def _summed(loss: Likelihood, like: Theta, values: Array) -> PerColumn:
    return _in_each_class(loss, like, values).sum(0)


def _in_each_class(loss: Likelihood, like: Theta, shift: Array) -> Theta:
    return loss.without_absent(jnp.broadcast_to(shift, like.shape))


def _as_smooth(objective: Objective, like: Theta) -> tuple[Penalty, Frame]:
    """The penalty in its own coordinates, with no kinks but those of its `l1`."""
    penalty, frame = objective.penalty_as_stated()
    return _with_whole_l1(penalty, like).on_a_face(), frame


def _with_whole_l1(penalty: Penalty, like: Theta) -> Penalty:
    """Of the built-in terms, only an `l1` for each class is both finite and diagonal."""
    if (term := penalty.proximal) is None or not (term.is_finite and term.is_diagonal):
        return penalty
    return penalty.replace(l1=term.gradient(1 + 0 * like), proximal=None)
