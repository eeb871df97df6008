"""Whether an optimum exists, under a loss or a penalty of the user's.

Either may stop a direction that separates the data. See "Your own loss or penalty" in
docs/mathematics.md.
"""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from .._core.arrays import fixed_noise
from .._core.control import first_of, while_loop
from .._core.tolerances import tolerances
from .._designs import Block
from .._objective import Objective, Point, Rows, Survey
from .._penalties import Distance, Osculating, Penalty, Recession, Theta, open_part, stops
from .examine import examine
from .separation import MOST_SEARCH_STEPS, Existence, largest_by_column, raised_and_lowered
from .step import Inquiry

_AHEAD = 1024  # Steps along a direction, after which a penalty that stops it has risen.


class _Held(enum.IntEnum):
    """What each search keeps from running off. Only the first two can prove overlap."""

    KNOWN_BOTH_WAYS = 0  # The coefficients that are known to be stopped.
    KNOWN_ON_A_SIDE = 1
    AXES_BOTH_WAYS = 2  # Each that the terms stop when it moves alone.
    AXES_ON_A_SIDE = 3
    CURVATURE = 4  # The directions in which the terms curve.


def decide_existence(
    objective: Objective, survey: Survey, point: Point, last: Inquiry, enabled: Bool[Array, ""]
) -> tuple[Int[Array, ""], Theta]:
    """Search the data as ever. A direction that turns up must then be one that nothing stops.

    If the penalty does, the search is repeated among the directions that it seems to leave open.
    """
    plain, penalty = _as_log_loss(objective, point), objective.penalty
    terms = [t for t in (*penalty.smooth, penalty.proximal) if t and not t.is_quadratic]
    if terms:
        found, is_proof = _search_open_directions(
            objective, plain, terms, survey, point, last.face, enabled
        )
    else:
        found, is_proof = _search(objective, plain, survey, point, enabled), True

    # Where the search cannot know all that stops a direction, a `feasible` Newton step must do.
    is_known = objective.loss.is_log_loss and all(term.is_diagonal for term in terms)
    overlaps = found.existence == Existence.ATTAINED.value
    existence = first_of(
        (overlaps & is_proof, Existence.ATTAINED),
        (found.runs_off, Existence.SEPARATED),
        ((last.feasible > 0) & ~found.is_doubtful & (not is_known), Existence.ATTAINED),
        otherwise=Existence.UNKNOWN,
    )
    return existence, found.direction


class _Found(NamedTuple):
    """What holds of the `plain` objective, and whether the whole one `runs_off` in `direction`.

    It `is_doubtful` unless the data overlap or the user's own code stops that direction. So is one
    in the null space of a matrix, whose rounding would hide a fading pair from Newton's step.
    """

    existence: Int[Array, ""]
    runs_off: Bool[Array, ""]
    is_doubtful: Bool[Array, ""]
    direction: Theta


def _search_open_directions(
    objective: Objective,
    plain: Objective,
    terms: list,
    survey: Survey,
    point: Point,
    face: Any,
    enabled: Any,
) -> tuple[_Found, Bool[Array, ""]]:
    """The last of the searches that were needed, and whether its overlap would be a proof."""
    theta, scale = point.theta, objective.design.frame.scale
    known = Recession.of([term for term in terms if term.is_diagonal], theta, scale)
    if (proximal := objective.penalty.proximal) and not proximal.is_diagonal:
        known = known.within(proximal, theta, scale)
    holds, needed = [known.on_both_sides(), known], [True, known.is_one_sided]
    if not all(term.is_diagonal for term in terms):
        each = Recession.of(terms, theta, scale)
        holds += [each.on_both_sides(), each]
        needed += [holds[2].exceeds(holds[0]), each.is_one_sided & each.exceeds(known)]
    linking = (term for term in terms if not term.is_diagonal)
    curved = tuple(Distance(t, face.v - theta, scale) if t.is_proximal else t for t in linking)
    if curved:
        holds, needed = [*holds, known], [*needed, Osculating(curved, theta, True).has_links]
    places, needed = jnp.arange(len(holds), dtype=jnp.int32), jnp.array(needed)

    def are_due(done: Array, last: _Found) -> Array:
        overlaps = last.existence == Existence.ATTAINED.value
        is_decided = last.runs_off | (overlaps & (done <= _Held.KNOWN_ON_A_SIDE.value))
        # Once the data overlap, holding more of the axes can show nothing new.
        is_due = jnp.where(places == _Held.CURVATURE.value, ~last.is_doubtful, ~overlaps)
        return enabled & ~is_decided & needed & is_due & (places > done)

    def search(state: tuple[Array, _Found]) -> tuple[Array, _Found]:
        i = are_due(*state).argmax().astype(jnp.int32)
        held = [jax.tree.map(lambda *leaves: jnp.stack(leaves)[i], *holds)]
        held += [Osculating(curved, theta, i == _Held.CURVATURE.value)] if curved else []
        penalty = plain.penalty.replace(smooth=(*plain.penalty.smooth, *held))
        is_due = are_due(*state).any()
        return i, _search(objective, plain.replace(penalty=penalty), survey, point, is_due)

    no = jnp.bool_(False)
    start = jnp.int32(-1), _Found(jnp.int32(Existence.UNKNOWN.value), no, ~no, theta)
    done, found = while_loop(lambda state: are_due(*state).any(), search, start, enabled, theta)
    return found, done <= _Held.KNOWN_ON_A_SIDE.value


def _search(
    objective: Objective, plain: Objective, survey: Survey, point: Point, enabled: Bool[Array, ""]
) -> _Found:
    theta, penalty, scale = point.theta, objective.penalty, objective.design.frame.scale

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

    def runs_off(direction: Theta) -> tuple[Array, Array, Theta]:
        def visit(block: Block, rows: Rows) -> Array:
            squares = block.squared().times(largest_by_column(direction) ** 2)
            moved = raised_and_lowered(plain, rows, block.times(direction), squares)
            return jnp.stack(moved).sum(1, theta.dtype)

        is_bent = False
        if penalty.proximal is not None:
            given, direction = direction, open_part(penalty.proximal, theta, direction, scale)
            rounding = tolerances(theta.dtype).cancellation * jnp.abs(given)
            is_bent = ~(jnp.abs(direction - given) <= rounding).all()
        raised, lowered = plain.design.reduce(visit, plain.rows)
        is_open = _is_open(penalty, point, direction, scale)
        is_free = is_open & (raised > 0) & (lowered == 0)
        if not objective.loss.is_log_loss:  # The margins say all there is of the log loss.
            is_free &= ~(objective.evaluate(theta + direction).value > point.value + _slack(point))
        return is_free, is_bent | ~is_open, direction

    # Under a constraint, the fit's own way out may be open where the search's is not.
    is_separated = found == Existence.SEPARATED.value
    verdicts, is_stopped, directions = lax.map(runs_off, jnp.stack([inquiry.witness, theta]))
    direction = jnp.where(verdicts.any(), directions[verdicts.argmax()], inquiry.witness)
    is_explained = is_separated & (is_stopped[0] | (not objective.loss.is_log_loss))
    if (blur := plain.penalty.blur(theta)) is not None:
        is_explained &= ~(blur * direction != 0).any()
    is_doubtful = ~(is_explained | (found == Existence.ATTAINED.value))
    return _Found(found, verdicts.any(), is_doubtful, direction)


def _is_open(penalty: Penalty, point: Point, direction: Theta, scale: Array) -> Bool[Array, ""]:
    """Whether no part of the penalty rises for ever along `direction`."""
    theta, limits = point.theta, tolerances(point.theta.dtype)
    is_open = ~(penalty.covers() & (direction != 0)).any()
    for term in penalty.smooth:
        is_open &= ~stops(term, theta, direction, scale)
    # A steep other side can hide a slope, and an iterative `prox` may not manage a long step. So
    # the values must agree, but for the rounding of the direction.
    rest = penalty.replace(smooth=tuple(term for term in penalty.smooth if not term.is_quadratic))
    if rest.is_elastic_net:
        return is_open
    error = limits.cancellation * fixed_noise(theta.shape, theta.dtype)
    moves = _AHEAD * direction * jnp.stack([1 + 0 * error, error, -error])
    values = jnp.asarray(jax.vmap(rest.terms_value)(theta + moves))
    return is_open & (values[0] <= values[1:].max() + _slack(point))


def _slack(point: Point) -> Array:
    """A rise that may be the rounding in the user's own code."""
    return tolerances(point.theta.dtype).cancellation * point.size


def _as_log_loss(objective: Objective, point: Point) -> Objective:
    """The ridge problem with the same coefficients covered, and the same logits free to run off."""
    loss: Any = objective.loss
    penalty, theta = objective.penalty, point.theta
    kept = tuple(term for term in penalty.smooth if term.is_quadratic)
    plain = objective.replace(penalty=Penalty(penalty.covers().astype(theta.dtype), smooth=kept))
    if loss.is_log_loss:
        return plain

    def relabel(block: Block, rows: Rows) -> tuple[tuple[()], Array]:
        return (), loss.running_labels(rows.logits(block, theta), rows.y, _slack(point))

    labels = objective.design.scan(relabel, objective.rows)[1]
    return plain.replace(loss=loss.log_loss, rows=objective.rows._replace(y=labels))
