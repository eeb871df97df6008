"""The shift of all of a softmax's classes, found from the penalty alone.

The loss does not see it. On a column of large numbers the penalty's curvature is so far below the
loss's that a solve for both would miss the shift, or magnify its rounding. In the penalty's own
coordinates, and without the loss, it is well scaled.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._core.control import symmetric_solve, while_loop
from .._core.devices import vary_like
from .._core.exact import add_to_last
from .._core.tolerances import tolerances
from .._designs import Block, Frame
from .._likelihoods import Custom, Likelihood
from .._newton import Face, System, active_at
from .._objective import Objective, Rows
from .._penalties import Mask, Penalty, PriorTerm, Theta

Columns = Bool[Array, " p"]
PerColumn = Float[Array, " p"]

_ROUNDINGS = 16  # Of a penalty's value, or of its slope summed over the classes.
_MOST_STEPS = 40  # One does for a quadratic penalty. Kinks that a matrix links can take dozens.


def has_own_shift(objective: Objective) -> bool:
    """The elastic net's is known."""
    is_softmax, penalty = bool(objective.loss.by_class), objective.penalty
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
    """Those whose shift neither the loss nor a kink holds, given the `active` coefficients.

    A posterior holds every shift firmly enough for the solve with the loss.
    """
    free = objective.loss.unless_it_sees_shifts(jnp.ones(len(objective.is_free_bias), bool))
    for prior in (term for term in objective.penalty.smooth if isinstance(term, PriorTerm)):
        free &= ~prior.is_posterior
    if active is None:
        return free
    return free & (objective.loss.without_absent(1 - active) == 0).all(0)


def without_shift(objective: Objective, change: Theta, free: Columns) -> Theta:
    shift = objective.loss.without_absent(change - objective.loss.balance(change))
    return change - free * shift


def as_found_at(objective: Objective, loss: Custom, theta: Theta, shifted: Theta) -> Custom:
    """A user's `loss` may ignore shifts near the solver's `theta`, but not the one to `shifted`.

    That one goes on until an idle bias sums to zero in the user's coordinates.
    """
    bias = objective.to_user(shifted)[:, -1]
    shifted = add_to_last(shifted, objective.has_idle_bias * (loss.balance(bias) - bias))

    def visit(block: Block, rows: Rows) -> Array:
        before, after = rows.logits(block, theta), rows.logits(block, shifted)
        return (rows.weight * loss.sees_shift(before, after, rows.y)).sum()

    is_unseen = objective.design.reduce(visit, objective.rows) == 0
    return loss.replace(ignores_shifts=loss.ignores_shifts & is_unseen)


def of_least_penalty(
    objective: Objective, theta: Theta, face: Face | None
) -> tuple[Theta, Face | None]:
    """`theta` after steps along the shift, and the face that it is then on.

    It is an active set method. Each column alone finds whether a bound or a kink of the L1 norm
    holds it. The others then take Newton's step together, until none meets a kink on its way. The
    solver's own face is no guide, since so weak a pull may be below its rounding.
    """
    penalty, loss, (stated, frame) = objective.penalty, objective.loss, _as_smooth(objective, theta)
    l1 = loss.without_absent(jnp.zeros_like(theta) + (0 if stated.l1 is None else stated.l1))
    term, movable, box = penalty.proximal, free_columns(objective, None), _Box.of(penalty, theta)
    if term is not None and not term.is_diagonal:  # A column of zeros may be a dropped group's.
        is_kinked = (theta == 0) & (l1 > 0) & theta.any(0)
        movable = free_columns(objective, is_kinked | jnp.asarray(active_at(penalty, theta, face)))

    def is_held(theta: Theta) -> Columns:
        is_at_a_kink = box.touches(theta) | ((theta == 0) & (l1 > 0))
        return _summed(loss, theta, is_at_a_kink.astype(theta.dtype)) > 0

    def step(state: tuple[Theta, Array, Array]) -> tuple[Theta, Array, Array]:
        theta, was_stopped, left = state
        if stated.l1 is not None or term is not None:
            alone = _each_alone(stated, l1, loss, frame.to_user(theta))
            is_due = movable & (l1.any(0) | is_held(theta)) & jnp.isfinite(alone) & ~was_stopped
            theta = box.shifted(loss, frame, theta, jnp.where(is_due, alone, 0))
        at, pull, held = frame.to_user(theta), pull_at(objective, theta), is_held(theta)
        terms = (jnp.abs(stated.smooth_gradient(at)) + jnp.abs(stated.stiffness(at) * at)).sum(0)
        # Along a singular matrix's null space, rounding alone would make a long step.
        is_pulled = jnp.abs(pull) > _ROUNDINGS * tolerances(theta.dtype).eps * terms
        is_pulled &= movable & ~held
        shift = _against(objective, theta, is_pulled * pull, movable & ~held)
        best = box.keeping(jnp.sign(theta) * (l1 > 0)).shifted(loss, frame, theta, shift)
        has_changed = (held != is_held(state[0])) | (theta * state[0] < 0).any(0) | was_stopped
        left = jnp.where((is_pulled | has_changed).any(), left - 1, 0)
        return best, (is_held(best) & ~held).any(), left

    start = _balanced_if_harmless(objective, theta, movable & ~l1.any(0) & ~is_held(theta))
    start = start, jnp.bool_(False), jnp.int32(_MOST_STEPS)
    best, *_ = while_loop(lambda state: state[2] > 0, step, start, penalty)
    return best, face and _moved(face, penalty, box, theta, best)


class _Box(NamedTuple):
    """The least and the most that each coefficient may be."""

    lower: Theta
    upper: Theta

    @staticmethod
    def of(penalty: Penalty, like: Theta) -> "_Box":
        ends, term = (jnp.full_like(like, end) for end in (-jnp.inf, jnp.inf)), penalty.proximal
        return _Box(*(ends if term is None or term.is_finite else map(term.prox, ends)))

    def touches(self, theta: Theta) -> Bool[Array, "k p"]:
        return (theta == self.lower) | (theta == self.upper)

    def keeping(self, signs: Theta) -> "_Box":
        lower = jnp.where(signs > 0, jnp.maximum(self.lower, 0), self.lower)
        return _Box(lower, jnp.where(signs < 0, jnp.minimum(self.upper, 0), self.upper))

    def shifted(self, loss: Likelihood, frame: Frame, theta: Theta, shift: PerColumn) -> Theta:
        """By a `shift` in the penalty's own coordinates, or exactly to the first limit."""
        is_present = loss.without_absent(jnp.ones_like(theta)) > 0
        down, up = ((limit - theta) / frame.scale for limit in self)
        least = down.max(0, where=is_present, initial=-jnp.inf)
        shift = jnp.clip(shift, least, up.min(0, where=is_present, initial=jnp.inf))
        shift = _in_each_class(loss, theta, shift)
        moved = jnp.clip(theta + frame.from_user(shift), *self)
        return jnp.where(shift <= down, self.lower, jnp.where(shift >= up, self.upper, moved))


def _moved(face: Face, penalty: Penalty, box: _Box, old: Theta, new: Theta) -> Face:
    """The face of the `new` coefficients, from which their derivative learns what is held."""
    is_stale = (new == 0) != (old == 0)
    if penalty.proximal is not None and penalty.proximal.is_diagonal:
        # What it held stays held, even if the last step fell a little short of that.
        is_near = jnp.abs(face.split(penalty)[0] - new) <= tolerances(new.dtype).eps ** 0.5
        is_stale = jnp.where(is_near, jnp.asarray(active_at(penalty, old, face)), True)
    past = 1 + jnp.abs(new)
    v = new + past * (new == box.upper) - past * (new == box.lower)
    if (l1 := _with_whole_l1(penalty, new).l1) is not None:
        v += face.steps * l1 * jnp.where(v == 0, 0.5, jnp.sign(v))
    return face._replace(v=jnp.where(is_stale, v, face.v))


def _each_alone(penalty: Penalty, l1: Theta, loss: Likelihood, at: Theta) -> PerColumn:
    """The best shift of each column if the others stay. With no smooth part, a weighted median.

    Between two kinks the model is stationary at a point that falls as the kinks rise, and the
    minimum is where the two cross.
    """
    slope, curvature = (
        _summed(loss, at, f(at)) for f in (penalty.smooth_gradient, penalty.stiffness)
    )
    kinks, strengths = lax.sort((-at, l1), dimension=0)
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
    shift = _in_each_class(objective.loss, theta, _against(objective, theta, force, free))
    return objective.penalty_as_stated()[1].from_user(shift)


def _against(objective: Objective, theta: Theta, force: PerColumn, free: Columns) -> PerColumn:
    """The same in the penalty's own coordinates."""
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

    return symmetric_solve(product, jnp.where(free, -force, 0), solve)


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
