"""Solving with a softmax's Hessian when some classes curve far less than the others.

A penalty ties the classes' mean, so to move one class is to move all the others a little. If that
class is rare, or lies apart, its move is long. Damping the others would then hold it back, and
their shared part would round their differences away. So a solve leaves the shift of all classes
with those that curve most, and the loss sees only what is left.
"""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._core.kernels import in_turn, pair, sum_over
from .._objective import Objective, Survey
from .._penalties import Theta
from .hessian import SHIFT_SHARE, Hessian, multiply_loss
from .linear import System
from .preconditioner import LEAST_CURVATURE
from .unknowns import Unknowns

Parts = Float[Array, "k+1 p"]

_BLURS = 16  # Along a singular penalty's null space, the damping must far exceed the rounding.


class Contrasts(Unknowns):
    """Under a ridge the classes sum to zero, so the shift need not be solved for."""

    def multiply(self, objective: Objective, theta: Theta, curvature: Any, x: Theta) -> Theta:
        of_loss = multiply_loss(objective, curvature, x)
        return of_loss + objective.penalty.l2 * objective.loss.balance(x)

    def project(self, objective: Objective, x: Theta) -> Theta:
        return objective.loss.balance(x)

    def solve(self, hessian: Hessian, survey: Survey, rhs: Theta) -> Theta:
        objective = hessian.objective
        curvature = objective.loss.without_absent(hessian.diagonal)
        is_curved = curvature > 2 * LEAST_CURVATURE * survey.squares  # Not where a mask hides it.
        total = jnp.maximum(sum_over(curvature, 0), jnp.finfo(curvature.dtype).tiny)
        # The classes' shares of each column's curvature, and their damping, in one kernel.
        both = jnp.where(is_curved, curvature, 0) / pair(total[None], 1 / hessian.damping)
        inverse = hessian.inverse(None)

        def times(x: Theta) -> Theta:
            _, floor = in_turn(both, x)
            return self.multiply(objective, hessian.theta, hessian.curvature, x) + floor * x

        def along_shift(values: Theta) -> Array:
            return objective.loss.unless_it_sees_shifts(sum_over(values, 0))

        def precondition(residual: Theta) -> Theta:
            share, _ = in_turn(both, residual)
            step = inverse(jnp.where(share > 0, residual - share * along_shift(residual), 0))
            return jnp.where(share > 0, step - along_shift(share * step), 0)

        return System(times, precondition, is_long=True).solve_for_a_derivative(rhs)


class ContrastsAndShift(Unknowns):
    """Under other penalties the shift is an unknown of its own, in a row below the classes'.

    Attributes:
        classes: the unknowns of the other rows.
        follows: the coefficients that it moves: those that are free, but for an absent class's.
    """

    classes: Unknowns
    follows: Bool[Array, "k p"]

    def coefficients(self, x: Parts, shifted: Any = True) -> Theta:
        return self.classes.restrict(x[:-1]) + jnp.where(self.follows & shifted, x[-1], 0)

    def forces(self, of_loss: Theta, of_penalty: Theta, x: Theta | None = None) -> Parts:
        """To the loss, the shift is an opposite move of the classes that do not follow it."""
        of_shift = jnp.where(self.follows, of_penalty, -of_loss).sum(0)
        return jnp.vstack([self.classes.felt(of_loss + of_penalty, x), of_shift])

    def multiply(self, objective: Objective, theta: Theta, curvature: Any, x: Parts) -> Parts:
        in_logits = self.classes.restrict(x[:-1]) - jnp.where(self.follows, 0, x[-1])
        of_loss = multiply_loss(objective, curvature, in_logits)
        return self.forces(of_loss, objective.penalty.curve(theta, self.coefficients(x)), x[:-1])

    def solve(self, hessian: Hessian, survey: Survey, rhs: Parts) -> Parts:
        objective, theta, diagonal = hessian.objective, hessian.theta, hessian.diagonal
        penalty, inverse = objective.penalty, self.classes.inverse(hessian)
        share, even = self._shares(diagonal), self._shares(jnp.ones_like(theta))
        # The shift's curvature. It is zero where neither a penalty nor a kink decides the shift.
        of_loss = objective.loss.without_absent(hessian.preconditioner.data)
        own = jnp.where(self.follows, penalty.stiffness(theta), of_loss).sum(0)
        own *= self.follows.any(0)
        floor = SHIFT_SHARE * hessian.damping * own
        if (blur := penalty.blur(theta)) is not None:
            floor += _BLURS * jnp.where(self.follows, blur, 0).sum(0)

        def times(x: Parts) -> Parts:
            # Where the classes share a penalty, damping their mean leaves the contrasts exact.
            of_mean = floor * (x[-1] + (even * x[:-1]).sum(0))
            damping = jnp.vstack([hessian.damping * diagonal * x[:-1] + even * of_mean, of_mean])
            return self.multiply(objective, theta, hessian.curvature, x) + damping

        def precondition(residual: Parts) -> Parts:
            of_classes, of_shift = residual[:-1], jnp.where(own > 0, residual[-1], 0)
            step = inverse(of_classes + share * (of_shift - (self.follows * of_classes).sum(0)))
            shift = (share * step).sum(0)
            # `inverse` misses a shift that curves far less than the classes do.
            whole = jnp.where(own > 0, shift + of_shift / own, 0)
            return jnp.vstack([step - self.follows * shift, whole])

        system = System(times, precondition, is_long=True)
        return system.solve_for_a_derivative(rhs, hessian.least_share())

    def _shares(self, values: Theta) -> Theta:
        values = jnp.where(self.follows, values, 0)
        return values / jnp.maximum(values.sum(0), jnp.finfo(values.dtype).tiny)
