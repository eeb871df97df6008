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
    AlongFace,
    Contrasts,
    ContrastsAndShift,
    Face,
    Unknowns,
    balance,
    curvature_at,
    hessian_at,
    multiply,
)
from .._objective import Objective, Problem, Survey
from .._penalties import Mask, Theta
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

    def conditions(problem: Problem, theta: Theta) -> tuple[Theta, Theta, Array]:
        objective = fixed.restated(problem, False)  # Slices of X transpose to a pass over X each.
        penalty = objective.penalty
        pull = penalty.on_a_face().slope(theta) if is_explicit else penalty.smooth_gradient(theta)
        return objective.loss_slope(theta), pull, objective.mean_loss(theta) + penalty.value(theta)

    is_explicit, active = fixed.penalty.is_smooth_on_faces, fixed.penalty.active(optimum.theta)
    across = prox_dot = None
    if face is not None and optimum.face is not None:
        _, prox_dot = eqx.filter_jvp(
            lambda problem: face.split(fixed.restated(problem).penalty)[0], (problem,), tangents[:1]
        )
        if is_explicit:  # A bound takes with it the coefficients that it holds.
            active = optimum.face.active(fixed.penalty, optimum.theta)
            across = None if prox_dot is None else jnp.where(usable & ~active, prox_dot, 0)

    (*slopes, _), dots = eqx.filter_jvp(conditions, (problem, theta), (tangents[0], across))
    of_loss, of_penalty, value_dot, prox_dot = (
        jnp.zeros_like(like) if dot is None else jnp.where(usable, dot, 0)
        for dot, like in zip((*dots, prox_dot), (theta, theta, optimum.value, theta), strict=True)
    )
    objective, slope = fixed.restated(problem), slopes[0] + slopes[1]
    if is_explicit or face is None:
        theta_dot = _of_active(objective, optimum, theta, active, -of_loss, -of_penalty)
        v_dot = None if v is None else jnp.zeros_like(v)  # Only its face was used.
    else:
        rhs = -(of_loss + of_penalty)
        theta_dot, v_dot = _along_face(objective, optimum, theta, face, rhs, prox_dot)
        # What the kinked part adds. Where it has no slope, the coefficients do not move.
        whole = jax.grad(objective.penalty.value)(vary_like(theta, objective.penalty))
        slope += jnp.nan_to_num(whole - objective.penalty.smooth_gradient(theta))
    across = 0 if across is None else across
    theta_dot += across
    if has_own_shift(fixed):
        theta_dot = _shifted(objective, primals, tangents[0], theta, theta_dot)
    value_dot += (slope * (theta_dot - across)).sum()
    return outputs, jax.tree.map(
        lambda dot: jnp.where(usable, dot, 0), (theta_dot, value_dot, v_dot)
    )


def _of_active(
    objective: Objective, optimum: Optimum, theta: Theta, active: Mask, *forces: Theta
) -> Theta:
    """The derivative of the `active` coefficients. `_shifted` will add any shift that is free."""
    fixed = optimum.objective
    if not has_own_shift(fixed):
        is_ridge = fixed.loss.by_class and fixed.is_standard and fixed.penalty.is_smooth
        unknowns = (Contrasts if is_ridge else Unknowns)(active)
        return _solve(unknowns, objective, optimum, theta, unknowns.forces(*forces))
    follows = fixed.loss.without_absent(Unknowns(active).restrict(jnp.ones_like(optimum.theta))) > 0
    parts = ContrastsAndShift(active, follows)
    found = _solve(parts, objective, optimum, theta, parts.forces(*forces))
    return parts.coefficients(found, ~free_columns(fixed, optimum.theta, optimum.face))


def _shifted(
    objective: Objective, primals: tuple, problem_dot: Problem, theta: Theta, theta_dot: Theta
) -> Theta:
    """`theta_dot`, with the shift of all classes that keeps the penalty's slope along it zero."""
    problem, optimum = primals
    fixed = optimum.objective
    free = free_columns(fixed, optimum.theta, optimum.face) & optimum.differentiable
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
    force = jacobian(root * balance(optimum.objective, force))
    x = _solve(AlongFace(None, face, optimum.face), objective, optimum, theta, force)
    theta_dot = across + balance(optimum.objective, root * jacobian(x))
    subgradient_dot = rhs - times(theta_dot)
    return theta_dot, theta_dot + face.steps * subgradient_dot


def _solve(
    unknowns: Unknowns, objective: Objective, optimum: Optimum, theta: Theta, rhs: Array
) -> Array:
    """Solve with the Hessian, differentiably in all but `optimum`."""
    fixed, survey, axis_name = optimum.objective, optimum.survey, objective.design.axis_name
    # The sampled correlations precondition a smooth fit well. They would mislead on a face, and
    # know nothing of a shift.
    form_matrix = fixed.form.matrix and (has_own_shift(fixed) or not fixed.penalty.is_smooth)
    if fixed.penalty.is_smooth_on_faces:
        objective, fixed = (o.replace(penalty=o.penalty.on_a_face()) for o in (objective, fixed))
    hessian, _ = hessian_at(fixed, survey, lax.stop_gradient(theta), form_matrix)

    def agree(x: Array) -> Array:
        # Changes nothing going forward. Transposed, it gives all devices the same system to
        # solve, though their cotangents may differ.
        return x if axis_name is None else lax.pmean(x, axis_name)

    operands = unknowns, objective, theta, curvature_at(objective, theta), hessian, survey
    operands, rhs = vary_like((operands, rhs := agree(rhs)), operands, rhs)
    unknowns, objective, point, curvature, hessian, survey = operands
    found = symmetric_solve(
        lambda x: unknowns.multiply(objective, point, curvature, x),
        rhs,
        lambda rhs: unknowns.solve(hessian, survey, rhs),
        lambda x: unknowns.project(objective, x),
    )
    return vary_like(agree(found), theta)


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
