"""The user's own loss. Labels, offsets and predictions stay those of the model's likelihood.

It may be concave in places, negative, or NaN far from the data, and it need not treat a shift of
all classes as nothing. See "Your own loss or penalty" in docs/mathematics.md.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool

from .._core.arrays import fixed_noise
from .._core.devices import vary_like
from .._core.user_code import Closure, vary_everywhere
from .base import Annotated, Labels, Likelihood, Logits, LogLoss, PerRow, Terms

Targets = Labels | Annotated

_FAULT = 1e30  # Stands in for NaN, which a weight of zero would not remove.
_FAR = 30.0  # Logits. Any loss that has a minimum in a row has risen visibly by then.

ROWS_ALONE = (
    "`loss_fn` must give each row a loss that depends on that row alone, and not on the other "
    "rows, their number or their order. To balance classes or weight rows, use `sample_weight`. "
    "Pass anything else of each row as `row_data`."
)
_AGREEMENT = 1e-4  # Of a loss on rows together with the same on each alone.
_PROBED_ROWS = 12
_LONG_STEP = 1 / 64  # In a logit. Over a shorter one, a slope's change may be rounding.
_SLOPE_ROUNDINGS = 256  # By which the slopes of a row's classes may miss a sum of zero.
_VALUE_ROUNDINGS = 8  # Of a row's logits, by which a shift may seem to change its loss.


class Custom(Likelihood):
    """
    Attributes:
        base: the model's likelihood.
        function: of one row's logits and labels, `(1,)` or `(1, k)`.
        of_several: the same function, of `several` rows at once.
        made_up: None, or `row_data` for that many rows, rows first.
        ignores_shifts: whether adding a number to all logits is known to change nothing.
        convexity: from 0, the true curvature, to 1, one that is never negative.
    """

    base: LogLoss
    function: Closure
    of_several: Closure
    several: int = eqx.field(static=True)
    made_up: Any
    ignores_shifts: Any = False
    convexity: Any = 0.0
    is_log_loss: ClassVar[bool] = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    @property
    def log_loss(self) -> LogLoss:
        return self.base

    def is_a_sum_over_rows(self, dtype: Any) -> Bool[Array, ""]:
        """A spot check on made-up rows, whose classes are unevenly shared."""
        loss, rows = lax.stop_gradient(self), jnp.arange(self.several)
        z = 2 * fixed_noise((*self.shape, self.several), dtype)
        y = (jnp.where(rows % 3, 0, rows // 3 + 1) % (*self.shape, 2)[0]).astype(dtype)
        alone, labels = loss._each(z, self._made_up(y)), self.base.targets(y) if self.shape else y
        data = () if self.made_up is None else (self.made_up,)
        together = loss.of_several(z.T, labels.T, *data).astype(dtype)
        rounding = _AGREEMENT * jnp.abs(alone).max(where=jnp.isfinite(alone), initial=0)
        return jnp.isclose(alone, together, 0, rounding, equal_nan=True).all()

    def loss(self, z: Logits, y: Targets) -> PerRow:
        value = lax.stop_gradient(self._each(z, y))
        sound = jnp.isfinite(value)
        return jnp.where(sound, self._each(*_only(sound, (z, y))), value)

    def residual(self, z: Logits, y: Targets) -> Logits:
        slope = lax.stop_gradient(self._slope(z, y))
        sound = jnp.isfinite(slope).all(0) if self.shape else jnp.isfinite(slope)
        error = self._rounding(z, y, slope)
        return jnp.where(sound, self._slope(*_only(sound, (z, y))) - error, 0)

    def terms(self, z: Logits, y: Targets) -> Terms:
        loss, residual, variance = self._each(z, y), self._slope(z, y), self._majorant(z, y)
        residual -= self._rounding(z, y, residual)
        sound = jnp.isfinite(loss + (residual + variance).reshape(-1, len(loss)).sum(0))
        return Terms(
            jnp.where(sound, loss, _FAULT),
            jnp.where(sound, residual, 0),
            jnp.where(sound, variance, 0),
            self.curvature(z, y),
        )

    def checked(self, total: Array) -> Array:
        return jnp.where(total < _FAULT**0.6, total, jnp.nan)

    def curvature(self, z: Logits, y: Targets) -> Any:
        if self.shape:  # A matrix for each row would be too large.
            return z, y, self.convexity * lax.stop_gradient(self._majorant(z, y))
        second = _finite(self._times(z, y, jnp.ones_like(z)))
        return second - 2 * self.convexity * jnp.minimum(second, 0)

    def contrast(self, curvature: Any, y: Targets, dz: Array) -> Array:
        if not self.shape:
            return dz
        z, y = curvature[0], Annotated.plain(y)
        return self.base.open_pairs(z, y) * self.base.contrast(self._anchor(z), y, dz)

    def weigh(self, curvature: Any, contrast: Array) -> Array:
        if not self.shape:
            return curvature * contrast
        if contrast.ndim > 2:
            return jax.vmap(self.weigh, (None, 0))(curvature, contrast)
        z, y, damping = curvature
        weighed = _finite(self._times(z, y, contrast)) + damping * contrast
        weighed *= self.base.open_pairs(z, Annotated.plain(y))
        return weighed - self._anchor(z) * weighed.sum(0)

    def convexified(self, amount: Array) -> "Custom":
        return self.replace(convexity=amount)

    def with_values_of(self, stated: Likelihood) -> "Custom":
        assert isinstance(stated, Custom)
        return self.replace(function=stated.function)

    def given(self, present: Array, free_bias: bool) -> "Custom":
        """With `ignores_shifts` found on made-up rows. `infeasible` checks it on the real ones."""
        if not self.shape:
            return self
        residual, unit = self._probed(self.function)
        is_seen = jnp.isfinite(residual).all(0).any()
        return self.replace(ignores_shifts=is_seen & _sums_to_zero(residual, unit).all())

    def changing_by(self, tangent: Likelihood) -> "Custom":
        """A term whose factor is zero, such as a z-loss, sees shifts once that factor moves."""
        assert isinstance(tangent, Custom)
        if not (self.shape and jax.tree.leaves(tangent.function)):
            return self
        noise = jax.tree.map(
            lambda dot: vary_like(fixed_noise(dot.shape, dot.dtype), dot), tangent.function
        )
        (_, unit), (change, _) = eqx.filter_jvp(self._probed, (self.function,), (noise,))
        stays = change is None or _sums_to_zero(change, unit + _finite(jnp.abs(change)).max()).all()
        return self.replace(ignores_shifts=self.ignores_shifts & stays)

    def sees_shift(self, z: Logits, shifted: Logits, y: Targets) -> Bool[Array, " rows"]:
        """By its slope at the `shifted` logits, or by its value, since past a cap it is flat."""
        shares, slope = self.base.probabilities(z), jnp.abs(_finite(self._slope(z, y)))
        unit = self._unit(z, y)
        shift = (shares * (shifted - z)).sum(0)  # Without what rounding did to the contrasts.
        before, after = (self._each(logits, y) for logits in (z, z + shift))
        reach = jnp.abs(shift) + jnp.abs(z).max(0, where=shares + slope > 0, initial=1)
        size = jnp.abs(before) + (slope.sum(0) + unit) * reach
        has_changed = jnp.abs(after - before) > _VALUE_ROUNDINGS * jnp.finfo(z.dtype).eps * size
        return has_changed | ~_sums_to_zero(self._slope(shifted, y), unit)

    def unless_it_sees_shifts(self, values: Array) -> Array:
        return jnp.where(self.ignores_shifts, values, jnp.zeros_like(values))

    def balance(self, theta: Array, location: Callable[..., Array] | None = None) -> Array:
        return jnp.where(self.ignores_shifts, self.base.balance(theta, location), theta)

    def shift_free(self, gradient: Array, share: Array) -> Array:
        return jnp.where(self.ignores_shifts, self.base.shift_free(gradient, share), gradient)

    def infeasible(self, z: Logits, y: Targets, terms: Terms, contrast: Logits) -> PerRow:
        # As for the log loss, a long step that halves a slope is on a fading tail. What the loss
        # has left to lose there is about its slope squared over its curvature.
        _, residual, variance, curvature = terms
        change, is_long = self.weigh(curvature, contrast), jnp.abs(contrast) > _LONG_STEP
        is_long = is_long.any(0) if self.shape else is_long
        fades = is_long & (-change / residual >= 0.5) & (variance > 0)
        left = jnp.where(fades & (residual != 0), residual / variance * residual, 0)
        if not self.shape:
            return left
        is_mistaken = self.ignores_shifts & ~_sums_to_zero(residual, self._unit(z, y))
        return jnp.where(is_mistaken, 1, left.sum(0))

    def running_labels(self, z: Logits, y: Targets, slack: Array) -> Labels:
        """Labels that are zero just for the pairs that can fall for ever within `slack`."""
        here, residual, *_ = self.terms(z, y)
        classes = jnp.eye((*self.shape, 2)[0], dtype=z.dtype)

        def holds(unit: Array) -> Array:
            push = -_FAR * (unit if self.shape else unit[1] - unit[0])[..., None]
            rise = self._each(z + push, y) - here
            return jnp.where(
                jnp.isnan(rise), (residual * push).reshape(-1, len(here)).sum(0) > 0, rise > slack
            )

        held, logits = lax.map(holds, classes), self.base.pair_logits(z)
        held = jnp.where(held.any(0), held, logits == logits.max(0))
        return self.base.from_pairs(held / held.sum(0, dtype=z.dtype))

    def _anchor(self, z: Logits) -> Logits:
        """The classes' shares in a row's shift, or zeros if the loss sees that shift.

        A nearly certain class takes it all. Its slope and curvature are differences of numbers near
        one, so are mostly rounding, and are better found as minus the sum of the others'.
        """
        return self.unless_it_sees_shifts(self.base.probabilities(lax.stop_gradient(z)))

    def _rounding(self, z: Logits, y: Targets, slope: Logits) -> Logits | float:
        """What a slope has too much, where it should sum to zero and nearly does."""
        if not self.shape:
            return 0.0
        return self._anchor(z) * jnp.where(_sums_to_zero(slope, self._unit(z, y)), slope.sum(0), 0)

    def _unit(self, like: Logits, y: Targets) -> PerRow:
        """The size of each row's slope at moderate logits: for the log loss, about one."""
        loss, y = lax.stop_gradient((self, y))
        z = jnp.broadcast_to(fixed_noise((len(like), 1), like.dtype), like.shape)
        return jnp.abs(_finite(loss._slope(vary_like(z, like), y))).sum(0)

    def _probed(self, function: Closure) -> tuple[Logits, PerRow]:
        """The slopes and the units of made-up rows."""
        rows = jnp.arange(_PROBED_ROWS, dtype=self.convexity.dtype)
        z = fixed_noise((*self.shape, _PROBED_ROWS), rows.dtype) * (1 + rows)
        loss, y = self.replace(function=function), self._made_up(rows % self.shape[0])
        return loss._slope(z, y), loss._unit(z, y)

    def _each(self, z: Logits, y: Targets) -> PerRow:
        def of_one_row(*row: Any) -> Array:
            return self.function(*jax.tree.map(lambda leaf: leaf[None], row))

        labels, *data = y if isinstance(y, Annotated) else (y,)
        labels = self.base.targets(labels) if self.shape else labels
        values = jax.vmap(of_one_row, -1)(z, labels, *data)
        return values.reshape(z.shape[-1]).astype(z.dtype)

    def _made_up(self, y: Labels) -> Targets:
        def rows_last(leaf: Array) -> Array:
            return jnp.moveaxis(jnp.asarray(leaf)[np.arange(len(y)) % len(leaf)], 0, -1)

        return y if self.made_up is None else Annotated(y, jax.tree.map(rows_last, self.made_up))

    def _slope(self, z: Logits, y: Targets) -> Logits:
        # Under `shard_map`, a gradient in a replicated argument would be summed over the devices.
        return jax.grad(lambda z: self._each(z, y).sum())(vary_everywhere(z))

    def _times(self, z: Logits, y: Targets, dz: Logits) -> Logits:
        z, dz = vary_like((z, dz), z, dz)
        return jax.jvp(lambda z: self._slope(z, y), (z,), (dz,))[1]

    def _majorant(self, z: Logits, y: Targets) -> Logits:
        """By Gershgorin's theorem, a diagonal that bounds the row's Hessian on either side."""
        if not self.shape:
            return jnp.abs(self._times(z, y, jnp.ones_like(z)))
        times, anchor = jax.linearize(lambda z: self._slope(z, y), z)[1], self._anchor(z)

        def size(unit: Array) -> PerRow:
            column = times(unit + 0 * z)
            return jnp.abs(column - anchor * column.sum(0)).sum(0)

        return lax.map(size, jnp.eye(len(z), dtype=z.dtype)[..., None])


def _only(sound: Bool[Array, " rows"], rows: Any) -> Any:
    """A `sound` row stands in for the others, whose derivatives would be zero times infinity."""
    first = sound.argmax(keepdims=True)
    return jax.tree.map(
        lambda x: jnp.where(sound, x, jnp.take(lax.stop_gradient(x), first, -1)), rows
    )


def _finite(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, 0)


def _sums_to_zero(residual: Logits, unit: PerRow) -> Bool[Array, " rows"]:
    """Within rounding, which for a slope that is a difference of probabilities is absolute."""
    size = jnp.abs(residual).sum(0)
    rounding = _SLOPE_ROUNDINGS * jnp.finfo(size.dtype).eps * jnp.maximum(size, 0.1 * unit)
    return ~(jnp.abs(residual.sum(0)) > rounding)
