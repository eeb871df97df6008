"""What the implicit derivative solves for, and so which form the Hessian takes in its system."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .._core.module import Module
from .._objective import Objective, Survey
from .._penalties import Mask, Penalty, Theta
from .face import Face, is_rounding
from .hessian import Hessian, multiply
from .linear import System

_ROUNDINGS = 8  # Of the Jacobian J of a proximal map.


class Unknowns(Module):
    """The coefficients that are `active`, since no kink holds them."""

    active: Mask

    def restrict(self, x: Theta) -> Theta:
        """The change of the coefficients that `x` stands for."""
        return x if self.active is None else jnp.where(self.active, x, 0)

    def forces(self, of_loss: Theta, of_penalty: Theta) -> Array:
        """The slope in the unknowns, from the two parts of that in the coefficients."""
        return self.felt(of_loss + of_penalty)

    def felt(self, force: Theta, x: Theta | None = None) -> Theta:
        """The transpose of `restrict`, plus what a curved face adds for a move by `x`."""
        return self.restrict(force)

    def multiply(self, objective: Objective, theta: Theta, curvature: Any, x: Array) -> Array:
        """The product with the Hessian. Unlike `solve`, it can be differentiated."""
        return self.felt(multiply(objective, theta, curvature, self.restrict(x)), x)

    def project(self, objective: Objective, x: Array) -> Array:
        """`x`, less anything that `solve` adds and `multiply` annuls."""
        return x

    def inverse(self, hessian: Hessian) -> Callable[[Theta], Theta]:
        return hessian.inverse(self.active)

    def system(self, hessian: Hessian) -> System:
        return hessian.system(self.active)

    def solve(self, hessian: Hessian, survey: Survey, rhs: Array) -> Array:
        objective, system = hessian.objective, self.system(hessian)
        found = system.solve_for_a_derivative(_balance(objective, rhs), hessian.least_share())
        return _balance(objective, found)


class AlongFace(Unknowns):
    """Under a user's proximal term: changes of the face's `v`, along the face."""

    face: Face
    penalty: Penalty

    def restrict(self, x: Theta) -> Theta:
        root = jnp.sqrt(self.face.steps)
        return root * self.face.jacobian(self.penalty)(x / root)

    def felt(self, force: Theta, x: Theta | None = None) -> Theta:
        root, jacobian = jnp.sqrt(self.face.steps), self.face.jacobian(self.penalty)
        if x is None:
            return jacobian(root * force) / root
        bend = x / root - jacobian(x / root)
        # Where the face is flat, that rounding would be a curvature of either sign.
        bend -= lax.stop_gradient(jnp.where(is_rounding(bend, x / root), bend, 0))
        # Across it J is zero only to rounding, and a negative curvature would end the solve.
        return (jacobian(root * force + bend) + _ROUNDINGS * jnp.finfo(x.dtype).eps * bend) / root

    def inverse(self, hessian: Hessian) -> Callable[[Theta], Theta]:
        face = lax.stop_gradient(self.face)
        root, inverse = jnp.sqrt(face.steps), face.system(hessian).precondition
        return lambda residual: root * inverse(root * residual)

    def system(self, hessian: Hessian) -> System:
        def times(x: Theta) -> Theta:
            return self.felt(hessian.times_damped(self.restrict(x)), x)

        return System(times, self.inverse(hessian))


def _balance(objective: Objective, change: Theta) -> Theta:
    """`change` without any shift of all classes, in the columns whose optimum has a zero mean.

    Those are the columns whose penalty has no kink. The Hessian is nearly singular along their
    shift, and would magnify rounding.
    """
    balanced, kinkless = objective.balance(change), objective.penalty.active(jnp.zeros_like(change))
    return balanced if kinkless is None else jnp.where(kinkless, balanced, change)
