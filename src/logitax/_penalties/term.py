"""One of the user's penalties, as a function of the solver's coefficients.

Its methods get the weights in their own units, without the bias. Everything else is derived from
`value` and `prox`, by autodiff where need be.
"""

import abc
from collections.abc import Iterator
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._core.arrays import fixed_noise, pad_last
from .._core.devices import vary_like
from .._core.module import Module
from .._core.user_code import Fields
from .interface import ProximalPenalty, Weights
from .root import root_of, root_times

Theta = Float[Array, "*k p"]
Scalar = Float[Array, ""]

_NO_STEP = 1e-20  # A proximal map with this step only projects onto its constraint.


class SmoothTerm(Module):
    """A part of the penalty that has two derivatives.

    Attributes:
        is_quadratic: whether its Hessian is the same everywhere.
        is_diagonal: whether that Hessian is diagonal in the user's coefficients.
        is_shared: whether it is quadratic, and curves alike in each class of a softmax.
        reaches_bias: whether it is a prior on the whole model, weighed against the total loss.
    """

    is_convex: ClassVar[bool] = True
    is_quadratic: ClassVar[Any] = False
    is_diagonal: ClassVar[Any] = False
    is_shared: ClassVar[Any] = False
    reaches_bias: ClassVar[bool] = False

    @property
    def links(self) -> bool:
        """Whether it links the solver's coefficients. Centring links each weight to the bias."""
        return self.reaches_bias or not self.is_diagonal

    @abc.abstractmethod
    def value(self, theta: Theta) -> Scalar: ...

    @abc.abstractmethod
    def gradient(self, theta: Theta) -> Theta: ...

    @abc.abstractmethod
    def covers(self, p: int) -> Bool[Array, " p"]:
        """The columns along which it grows without bound."""

    def stiffness(self, theta: Theta) -> Theta:
        """The diagonal of its Hessian. It only preconditions, so it may be rough."""
        return jnp.zeros_like(theta)

    def flat_part(self, direction: Theta) -> Theta:
        """`direction`, less the coefficients that alone would make it grow."""
        return direction if self.links else jnp.where(self.stiffness(direction) > 0, 0, direction)

    def scatter(self, theta: Theta, noise: Theta) -> Theta:
        """White `noise`, turned into a vector whose covariance is its Hessian."""
        theta, noise = vary_like((theta, noise), theta, noise)
        times = jax.linearize(self.gradient, theta)[1]
        if self.is_diagonal:
            return root_of(times(1 + 0 * noise)) * noise
        size = root_of(lax.stop_gradient(self.stiffness(theta)))
        size = jnp.where(size > 0, size, 1)
        return size * root_times(lambda vector: times(vector / size) / size, noise)

    def for_columns_divided_by(self, scale: Float[Array, " p"]) -> "SmoothTerm":
        return self

    def for_columns_less(self, center: Float[Array, " p"]) -> "SmoothTerm":
        """That changes only the bias."""
        return self


class Term(SmoothTerm):
    """`strength` times a public penalty on the first coefficients over `scale`, `(d,)`."""

    fields: Fields
    strength: Any
    scale: Any

    @property
    def penalty(self) -> Any:
        return self.fields.rebuild()

    @property
    def name(self) -> str:
        return getattr(self.penalty, "label", type(self.penalty).__name__)

    @property
    def is_quadratic(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return getattr(self.penalty, "is_quadratic", False)

    @property
    def is_diagonal(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return getattr(self.penalty, "is_diagonal", False)

    @property
    def is_shared(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return getattr(self.penalty, "_is_shared", False)

    @property
    def is_finite(self) -> bool:
        return getattr(self.penalty, "is_finite", False)

    @property
    def is_proximal(self) -> bool:
        return isinstance(self.penalty, ProximalPenalty)

    def for_columns_divided_by(self, scale: Float[Array, " p"]) -> "Term":
        return self.replace(scale=self.scale * scale[: len(self.scale)])

    def standardized(self, deviations: Float[Array, " d"], like: Weights) -> "Term":
        """On the weights times `deviations`. But a constraint binds the weights themselves."""
        fields = Fields(self.penalty.standardized(deviations), deviations.dtype, self.fields.code)
        keeps_units = self.is_proximal and lax.stop_gradient(self)._is_constraint(like)
        return Term(fields, self.strength, self.scale / jnp.where(keeps_units, 1, deviations))

    def covers(self, p: int) -> Bool[Array, " p"]:
        term = lax.stop_gradient(self)
        each = jnp.asarray(term.penalty.confines())
        confined = (term.strength > 0) & (each.all(0) if each.ndim == 2 else each)
        return jnp.pad(jnp.broadcast_to(confined, len(self.scale)), (0, p - len(self.scale)))

    def value(self, theta: Theta) -> Scalar:
        value = self._value(self._weights(theta))
        return not_negative(value) if self.is_quadratic else value

    def gradient(self, theta: Theta) -> Theta:
        return pad_last(jax.grad(self._value)(self._weights(theta)) / self.scale, theta.shape[-1])

    def stiffness(self, theta: Theta) -> Theta:
        weights = self._weights(theta)
        own = self.strength * self.penalty.curvature(weights) / self.scale**2 + 0 * weights
        return pad_last(jnp.nan_to_num(own, posinf=0).astype(theta.dtype), theta.shape[-1])

    # For a proximal one.

    def admissible(self, steps: Array, p: int, longest: bool = False) -> Array:
        """The longest steps that `prox` takes, of at most `steps`; or the shortest of at least."""
        if self.penalty.takes_step_per_weight:
            return steps
        steps = steps * jnp.ones(p, self.scale.dtype)
        own = steps[..., : len(self.scale)] / self.scale**2
        shared = (own.max() if longest else own.min()) * self.scale**2
        return jnp.where(jnp.arange(p) < len(self.scale), pad_last(shared, p), steps)

    def prox(self, theta: Theta, steps: Array | float = _NO_STEP) -> Theta:
        """For `admissible` steps."""
        d, step = len(self.scale), jnp.asarray(steps, theta.dtype)
        if step.ndim:
            step = jnp.broadcast_to(step, theta.shape)[..., :d] / self.scale**2
            step = step if self.penalty.takes_step_per_weight else step.max()
        weights = self._prox(self._weights(theta), step)
        return jnp.concatenate([weights * self.scale, theta[..., d:]], -1)

    def value_inside(self, theta: Theta) -> Scalar:
        """`value`, at a point that rounding may have left just outside a constraint."""
        weights, nudge = self._weights(theta), 4 * jnp.finfo(theta.dtype).eps
        value = self._value(weights)
        if self.is_finite:
            return value
        # Its projection meets any bound exactly. One on a sum or a norm may be missed either way.
        nearest = lax.stop_gradient(self)._prox(
            lax.stop_gradient(weights), jnp.asarray(_NO_STEP, theta.dtype)
        )
        nearest += weights - lax.stop_gradient(weights)
        for factor in 1, 1 - nudge, 1 + nudge:
            value = jnp.where(value == jnp.inf, self._value(factor * nearest), value)
        return jnp.where(value == jnp.inf, 0, value)

    def requirements(self, like: Weights) -> Iterator[tuple[str, Bool[Array, ""]]]:
        """Each as a sentence, and whether it is met."""
        term = lax.stop_gradient(self)
        stated = dict(term.penalty.requirements())
        if term.is_proximal:
            sentence = "`prox` must be the proximal map of `value`, which must be convex"
            stated[sentence] = term._prox_agrees_with_value(like)
        for sentence, holds in stated.items():
            yield f"In {self.name}, {sentence}.", jnp.all(jnp.asarray(holds))

    def _weights(self, theta: Theta) -> Weights:
        # Under `shard_map`, a gradient in a replicated argument would be summed over the devices.
        return vary_like(theta[..., : len(self.scale)] / self.scale, self)

    @jax.default_matmul_precision("highest")
    def _value(self, weights: Weights) -> Scalar:
        value = jnp.asarray(self.penalty.value(weights), weights.dtype)
        is_outside = jnp.isinf(value)
        return jnp.where(is_outside, value, self.strength * jnp.where(is_outside, 0, value))

    @jax.default_matmul_precision("highest")
    def _prox(self, weights: Weights, step: Array) -> Weights:
        result = jnp.asarray(self.penalty.prox(weights, self.strength * step), weights.dtype)
        return jnp.where(jnp.isnan(result) & (weights == 0), 0, result)  # From a norm's 0 / 0.

    def _is_constraint(self, like: Weights) -> Bool[Array, ""]:
        """Whether it is zero wherever it is finite, by a spot check of both signs, near and far."""
        sizes = jnp.array([1, -1, 1e6, -1e6], like.dtype).reshape(4, *[1] * like.ndim)

        def value_inside(weights: Weights) -> Array:
            return self.penalty.value(self.penalty.prox(weights, jnp.asarray(_NO_STEP, like.dtype)))

        values = jax.vmap(value_inside)(sizes * fixed_noise(like.shape, like.dtype))
        return ((values == 0) | (values == jnp.inf)).all()  # Rounding may leave a point outside.

    def _prox_agrees_with_value(self, like: Weights) -> Bool[Array, ""]:
        """A spot check, for a forgotten factor: each point's subgradient must support the other."""
        inputs = jnp.array([3.0, 3.3], like.dtype).reshape(2, *[1] * like.ndim)
        inputs, step = inputs * fixed_noise(like.shape, like.dtype), jnp.asarray(0.3, like.dtype)
        points = jax.vmap(self._prox, (0, None))(inputs, step)
        values, change = jax.vmap(self._value)(points), points[1] - points[0]
        least, most = ((inputs - points) / step * change).reshape(2, -1).sum(1)
        rounding = 1e-4 * (jnp.abs(values).sum() + jnp.abs(inputs * points).sum() / step / 100)
        slack, rise = (jnp.abs(least) + jnp.abs(most)) / 20 + rounding, values[1] - values[0]
        disagrees = jnp.isfinite(rise) & ((rise < least - slack) | (rise > most + slack))
        return jnp.isfinite(points).all() & ~jnp.isnan(values).any() & ~disagrees


class OnItsFace(SmoothTerm):
    """A proximal term where it has no kink. Its `prox` would round away so weak a curvature."""

    term: Term
    is_diagonal: ClassVar[bool] = True  # So it has no null space to blur.

    def value(self, theta: Theta) -> Scalar:
        return self.term.value(theta)

    def gradient(self, theta: Theta) -> Theta:
        return self.term.gradient(theta)

    def stiffness(self, theta: Theta) -> Theta:
        return jnp.abs(jax.jvp(self.gradient, (theta,), (1 + 0 * theta,))[1])

    def covers(self, p: int) -> Bool[Array, " p"]:
        return self.term.covers(p)


def not_negative(square: Scalar) -> Scalar:
    """A singular form can round below zero, and without bound. Its derivatives are kept."""
    return square - lax.stop_gradient(jnp.minimum(square, 0))
