"""One turn of Newton's method: find the step, and see what it would do to each row.

If the probabilities that the step predicts are positive they are a dual point, so the gap is at
most the Newton decrement and the optimum is attained. The search for separation is the same turn
on another loss, so the two share their compiled code.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from .._core.control import first_of
from .._core.kernels import sum_over, totals
from .._core.tolerances import tolerances
from .._designs import Block
from .._objective import Objective, Point, Rows, Survey
from .._penalties import Recession, Scalar, Theta
from .along_step import best_length, beyond_the_model
from .gap import logit_rounding, or_infinite
from .separation import (
    OVERLAP_DECREMENT,
    Existence,
    as_barrier,
    growing_part,
    is_unpenalised,
    largest_by_column,
    raised_and_lowered,
)
from .step import Inquiry, Step, checked_by_rows, step_by_matrix, step_by_products

_NEAR = 2e-6  # The relative decrement below which a step may be the last.


class Examination(NamedTuple):
    """
    Attributes:
        kinked: with a proximal term, a bound on the kinked part's change along the `step`.
        decrement: near the optimum, twice the gap.
        bound: on the gap, if the step is `exact`.
        exact: whether the step is accurate in every direction. If not, another turn may be.
        remainder: a forecast of the gap after the step.
    """

    step: Theta
    kinked: Scalar | None
    decrement: Scalar
    bound: Scalar
    exact: Bool[Array, ""]
    remainder: Scalar
    existence: Int[Array, ""]


class _Effect(NamedTuple):
    """What a step would do to the rows, summed over them.

    Attributes:
        slope: the loss's, along the step.
        fourth_moment: of the logits' changes. The gap after the step goes as this.
        blurred: the loss that the logits' rounding hides.
        infeasible: the probability of the pairs that the step at least halves.
        n_infeasible: how many rows have such a pair.
        n_raised: in how many the step's growing part raises a margin; None if there is no search.
        n_lowered: likewise.
    """

    slope: Scalar
    fourth_moment: Scalar
    blurred: Scalar
    infeasible: Scalar
    n_infeasible: Scalar
    n_raised: Any = None
    n_lowered: Any = None


def examine(
    objective: Objective,
    survey: Survey,
    point: Point,
    inquiry: Inquiry,
    searching: Any,
    enabled: Any,
    strict: Any = 0.0,
    sampled: Bool[Array, ""] | None = None,
) -> tuple[Examination, Inquiry]:
    """A turn at `point`, or while `searching` at the witness. That is None if it cannot be.

    A solve by products is made exact only once the relative gap is below `strict`, or small.

    A turn that is `sampled` reads only the sample. Its rows alone then move to the dual point, each
    `stride` times as far, which makes the bound that many times the decrement.
    """
    stated, was_convexified, free = objective.penalty, inquiry.failed, None
    loss = objective.loss.convexified(1.0 * was_convexified + 0 * point.size)
    objective = objective.replace(loss=loss)
    if searching is not None:
        free = ~(searching & stated.covers())
        objective = as_barrier(objective, searching)
        point = point._replace(theta=jnp.where(searching, inquiry.witness, point.theta))
    if inquiry.basis is None:
        step, inquiry = step_by_products(
            objective, survey, point, inquiry, free, searching, enabled, jnp.maximum(strict, _NEAR)
        )
    else:
        step, inquiry = step_by_matrix(
            objective, survey, point, inquiry, free, searching, enabled, sampled
        )

    theta, growing = point.theta, None
    if searching is not None:
        growing = growing_part(objective.balance(step.direction), theta, survey)
        for term in stated.smooth:
            growing = term.flat_part(growing)
    effect = _effect_on_rows(objective, theta, step, growing, sampled)
    # For the search any positive multipliers will do, however their margins round.
    blurred = effect.blurred if searching is None else jnp.where(searching, 0, effect.blurred)
    step = step._replace(allowance=step.allowance + blurred)
    if step.hessian is not None:
        step, inquiry = checked_by_rows(step, effect.slope, survey, point, inquiry, searching)
    direction, decrement, exact, allowance = *step[:3], step.allowance
    if not all(term.is_quadratic for term in stated.smooth):
        allowance += beyond_the_model(objective, survey, point, direction)
        if stated.is_convex:
            length = best_length(objective.penalty, theta, direction, decrement, enabled)
            step = step._replace(
                direction=length * direction,
                kinked=None if step.kinked is None else length * step.kinked,
            )

    exact &= survey.is_in_range
    exact &= loss.is_log_loss | (was_convexified == 0)
    if sampled is not None:  # Anything doubtful is for all rows to decide.
        exact &= ~sampled | (step.conditioned & (effect.n_infeasible == 0))
    feasible = exact & (effect.n_infeasible == 0)
    attained, separated = feasible & step.conditioned & loss.is_log_loss, False
    if growing is not None and searching is not None:
        separated = searching & (effect.n_raised > 0) & (effect.n_lowered == 0)
        overlaps = exact & (decrement + allowance < OVERLAP_DECREMENT)
        for term in stated.smooth:
            if isinstance(term, Recession):
                overlaps &= decrement < term.largest_decrement(tolerances(theta.dtype).cancellation)
        attained = jnp.where(searching, overlaps, attained)
        if stated.smooth:
            separated &= is_unpenalised(objective.penalty, growing)
        witness = jnp.where(separated, growing, jnp.where(searching, theta + direction, 0))
        inquiry = inquiry._replace(witness=witness, searches=inquiry.searches + searching)
    existence = first_of(
        (separated, Existence.SEPARATED),
        (attained, Existence.ATTAINED),
        otherwise=Existence.UNKNOWN,
    )

    # Infeasible pairs are separated, or belong to outliers whose curvature hides what the other
    # rows want. Leaving them out would lower the objective by their probability. It would also lift
    # the curvature that they add, at most that probability times the largest entry squared.
    hidden = decrement / point.size * (effect.infeasible * survey.squared_outlier)
    bound = objective.for_all_rows(decrement + allowance, sampled) + effect.infeasible + hidden
    # A step that is mostly the gradient's rounding may be along a dependence not yet found.
    remainder = effect.fourth_moment / 4 + step.removable
    exam = Examination(
        step.direction, step.kinked, decrement, or_infinite(bound), exact, remainder, existence
    )
    return exam, inquiry._replace(feasible=jnp.int32(feasible), failed=jnp.int32(inquiry.failed))


def _effect_on_rows(
    objective: Objective, theta: Theta, step: Step, growing: Theta | None, sampled: Any
) -> _Effect:
    loss, size = objective.loss, theta * theta
    if step.hessian is None and loss.by_class:  # The result will be balanced, and rounded again.
        size = jnp.maximum(size, objective.balance(theta) ** 2)
    vectors, squares = [theta, objective.for_all_rows(step.direction, sampled)], [size]
    if growing is not None:
        vectors, squares = [*vectors, growing], [*squares, largest_by_column(growing) ** 2]

    def products(block: Block, vectors: list[Array]) -> Any:
        # One product for all of them is the smaller program, but the slower for a few vectors.
        is_rare = step.hessian is None and not loss.shape and len(vectors) > 1
        return block.times(jnp.stack(vectors)) if is_rare else map(block.times, vectors)

    def visit(block: Block, rows: Rows) -> tuple[Array, ...]:
        z, dz, *of_growing = products(block, vectors)
        sizes, *its_terms = products(block.squared(), squares)
        z = rows.with_offset(z)
        _, residual, variance, curvature = terms = loss.terms(z, rows.y)
        change = loss.contrast(curvature, rows.y, dz)
        infeasible = loss.infeasible(z, rows.y, terms, change)
        blurred = logit_rounding(variance + jnp.abs(residual), sizes)
        per_pair = residual * change, variance * change**2 * change**2, blurred
        per_row = (sum_over(each.reshape(-1, len(rows.weight)), 0) for each in per_pair)
        moved = raised_and_lowered(objective, rows, *of_growing, *its_terms) if of_growing else ()
        counted = (rows.weight > 0) & (infeasible > 0), *moved
        return totals(
            *(jnp.where(rows.weight > 0, rows.weight * each, 0) for each in (*per_row, infeasible)),
            *counted,
        )

    return _Effect(*objective.design.reduce(visit, objective.rows, sampled))
