"""Backtracking, one trial at a time, so that no lane of a `vmap` waits for another's retries."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._core.kernels import totals
from .._objective import Objective, Point, Survey
from .._penalties import Scalar, Theta

_ARMIJO = 1e-4  # The share of the first-order decrease that a step must achieve (Armijo, 1966).
_VALUE_ROUNDINGS = 32  # A generous bound on the error of a value, which is a long sum.
# In logits, beside those so far. Where the loss is linear, Newton's step is endless.
_LONGEST_STEP = 100
_SHRINK, _SHRINK_AT_WALL = (0.1, 0.5), (1e-3, 0.8)  # The least and most of a step that is retried.
_SHORT_OF_WALL = 0.9  # At its very foot, the row already has a loss of log 2.
_FIRTH_STEP = 4  # In one coefficient, beside a quarter of the largest so far.
_LEAST_SECANT = 1e-6  # Of the slope. A smaller change of it along a step is rounding.
_IMPROVED = 0.7  # An estimate of the gap must fall to this share of the best to count as progress.


class Secant(NamedTuple):
    """The `change` of the gradient along a step, and their `product` if that is `usable`.

    The `dual` is the step over that product.
    """

    dual: Float[Array, " size"]
    change: Float[Array, " size"]
    product: Scalar
    usable: Bool[Array, ""]


class Verdict(NamedTuple):
    """
    Attributes:
        retries: whether a refused step is worth trying again, `retry_length` times as long.
        promising: whether that could gain more than the objective's rounding.
        best_length: by the secant of the slopes.
        rise: the most by which the step can have raised the objective.
        shrinkage: the factor on the squared gradient, and so roughly on the gap.
        squared_norm: of the scaled coefficients after the step.
    """

    accepted: Bool[Array, ""]
    retries: Bool[Array, ""]
    promising: Bool[Array, ""]
    best_length: Scalar
    retry_length: Scalar
    rise: Scalar
    shrinkage: Scalar
    squared_norm: Scalar
    secant: Secant


def safe_share(
    objective: Objective, survey: Survey, theta: Theta, step: Theta, terms: Array
) -> tuple[Scalar, Scalar]:
    """How much of `step` to try first. It sums any `terms` too, which costs nothing."""
    sizes = (jnp.abs(each) * jnp.sqrt(survey.squares) for each in (theta, step))
    so_far, length, total = totals(*sizes, terms)
    share = jnp.minimum(1, _LONGEST_STEP * (1 + so_far) / length)
    if not objective.penalty.is_convex:
        # Far past a rare column's optimum Firth's objective is all but flat, and its determinant
        # is rounding. R's logistf limits its steps too.
        share = jnp.minimum(share, (_FIRTH_STEP + jnp.abs(theta).max() / 4) / jnp.abs(step).max())
    return share, total


def judge(
    objective: Objective,
    survey: Survey,
    old: Point,
    new: Point,
    kinked: Scalar | None,
    is_newtons: Any,
    is_settled: Any,
) -> Verdict:
    """Whether the step from `old` to `new` descends. `kinked` bounds a proximal term's change.

    A Newton step `is_settled` if the rows have shown that its quadratic model holds.
    """
    step = new.theta - old.theta
    change = new.gradient - old.gradient
    eps = jnp.finfo(old.value.dtype).eps
    l1 = objective.penalty.l1_changes(old.theta, step) if kinked is None else 0
    slopes = (each.gradient**2 / (survey.squares + 1e-30) for each in (old, new))
    slope, product, before, after, squared_norm = totals(
        old.gradient * step + l1, change * step, *slopes, new.theta**2
    )
    slope += 0 if kinked is None else kinked
    # Near the optimum, rounding swamps the change in the value, but not yet the slopes. By
    # convexity, the slope at the end bounds the change too.
    noise, rise = _VALUE_ROUNDINGS * eps * old.size, new.value - old.value
    observed = jnp.where(jnp.abs(rise) < noise, slope + product / 2, rise)
    least = jnp.minimum(observed, slope + product) if objective.is_convex else observed
    # Newton's step is exact where even the slopes are rounding, so it is taken unless it climbs.
    descends = (least < _ARMIJO * jnp.minimum(slope, 0)) | (
        is_newtons & (jnp.abs(observed) < eps * old.size / 2)
    )
    # A long one along collinear columns magnifies the slopes' rounding. Only the value can tell.
    # If it seems not even to start downhill, refusing it would only bring the same step again.
    is_downhill = slope < -eps * noise
    descends |= (is_settled | (is_newtons & ~is_downhill)) & (rise < noise)
    accepted = jnp.isfinite(new.value) & (descends | ~jnp.isfinite(old.value))
    retries = ~accepted & is_downhill & jnp.isfinite(slope)
    usable = accepted & (product > _LEAST_SECANT * jnp.abs(slope) + 1e-30) & jnp.isfinite(product)
    inverse = 1 / product  # Each quotient would be a kernel.
    # The tangents at the two ends meet at the foot of a wall. An outlier's row makes one: Newton's
    # model sees none of its curvature until its logit has come back, and the slope is then steep.
    length, foot = (jnp.nan_to_num(each * inverse) for each in (-slope, slope + product - rise))
    retry_length = jnp.where(
        is_newtons & (rise > noise),
        jnp.clip(_SHORT_OF_WALL * foot, *_SHRINK_AT_WALL),
        jnp.clip(length, *_SHRINK),
    )
    return Verdict(
        accepted,
        retries,
        promising=retries & (slope < -noise),
        best_length=length,
        retry_length=retry_length,
        rise=jnp.maximum(jnp.minimum(slope + product, rise + noise), 0),
        shrinkage=after / before,
        squared_norm=squared_norm,
        secant=Secant(step.ravel() * inverse, change.ravel(), product, usable),
    )


class Progress(NamedTuple):
    """The best objective and estimate of the gap so far, and the turns since either improved."""

    value: Scalar
    estimate: Scalar
    idle: Int[Array, ""]

    @staticmethod
    def none(start: Point) -> "Progress":
        unknown = jnp.full_like(start.value, jnp.inf)
        return Progress(unknown, unknown, jnp.int32(0))

    def after(self, point: Point, estimate: Scalar, promising: Any = False) -> "Progress":
        falls = (
            point.value < self.value - _VALUE_ROUNDINGS * jnp.finfo(estimate.dtype).eps * point.size
        )
        improved = falls | (jnp.abs(estimate) < _IMPROVED * self.estimate)
        return Progress(
            jnp.where(improved, point.value, self.value),
            jnp.where(improved, estimate, self.estimate),
            jnp.where(improved, 0, self.idle + jnp.logical_not(promising)),
        )
