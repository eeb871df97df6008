"""A Gaussian prior on the weights."""

from typing import Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from .._core.arrays import as_parameter
from .._core.kernels import lane_by_lane
from .._core.labels import Labelled, labels_of
from .interface import SmoothPenalty, Weights, check_per_feature

_ROUNDING = 3e-5  # Of a float32 matrix's eigenvalues, once its diagonal is one.


class Quadratic(SmoothPenalty, Labelled):
    """The penalty `(w - mean)' P (w - mean) / 2`, summed over the classes of a softmax.

    Args:
        precision: `P`: `()`, a diagonal `(d,)`, or a positive semi-definite matrix `(d, d)`.
        mean: `()`, `(d,)` or `(k, d)`; None is zero. It is in the units of your weights, even
            with `standardize=True`.
    """

    precision: Any
    mean: Any
    is_quadratic: ClassVar[bool] = True
    _is_shared: ClassVar[bool] = True

    def __init__(self, precision: Any, mean: Any = None):
        self.precision = as_parameter(precision, "precision")
        self.mean = None if mean is None else as_parameter(mean, "mean")
        self._labels = labels_of(precision, mean)

    @property
    def is_diagonal(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return jnp.ndim(self.precision) < 2

    def value(self, weights: Weights) -> Float[Array, ""]:
        d, shape = weights.shape[-1], jnp.shape(self.precision)
        if shape not in ((), (d,), (d, d)):
            raise ValueError(f"`precision` must have shape (), ({d},) or ({d}, {d}), not {shape}.")
        if self.mean is not None:
            check_per_feature(self.mean, "`mean`", weights)
            weights = weights - jnp.broadcast_to(self.mean, weights.shape)
        if len(shape) == 2:
            return (jnp.matmul(weights, self.precision, precision="highest") * weights).sum() / 2
        return (self.curvature(weights) * weights * weights).sum() / 2

    def curvature(self, weights: Weights) -> Weights:
        is_matrix = jnp.ndim(self.precision) == 2
        diagonal = jnp.diagonal(self.precision) if is_matrix else self.precision
        return jnp.broadcast_to(diagonal, weights.shape)

    def standardized(self, deviations: Float[Array, " d"]) -> "Quadratic":
        return self if self.mean is None else Quadratic(self.precision, self.mean * deviations)

    def requirements(self) -> dict[str, Bool[ArrayLike, "..."]]:
        return {
            "`precision` must be finite and positive semi-definite": is_semi_definite(
                self.precision
            ),
            "`mean` must be finite": self.mean is None or jnp.isfinite(self.mean),
        }

    def confines(self) -> Bool[ArrayLike, "..."]:
        return is_definite(self.precision)


def is_semi_definite(precision: Any) -> Any:
    """Of a matrix; or for a diagonal, of each entry."""
    if jnp.ndim(precision) < 2:
        return (precision >= 0) & (precision < jnp.inf)
    return _is_above(precision, -_ROUNDING)


def is_definite(precision: Any) -> Any:
    return precision > 0 if jnp.ndim(precision) < 2 else _is_above(precision, _ROUNDING)


def _is_above(matrix: Any, least: float) -> Bool[Array, ""]:
    """Whether the eigenvalues exceed `least`, relative to the diagonal."""
    diagonal = jnp.diagonal(matrix)
    root = jnp.sqrt(jnp.where(diagonal > 0, diagonal, 1e-30))
    scaled = matrix / root / root[:, None] - least * jnp.eye(len(root), dtype=root.dtype)
    return jnp.isfinite(lane_by_lane(jnp.linalg.cholesky)(scaled)).all()
