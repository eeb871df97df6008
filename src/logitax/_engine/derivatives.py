"""Derivatives of a fit, from the condition that its gradient stays zero.

The loop is never differentiated (Blondel and others, 2022). See "The implicit derivative" in
docs/mathematics.md.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._core.control import keeping_its_rule, symmetric_solve
from .._core.devices import vary_like
from .._core.transforms import numpy_promotion
from .._newton import (
    Face,
    at_best_shift,
    contrast_system,
    curvature_at,
    hessian_at,
    is_ridge_softmax,
    multiply,
    multiply_contrasts,
)
from .._objective import Objective, Problem, Survey
from .._penalties import Theta
from .shift import free_columns, has_own_shift, pull_at, shift_against, without_shift


class Optimum(NamedTuple):
    """What the loop knew and found. None of it has a derivative."""

    objective: Objective
    survey: Survey
    theta: Theta
    value: Float[Array, ""]
    face: Face | None
    differentiable: Bool[Array, ""]


@keeping_its_rule
@eqx.filter_custom_jvp
def attach_derivatives(
    problem: Problem, optimum: Optimum
) -> tuple[Theta, Float[Array, ""], Theta | None]:
    """`optimum.theta`, its value and its face's `v`, as functions of `problem`."""
    return optimum.theta, optimum.value, None if optimum.face is None else optimum.face.v


@attach_derivatives.defjvp
@numpy_promotion()
def _derivatives(
    primals: tuple[Problem, Optimum], tangents: tuple[Problem, Any]
) -> tuple[Any, Any]:
    problem, optimum = primals
    outputs = attach_derivatives(problem, optimum)  # Higher derivatives come back to this rule.
    fixed, usable = optimum.objective, optimum.differentiable
    theta, _, v = outputs
    theta = jnp.where(usable, theta, 0)  # A failed lane's could overflow.
    face = optimum.face and optimum.face._replace(v=jnp.where(usable, v, 0))

    def conditions(problem: Problem) -> tuple[Theta, Array, Theta | None]:
        objective = fixed.restated(problem, False)  # Slices of X transpose to a pass over X each.
        penalty, slope = objective.penalty, objective.loss_slope(theta)
        value = objective.mean_loss(theta) + penalty.value(theta)
        if is_ridge_softmax(objective) and has_own_shift(objective):
            return slope + at_best_shift(objective, theta, penalty.slope(theta)), value, None
        if face is None:
            return slope + penalty.slope(theta), value, None
        return slope + penalty.smooth_gradient(theta), value, face.split(penalty)[0]

    (slope, _, _), dots = eqx.filter_jvp(conditions, (problem,), (tangents[0],))
    slope_dot, value_dot, prox_dot = (
        jnp.zeros_like(like) if dot is None else dot
        for dot, like in zip(dots, (theta, optimum.value, theta), strict=True)
    )
    objective, rhs = fixed.restated(problem), jnp.where(usable, -slope_dot, 0)
    if face is None:
        theta_dot, v_dot = _solve(objective, optimum, theta, None, rhs), None
    else:
        theta_dot, v_dot = _along_face(
            objective, optimum, theta, face, rhs, jnp.where(usable, prox_dot, 0)
        )
        # What the kinked part adds. Where it has no slope, the coefficients do not move.
        whole = jax.grad(objective.penalty.value)(vary_like(theta, objective.penalty))
        slope += jnp.nan_to_num(whole - objective.penalty.smooth_gradient(theta))
    if has_own_shift(fixed):
        solved, theta_dot = theta_dot, _shifted(objective, primals, tangents[0], theta, theta_dot)
        v_dot = None if v_dot is None else v_dot + (theta_dot - solved)
    value_dot += (slope * theta_dot).sum()
    return outputs, jax.tree.map(
        lambda dot: jnp.where(usable, dot, 0), (theta_dot, value_dot, v_dot)
    )


def _shifted(
    objective: Objective, primals: tuple, problem_dot: Problem, theta: Theta, theta_dot: Theta
) -> Theta:
    """`theta_dot`, with the shift of all classes that keeps the penalty's slope along it zero."""
    problem, optimum = primals
    fixed = optimum.objective
    free = free_columns(fixed, optimum.theta, optimum.face) | is_ridge_softmax(fixed)
    free &= optimum.differentiable
    theta_dot = without_shift(fixed, theta_dot, free)

    def pull(problem: Problem, theta: Theta) -> Theta:
        return pull_at(fixed.restated(problem), theta)

    _, force = eqx.filter_jvp(pull, (problem, theta), (problem_dot, theta_dot))
    return theta_dot + shift_against(objective, theta, force, free)


def _along_face(
    objective: Objective, optimum: Optimum, theta: Theta, face: Face, rhs: Theta, prox_dot: Theta
) -> tuple[Theta, Theta]:
    """The derivatives of the coefficients and of `v`, given that of `prox` at a fixed `v`.

    Across the face that moves the coefficients, as a bound does. Along it, it is a force, as a
    threshold is. Solving for the two together would leave a small difference of large numbers.
    """
    jacobian, root = face.jacobian(objective.penalty), jnp.sqrt(face.steps)
    curvature = curvature_at(objective, theta)
    # Linearised, since some designs' products have a step that cannot be transposed.
    times = jax.linearize(lambda v: multiply(objective, theta, curvature, v), 0 * theta)[1]
    along = jacobian(prox_dot / root)
    across = prox_dot - root * jacobian(along)
    force = rhs - times(across) + along / root + across / face.steps
    x = _solve(objective, optimum, theta, face, jacobian(root * _balance(optimum.objective, force)))
    theta_dot = across + _balance(optimum.objective, root * jacobian(x))
    subgradient_dot = rhs - times(theta_dot)
    return theta_dot, theta_dot + face.steps * subgradient_dot


def _balance(objective: Objective, change: Theta) -> Theta:
    """`change` without any shift of all classes, in the columns whose optimum has a zero mean.

    Those are the columns whose penalty has no kink. The Hessian is nearly singular along their
    shift, and would magnify rounding.
    """
    balanced, kinkless = objective.balance(change), objective.penalty.active(jnp.zeros_like(change))
    return balanced if kinkless is None else jnp.where(kinkless, balanced, change)


def _solve(
    objective: Objective, optimum: Optimum, theta: Theta, face: Face | None, rhs: Theta
) -> Theta:
    """Solve with the Hessian on the active set or the face, differentiably in all but `optimum`."""
    fixed = lax.stop_gradient(theta)
    active = optimum.objective.penalty.active(fixed) if face is None else None
    curvature = curvature_at(objective, theta)
    # The sampled correlations precondition a smooth fit well. They would mislead on a face.
    form_matrix = objective.form.matrix and not objective.penalty.is_smooth
    hessian, _ = hessian_at(optimum.objective, optimum.survey, fixed, form_matrix)
    if has_own_shift(objective):  # It is found afterwards, so its rounding need not be magnified.
        free = free_columns(optimum.objective, optimum.theta, optimum.face)
        share = jnp.where(free, jnp.ones((), rhs.dtype), hessian.shift_share)
        hessian = hessian._replace(shift_share=share)

    def restrict(vector: Theta) -> Theta:
        return vector if active is None else jnp.where(active, vector, 0)

    def times(vector: Theta) -> Theta:
        return restrict(multiply(objective, point, curvature, restrict(vector)))

    def product(vector: Theta) -> Theta:
        if by_contrasts:
            return multiply_contrasts(objective, point, curvature, vector)
        if face is None:
            return times(vector)
        return face.product(face.jacobian(objective.penalty), times, vector)

    def solve(vector: Theta) -> Theta:
        strictness = 1 / hessian.least_share()
        if by_contrasts:
            return contrast_system(hessian, survey).solve_for_a_derivative(vector, strictness)
        # A long shift of all classes would round away whatever more a full solve could find.
        in_full = not objective.loss.by_class or objective.penalty.is_elastic_net
        if fixed_face is not None:
            return fixed_face.system(hessian).solve_for_a_derivative(vector, strictness, in_full)
        vector = _balance(hessian.objective, vector)
        found = hessian.system(active).solve_for_a_derivative(vector, strictness, in_full)
        return _balance(hessian.objective, found)

    def agree(vector: Theta) -> Theta:
        # Changes nothing going forward. Transposed, it gives all devices the same system to
        # solve, though their cotangents may differ.
        axis_name = objective.design.axis_name
        return vector if axis_name is None else lax.pmean(vector, axis_name)

    by_contrasts, rest = is_ridge_softmax(objective), (face, optimum.face, optimum.survey)
    operands = objective, theta, curvature, hessian, active, rest, agree(restrict(rhs))
    objective, point, curvature, hessian, active, rest, rhs = vary_like(operands, operands)
    face, fixed_face, survey = rest
    project = objective.loss.balance if by_contrasts else None
    return vary_like(agree(symmetric_solve(product, rhs, solve, project)), theta)


@keeping_its_rule
@jax.custom_jvp
def forbid_derivatives(inputs: Any, outputs: Any) -> Any:
    """`outputs`, which raise if they are differentiated with respect to `inputs`."""
    return outputs


@forbid_derivatives.defjvp
def _refuse(primals: Any, tangents: Any) -> Any:
    raise ValueError(
        "A fit with `early_stopping` cannot be differentiated: it stops short of the optimum, "
        "where the implicit derivative does not hold. Remove `early_stopping`, or wrap the "
        "fit's arguments in `jax.lax.stop_gradient`."
    )
