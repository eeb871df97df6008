"""Finding the Newton step, in a basis or by products, and what one turn hands to the next."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._core.kernels import totals
from .._core.lanes import one_lane_at_a_time
from .._core.tolerances import tolerances
from .._objective import Objective, Point, Survey
from .._penalties import Mask, Scalar, Theta
from .basis import first_basis, step_in_basis
from .face import Face
from .face_search import step_by_prox
from .hessian import Hessian, KeptMatrix, hessian_at
from .inexact import held_back, noise_variance, solve_tolerance
from .lasso_step import lasso_step
from .linear import JITTER_GROWTH
from .swamping import swamping_of

_LOWER_DAMPING = 64  # The factor, when damping is found to hold back a real direction.


class Inquiry(NamedTuple):
    """What one turn hands to the next.

    Attributes:
        basis: None unless a smooth objective's Hessian is formed.
        damping: the jitter of that Hessian, or else the `Hessian.damping`.
        failed: whether the last turn met negative curvature. The next then does without it.
        witness: the coefficients of the search; once that finds separation, its direction.
        searches: how many turns the search has taken.
        feasible: whether the last turn was exact and predicted only positive probabilities.
        swamped: whether any turn found swamped columns to be collinear. None is exact after that.
        face: where the last step under a proximal term ended.
        kept: the matrix that guided that step, and may guide the next.
    """

    basis: Float[Array, "q *shape"] | None
    damping: Scalar
    failed: Int[Array, ""]
    witness: Theta
    searches: Int[Array, ""]
    feasible: Int[Array, ""]
    swamped: Int[Array, ""]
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
        return Inquiry(basis, damping, no, zeros, no, no, no, face, kept)


class Step(NamedTuple):
    """
    Attributes:
        exact: whether it is accurate in every direction.
        conditioned: as in `BasisStep`, and so is `removable`.
        allowance: a gain that the decrement leaves out.
        kinked: with a proximal term, a bound on the kinked part's change along it.
        hessian: None for a step in a basis, and so is `is_suspect`, which is as in `Swamping`.
    """

    direction: Theta
    decrement: Scalar
    exact: Bool[Array, ""]
    conditioned: Any
    allowance: Any
    removable: Any
    kinked: Scalar | None = None
    hessian: Hessian | None = None
    is_suspect: Any = None


def step_by_matrix(
    objective: Objective,
    survey: Survey,
    point: Point,
    inquiry: Inquiry,
    free: Mask,
    searching: Any,
    enabled: Any,
    sampled: Any,
) -> tuple[Step, Inquiry]:
    """For a smooth objective whose Hessian is formed."""
    theta, basis, least = point.theta, inquiry.basis, tolerances(point.theta.dtype).first_jitter
    assert basis is not None
    if free is not None:  # The search moves only the unpenalised coefficients.
        basis = jnp.where(
            searching & (inquiry.searches == 0), first_basis(objective, theta, True) * free, basis
        )
    find = one_lane_at_a_time(step_in_basis, enabled) if objective.form.by_lane else step_in_basis
    step = find(objective, survey, point, basis, inquiry.damping, sampled)
    jitter = jnp.maximum(
        inquiry.damping * jnp.where(step.failed, JITTER_GROWTH, 1 / JITTER_GROWTH), least
    )
    inquiry = inquiry._replace(basis=step.basis, damping=jitter, failed=step.failed)
    found = step.direction, step.decrement, step.resolved
    return Step(*found, step.conditioned, step.rounding, step.removable), inquiry


def step_by_products(
    objective: Objective,
    survey: Survey,
    point: Point,
    inquiry: Inquiry,
    free: Mask,
    searching: Any,
    enabled: Any,
    strict: Any,
) -> tuple[Step, Inquiry]:
    """For any other. The solve is exact only once the relative gap is below `strict`."""
    theta, penalty, eps = point.theta, objective.penalty, jnp.finfo(point.theta.dtype).eps
    forms_matrix = objective.form.matrix and inquiry.kept is None
    hessian, gradient = hessian_at(objective, survey, theta, forms_matrix, inquiry.damping)
    if inquiry.kept is not None:
        hessian, kept = hessian.guided_by(inquiry.kept)
        inquiry = inquiry._replace(kept=kept)
    hessian = hessian.kept_convex()
    if gradient is not None and penalty.smooth:
        gradient += penalty.smooth_gradient(theta)
    gradient = (
        point.gradient if gradient is None else jnp.where(searching, gradient, point.gradient)
    )
    swamping = swamping_of(hessian, survey, point)
    gradient += swamping.probe()
    point = point._replace(gradient=hessian.shift_free(gradient, theta))
    tolerance = solve_tolerance(hessian, survey, point, swamping.is_suspect, strict, searching)
    allowance, removable, kinked = 0.0, 0.0, None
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
        is_unknown = jnp.minimum(violation, 0) ** 2 <= swamping.rounding
        is_unknown &= swamping.is_swamped & (theta + solution.x == 0)
        is_unknown &= searching is None or ~searching
        violation = jnp.maximum(violation - rounding, 0)
        gain = jnp.fmin(violation * violation / penalty.l2, violation / penalty.l1 * point.size)
        (allowance,) = totals(jnp.where(is_unknown, jnp.inf, jnp.where(violation > 0, gain, 0)))
    else:
        solution = hessian.system(free).solve(-point.gradient, tolerance, enabled)
    is_strict = (solution.decrement < strict * point.size) | (searching is not None and searching)
    found = solution.x, solution.decrement, solution.accurate & is_strict
    step = Step(*found, False, allowance, removable, kinked, hessian, swamping.is_suspect)
    return step, inquiry._replace(failed=~solution.accurate & (inquiry.failed == 0))


def checked_by_rows(
    step: Step, loss_slope: Scalar, survey: Survey, point: Point, inquiry: Inquiry, searching: Any
) -> tuple[Step, Inquiry]:
    """A step by products, once a pass over the rows has summed the `loss_slope` along it.

    That gives the decrement without the gradient's rounding, which collinear columns magnify.
    """
    assert step.hessian is not None
    objective, theta, direction = step.hessian.objective, point.theta, step.direction
    penalty, limits = objective.penalty, tolerances(theta.dtype)
    kinked = penalty.kinked_change(theta, direction) if step.kinked is None else step.kinked
    shift = gains = jnp.zeros_like(theta)
    if objective.loss.by_class and penalty.is_smooth:  # A solve cannot see a shift of all classes.
        shift = objective.best_shift(theta + direction) - (theta + direction)
        gains = shift * penalty.curve(theta, shift)
    of_penalty, gain = totals(penalty.smooth_gradient(theta) * direction, gains)
    slope = jnp.abs(loss_slope + of_penalty + kinked)

    held = held_back(step.hessian, survey, step.is_suspect, direction, step.decrement, slope)
    at_stake = held.at_stake if searching is None else jnp.where(searching, 0, held.at_stake)
    is_held_back = held.surely | (at_stake > limits.default_tol * point.size)
    lowered = jnp.maximum(inquiry.damping / _LOWER_DAMPING, limits.eps**2)
    swamped = jnp.maximum(held.swamped & (searching is None or ~searching), inquiry.swamped)
    damping = jnp.where(is_held_back, lowered, inquiry.damping)
    inquiry = inquiry._replace(damping=damping, swamped=swamped)

    is_smooth = penalty.is_smooth | (searching is not None and searching)
    decrement = jnp.where(is_smooth, jnp.minimum(step.decrement, slope), step.decrement)
    exact = step.exact & ~(is_held_back | held.perhaps) & (swamped == 0)
    allowance = step.allowance + at_stake + jnp.abs(gain)  # Rounding can make that negative.
    step = step._replace(decrement=decrement, exact=exact, allowance=allowance)
    return step._replace(direction=direction + shift), inquiry
