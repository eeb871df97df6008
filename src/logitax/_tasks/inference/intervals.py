"""Confidence intervals for predicted probabilities."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from ..._core.arrays import after_reading
from ..._core.exact import about
from ..._core.models import Model, pack, without_nan
from ..._core.stages import run
from ..._core.transforms import is_traced
from ..._designs import Features
from ..._input import check_indexes, features_for, with_offset
from ..._likelihoods import likelihood_of
from .factor import Factor, spread_of_logits
from .given import LOST_IN_ROUNDING, Given, as_factor, read_covariance
from .quantiles import POINTS, log_odds_interval, normal_quantile, read_level

_MOST_AT_ONCE = 2**22  # Numbers in the covariances of a batch of rows.
_NEGLIGIBLE_SHARE = 1e-4  # Rivals that hold less of a class's odds than this do not move them.
_FAR = 1e6  # A logit this far behind stands for a masked one, and stays finite.


def predict_interval(
    model: Model, covariance: Any, X: Any, *, level: Any = 0.95, offset: Any = None
) -> Float[Array, "... 2"]:
    """The lower and upper end for each probability: `(..., 2)`, or for a softmax `(..., k, 2)`.

    They are the probability's quantiles when the coefficients are Gaussian. So the interval is for
    the probability, not for a new label. A probability that the data do not identify gets NaN.

    Args:
        model: the fitted model.
        covariance: the model's `Summary`. Or a matrix, `(p, p)` or `(k * p, k * p)`, which cannot
            hold nearly collinear columns: a row whose variance its rounding could change by over
            1% raises `ValueError`, or gets NaN inside a trace.
        X: `(..., d)`, the rows to predict.
        level: `()`, the coverage.
        offset: added to the logits, whose shape it has.
    """
    check_indexes(dict(X=X, offset=offset))
    X = features_for(model, X)
    if offset is not None:
        X, offset = with_offset(X, offset, likelihood_of(model, X.options))
    given = read_covariance(covariance, model, X.dtype)
    arguments = model, given, X, offset, read_level(level, X.dtype)
    ends, is_rounded = run(_intervals, *arguments, staged=False)
    if not (isinstance(given, Factor) or is_traced(ends)) and is_rounded.any():
        raise ValueError(f"The variance of row {np.argmax(is_rounded)} {LOST_IN_ROUNDING}")
    return after_reading(arguments, ends)


def _intervals(
    model: Model, given: Given, X: Features, offset: Array | None, level: Array
) -> tuple[Array, Bool[Array, " n"]]:
    """The ends, and the rows whose variance is rounding."""
    factor, logits = as_factor(model, given), likelihood_of(model, X.options).shape
    (model, is_number), k, p = without_nan(model), math.prod(logits), factor.basis.shape[-1]
    center = jnp.pad(factor.center, (0, p - len(factor.center)))
    centred = about(center, jnp.atleast_2d(pack(model)).astype(X.dtype))
    shape, n = (*X.shape[:-1], *logits, 2), math.prod(X.shape[:-1])
    offset = jnp.zeros((n, 1), X.dtype) if offset is None else offset.reshape(n, k)

    def of_rows(X: Features, offset: Array) -> tuple[Array, Array]:
        z = X.about(factor.center, centred) + offset
        covariance, is_unidentified, is_rounded = spread_of_logits(factor, X, z)
        is_rounded &= ~is_unidentified & (z > -jnp.inf)
        unknown = is_unidentified | is_rounded | (factor.present == 0)
        if k == 1:
            variance = jnp.where(unknown, 1, jnp.maximum(covariance[:, 0], 1e-30))
            margin = normal_quantile(level) * jnp.sqrt(variance)
            ends = jnp.where(unknown, jnp.nan, jnp.hstack([z - margin, z + margin]))[:, None]
        else:
            batch = min(max(_MOST_AT_ONCE // (16 * k * POINTS), 1), max(len(z), 1))
            rows = z, covariance, unknown
            ends = lax.map(lambda row: _of_classes(level, *row), rows, batch_size=batch)
        return jax.nn.sigmoid(ends), is_rounded.any(1)

    batch = max(_MOST_AT_ONCE // (k * k * p), 1) if n * k * k > _MOST_AT_ONCE else n
    ends, is_rounded = X.in_batches(of_rows, offset, batch)
    return jnp.where(is_number, ends, jnp.nan).reshape(shape), is_rounded.ravel()


def _of_classes(level: Array, z: Array, covariance: Array, unknown: Array) -> Float[Array, "k 2"]:
    """One row's ends, in log odds. A class that is `unknown` or masked is left out of the rest."""
    k, is_masked = len(z), z - z.max() < -_FAR
    z, unknown = jnp.maximum(z - z.max(), -_FAR), unknown & ~is_masked
    left_out = unknown | is_masked
    spare = jnp.where(left_out, lax.stop_gradient(100 * jnp.abs(covariance).max()), 0)
    covariance = jnp.where(
        left_out | left_out[:, None], jnp.diag(jnp.minimum(spare, _FAR)), covariance
    )
    ends = log_odds_interval(jnp.where(left_out, -_FAR, z), covariance, level)
    rivals = jax.nn.softmax(jnp.where(jnp.eye(k, dtype=bool), -jnp.inf, z))
    is_known = ~unknown & ((rivals * unknown).sum(1) < _NEGLIGIBLE_SHARE)
    return jnp.where(is_known[:, None], ends, jnp.nan)
