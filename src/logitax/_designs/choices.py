"""Options to choose among, each with its own features: McFadden's (1974) conditional logit."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from .._core.arrays import as_numbers, take_rows
from .._core.devices import AxisName
from .._core.exact import rounded
from .._core.kernels import LEAST_VECTORISED, contract, unfused
from .._core.transforms import is_traced
from .base import Block, Frame, Size, bounded, square
from .by_rows import ByRows
from .dense import DenseMatrix, find_broken

_FEW_FEATURES = 2  # A matrix product with no more is several times slower than one written out.


class Choices(eqx.Module):
    """An `X` in which one weight vector scores each of a row's `k` options.

    The probabilities are the softmax of the scores, and `y` is the chosen option, `(n,)`, or
    probabilities, `(n, k)`. The model is a `LogisticRegression` with no bias, which predicts for
    any `k`. An `offset` of -inf removes an option, whatever its features hold.

    Attributes:
        features: `(n, k, d)`.
    """

    features: Any

    def __init__(self, features: Any):
        self.features = as_numbers(features, "features")
        if self.features.ndim < 2 or not self.features.shape[-2]:
            raise ValueError(
                f"`features` must have shape (rows, options, features), not {self.features.shape}."
            )

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, rows: Any) -> "Choices":
        """Some of the rows."""
        return take_rows(self, rows)


class ChoiceBlock(Block):
    """Each option's features less the first's, which leaves exact zeros of what all of them share.

    Its logits are `(k, rows)`, though the coefficients have no classes. With many options it is
    stored as the user's array is, and its logits are a transposed view.
    """

    matrix: Float[Array, "d a b"]
    broken: Bool[Array, " rows"]
    axes: str = eqx.field(static=True)  # After the first: k for options, n for rows.

    def times(self, theta: Array) -> Array:
        if len(self.matrix) > _FEW_FEATURES:
            return self._turned(contract("...d,dab->...ab", theta, self.matrix))
        terms = (rounded(theta[..., j, None, None] * each) for j, each in enumerate(self.matrix))
        return self._turned(functools.reduce(jnp.add, terms))

    def weighted_sum(self, r: Array) -> Array:
        """A row's own value is shared out among its options."""
        if r.ndim == 1:
            k = self.matrix.shape[1 + self.axes.index("k")]
            means = contract(f"d{self.axes},k->dn", self.matrix, _ones(k, r.dtype)) / k
            return self.total(means, r)
        r = self._turned(r)
        if len(self.matrix) > _FEW_FEATURES:
            return contract("...ab,dab->...d", r, self.matrix)
        ones = _ones(r.shape[-1], r.dtype)
        return jnp.stack([self.total(r * each, ones).sum(-1) for each in self.matrix], -1)

    def squared(self) -> "ChoiceBlock":
        return self.replace(matrix=square(self.matrix))

    def gram(self, r: Array) -> Array:
        matrix = self._turned(self.matrix)
        return self.weighted_sum(matrix * (r if r.ndim > 1 else r / matrix.shape[1]))

    def _turned(self, values: Array) -> Array:
        return values if self.axes == "kn" else values.mT


def _ones(size: int, dtype: Any) -> Array:
    """To sum by a product, which is faster. XLA would turn one with known ones into a sum."""
    return lax.optimization_barrier(jnp.ones(size, dtype))


class ChoiceMatrix(ByRows):
    """`values` is `(..., k, d)`, and `shape` leaves out the `k`."""

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.values.shape[:-2], self.values.shape[-1]

    @property
    def options(self) -> int:
        return self.values.shape[-2]

    @property
    def least_block(self) -> int:
        return max(super().least_block // self.options, 16)

    def size(self) -> Size:
        return Size(self.values.size, self.count_shards(), is_blocked=True, has_gram=True)

    def without(self, is_removed: Any) -> "ChoiceMatrix":
        """A removed option takes the features of the first that is not."""
        numpy = np if isinstance(self.values, np.ndarray) and not is_traced(is_removed) else jnp
        is_removed = numpy.asarray(is_removed)[..., None]
        places = np.arange(self.options, dtype=np.int32)[:, None]
        is_first = numpy.where(is_removed, self.options, places).min(-2, keepdims=True) == places
        first = numpy.where(is_first, self.values, 0).sum(-2, keepdims=True)
        return ChoiceMatrix(numpy.where(is_removed, first, self.values))

    def times(self, weights: Array) -> Array:
        return DenseMatrix(self.values).times(weights)

    def about(self, center: Array, coefficients: Array, power: int = 1) -> Array:
        """Each row of the coefficients gives a product for each option. It has no centre."""
        products = self.centred_times(center, coefficients, power)
        return products.reshape(len(products), len(coefficients) * self.options)

    def centred_times(self, center: Array, weights: Array, power: int) -> Array:
        return DenseMatrix(self.values**power).times(weights).swapaxes(-1, -2)

    def broken_rows(self) -> Array:
        return DenseMatrix(self.values).broken_rows().any(-1)

    def non_finite_entries(self) -> tuple[Any, Any, Any]:
        values, options, columns = DenseMatrix(self.values).non_finite_entries()
        return values, options // self.options, columns

    def padded(self, n: int, d: int, bucket: Callable[[int], int]) -> "ChoiceMatrix":
        rows = DenseMatrix(np.reshape(self.values, (self.shape[0], self.options * d)))
        return ChoiceMatrix(rows.padded(n, self.options * d, bucket).values.reshape(n, -1, d))

    def public(self) -> Choices:
        return Choices(self.values)

    def frame(self, support: Array | None, center: bool, axis_name: AxisName) -> Frame:
        return DenseMatrix(self.values[:, -1] - self.values[:, 0]).frame(support, False, axis_name)

    def block(self, frame: Frame, narrows: bool = False) -> ChoiceBlock:
        n, k, d = self.values.shape
        flat = self.values.reshape(n, k * d)
        if k >= LEAST_VECTORISED:
            axes, values = "nk", jnp.moveaxis(self.values, -1, 0)
            first = unfused(values[..., :1], least=0)
        else:
            flat = lax.optimization_barrier(flat)
            axes, values = "kn", unfused(flat.T).reshape(k, d, n).swapaxes(0, 1)
            first = values[:, :1]
        apart = (values - first) * (1 / frame.scale)[:, None, None]
        matrix = jnp.where(jnp.isfinite(apart), bounded(apart), 0)
        return ChoiceBlock(matrix, find_broken(flat.astype(matrix.dtype)), axes)

    def variances(self, weight: Array, axis_name: AxisName) -> tuple[Array, Array]:
        raise ValueError(
            "`standardize=True` cannot be combined with `Choices`, whose columns vary both within "
            "and between rows. Scale them yourself, or give `l2` one entry per feature."
        )
