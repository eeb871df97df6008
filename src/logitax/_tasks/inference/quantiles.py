"""Quantiles of a class's log odds, when the logits are Gaussian.

With two classes the log odds are the logit. With more they are the class's logit less the
log-sum-exp of the others, which is far from linear where those are uncertain. But given the others,
the class's own logit is still Gaussian. So the distribution is a mixture of Gaussians of one width,
and a few hundred well-spread values of the others give it to high accuracy (conditional quasi-Monte
Carlo, as in L'Ecuyer and Lemieux, 2000).
"""

import functools
import statistics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import erfc, ndtri
from jaxtyping import Array, Float

from ..._core.arrays import as_floats
from ..._core.control import while_loop
from ..._core.devices import vary_like
from ..._core.kernels import contract
from ..._core.transforms import is_traced
from ..._likelihoods import log_odds

POINTS = 1024
_MOST_STEPS = 40  # Newton's method takes about four. Bisection, which backs it up, needs these.
_SETTLED = 1e-3  # A step this small beside the mixture's spread leaves an error of its square.
_TAILS = 1e-30, 1 - 1e-6  # The probabilities whose probits are finite and smooth in float32.
_LARGEST_EXPONENT = 60  # A mean of such exponentials is finite there too.


def read_level(level: Any, dtype: Any) -> Any:
    if np.ndim(level) or (not is_traced(level) and not 0 < np.asarray(level) < 1):
        raise ValueError(f"`level` must be a scalar between 0 and 1, such as 0.95, not {level}.")
    return as_floats(level, "level", dtype)


def normal_quantile(level: Float[Array, ""]) -> Float[Array, ""]:
    return -ndtri((1 - level) / 2)


def log_odds_interval(
    z: Float[Array, " k"], covariance: Float[Array, "k k"], level: Float[Array, ""]
) -> Float[Array, "k 2"]:
    """For one row. `covariance` is that of the logits less the largest."""
    k, top = len(z), z.argmax()
    others = (top + 1 + jnp.arange(k - 1)) % k
    root, inverse = _cholesky(covariance[others][:, others])
    points = jnp.asarray(_gaussian_points(k - 1), z.dtype)
    changes = jnp.zeros((k, POINTS), z.dtype).at[others].set(contract("ab,am->bm", root, points))

    # In the points' coordinates, the direction that raises one logit alone.
    alone = jnp.zeros((k, k - 1), z.dtype).at[others].set(inverse.T).at[top].set(-inverse.sum(1))
    width = lax.rsqrt((alone * alone).sum(1, keepdims=True))
    means = log_odds(z[:, None] + changes) - width * contract("ka,am->km", width * alone, points)
    middle = lax.stop_gradient(log_odds(z[:, None]))
    lower_end = jax.vmap(_lower_quantile, (0, 0, None))
    ends = jax.vmap(lambda sign: sign * lower_end(sign * (means - middle), width[:, 0], level))
    return middle + ends(jnp.array([1, -1], z.dtype)).T


def _lower_quantile(means: Float[Array, " m"], width: Array, level: Array) -> Float[Array, ""]:
    """Of an even mixture of Gaussians, by Newton's method on the probit of its distribution."""

    def excess_and_slope(t: Array, means: Array, width: Array, level: Array) -> tuple[Array, Array]:
        u = (t - means) / width
        probit = ndtri(jnp.clip(erfc(-u / 2**0.5).mean() / 2, *_TAILS))
        slope = (
            jnp.exp(jnp.minimum((probit * probit - u * u) / 2, _LARGEST_EXPONENT)).mean() / width
        )
        return probit + normal_quantile(level), slope

    fixed = centres, spread, coverage = lax.stop_gradient((means, width, level))
    reach, total = normal_quantile(coverage), jnp.sqrt(centres.var() + spread * spread)

    def refine(state: tuple) -> tuple:
        t, low, high, _, _, count = state
        excess, slope = excess_and_slope(t, *fixed)
        low, high = jnp.where(excess < 0, t, low), jnp.where(excess < 0, high, t)
        new = t - excess / slope
        new = jnp.where((low <= new) & (new <= high), new, (low + high) / 2)
        return new, low, high, slope, jnp.abs(new - t), count + 1

    def is_unsettled(state: tuple) -> Array:
        *_, step, count = state
        return (step > _SETTLED * total) & (count < _MOST_STEPS)

    low, high = centres.min() - reach * spread, centres.max() - reach * spread
    guess = jnp.clip(centres.mean() - reach * total, low, high)
    t, _, _, slope, *_ = while_loop(is_unsettled, refine, (guess, low, high, total, total, 0))
    excess = excess_and_slope(t, means, width, level)[0]  # It brings in the derivatives.
    return t - (excess - lax.stop_gradient(excess)) / jnp.maximum(slope, _SETTLED / total)


def _cholesky(matrix: Float[Array, "m m"]) -> tuple[Array, Array]:
    """R with R'R = `matrix`, and the inverse of R'. Unlike LAPACK's, it takes a singular one."""
    least = 16 * jnp.finfo(matrix.dtype).eps * lax.stop_gradient(jnp.diagonal(matrix)) + 1e-20

    def eliminate(rest: Array, j: Array) -> tuple[Array, Array]:
        row = rest[j] * lax.rsqrt(jnp.maximum(rest[j, j], least[j]))
        return rest - jnp.outer(row[: len(matrix)], row), row

    both = jnp.hstack([matrix + jnp.diag(least), jnp.eye(len(matrix), dtype=matrix.dtype)])
    rows = lax.scan(eliminate, vary_like(both, matrix), jnp.arange(len(matrix)))[1]
    return rows[:, : len(matrix)], rows[:, len(matrix) :]


@functools.cache
def _gaussian_points(dimension: int) -> np.ndarray:
    """Pairs of opposite points from Richtmyer's sequence, with a covariance of exactly one."""
    candidates = range(2, 20 * dimension)
    primes = [n for n in candidates if all(n % m for m in range(2, int(n**0.5) + 1))][:dimension]
    ranks = (np.sqrt(primes)[:, None] * np.arange(1, POINTS // 2 + 1) % 1).argsort().argsort()
    half = np.vectorize(statistics.NormalDist().inv_cdf)((ranks + 0.5) / (POINTS // 2))
    if dimension < POINTS // 2:
        left, _, right = np.linalg.svd(half, full_matrices=False)
        half = left @ right * (POINTS // 2) ** 0.5
    return np.hstack([half, -half])
