"""The Newton step under the L1 norm: the proximal Newton method of Lee, Sun and Saunders (2014).

The model is piecewise quadratic. An accelerated proximal gradient method finds the piece, or
*face*, that holds its minimum. Conjugate gradients finish on that face, where the model is smooth,
as in the method of Moré and Toraldo (1991) for bounds.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._core.control import select, while_loop
from .._core.kernels import totals
from .._objective import Point
from .._penalties import Mask, Theta
from .hessian import Hessian
from .linear import Solution

# Of FISTA. Given a matrix, `face_search` finds a face faster than a long run of it would.
_MOST_ITERATIONS, _MOST_BEFORE_SEARCH = 500, 50
_SAFE_REACH = 8  # Correlated coefficients may move this many times as far as each would alone.
_SETTLED = 1e-2  # The share of the decrease so far that is left to the solve on the face.
_HOPE, _RETRY = 0.9, 1.3  # Factors on the Lipschitz guess. A retry costs only one product.
_MOST_ROUNDS, _MOST_ROUNDS_WITH_MATRIX = 2, 16  # Solves on a face. Without a matrix, each is dear.


class _Fista(NamedTuple):
    step: Theta
    gradient: Theta  # The model's, after `step`.
    lookahead: Theta
    lookahead_gradient: Theta
    momentum: Float[Array, ""]  # Iterations since the last restart.
    lipschitz: Float[Array, ""]  # A guess at the preconditioned Hessian's largest eigenvalue.
    iterations: Int[Array, ""]
    settled: Bool[Array, ""]


def find_face(
    hessian: Hessian, point: Point, diagonal: Theta, enabled: Array
) -> tuple[Theta, Theta]:
    """A rough step, and the model's gradient after it, in the metric of this `diagonal`.

    It is FISTA (Beck and Teboulle, 2009) with restarts (O'Donoghue and Candès, 2015). Centring the
    columns moves only the bias, so the proximal map stays one of each coefficient.
    """
    metric, objective, theta = hessian.preconditioner, hessian.objective, point.theta
    penalty, inverse = objective.penalty, jnp.where(diagonal > 0, 1 / diagonal, 0)
    is_empty = (diagonal == 0) & penalty.covers() & penalty.is_elastic_net  # Best at zero.
    rounding = jnp.finfo(theta.dtype).eps ** 2 * (totals(diagonal * theta**2)[0] + point.size)

    def iterate(s: _Fista) -> _Fista:
        rate, here = inverse / s.lipschitz, theta + s.lookahead
        descent = -rate * metric.center_gradient(s.lookahead_gradient)
        centered = jnp.where(is_empty, -here, penalty.prox_move(here, descent, rate))
        move = metric.uncenter_step(centered)
        product = hessian.times_roughly(move)
        vanishes = (centered == -here) & ~objective.is_free_bias  # Made exact, despite rounding.
        step = jnp.where(vanishes, -theta, s.lookahead + move)
        gradient = s.lookahead_gradient + product

        decreases = _decreases(hessian, point, step, gradient)
        if penalty.proximal:  # Its values round too much. At the minimum this is a lower bound.
            decreases = (gradient - point.gradient) * step / 2
        size, curved, ahead, decrease = totals(
            diagonal * centered**2, move * product, diagonal * centered * (step - s.step), decreases
        )
        momentum = jnp.where(ahead < 0, 0, s.momentum)
        carry = momentum / (momentum + 3)  # Nesterov's (k - 1) / (k + 2), counted from zero.
        advanced = _Fista(
            step,
            gradient,
            step + carry * (step - s.step),
            gradient + carry * (gradient - s.gradient),
            momentum + 1,
            _HOPE * s.lipschitz,
            s.iterations + 1,
            ~(s.lipschitz**2 * (size - rounding) > _SETTLED * decrease),
        )
        retry = s._replace(lipschitz=_RETRY * curved / size, iterations=s.iterations + 1)
        return select(curved > s.lipschitz * size, retry, advanced)

    is_searched = penalty.proximal and hessian.matrix is not None
    most = _MOST_BEFORE_SEARCH if is_searched else _MOST_ITERATIONS
    zero, one, gradient = jnp.zeros_like(theta), jnp.ones_like(point.value), point.gradient
    start = _Fista(zero, gradient, zero, gradient, 0 * one, 2 * one, jnp.int32(0), jnp.bool_(0))
    end = while_loop(
        lambda s: enabled & ~s.settled & (s.iterations < most), iterate, start, enabled
    )
    return end.step, end.gradient


def lasso_step(
    hessian: Hessian,
    point: Point,
    free: Mask,
    tolerance: Callable[[Array], Array],
    enabled: Bool[Array, ""],
) -> tuple[Solution, Theta]:
    """The step in the `free` coefficients, and by how much it leaves each zero wanting to move."""
    objective, theta, metric = hessian.objective, point.theta, hessian.preconditioner.diagonal
    penalty = objective.penalty
    most_rounds = _MOST_ROUNDS if hessian.matrix is None else _MOST_ROUNDS_WITH_MATRIX

    def distance_to_kink(theta: Theta, move: Theta) -> Theta:
        return jnp.where((penalty.l1 > 0) & (jnp.sign(theta) * move < 0), -theta / move, jnp.inf)

    def unfinished(state: tuple) -> Array:
        *_, blocked, count = state
        return enabled & blocked & (count < most_rounds)

    def descend(state: tuple) -> tuple:
        """Solve exactly for the active coefficients, and drop any that reach a kink on the way."""
        last, gradient, *_, count = state
        step = last.x
        if objective.loss.by_class:  # A face has no minimum along a shift unless it holds the best.
            best = objective.best_shift(theta + step)
            gradient += penalty.curve(theta, best - (theta + step))
            step = jnp.where(best == 0, -theta, step + (best - (theta + step)))
        here, so_far = theta + step, 2 * totals(_decreases(hessian, point, step, gradient))[0]
        active, so_far = (here != 0) | (penalty.l1 == 0), jnp.maximum(so_far, 0)
        rhs = -penalty.least_subgradient(here, hessian.shift_free(gradient, here))
        system = hessian.system(active if free is None else active & free)
        move, decrement, accurate, residual = system.solve(
            rhs, lambda decrement: tolerance(decrement + so_far), unfinished(state)
        )
        # The solve's products went through X. A matrix's would lose a long move's small effect.
        reach, change = distance_to_kink(here, move), rhs - residual - hessian.damp(move)
        length = jnp.minimum(reach.min(), 1)
        step = jnp.where(reach <= length, -theta, step + length * move)
        violation = jnp.where(active, 0, jnp.abs(gradient + change) - penalty.l1)
        solution = Solution(step, so_far + decrement, accurate)
        return solution, gradient + length * change, violation, length < 1, count + 1

    # No search is needed if no coefficient wants to leave its kink, and none is heading for one.
    slope = penalty.least_subgradient(theta, point.gradient)
    leaves = (theta == 0) & (slope != 0) & (penalty.l1 > 0)
    (unsettled,) = totals(
        0 * theta + (leaves | ~(distance_to_kink(theta, -slope / metric) > _SAFE_REACH))
    )
    step, gradient = find_face(hessian, point, metric, enabled & (unsettled > 0))
    unsolved = Solution(step, jnp.full_like(point.value, jnp.inf), jnp.bool_(False))
    start = unsolved, gradient, jnp.zeros_like(theta), jnp.bool_(True), jnp.int32(0)
    solution, _, violation, *_ = while_loop(unfinished, descend, start, enabled)
    return solution, violation


def _decreases(hessian: Hessian, point: Point, step: Theta, gradient: Theta) -> Theta:
    """The terms of the model's decrease. The trapezoid rule is exact for a quadratic."""
    smooth = (point.gradient + gradient) * step / 2
    return -smooth - hessian.objective.penalty.l1_changes(point.theta, step)
