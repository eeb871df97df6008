"""One turn of Newton's method: find the step, and see what it would do to each row.

If the probabilities that the step predicts are positive they are a dual point, so the gap is at
most the Newton decrement and the optimum is attained. The search for separation is the same turn
on another loss, so the two share their compiled code.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._core.tolerances import tolerances
from .._core.transforms import first_of, sum_over, totals
from .._designs import Block
from .._objective import Objective, Point, Rows, Survey
from .._penalties import Mask, Scalar, Theta
from .basis import first_basis, step_in_basis
from .face import Face
from .face_search import step_by_prox
from .gap import logit_rounding, or_infinite
from .hessian import Hessian, KeptMatrix, hessian_at
from .inexact import held_back, noise_variance, solve_tolerance
from .lasso_step import lasso_step
from .linear import JITTER_GROWTH
from .separation import (
    OVERLAP_DECREMENT,
    Existence,
    as_barrier,
    growing_part,
    is_unpenalised,
    largest_by_column,
    raised_and_lowered,
)

_NEAR = 2e-6  # The relative decrement below which a step may be the last.
_LOWER_DAMPING = 64  # The factor, when damping is found to hold back a real direction.
_LOOK_AHEAD = 4  # Steps that a penalty's curvature must last for its model to be trusted.
_LEAST_HOLD = 1e-4  # Of a column's own curvature: what is left beside a correlation of 0.9999.
_SLOPE_ROUNDINGS = 16  # By which a penalty's slope may miss its forecast.
_LEAST_SQUARE = 1e-6  # Stands in for an empty column's mean square.


class Inquiry(NamedTuple):
    """What one turn hands to the next.

    Attributes:
        basis: None unless a smooth objective's Hessian is formed.
        damping: the jitter of that Hessian, or else the `Hessian.damping`.
        failed: whether the last turn met negative curvature. The next then does without it.
        witness: the coefficients of the search; once that finds separation, its direction.
        searches: how many turns the search has taken.
        feasible: whether the last turn was exact and predicted only positive probabilities.
        face: where the last step under a proximal term ended.
        kept: the matrix that guided that step, and may guide the next.
    """

    basis: Float[Array, "q *shape"] | None
    damping: Scalar
    failed: Int[Array, ""]
    witness: Theta
    searches: Int[Array, ""]
    feasible: Int[Array, ""]
    face: Face | None
    kept: KeptMatrix | None

    @staticmethod
    def start(objective: Objective, theta: Theta) -> "Inquiry":
        limits, no = tolerances(theta.dtype), jnp.int32(0)
        has_basis = objective.form.matrix and objective.penalty.is_smooth
        damping = limits.first_jitter if has_basis else limits.curvature_floor
        face = Face(theta, jnp.ones_like(theta)) if objective.penalty.proximal else None
        basis, zeros = first_basis(objective, theta) if has_basis else None, jnp.zeros_like(theta)
        kept, damping = None, jnp.asarray(damping, theta.dtype)
        if face is not None and objective.form.matrix and objective.loss.is_log_loss:
            kept = KeptMatrix(jnp.zeros((theta.size, theta.size), theta.dtype), zeros)
        return Inquiry(basis, damping, no, zeros, jnp.int32(0), no, face, kept)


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


class _Step(NamedTuple):
    direction: Theta
    decrement: Scalar
    exact: Bool[Array, ""]
    conditioned: Any = False  # As in `BasisStep`.
    allowance: Any = 0.0  # A gain that the decrement leaves out.
    removable: Any = 0.0  # As in `BasisStep`.
    kinked: Scalar | None = None
    hessian: Hessian | None = None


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
    limits, free, stated = tolerances(point.theta.dtype), None, objective.penalty
    objective = objective.replace(
        loss=objective.loss.convexified(1.0 * inquiry.failed + 0 * point.size)
    )
    if searching is not None:
        free = ~(searching & objective.penalty.covers())
        objective = as_barrier(objective, searching)
        point = point._replace(theta=jnp.where(searching, inquiry.witness, point.theta))
    theta, loss, penalty = point.theta, objective.loss, objective.penalty
    was_convexified = inquiry.failed
    if inquiry.basis is None:
        step, inquiry = _step_by_products(
            objective, survey, point, inquiry, free, searching, enabled, jnp.maximum(strict, _NEAR)
        )
    else:
        step, inquiry = _step_by_matrix(objective, survey, point, inquiry, free, searching, sampled)
    direction = step.direction
    growing = None if searching is None else growing_part(loss.balance(direction), theta, survey)
    vectors, squares = [theta, objective.for_all_rows(direction, sampled)], [theta * theta]
    if growing is not None:
        vectors, squares = [*vectors, growing], [*squares, largest_by_column(growing) ** 2]

    def products(block: Block, vectors: list[Array]) -> Any:
        # One product for all of them is the smaller program, but the slower for a few vectors.
        is_rare = step.hessian is None and not loss.shape and len(vectors) > 1
        return block.times(jnp.stack(vectors)) if is_rare else map(block.times, vectors)

    def visit(block: Block, rows: Rows) -> tuple[Array, ...]:
        z, dz, *of_growing = products(block, vectors)
        terms, *its_terms = products(block.squared(), squares)
        z = rows.with_offset(z)
        _, residual, variance, curvature = loss.terms(z, rows.y)
        infeasible, change = loss.infeasible(z, rows.y, dz), loss.contrast(curvature, rows.y, dz)
        blurred = logit_rounding(variance + jnp.abs(residual), terms)
        per_pair = residual * change, variance * change**2 * change**2, blurred
        per_row = (sum_over(each.reshape(-1, len(rows.weight)), 0) for each in per_pair)
        moved = raised_and_lowered(objective, rows, *of_growing, *its_terms) if of_growing else ()
        counted = (rows.weight > 0) & (infeasible > 0), *moved
        return totals(
            *(jnp.where(rows.weight > 0, rows.weight * each, 0) for each in (*per_row, infeasible)),
            *counted,
        )

    slope, remainder, blurred, infeasible, n_infeasible, *moved = objective.design.reduce(
        visit, objective.rows, sampled
    )
    if searching is not None:  # Any positive multipliers will do, however their margins round.
        blurred = jnp.where(searching, 0, blurred)
    decrement, exact, allowance = step.decrement, step.exact, step.allowance + blurred
    if step.hessian is not None:
        # The decrement again, without the gradient's rounding, which collinear columns magnify.
        kinked = penalty.kinked_change(theta, direction) if step.kinked is None else step.kinked
        slope = jnp.abs(slope + totals(penalty.smooth_gradient(theta) * direction)[0] + kinked)
        is_held_back, at_stake = held_back(step.hessian, survey, direction, decrement, slope)
        at_stake = at_stake if searching is None else jnp.where(searching, 0, at_stake)
        is_held_back |= at_stake > limits.default_tol * point.size
        lowered = jnp.maximum(inquiry.damping / _LOWER_DAMPING, limits.eps**2)
        inquiry = inquiry._replace(damping=jnp.where(is_held_back, lowered, inquiry.damping))
        exact, allowance = exact & ~is_held_back, allowance + at_stake
        decrement = jnp.where(
            penalty.is_smooth | (searching is not None and searching),
            jnp.minimum(decrement, slope),
            decrement,
        )
        if loss.by_class:  # A shift of all classes is too flat for the solve to see.
            shift = objective.best_shift(theta + direction) - (theta + direction)
            direction += shift * (penalty.proximal is None and penalty.l1 is None)
            allowance += totals(shift * penalty.curve(theta, shift))[0] * penalty.is_smooth
    if not all(term.is_quadratic for term in penalty.smooth):
        allowance += _beyond_the_model(objective, survey, point, direction)

    # Infeasible pairs are separated, or belong to outliers whose curvature hides what the other
    # rows want. Leaving them out would lower the objective by their probability. It would also lift
    # the curvature that they add, at most that probability times the largest entry squared.
    outlier = survey.outlier
    hidden = (decrement / point.size * outlier) * (infeasible * outlier)
    exact &= outlier < jnp.finfo(theta.dtype).max ** 0.45  # No product has overflowed.
    exact &= loss.is_log_loss | (was_convexified == 0)
    if sampled is not None:  # Anything doubtful is for all rows to decide.
        exact &= ~sampled | (step.conditioned & (n_infeasible == 0))
    feasible = exact & (n_infeasible == 0)
    attained, separated = feasible & step.conditioned & loss.is_log_loss, False
    if growing is not None and searching is not None:
        separated = searching & (moved[0] > 0) & (moved[1] == 0)
        attained = jnp.where(
            searching, exact & (decrement + allowance < OVERLAP_DECREMENT), attained
        )
        if stated.smooth:  # If the prior stops it, the fit's own last step is the evidence.
            is_stopped = separated & ~is_unpenalised(stated, growing)
            feasible = jnp.where(searching, inquiry.feasible > 0, feasible)
            attained, separated = attained | (is_stopped & feasible), separated & ~is_stopped
        witness = jnp.where(separated, growing, jnp.where(searching, theta + direction, 0))
        inquiry = inquiry._replace(witness=witness, searches=inquiry.searches + searching)
    existence = first_of(
        (separated, Existence.SEPARATED),
        (attained, Existence.ATTAINED),
        otherwise=Existence.UNKNOWN,
    )
    bound = or_infinite(
        objective.for_all_rows(decrement + allowance, sampled) + infeasible + hidden
    )
    # A step that is mostly the gradient's rounding may be along a dependence not yet found.
    remainder = remainder / 4 + step.removable
    exam = Examination(direction, step.kinked, decrement, bound, exact, remainder, existence)
    return exam, inquiry._replace(feasible=jnp.int32(feasible), failed=jnp.int32(inquiry.failed))


def _step_by_matrix(
    objective: Objective,
    survey: Survey,
    point: Point,
    inquiry: Inquiry,
    free: Mask,
    searching: Any,
    sampled: Any,
) -> tuple[_Step, Inquiry]:
    theta, basis, least = point.theta, inquiry.basis, tolerances(point.theta.dtype).first_jitter
    assert basis is not None
    if free is not None:  # The search moves only the unpenalised coefficients.
        basis = jnp.where(
            searching & (inquiry.searches == 0), first_basis(objective, theta) * free, basis
        )
    step = step_in_basis(objective, survey, point, basis, inquiry.damping, sampled)
    jitter = jnp.maximum(
        inquiry.damping * jnp.where(step.failed, JITTER_GROWTH, 1 / JITTER_GROWTH), least
    )
    inquiry = inquiry._replace(basis=step.basis, damping=jitter, failed=step.failed)
    return _Step(
        step.direction,
        step.decrement,
        step.resolved,
        step.conditioned,
        step.rounding,
        step.removable,
    ), inquiry


def _step_by_products(
    objective: Objective,
    survey: Survey,
    point: Point,
    inquiry: Inquiry,
    free: Mask,
    searching: Any,
    enabled: Any,
    strict: Any,
) -> tuple[_Step, Inquiry]:
    theta, penalty, eps = point.theta, objective.penalty, jnp.finfo(point.theta.dtype).eps
    forms_matrix = objective.form.matrix and inquiry.kept is None
    hessian, gradient = hessian_at(objective, survey, theta, forms_matrix, inquiry.damping)
    if inquiry.kept is not None:
        hessian, kept = hessian.guided_by(inquiry.kept)
        inquiry = inquiry._replace(kept=kept)
    gradient = (
        point.gradient if gradient is None else jnp.where(searching, gradient, point.gradient)
    )
    point = point._replace(gradient=hessian.shift_free(gradient, theta))
    tolerance = solve_tolerance(hessian, survey, point, strict, searching)
    allowance, removable, kinked, is_strict = 0.0, 0.0, None, True
    if penalty.proximal:
        found = step_by_prox(hessian, survey, point, tolerance, enabled)
        solution, kinked, face, size, solves = found
        # The rounding in `prox` can make a solve rough though its step is short. Try for a finer,
        # unless the damping is so low that it would find only rounding.
        is_damped = inquiry.damping > _LOWER_DAMPING * eps**2
        removable = jnp.where(is_damped & (size >= strict * point.size), size, 0)
        kept = inquiry.kept
        if kept is not None:  # Where the face was hard to find, only the true matrix will do.
            kept = kept._replace(diagonal=jnp.where(solves == 1, kept.diagonal, 0))
        inquiry = inquiry._replace(face=face, kept=kept)
    elif penalty.l1 is not None:
        solution, violation = lasso_step(hessian, point, free, tolerance, enabled)
        # What a zero can gain by moving is bounded by the ridge, or by scaling the dual point down
        # until no zero wants to. The Hessian's diagonal says nothing: a twin may give way.
        rounding = jnp.sqrt(noise_variance(survey) * hessian.diagonal) + 4 * eps * penalty.l1
        violation = jnp.maximum(violation - rounding, 0)
        gain = jnp.fmin(violation * violation / penalty.l2, violation / penalty.l1 * point.size)
        (allowance,) = totals(jnp.where(violation > 0, gain, 0))
    else:
        solution = hessian.solve(-point.gradient, free, tolerance, enabled)
        is_strict = (solution.decrement < strict * point.size) | (
            searching is not None and searching
        )
    step = _Step(
        solution.x,
        solution.decrement,
        solution.accurate & is_strict,
        False,
        allowance,
        removable,
        kinked,
        hessian,
    )
    return step, inquiry._replace(failed=~solution.accurate & (inquiry.failed == 0))


def _beyond_the_model(objective: Objective, survey: Survey, point: Point, step: Theta) -> Scalar:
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
