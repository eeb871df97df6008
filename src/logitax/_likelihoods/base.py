"""What the rest of the library may ask of a loss.

Rows are the last axis of every array, and a softmax puts its classes before them. A *pair* is a
row with one of its classes; the binary model has two pairs a row, though only one logit. A pair's
*margin* is the logit of the row's label less that of the pair's class.
"""

import abc
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from .._core.models import Model
from .._core.module import Module

Logits = Float[Array, "*logits rows"]
Labels = Float[Array, "... rows"]
PerRow = Float[Array, " rows"]
PerPair = Float[Array, "classes rows"]


class Annotated(NamedTuple):
    """What a loss of the user's takes in place of labels, if it has `row_data`."""

    labels: Labels
    data: Any

    @staticmethod
    def plain(y: Any) -> Labels:
        return y.labels if isinstance(y, Annotated) else y


class Terms(NamedTuple):
    """Each row's loss and its derivatives in the logits.

    Attributes:
        variance: the diagonal of the row's Hessian; if that can be negative, a bound on its size.
        curvature: what `curve` needs to know of that Hessian.
    """

    loss: PerRow
    residual: Logits
    variance: Logits
    curvature: Any


class Likelihood(Module):
    """The log loss of a model of class probabilities, or the user's own loss for that model.

    The proofs rely on the probabilities being the gradient of a log partition function, so that
    the dual objective is an entropy. docs/mathematics.md says where.

    Attributes:
        is_barrier: None, or whether `terms` and `curve` are for now those of the barrier that
            `_newton/separation.py` minimises in place of the loss.
    """

    is_barrier: Any = eqx.field(default=None, kw_only=True)
    is_log_loss: ClassVar[bool] = True  # If not, neither convexity nor a dual is known.

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The shape of one row's logits."""

    @property
    def by_class(self) -> tuple[int, ...]:
        """The shape of one column's coefficients."""
        return self.shape

    @property
    def coupling(self) -> int:
        """A row's Hessian is at most this many times its diagonal, being diagonally dominant."""
        return 2 if self.shape else 1

    # The model and its predictions. A user's loss leaves these to its `log_loss`.

    @property
    def log_loss(self) -> "LogLoss":
        assert isinstance(self, LogLoss)
        return self

    def is_a_sum_over_rows(self, dtype: Any) -> Bool[Array, ""] | bool:
        """Whether a row's loss is the same whatever rows it is evaluated with."""
        return True

    def given(self, present: Bool[Array, " classes"], free_bias: bool) -> "Likelihood":
        """The likelihood for data in which only these classes have weight."""
        return self

    def with_values_of(self, stated: "Likelihood") -> "Likelihood":
        """What the survey made of the `stated` likelihood, with the derivatives that it carries."""
        return self

    def changing_by(self, tangent: "Likelihood") -> "Likelihood":
        """With only so much known of it as holds after any small change in those numbers."""
        return self

    # Forms that can be differentiated, to any order.

    @abc.abstractmethod
    def loss(self, z: Logits, y: Labels) -> PerRow: ...

    @abc.abstractmethod
    def residual(self, z: Logits, y: Labels) -> Logits:
        """The derivative of `loss` in the logits."""

    @abc.abstractmethod
    def curvature(self, z: Logits, y: Labels) -> Any:
        """As in `Terms`."""

    def contrast(self, curvature: Any, y: Labels, dz: Array) -> Array:
        """A change of the logits, or a stack of them, less any part that changes no loss."""
        return dz

    def weigh(self, curvature: Any, contrast: Array) -> Array:
        """A row's Hessian is the bilinear form `contrast(u) . weigh(contrast(v))`."""
        return curvature * contrast

    def curve(self, curvature: Any, y: Any, dz: Logits) -> Logits:
        """Each row's Hessian in the logits, times `dz`."""
        return self.weigh(curvature, self.contrast(curvature, y, dz))

    # For the solvers.

    @abc.abstractmethod
    def terms(self, z: Logits, y: Labels) -> Terms:
        """Accurate even where tiny. Not to be differentiated."""

    def forces(self, z: Array, y: Any, weight: PerRow) -> tuple[PerRow, Logits, PerRow]:
        """All that a trial needs of `terms`: the loss, the weighted residual and the variance.

        A row may have one entry in `z` for all the logits that share their coefficients.
        """
        terms = self.terms(z, y)
        return terms.loss, weight * terms.residual, self.pooled(terms.variance)

    def pooled(self, values: Logits) -> Array:
        """The sum over the logits that share their coefficients."""
        return values

    def checked(self, total: Float[Array, ""]) -> Float[Array, ""]:
        """A weighted sum of the losses from `terms`, or NaN if one of them stood in for that."""
        return total

    def convexified(self, amount: Float[Array, ""]) -> "Likelihood":
        """The loss whose `curve` is, for an `amount` of one, nowhere negative."""
        return self

    @abc.abstractmethod
    def infeasible(self, z: Logits, y: Labels, terms: Terms, contrast: Logits) -> PerRow:
        """The probability of the pairs that a `contrast`, to first order, would at least halve."""

    def without_absent(self, values: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        """Zeros for the classes that do not compete."""
        return values

    def unless_it_sees_shifts(self, values: Array) -> Array:
        """Zeros, if adding one number to all of a row's logits can change its loss."""
        return values

    def balance(self, theta: Array, location: Callable[..., Array] | None = None) -> Array:
        """Shift the coefficients of all classes alike, if that changes no loss.

        Each column is shifted by `location(theta, present, mean)`, or by its mean.
        """
        return theta

    def balance_by(self, theta: Array, weights: Array) -> Array:
        """`balance` to a weighted mean of zero, which leaves the least `weights * theta**2`."""

        def location(theta: Array, present: Array, mean: Array) -> Array:
            shares = self.without_absent(weights)
            total = shares.sum(0)
            return jnp.where(total > 0, (shares / total * theta).sum(0), mean)

        return self.balance(theta, location)

    def shift_free(self, gradient: Array, share: Array) -> Array:
        """The loss's gradient less its slope along such a shift, which can only be rounding.

        The classes give up that slope in proportion to `share`.
        """
        return gradient


class LogLoss(Likelihood):
    """What a model says of its labels and predictions, whatever loss it is fitted by."""

    @abc.abstractmethod
    def model(self, weights: ArrayLike, bias: ArrayLike | None) -> Model: ...

    @abc.abstractmethod
    def probabilities(self, z: Float[Array, "*shape"]) -> Float[Array, "*shape"]: ...

    @abc.abstractmethod
    def decide(self, z: Array) -> Array:
        """The likeliest class."""

    def guesses(self, z: Logits) -> PerPair:
        """The share of each row's prediction that goes to each class."""
        return self.targets(self.decide(z).astype(z.dtype))

    @abc.abstractmethod
    def is_label(self, y: Labels) -> Bool[Array, " rows"]: ...

    def normalise(self, y: Labels) -> Labels:
        """Mend the rounding in labels."""
        return y

    @abc.abstractmethod
    def targets(self, y: Labels) -> PerPair:
        """The labels as a probability for each pair."""

    def tally(self, y: Labels, weight: PerRow, total: Callable[[Array, PerRow], Array]) -> Array:
        """Each class's weight and then the sum of the squared weights, by a block's `total`."""
        return total(jnp.vstack([self.targets(y), weight]), weight)

    def is_mask(self, offset: Any) -> Any:
        """Where an offset leaves a class no probability."""
        return False

    def clean_offset(self, offset: Logits, y: Labels) -> tuple[Logits, Bool[Array, " rows"]]:
        """A finite offset, and the rows on which the given one is valid."""
        finite = jnp.isfinite(offset)
        return jnp.where(finite, offset, 0), finite

    def open_pairs(self, offset: Logits | None, y: Labels) -> Bool[Array, "classes rows"]:
        """The pairs that can have any probability: those that a clean offset does not mask."""
        return jnp.ones(self.targets(y).shape, bool)

    def masks_of(self, offset: Logits) -> Logits:
        """A clean offset with all but its masks set to zero."""
        return jnp.zeros_like(offset)

    @abc.abstractmethod
    def pair_logits(self, z: Logits) -> PerPair:
        """A logit for each pair. The softmax of these gives the probabilities. Linear in `z`."""

    @abc.abstractmethod
    def from_pairs(self, values: Float[Array, "classes ..."]) -> Array:
        """The transpose of `pair_logits`."""

    @abc.abstractmethod
    def logits_of(self, log_shares: Float[Array, " classes"]) -> Float[Array, "*k"]:
        """The logits that predict class shares with these logarithms."""

    @abc.abstractmethod
    def extreme_margins(self, dz: Logits, y: Labels, offset: Logits | None) -> tuple[Array, Array]:
        """Each row's least and greatest change of a margin, over its open pairs."""


def multiplier(margin: Array) -> Array:
    """Minus the barrier's slope: the positive root u of `margin = 1 / u - u`."""
    # A row of no weight may have a masked label. Its square must not overflow, or zero times it
    # would be NaN.
    size = jnp.minimum(jnp.abs(margin), math.sqrt(jnp.finfo(margin.dtype).max) / 4)
    large = (jnp.sqrt(size * size + 4) + size) / 2
    return jnp.where(margin > 0, 1 / large, large)
