"""The objective's Hessian at one point: products with it, and linear solves."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ._design import Block
from ._objective import Objective, Rows
from ._penalty import Theta
from ._preconditioner import Preconditioner, from_moments
from ._survey import Survey
from ._transforms import contract, lane_by_lane, while_loop

LARGEST_MATRIX = 8192  # Coefficients, for anything that was asked to form a square matrix of them.
_LARGEST_MATRIX_BY_CHOICE = 768
_MOST_ITERATIONS = 2000

Mask = Bool[Array, "*k p"] | None


def check_matrix_size(size: int, asker: str, alternative: str) -> None:
    if size > LARGEST_MATRIX:
        raise ValueError(
            f"{asker} needs a {size:,} x {size:,} matrix; the limit is {LARGEST_MATRIX:,} "
            f"coefficients. {alternative}"
        )


def matrix_is_affordable(objective: Objective) -> bool:
    size = math.prod(objective.likelihood.shape) * len(objective.penalty.l2)
    return size <= _LARGEST_MATRIX_BY_CHOICE and objective.design.has_cheap_gram


def curvature_at(objective: Objective, theta: Theta) -> Array:
    """What `multiply` needs for each row. Both can be differentiated."""

    def visit(block: Block, rows: Rows) -> tuple[tuple[()], Array]:
        return (), objective.likelihood.curvature(rows.logits(block, theta))

    return objective.design.scan(visit, objective.rows)[1]


def multiply(objective: Objective, curvature: Array, vector: Theta) -> Theta:
    """The Hessian times `vector`, in one pass over X."""

    def visit(block: Block, rows: tuple[Array, Array]) -> Theta:
        weight, curvature = rows
        return block.weighted_sum(
            weight * objective.likelihood.curve(curvature, block.times(vector))
        )

    data = objective.design.reduce(visit, (objective.rows.weight, curvature))
    return data + objective.penalty.l2 * vector


class Solution(NamedTuple):
    x: Theta
    energy: Float[Array, ""]  # x . H x
    accurate: Bool[Array, ""]


class Hessian(NamedTuple):
    objective: Objective
    curvature: Array
    diagonal: Theta
    preconditioner: Preconditioner
    matrix: Float[Array, "size size"] | None
    factor: "Factor | None"  # Of the whole matrix, so of no use with L1.

    def times(self, vector: Theta) -> Theta:
        return multiply(self.objective, self.curvature, vector)

    def times_roughly(self, vector: Theta) -> Theta:
        """Faster if there is a matrix, whose rounding loses the flattest directions."""
        if self.matrix is None:
            return self.times(vector)
        return contract("ij,j->i", self.matrix, vector.ravel()).reshape(vector.shape)

    def solve(
        self,
        rhs: Theta,
        active: Mask,
        tolerance: Callable[[Array], Array],
        enabled: Bool[Array, ""] | bool = True,
    ) -> Solution:
        """Conjugate gradients on the `active` coefficients, until residual <= tolerance(energy).

        Even with a factorised matrix the products go through X: forming the matrix squares X's
        condition number, and would hide nearly collinear columns. The ridge is far below what the
        data can resolve; it only keeps exactly collinear ones finite.
        """
        eps = float(jnp.finfo(rhs.dtype).eps)
        ridge = max(eps / 16, 2e-16) * self.diagonal + 1e-25 * self.preconditioner.data
        precondition = self._approximate_inverse(active)

        def restrict(vector: Theta) -> Theta:
            return vector if active is None else jnp.where(active, vector, 0)

        def unfinished(state: tuple) -> Array:
            *_, energy, residual_size, count = state
            wanted = jnp.where(count == 0, 0, tolerance(energy))
            return enabled & (residual_size > wanted) & (count < _MOST_ITERATIONS)

        def iterate(state: tuple) -> tuple:
            x, residual, direction, energy, residual_size, count = state
            product = restrict(self.times(direction) + ridge * direction)
            curved = (direction * product).sum()
            length = jnp.where(curved > 0, residual_size / curved, 0)
            residual -= length * product
            corrected = restrict(precondition(residual))
            new_size = (residual * corrected).sum()
            return (
                x + length * direction,
                residual,
                corrected + new_size / residual_size * direction,
                energy + length * residual_size,
                jnp.where(curved > 0, new_size, jnp.nan),
                count + 1,
            )

        rhs = restrict(rhs)
        first = restrict(precondition(rhs))
        start = (jnp.zeros_like(rhs), rhs, first, jnp.zeros((), rhs.dtype), (rhs * first).sum(), 0)
        x, _, _, energy, residual_size, _ = while_loop(unfinished, iterate, start, enabled)
        return Solution(x, energy, residual_size <= tolerance(energy))

    def _approximate_inverse(self, active: Mask) -> Callable[[Theta], Theta]:
        if self.matrix is None:
            balance, preconditioner = self.objective.balance, self.preconditioner
            if active is not None:  # Correlations with inactive columns would mislead.
                preconditioner = preconditioner._replace(correlation=None)
            return lambda vector: balance(preconditioner.solve(balance(vector)))

        if active is None and self.factor is not None:
            return self.factor.solve
        return factorise(self.matrix, self.diagonal, active).solve


def hessian_at(objective: Objective, survey: Survey, theta: Theta, form_matrix: bool) -> Hessian:
    likelihood = objective.likelihood

    def visit(block: Block, rows: Rows) -> tuple[tuple, Array]:
        z = rows.logits(block, theta)
        curvature = likelihood.curvature(z)
        variance = rows.weight * likelihood.terms(z, rows.y).variance
        moments = variance.sum(-1), block.weighted_sum(variance), block.weighted_squares(variance)
        matrix = _matrix(objective, block, rows.weight, curvature) if form_matrix else None
        return (*moments, matrix), curvature

    (variance, sums, squares, matrix), curvature = objective.design.scan(visit, objective.rows)
    total = jnp.where(variance > 0, variance, 1)[..., None]
    preconditioner = from_moments(objective, survey, variance, sums / total, squares / total)
    l2 = jnp.broadcast_to(objective.penalty.l2, theta.shape)
    diagonal, factor = jnp.maximum(squares, preconditioner.data) + l2, None
    if matrix is not None:
        matrix += jnp.diag(l2.ravel())
        if objective.penalty.l1 is None:
            factor = factorise(matrix, diagonal)
    return Hessian(objective, curvature, diagonal, preconditioner, matrix, factor)


def _matrix(objective: Objective, block: Block, weight: Array, curvature: Array) -> Array:
    """One block's part of the Hessian, built a class at a time."""
    shape = objective.likelihood.shape
    k = math.prod(shape)

    def for_class(unit: Array) -> Array:
        return block.gram(weight * objective.likelihood.curve(curvature, unit))

    units = jnp.eye(k, dtype=weight.dtype).reshape(k, *shape, 1)
    grams = lax.map(for_class, units) if k > 1 else for_class(units[0])
    p = grams.shape[-1]
    return grams.reshape(k, k, p, p).swapaxes(1, 2).reshape(k * p, k * p)


class Factor(NamedTuple):
    """For a matrix H with `jitter` times its diagonal added, the W whose W' W is its inverse."""

    whitener: Float[Array, "size size"]
    damping: Theta  # What was added to the diagonal.
    jitter: Float[Array, ""]

    def solve(self, vector: Theta) -> Theta:
        white = contract("ij,j->i", self.whitener, vector.ravel())
        return contract("i,ij->j", white, self.whitener).reshape(vector.shape)

    def flat_part(self, vector: Theta) -> Theta:
        """The part of `vector` along which the curvature is no more than the jitter."""
        return lax.fori_loop(0, 2, lambda _, part: self.solve(self.damping * part), vector)


def factorise(matrix: Float[Array, "size size"], diagonal: Theta, active: Mask = None) -> Factor:
    """Factorise the active part of `matrix`, with as little jitter as its rounding allows."""
    root = jnp.where(diagonal > 0, lax.rsqrt(diagonal), 0)
    root = root if active is None else jnp.where(active, root, 0)
    matrix = matrix * root.ravel() * root.reshape(-1, 1)

    def failed(state: tuple[Array, Array]) -> Array:
        factor, jitter = state
        return jnp.isnan(factor[-1, -1]) & (jitter < 1)

    def retry(state: tuple[Array, Array]) -> tuple[Array, Array]:
        jitter = 32 * state[1]
        damped = matrix + jitter * jnp.eye(len(matrix), dtype=matrix.dtype)
        return lane_by_lane(_inverse_cholesky)(damped), jitter

    seed = jnp.asarray(2 * jnp.finfo(matrix.dtype).eps, matrix.dtype)
    inverse, jitter = while_loop(failed, retry, (jnp.full_like(matrix, jnp.nan), seed))
    return Factor(inverse * root.ravel(), jitter * diagonal, jitter)


def _inverse_cholesky(matrix: Float[Array, "size size"]) -> Float[Array, "size size"]:
    lower = lax.linalg.cholesky(matrix, symmetrize_input=False)
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    return lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True)
