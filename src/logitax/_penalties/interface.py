"""What a user subclasses to bring their own penalty."""

import abc
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

Weights = Float[Array, "*k d"]

_PROBES = 16


class AbstractPenalty(eqx.Module):
    @abc.abstractmethod
    def value(self, weights: Weights) -> Float[ArrayLike, ""]:
        """The penalty, `()`, on a model's weights, `(d,)` or `(k, d)`. The bias is never passed."""

    def requirements(self) -> dict[str, Bool[ArrayLike, "..."]]:
        """Optional: what the fields must satisfy, as in `{"a must be positive": self.a > 0}`.

        A fit that breaks one is INVALID_INPUT, and outside a trace raises with that sentence.
        """
        return {}

    def confines(self) -> Bool[ArrayLike, "..."]:
        """Optional: `()` or `(d,)`, true for features whose weights cannot run off to infinity.

        Where it is true of all, no fit has to search for separation.
        """
        return False

    def standardized(self, deviations: Float[Array, " d"]) -> "AbstractPenalty":
        """Optional: the penalty to apply to the weights times the columns' standard `deviations`.

        `standardize=True` calls it, so that a field in the weights' own units can be converted.
        """
        return self


class SmoothPenalty(AbstractPenalty):
    """A convex penalty with two derivatives. A subclass need only write `value`.

    Its arrays and floats are traced, so `vmap` maps over them and `grad` reaches them.

    Attributes:
        is_diagonal: optional; whether it is a sum over single weights. Inference and the search
            for separation then cost less.
    """

    is_diagonal: ClassVar[Any] = False

    def curvature(self, weights: Weights) -> Weights:
        """Optional: the diagonal of the Hessian of `value`. It only preconditions the solver.

        The default is exact where weights interact only with their 15 nearest neighbours.
        """
        comb = jnp.arange(weights.size).reshape(weights.shape) % _PROBES
        times = jax.linearize(jax.grad(self.value), weights)[1]

        def probe(tooth: Array) -> Array:
            chosen = (comb == tooth) + 0 * weights
            return chosen * times(chosen)

        return jnp.abs(jax.vmap(probe)(jnp.arange(min(_PROBES, weights.size))).sum(0))


class ProximalPenalty(AbstractPenalty):
    """A convex penalty with kinks, or a constraint. A subclass writes `value` and `prox`.

    `value` is infinite outside a constraint. Arrays and floats are traced, as in `SmoothPenalty`.

    Attributes:
        takes_step_per_weight: optional; whether `prox` also takes a `step` shaped like `weights`.
            That makes a fit on unscaled columns several times faster.
        composes_with_l1: optional; whether `prox` after soft thresholding is the proximal map of
            this penalty plus L1. If not, `l1` is refused.
        is_diagonal: optional; whether it is a sum over single weights. The search for separation
            then knows just which directions it leaves open.
    """

    is_diagonal: ClassVar[Any] = False
    takes_step_per_weight: ClassVar[bool] = False
    composes_with_l1: ClassVar[bool] = False

    @abc.abstractmethod
    def prox(self, weights: Weights, step: Float[ArrayLike, "..."]) -> Weights:
        """The `u` that minimises `value(u) + |u - weights|**2 / (2 * step)`, for a scalar step."""


def check_per_feature(field: ArrayLike, name: str, weights: Weights) -> None:
    """Raise unless `field` has one entry, one for each feature or one for each weight."""
    shapes = dict.fromkeys([(), weights.shape[-1:], weights.shape])
    if jnp.shape(field) not in shapes:
        raise ValueError(
            f"{name} must have shape {' or '.join(map(str, shapes))}, not {jnp.shape(field)}. "
            "To try several values, use `jax.vmap`."
        )
