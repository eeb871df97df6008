"""A sparse matrix's lines (its rows, or its columns), cut into short tiles.

XLA scatters slowly. With tiles, a product is a gather, a dense sum over each tile, and a scatter
that is a tile's length shorter than the matrix.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from .._core.control import while_loop
from .._core.devices import vary_like
from .._core.kernels import stored
from .._core.module import Module
from .base import square

_MOST_AT_ONCE = 2**23  # Numbers that a product holds.
_LARGEST_CHUNK = 2048  # Tiles. Enough to repay a turn of a loop, and few enough to stay in cache.


class Tiles(NamedTuple):
    """Each line's last tile is padded with zeros."""

    values: Float[Array, "tiles length"]
    positions: Int[Array, "tiles length"]  # Along the line.
    lines: Int[Array, " tiles"]  # Ascending.

    @functools.partial(jax.jit, static_argnums=2, inline=True)  # Traced once for each shape.
    def times(self, vector: Float[Array, "*k m"], n_lines: int) -> Float[Array, "*k n_lines"]:
        vector, zeros = _classes_last(vector, n_lines)
        add = functools.partial(_add_by_line, vector)
        return jnp.moveaxis(add_in_chunks(add, zeros, self, zeros[0].size, vector), 0, -1)

    def squared(self) -> "Tiles":
        return self._replace(values=square(self.values))


class FilledTiles(Module):
    """Room for many tiles, of which the first `count` are filled. A CPU reads only those.

    It is made too often to be sorted both ways, so its transpose scatters each entry.
    """

    tiles: Tiles
    count: Int[Array, ""]
    chunk: int = eqx.field(static=True)  # How many it reads at a time. This divides the room.
    is_transposed: bool = eqx.field(static=True, default=False)

    @functools.partial(jax.jit, static_argnums=2, inline=True)
    def times(self, vector: Float[Array, "*k m"], length: int) -> Float[Array, "*k length"]:
        vector, zeros = _classes_last(vector, length)
        add = functools.partial(_add_by_position if self.is_transposed else _add_by_line, vector)

        def add_chunk(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            sums, i = carry
            return add(sums, Tiles(*(_cut(each, self.chunk, i) for each in self.tiles))), i + 1

        def add_filled() -> Array:
            start = zeros, jnp.int32(0)
            return while_loop(
                lambda s: s[1] * self.chunk < self.count, add_chunk, start, self, vector
            )[0]

        def add_all() -> Array:
            width = zeros[0].size * self.tiles.values.shape[1]
            return add_in_chunks(add, zeros, self.tiles, width, vector)

        return jnp.moveaxis(lax.platform_dependent(cpu=add_filled, default=add_all), 0, -1)

    def squared(self) -> "FilledTiles":
        return self.replace(tiles=self.tiles.squared())


def cut_into_tiles(
    values: Array, lines: Array, positions: Array, order: Array | None, n_lines: int
) -> tuple[Tiles, Int[Array, " n_lines"]]:
    """The tiles, and each line's number of them. `order` sorts the entries by line, if need be."""
    typical = len(values) // n_lines
    length = 16 if typical >= 32 else 8 if typical >= 8 else 2
    counts = jnp.zeros(n_lines, jnp.int32).at[lines].add(1)
    tile_counts = (counts + length - 1) // length
    ends = jnp.cumsum(counts)

    # Shapes are static, so there is room for the worst case; spare tiles join the last line.
    line, rank = _number_tiles(tile_counts, len(values) // length + min(n_lines, len(values)))
    slots = ((ends - counts)[line] + rank * length)[:, None] + jnp.arange(length, dtype=jnp.int32)
    used = slots < ends[line][:, None]
    slots = jnp.where(used, slots, 0)
    entries = slots if order is None else pick(order, slots)
    values, positions = jnp.where(used, pick(values, entries), 0), pick(positions, entries)
    return Tiles(stored(values), stored(positions), line), tile_counts


def room_for(tiles: Tiles) -> int:
    """Half of the tiles. With more, `FilledTiles` would be no faster than all of them."""
    return _chunk_for(tiles) * math.ceil(len(tiles.lines) / 2 / _chunk_for(tiles))


def copy_lines(
    tiles: Tiles, firsts: Int[Array, " lines"], tile_counts: Int[Array, " lines"]
) -> FilledTiles:
    """The lines that begin at the tiles `firsts`. They must fit the `room_for`."""
    line, rank = _number_tiles(tile_counts, room_for(tiles))
    is_filled = rank < pick(tile_counts, line)
    sources = jnp.where(is_filled, pick(firsts, line) + rank, 0)
    values = jnp.where(is_filled[:, None], pick(tiles.values, sources), 0)
    copy = Tiles(stored(values), stored(pick(tiles.positions, sources)), line)
    return FilledTiles(copy, tile_counts.sum(dtype=jnp.int32), _chunk_for(tiles))


def add_in_chunks(
    add: Callable[[Array, Any], Array], sums: Array, items: Any, width: int, *reads: Any
) -> Array:
    """`add(sums, items)`, with no array of all items by the `width` that each expands to.

    The items' first array holds their values, and an item of zero adds nothing.
    """
    (values, *others), structure = jax.tree.flatten(items)
    count = math.ceil(len(values) * width / _MOST_AT_ONCE)
    if count <= 1:
        return add(sums, items)
    size = math.ceil(len(values) / count)

    def add_chunk(sums: Array, start: Array) -> tuple[Array, None]:
        first, *rest = (lax.dynamic_slice_in_dim(each, start, size) for each in (values, *others))
        is_new = jnp.arange(size) >= start + size - len(values)  # The last chunk overlaps.
        first = jnp.where(is_new, first.T, 0).T
        return add(sums, structure.unflatten([first, *rest])), None

    return lax.scan(add_chunk, vary_like(sums, items, reads), jnp.arange(count) * size)[0]


def pick(array: Array, indices: Array | np.ndarray) -> Array:
    return array.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _chunk_for(tiles: Tiles) -> int:
    return min(math.ceil(len(tiles.lines) / 16), _LARGEST_CHUNK)


def _cut(per_tile: Array, chunk: int, i: Array) -> Array:
    shape = chunk, *per_tile.shape[1:]
    chunks = per_tile.reshape(-1, math.prod(shape))  # XLA copies one long row fastest.
    return lax.dynamic_index_in_dim(chunks, i, allow_negative_indices=False).reshape(shape)


def _number_tiles(tile_counts: Array, n_tiles: int) -> tuple[Array, Array]:
    """Each tile's line, and its rank within that line."""
    lines = jnp.arange(len(tile_counts), dtype=jnp.int32)
    line = jnp.repeat(lines, tile_counts, total_repeat_length=n_tiles)
    firsts = jnp.cumsum(tile_counts) - tile_counts
    return line, jnp.arange(n_tiles, dtype=jnp.int32) - pick(firsts, line)


def _classes_last(vector: Float[Array, "*k m"], length: int) -> tuple[Array, Array]:
    """`vector` in the layout that gathers read fastest, and zeros for a product of that length."""
    return stored(jnp.moveaxis(vector, -1, 0)), jnp.zeros(
        (length, *vector.shape[:-1]), vector.dtype
    )


def _add_by_line(vector: Float[Array, "m *k"], sums: Array, tiles: Tiles) -> Array:
    # Written out, the gathers fuse with their sum. Under a reduction each is stored first.
    terms = (
        _scaled(tiles.values[:, j], pick(vector, tiles.positions[:, j]))
        for j in range(tiles.values.shape[1])
    )
    of_tiles = functools.reduce(jnp.add, terms)
    return sums.at[tiles.lines].add(of_tiles, indices_are_sorted=True, mode="promise_in_bounds")


def _add_by_position(vector: Float[Array, "lines *k"], sums: Array, tiles: Tiles) -> Array:
    factors = jnp.repeat(pick(vector, tiles.lines), tiles.values.shape[1], 0)
    return sums.at[tiles.positions.ravel()].add(
        _scaled(tiles.values.ravel(), factors),
        mode="promise_in_bounds",
        wrap_negative_indices=False,
    )


def _scaled(values: Float[Array, " m"], vectors: Float[Array, "m *k"]) -> Float[Array, "m *k"]:
    return values.reshape(-1, *[1] * (vectors.ndim - 1)) * vectors
