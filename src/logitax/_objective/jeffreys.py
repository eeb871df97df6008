"""Firth's penalty: minus half the log determinant of the information, over the total weight.

It is Jeffreys' prior (Firth, 1993), and the one penalty that reads X. It is measured from the
information at even odds, so that it is never negative and does not depend on the columns' units.
"""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._core.control import keeping_its_rule
from .._core.devices import vary_like
from .._core.kernels import contract, lane_by_lane
from .._core.whitening import whiten
from .._designs import Block, Design
from .._penalties import Scalar, SmoothTerm, Theta

Matrix = Float[Array, "p p"]


class Jeffreys(SmoothTerm):
    """
    Attributes:
        basis: makes the information at even odds the identity. It changes neither the value nor
            any derivative, and keeps float32 accurate on correlated columns.
        is_flat: the basis vectors, now zero, along which columns cancel exactly.
    """

    design: Design
    rows: tuple[Array, Array | None]
    total_weight: Scalar
    basis: Matrix
    is_flat: Bool[Array, " p"]
    is_convex: ClassVar[bool] = False

    def __init__(self, design: Design, weight: Array, offset: Array | None, total_weight: Scalar):
        self.design, self.rows, self.total_weight = design, (weight, offset), total_weight
        design, weight = lax.stop_gradient((design, weight))

        def gram_in(basis: Matrix) -> Matrix:
            return design.reduce(lambda block, weight: block.gram_in(basis.T, weight / 4), weight)

        like = vary_like(design.frame.scale, design.reduce(lambda _, weight: weight.sum(), weight))
        self.basis, _, self.is_flat, *_ = whiten(gram_in, like)

    def covers(self, p: int) -> Bool[Array, " p"]:
        return jnp.ones(p, bool)  # The information fades wherever a logit runs off.

    def value(self, theta: Theta) -> Scalar:
        even, here = (_invert(self._information(each))[1] for each in (None, theta))
        return (even - here) / (2 * self.total_weight)

    def gradient(self, theta: Theta) -> Theta:
        inverse = _invert(self._information(theta))[0]

        def visit(block: Block, rows: tuple[Array, Array | None]) -> Array:
            z, columns = _logits(block, theta, rows[1]), block.times(self.basis.T)
            reach = (contract("ab,bn->an", inverse, columns) * columns).sum(0)
            leverage = rows[0] * _variance(z) * reach
            return block.weighted_sum(leverage * jnp.tanh(z / 2) / 2)  # That is p - 1 / 2.

        return self.design.reduce(visit, self.rows) / self.total_weight

    def _information(self, theta: Theta | None) -> Matrix:
        def visit(block: Block, rows: tuple[Array, Array | None]) -> Array:
            variance = 1 / 4 if theta is None else _variance(_logits(block, theta, rows[1]))
            return block.gram_in(self.basis.T, rows[0] * variance)

        return self.design.reduce(visit, self.rows) + jnp.diag(self.is_flat)


def _logits(block: Block, theta: Theta, offset: Array | None) -> Array:
    return block.times(theta) if offset is None else block.times(theta) + offset


def _variance(z: Array) -> Array:
    return jax.nn.sigmoid(z) * jax.nn.sigmoid(-z)


@keeping_its_rule
@jax.custom_jvp
def _invert(matrix: Matrix) -> tuple[Matrix, Scalar]:
    """The inverse and the log determinant. Their derivatives call no LAPACK."""

    def by_cholesky(matrix: Matrix) -> tuple[Matrix, Float[Array, " p"]]:
        lower = lax.linalg.cholesky(matrix, symmetrize_input=False)
        identity = vary_like(jnp.eye(len(matrix), dtype=matrix.dtype), matrix)
        root = lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True)
        return root, jnp.diagonal(lower)

    root, pivots = lane_by_lane(by_cholesky)(lax.stop_gradient(matrix))
    return contract("ia,ib->ab", root, root), 2 * jnp.log(pivots).sum()


@_invert.defjvp
def _invert_jvp(primals: tuple[Matrix], tangents: tuple[Matrix]) -> tuple[tuple, tuple]:
    inverse, _ = outputs = _invert(*primals)
    half = contract("ab,bc->ac", inverse, tangents[0])
    return outputs, (-contract("ab,bc->ac", half, inverse), jnp.trace(half))
