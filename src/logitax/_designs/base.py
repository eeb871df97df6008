"""What the rest of the library may ask of the feature matrix.

`Features` hold X as the user gave it. Their `Design` is the same in the solver's coordinates, and
hands out `Block`s of rows to multiply with. A new way to store X is these classes in one file.
"""

import abc
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from .._core.devices import AxisName
from .._core.exact import add_to_last, reciprocal
from .._core.kernels import MOST_IN_ONE_KERNEL, contract
from .._core.module import Module
from .blocks import MOST_ROWS_IN_A_SUM, long_sum

Sums = TypeVar("Sums")

FAR_APART = 2**15  # Entries that differ by more have squares that differ by over 1 / eps.
_NEAR_THE_TOP = 256  # Entries within this factor of a column's size are not below its outliers.


class Frame(NamedTuple):
    """The solver's columns are `(X - center) / scale`, then a column of ones if there is a bias.

    Both vectors have an entry for every such column. Scales are powers of two, so exact.
    """

    center: Float[Array, " p"]
    scale: Float[Array, " p"]

    def with_bias(self, bias: bool) -> "Frame":
        extra = (0, int(bias))
        return Frame(jnp.pad(self.center, extra), jnp.pad(self.scale, extra, constant_values=1))

    def to_user(self, theta: Float[Array, "*k p"]) -> Float[Array, "*k p"]:
        coefficients = theta * reciprocal(self.scale)
        return add_to_last(coefficients, -(coefficients * self.center).sum(-1))

    def from_user(self, coefficients: Float[Array, "*k p"]) -> Float[Array, "*k p"]:
        return add_to_last(coefficients * self.scale, (coefficients * self.center).sum(-1))


class Span(NamedTuple):
    """A factor's indicators: the first one's column, their number, and the levels before those."""

    start: int
    size: int
    dropped: int

    @property
    def columns(self) -> np.ndarray:
        return np.arange(self.start, self.start + self.size)


class Size(NamedTuple):
    """What the choice of a form needs to know of one device's X."""

    entries: int
    shards: int
    is_blocked: bool = False  # Whether it is read in blocks, and so has a sample.
    is_dense: bool = False  # Whether it has `row_gram`, and may gain columns of zeros.
    has_gram: bool = False  # Whether its Gram matrix costs only a few passes.
    narrows: bool = False  # Whether it has `narrow`.


class Block(Module):
    """Some rows of the solver's columns, with zeros in place of NaN and infinity. Call them A."""

    broken: eqx.AbstractVar[Bool[Array, " rows"]]  # The rows that held any.

    @abc.abstractmethod
    def times(self, theta: Float[Array, "*k p"]) -> Float[Array, "*k rows"]:
        """A theta."""

    @abc.abstractmethod
    def weighted_sum(self, r: Float[Array, "*k rows"]) -> Float[Array, "*k p"]:
        """A' r."""

    @abc.abstractmethod
    def squared(self) -> "Block":
        """The block with every entry squared. It only sets scales, so it may err upward."""

    def total(self, values: Float[Array, "*k rows"], weight: Array) -> Float[Array, "*k"]:
        """The weighted sum over the rows, in the way that keeps most digits for this many."""
        if len(weight) <= MOST_IN_ONE_KERNEL:
            return (values * weight).sum(-1)
        if len(weight) > MOST_ROWS_IN_A_SUM:
            return long_sum(values * weight)
        return contract("...n,n->...", values, weight)

    @abc.abstractmethod
    def gram(self, r: Float[Array, " rows"]) -> Float[Array, "p p"]:
        """A' diag(r) A."""

    def gram_in(self, basis: Float[Array, "q p"], r: Float[Array, " rows"]) -> Float[Array, "q q"]:
        """`gram` of these combinations of the columns, formed first so that they can cancel."""
        columns = self.times(basis)
        return contract("an,bn->ab", columns * r, columns)


class Design(Module):
    """All rows, wherever and however they are stored. Every use is one `scan` over them."""

    frame: eqx.AbstractVar[Frame]
    axis_name: eqx.AbstractVar[AxisName]

    def for_width(self, width: int) -> "Design":
        """The same, with blocks that stay in cache though a visit takes this many numbers a row."""
        return self

    def arrange(self, per_row: Shaped[Array, "*k n"]) -> Array:
        """Lay out values for `scan`."""
        return per_row

    def restore(self, arranged: Array) -> Float[Array, "*k n"]:
        """Undo `arrange`."""
        return arranged

    @abc.abstractmethod
    def scan(self, visit: Callable[[Block, Any], tuple[Sums, Any]], rows: Any) -> tuple[Sums, Any]:
        """Call `visit(block, its part of rows)` on every block, on every device.

        Returns the sum of the first outputs, and the second ones as arranged values.
        """

    def reduce(self, visit: Callable[[Block, Any], Sums], rows: Any, sampled: Any = None) -> Sums:
        """The sums alone. While `sampled` holds, a design that has a sample reads only that."""
        return self.scan(lambda block, part: (visit(block, part), None), rows)[0]

    def sketch(self, counted: Bool[Array, " n"] | None) -> Float[Array, "p p"]:
        """The Gram matrix of enough `counted` rows to show the columns' correlations."""

        def visit(block: Block, counted: Array | None) -> Array:
            counted = jnp.ones_like(block.broken) if counted is None else counted
            return block.gram(counted.astype(self.frame.scale.dtype))

        return self.reduce(visit, None if counted is None else self.arrange(counted))

    def narrow(
        self, columns: Int[Array, " size"], wanted: Bool[Array, " size"]
    ) -> tuple["Design", Bool[Array, " size"]]:
        """A copy of some columns, of which the last is the design's last. Rows stay arranged.

        Also gives the columns that it holds: at least the `wanted` ones, in order, as far as it
        has room. The others are empty.
        """
        raise NotImplementedError


class Features(Module):
    """X in the user's coordinates, on the host or not. `values` are the numbers that it stores."""

    values: Any

    if TYPE_CHECKING:  # Each kind has it, as a field or as a property.

        @property
        def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def options(self) -> int:
        """How many options each row has, all scored by one vector of weights; or zero."""
        return 0

    @property
    def largest_factor(self) -> Span | None:
        return None

    def without(self, is_removed: Any) -> "Features":
        """With harmless values for the `options` that an offset removes."""
        return self

    @abc.abstractmethod
    def size(self) -> Size: ...

    @abc.abstractmethod
    def times(self, weights: Float[Array, "*k d"]) -> Float[Array, "..."]:
        """The rows' products with `weights`, rows first."""

    @abc.abstractmethod
    def centred_times(self, center: Array, weights: Array, power: int) -> Float[Array, "n m"]:
        """The products of `(X - center) ** power` with `m` rows of weights."""

    def about(self, center: Array, coefficients: Array, power: int = 1) -> Float[Array, "n m"]:
        """The same for weights that may be followed by a bias."""
        weights, bias = coefficients[:, : len(center)], coefficients[:, len(center) :].sum(1)
        return self.centred_times(center, weights, power) + bias

    def in_batches(self, function: Callable[..., Any], per_row: Array, size: int) -> Any:
        """`function(X, per_row)` on a matrix, of `size` rows at a time if they can be cut out."""
        return function(self, per_row)

    @abc.abstractmethod
    def broken_rows(self) -> Bool[Array, "..."]:
        """The rows that hold NaN or infinity."""

    def finite(self) -> "Features":
        return self.replace(values=jnp.where(jnp.isfinite(self.values), self.values, 0))

    @abc.abstractmethod
    def non_finite_entries(self) -> tuple[Any, Any, Any]:
        """On the host: their values, rows and columns."""

    @abc.abstractmethod
    def padded(self, n: int, d: int, bucket: Callable[[int], int]) -> "Features":
        """On the host: with zeros up to this shape, and any other size raised to its `bucket`."""

    @abc.abstractmethod
    def public(self) -> Any:
        """X in a form that a user's own function can work with."""

    @abc.abstractmethod
    def frame(self, support: Array | None, center: bool, axis_name: AxisName) -> Frame:
        """Coordinates, less the bias, in which the rows in `support` are well scaled."""

    @abc.abstractmethod
    def design(self, frame: Frame, axis_name: AxisName, layout: "Layout") -> Design: ...

    @abc.abstractmethod
    def variances(self, weight: Float[Array, " n"], axis_name: AxisName) -> tuple[Array, Array]:
        """For weights that sum to one: the variances of the columns over some scales, and those.

        A column that is constant on the rows with weight has a variance of exactly zero.
        """


class Layout(NamedTuple):
    """How a design will be used.

    Attributes:
        blocked: whether to read it a block at a time. A derivative in X would then take a pass
            over all of X for each block.
        narrows: whether `narrow` will be called.
        stride: if not zero, rows this far apart are its sample.
    """

    blocked: bool = True
    narrows: bool = False
    stride: int = 0


def without_outliers(size: Array, largest_below: Callable[[Array], Array]) -> Array:
    """The size of a column's other entries, if a wide gap parts them from the largest.

    A code for a missing answer leaves such a gap. So may a probability, whose small values stand
    for zero, so the result is then at least one.
    """
    below = largest_below(size / _NEAR_THE_TOP)
    ordinary = jnp.maximum(below, 1)
    return jnp.where((below > 0) & (size > FAR_APART * ordinary), ordinary, size)


def bounded(x: Array) -> Array:
    """Small enough that logits stay finite, for the same reason as in `square`."""
    limit = float(jnp.finfo(x.dtype).max) ** 0.8
    return jnp.clip(x, -limit, limit)


def square(x: Array) -> Array:
    """Finite, so that a zero weight still removes a row of enormous values."""
    return jnp.minimum(x * x, jnp.finfo(x.dtype).max / 4)
