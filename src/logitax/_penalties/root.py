"""The square root of a matrix that is known only by its products, as a Chebyshev series."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

_DEGREE = 1024  # Its square is the condition number that the series resolves.
# The power method falls short of the largest eigenvalue, but after these steps not by a third.
_POWER_STEPS, _SHORTFALL = 32, 1.5


def root_times(times: Callable[[Array], Array], vector: Array) -> Array:
    """For a positive semi-definite matrix, and a `vector` with a part along every eigenvector."""

    def power_step(_: Any, vector: Array) -> Array:
        return times(vector / (jnp.linalg.norm(vector) + 1e-30))

    largest = jnp.linalg.norm(lax.stop_gradient(lax.fori_loop(0, _POWER_STEPS, power_step, vector)))
    largest = _SHORTFALL * largest + 1e-30
    # Interpolated at the extreme points, the root is exact at zero: an unpenalised direction.
    roots = np.sqrt((1 + np.cos(np.pi * np.arange(2 * _DEGREE) / _DEGREE)) / 2)
    series = np.fft.rfft(roots).real / _DEGREE * np.r_[0.5, np.ones(_DEGREE - 1), 0.5]

    def add_term(state: tuple, factor: Array) -> tuple[tuple, None]:
        total, before, now = state
        return (total + factor * now, now, 4 * times(now) / largest - 2 * now - before), None

    start = 0 * vector, 2 * times(vector) / largest - vector, vector
    return jnp.sqrt(largest) * lax.scan(add_term, start, jnp.asarray(series, vector.dtype))[0][0]


def root_of(x: Array) -> Array:
    """With a slope of zero at zero, in place of NaN."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))
