"""Sums that keep their digits where large terms cancel.

Multiples of one power of two add up without rounding, so long as the sum stays within the
mantissa. So each term is split into such a multiple and a small rest (Rump, Ogita and Oishi, 2008).
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from .kernels import totals


def power_of_two_near(size: Array) -> Array:
    """A scale for numbers of this size, moderate enough that its square is finite."""
    single = jnp.clip(jnp.where(size > 0, size, 1), 2.0**-60, 2.0**60).astype(jnp.float32)
    exponent = np.float32(np.inf).view(np.int32)  # Far less code than `frexp` and `ldexp`.
    return (single.view(jnp.int32) & exponent).view(jnp.float32).astype(size.dtype)


def reciprocal(power_of_two: ArrayLike) -> Array:
    """By negating its exponent. XLA would give a quotient a kernel of its own."""
    bits = 2 * np.float32(1).view(np.int32) - jnp.float32(power_of_two).view(jnp.int32)
    return bits.view(jnp.float32).astype(jnp.result_type(power_of_two))


def rough_root(size: Array) -> Array:
    """By halving its exponent, since a root would get a kernel too."""
    bits = (jnp.float32(size).view(jnp.int32) >> 1) + (np.float32(1).view(np.int32) >> 1)
    return bits.view(jnp.float32).astype(size.dtype)


def split_dot(
    a: Float[Array, "*k p"], b: Float[Array, " p"]
) -> tuple[Float[Array, "*k"], Float[Array, "*k"]]:
    """The dot product as the sum of a large part, which is exact, and a small one.

    It is not to be differentiated.
    """
    # The product of two leading halves is exact. The rest is too small for its rounding to count.
    a_half, b_half = _leading_half(a), _leading_half(b)
    leading, rest = a_half * b_half, a_half * (b - b_half) + (a - a_half) * b
    (size,) = totals(jnp.abs(leading), axis=-1)
    unit = 4 * jnp.finfo(a.dtype).eps * power_of_two_near(size)[..., None]
    coarse = jnp.round(leading * reciprocal(unit)) * unit
    large, small = totals(coarse, leading - coarse + rest, axis=-1)
    return large, small


def about(center: Float[Array, " p"], coefficients: Float[Array, "*k p"]) -> Float[Array, "*k p"]:
    """The weights and the bias that give the same logits on the columns less `center`."""
    fixed = lax.stop_gradient(coefficients)
    large, small = split_dot(fixed, lax.stop_gradient(center))
    small += ((coefficients - fixed) * center).sum(-1)  # A zero that carries the derivative.
    return add_to_last(lax.optimization_barrier(add_to_last(coefficients, large)), small)


def add_to_last(theta: Float[Array, "*k p"], amount: Float[Array, "*k"]) -> Float[Array, "*k p"]:
    """Add to the bias, in a way that XLA fuses."""
    is_last = np.arange(theta.shape[-1]) == theta.shape[-1] - 1
    return theta + jnp.where(is_last, amount[..., None], 0)


def accurate_sum(values: Array) -> Float[Array, ""]:
    """`sum`, which drifts over thousands of like terms."""
    fixed = lax.stop_gradient(values)
    unit = 4 * jnp.finfo(values.dtype).eps * power_of_two_near(jnp.abs(fixed).sum())
    coarse = jnp.round(fixed / unit) * unit
    return coarse.sum() + (values - coarse).sum()


def sum_by_group(values: Float[Array, " n"], groups: Int[Array, " n"], count: int) -> Array:
    """`segment_sum`, which adds in sequence and so drifts on many rows sorted by their sign."""
    fixed = lax.stop_gradient(values)
    total = jax.ops.segment_sum(jnp.abs(fixed), groups, count)
    unit = power_of_two_near(total) * 2.0**-28  # The multiples then fit an int32.
    coarse = jnp.round(fixed / unit[groups])
    whole = jax.ops.segment_sum(coarse.astype(jnp.int32), groups, count)
    return whole * unit + jax.ops.segment_sum(values - coarse * unit[groups], groups, count)


def _leading_half(x: Array) -> Array:
    info = jnp.finfo(x.dtype)
    return lax.reduce_precision(x, info.nexp, (info.nmant - 1) // 2)


def rounded(product: Array) -> Array:
    """The same number wherever XLA works it out, since it cannot be fused into an addition.

    Otherwise a large logit less the largest would not be zero, and would pass for curvature.
    """
    return jnp.maximum(product, jnp.finfo(product.dtype).min)
