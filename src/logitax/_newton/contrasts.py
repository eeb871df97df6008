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
    loss, penalty = objective.loss, objective.penalty
    return bool(loss.by_class) and loss.is_log_loss and penalty.is_elastic_net and penalty.is_smooth


def multiply_contrasts(objective: Objective, curvature: Any, vector: Theta) -> Theta:
    """The Hessian times `vector` balanced. The loss sees no shift, so is spared its rounding."""
    of_ridge = objective.penalty.l2 * objective.loss.balance(vector)
    return multiply_loss(objective, curvature, vector) + of_ridge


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
        return multiply_contrasts(objective, hessian.curvature, vector) + floor * vector

    def precondition(residual: Theta) -> Theta:
        share, _ = in_turn(share_and_floor, residual)
        step = inverse(jnp.where(share > 0, residual - share * sum_over(residual, 0), 0))
        return jnp.where(share > 0, step - sum_over(share * step, 0), 0)

    return System(times, precondition, is_long=True)
