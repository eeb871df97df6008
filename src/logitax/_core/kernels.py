"""Sums and products, written so that XLA compiles few kernels for them, or fast ones."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from .control import select
from .devices import vary_like
from .transforms import T, is_traced

LEAST_VECTORISED = 64  # A shorter last axis fills no vector registers, so the rows go last.
_FEW_TERMS = 10
_MOST_WRITTEN_OUT = 2**18  # Numbers. With more, a product that is written out is the slower.
_MOST_IN_SEQUENCE = 8192
MOST_IN_ONE_KERNEL = 32  # Terms of a plain sum.
_LEAST_UNFUSED = 2**14  # Numbers. With fewer, one more kernel costs more than it gains.
_LARGEST_CONSTANT = 1024  # Rows of an identity matrix that is written into the program.


@functools.partial(jax.jit, static_argnums=0, inline=True)  # Traced once for each shape.
def contract(spec: str, a: Array, b: Array) -> Array:
    """`jnp.einsum` in full precision. A CPU's always is, and asking for it picks slower kernels."""
    return lax.platform_dependent(
        a,
        b,
        cpu=functools.partial(jnp.einsum, spec),
        default=functools.partial(jnp.einsum, spec, precision="highest"),
    )


def combine(factors: Float[Array, "*k m"], vectors: Float[Array, "m p"]) -> Float[Array, "*k p"]:
    """`factors @ vectors`. Not to be differentiated."""
    if factors.ndim > 1:
        return contract("...i,ij->...j", factors, vectors)
    if len(factors) <= _FEW_TERMS and vectors.size <= _MOST_WRITTEN_OUT:  # As in `sum_over`.
        return functools.reduce(jnp.add, map(jnp.multiply, *map(jnp.unstack, (factors, vectors))))
    return _times_vector(
        "i,ij->j", lambda x, matrix: (x[:, None] * matrix).sum(0), factors, vectors
    )


def project(vectors: Float[Array, "m size"], x: Float[Array, "*k size"]) -> Float[Array, "*k m"]:
    """The product of `x` with each of the `vectors`. Not to be differentiated."""
    if x.ndim > 1:
        return contract("kj,ij->ki", x, vectors)
    return _times_vector("ij,j->i", lambda matrix, x: (matrix * x).sum(1), vectors, x)


def _times_vector(spec: str, as_sum: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    """A tiny product is a sum, which fuses with what feeds it. Many lanes' are faster as one."""
    product = functools.partial(contract, spec)
    if max(*a.shape, *b.shape) > MOST_IN_ONE_KERNEL:
        return product(a, b)
    alone = jax.custom_batching.custom_vmap(as_sum)

    @alone.def_vmap
    def in_lanes(size: int, batched: list[bool], a: Array, b: Array) -> tuple[Array, bool]:
        return jax.vmap(product, [0 if each else None for each in batched])(a, b), True

    return alone(a, b)


def pair(a: ArrayLike, b: ArrayLike) -> Array:
    """`jnp.stack`, which XLA's concatenation would make slow."""
    return jnp.where(np.arange(2).reshape(2, *[1] * max(jnp.ndim(a), jnp.ndim(b))) == 0, a, b)


def identity(size: int) -> Any:
    """A Boolean matrix. A small one is a constant, which costs no kernel."""
    return (np if size <= _LARGEST_CONSTANT else jnp).eye(size, dtype=bool)


def diagonal_of(matrix: Float[Array, "p p"]) -> Float[Array, " p"]:
    """As a slice, which fuses. `jnp.diagonal` is a gather."""
    return matrix.ravel()[:: len(matrix) + 1]


def in_turn(tree: T, carry: Any) -> T:
    """`tree`, hidden from XLA as if it changed with a loop's `carry`.

    XLA would move each bit of arithmetic on it out of the loop, into a kernel of its own. On
    NumPy's arrays it does that arithmetic while it compiles, so those are left in sight.
    """
    if jax.sharding.get_abstract_mesh().manual_axes:  # The barrier would make all of it vary.
        return tree
    traced, known = eqx.partition(tree, is_traced)
    return eqx.combine(lax.optimization_barrier((traced, carry))[0], known)


def sum_over(x: Array, axis: int) -> Array:
    """Over the classes. Just before the last axis, it is far faster on a CPU as a product."""
    if x.shape[axis] <= _FEW_TERMS:  # Written out, it fuses with its neighbours.
        return functools.reduce(jnp.add, jnp.unstack(x, axis=axis))
    if axis % x.ndim != x.ndim - 2:
        return x.sum(axis)
    ones = lax.optimization_barrier(jnp.ones(x.shape[axis], x.dtype))
    return contract("k,...kn->...n", ones, x)


def totals(*terms: ArrayLike, axis: int | None = None) -> tuple[Array, ...]:
    """The sum of each array, once they are broadcast together. Not to be differentiated.

    XLA compiles three kernels for each sum, but only one for a reduction with several operands,
    together with all that feeds it. That adds in sequence, which suits only short arrays.
    """
    dtype = jnp.result_type(*terms)
    arrays = [array.astype(dtype) for array in jnp.broadcast_arrays(*terms)]
    length = arrays[0].size if axis is None else arrays[0].shape[axis]
    if length > _MOST_IN_SEQUENCE or (len(arrays) == 1 and length <= MOST_IN_ONE_KERNEL):
        return tuple(array.sum(axis) for array in arrays)
    if len(arrays) == 1:
        return (jnp.maximum(*totals(*arrays, *arrays, axis=axis)),)
    axes = range(arrays[0].ndim) if axis is None else [axis % arrays[0].ndim]
    zeros = vary_like((np.zeros((), dtype),) * len(arrays), arrays)
    return lax.reduce(tuple(vary_like(arrays, arrays)), zeros, _add_each, tuple(axes))


def _add_each(a: tuple[Array, ...], b: tuple[Array, ...]) -> tuple[Array, ...]:
    return tuple(map(lax.add, a, b))


def at_least_cost(costs: Array, *values: ArrayLike) -> tuple[Array, ...]:
    """The least of `costs` over the last two axes, and the `values` there. It is one kernel."""

    def cheaper(a: tuple[Array, ...], b: tuple[Array, ...]) -> tuple[Array, ...]:
        return select(b[0] < a[0], b, a)

    arrays = jnp.broadcast_arrays(costs, *values)
    none = np.array(np.inf, costs.dtype), *(np.zeros((), each.dtype) for each in arrays[1:])
    arrays, none = vary_like((tuple(arrays), none), arrays)
    return lax.reduce(arrays, none, cheaper, (costs.ndim - 2, costs.ndim - 1))


def stored(x: Array) -> Array:
    """`x`, computed once and laid out by rows, where XLA would work it out anew at each use."""
    return lax.optimization_barrier(x.ravel()).reshape(x.shape)


def unfused(x: Array, least: int = _LEAST_UNFUSED) -> Array:
    """`x`, in a kernel of its own. Fused with a reshape or a slice, it would not be vectorised."""
    if x.size < least:
        return x
    # XLA may fuse across a barrier, but never into a branch.
    always = lax.optimization_barrier(np.bool_(True))
    return lax.cond(always, lambda: x, lambda: vary_like(jnp.zeros_like(x), x))


def lane_by_lane(factorisation: Callable[..., Any]) -> Callable[..., Any]:
    """On a CPU, map a LAPACK call in sequence. Not to be differentiated.

    jaxlib's batched kernels block a thread of the pool on which they wait for their own work, so
    a few of them at once, in one program or on several CPU devices, deadlock.
    """
    in_sequence = jax.custom_batching.sequential_vmap(factorisation)
    return functools.partial(lax.platform_dependent, cpu=in_sequence, default=factorisation)


def eigh(matrix: Float[Array, "p p"]) -> tuple[Array, Array]:
    """LAPACK reads by columns, so the transpose spares a copy. Its results travel as one array."""

    def decompose(matrix: Array) -> Array:
        spectrum, vectors = jnp.linalg.eigh(matrix.T, symmetrize_input=False)
        return jnp.vstack([vectors.T, spectrum])

    rows = lane_by_lane(decompose)(matrix)
    return rows[-1], rows[:-1].T
