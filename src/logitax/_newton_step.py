"""The step to the minimum of the objective's quadratic model, with or without an L1 term."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ._hessian import Hessian, Solution
from ._objective import Point
from ._penalty import Theta, soft_threshold
from ._survey import Survey
from ._transforms import select, while_loop

_MOST_PROXIMAL_ITERATIONS = 500


def newton_step(hessian: Hessian, survey: Survey, point: Point, enabled: Array) -> Solution:
    """The step, and as its `energy` twice the decrease that the model predicts."""
    eps = jnp.finfo(point.value.dtype).eps
    gradient_noise = eps * point.value / (16 * survey.effective_rows)

    def tolerance(energy: Array) -> Array:
        # Rough steps do while far away. The last, which proves convergence, must be exact.
        loosest = 0.05 if hessian.matrix is None else 1e-4
        relative = jnp.clip((energy / point.value) ** (2 / 3), 1e-6, loosest)
        return energy * relative + jnp.minimum(gradient_noise, 1e-2 * energy)

    objective = hessian.objective
    if objective.penalty.l1 is None:
        solution = hessian.solve(-objective.balance(point.gradient), None, tolerance, enabled)
        return solution._replace(x=objective.balance(solution.x))
    step, gradient = _proximal_descent(hessian, point, enabled)
    return _descend_on_face(hessian, point, step, gradient, tolerance, enabled)


def _model_decrease(hessian: Hessian, point: Point, step: Theta, gradient: Theta) -> Array:
    """`gradient` is the model's, after `step`."""
    smooth = ((point.gradient + gradient) * step).sum() / 2
    return -smooth - hessian.objective.penalty.l1_change(point.theta, step)


class _Proximal(NamedTuple):
    step: Theta
    gradient: Theta
    lookahead: Theta
    lookahead_gradient: Theta
    momentum: Float[Array, ""]
    lipschitz: Float[Array, ""]
    iterations: Array
    settled: Bool[Array, ""]


def _proximal_descent(hessian: Hessian, point: Point, enabled: Array) -> tuple[Theta, Theta]:
    """Find which coefficients are zero, by FISTA with restarts. Gives the model's gradient too."""
    metric, l1, theta = hessian.preconditioner, hessian.objective.penalty.l1, point.theta
    assert l1 is not None
    inverse = jnp.where(metric.diagonal > 0, 1 / metric.diagonal, 0)
    rounding = jnp.finfo(theta.dtype).eps ** 2 * ((metric.diagonal * theta**2).sum() + point.value)

    def iterate(s: _Proximal) -> _Proximal:
        rate, here = inverse / s.lipschitz, theta + s.lookahead
        descent = -rate * metric.center_gradient(s.lookahead_gradient)
        vanishes = soft_threshold(here + descent, rate * l1) == 0
        vanishes = (vanishes | (rate == 0)) & (l1 > 0)
        centered = jnp.where(vanishes, -here, descent - jnp.sign(here + descent) * rate * l1)
        move = metric.uncenter_step(centered)
        product = hessian.times_roughly(move)
        size, curved = (metric.diagonal * centered**2).sum(), (move * product).sum()

        step = jnp.where(vanishes, -theta, s.lookahead + move)
        gradient = s.lookahead_gradient + product
        overshot = (metric.diagonal * centered * (step - s.step)).sum() < 0
        momentum = jnp.where(overshot, 0, s.momentum)
        carry = momentum / (momentum + 3)
        decrease = _model_decrease(hessian, point, step, gradient)
        advanced = _Proximal(
            step,
            gradient,
            step + carry * (step - s.step),
            gradient + carry * (gradient - s.gradient),
            momentum + 1,
            0.9 * s.lipschitz,
            s.iterations + 1,
            ~(s.lipschitz**2 * size > 1e-2 * decrease + s.lipschitz**2 * rounding),
        )
        retry = s._replace(lipschitz=1.3 * curved / size, iterations=s.iterations + 1)
        return select(curved > s.lipschitz * size, retry, advanced)

    def unsettled(s: _Proximal) -> Array:
        return enabled & ~s.settled & (s.iterations < _MOST_PROXIMAL_ITERATIONS)

    zero, one, gradient = jnp.zeros_like(theta), jnp.ones_like(point.value), point.gradient
    start = _Proximal(zero, gradient, zero, gradient, 0 * one, 2 * one, jnp.int32(0), jnp.bool_(0))
    end = while_loop(unsettled, iterate, start, enabled)
    return end.step, end.gradient


def _descend_on_face(
    hessian: Hessian,
    point: Point,
    step: Theta,
    gradient: Theta,
    tolerance: Callable[[Array], Array],
    enabled: Array,
) -> Solution:
    """Solve exactly for the nonzero coefficients, dropping any that reach zero on the way."""
    penalty, theta = hessian.objective.penalty, point.theta
    assert penalty.l1 is not None
    sparse = penalty.l1 > 0
    most_rounds = 2 if hessian.matrix is None else 16

    def unfinished(state: tuple) -> Array:
        *_, blocked, count = state
        return enabled & blocked & (count < most_rounds)

    def descend(state: tuple) -> tuple:
        step, gradient, _, _, count = state
        here = theta + step
        so_far = jnp.maximum(2 * _model_decrease(hessian, point, step, gradient), 0)
        move, energy, accurate = hessian.solve(
            -penalty.subgradient(here, gradient),
            penalty.active(here),
            lambda energy: tolerance(energy + so_far),
            unfinished(state),
        )
        reach = jnp.where(sparse & (here * move < 0), -here / move, jnp.inf)
        length = jnp.minimum(reach.min(), 1)
        new_step = jnp.where(reach <= length, -theta, step + length * move)
        new_gradient = gradient + hessian.times_roughly(new_step - step)
        solution = Solution(new_step, so_far + energy, accurate)
        return new_step, new_gradient, solution, length < 1, count + 1

    unsolved = Solution(step, jnp.full_like(point.value, jnp.inf), jnp.bool_(False))
    return while_loop(unfinished, descend, (step, gradient, unsolved, True, 0), enabled)[2]
