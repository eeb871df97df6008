"""Sparse features. A fit stores them twice in tiles: once by row and once by column."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._core.arrays import pad_last, widest
from .._core.control import when
from .._core.devices import AxisName, psum
from .._core.exact import power_of_two_near, sum_by_group
from .base import (
    FAR_APART,
    Block,
    Design,
    Features,
    Frame,
    Layout,
    Size,
    Sums,
    bounded,
    square,
    without_outliers,
)
from .blocks import long_sum
from .tiles import FilledTiles, Tiles, add_in_chunks, copy_lines, cut_into_tiles, pick, room_for

_MOST_LACKING = 0.1  # The share of rows without an entry, in a column that may still be shifted.
_CLEAR_OF_ZERO = 0.9  # Its entries must then all be at least this share of its size.


class SparseBlock(Block):
    """The tiles, plus a column of ones for the bias, less `shift` in each row that `lacks` it.

    A row that has an entry in every centred column is stored centred, so that nothing cancels.
    """

    broken: Bool[Array, " rows"]
    by_row: Tiles | FilledTiles
    by_column: Tiles | FilledTiles
    is_bias: Bool[Array, " p"]
    shift: Float[Array, " p"]
    lacks: Bool[Array, " rows"]

    def times(self, theta: Array) -> Array:
        bias, shift = ((theta * each).sum(-1, keepdims=True) for each in (self.is_bias, self.shift))
        return self.by_row.times(theta, len(self.lacks)) + bias - jnp.where(self.lacks, shift, 0)

    def weighted_sum(self, r: Array) -> Array:
        sums = self.by_column.times(r, len(self.is_bias))
        sums -= self.shift * long_sum(jnp.where(self.lacks, r, 0))[..., None]
        return jnp.where(self.is_bias, long_sum(r)[..., None], sums)

    def squared(self) -> "SparseBlock":
        tiles = dict(by_row=self.by_row.squared(), by_column=self.by_column.squared())
        return self.replace(**tiles, shift=-self.shift * self.shift)

    def total(self, values: Array, weight: Array) -> Array:
        return long_sum(values * weight)

    def gram(self, r: Array) -> Array:
        columns = jnp.eye(len(self.is_bias), dtype=r.dtype)
        return lax.map(lambda column: self.weighted_sum(r * self.times(column)), columns)


class Sparse(Design):
    frame: Frame
    axis_name: AxisName = eqx.field(static=True)
    block: SparseBlock
    tile_counts: Int[Array, " p"]  # Of each column.

    def narrow(self, columns: Array, wanted: Array) -> tuple["Sparse", Array]:
        block, tiles, counts = self.block, self.block.by_column, self.tile_counts[columns]
        assert isinstance(tiles, Tiles)
        fits = wanted & (jnp.cumsum(counts * wanted) <= room_for(tiles))
        held = psum((~fits & (counts > 0)).astype(jnp.int32), self.axis_name) == 0
        firsts, counts = (jnp.cumsum(self.tile_counts) - self.tile_counts)[columns], counts * held
        by_column = copy_lines(tiles, firsts, counts)
        parts = block.is_bias[columns], block.shift[columns] * held, block.lacks
        block = SparseBlock(block.broken, by_column.replace(is_transposed=True), by_column, *parts)
        frame = Frame(*(part[columns] for part in self.frame))
        return Sparse(frame, self.axis_name, block, counts), held

    def scan(self, visit: Callable[[Block, Any], tuple[Sums, Any]], rows: Any) -> tuple[Sums, Any]:
        sums, per_row = visit(self.block, rows)
        return psum(sums, self.axis_name), per_row


class SparseMatrix(Features):
    """Entries in any order, at most one of them nonzero in a cell. Each array is `(entries,)`.

    Attributes:
        orders: the permutations that sort the entries by row and by column. Either is None if they
            are in that order already.
    """

    rows: Any
    columns: Any
    orders: tuple[Any, Any]
    shape: tuple[int, int] = eqx.field(static=True)  # pyright: ignore[reportIncompatibleMethodOverride]

    def size(self) -> Size:
        return Size(len(self.values) + self.shape[0], 1, narrows=True)

    def times(self, weights: Array) -> Array:
        def add(z: Array, entries: tuple[Array, ...]) -> Array:
            values, rows, columns = entries
            return z.at[rows].add((weights.T[columns].T * values).T)

        zeros = jnp.zeros((self.shape[0], *weights.shape[:-1]), widest(self.dtype, weights.dtype))
        entries, width = (self.values, self.rows, self.columns), math.prod(weights.shape[:-1])
        return add_in_chunks(add, zeros, entries, width, weights)

    def centred_times(self, center: Array, weights: Array, power: int) -> Array:
        def times(values: Array) -> Array:
            return self.replace(values=values).times(weights)

        # Only a row that lacks a centred entry takes the difference of two large sums.
        of_zero, is_entry = (-center) ** power, self.values != 0
        of_zeros = (weights * of_zero).sum(1) - times(is_entry * of_zero[self.columns])
        apart = self.values - center[self.columns]
        # A stored zero adds nothing to that but its derivative.
        beyond_zero = self.values * (apart - center[self.columns]) ** (power - 1)
        of_entries = times(jnp.where(is_entry, apart**power, beyond_zero))
        return of_entries + jnp.where(self._lacks_an_entry(center)[:, None], of_zeros, 0)

    def broken_rows(self) -> Array:
        return jnp.zeros(self.shape[0], bool).at[self.rows].max(~jnp.isfinite(self.values))

    def non_finite_entries(self) -> tuple[Any, Any, Any]:
        values, rows, columns = map(np.asarray, (self.values, self.rows, self.columns))
        bad = ~np.isfinite(values)
        return values[bad], rows[bad], columns[bad]

    def padded(self, n: int, d: int, bucket: Callable[[int], int]) -> "SparseMatrix":
        """The added entries are zeros in the last cell, which comes last in either order."""
        count = bucket(len(self.values))
        extra = np.arange(len(self.values), count, dtype=np.int32)
        rows, columns = np.r_[self.rows, 0 * extra + n - 1], np.r_[self.columns, 0 * extra + d - 1]
        orders = jax.tree.map(lambda order: np.r_[order, extra], self.orders)
        return SparseMatrix(pad_last(self.values, count), rows, columns, orders, (n, d))

    def public(self) -> Any:
        from jax.experimental.sparse import BCOO  # Slow to import, and seldom needed.

        return BCOO((self.values, jnp.stack([self.rows, self.columns], axis=1)), shape=self.shape)

    def design(self, frame: Frame, axis_name: AxisName, layout: Layout) -> Sparse:
        (n, d), p, values = self.shape, len(frame.scale), self.finite().values
        lacks = self._lacks_an_entry(frame.center)
        is_centred = (values != 0) & ~pick(lacks, self.rows)
        values -= jnp.where(is_centred, pick(frame.center, self.columns), 0)
        values = bounded(values / pick(frame.scale, self.columns))
        by_row, _ = cut_into_tiles(values, self.rows, self.columns, self.orders[0], n)
        by_column, counts = cut_into_tiles(values, self.columns, self.rows, self.orders[1], d)
        parts = jnp.arange(p) == d, frame.center / frame.scale, lacks
        block = SparseBlock(self.broken_rows(), by_row, by_column, *parts)
        return Sparse(frame, axis_name, block, jnp.pad(counts, (0, p - d)))

    def frame(self, support: Array | None, center: bool, axis_name: AxisName) -> Frame:
        """A column is centred if it has no zeros, or only a few and is otherwise far from zero.

        Its centre is its entry nearest to zero, so a constant column turns into exact zeros.
        """
        (n, d), values = self.shape, jnp.asarray(self.values)
        counted = jnp.isfinite(values) & (values != 0)
        counted &= True if support is None else pick(support, self.rows)

        def largest(of: Array) -> Array:
            return self._largest(jnp.where(counted, of, -jnp.inf), axis_name)

        size = jnp.maximum(largest(jnp.abs(values)), 0)
        middle = jnp.zeros_like(size)
        if center:
            stored = jnp.zeros(d, jnp.int32).at[self.columns].add(counted.astype(jnp.int32))
            rows = n if support is None else support.sum(dtype=jnp.int32)
            lacking, rows = psum((rows - stored, rows), axis_name)

            is_crowded = lacking <= _MOST_LACKING * rows

            def centers() -> Array:
                nearest = jnp.clip(0, -largest(-values), largest(values))
                is_far = (jnp.abs(nearest) > _CLEAR_OF_ZERO * size) & (jnp.abs(nearest) < size)
                return jnp.where((size > 0) & ((lacking == 0) | (is_far & is_crowded)), nearest, 0)

            middle = when(is_crowded.any(), centers, middle)  # Most matrices have no such column.

        def largest_below(limit: Array) -> Array:
            return largest(jnp.abs(values) * (jnp.abs(values) < pick(limit, self.columns)))

        typical = when(size.max() > FAR_APART, lambda: without_outliers(size, largest_below), size)
        spread = typical - jnp.abs(middle)
        return Frame(middle, power_of_two_near(jnp.where(spread > 0, spread, size)))

    def variances(self, weight: Array, axis_name: AxisName) -> tuple[Array, Array]:
        """Around each column's mean, first over its entries and then over its zeros."""
        values, d = self.finite().values, self.shape[1]
        sizes = lax.stop_gradient(jnp.abs(values) * (weight[self.rows] > 0))
        largest = self._largest(sizes, axis_name)  # As the unit, so that no sum is enormous.
        scale = power_of_two_near(largest)
        scale *= power_of_two_near(largest / scale)  # The first is kept moderate.
        values = values / scale[self.columns]
        is_entry = values != 0

        def total(of: Array) -> Array:
            return psum(sum_by_group(weight[self.rows] * of, self.columns, d), axis_name)

        def has_zeros(among: Array) -> Array:
            stored = (is_entry & among[self.rows]).astype(jnp.int32)
            lacking = among.sum(dtype=jnp.int32) - jax.ops.segment_sum(stored, self.columns, d)
            return psum(lacking, axis_name) > 0

        # Rows of no weight and stored zeros add nothing, but they have derivatives.
        of_zeros = has_zeros(weight >= 0) * (1 - total(is_entry))
        of_zeros -= ~has_zeros(weight > 0) * lax.stop_gradient(of_zeros)
        mean = lax.stop_gradient(total(bounded(values)))
        apart = bounded(values - is_entry * mean[self.columns])
        squares = jnp.where(is_entry, square(apart), apart * (apart - 2 * mean[self.columns]))
        error = total(apart) - of_zeros * mean  # The rounding of the mean.
        variance = total(squares) + of_zeros * mean * mean - error * error
        return jnp.where(variance > (jnp.finfo(mean.dtype).eps * mean) ** 2, variance, 0), scale

    def _largest(self, of_entries: Array, axis_name: AxisName) -> Float[Array, " d"]:
        most = jax.ops.segment_max(of_entries, self.columns, self.shape[1])
        return most if axis_name is None else lax.pmax(most, axis_name)

    def _lacks_an_entry(self, center: Array) -> Bool[Array, " n"]:
        """The rows that have a zero in some column whose `center` is not zero."""

        def count() -> Array:
            is_centred = (self.finite().values != 0) & pick(center != 0, self.columns)
            counts = jax.ops.segment_sum(is_centred.astype(jnp.int32), self.rows, self.shape[0])
            return counts < (center != 0).sum()

        center, none = lax.stop_gradient(center), jnp.zeros(self.shape[0], bool)
        return when((center != 0).any(), count, none, self.values)
