"""The softmax over options that share their coefficients."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from .._core.kernels import LEAST_VECTORISED, stored, sum_over, unfused
from .._core.models import LogisticRegression, Model
from .base import Labels, Logits, PerPair, PerRow
from .softmax import Softmax


class Conditional(Softmax):
    """The coefficients have no classes, so there is no shift of them all."""

    @property
    def by_class(self) -> tuple[int, ...]:
        return ()

    def model(self, weights: ArrayLike, bias: ArrayLike | None) -> Model:
        return LogisticRegression(weights, bias)

    def guesses(self, z: Logits) -> PerPair:
        """Tied options share it. Their order means nothing, and the chosen one is often first."""
        z = stored(z)
        is_best = (z == z.max(0)).astype(z.dtype)
        return is_best / is_best.sum(0)

    def forces(self, z: Array, y: Labels, weight: PerRow) -> tuple[PerRow, Logits, PerRow]:
        """With many options, as a binary loss: of the chosen one against all its rivals together.

        That takes one exponential and one sum, and nothing cancels. The variance is the rivals'
        probability, whose mean is the true one's if the model is calibrated.
        """
        k = self.n_classes
        if y.ndim > 1 or k < LEAST_VECTORISED:
            return super().forces(jnp.broadcast_to(z, (k, len(weight))), y, weight)
        z = z.T  # The options go last, as the design stores them.
        chosen = unfused(y.astype(jnp.int32), least=0)[:, None]
        is_chosen = chosen == jnp.arange(k, dtype=jnp.int32)
        if z.ndim == 1:  # All options are alike.
            force = weight[:, None] * jnp.where(is_chosen, 1 / k - 1, 1 / k)
            return jnp.full_like(z, math.log(k)), force.T, jnp.full_like(z, 1 - 1 / k)
        rivals = jnp.where(is_chosen, jnp.finfo(z.dtype).min, z)
        top = rivals.max(1)
        odds = jnp.exp(rivals - top[:, None])
        total = odds.sum(1)
        against = top - jnp.take_along_axis(z, chosen, 1, mode="clip")[:, 0] + jnp.log(total)
        misses = jax.nn.sigmoid(against)
        each = (weight * misses / total)[:, None]
        force = jnp.where(is_chosen, -each * total[:, None], each * odds)
        return jax.nn.softplus(against), force.T, misses

    def tally(self, y: Labels, weight: PerRow, total: Callable[[Array, PerRow], Array]) -> Array:
        if y.ndim > 1 or self.n_classes < LEAST_VECTORISED:
            return super().tally(y, weight, total)
        # No bias is set by these shares, so they need not be summed with care.
        shares = jax.ops.segment_sum(weight, y.astype(jnp.int32), self.n_classes)
        return jnp.append(shares, total(weight, weight))

    def pooled(self, values: Logits) -> Array:
        return sum_over(values, 0)

    def balance(self, theta: Array, location: Callable[..., Array] | None = None) -> Array:
        return theta

    def shift_free(self, gradient: Array, share: Array) -> Array:
        return gradient
