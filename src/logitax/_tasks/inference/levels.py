"""Eliminating a factor of many levels from the Hessian, as lme4 does (Bates and others, 2015).

No row has two of its levels, so its block of the Hessian is diagonal, or for a softmax has one
small matrix for each level. Every other direction is made conjugate to the levels. The Hessian
along those is the Schur complement, and it is all that needs a square matrix.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ..._core.devices import vary_like
from ..._core.exact import accurate_sum
from ..._core.kernels import contract
from ..._core.tolerances import tolerances
from ..._designs import Span
from ..._newton import check_matrix_size
from ..._objective import Problem

MANY_LEVELS = 1024  # With fewer, the whole matrix takes a second or two.
_MOST_IN_A_BASIS = 2**28  # Numbers.

Stack = Float[Array, "size *shape"]
Pair = tuple[Stack, Stack]  # Directions, and the same less any shift that the loss ignores.
Images = Callable[[Stack, Stack], Pair]  # Their products with the penalty's and the loss's Hessian.


def factor_to_eliminate(problem: Problem, asker: str, alternative: str) -> Span | None:
    """The largest factor, if it is large and no penalty links its levels. The rest must fit."""
    span, p = problem.X.largest_factor, problem.X.shape[1] + problem.use_bias
    if span is None or span.size <= MANY_LEVELS or not all(t.is_diagonal for t in problem.terms):
        check_matrix_size(problem.size, asker, alternative)
        return None
    left = problem.size // p * (p - span.size)
    check_matrix_size(left, f"{asker}, even without the largest factor,", alternative)
    if left * problem.size > _MOST_IN_A_BASIS:
        raise ValueError(
            f"{asker} needs a {left:,} x {problem.size:,} matrix; the limit is "
            f"{_MOST_IN_A_BASIS:,} numbers. {alternative}"
        )
    return span if left else None


class Levels(NamedTuple):
    """The levels' directions, in which the Hessian is the identity.

    Each column of each vector is a direction of its own. A binary model has one vector, and a
    softmax one for each class.

    Attributes:
        is_unknown: the levels along which the Hessian is flat.
        of_data: the trace of the loss's part of that identity.
        log_volume: the log determinant of the directions.
    """

    vectors: Stack
    contrasts: Stack
    rank: Array
    is_unknown: Bool[Array, " p"]
    of_data: Float[Array, ""]
    log_volume: Float[Array, ""]

    @staticmethod
    def of(units: Pair, images: Images) -> "Levels":
        """From each class's `units`, which are zero outside the factor."""
        of_penalty, of_data = map(_by_level, units, images(*units))
        block, k = of_penalty + of_data, len(units[0])
        least = 8 * tolerances(block.dtype).eigenvalue_floor * jnp.diagonal(block).T

        def eliminate(rest: Array, j: Array) -> tuple[Array, tuple[Array, ...]]:
            is_used = rest[j, j] > jnp.maximum(least[j], jnp.finfo(block.dtype).tiny)
            unit = lax.rsqrt(jnp.where(is_used, rest[j, j], 1))
            row = rest[j] * jnp.where(is_used, unit, 0)
            return rest - row[:k, None] * row, (row[k:], is_used, jnp.log(unit))

        both = jnp.hstack([block, jnp.eye(k, dtype=block.dtype)[..., None] + 0 * block])
        root, is_used, logs = lax.scan(eliminate, vary_like(both, block), jnp.arange(k))[1]
        is_asked = (units[0] != 0).reshape(k, -1, block.shape[-1]).any(1)
        return Levels(
            *(contract("abp,b...p->a...p", root, each) for each in units),
            rank=is_used.sum(dtype=jnp.int32),
            is_unknown=(is_asked & ~is_used).any(0),
            of_data=(contract("abp,bcp->acp", root, of_data) * root).sum(),
            log_volume=accurate_sum(logs),
        )

    def conjugate(self, pair: Pair, images: Pair) -> Pair:
        """The directions, less their parts along the levels."""
        own = self.vectors, self.contrasts
        parts = sum(map(_by_level, own, images))
        vectors, contrasts = (
            given - contract("abp,a...p->b...p", jnp.asarray(parts), each)
            for given, each in zip(pair, own, strict=True)
        )
        return vectors, contrasts


def _by_level(a: Stack, b: Stack) -> Float[Array, "a b p"]:
    """The inner products of two stacks, for each column alone."""
    return contract(
        "akp,bkp->abp", *(each.reshape(len(each), -1, each.shape[-1]) for each in (a, b))
    )
