"""Summing over the rows a block at a time.

A block stays in cache between the products that use it, bounds the memory of a vmapped Hessian,
and keeps float32 sums accurate over millions of rows.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from .._core.transforms import pair

MOST_ROWS_IN_A_SUM = 4096  # Float32 products over more lose digits.
_CHUNK = 32  # Terms that a long sum adds in sequence.
# Of a block on a CPU. With more it leaves the cache, with fewer a core idles.
_CACHED_ENTRIES = 400_000
_LAUNCHED_ENTRIES = 2**23  # Of one elsewhere, where each kernel's launch is dear.
_MOST_JOINED = 2**14  # Numbers in a sum that travels in one vector with the others.
_MOST_LAUNCHED_ROWS = 2**16


class Sample(NamedTuple):
    """Evenly spaced rows, which are read in place of all while the sample `is_used`."""

    X: Any
    stride: int
    is_used: Array


def by_blocks(
    visit: Callable[..., Any], X: Any, rows: Any, sample: Sample | None, width: int, least: int
) -> tuple[Any, Any]:
    """The sum of the first outputs of `visit(block, its part of rows)`, and the second ones.

    A block has at `least` so many rows, each of which takes `width` numbers.
    """
    most = _length(X if sample is None else sample.X)
    on_cpu = min(max(min(_CACHED_ENTRIES // width, MOST_ROWS_IN_A_SUM), least), most)
    elsewhere = min(max(min(_LAUNCHED_ENTRIES // width, _MOST_LAUNCHED_ROWS), 4 * least), most)
    visit = jax.jit(visit, inline=True)  # Traced once for each size of block.
    return lax.platform_dependent(
        cpu=functools.partial(_accumulate, visit, on_cpu, X, rows, sample),
        default=functools.partial(_accumulate, visit, elsewhere, X, rows, sample),
    )


def _accumulate(
    visit: Any, most_rows: int, X: Any, rows: Any, sample: Sample | None
) -> tuple[Any, Any]:
    n = _length(X)
    count = math.ceil(n / most_rows)
    size = math.ceil(n / count)
    overlap = count * size - n

    def cut(array: Array, start: Any, axis: int) -> Array:
        # A CPU cannot slice half precision. Unless X seems to change, it would widen it all first.
        array = array if array.dtype.itemsize != 2 else lax.optimization_barrier((array, start))[0]
        return lax.dynamic_slice_in_dim(array, start, size, axis, allow_negative_indices=False)

    def is_within(row: Any) -> Array:
        return (
            row < n
            if sample is None
            else jnp.where(sample.is_used, row < _length(sample.X), row < n)
        )

    def block(i: Any) -> tuple[Any, Any]:
        # The last block ends at the last row, so it begins by overlapping the one before it.
        def part(values: Array) -> Array:
            own = cut(values, i * size, -1)
            if sample is not None:
                spaced = lax.slice_in_dim(values, 0, None, sample.stride, -1)
                own = jnp.where(sample.is_used, cut(spaced, i * size * sample.is_used, -1), own)
            elif not overlap:
                return own
            is_new = is_within((i + 1) * size - 1 - jnp.arange(size))
            return jnp.where(is_new, own, jnp.zeros_like(own))

        def of_features(own: Array, spaced: Array | None = None) -> Array:
            if sample is None or spaced is None:
                return cut(own, i * size, 0)
            # The side that is not wanted reads its first block, which is in cache.
            own, spaced = (
                cut(own, i * size * ~sample.is_used, 0),
                cut(spaced, i * size * sample.is_used, 0),
            )
            return jnp.where(sample.is_used, spaced, own)

        spaced = () if sample is None else (sample.X,)
        return jax.tree.map(of_features, X, *spaced), jax.tree.map(part, rows)

    def add(i: Any, carry: tuple[list[Array], Any]) -> tuple[list[Array], Any]:
        (totals, outputs), (sums, per_row) = carry, visit(*block(i))

        def put(whole: Array, part: Array) -> Array:
            is_new = jnp.arange(size) >= (i + 1) * size - n
            part = jnp.where(is_new, part, cut(whole, i * size, -1)) if overlap else part
            return lax.dynamic_update_slice_in_dim(
                whole, part, i * size, -1, allow_negative_indices=False
            )

        totals = list(map(_add_compensated, totals, packed(jax.tree.leaves(sums))))
        return totals, jax.tree.map(put, outputs, per_row)

    def packed(leaves: list[Array]) -> list[Array]:
        """Each array that a loop carries costs two kernels, but joining a large one is slow."""
        small = [leaf.ravel() for leaf in leaves if leaf.size <= _MOST_JOINED]
        large = [leaf for leaf in leaves if leaf.size > _MOST_JOINED]
        return large + ([jnp.concatenate(small)] if small else [])

    sums, per_row = types = visit.eval_shape(*block(0))
    leaves, structure = jax.tree.flatten(sums)
    zeros = [jnp.zeros((2, *each.shape), each.dtype) for each in jax.eval_shape(packed, leaves)]
    per_row = jax.tree.map(lambda a: jnp.zeros((*a.shape[:-1], n), a.dtype), per_row)
    first = np.int32(0), _like((zeros, per_row), types)
    if sample is None:  # A loop of a known length has a derivative in reverse mode.
        totals, per_row = lax.fori_loop(first[0], np.int32(count), add, first[1])
    else:
        _, (totals, per_row) = lax.while_loop(
            lambda carry: is_within(carry[0] * size),
            lambda carry: (carry[0] + 1, add(*carry)),
            first,
        )
    parts, large, start = [], iter(totals), 0
    for leaf in leaves:
        if leaf.size > _MOST_JOINED:
            parts.append(next(large)[0])
        else:
            parts.append(totals[-1][0, start : (start := start + leaf.size)].reshape(leaf.shape))
    return structure.unflatten(parts), per_row


def long_sum(terms: Array) -> Array:
    """Over the last axis, in chunks. Some versions of XLA's own sum add in sequence, and drift."""
    window = (1,) * (terms.ndim - 1) + (_CHUNK,)
    return lax.reduce_window(terms, np.zeros((), terms.dtype), lax.add, window, window, "SAME").sum(
        -1
    )


def _length(X: Any) -> int:
    return len(jax.tree.leaves(X)[0])


def _add_compensated(sums: Array, term: Array) -> Array:
    """Kahan's summation. `sums` is the total, and what rounding has added to it."""
    term -= sums[1]
    total = sums[0] + term
    return pair(total, (total - sums[0]) - term)


def _like(zeros: Any, types: Any) -> Any:
    """Varying across a `shard_map` as arrays of these types do."""
    kinds = (each.manual_axis_type for each in jax.tree.leaves(types))
    axes = tuple(frozenset().union(*(kind.varying for kind in kinds if kind)))
    return lax.pcast(zeros, axes, to="varying") if axes else zeros
