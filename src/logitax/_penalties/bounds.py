"""Limits on each weight."""

from typing import Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from .._core.arrays import as_parameter
from .._core.labels import Labelled, labels_of
from .interface import ProximalPenalty, Weights, check_per_feature


class Bounds(ProximalPenalty, Labelled):
    """The constraint `lower <= w <= upper`, which a fit meets exactly. The bias is not bounded.

    The limits are on the weights of your own columns, even with `standardize=True`.

    Args:
        lower: `()`, `(d,)` or `(k, d)`. Zero makes every weight non-negative.
        upper: likewise. Equal bounds fix a weight.
    """

    lower: Any
    upper: Any
    is_diagonal: ClassVar[bool] = True
    is_smooth_on_faces: ClassVar[bool] = True
    takes_step_per_weight: ClassVar[bool] = True
    composes_with_l1: ClassVar[bool] = True

    def __init__(self, lower: Any = -float("inf"), upper: Any = float("inf")):
        self.lower, self.upper = as_parameter(lower, "lower"), as_parameter(upper, "upper")
        self._labels = labels_of(lower, upper)

    def value(self, weights: Weights) -> Float[Array, ""]:
        inside = (self.prox(weights, 1.0) == weights).all()
        return jnp.where(inside, 0, jnp.inf).astype(weights.dtype)

    def prox(self, weights: Weights, step: Float[ArrayLike, "..."]) -> Weights:
        check_per_feature(self.lower, "`lower`", weights)
        check_per_feature(self.upper, "`upper`", weights)
        lower, upper = (
            jnp.broadcast_to(jnp.asarray(each, weights.dtype), weights.shape)
            for each in (self.lower, self.upper)
        )
        # Unlike `clip`, this has no slope of a half at a tie.
        return jnp.where(weights <= lower, lower, jnp.where(weights >= upper, upper, weights))

    def requirements(self) -> dict[str, Bool[ArrayLike, "..."]]:
        leaves_room = (self.lower <= self.upper) & (self.lower < jnp.inf) & (self.upper > -jnp.inf)
        return {"`lower` must be at most `upper`, and neither may be NaN": leaves_room}

    def confines(self) -> Bool[ArrayLike, "..."]:
        return jnp.isfinite(self.lower) & jnp.isfinite(self.upper)
