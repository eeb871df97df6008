"""Numbers beside factors, which are stored as codes. No indicator column is stored.

A product with the coefficients is a gather, its transpose is a sum by level, and the Gram matrix is
made of cross-tabulations, as in tabmat (Thompson and others, 2021).
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._core.arrays import pad_last
from .._core.devices import AxisName, psum, vary_like
from .._core.exact import sum_by_group
from .base import Block, Frame, Layout, Size, Span
from .blocks import MOST_ROWS_IN_A_SUM
from .by_rows import Blocked, ByRows
from .cells import Cells, add_at, cell_in_each_group, cells_of, cross, numeric_columns
from .dense import DenseBlock, DenseMatrix
from .tiles import pick

_ENTRIES_PER_CELL = 12  # A gather and a scatter cost about as much as this many dense entries.
_LONG_BLOCK = 2**17  # Rows. Many levels need long blocks, and a single one is the smaller program.
_FEW_NUMBERS = 4  # Their products with a long block's rows are held all at once.
_FEW_COLUMNS = 64  # Up to here, a dense product is quicker than the cross-tabulations.
_MOST_WRITTEN_OUT = 4  # Groups. More go in a loop, so that the program stays small.


class CodedBlock(Block):
    """
    Attributes:
        numbers: the solver's numeric columns, then its bias.
        in_cells: each row's cell in each group of factors.
        places: for each factor and row, the column of its one; `p` if it has none.
    """

    broken: Bool[Array, " rows"]
    numbers: DenseBlock
    in_cells: list[Int[Array, " rows"]]
    places: Int[Array, "factors rows"]
    spans: tuple[Span, ...] = eqx.field(static=True)
    p: int = eqx.field(static=True)

    def times(self, theta: Array) -> Array:
        return self._of_rows(self._cells.spread(theta))

    def weighted_sum(self, r: Array) -> Array:
        start = jnp.moveaxis(pad_last(self._of_numbers(r), len(self._cells.columns)), -1, 0)
        terms = jnp.moveaxis(r, -1, 0)
        sums = _over_each(lambda sums, cells: add_at(sums, cells, terms), start, self.in_cells)
        return self._cells.collect(sums)

    def squared(self) -> "CodedBlock":
        return self.replace(numbers=self.numbers.squared())

    def gram(self, r: Array) -> Array:
        """A pair of factors at a time, so that it holds only vectors of rows."""
        if self.p <= _FEW_COLUMNS:
            matrix = self._of_rows(jnp.asarray(self._cells.holds.T, r.dtype))
            return DenseBlock(matrix, self.broken, "pn").gram(r)
        size, columns = self.p + 1, numeric_columns(self.spans, self.p)

        def tabulate(counts: Array, pair: Array) -> tuple[Array, None]:
            one, other = pick(self.places, pair)
            return add_at(counts, one * size + other, r), None

        pairs = jnp.array(np.triu_indices(len(self.spans)), np.int32).T
        zeros = vary_like(jnp.zeros(size * size, r.dtype), r, self.places)
        counts = lax.scan(tabulate, zeros, pairs)[0].reshape(size, size)[:-1, :-1]
        of_levels = jnp.where(np.tri(self.p, dtype=bool), counts.T, counts)
        if not len(columns):
            return of_levels
        is_numeric = np.isin(np.arange(self.p), columns)[:, None]
        of_numbers = self.weighted_sum(r * self.numbers.matrix)[is_numeric.cumsum().clip(1) - 1]
        return jnp.where(is_numeric, of_numbers, jnp.where(is_numeric.T, of_numbers.T, of_levels))

    @property
    def _cells(self) -> Cells:
        return cells_of(self.spans, self.p, len(self.broken))

    def _of_rows(self, by_cell: Array) -> Array:
        z = self.numbers.times(by_cell[..., : len(self.numbers.matrix)])
        return z + _gather(by_cell, self.in_cells)

    def _of_numbers(self, r: Array) -> Array:
        if len(self.broken) <= MOST_ROWS_IN_A_SUM:
            return self.numbers.weighted_sum(r)
        if len(self.numbers.matrix) <= _FEW_NUMBERS:
            return self.total(r[..., None, :], self.numbers.matrix)
        return jnp.moveaxis(lax.map(functools.partial(self.total, r), self.numbers.matrix), 0, -1)


class CodedMatrix(ByRows):
    """`values`, `(..., m)`, fill the columns that no factor's span has.

    Attributes:
        codes: `(..., factors)`, each row's level; -1 for one that adds nothing.
        crossed: in a design, each row's cell in each group of factors.
    """

    codes: Any
    spans: tuple[Span, ...] = eqx.field(static=True)
    crossed: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-1], self.values.shape[-1] + sum(s.size for s in self.spans)

    @property
    def least_block(self) -> int:
        rows = max(4 * self.shape[-1], super().least_block)
        return rows if rows <= MOST_ROWS_IN_A_SUM else max(rows, _LONG_BLOCK)

    @property
    def largest_factor(self) -> Span:
        return max(self.spans, key=lambda span: span.size)

    def size(self) -> Size:
        cells = math.prod(self.shape[:-1]) * len(cross(self.spans))
        entries = self.values.size + _ENTRIES_PER_CELL * cells
        return Size(entries, self.count_shards(), is_blocked=True, has_gram=True)

    def times(self, weights: Array) -> Array:
        z = self._numbers.times(weights[..., self._columns])
        of_levels = self._of_levels(weights.astype(z.dtype))
        return z + (of_levels if weights.ndim == 1 else jnp.moveaxis(of_levels, 0, -1))

    def centred_times(self, center: Array, weights: Array, power: int) -> Array:
        columns = self._columns
        of_zero = ((-center) ** power).at[columns].set(0)
        of_ones = self._of_levels(weights * ((1 - center) ** power - of_zero))
        z = self._numbers.centred_times(center[columns], weights[:, columns], power)
        return z + of_ones.T + (weights * of_zero).sum(1)

    def broken_rows(self) -> Array:
        return self._numbers.broken_rows() | self._is_no_level().any(-1)

    def non_finite_entries(self) -> tuple[Any, Any, Any]:
        """A code that is no level counts as NaN in its factor's first column."""
        values, rows, columns = self._numbers.non_finite_entries()
        bad_rows, factors = np.nonzero(np.reshape(self._is_no_level(), (-1, len(self.spans))))
        columns = np.r_[self._columns[columns], np.array(self.spans)[factors, 0]]
        return np.r_[values, np.nan * factors], np.r_[rows, bad_rows], columns

    def padded(self, n: int, d: int, bucket: Callable[[int], int]) -> "CodedMatrix":
        """Its columns are left as they are."""
        values = self._numbers.padded(n, self.values.shape[-1], bucket).values
        return self.replace(values=values, codes=pad_last(np.asarray(self.codes).T, n).T)

    def public(self) -> Any:
        return self

    def frame(self, support: Array | None, center: bool, axis_name: AxisName) -> Frame:
        middle, scale = self._numbers.frame(support, center, axis_name)
        return Frame(self._among(0, middle), self._among(1, scale))

    def design(self, frame: Frame, axis_name: AxisName, layout: Layout) -> Blocked:
        crossed = cell_in_each_group(self.spans, jnp.asarray(self.codes, jnp.int32))
        return Blocked(self.replace(crossed=crossed), frame, axis_name, layout)

    def block(self, frame: Frame, narrows: bool = False) -> CodedBlock:
        p = len(frame.scale)
        its_frame = Frame(*(part[numeric_columns(self.spans, p)] for part in frame))
        numbers = DenseBlock.of(self.values, its_frame, "pn")
        broken = numbers.broken | self._is_no_level().any(-1)
        in_cells = cells_of(self.spans, p, len(broken)).of_rows(self.crossed)
        return CodedBlock(broken, numbers, in_cells, self._places(p), self.spans, p)

    def variances(self, weight: Array, axis_name: AxisName) -> tuple[Array, Array]:
        of_numbers, scale = self._numbers.variances(weight, axis_name)
        d, places = self.shape[1], self._places(self.shape[1])

        def by_level(per_row: Array) -> Array:
            per_row = jnp.tile(per_row, len(places))
            return psum(sum_by_group(per_row, places.ravel(), d + 1)[:d], axis_name)

        counted = (weight > 0).astype(weight.dtype)
        share, is_constant = by_level(weight), by_level(counted) == psum(counted.sum(), axis_name)
        variances = jnp.where(is_constant, 0, share * (1 - share))
        return variances.at[self._columns].set(of_numbers), self._among(1, scale)

    @property
    def _numbers(self) -> DenseMatrix:
        return DenseMatrix(self.values)

    @property
    def _columns(self) -> np.ndarray:
        return numeric_columns(self.spans, self.shape[-1])

    def _among(self, fill: int, of_numbers: Array) -> Array:
        places = np.full(self.shape[-1], len(of_numbers), np.int32)
        places[self._columns] = np.arange(len(of_numbers))
        return pick(jnp.pad(of_numbers, (0, 1), constant_values=fill), places)

    def _is_no_level(self) -> Any:
        counts = np.array([span.size + span.dropped for span in self.spans], np.int32)
        return (self.codes < -1) | (self.codes >= counts)

    def _of_levels(self, weights: Array) -> Array:
        d = self.shape[-1]
        return _gather(pad_last(weights, d + 1), list(self._places(d)))

    def _places(self, nowhere: int) -> Int[Array, "factors ..."]:
        starts, sizes, dropped = np.array(self.spans, np.int32).T
        ranks = self.codes - dropped
        places = jnp.where((ranks >= 0) & (ranks < sizes), starts + ranks, nowhere)
        return jnp.moveaxis(places, -1, 0)


def _gather(values: Float[Array, "*k m"], places: list[Array]) -> Array:
    """The sum of the values at each row's places. Classes come first, as in `values`."""
    table = jnp.moveaxis(values, -1, 0)
    total = _over_each(lambda sums, at: sums + pick(table, at), pick(table, places[0]), places[1:])
    return jnp.moveaxis(total, range(places[0].ndim), range(-places[0].ndim, 0))


def _over_each(add: Callable[[Array, Array], Array], start: Array, places: list[Array]) -> Array:
    """One gather or scatter over a stack of places would be four times slower."""
    if len(places) <= _MOST_WRITTEN_OUT:
        return functools.reduce(add, places, start)
    start = vary_like(start, start, places)
    return lax.scan(lambda sums, at: (add(sums, at), None), start, jnp.stack(places))[0]
