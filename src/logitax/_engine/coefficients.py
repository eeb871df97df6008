"""From the solver's coordinates back to the user's, with the rounding accounted for."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core.control import when
from .._core.devices import pmin
from .._core.exact import power_of_two_near, reciprocal, split_dot
from .._core.kernels import at_least_cost, totals
from .._core.tolerances import tolerances
from .._designs import Block
from .._newton import most_rise, rounding_gap
from .._objective import Objective, Point, Rows, Survey
from .._penalties import Scalar, Theta

ABSENT_LOGIT = -40  # A probability of 4e-18, which even float64 cannot see beside one.
_MOST_UNITS = 16  # In the last place, by which a weight may move to help the bias.


def user_coefficients(
    objective: Objective, survey: Survey, point: Point, room: Scalar | None
) -> tuple[Theta, Scalar]:
    """The user's coefficients, with softmax biases that sum to zero, and what they add to the gap.

    The weights are exact, since scales are powers of two. The bias takes up the columns' centres.
    With a year and its square as columns those terms dwarf it, so it is summed without rounding
    and then rounded once. If that adds more than a positive `room`, the weights help.
    """
    (center, scale), theta, is_bias = objective.design.frame, point.theta, objective.is_free_bias
    weights, bias, shift = theta * reciprocal(scale), theta[..., -1], jnp.zeros((), theta.dtype)
    if not objective.has_free_bias:
        return weights, shift
    if objective.loss.by_class:
        roughly = bias - totals(weights * center, axis=-1)[0]
        shifts = roughly - objective.loss.balance(roughly)  # They are alike in the present classes.
        shift = shifts.max(where=survey.present, initial=-jnp.inf)
        shift *= objective.has_idle_bias
    large, small = split_dot(jnp.where(is_bias, shift, weights), jnp.where(is_bias, 1, center))
    small = bias - small
    bias = small - large
    error = (bias + large) - small

    if (
        objective.loss.by_class
        and objective.loss.is_log_loss
        and not objective.penalty.reaches_bias
    ):
        lead = _least_lead(objective, survey, theta)
        bias = jnp.where(survey.present, bias, jnp.minimum(lead - shift, 0) + ABSENT_LOGIT)
    found = jnp.where(is_bias, bias[..., None], weights), rounding_gap(objective, point, error)
    if room is None or not objective.is_standard_but_for_priors:
        return found
    needed = (room > 0) & (found[1] > room)
    return when(needed, lambda: _round_better(objective, survey, point, found[0], error), found)


def _round_better(
    objective: Objective, survey: Survey, point: Point, coefficients: Theta, error: Array
) -> tuple[Theta, Scalar]:
    """Coefficients whose bias has less `error`, and the most that they add to the gap.

    The last digits of a weight on a column far from zero move the bias far more than they move any
    logit. For each logit, the few that bring the bias nearest to a float are searched for.
    """
    (center, scale), theta, is_bias = objective.design.frame, point.theta, objective.is_free_bias
    spacing = _spacing(coefficients[..., -1])[..., None, None]
    units = jnp.arange(-_MOST_UNITS, _MOST_UNITS + 1, dtype=error.dtype)[:, None]
    moves = units * (_spacing(theta) * (theta != 0) * ~is_bias)[..., None, :]
    moves *= spacing <= tolerances(error.dtype).coarsest_logit
    excess = error[..., None, None] + moves * (center * reciprocal(scale) + survey.means)
    carried = jnp.round(excess * reciprocal(spacing)) * spacing
    left = excess - carried  # The mean change of the logits.

    # A guess at each move's cost chooses one. The rows then say what it does cost.
    stiffness = (objective.penalty.stiffness(theta) + 0 * theta)[..., None, :]
    spread = jnp.maximum(survey.squares - survey.means**2, survey.squares / 1000)
    variance = point.variance[..., None, None]
    costs = (variance + stiffness[..., -1:]) * left**2 + (variance * spread + stiffness) * moves**2
    columns, of_bias = jnp.arange(len(scale)), left - moves * survey.means
    _, move, carried, of_bias, column = (
        each[..., None] for each in at_least_cost(costs, moves, carried, of_bias, columns)
    )
    moved = (columns == column) * move
    coefficients += jnp.where(is_bias, -carried, moved * reciprocal(scale))
    return coefficients, most_rise(objective, survey, point, jnp.where(is_bias, of_bias, moved))


def _spacing(x: Array) -> Array:
    return jnp.finfo(x.dtype).eps * power_of_two_near(jnp.abs(x))


def _least_lead(objective: Objective, survey: Survey, theta: Theta) -> Float[Array, ""]:
    """The least by which any row's best present class leads the absent ones, or zero if less."""
    present, zero = survey.present[:, None], jnp.zeros((), theta.dtype)
    if objective.is_standard and objective.penalty.is_smooth and objective.rows.offset is None:
        return zero  # The absent classes' logits are zero, and so is the mean of the others'.

    def visit(block: Block, rows: Rows) -> tuple[tuple[()], Array]:
        z = rows.logits(block, theta)
        lead = jnp.where(present, z, -jnp.inf).max(0) - jnp.where(present, -jnp.inf, z).max(0)
        return (), jnp.where(rows.weight > 0, jnp.minimum(lead, 0), 0)

    def measure() -> Array:
        return pmin(
            objective.design.scan(visit, objective.rows)[1].min(), objective.design.axis_name
        )

    return when(~present.all(), measure, zero, theta)
