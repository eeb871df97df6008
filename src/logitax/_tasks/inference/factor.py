"""A covariance in a form that float32 can hold, and what it says of any rows' logits.

The matrix Σ of a year and its square has entries a million times the variance x'Σx that they add up
to. So Σ is kept as B' M B, where M is well conditioned, and x meets B first: that difference loses
half as many digits.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ..._core.arrays import pad_last
from ..._core.devices import vary_like
from ..._core.kernels import contract, diagonal_of
from ..._core.tolerances import tolerances
from ..._designs import Features
from .fitted import combine

_MOST_AT_ONCE = 2**22  # Numbers in the products of the rows with some of the basis.


class Factor(NamedTuple):
    """The covariance of the coefficients of the columns less `center`.

    Attributes:
        basis: B, a stack of directions in the coefficients. A binary model has `k = 1`.
        middle: M, the covariance of the coordinates along them.
        rounding: for each coordinate, the variance that M may have gained or lost by rounding.
        flatness: one for the directions that the data say nothing of, where M is zero. Otherwise
            zero, or a little less to allow for the rounding in those.
        present: one for each class that takes part, and zero for one with no rows.
        levels: for an eliminated factor, vectors whose every column is one more direction, of unit
            variance and independent of all others.
        unknown_levels: one for the levels of that factor whose own variance is not known.
    """

    center: Float[Array, " d"]
    basis: Float[Array, "q k p"]
    middle: Float[Array, "q q"]
    rounding: Float[Array, " q"]
    flatness: Float[Array, " q"]
    present: Float[Array, " k"]
    levels: Float[Array, "b k p"] | None = None
    unknown_levels: Float[Array, " p"] | None = None

    @property
    def lacks_levels(self) -> bool:
        """Whether a factor was eliminated, and its levels' directions not kept."""
        return self.levels is not None and not len(self.levels)

    def for_rows(self) -> "Factor":
        """No row has two levels, so to a row each of their vectors is one direction."""
        if self.levels is None or self.unknown_levels is None:
            return self
        flat = self.unknown_levels * jnp.arange(1, self.basis.shape[1] + 1)[:, None]
        basis, extra = jnp.vstack([self.basis, self.levels, flat[None]]), len(self.levels)
        middle = jax.scipy.linalg.block_diag(self.middle, jnp.diag(jnp.arange(extra + 1) < extra))
        flatness = jnp.append(jnp.pad(self.flatness, (0, extra)), 1)
        rounding = jnp.pad(self.rounding, (0, extra + 1))
        return Factor(self.center, basis, middle, rounding, flatness, self.present)

    def balanced(self, weights: Float[Array, "r k p"]) -> Float[Array, "r k p"]:
        """The same weighted sums, of the coefficients less their mean over the classes."""
        present = self.present[:, None] * (len(self.present) > 1)
        return weights - present * (present * weights).sum(1, keepdims=True) / self.present.sum()

    def recentred(self, weights: Float[Array, "r k p"], center: Any = 0) -> Float[Array, "r k p"]:
        """Weighted sums of the coefficients about another `center`, as sums of its own."""
        return weights - weights[..., -1:] * (pad_last(self.center, weights.shape[-1]) - center)


def rounding_of(middle: Float[Array, "q q"], eps: float) -> Float[Array, " q"]:
    """Each entry is off by a few roundings of the diagonal, and these add up at random."""
    return 4 * eps * jnp.abs(diagonal_of(lax.stop_gradient(middle)))


def is_reliable(variance: Array, rounding: Array) -> Bool[Array, "..."]:
    """Whether rounding could change the variance by less than 1%."""
    return variance > 100 * rounding


class Spread(NamedTuple):
    """The uncertainty of some linear functions of the coefficients."""

    covariance: Array
    is_unidentified: Bool[Array, "..."]
    is_rounded: Bool[Array, "..."]


def spread_of_combinations(factor: Factor, weights: Float[Array, "r k p"]) -> Spread:
    """Of `r` weighted sums of the centred columns' coefficients. The covariance is `(r, r)`."""
    along = contract("rkp,qkp->rq", weights, factor.basis)
    covariance = contract("rq,sq->rs", contract("ra,aq->rq", along, factor.middle), along)
    is_unknown = False
    if factor.levels is not None and factor.unknown_levels is not None:
        own = contract("rkp,bkp->rbp", weights, factor.levels)
        covariance += contract("rbp,sbp->rs", own, own)
        is_unknown = (weights * factor.unknown_levels != 0).any((1, 2))
    sums = contract("rq,qb->br", along * along, jnp.stack([factor.flatness, factor.rounding], 1))
    terms = contract("rkp,bkp->br", weights * weights, _uncancelled(factor))
    is_unidentified, is_rounded = _judge(jnp.diagonal(covariance), sums, terms)
    return Spread(covariance, is_unidentified | is_unknown, is_rounded)


def spread_of_logits(factor: Factor, X: Features, z: Float[Array, "n k"]) -> Spread:
    """Of each row's logits, `(n, k, k)`. A softmax's are taken less the row's largest.

    It takes a few basis vectors at a time, so that sparse rows stay sparse.
    """
    factor = factor.for_rows()
    (n, k), (q, _, p) = z.shape, factor.basis.shape
    is_top = (jnp.arange(k) == z.argmax(1, keepdims=True)) & (k > 1)

    def times(vectors: Array, power: int = 1) -> Float[Array, "n size k"]:
        products = X.about(factor.center, vectors.reshape(-1, p), power)
        products = products.reshape(n, len(vectors), k)
        top = jnp.where(is_top[:, None], products, 0).sum(-1, keepdims=True)
        return products - top if power == 1 else products + top

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def add(totals: tuple[Array, Array], part: tuple[Array, ...]) -> tuple[tuple, None]:
        u, v, weights = times(part[0]), times(part[1]), part[2]
        outer = contract("nak,nal->nkl", u, v) if k > 4 else (u[..., None] * v[:, :, None]).sum(1)
        return (totals[0] + outer, totals[1] + contract("nak,ab->bnk", u * u, weights)), None

    count = min(math.ceil(q * max(n, 1) * k / _MOST_AT_ONCE), q)
    size = math.ceil(q / count)

    def in_parts(stack: Array) -> Array:
        stack = jnp.pad(stack, [(0, count * size - q)] + [(0, 0)] * (stack.ndim - 1))
        return stack.reshape(count, size, *stack.shape[1:])

    weights = jnp.stack([factor.flatness, factor.rounding], 1)
    parts = jax.tree.map(in_parts, (factor.basis, combine(factor.middle, factor.basis), weights))
    zeros = vary_like((jnp.zeros((n, k, k), z.dtype), jnp.zeros((2, n, k), z.dtype)), z, parts)
    covariance, sums = lax.scan(add, zeros, parts)[0]
    terms = times(_uncancelled(factor), 2).swapaxes(0, 1)
    return Spread(covariance, *_judge(jnp.diagonal(covariance, axis1=1, axis2=2), sums, terms))


def _uncancelled(factor: Factor) -> Float[Array, "2 k p"]:
    """What each coefficient adds to the flat part and to the variance, if nothing cancels."""
    shares = jnp.stack([factor.flatness > 0, jnp.diagonal(factor.middle)])
    return lax.stop_gradient(combine(shares, factor.basis**2))


def _judge(variance: Array, sums: Array, terms: Array) -> tuple[Array, Array]:
    """Whether a variance is unidentified, and whether it is rounding."""
    (along_flat, rounding), limits = sums, tolerances(variance.dtype)
    # The products with the basis are off by eps times their terms, and that enters to first order.
    rounding += limits.eps * jnp.sqrt(lax.stop_gradient(jnp.abs(terms[1] * variance)))
    is_rounded = (rounding > 0) & ~is_reliable(variance, rounding)
    return along_flat > limits.slight_share**2 * terms[0], is_rounded
