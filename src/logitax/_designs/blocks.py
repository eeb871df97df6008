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

from .._core.kernels import pair

MOST_ROWS_IN_A_SUM = 4096  # Float32 products over more lose digits.
# A table that is one block needs no loops, and is scaled only once. That is worth one bit.
MOST_ROWS_IN_ONE_BLOCK = 2 * MOST_ROWS_IN_A_SUM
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
    visit: Callable[..., Any], X: Any, rows: Any, sample: Sample | None, width: int
) -> tuple[Any, Any]:
    """The sum of the first outputs of `visit(block, its part of rows)`, and the second ones.

    Each row of a block takes `width` numbers while it is visited.
    """
    least, most = X.least_block, _length(X if sample is None else sample.X)
    on_cpu = min(max(min(_CACHED_ENTRIES // width, MOST_ROWS_IN_A_SUM), least), most)
    # Of the numbers that a visit makes, each lane of a `vmap` has its own.
    entries = _CACHED_ENTRIES if width > X.row_width else _LAUNCHED_ENTRIES
    elsewhere = min(max(min(entries // width, _MOST_LAUNCHED_ROWS), 4 * least), most)
    visit = jax.jit(visit, inline=True)  # Traced once for each size of block.
    return lax.platform_dependent(
        cpu=functools.partial(_accumulate, visit, on_cpu, X, rows, sample),
        default=functools.partial(_accumulate, visit, elsewhere, X, rows, sample),
    )


class _Blocks:
    """Blocks of equal size. The last ends at the last row, so it overlaps the one before it."""

    def __init__(self, n: int, most_rows: int, sample: Sample | None):
        self.n, self.sample, self.count = n, sample, math.ceil(n / most_rows)
        self.size = math.ceil(n / self.count)
        self.overlaps = self.count * self.size > n

    def has_row(self, row: Any) -> Array:
        if self.sample is None:
            return row < self.n
        return jnp.where(self.sample.is_used, row < _length(self.sample.X), row < self.n)

    def features(self, i: Any, X: Any) -> Any:
        start, sample = i * self.size, self.sample
        if sample is None:
            return jax.tree.map(lambda own: self._cut(own, start, 0), X)

        def either(own: Array, spaced: Array) -> Array:
            """The side that is not wanted reads its first block, which is in cache."""
            own = self._cut(own, start * ~sample.is_used, 0)
            return jnp.where(sample.is_used, self._cut(spaced, start * sample.is_used, 0), own)

        return jax.tree.map(either, X, sample.X)

    def part(self, i: Any, per_row: Array) -> Array:
        """With zeros for the rows that the block before had."""
        own, sample = self._cut(per_row, i * self.size, -1), self.sample
        if sample is not None:
            spaced = lax.slice_in_dim(per_row, 0, None, sample.stride, -1)
            spaced = self._cut(spaced, i * self.size * sample.is_used, -1)
            own = jnp.where(sample.is_used, spaced, own)
        elif not self.overlaps:
            return own
        is_new = self.has_row((i + 1) * self.size - 1 - jnp.arange(self.size))
        return jnp.where(is_new, own, jnp.zeros_like(own))

    def put(self, i: Any, whole: Array, part: Array) -> Array:
        start = i * self.size
        if self.overlaps:
            is_new = jnp.arange(self.size) >= (i + 1) * self.size - self.n
            part = jnp.where(is_new, part, self._cut(whole, start, -1))
        return lax.dynamic_update_slice_in_dim(whole, part, start, -1, allow_negative_indices=False)

    def _cut(self, array: Array, start: Any, axis: int) -> Array:
        # A CPU cannot slice half precision. Unless X seems to change, it would widen it all first.
        array = array if array.dtype.itemsize != 2 else lax.optimization_barrier((array, start))[0]
        return lax.dynamic_slice_in_dim(array, start, self.size, axis, allow_negative_indices=False)


def _accumulate(
    visit: Any, most_rows: int, X: Any, rows: Any, sample: Sample | None
) -> tuple[Any, Any]:
    blocks = _Blocks(_length(X), most_rows, sample)

    def block(i: Any) -> tuple[Any, Any]:
        return blocks.features(i, X), jax.tree.map(functools.partial(blocks.part, i), rows)

    def add(i: Any, carry: tuple[list[Array], Any]) -> tuple[list[Array], Any]:
        (totals, outputs), (sums, per_row) = carry, visit(*block(i))
        totals = list(map(_add_compensated, totals, _joined(sums)))
        return totals, jax.tree.map(functools.partial(blocks.put, i), outputs, per_row)

    sums, per_row = types = visit.eval_shape(*block(0))
    zeros = [jnp.zeros((2, *each.shape), each.dtype) for each in jax.eval_shape(_joined, sums)]
    per_row = jax.tree.map(lambda a: jnp.zeros((*a.shape[:-1], blocks.n), a.dtype), per_row)
    start = _like((zeros, per_row), types)
    if sample is None:  # A loop of a known length has a derivative in reverse mode.
        totals, per_row = lax.fori_loop(np.int32(0), np.int32(blocks.count), add, start)
    else:
        _, (totals, per_row) = lax.while_loop(
            lambda carry: blocks.has_row(carry[0] * blocks.size),
            lambda carry: (carry[0] + 1, add(*carry)),
            (np.int32(0), start),
        )
    return _parted(totals, sums), per_row


def _joined(sums: Any) -> list[Array]:
    """Each array that a loop carries costs two kernels, but joining a large one is slow."""
    leaves = jax.tree.leaves(sums)
    small = [leaf.ravel() for leaf in leaves if leaf.size <= _MOST_JOINED]
    large = [leaf for leaf in leaves if leaf.size > _MOST_JOINED]
    return large + ([jnp.concatenate(small)] if small else [])


def _parted(totals: list[Array], like: Any) -> Any:
    """Undo `_joined`, on compensated sums."""
    (leaves, structure), parts, large, start = jax.tree.flatten(like), [], iter(totals), 0
    for leaf in leaves:
        if leaf.size > _MOST_JOINED:
            parts.append(next(large)[0])
        else:
            parts.append(totals[-1][0, start : (start := start + leaf.size)].reshape(leaf.shape))
    return structure.unflatten(parts)


def long_sum(terms: Array) -> Array:
    """Over the last axis, in chunks. Some versions of XLA's own sum add in sequence, and drift."""
    window = (1,) * (terms.ndim - 1) + (_CHUNK,)
    chunks = lax.reduce_window(terms, np.zeros((), terms.dtype), lax.add, window, window, "SAME")
    return chunks.sum(-1)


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
