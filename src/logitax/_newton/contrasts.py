"""Solving with a ridge softmax's Hessian when some classes curve far less than the others.

The optimum's classes sum to zero, so to move one class is to move all the others a little. If that
class is rare, or lies apart, its move is long. Damping the others would then hold it back, and
their shared part would round their differences away. So the solve leaves the shift of all classes
with those that curve most, and the caller balances the result.
"""

from typing import Any

import jax.numpy as jnp

from .._core.kernels import in_turn, pair, sum_over
from .._objective import Objective, Survey
from .._penalties import Theta
from .hessian import Hessian, multiply_loss
from .linear import System
from .preconditioner import LEAST_CURVATURE


def is_ridge_softmax(objective: Objective) -> bool:
    """In a wide sense: its best shift is a mean, with the penalty's stiffness as the weight."""
    loss, terms = objective.loss, objective.penalty.smooth
    is_ridge = all(t.is_shared for t in terms) or all(t.is_quadratic and not t.links for t in terms)
    # The solve leaves out an absent class. Beside a prior there is none.
    is_ridge &= objective.penalty.reaches_bias or all(term.is_centred for term in terms)
    return bool(loss.by_class) and loss.is_log_loss and objective.penalty.is_smooth and is_ridge


def at_best_shift(objective: Objective, theta: Theta, slope: Theta) -> Theta:
    """What is left of a ridge's `slope` after the shift of all classes that it asks for."""
    return objective.loss.shift_free(slope, objective.penalty.stiffness(theta))


def multiply_contrasts(objective: Objective, theta: Theta, curvature: Any, vector: Theta) -> Theta:
    """The Hessian times `vector` at its best shift. The loss is spared that shift's rounding."""
    penalty, of_loss = objective.penalty, multiply_loss(objective, curvature, vector)
    if penalty.is_elastic_net:  # The same, in fewer kernels.
        return of_loss + penalty.l2 * objective.loss.balance(vector)
    return of_loss + at_best_shift(objective, theta, penalty.curve(theta, vector))


def contrast_system(hessian: Hessian, survey: Survey) -> System:
    """It inverts `multiply_contrasts`, up to a shift."""
    objective = hessian.objective
    curvature = objective.loss.without_absent(hessian.diagonal)
    is_curved = curvature > 2 * LEAST_CURVATURE * survey.squares  # Not so where a mask hides it.
    total = jnp.maximum(sum_over(curvature, 0), jnp.finfo(curvature.dtype).tiny)
    # The classes' shares of each column's curvature, and their damping, in one kernel.
    share_and_floor = jnp.where(is_curved, curvature, 0) / pair(total[None], 1 / hessian.damping)
    inverse = hessian.inverse(None)

    def times(vector: Theta) -> Theta:
        _, floor = in_turn(share_and_floor, vector)
        product = multiply_contrasts(objective, hessian.theta, hessian.curvature, vector)
        return product + floor * vector

    def precondition(residual: Theta) -> Theta:
        share, _ = in_turn(share_and_floor, residual)
        step = inverse(jnp.where(share > 0, residual - share * sum_over(residual, 0), 0))
        return jnp.where(share > 0, step - sum_over(share * step, 0), 0)

    return System(times, precondition, is_long=True)
