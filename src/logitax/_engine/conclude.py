"""Completing the evidence, deciding the status and attaching the derivatives."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._core.control import first_of, keeping_its_rule, select
from .._core.exact import reciprocal
from .._core.models import Model
from .._core.results import FitResult, Status, void_if
from .._core.stages import constant, is_staged, may_be, stage
from .._core.transforms import Static, numpy_promotion
from .._likelihoods import Custom
from .._newton import Existence, Face, is_local_minimum
from .._objective import Objective, Point, Problem, Survey
from .._penalties import Scalar, Theta
from .coefficients import user_coefficients
from .derivatives import Optimum, attach_derivatives, forbid_derivatives
from .options import Options
from .shift import as_found_at, has_own_shift, of_least_penalty
from .state import Ending, State

_NEAR = 1e-5  # A fit that ran out of steps further from its infimum is no model to call SEPARATED.


class Conclusion(NamedTuple):
    """The flags speak of the classes that have weight, whatever the status says.

    Attributes:
        result: the fit, with no derivative, and coefficients in place of a model.
        point: the same in the solver's coordinates.
        direction: there, one that separates the data, or zeros.
        succeeded: whether the fit converged, or stopped early as it was asked to.
        is_coarse: whether only the rounding of its coefficients kept it from converging.
        approaches_optimum: whether it converged or was on its way, so far as is known.
    """

    result: Any
    point: Point
    face: Face | None
    existence: Int[Array, ""]
    direction: Theta
    gap: Scalar  # The last guess at it.
    succeeded: Bool[Array, ""]
    is_coarse: Bool[Array, ""]
    approaches_optimum: Bool[Array, ""]


class Solved(NamedTuple):
    result: FitResult
    separating: Float[Array, " p"]  # Each column's part in the separation, if one was found.
    end: Conclusion


def finish(
    problem: Problem, objective: Objective, survey: Survey, options: Options, s: State, inquiry: Any
) -> Solved:
    if is_staged():  # Few fits need help with their rounding, so that is compiled only for them.
        solved = _finish(problem, objective, survey, options, (s, inquiry), Static(False))
        if not may_be(solved.end.is_coarse, True):
            return solved
    return _finish(problem, objective, survey, options, (s, inquiry), Static(True))


@stage
def _finish(
    problem: Problem,
    objective: Objective,
    survey: Survey,
    options: Options,
    last: Any,
    helps: Static,
) -> Solved:
    fixed, (s, inquiry) = constant((options, last))
    end = constant(conclude(objective, survey, fixed, s, inquiry, helps.value))
    return with_derivatives(problem, objective, survey, options, end)


def conclude(
    objective: Objective,
    survey: Survey,
    options: Options,
    s: State,
    inquiry: Any,
    helps: bool = True,
) -> Conclusion:
    point, bound, face, penalty = s.point, s.bound, inquiry.face, objective.penalty
    tol = options.tolerance(bound.dtype)
    if not (objective.is_convex or (objective.form.matrix and penalty.is_smooth)):
        # At a saddle the step vanishes too. Only a Cholesky factor would have shown that.
        is_minimum = is_local_minimum(objective, survey, point.theta, face, bound < jnp.inf)
        bound = jnp.where(is_minimum, bound, jnp.inf)
    if objective.loss.by_class:
        is_proven = s.is_uninterrupted & (bound <= tol * point.size)
        shifted = _with_best_shift(objective, options, point, face, is_proven)
        if isinstance(objective.loss, Custom):
            loss = as_found_at(objective, objective.loss, point.theta, shifted[0].theta)
            objective = objective.replace(loss=loss)
            shifted = select(loss.ignores_shifts, shifted, (point, face))
        point, face = shifted

    attained, separated = (
        s.existence == each.value for each in (Existence.ATTAINED, Existence.SEPARATED)
    )
    room = tol * point.size - bound
    coefficients, rounding = user_coefficients(objective, survey, point, room if helps else None)
    bound += rounding
    is_bounded = (bound < point.size) & survey.is_in_range
    optimality = jnp.where(is_bounded, bound / (point.size - bound), jnp.inf)
    converged = s.is_uninterrupted & attained & (optimality <= tol)
    ran_out = s.steps >= options.max_steps
    is_near = s.estimate <= _NEAR * jnp.maximum(point.size, survey.entropy)
    # Where the user's loss levels off is judged from the last point, so that must be near too.
    is_near |= ~ran_out & objective.loss.is_log_loss
    stopped_early = s.ending == Ending.EARLY_STOPPING.value
    status = first_of(
        (s.ending == Ending.INVALID_INPUT.value, Status.INVALID_INPUT),
        (s.ending == Ending.OVERFLOW.value, Status.DIVERGED),
        (stopped_early, Status.EARLY_STOPPED),
        ((separated & is_near) | survey.lacks_class, Status.SEPARATED),
        (converged, Status.CONVERGED),
        (ran_out, Status.MAX_STEPS),
        otherwise=Status.STALLED,
    )
    return Conclusion(
        result=(coefficients, status, s.steps, optimality, s.history),
        point=point,
        face=face,
        existence=s.existence,
        direction=jnp.where(separated, inquiry.witness, 0),
        gap=s.estimate,
        succeeded=converged | stopped_early,
        is_coarse=(room > 0) & (rounding > room),
        approaches_optimum=s.is_uninterrupted & ~separated,
    )


def _with_best_shift(
    objective: Objective, options: Options, point: Point, face: Face | None, is_proven: Array
) -> tuple[Point, Face | None]:
    """A weak penalty's slope along a shift of all classes is too small for a solver to follow."""
    penalty, theta = objective.penalty, point.theta
    if penalty.is_elastic_net:
        best, its_face = objective.best_shift(theta), face
        if penalty.is_smooth and options.solver.has_curvature:  # Its steps had no such part.
            return point._replace(theta=best), face
    elif has_own_shift(objective):
        best, its_face = of_least_penalty(objective, theta, face)
        rise = penalty.stated_value(best) - penalty.value(theta)
        is_proven &= rise <= jnp.finfo(theta.dtype).eps * point.size / 2
    else:
        return point, face
    shifted = point.penalised(penalty, -1)._replace(theta=best).penalised(penalty)
    return select(is_proven, (shifted, its_face), (point, face))


def with_derivatives(
    problem: Problem, objective: Objective, survey: Survey, options: Options, end: Conclusion
) -> Solved:
    (coefficients, status, steps, optimality, history), point = end.result, end.point
    if options.early_stopping is None:
        optimum = Optimum(
            objective, survey, point.theta, point.value, end.face, end.approaches_optimum
        )
        theta, value, _ = attach_derivatives(problem, optimum)
    else:
        theta, value = forbid_derivatives((problem, options), (point.theta, point.value))

    if (floor := objective.penalty.floor) is not None:
        value, history = jax.tree.map(lambda values: values - floor, (value, history))
    model = _with_tangent_of(objective.unpack(coefficients), objective, theta)
    result = FitResult(model, status, steps, value, optimality, history)
    separating = jnp.abs(end.direction).reshape(-1, theta.shape[-1]).max(0)
    return Solved(void_if(status == Status.INVALID_INPUT.value, result), separating, end)


@keeping_its_rule
@jax.custom_jvp
def _with_tangent_of(model: Model, objective: Objective, theta: Theta) -> Model:
    """The carefully rounded `model`, with the derivative of the plain map from `theta`."""
    return model


@_with_tangent_of.defjvp
@numpy_promotion()
def _tangent(primals: tuple, tangents: tuple) -> tuple[Model, Model]:
    objective = primals[1]
    center, scale = objective.design.frame
    change = objective.unpack(tangents[2] * reciprocal(scale))
    if objective.has_free_bias:
        bias = change.bias - (change.weights * center[:-1]).sum(-1)
        if not (objective.is_standard and objective.penalty.is_smooth):  # Or all columns balance.
            bias = jnp.where(objective.has_idle_bias, objective.loss.balance(bias), bias)
        change = type(change)(change.weights, bias)
    return _with_tangent_of(*primals), change
