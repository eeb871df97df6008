"""The bound on the gap that a ridge gives without a Newton step, and the cost of rounding.

It comes from weak duality, as Newton's bound does. A step in the bias alone moves each row's
probabilities to a dual point, and the ridge's curvature limits what the weights can gain from
there. See "The gap bounds" in docs/mathematics.md.
"""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core.exact import rough_root
from .._core.kernels import contract, identity, pair, sum_over, totals
from .._core.tolerances import tolerances
from .._designs import Block
from .._likelihoods import Logits
from .._objective import Objective, Point, Rows, Survey
from .._penalties import Scalar, Theta
from .linear import solve_definite

# Probabilities stay positive if no two logits of a row part by one or more. This is far inside.
_LONGEST_BIAS_STEP = 1 / 16
_LARGEST_LOGIT_ERROR = 64  # Its exponential is finite in float32.


def penalty_bound(
    objective: Objective, survey: Survey, point: Point, terms: Any = 0
) -> tuple[Scalar, Scalar, Float[Array, "*k"]]:
    """The bound, which reads no data, and the most that a logit's square can move per unit of gap.

    It takes each logit's bias alone. A softmax's are coupled, so there it only forecasts
    `exact_penalty_bound`. It sums any `terms` of each logit too, which costs nothing.
    """
    gradient = objective.penalty.least_subgradient(point.theta, point.gradient)
    inverse = jnp.where(objective.is_free_bias, 0, 1 / objective.penalty.l2)
    # A step in the bias changes the weights' gradient by the step times the columns' sums, with
    # each row's curvature as its weight. For one logit, Cauchy and Schwarz bound those sums.
    sums = point.variance / 4 * survey.squares if point.moments is None else point.moments**2
    parts = (
        _with_rounding(gradient, survey, point) ** 2 * inverse,
        sums * inverse,
        survey.squares * inverse,
    )
    of_weights, sums, looseness, total = totals(*parts, terms, axis=-1)
    bound = of_weights / 2
    if objective.has_free_bias:
        slope, variance = jnp.abs(gradient[..., -1]), point.variance  # The step is their ratio.
        cross = jnp.sqrt(of_weights * sums)
        bound += slope * (cross + slope * (sums / 2 / variance + 1)) / variance
        bound = jnp.where(slope < _LONGEST_BIAS_STEP * variance, bound, jnp.inf)
    if objective.loss.by_class:
        bound, looseness = totals(objective.loss.without_absent(bound))[0], looseness[0]
    return or_infinite(bound), 2 * looseness, total


def exact_penalty_bound(objective: Objective, survey: Survey, point: Point) -> Scalar:
    """The same for a softmax, with the true Newton step in its biases. It takes two passes."""
    loss, design = objective.loss, objective.design

    def measure(block: Block, rows: Rows) -> tuple[Array, Any]:
        p = loss.terms(rows.logits(block, point.theta), rows.y).curvature
        return contract("an,bn->ab", rows.weight * p, p), p

    # The biases' Hessian is a graph Laplacian. A diagonal summed from the rest cancels less.
    links, p = design.scan(measure, objective.rows)
    is_diagonal = identity(len(links))
    diagonal = sum_over(jnp.where(is_diagonal, 0, links), 0)
    diagonal = jnp.where(diagonal > 0, (1 + tolerances(links.dtype).first_jitter) * diagonal, 1)
    # The jitter turns the slope's rounding into a shift of all classes.
    slope = point.gradient[..., -1]
    step = loss.balance(solve_definite(jnp.where(is_diagonal, diagonal, -links), -slope))

    def respond(block: Block, part: tuple[Rows, Array]) -> Array:
        rows, p = part
        return block.weighted_sum(rows.weight * loss.curve(p, rows.y, step[:, None] + 0 * p))

    gradient = point.gradient + design.reduce(respond, (objective.rows, p))
    gradient = objective.penalty.least_subgradient(point.theta, gradient)
    of_bias = jnp.where(jnp.abs(step) < _LONGEST_BIAS_STEP, jnp.abs(slope * step), jnp.inf)
    of_weights = _with_rounding(gradient, survey, point) ** 2 / objective.penalty.l2 / 2
    parts = jnp.where(objective.is_free_bias, of_bias[:, None], of_weights)
    return or_infinite(totals(loss.without_absent(parts))[0])


def _with_rounding(gradient: Theta, survey: Survey, point: Point) -> Theta:
    """The most that its size may be. On large columns, rounding can hide a ridge's whole slope."""
    spread = rough_root(survey.concentration * point.variance[..., None] * survey.squares)
    return jnp.abs(gradient) + 4 * jnp.finfo(gradient.dtype).eps * spread


def rounding_gap(objective: Objective, point: Point, error: Float[Array, "*k"]) -> Scalar:
    """The most that the objective rises when the bias is off by `error`.

    Along the way the curvature grows by no more than the exponential of the logits' change.
    """
    error, coupling = jnp.abs(error), objective.loss.coupling
    curved = coupling * jnp.exp(coupling * error.max()) * point.variance * error * error / 2
    if objective.penalty.reaches_bias:  # No block of a matrix exceeds its size times its diagonal.
        curved += error.size * objective.penalty.stiffness(point.theta)[..., -1] * error * error / 2
    return (jnp.abs(point.gradient[..., -1]) * error + curved).sum()


def most_rise(objective: Objective, survey: Survey, point: Point, step: Theta) -> Scalar:
    """Likewise for a short `step` in all coefficients that crosses no kink. It takes a pass."""
    loss, penalty = objective.loss, objective.penalty

    def visit(block: Block, rows: Rows) -> Array:
        z, dz = block.times(pair(point.theta, step))
        curvature = loss.terms(rows.with_offset(z), rows.y).curvature
        change = loss.contrast(curvature, rows.y, dz)
        curved, largest = loss.weigh(curvature, change) * change, jnp.abs(dz)
        if loss.shape:
            curved, largest = sum_over(curved, 0), largest.max(0)
        span = loss.coupling * largest  # No variance exceeds a quarter of its square.
        curved = jnp.fmin(curved * jnp.exp(span), span * span / 4)
        return totals(jnp.where(rows.weight > 0, rows.weight * curved, 0))[0]

    slope = penalty.least_subgradient(point.theta, point.gradient)
    # That slope is of rounded logits, so the true ones may be a little further along.
    errors = (jnp.finfo(step.dtype).eps / 4 * point.theta) ** 2 * survey.squares
    linear, of_penalty, blurred = totals(
        slope * step, step * penalty.curve(point.theta, step), point.variance[..., None] * errors
    )
    root = jnp.sqrt(objective.design.reduce(visit, objective.rows)) + jnp.sqrt(blurred)
    return jnp.abs(linear) + (of_penalty + root**2) / 2


def logit_rounding(mass: Logits, terms: Logits) -> Logits:
    """The loss that rounding hides in logits whose squared `terms` have this sum.

    A fit matches the rounded logits. Over many rows their errors cancel, but not in a row that has
    a column to itself, as one with a code of 999999 for a missing value does. Its `mass`, of slope
    and curvature, may be the exponential of that error times as large as it looks, up to one.
    """
    error = jnp.minimum(jnp.finfo(terms.dtype).eps * jnp.sqrt(terms), _LARGEST_LOGIT_ERROR)
    return jnp.minimum(mass * jnp.exp(error), mass + 1) * (error / 4) ** 2


def or_infinite(bound: Scalar) -> Scalar:
    return jnp.where(jnp.isnan(bound), jnp.inf, bound)
