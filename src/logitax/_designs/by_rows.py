"""Features that can be cut into rows, and the design that reads them a block at a time.

Large ones are centred, scaled and widened as each block is read, so they are never copied.
"""

import abc
import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from .._core.devices import AxisName, mesh_of, psum
from .base import Block, Design, Features, Frame, Layout, Sums
from .blocks import MOST_ROWS_IN_A_SUM, MOST_ROWS_IN_ONE_BLOCK, Sample, by_blocks

_MOST_PREPARED_ENTRIES, _MOST_PREPARED_IF_LONG = 2**25, 2**22


class ByRows(Features):
    """Every array has the rows as its leading axes. Only predictions take more than one."""

    @abc.abstractmethod
    def block(self, frame: Frame, narrows: bool = False) -> Block:
        """All its rows, in the solver's coordinates."""

    @property
    def row_width(self) -> int:
        return max(self.size().entries // self.shape[0], 1)

    @property
    def least_block(self) -> int:
        """With fewer rows, adding up a block's sums would cost more than finding them."""
        return 256

    def design(self, frame: Frame, axis_name: AxisName, layout: Layout) -> "Blocked":
        return Blocked(self, frame, axis_name, layout)

    def in_batches(self, function: Callable[..., Any], per_row: Array, size: int) -> Any:
        n, axes = len(per_row), len(self.shape) - 1
        X = jax.tree.map(lambda part: part.reshape(n, *part.shape[axes:]), self)
        if n <= size:
            return function(X, per_row)
        rows = jax.tree.map(lambda part: part[:, None], (X, per_row))
        outputs = lax.map(lambda row: function(*row), rows, batch_size=size)
        return jax.tree.map(lambda stack: stack[:, 0], outputs)

    def count_shards(self) -> int:
        mesh = mesh_of(self)
        return math.gcd(self.shape[0], math.prod(mesh.shape[axis] for axis in mesh.auto_axes))


class Blocked(Design):
    """Rows are split into shards, one for each device that the compiler may spread them over.

    Slicing within a shard, never across, is what keeps rows on their device.

    Attributes:
        X: the caller's own arrays, which therefore no stage copies.
        only_block: one for each shard, prepared once if a block holds all its rows.
        sample: for each shard, its rows that are `stride` apart.
        width: how many numbers a row takes while it is visited.
    """

    X: ByRows
    only_block: Any
    sample: ByRows | None
    frame: Frame
    stride: int = eqx.field(static=True)
    shards: int = eqx.field(static=True)
    width: int = eqx.field(static=True)
    axis_name: AxisName = eqx.field(static=True)

    def __init__(self, X: ByRows, frame: Frame, axis_name: AxisName, layout: Layout):
        self.X, self.frame, self.axis_name = jax.tree.map(jnp.asarray, X), frame, axis_name
        self.shards, self.width = X.count_shards(), X.row_width
        self.stride, self.only_block, self.sample = layout.stride, None, None
        rows = X.shape[0] // self.shards
        most = _MOST_PREPARED_ENTRIES if self._is_short else _MOST_PREPARED_IF_LONG
        fits = rows <= max(MOST_ROWS_IN_ONE_BLOCK, X.least_block) and rows * self.width <= most
        if (fits and not layout.stride) or not layout.blocked:
            self.only_block = self._prepared(self._sharded(), layout.narrows)
        elif layout.stride:
            self.sample = self._every(layout.stride)

    def for_width(self, width: int) -> "Blocked":
        only_block = self.only_block if self._is_short else None
        return self.replace(width=max(self.width, width), only_block=only_block)

    def arrange(self, per_row: Array) -> Array:
        return jnp.moveaxis(per_row.reshape(*per_row.shape[:-1], self.shards, self._rows), -2, 0)

    def restore(self, arranged: Array) -> Array:
        return jnp.moveaxis(arranged, 0, -2).reshape(*arranged.shape[1:-1], -1)

    def scan(
        self, visit: Callable[[Block, Any], tuple[Sums, Any]], rows: Any, sampled: Any = None
    ) -> tuple[Sums, Any]:
        def prepare_and_visit(X: ByRows, rows: Any) -> Any:
            return visit(X.block(self.frame), rows)

        def in_blocks(X: ByRows, rows: Any, sample: ByRows | None) -> Any:
            spaced = (
                None if sample is None or sampled is None else Sample(sample, self.stride, sampled)
            )
            return by_blocks(prepare_and_visit, X, rows, spaced, self.width)

        if self.only_block is None:
            sums, per_row = self._each_shard(in_blocks, self._sharded(), rows, self.sample)
        elif self.shards > 1:
            sums, per_row = jax.vmap(visit)(self.only_block, rows)
        else:
            sums, per_row = self._each_shard(functools.partial(visit, self.only_block), rows)
        sums = jax.tree.map(lambda each: each.sum(0) if len(each) > 1 else each[0], sums)
        return psum(sums, self.axis_name), per_row

    def reduce(self, visit: Callable[[Block, Any], Sums], rows: Any, sampled: Any = None) -> Sums:
        return self.scan(lambda block, part: (visit(block, part), None), rows, sampled)[0]

    def sketch(self, counted: Bool[Array, " n"] | None) -> Array:
        n, d = self.X.shape
        # More rows mean fewer steps; these cost about as much as one step, or are the least useful.
        wanted = max(64 * d, min(8 * self._rows // self.width, 2**16), 1024)
        stride = self.stride or max(n // wanted, 1)
        if stride == 1:
            return super().sketch(counted)
        sample = self._every(stride) if self.sample is None else self.sample
        if counted is not None:
            counted = self.arrange(counted)[:, ::stride].ravel()
        X = jax.tree.map(lambda a: a.reshape(math.prod(a.shape[:2]), *a.shape[2:]), sample)
        return Design.sketch(self.replace(X=X, only_block=self._prepared(sample)), counted)

    @property
    def _rows(self) -> int:
        return self.X.shape[0] // self.shards

    @property
    def _is_short(self) -> bool:
        """Whether a loop over blocks could have just one."""
        return self._rows <= max(MOST_ROWS_IN_A_SUM, self.X.least_block)

    def _sharded(self) -> ByRows:
        return jax.tree.map(lambda a: a.reshape(self.shards, self._rows, *a.shape[1:]), self.X)

    def _every(self, stride: int) -> ByRows:
        return jax.tree.map(lambda a: lax.slice_in_dim(a, 0, None, stride, 1), self._sharded())

    def _prepared(self, shards: ByRows, narrows: bool = False) -> Block:
        """A lone shard's block has no axis of shards, or XLA would keep it in both shapes."""
        if self.shards > 1:
            return jax.vmap(lambda X: X.block(self.frame, narrows))(shards)
        return jax.tree.map(lambda leaf: leaf[0], shards).block(self.frame, narrows)

    def _each_shard(self, function: Callable[..., Any], *args: Any) -> Any:
        if self.shards > 1:
            return jax.vmap(function)(*args)
        # XLA's unbatched products are faster.
        outputs = function(*jax.tree.map(lambda leaf: leaf[0], args))
        return jax.tree.map(lambda leaf: leaf[None], outputs)
