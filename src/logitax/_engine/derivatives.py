"""Derivatives of a fit, from the condition that its gradient stays zero.

The loop is never differentiated (Blondel and others, 2022). See "The implicit derivative" in
docs/mathematics.md.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._core.control import keeping_its_rule, symmetric_solve
from .._core.devices import vary_like
from .._core.transforms import T, numpy_promotion
from .._newton import (
    AlongFace,
    Contrasts,
    ContrastsAndShift,
    Face,
    Unknowns,
    active_at,
    curvature_at,
    hessian_at,
    multiply_loss,
)
from .._objective import Objective, Problem, Survey
from .._penalties import Mask, Scalar, Theta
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


class _Change(NamedTuple):
    """A `tangent` of the problem, with the coefficients and the face as functions of it."""

    problem: Problem
    tangent: Any
    optimum: Optimum
    theta: Theta
    face: Any

    @property
    def objective(self) -> Objective:
        return self.optimum.objective.restated(self.problem)

    def of(self, function: Callable[[Objective, Theta], T], theta_dot: Any = None) -> tuple[T, T]:
        """The function's value and its derivative, which is zero for a fit that failed."""

        def stated(problem: Problem, theta: Theta) -> T:
            # In one block, since slices of X transpose to a pass over X each.
            return function(self.optimum.objective.restated(problem, False), theta)

        def filled(like: Array, dot: Array | None) -> Array:
            usable = self.optimum.differentiable
            return jnp.zeros_like(like) if dot is None else jnp.where(usable, dot, 0)

        value, dot = eqx.filter_jvp(stated, (self.problem, self.theta), (self.tangent, theta_dot))
        return value, jax.tree.map(filled, value, dot)


@attach_derivatives.defjvp
@numpy_promotion()
def _derivatives(
    primals: tuple[Problem, Optimum], tangents: tuple[Problem, Any]
) -> tuple[Any, Any]:
    problem, optimum = primals
    outputs = attach_derivatives(problem, optimum)  # Higher derivatives come back to this rule.
    (theta, _, v), usable = outputs, optimum.differentiable
    # A failed lane's numbers could overflow, and at zero a norm has no derivative.
    face = optimum.face and Face(*(jnp.where(usable, x, 1) for x in (v, optimum.face.steps)))
    tangent, fixed = tangents[0], optimum.objective
    fixed = fixed.replace(loss=fixed.loss.changing_by(tangent.likelihood))
    optimum = optimum._replace(objective=fixed)
    if not problem.is_standard:
        # A NaN in the user's own loss or penalty cannot be replaced, and zero times it would reach
        # what the lanes of a `vmap` share. X is safe from it, and too large to copy for each lane.
        tangent = jax.tree.map(lambda dot: jnp.where(usable, dot, 0), tangent).replace(X=tangent.X)
    change = _Change(problem, tangent, optimum, jnp.where(usable, theta, 0), face)
    follow = _on_the_active_set if fixed.penalty.is_smooth_on_faces else _along_the_face
    return outputs, jax.tree.map(lambda dot: jnp.where(usable, dot, 0), follow(change))


def _on_the_active_set(change: _Change) -> tuple[Theta, Scalar, Theta | None]:
    """The derivatives of the outputs, where the slope stays zero in all that no kink holds."""
    optimum, fixed = change.optimum, change.optimum.objective
    active, term = active_at(fixed.penalty, optimum.theta, optimum.face), fixed.penalty.proximal

    def bounded(objective: Objective, _: Theta) -> Theta:
        return change.face.split(fixed.penalty.replace(proximal=objective.penalty.proximal))[0]

    def conditions(objective: Objective, theta: Theta) -> tuple[Theta, Theta, Scalar]:
        penalty = objective.penalty
        value = objective.mean_loss(theta) + penalty.value(theta)
        return objective.loss_slope(theta), penalty.on_a_face().slope(theta), value

    # A bound takes along the coefficients that it holds.
    held_dot = None if term is None or term.is_finite else change.of(bounded)[1]
    (of_loss, of_penalty, _), (*forces, value_dot) = change.of(conditions, held_dot)
    if has_own_shift(fixed):
        theta_dot = _with_its_shift(change, active, forces, held_dot)
    else:
        is_ridge = fixed.loss.by_class and fixed.penalty.is_smooth
        unknowns = (Contrasts if is_ridge else Unknowns)(active)
        theta_dot = _solve(change, unknowns, -unknowns.forces(*forces))
    value_dot += ((of_loss + of_penalty) * theta_dot).sum()
    if held_dot is not None:
        theta_dot += held_dot
    return theta_dot, value_dot, change.face and jnp.zeros_like(theta_dot)  # `v` had no part.


def _with_its_shift(change: _Change, active: Mask, forces: list[Theta], held_dot: Any) -> Theta:
    """A softmax's derivative. A free shift is found more exactly from the penalty's own slope."""
    optimum, fixed = change.optimum, change.optimum.objective
    classes = Unknowns(active)
    unknowns = _and_shift(fixed, classes, classes.restrict(jnp.ones_like(optimum.theta)))
    free = free_columns(fixed, active) & optimum.differentiable
    theta_dot = unknowns.coefficients(_solve(change, unknowns, -unknowns.forces(*forces)), ~free)
    theta_dot = without_shift(fixed, theta_dot, free)
    _, pull_dot = change.of(pull_at, theta_dot if held_dot is None else theta_dot + held_dot)
    return theta_dot + shift_against(change.objective, change.theta, pull_dot, free)


def _and_shift(objective: Objective, classes: Unknowns, is_free: Array) -> ContrastsAndShift:
    follows = objective.loss.without_absent(is_free) > 0
    return ContrastsAndShift(None, classes, objective.loss.unless_it_sees_shifts(follows))


def _along_the_face(change: _Change) -> tuple[Theta, Scalar, Theta]:
    """The same for a user's proximal term, from the derivative of `prox` at a fixed `v`.

    Across the face that moves the coefficients, as a bound does. Along it, it is a force, as a
    threshold is. Solving for the two together would leave a small difference of large numbers.
    """
    objective, fixed = change.objective, change.optimum.objective
    theta, face = change.theta, change.face

    def conditions(objective: Objective, theta: Theta) -> tuple[list[Theta], Scalar, Theta]:
        penalty = objective.penalty
        slopes = [objective.loss_slope(theta), penalty.smooth_gradient(theta)]
        return slopes, objective.mean_loss(theta) + penalty.value(theta), face.split(penalty)[0]

    ((slope, _), _, _), ((of_loss, of_penalty), value_dot, prox_dot) = change.of(conditions)
    unknowns, curvature = AlongFace(None, face, objective.penalty), curvature_at(objective, theta)
    # Linearised, since some designs' products have a step that cannot be transposed.
    times = jax.linearize(lambda v: multiply_loss(objective, curvature, v), 0 * theta)[1]
    along = unknowns.restrict(prox_dot)
    across = prox_dot - unknowns.restrict(along)
    of_loss += times(across)
    of_penalty += objective.penalty.curve(theta, across)
    forces = of_loss, of_penalty - (along + across) / face.steps
    if fixed.loss.by_class:
        whole = _and_shift(fixed, unknowns, lax.stop_gradient(face).leaves_free(fixed.penalty))
        move = whole.coefficients(_solve(change, whole, -whole.forces(*forces)))
    else:
        move = unknowns.restrict(_solve(change, unknowns, -unknowns.forces(*forces)))
    theta_dot = across + move
    subgradient_dot = -(of_loss + times(move) + of_penalty + objective.penalty.curve(theta, move))

    # What the kinked part adds. Where it has no slope, the coefficients do not move.
    smooth = objective.penalty.smooth_gradient(theta)
    kinked = jax.grad(objective.penalty.value)(vary_like(theta, objective.penalty)) - smooth
    slope += smooth + jnp.nan_to_num(kinked)
    value_dot += (slope * theta_dot).sum()
    return theta_dot, value_dot, theta_dot + face.steps * subgradient_dot


def _solve(change: _Change, unknowns: Unknowns, rhs: Array) -> Array:
    """Solve with the Hessian, differentiably in all but the `Optimum`."""
    objective, theta, (fixed, survey, *_) = change.objective, change.theta, change.optimum
    # The sampled correlations precondition a smooth fit well. They would mislead on a face, and
    # know nothing of a shift.
    form_matrix = fixed.form.matrix and (has_own_shift(fixed) or not fixed.penalty.is_smooth)
    if fixed.penalty.is_smooth_on_faces:
        objective, fixed = (o.replace(penalty=o.penalty.on_a_face()) for o in (objective, fixed))
    hessian, _ = hessian_at(fixed, survey, lax.stop_gradient(theta), form_matrix)

    def agree(x: Array) -> Array:
        # Changes nothing going forward. Transposed, it gives all devices the same system to
        # solve, though their cotangents may differ.
        axis_name = fixed.design.axis_name
        return x if axis_name is None else lax.pmean(x, axis_name)

    curvature = curvature_at(objective, theta)
    operands = unknowns, objective, theta, curvature, hessian, survey, agree(rhs)
    unknowns, objective, point, curvature, hessian, survey, rhs = vary_like(operands, operands)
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
