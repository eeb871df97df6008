"""Dense features."""

import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from .._core.arrays import aligned_zeros, widest
from .._core.devices import AxisName
from .._core.exact import power_of_two_near, rounded
from .._core.kernels import LEAST_VECTORISED, MOST_IN_ONE_KERNEL, contract, pair
from .base import FAR_APART, Block, Frame, Layout, Size, bounded, square, without_outliers
from .blocks import MOST_ROWS_IN_ONE_BLOCK
from .by_rows import Blocked, ByRows

_SAMPLED_ROWS = 27  # For the frame: three rounds of medians of three.
_CLEAR_OF_ZERO = 0.9  # A column is shifted if it stays within this share of its median.
# A column that spans many decades, as a kernel's values do, may reach one outside the sample.
_LEAST_WIDE_SCALE = 2.0**-40  # Sums of its squares are then still finite.


class DenseBlock(Block):
    matrix: Float[Array, "a b"]
    broken: Bool[Array, " rows"]
    axes: str = eqx.field(static=True)  # Of `matrix`: n for rows, p for columns.
    squares: Float[Array, "a b"] | None = None  # Of `matrix`, if they are worth keeping.

    @staticmethod
    def of(X: Float[Array, "rows d"], frame: Frame, axes: str = "np") -> "DenseBlock":
        X, d = X.astype(frame.scale.dtype), X.shape[-1]
        # XLA evaluates a quotient once. Given the centre itself, it would find it for each entry.
        factor, shift = (pair(jnp.ones_like(frame.scale), frame.center) / frame.scale)[:, :d]
        matrix = jnp.where(jnp.isfinite(X), bounded(X * factor - shift), 0)
        broken, ones = find_broken(X), (0, len(frame.scale) - d)
        if axes == "pn":  # Transposed before the padding, or XLA would keep both layouts.
            return DenseBlock(jnp.pad(matrix.T, (ones, (0, 0)), constant_values=1), broken, axes)
        return DenseBlock(jnp.pad(matrix, ((0, 0), ones), constant_values=1), broken, axes)

    def times(self, theta: Array) -> Array:
        z = self._contract(theta, "p", "n")
        return rounded(z) if theta.shape[-1] == 1 else z  # XLA makes that a plain product.

    def weighted_sum(self, r: Array) -> Array:
        if r.ndim == 1 and len(r) <= MOST_IN_ONE_KERNEL:
            return self._weighted(r).sum(self.axes.index("n"))
        return self._contract(r, "n", "p")

    def squared(self) -> "DenseBlock":
        return self.replace(matrix=square(self.matrix) if self.squares is None else self.squares)

    def gram(self, r: Array) -> Array:
        spec = f"{self.axes},{self.axes.replace('p', 'q')}->pq"
        return contract(spec, self._weighted(r), self.matrix)

    def _weighted(self, r: Array) -> Array:
        return jnp.expand_dims(r, self.axes.index("p")) * self.matrix

    def _contract(self, values: Array, summed: str, kept: str) -> Array:
        if values.ndim == 1 and self.axes[1] == summed:  # XLA is slow at vector @ matrix.T.
            return contract(f"{self.axes},{summed}->{kept}", self.matrix, values)
        return contract(f"...{summed},{self.axes}->...{kept}", values, self.matrix)


class Dense(Blocked):
    __init__ = Blocked.__init__

    def narrow(self, columns: Array, wanted: Array) -> tuple["Dense", Array]:
        frame, block = Frame(*(part[columns] for part in self.frame)), self.only_block
        count = len(columns) - (len(self.frame.scale) - self.X.shape[1])
        X = DenseMatrix(self.X.values[:, columns[:count]])
        if block is not None:
            assert block.axes == "pn"
            matrix = block.matrix[..., columns, :]
            block = block.replace(matrix=matrix, squares=square(matrix))
        return self.replace(X=X, only_block=block, frame=frame, width=count), jnp.ones_like(wanted)

    def row_gram(self, center: Array, factor: Array, counted: Array) -> Float[Array, "n n"]:
        """B B' for the columns B = (A - center) * factor, with zeros in the rows not `counted`."""
        block = self.only_block or self._prepared(self._sharded())
        matrix = ((block.matrix if block.axes == "np" else block.matrix.T) - center) * factor
        limit = float(jnp.finfo(matrix.dtype).max) ** 0.4  # LAPACK must not be given infinity.
        matrix = jnp.where(counted[:, None], jnp.clip(matrix, -limit, limit), 0)
        return contract("ap,bp->ab", matrix, matrix)


class DenseMatrix(ByRows):
    """An array whose last axis is the columns."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def size(self) -> Size:
        return Size(self.values.size, self.count_shards(), True, True, True, True)

    def times(self, weights: Array) -> Array:
        X = self.values.astype(widest(self.dtype))
        axes = ((X.ndim - 1,), (weights.ndim - 1,)), ((), ())
        return lax.dot_general(X, weights.astype(X.dtype), axes, "highest")

    def centred_times(self, center: Array, weights: Array, power: int) -> Array:
        return DenseMatrix((self.values - center) ** power).times(weights)

    def broken_rows(self) -> Array:
        return ~jnp.isfinite(self.values).all(-1)

    def non_finite_entries(self) -> tuple[Any, Any, Any]:
        X = np.reshape(self.values, (math.prod(self.shape[:-1]), self.shape[-1]))
        rows, columns = np.nonzero(~np.isfinite(X))
        return X[rows, columns], rows, columns

    def padded(self, n: int, d: int, bucket: Callable[[int], int]) -> "DenseMatrix":
        values = aligned_zeros((n, d), self.dtype)
        values[: self.shape[0], : self.shape[1]] = self.values
        return self.replace(values=values)

    def public(self) -> Any:
        return self.values

    def design(self, frame: Frame, axis_name: AxisName, layout: Layout) -> Dense:
        return Dense(self, frame, axis_name, layout)

    def block(self, frame: Frame, narrows: bool = False) -> DenseBlock:
        by_columns = self.shape[0] <= MOST_ROWS_IN_ONE_BLOCK and self.shape[1] < LEAST_VECTORISED
        return DenseBlock.of(self.values, frame, "pn" if narrows or by_columns else "np")

    def variances(self, weight: Array, axis_name: AxisName) -> tuple[Array, Array]:
        frame = lax.stop_gradient(self).frame(weight > 0, True, axis_name)
        design = self.design(frame, axis_name, Layout())
        means, squares = design.reduce(
            lambda block, weight: (
                block.weighted_sum(weight),
                block.squared().weighted_sum(weight),
            ),
            design.arrange(weight),
        )
        return squares - means * means, frame.scale  # The frame's centre is a typical value.

    def frame(self, support: Array | None, center: bool, axis_name: AxisName) -> Frame:
        """A typical value and spread for each column, from a few evenly spaced rows.

        A median, unlike a mean, ignores outliers, leaves rare dummies as they are, and turns a
        constant column into exact zeros.
        """
        (n, d), count = self.shape, self.count_shards()
        shards = jnp.asarray(self.values).reshape(count, n // count, d)
        where = (np.arange(_SAMPLED_ROWS) + 0.5) / _SAMPLED_ROWS
        if support is None:
            sample, has_rows = shards[:, (where * shards.shape[1]).astype(int)], True
        else:
            so_far = jnp.cumsum(support.reshape(count, -1), axis=1)
            ranks = (where.astype(np.float32) * so_far[:, -1:]).astype(so_far.dtype)
            rows = (so_far[:, None, :] <= ranks[:, :, None]).sum(-1)
            sample, has_rows = jax.vmap(lambda X, rows: X[rows])(shards, rows), so_far[:, -1:] > 0
        sample = sample.astype(widest(self.dtype))
        sample = jnp.where(jnp.isfinite(sample), sample, 0)

        def largest(per_shard: Array) -> Array:
            most = jnp.where(has_rows, per_shard, -jnp.inf).max(0)
            most = most if axis_name is None else lax.pmax(most, axis_name)
            return jnp.where(jnp.isfinite(most), most, 0)

        def largest_below(limit: Array) -> Array:
            sizes = map(jnp.abs, jnp.unstack(sample, axis=1))  # Written out, it needs no kernel.
            return largest(functools.reduce(lax.max, (x * (x < limit) for x in sizes)))

        middle = largest(_median_of_medians(sample))
        thirds = jnp.abs(sample - middle).reshape(count, 3, _SAMPLED_ROWS // 3, d).max(2)
        farthest = largest(jnp.maximum(jnp.maximum(thirds[:, 0], thirds[:, 1]), thirds[:, 2]))
        spread = largest(_median_of_medians(thirds))
        spread = jnp.where(spread > 0, spread, farthest)
        # Shifting a column that comes near zero gains nothing, and rounds away its small values.
        shifted = center & (farthest < _CLEAR_OF_ZERO * jnp.abs(middle))
        size = jnp.where(shifted & (spread > 0), spread, spread + jnp.abs(middle))
        size = without_outliers(size, largest_below)
        is_wide = farthest > FAR_APART * jnp.abs(middle)
        size = jnp.where(is_wide, jnp.maximum(size, _LEAST_WIDE_SCALE), size)
        return Frame(jnp.where(shifted, middle, 0), power_of_two_near(size))


def find_broken(X: Float[Array, "rows d"]) -> Bool[Array, " rows"]:
    """The fastest read of X. No finite row overflows when multiplied by so little."""
    little = jnp.full(X.shape[1], 1e-20, X.dtype)
    return ~jnp.isfinite(contract("np,p->n", lax.stop_gradient(X), little))


def _median_of_medians(sample: Float[Array, "shards rows d"]) -> Float[Array, "shards d"]:
    while sample.shape[1] > 1:
        a, b, c = jnp.split(sample, 3, axis=1)
        sample = jnp.clip(c, jnp.minimum(a, b), jnp.maximum(a, b))
    return sample[:, 0]
