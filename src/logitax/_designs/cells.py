"""The cells of a table: one for each combination of the levels of a few factors.

A sum by level is a scatter, which costs the same whatever the number of levels. So factors with few
levels are crossed, and a row is added once for each such group: into its cell. The cells are then
added into their levels.
"""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._core.arrays import pad_last
from .._core.kernels import contract
from .base import Span
from .tiles import pick

_MOST_CELLS = 256  # Of a group of several factors. They must stay few beside a block's rows.
_ROWS_IN_A_COPY = 1024  # Sums of more like terms round enough to slow a fit's last steps.
_MOST_IN_A_MATRIX = 2**17  # Entries. Up to here a product is quicker than a second scatter.


class Cells(NamedTuple):
    """The numeric columns come first, as cells of their own, and then each group's cells.

    A scatter adds in sequence, and would drift. So the rows are dealt out in turn to several copies
    of the cells. In a sorted table, that also mixes the signs of the terms that each copy adds.

    Attributes:
        groups: for each, its first cell, the number of copies, and the cells of a copy.
        columns: for each cell, the columns in which its rows hold a one, padded with `p`.
    """

    p: int
    groups: tuple[tuple[int, int, int], ...]
    columns: Int[np.ndarray, "cells most"]

    @property
    def holds(self) -> Bool[np.ndarray, "cells p"]:
        return (self.columns[..., None] == np.arange(self.p)).any(1)

    def of_rows(self, crossed: Int[Array, "rows groups"]) -> list[Int[Array, " rows"]]:
        """From each row's cell within its group, as `cell_in_each_group` gives it."""
        row = np.arange(len(crossed), dtype=np.int32)
        return [
            cell + (first + row % copies * count)
            for (first, copies, count), cell in zip(self.groups, crossed.T, strict=True)
        ]

    def spread(self, theta: Float[Array, "*k p"]) -> Float[Array, "*k cells"]:
        """The sum of each cell's coefficients."""
        by_column = jnp.moveaxis(pad_last(theta, self.p + 1), -1, 0)
        sums = functools.reduce(jnp.add, (pick(by_column, each) for each in self.columns.T))
        return jnp.moveaxis(sums, 0, -1)

    def collect(self, sums: Float[Array, "cells *k"]) -> Float[Array, "*k p"]:
        """The transpose of `spread`."""
        if len(self.columns) * self.p <= _MOST_IN_A_MATRIX:
            return contract("c...,cp->...p", sums, jnp.asarray(self.holds, sums.dtype))
        cells, places = np.nonzero(self.columns < self.p)
        zeros = jnp.zeros((self.p, *sums.shape[1:]), sums.dtype)
        terms = pick(sums, cells)
        return jnp.moveaxis(add_at(zeros, self.columns[cells, places], terms), 0, -1)


@functools.lru_cache(64)
def cells_of(spans: tuple[Span, ...], p: int, rows: int) -> Cells:
    parts, groups = [numeric_columns(spans, p)[:, None]], []
    for factors in cross(spans):
        levels = [np.r_[spans[factor].columns, p] for factor in factors]
        cells = np.stack(np.meshgrid(*levels, indexing="ij"), -1).reshape(-1, len(factors))
        copies = max(round(rows / max(_ROWS_IN_A_COPY, 4 * len(cells))), 1)
        groups.append((sum(map(len, parts)), copies, len(cells)))
        parts.append(np.tile(cells, (copies, 1)))
    most = max(part.shape[1] for part in parts)
    parts = [np.pad(part, ((0, 0), (0, most - part.shape[1])), constant_values=p) for part in parts]
    return Cells(p, tuple(groups), np.concatenate(parts, dtype=np.int32))


def cell_in_each_group(spans: tuple[Span, ...], codes: Array) -> Int[Array, "rows groups"]:
    def add(cell: Array | int, factor: int) -> Array:
        (_, size, dropped), code = spans[factor], codes[:, factor]
        rank = jnp.where(code < dropped, size, jnp.minimum(code - dropped, size))
        return cell * (size + 1) + rank

    return jnp.stack([functools.reduce(add, factors, 0) for factors in cross(spans)], 1)


def cross(spans: tuple[Span, ...]) -> list[tuple[int, ...]]:
    """The factors in groups, the largest first, each in the first group that has room."""
    groups: list[tuple[int, ...]] = []
    for factor in sorted(range(len(spans)), key=lambda factor: -spans[factor].size):
        for i, group in enumerate(groups):
            if math.prod(spans[each].size + 1 for each in (*group, factor)) <= _MOST_CELLS:
                groups[i] = *group, factor
                break
        else:
            groups.append((factor,))
    return groups


def numeric_columns(spans: tuple[Span, ...], p: int) -> np.ndarray:
    """The columns, of `p`, that belong to no factor."""
    return np.delete(np.arange(p), np.concatenate([span.columns for span in spans]))


def add_at(sums: Array, places: Array | np.ndarray, terms: Array) -> Array:
    return sums.at[places].add(terms, mode="promise_in_bounds", wrap_negative_indices=False)
