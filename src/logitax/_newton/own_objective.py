"""The further evidence that the user's own loss or penalty calls for.

The loss need not be convex, and either may stop a direction that separates the data. See "Your
own loss or penalty" in docs/mathematics.md.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from .._core.arrays import fixed_noise
from .._core.control import first_of, select, while_loop
from .._core.tolerances import tolerances
from .._designs import Block
from .._objective import Objective, Point, Rows, Survey
from .._penalties import Penalty, Recession, Theta
from .examine import examine
from .face import Face
from .hessian import hessian_at
from .linear import conjugate_gradients
from .separation import (
    MOST_SEARCH_STEPS,
    Existence,
    is_unpenalised,
    largest_by_column,
    raised_and_lowered,
)
from .step import Inquiry

_FAR = 2.0**30  # A point this many steps along a direction shows whether a constraint ever binds.
_UNMET = 1e-10  # The squared part of a probe along a direction, below which it could be missed.
_AHEAD = 1024  # Steps along a direction, after which a penalty that stops it has risen.


def is_local_minimum(
    objective: Objective, survey: Survey, theta: Theta, face: Face | None, enabled: Bool[Array, ""]
) -> Bool[Array, ""]:
    """Whether no direction on the face curves downward, beyond rounding.

    Conjugate gradients cannot reduce a residual along such a direction without meeting it.
    """
    hessian, _ = hessian_at(objective, survey, theta)
    if face is None:
        active = objective.penalty.active(theta)
        unit = jnp.where(
            (hessian.diagonal > 0) & (active is None or active), lax.rsqrt(hessian.diagonal), 0
        )
        times = hessian.times
    else:
        unit = lax.rsqrt(1 + face.steps * hessian.diagonal)
        jacobian = face.jacobian(objective.penalty)

        def times(vector: Theta) -> Theta:
            return face.product(jacobian, hessian.times, vector)

    return conjugate_gradients(
        lambda x: unit * times(unit * x) + tolerances(theta.dtype).downward_curvature * x,
        lambda residual: residual,
        fixed_noise(theta.shape, theta.dtype),
        lambda decrement: jnp.full_like(decrement, _UNMET),
        enabled,
    ).accurate


def decide_existence(
    objective: Objective, survey: Survey, point: Point, feasible: Any, enabled: Bool[Array, ""]
) -> tuple[Int[Array, ""], Theta]:
    """Search the data as ever. A direction that turns up must then be one that nothing stops.

    If a proximal term does, the search is repeated among the directions that it leaves open.
    """
    plain, theta, penalty = _as_log_loss(objective, point), point.theta, objective.penalty
    if penalty.proximal is None:
        found, runs_off, direction = _search(objective, plain, survey, point, enabled)
    else:
        stops = Recession.of(penalty.proximal, theta, objective.design.frame.scale)
        searches = jnp.where(stops.is_one_sided, 2, 1)  # Otherwise the second would be the first.

        def is_stopped(state: tuple[Array, _Found]) -> Array:
            count, (found, runs_off, _) = state
            return enabled & (count < searches) & (found == Existence.SEPARATED.value) & ~runs_off

        def search(state: tuple[Array, _Found]) -> tuple[Array, _Found]:
            smooth = *plain.penalty.smooth, select(state[0] == 0, stops.on_both_sides(), stops)
            held = plain.replace(penalty=plain.penalty.replace(smooth=smooth))
            return state[0] + 1, _search(objective, held, survey, point, is_stopped(state))

        start = jnp.int32(0), _Found(jnp.int32(Existence.SEPARATED.value), jnp.bool_(False), theta)
        _, (found, runs_off, direction) = while_loop(is_stopped, search, start, enabled, theta)

    # Where the search cannot know all that stops a direction, a `feasible` Newton step must do.
    is_known = objective.loss.is_log_loss and all(term.is_quadratic for term in penalty.smooth)
    feasible &= not (is_known and (penalty.proximal is None or penalty.proximal.is_diagonal))
    # Along the null space of a matrix, its rounding would hide a fading pair from that step.
    if (blur := plain.penalty.blur(theta)) is not None:
        feasible &= ~(blur * direction != 0).any()
    existence = first_of(
        (found == Existence.ATTAINED.value, Existence.ATTAINED),
        (runs_off, Existence.SEPARATED),
        ((found == Existence.SEPARATED.value) & feasible, Existence.ATTAINED),
        otherwise=Existence.UNKNOWN,
    )
    return existence, direction


class _Found(NamedTuple):
    """What holds of the `plain` objective, and whether the whole one `runs_off` in `direction`."""

    existence: Int[Array, ""]
    runs_off: Bool[Array, ""]
    direction: Theta


def _search(
    objective: Objective, plain: Objective, survey: Survey, point: Point, enabled: Bool[Array, ""]
) -> _Found:
    theta, penalty = point.theta, objective.penalty

    def undecided(state: tuple[Array, Inquiry]) -> Array:
        existence, inquiry = state
        return (
            enabled
            & (existence == Existence.UNKNOWN.value)
            & (inquiry.searches < MOST_SEARCH_STEPS)
        )

    def search(state: tuple[Array, Inquiry]) -> tuple[Array, Inquiry]:
        exam, inquiry = examine(plain, survey, point, state[1], jnp.bool_(True), undecided(state))
        return exam.existence, inquiry

    start = jnp.int32(Existence.UNKNOWN.value), Inquiry.start(plain, theta)
    found, inquiry = while_loop(undecided, search, start, enabled, theta)

    def runs_off(direction: Theta) -> tuple[Array, Theta]:
        def visit(block: Block, rows: Rows) -> Array:
            squares = block.squared().times(largest_by_column(direction) ** 2)
            moved = raised_and_lowered(plain, rows, block.times(direction), squares)
            return jnp.stack(moved).sum(1, theta.dtype)

        direction = penalty.project(theta + _FAR * direction) / _FAR - theta / _FAR
        raised, lowered = plain.design.reduce(visit, plain.rows)
        slack = tolerances(theta.dtype).cancellation * point.size
        is_free = ~(objective.evaluate(theta + direction).value > point.value + slack)
        is_free &= penalty.value(theta + _AHEAD * direction) <= penalty.value(theta) + slack
        is_free &= (found == Existence.SEPARATED.value) | is_unpenalised(plain.penalty, direction)
        return is_free & (raised > 0) & (lowered == 0), direction

    # Under a constraint, the fit's own way out may be open where the search's is not.
    verdicts, directions = lax.map(runs_off, jnp.stack([inquiry.witness, theta]))
    direction = jnp.where(verdicts.any(), directions[verdicts.argmax()], inquiry.witness)
    return _Found(found, verdicts.any(), direction)


def _as_log_loss(objective: Objective, point: Point) -> Objective:
    """The ridge problem with the same coefficients covered, and the same logits free to run off."""
    loss: Any = objective.loss
    penalty, theta = objective.penalty, point.theta
    kept = tuple(term for term in penalty.smooth if term.is_quadratic)
    plain = objective.replace(penalty=Penalty(penalty.covers().astype(theta.dtype), smooth=kept))
    if loss.is_log_loss:
        return plain

    def relabel(block: Block, rows: Rows) -> tuple[tuple[()], Array]:
        return (), loss.running_labels(rows.logits(block, theta), rows.y, point.size / 1000)

    labels = objective.design.scan(relabel, objective.rows)[1]
    return plain.replace(loss=loss.log_loss, rows=objective.rows._replace(y=labels))
