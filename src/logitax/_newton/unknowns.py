"""What the implicit derivative solves for, and so which form the Hessian takes in its system."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from .._core.module import Module
from .._objective import Objective, Survey
from .._penalties import Mask, Theta
from .face import Face
from .hessian import Hessian, multiply
from .linear import System


class Unknowns(Module):
    """The coefficients that are `active`, since no kink holds them."""

    active: Mask

    def restrict(self, change: Theta) -> Theta:
        return change if self.active is None else jnp.where(self.active, change, 0)

    def forces(self, of_loss: Theta, of_penalty: Theta) -> Array:
        """The slope in the unknowns, from the two parts of that in the coefficients."""
        return self.restrict(of_loss + of_penalty)

    def multiply(self, objective: Objective, theta: Theta, curvature: Any, x: Array) -> Array:
        """The product with the Hessian. Unlike `solve`, it can be differentiated."""
        return self.restrict(multiply(objective, theta, curvature, self.restrict(x)))

    def project(self, objective: Objective, x: Array) -> Array:
        """`x`, less anything that `solve` adds and `multiply` annuls."""
        return x

    def solve(self, hessian: Hessian, survey: Survey, rhs: Array) -> Array:
        found = _solved(hessian.system(self.active), hessian, balance(hessian.objective, rhs))
        return balance(hessian.objective, found)


class AlongFace(Unknowns):
    """Under a user's proximal term: vectors as in `Face`. The `fixed` one has no derivative."""

    face: Face
    fixed: Any

    def multiply(self, objective: Objective, theta: Theta, curvature: Any, x: Array) -> Array:
        jacobian = self.face.jacobian(objective.penalty)
        return self.face.product(jacobian, lambda v: multiply(objective, theta, curvature, v), x)

    def solve(self, hessian: Hessian, survey: Survey, rhs: Array) -> Array:
        return _solved(self.fixed.system(hessian), hessian, rhs)


def balance(objective: Objective, change: Theta) -> Theta:
    """`change` without any shift of all classes, in the columns whose optimum has a zero mean.

    Those are the columns whose penalty has no kink. The Hessian is nearly singular along their
    shift, and would magnify rounding.
    """
    balanced, kinkless = objective.balance(change), objective.penalty.active(jnp.zeros_like(change))
    return balanced if kinkless is None else jnp.where(kinkless, balanced, change)


def _solved(system: System, hessian: Hessian, rhs: Theta) -> Theta:
    # A long shift of all classes would round away whatever more a full solve could find.
    in_full = not hessian.objective.loss.by_class or hessian.objective.penalty.is_elastic_net
    return system.solve_for_a_derivative(rhs, hessian.least_share(), in_full)
