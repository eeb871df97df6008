"""The logistic loss: one logit a row, and a label between zero and one."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from .._core.models import LogisticRegression, Model
from .base import Labels, Logits, LogLoss, PerPair, PerRow, Terms, multiplier


class Binary(LogLoss):
    @property
    def shape(self) -> tuple[int, ...]:
        return ()

    def model(self, weights: ArrayLike, bias: ArrayLike | None) -> Model:
        return LogisticRegression(weights, bias)

    def probabilities(self, z: Array) -> Array:
        return jax.nn.sigmoid(z)

    def decide(self, z: Array) -> Array:
        return (jax.nn.sigmoid(z) >= 0.5).astype(jnp.int32)

    def is_label(self, y: Labels) -> Array:
        return (y >= 0) & (y <= 1)

    def targets(self, y: Labels) -> PerPair:
        return jnp.where(np.arange(2)[:, None] == 1, y, 1 - y)

    def pair_logits(self, z: Logits) -> PerPair:
        return jnp.where(np.arange(2)[:, None] == 1, z, 0)

    def from_pairs(self, values: Array) -> Array:
        return values[1]

    def logits_of(self, log_shares: Array) -> Array:
        return log_shares[1] - log_shares[0]

    def loss(self, z: Logits, y: Labels) -> PerRow:
        return y * jax.nn.softplus(-z) + (1 - y) * jax.nn.softplus(z)

    def residual(self, z: Logits, y: Labels) -> Logits:
        return (1 - y) * jax.nn.sigmoid(z) - y * jax.nn.sigmoid(-z)

    def curvature(self, z: Logits, y: Labels) -> Logits:
        return jax.nn.sigmoid(z) * jax.nn.sigmoid(-z)

    def terms(self, z: Logits, y: Labels) -> Terms:
        # Written around the less likely class, so that nothing cancels at large logits.
        odds = jnp.exp(-jnp.abs(z))
        unlikely = odds / (1 + odds)
        label = jnp.where(z > 0, 1 - y, y)
        residual = jnp.where(z > 0, label - unlikely, unlikely - label)
        variance = unlikely * (1 - unlikely)
        if self.is_barrier is not None:  # The two margins are z and -z, with multipliers u and 1/u.
            u, pushes_up, pushes_down = multiplier(z), y > 0, y < 1
            slope = pushes_down / u - pushes_up * u
            bend = (pushes_up * u * u + pushes_down) / (1 + u * u)
            residual = jnp.where(self.is_barrier, slope, residual)
            variance = jnp.where(self.is_barrier, bend, variance)
        return Terms(label * jnp.abs(z) + _log1p(odds), residual, variance, variance)

    def infeasible(self, z: Logits, y: Labels, terms: Terms, contrast: Logits) -> PerRow:
        losing = 1 / (1 + jnp.exp(jnp.where(contrast > 0, z, -z)))
        return jnp.where((1 - losing) * jnp.abs(contrast) >= 0.5, losing, 0)

    def extreme_margins(self, dz: Logits, y: Labels, offset: Logits | None) -> tuple[Array, Array]:
        up, down = jnp.where(y > 0, dz, 0), jnp.where(y < 1, -dz, 0)
        return jnp.minimum(up, down), jnp.maximum(up, down)


def _log1p(x: Array) -> Array:
    """`log(1 + x)` on [0, 1]. In float32 the series of 2 atanh is as exact as XLA's, and faster."""
    if x.dtype != jnp.float32:
        return jnp.log1p(x)
    u = x / (2 + x)
    series = 1 / 13
    for power in (11, 9, 7, 5, 3, 1):
        series = series * (u * u) + 1 / power
    return 2 * u * series
