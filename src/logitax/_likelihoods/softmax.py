"""The softmax loss: a logit for each class, of which some may be masked."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool

from .._core.kernels import sum_over, unfused
from .._core.models import Model, SoftmaxRegression
from .._core.transforms import numpy_promotion
from .base import Labels, Logits, LogLoss, PerPair, PerRow, Terms, multiplier

# An offset this low masks its class. The masks in use, -1e9 and -inf, stay below it in any dtype.
_MASKS_BELOW = -1e6
_MASKED = -1e30  # Stands in for -inf, whose product with a zero label would be NaN.


class Softmax(LogLoss):
    """Labels are class indices, `(rows,)`, or probabilities, `(k, rows)`.

    Attributes:
        n_classes: `k`.
        present: the classes that compete; None for all. The others are masked on every row, which
            is the limit that the bias of a class with no weight runs to.
    """

    n_classes: int = eqx.field(static=True)
    present: Bool[Array, " k"] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.n_classes,)

    def model(self, weights: ArrayLike, bias: ArrayLike | None) -> Model:
        return SoftmaxRegression(weights, bias)

    def probabilities(self, z: Array) -> Array:
        return jax.nn.softmax(self._competing(z), axis=0)

    def decide(self, z: Array) -> Array:
        return jnp.argmax(z, axis=0).astype(jnp.int32)

    def is_label(self, y: Labels) -> Array:
        if y.ndim == 1:
            return (y >= 0) & (y < self.n_classes) & (y == jnp.round(y))
        # Rounding a sum and a quotient to bfloat16 costs 2**-7. Rows that are still in half
        # precision may have come through a logarithm too.
        half = (jax.lax.reduce_precision(y, 8, 10) == y).all(0)
        error = jnp.abs(y.sum(0) - 1)
        return (y >= 0).all(0) & ((error <= 2**-7) | (half & (error <= 2**-5)))

    def normalise(self, y: Labels) -> Labels:
        return y if y.ndim == 1 else y / jnp.maximum(y.sum(0), 0.5)

    def targets(self, y: Labels) -> PerPair:
        if y.ndim == 2:
            return y
        return (y == np.arange(self.n_classes, dtype=y.dtype)[:, None]).astype(y.dtype)

    def is_mask(self, offset: Any) -> Any:
        return offset <= _MASKS_BELOW

    def clean_offset(self, offset: Logits, y: Labels) -> tuple[Logits, Array]:
        masked, finite = self.is_mask(offset), jnp.isfinite(offset)
        sound = jnp.where(masked, ~(self.targets(y) > 0), finite).all(0)
        offset = jnp.where(masked, _MASKED, jnp.where(finite, offset, 0))
        return jnp.where(masked.all(0), 0, offset), sound

    def open_pairs(self, offset: Logits | None, y: Labels) -> Array:
        offset = jnp.zeros_like(self.targets(y)) if offset is None else offset
        return self._competing(offset) > _MASKED / 2

    def masks_of(self, offset: Logits) -> Logits:
        return jnp.where(offset < _MASKED / 2, offset, 0)

    def given(self, present: Array, free_bias: bool) -> "Softmax":
        return Softmax(self.n_classes, present) if free_bias else self

    def pair_logits(self, z: Logits) -> PerPair:
        return z

    def from_pairs(self, values: Array) -> Array:
        return values

    def logits_of(self, log_shares: Array) -> Array:
        return self.balance(log_shares)

    def loss(self, z: Logits, y: Labels) -> PerRow:
        log_p = jax.nn.log_softmax(self._competing(z), axis=0)
        # A masked class has no label. Its stand-in for -inf must not reach the derivatives.
        return -(self.targets(y) * jnp.where(log_p < _MASKED / 2, 0, log_p)).sum(0)

    def residual(self, z: Logits, y: Labels) -> Logits:
        return _residual(self._competing(z), self.targets(y))

    def terms(self, z: Logits, y: Labels) -> Terms:
        # A nearly certain class is kept apart, so that nothing cancels. It is not found by
        # equality with the maximum, since XLA may round two copies of `z` differently.
        z, targets = self._competing(z), self.targets(y)
        behind = z.max(0) - z
        odds = jnp.exp(-behind)
        total = sum_over(odds, 0)
        certain = total < 1.01
        rest = jnp.where(certain, sum_over(jnp.where(odds > 0.5, 0, odds), 0), total - 1)
        top = 1 / (1 + rest)
        p = odds * top
        not_p = jnp.where(certain & (odds > 0.5), rest * top, 1 - p)
        residual = p * (1 - targets) - not_p * targets
        terms = Terms(sum_over(targets * behind, 0) + jnp.log1p(rest), residual, p * not_p, p)
        if self.is_barrier is None:
            return terms
        u = jnp.where(self._counted(z, y), multiplier(sum_over(targets * z, 0) - z), 0)
        bend = u * u / (1 + u * u)
        diagonal = targets**2 * (sum_over(bend, 0) - bend) + (1 - targets) ** 2 * bend
        barrier = terms.loss, u - targets * sum_over(u, 0), diagonal, bend
        return Terms(
            *(jnp.where(self.is_barrier, *pair) for pair in zip(barrier, terms, strict=True))
        )

    def curvature(self, z: Logits, y: Labels) -> Logits:
        return self.probabilities(z)

    def contrast(self, curvature: Logits, y: Labels, dz: Array) -> Array:
        anchor = self._anchor(curvature, y)
        if dz.ndim == 2:
            return dz - sum_over(anchor * dz, 0)
        # Fused, the anchor would be worked out again for each of the stack.
        return unfused(dz - unfused(sum_over(unfused(anchor, least=0) * dz, -2))[..., None, :])

    def curve(self, curvature: Logits, y: Labels, dz: Logits) -> Logits:
        product = curvature * self.contrast(curvature, y, dz)
        return product - self._anchor(curvature, y) * sum_over(product, 0)

    def infeasible(self, z: Logits, y: Labels, terms: Terms, contrast: Logits) -> PerRow:
        return sum_over(jnp.where(contrast <= -0.5, terms.curvature, 0), 0)

    def extreme_margins(self, dz: Logits, y: Labels, offset: Logits | None) -> tuple[Array, Array]:
        margins = jnp.where(self._counted(offset, y), sum_over(self.targets(y) * dz, 0) - dz, 0)
        return margins.min(0), margins.max(0)

    def without_absent(self, values: Array) -> Array:
        return self._competing(values, 0)

    def balance(self, theta: Array, location: Callable[..., Array] | None = None) -> Array:
        present = self.without_absent(jnp.ones(self.n_classes, theta.dtype))
        shift = sum_over(self.without_absent(theta * (1 / jnp.maximum(present.sum(), 1))), 0)
        if location is not None:
            shift = location(theta, present > 0, shift)
        return self.without_absent(theta - shift)

    def shift_free(self, gradient: Array, share: Array) -> Array:
        share = self.without_absent(share)
        total, slope = sum_over(share, 0), sum_over(gradient, 0)
        return gradient - share / jnp.where(total > 0, total, 1) * slope

    def _counted(self, z: Logits | None, y: Labels) -> Bool[Array, "k rows"]:
        """The pairs that have a margin: neither the masked ones nor that of a certain label."""
        return self.open_pairs(z, y) & (self.targets(y) < 1)

    def _anchor(self, curvature: Logits, y: Labels) -> Logits:
        """A row's Hessian is the sum of `curvature * u u'`, for u a class's indicator less this."""
        if self.is_barrier is None:
            return curvature
        return jnp.where(self.is_barrier, self.targets(y), curvature)

    def _competing(self, z: Array, otherwise: float | int = _MASKED) -> Array:
        if self.present is None:
            return z
        return jnp.where(self.present.reshape(-1, *[1] * (z.ndim - 1)), z, otherwise)


@jax.custom_jvp
def _residual(z: Logits, targets: PerPair) -> Logits:
    """It sums to zero. The label's may be all rounding, so it is found from the others'."""
    residual, is_label = _softmax(z) - targets, targets > 0.5
    return jnp.where(is_label, -sum_over(jnp.where(is_label, 0, residual), 0), residual)


@_residual.defjvp
@numpy_promotion()
def _residual_change(primals: tuple, tangents: tuple) -> tuple[Logits, Logits]:
    """Its derivative, in a form whose transpose takes the fewest kernels."""
    (z, targets), (dz, of_targets) = primals, tangents
    p, is_label = _softmax(z), targets > 0.5
    dz = jnp.where(is_label, 0, dz - jnp.where(is_label, dz, 0).sum(0))
    return _residual(z, targets), p * (dz - (p * dz).sum(0)) - of_targets


def _softmax(z: Logits) -> Logits:
    """In one kernel fewer than JAX's."""
    odds = jnp.exp(z - jax.lax.stop_gradient(z).max(0))
    return odds / sum_over(odds, 0)


def log_odds(z: Logits) -> Logits:
    """Of each class against the rest. Unlike a probability, it does not round to one."""
    is_top = jnp.arange(len(z))[:, None] == z.argmax(0)
    of_rest = jax.nn.logsumexp(z, axis=0, where=~is_top)
    log_p = jax.nn.log_softmax(z, axis=0)
    return jnp.where(is_top, z - of_rest, log_p - jnp.log1p(-jnp.exp(jnp.where(is_top, -1, log_p))))
