"""A basis that makes a Gram matrix the identity, and shows where its columns cancel exactly."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from .control import while_loop
from .kernels import contract, diagonal_of, eigh, pair
from .tolerances import tolerances

Matrix = Float[Array, "p p"]


class Whitening(NamedTuple):
    """Both parts of the basis are in columns.

    Attributes:
        unit: the vectors in which the Gram matrix is the identity, and zeros for the others.
        flat: those others, along which the columns cancel exactly.
        sizes: the columns' norms, or one for an empty column.
        log_volume: the log determinant of `unit`, if only empty columns are flat.
        rotation: where eigenvalues tie, rounding alone chooses the vectors. But `unit @ rotation.T`
            is the symmetric root, which rounding hardly changes.
    """

    unit: Matrix
    flat: Matrix
    is_flat: Bool[Array, " p"]
    sizes: Float[Array, " p"]
    log_volume: Float[Array, ""]
    rotation: Matrix


class _Pass(NamedTuple):
    basis: Matrix
    spectrum: Float[Array, " p"]
    sizes: Float[Array, " p"]
    logs: Float[Array, " p"]
    rotation: Matrix
    done: Array | int


def whiten(
    gram_in: Callable[[Array], Array],
    like: Float[Array, "... p"],
    sizes: Array | None = None,
    blur: Any = None,
) -> Whitening:
    """`gram_in(basis)` is the Gram matrix of the columns times `basis`. `like` gives their number.

    The first sum has the columns' condition number squared, which hides the flattest directions in
    its rounding. Summed again in the basis that the first one gives, they stand out. Columns that
    are themselves differences must be given the `sizes` of their terms. `blur` is a diagonal that
    bounds any rounding which no basis removes.
    """
    size, dtype, limits = like.shape[-1], like.dtype, tolerances(like.dtype)
    uneven = np.geomspace(1, 2, size, dtype=dtype)

    def refine(state: _Pass) -> _Pass:
        basis, spectrum, found, logs, rotation, count = state
        stretch = lax.rsqrt(jnp.maximum(spectrum, limits.eigenvalue_floor))
        # Unequal lengths keep the second matrix's eigenvalues apart, and `uneven` also fixes the
        # signs. So the same basis is found again, as the backward pass of `jax.checkpoint` needs.
        stretch *= jnp.where((count > 0) & (spectrum > limits.eigenvalue_floor), uneven, 1)
        gram = gram_in(basis * stretch)
        is_measured = (count == 0) & (sizes is None) & (diagonal_of(gram) > 0)
        norms = jnp.where(is_measured, jnp.sqrt(diagonal_of(gram)), 1)
        spectrum, vectors = eigh(gram / norms / norms[:, None])
        vectors *= jnp.where(contract("a,ab->b", uneven, vectors) < 0, -1, 1)
        basis, rotation = contract("spa,ab->spb", pair(basis * stretch / norms, rotation), vectors)
        return _Pass(basis, spectrum, found * norms, logs + jnp.log(stretch), rotation, count + 1)

    # A loop, so that it is compiled once.
    ones = jnp.ones(size, dtype)
    first = ones if sizes is None else sizes
    start = _Pass(jnp.diag(1 / first), ones, first, 0 * ones, jnp.diag(ones), 0)
    end = while_loop(lambda state: state.done < 2, refine, start, like)
    basis, spectrum, found, logs, rotation, _ = end
    least = limits.exact_dependence * (basis * found[:, None]) ** 2
    is_flat = ~(spectrum > (least if blur is None else least + blur[:, None] * basis**2).sum(0))
    logs -= jnp.log(found) + jnp.log(jnp.where(is_flat, 1 / limits.eigenvalue_floor, spectrum)) / 2
    unit = jnp.where(is_flat, 0, basis * lax.rsqrt(spectrum))
    return Whitening(unit, jnp.where(is_flat, basis, 0), is_flat, found, logs.sum(), rotation)


def inverse_near(identity: Matrix, matrix: Matrix) -> Matrix:
    """Of a matrix that is an `identity` to rounding. The series has three derivatives right."""
    error = identity - matrix
    square = contract("ab,bc->ac", error, error)
    return identity + error + square + contract("ab,bc->ac", square, error)


def log_det_near(identity: Matrix, matrix: Matrix) -> Float[Array, ""]:
    """Likewise."""
    error = identity - matrix
    cube = (contract("ab,bc->ac", error, error) * error.T).sum()
    return -jnp.trace(error) - (error * error.T).sum() / 2 - cube / 3
