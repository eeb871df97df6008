"""Solving with a symmetric matrix: by elimination, or by conjugate gradients."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from .._core.control import while_loop
from .._core.devices import vary_like
from .._core.kernels import combine, diagonal_of, identity, lane_by_lane, project, totals
from .._core.tolerances import tolerances
from .._penalties import Theta

JITTER_GROWTH = 32  # After a factorisation has failed.
_MOST_ITERATIONS = 2000
_UNMET = 1e-10  # The squared part of a probe along a direction, below which it could be missed.
_MOST_ELIMINATED = 256  # Unknowns. With more, LAPACK is the faster.


def inverse_cholesky(matrix: Float[Array, "size size"]) -> Float[Array, "size size"]:
    """The inverse of the lower triangular L with L L' = `matrix`; NaN if there is none."""

    def invert(matrix: Array) -> Array:
        lower = lax.linalg.cholesky(matrix.T, symmetrize_input=False)  # LAPACK reads by columns.
        ones = vary_like(identity(len(matrix)).astype(matrix.dtype), matrix)
        return lax.linalg.triangular_solve(lower, ones, left_side=True, lower=True)

    return lane_by_lane(invert)(matrix)


def solve_definite(matrix: Float[Array, "size size"], rhs: Float[Array, " size"]) -> Array:
    """By Gauss-Jordan elimination, which unlike LAPACK takes all lanes of a `vmap` at once."""
    if len(rhs) > _MOST_ELIMINATED:
        return damped_inverse(matrix, diagonal_of(matrix))(rhs)

    def eliminate(j: Array, rows: Array) -> Array:
        cut = functools.partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)
        row, column = cut(rows, j, 1, 0), cut(rows, j, 1, 1)
        is_pivot = jnp.arange(len(rows), dtype=j.dtype)[:, None] == j
        multiples = jnp.where(is_pivot, -1, column) * row / cut(row, j, 1, 1)
        return jnp.where(is_pivot, 0, rows) - multiples

    rows = jnp.column_stack([matrix, rhs])
    return lax.fori_loop(np.int32(0), np.int32(len(rows)), eliminate, rows)[:, -1]


def damped_inverse(
    matrix: Float[Array, "*k size size"], diagonal: Array
) -> Callable[[Array], Array]:
    """The product with the inverse of a matrix that may be singular, damped as little as can be.

    The damping is a multiple of `diagonal`. Where that is zero, a coefficient is left out. A stack
    of matrices stands for the block diagonal one.
    """
    root = jnp.where(diagonal > 0, lax.rsqrt(diagonal), 0).reshape(matrix.shape[:-1])
    scaled = matrix * root[..., None, :] * root[..., None]
    jitter = jnp.asarray(tolerances(matrix.dtype).first_jitter, matrix.dtype)
    each = jax.vmap if matrix.ndim == 3 else lambda function: function

    def has_failed(state: tuple[Array, Array]) -> Array:
        inverse, jitter = state
        return jnp.isnan(inverse[..., -1, -1]).any() & (jitter < JITTER_GROWTH)

    def factorise(state: tuple[Array, Array]) -> tuple[Array, Array]:
        _, jitter = state
        damped = scaled + jitter * identity(root.shape[-1])
        return each(inverse_cholesky)(damped), JITTER_GROWTH * jitter

    inverse, _ = while_loop(has_failed, factorise, (jnp.full_like(matrix, jnp.nan), jitter), scaled)

    def solve(vector: Array) -> Array:
        half = each(project)(inverse, root * vector.reshape(root.shape))
        return (root * each(combine)(half, inverse)).reshape(vector.shape)

    return solve


class Solution(NamedTuple):
    x: Theta
    decrement: Float[Array, ""]  # x . H x; for a Newton step, twice the predicted decrease.
    accurate: Bool[Array, ""]
    residual: Any = None  # If it comes straight from a solve.


class _Descent(NamedTuple):
    x: Theta
    residual: Theta
    direction: Theta
    decrement: Float[Array, ""]
    size: Float[Array, ""]  # The residual's.
    wanted: Float[Array, ""]
    turns: Float[Array, ""]  # It travels with the other floats.


class System(NamedTuple):
    """A symmetric matrix as an operator, to be solved with by conjugate gradients.

    Attributes:
        precondition: the product with a rough inverse.
        is_long: whether a solve can afford a first product with zero, so that `precondition` is
            compiled once.
    """

    multiply: Callable[[Array], Array]
    precondition: Callable[[Array], Array]
    is_long: bool = False

    def solve(self, rhs: Theta, tolerance: Callable[[Array], Array], enabled: Any) -> Solution:
        """Iterate until the residual's size is at most `tolerance(decrement)`.

        That size is `r . precondition(r)`: what the decrement still lacks, if the preconditioner is
        exact (Hestenes and Stiefel, 1952). Negative curvature ends the solve, inaccurately. A lane
        of a `vmap` that is not `enabled` keeps no other waiting.
        """

        end = _conjugate_gradients(self, rhs, _by_size(tolerance), enabled)
        # A size far below zero is the preconditioner's rounding, and says nothing of the residual.
        return Solution(end.x, end.decrement, jnp.abs(end.size) <= end.wanted, end.residual)

    def curves_upward(self, probe: Theta, enabled: Any) -> Bool[Array, ""]:
        """Whether a solve meets no negative curvature, which it must to reduce a part along any.

        One that runs out of iterations has missed only an eigenvalue that is smaller than the
        largest by about their number squared (Kuczyński and Woźniakowski, 1992).
        """
        measure = _by_size(lambda decrement: jnp.full_like(decrement, _UNMET))
        return _conjugate_gradients(self, probe, measure, enabled).size >= -_UNMET

    def solve_for_a_derivative(self, rhs: Theta, least_share: Any = 1) -> Theta:
        """No later step corrects it, so the residual and the error must each be small.

        Their product is not enough. A coefficient that hardly curves can make up all of the
        decrement in reverse mode, and none of it in forward mode. Where the true curvature may be
        only a `least_share` of the preconditioner's, the error must seem that much smaller.
        """
        limits, (scale,) = tolerances(rhs.dtype), totals(jnp.abs(rhs))
        unit = rhs / jnp.where(scale > 0, scale, 1)  # Squares of a tiny cotangent would underflow.

        def measure(x: Theta, decrement: Array, residual: Theta, error: Theta) -> tuple:
            of_solved = jnp.where(error == 0, 0, residual)
            size, *norms = totals(residual * error, *map(jnp.abs, (of_solved, error, x)))
            rough = jnp.maximum(norms[0] * least_share**0.5, norms[1] / norms[2])  # Relative.
            wanted = jnp.maximum(size / rough / rough, limits.eps**2 * decrement)
            return size, limits.derivative_accuracy * least_share * jnp.fmin(wanted, decrement)

        return scale * _conjugate_gradients(self, unit, measure, True).x


def _by_size(tolerance: Callable[[Array], Array]) -> Callable:
    return lambda x, decrement, residual, error: (totals(residual * error)[0], tolerance(decrement))


def _conjugate_gradients(system: System, rhs: Theta, measure: Callable, enabled: Any) -> _Descent:
    """`measure` gives the residual's size, and the size that would end the solve."""
    # Exact arithmetic needs one iteration for each unknown. Far past that, rounding has won.
    most = min(16 * rhs.size, _MOST_ITERATIONS)

    def unfinished(s: _Descent) -> Array:
        return enabled & (s.size > s.wanted) & (s.turns < most)

    def iterate(s: _Descent) -> _Descent:
        product = system.multiply(s.direction)
        (curved,) = totals(s.direction * product)
        length = jnp.where(curved > 0, s.size / curved, 0)
        residual, decrement = s.residual - length * product, s.decrement + length * s.size
        x, corrected = s.x + length * s.direction, system.precondition(residual)
        size, wanted = measure(x, decrement, residual, corrected)
        return _Descent(
            x,
            residual,
            corrected + size / s.size * s.direction,
            decrement,
            jnp.where((curved > 0) | (s.turns < 0), size, jnp.nan),
            jnp.where(s.turns < 0, 0, wanted),
            s.turns + 1,
        )

    zeros, zero = jnp.zeros_like(rhs), jnp.zeros((), rhs.dtype)
    start = _Descent(zeros, rhs, zeros, zero, zero + 1, zero, zero - 1)
    if not system.is_long:
        first = system.precondition(rhs)
        start = start._replace(direction=first, size=totals(rhs * first)[0], turns=zero)
    return while_loop(unfinished, iterate, start, enabled)
