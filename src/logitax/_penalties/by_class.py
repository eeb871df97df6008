"""`l2` and `l1` with a strength for each class.

The elastic net's own formulas rest on every class having the same, so these are terms beside it.
"""

from typing import Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from .interface import AbstractPenalty, ProximalPenalty, SmoothPenalty, Weights


class _ByClass(AbstractPenalty):
    strengths: Any
    is_diagonal: ClassVar[bool] = True

    def requirements(self) -> dict[str, Bool[ArrayLike, "..."]]:
        valid = (self.strengths >= 0) & (self.strengths < jnp.inf)
        return {"every entry must be finite and not negative": valid}

    def confines(self) -> Bool[ArrayLike, "..."]:
        return self.strengths > 0


class RidgeByClass(_ByClass, SmoothPenalty):
    label: ClassVar[str] = "an `l2` of shape (k, d)"
    is_quadratic: ClassVar[bool] = True

    def value(self, weights: Weights) -> Float[Array, ""]:
        return (self.strengths * weights * weights).sum() / 2

    def curvature(self, weights: Weights) -> Weights:
        return jnp.asarray(self.strengths)


class LassoByClass(_ByClass, ProximalPenalty):
    label: ClassVar[str] = "an `l1` of shape (k, d)"
    is_finite: ClassVar[bool] = True
    is_smooth_on_faces: ClassVar[bool] = True
    takes_step_per_weight: ClassVar[bool] = True

    def value(self, weights: Weights) -> Float[Array, ""]:
        return (self.strengths * jnp.sign(weights) * weights).sum()

    def prox(self, weights: Weights, step: Float[ArrayLike, "..."]) -> Weights:
        threshold = step * self.strengths
        is_held = jnp.abs(weights) < threshold
        return jnp.where(is_held, 0, weights - jnp.sign(weights) * threshold)
