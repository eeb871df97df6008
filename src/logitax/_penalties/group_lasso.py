"""The group lasso, which keeps or drops whole groups of features."""

import functools
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from .._core.arrays import as_parameter, number_labels
from .._core.control import keeping_its_rule, while_loop
from .._core.labels import Labelled, labels_of
from .._core.transforms import is_traced, numpy_promotion
from .interface import ProximalPenalty, Weights
from .root import root_of

_MOST_NEWTON_STEPS = 30


class GroupLasso(ProximalPenalty, Labelled):
    """The penalty `strength * sum(sqrt(features in g) * norm(w[g]) for g in groups)`.

    A dropped group is exactly zero. In a softmax a group spans all classes.

    Args:
        strength: `()`, not negative.
        groups: `(d,)`, each feature's group, as labels of any type. They are static. None makes
            each feature a group of its own.
    """

    strength: Any
    groups: tuple[int, ...] | None = eqx.field(static=True)
    is_finite: ClassVar[bool] = True
    is_smooth_on_faces: ClassVar[bool] = True
    takes_step_per_weight: ClassVar[bool] = True
    composes_with_l1: ClassVar[bool] = True

    def __init__(self, strength: Any, groups: Any = None):
        if is_traced(groups):
            raise TypeError("`groups` fixes shapes, so it cannot be traced. Close over it.")
        self.strength = as_parameter(strength, "strength")
        self.groups = None if groups is None else tuple(number_labels(groups, "groups").tolist())
        self._labels = labels_of(groups)

    def value(self, weights: Weights) -> Float[Array, ""]:
        return (self._thresholds(weights) * _norms(self.groups, weights)).sum()

    def prox(self, weights: Weights, step: Float[ArrayLike, "..."]) -> Weights:
        thresholds = self._thresholds(weights)[self._index(weights)]
        pull = jnp.broadcast_to(step * thresholds, weights.shape)
        norm = _shrunk_norm(self.groups, weights, pull)
        norm = jnp.where(norm + pull == 0, 1, norm)  # With no pull, even a group of zeros is kept.
        return weights * (norm / (norm + pull))

    def requirements(self) -> dict[str, Bool[ArrayLike, "..."]]:
        valid = (self.strength >= 0) & (self.strength < jnp.inf)
        return {"`strength` must be finite and not negative": valid}

    def confines(self) -> Bool[ArrayLike, "..."]:
        return self.strength > 0

    def _index(self, weights: Weights) -> np.ndarray:
        d = weights.shape[-1]
        if self.groups is not None and len(self.groups) != d:
            raise ValueError(f"`groups` has {len(self.groups)} labels for {d} features.")
        return np.arange(d) if self.groups is None else np.array(self.groups, int)

    def _thresholds(self, weights: Weights) -> Float[Array, " groups"]:
        if jnp.ndim(self.strength):
            raise ValueError("`strength` must be a scalar. To try several, use `jax.vmap`.")
        sizes = np.sqrt(np.bincount(self._index(weights))).astype(weights.dtype)
        return jnp.asarray(self.strength, weights.dtype) * sizes


def _by_group(groups: tuple[int, ...] | None, values: Weights) -> Float[Array, " groups"]:
    by_feature = values.reshape(-1, values.shape[-1]).sum(0)
    if groups is None:
        return by_feature
    return jax.ops.segment_sum(by_feature, np.array(groups), max(groups) + 1)


def _group_totals(groups: tuple[int, ...] | None, values: Weights) -> Float[Array, " d"]:
    """For each feature, the sum over its group."""
    sums = _by_group(groups, values)
    return sums if groups is None else sums[np.array(groups)]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _norms(groups: tuple[int, ...] | None, weights: Weights) -> Float[Array, " groups"]:
    return root_of(_by_group(groups, weights * weights))


@_norms.defjvp
@numpy_promotion()
def _norms_jvp(groups: tuple[int, ...] | None, primals: tuple, tangents: tuple) -> tuple:
    """A group that has just entered curves enormously, but not at all along its own direction.

    Normalising twice projects twice, which keeps the rounding out of that direction.
    """

    def direction(weights: Weights) -> Weights:
        squares = _group_totals(groups, weights * weights)
        return jnp.where(squares > 0, weights / jnp.sqrt(jnp.where(squares > 0, squares, 1)), 0)

    slope = direction(direction(primals[0]))
    return _norms(groups, *primals), _by_group(groups, slope * tangents[0])


@keeping_its_rule
@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
@functools.partial(jax.jit, static_argnums=0)
@numpy_promotion()
def _shrunk_norm(
    groups: tuple[int, ...] | None, weights: Weights, pull: Weights
) -> Float[Array, " d"]:
    """The norm r of each feature's group after the proximal map.

    A group that is kept becomes `weights * r / (r + pull)`, so `weights / (r + pull)` has length
    one. One over that length is concave in r and nearly linear, so Newton's steps rise to the root.
    """

    def newton(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        norm, _, count = state
        shares = (weights / (norm + pull)) ** 2
        squared, slope = (_group_totals(groups, each) for each in (shares, shares / (norm + pull)))
        risen = jnp.where(squared > 1, norm + (jnp.sqrt(squared) - 1) * squared / slope, norm)
        return risen, (squared > 1 + jnp.finfo(norm.dtype).eps ** 0.6).any(), count + 1

    def is_rising(state: tuple[Array, Array, Array]) -> Array:
        _, is_short, count = state
        return is_short & (count < _MOST_NEWTON_STEPS)

    least = jnp.sqrt(_group_totals(groups, jnp.maximum(jnp.abs(weights) - pull, 0) ** 2))
    start = least, jnp.bool_(True), jnp.int32(0)
    return while_loop(is_rising, newton, start)[0]


@_shrunk_norm.defjvp
@numpy_promotion()
def _shrunk_norm_jvp(groups: tuple[int, ...] | None, primals: tuple, tangents: tuple) -> tuple:
    (weights, pull), norm = primals, _shrunk_norm(groups, *primals)
    spread = jnp.where(norm > 0, norm + pull, 1)
    unit = jnp.where(norm > 0, weights / spread, 0)
    change = _group_totals(groups, unit / spread * (tangents[0] - unit * tangents[1]))
    return norm, change / jnp.where(norm > 0, _group_totals(groups, unit * unit / spread), 1)
