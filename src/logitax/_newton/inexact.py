"""How inexact a solve by products may be, and what its residual and its damping may hide."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool

from .._core.kernels import in_turn, totals
from .._core.tolerances import tolerances
from .._objective import Point, Survey
from .._penalties import Scalar, Theta
from .hessian import Hessian

# Bounds on the forcing term: the residual's squared size, as a share of the decrement.
_ROUGHEST, _ROUGHEST_WITH_MATRIX = 0.05, 1e-4  # With a matrix, one more iteration gains far more.
_EXACT = 1e-6
_FINEST = 1e-12  # About the square of ten roundings in float32.
_PROBED = 1000  # The probe's part of the decrement may be this many times less than the rest.
_SLIGHT = 100  # A part of the decrement this many times smaller changes no verdict.


def noise_variance(survey: Survey) -> Scalar:
    """The square of a few times the rounding in a gradient, over the Hessian's diagonal."""
    return (4 * jnp.finfo(survey.squares.dtype).eps) ** 2 * survey.concentration


def _is_bare(hessian: Hessian) -> Bool[Array, "*k p"]:
    """The coefficients in which the penalty has less curvature than the damping."""
    return hessian.objective.penalty.stiffness(hessian.theta) < hessian.damping * hessian.diagonal


def _weakly_held(hessian: Hessian) -> Bool[Array, "*k p"]:
    """The bare coefficients on which a penalty may still pull."""
    penalty, is_bare = hessian.objective.penalty, _is_bare(hessian)
    return is_bare & (penalty.stiffness(hessian.theta) > 0) if penalty.is_smooth else is_bare


def solve_tolerance(
    hessian: Hessian, survey: Survey, point: Point, is_suspect: Array, strict: Any, searching: Any
) -> Callable[[Scalar], Scalar]:
    """The residual's size that ends a solve, given the decrement so far.

    Rough steps do while far away, and the root keeps convergence superlinear (Dembo, Eisenstat and
    Steihaug, 1982). Below a relative decrement of `strict` the step may be the proof, and must be
    exact: a flat direction shows only once the residual is down to its rounding.
    """
    theta, noise, limits = point.theta, noise_variance(survey), tolerances(point.theta.dtype)
    roughest = _ROUGHEST if hessian.matrix is None else _ROUGHEST_WITH_MATRIX
    # Under a smoothness penalty, conjugate gradients do not reach the last digits of float64.
    in_search = limits.eps if hessian.blur is None else max(limits.eps, _FINEST)
    # A slope that the solve leaves may hold until the weakly penalised coefficients are gone.
    # The probe's must be followed to the last digit.
    reach, n_suspects = totals(_weakly_held(hessian) * hessian.diagonal * theta * theta, is_suspect)
    slight = jnp.where(n_suspects > 0, 0, (limits.default_tol * point.size) ** 2 / reach)
    fixed = jnp.stack([point.size, 1 / point.size, noise, slight, strict])  # One kernel, not five.

    def tolerance(decrement: Scalar) -> Scalar:
        size, per_size, noise, slight, strict = in_turn(fixed, decrement)
        share = decrement * per_size
        rough = jnp.clip(jnp.sqrt(share) / 8, _EXACT, roughest)
        forcing = jnp.where(share < strict, jnp.clip(noise / decrement, _FINEST, _EXACT), rough)
        wanted = decrement * jnp.where(decrement > 0, forcing, 0)
        # No more than rounding tells a face from its neighbour.
        if not hessian.objective.penalty.is_smooth:
            wanted += jnp.minimum(noise * size, decrement / _SLIGHT)
        wanted = jnp.fmin(wanted, jnp.where(share < strict, slight + _FINEST * decrement, jnp.inf))
        return wanted if searching is None else jnp.where(searching, in_search * decrement, wanted)

    return tolerance


class HeldBack(NamedTuple):
    """Whether the damping, and not the Hessian, limits a step whose slope is more than rounding.

    Along exactly collinear columns the damping limits every step, but the rows show no slope.

    Attributes:
        perhaps: true also if the slope may be that of the step's other parts. The next will tell.
        at_stake: a weak penalty may have a slope that rounding hides. This is what the slope that
            the damping leaves would gain, if it held until the coefficients were gone.
        swamped: whether the step shows that swamped columns are collinear.
    """

    perhaps: Bool[Array, ""]
    surely: Bool[Array, ""]
    at_stake: Scalar
    swamped: Bool[Array, ""]


def held_back(
    hessian: Hessian,
    survey: Survey,
    is_suspect: Array,
    step: Theta,
    decrement: Scalar,
    slope: Scalar,
) -> HeldBack:
    damping, limits = hessian.damping, tolerances(step.dtype)
    floor = _weakly_held(hessian) * damping * hessian.diagonal
    if (blur := hessian.blur) is not None:  # It hides a weaker ridge.
        ridge = hessian.objective.penalty.diagonal_part().stiffness(hessian.theta)
        floor += jnp.where((ridge > 0) & (ridge < blur), blur, 0)
    lengths = hessian.diagonal * hessian.objective.loss.balance(step) ** 2
    length, at_stake, of_suspects = totals(
        _is_bare(hessian) * lengths, floor * jnp.abs(step * hessian.theta), is_suspect * lengths
    )
    held = jnp.minimum(damping * length, slope)
    # The barrier's rows each weigh one, so its sums are not means.
    is_barrier = hessian.objective.loss.is_barrier
    rows = 1 if is_barrier is None else jnp.where(is_barrier, 1 / survey.concentration, 1)
    is_real = (held > decrement / _SLIGHT) & (held * held > noise_variance(survey) * rows * length)
    is_sure = is_real & (held > slope / 4)
    is_sure |= (damping < limits.curvature_floor) & (held > decrement / 4)
    if is_barrier is not None and blur is not None:  # Its curvature fades below any blur.
        is_sure |= is_barrier & (totals(blur * step * step)[0] > decrement / 4)
    is_flat = limits.curvature_floor * of_suspects > jnp.abs(decrement) / _PROBED
    return HeldBack(is_real, is_sure, at_stake, is_flat)
