"""The Hessian of the loss and the penalty's smooth part at one point, as an operator."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._core.control import when
from .._core.kernels import contract, identity, project, totals, unfused
from .._core.tolerances import tolerances
from .._designs import Block
from .._likelihoods import Likelihood
from .._objective import Objective, Rows, Survey
from .._penalties import Mask, Theta
from .linear import System, damped_inverse
from .preconditioner import Preconditioner, from_moments

LARGEST_MATRIX = 8192  # Coefficients, for anything that was asked to form a square matrix of them.
SHIFT_SHARE = 1 / 1024  # Of the damping, what a shift of all classes gets beside a smooth term.
_MOST_DRIFT = 0.03  # Of a column's curvature. With more, a kept matrix guides to the wrong face.


def check_matrix_size(size: int, asker: str, alternative: str) -> None:
    if size > LARGEST_MATRIX:
        raise ValueError(
            f"{asker} needs a {size:,} x {size:,} matrix; the limit is {LARGEST_MATRIX:,} "
            f"coefficients. {alternative}"
        )


def curvature_at(objective: Objective, theta: Theta) -> Any:
    """What `multiply` needs for each row. Both can be differentiated."""

    def visit(block: Block, rows: Rows) -> tuple[tuple[()], Any]:
        return (), objective.loss.curvature(rows.logits(block, theta), rows.y)

    return objective.design.scan(visit, objective.rows)[1]


def multiply(objective: Objective, theta: Theta, curvature: Any, vector: Theta) -> Theta:
    """The Hessian at `theta` times `vector`, in one pass over X."""
    return multiply_loss(objective, curvature, vector) + objective.penalty.curve(theta, vector)


def multiply_loss(objective: Objective, curvature: Any, vector: Theta) -> Theta:
    def visit(block: Block, part: tuple[Array, Any, Any]) -> Array:
        weight, y, curvature = part
        return block.weighted_sum(weight * objective.loss.curve(curvature, y, block.times(vector)))

    return objective.design.reduce(visit, (objective.rows.weight, objective.rows.y, curvature))


def inner_products(a: Array, b: Array) -> Float[Array, "q q"]:
    """Of two stacks of arrays."""
    return contract("an,bn->ab", a.reshape(len(a), -1), b.reshape(len(b), -1))


def loss_matrix(
    loss: Likelihood, weight: Array, curvature: Any, changes: Array
) -> Float[Array, "q q"]:
    """A block's Hessian along a stack of `changes`, which are contrasts of its logits."""
    weighed = weight * loss.weigh(curvature, changes)
    return inner_products(unfused(weighed) if loss.shape else weighed, changes)


def penalty_in(
    objective: Objective, theta: Theta, basis: Array, ridge: Any = 0
) -> Float[Array, "q q"]:
    """The penalty's Hessian, plus a diagonal `ridge`, along a stack of directions."""
    return inner_products(
        jax.vmap(objective.penalty.curve, (None, 0))(theta, basis) + ridge * basis, basis
    )


class KeptMatrix(NamedTuple):
    """The loss's Hessian at an earlier point, and its diagonal there in the centred columns."""

    matrix: Float[Array, "size size"]
    diagonal: Theta


class Hessian(NamedTuple):
    """
    Attributes:
        matrix: None unless it was asked for. Forming it squares X's condition number, which hides
            nearly collinear columns, so it only guides a solve.
        damping: solves add this many times the diagonal, so that rounding in the gradient along
            exactly collinear columns cannot make a long step.
        by_class: None, or that matrix's block for each class, which guides a solve in its place.
            A class is in doubt on rows of its own, whose correlations may be far from all rows'.
        blur: None, or a diagonal that is added so that no rounding makes a step's model concave.
    """

    objective: Objective
    theta: Theta
    curvature: Any
    diagonal: Theta
    preconditioner: Preconditioner
    matrix: Float[Array, "size size"] | None
    damping: Any
    by_class: Float[Array, "k p p"] | None = None
    blur: Theta | None = None

    def times(self, vector: Theta) -> Theta:
        product = multiply(self.objective, self.theta, self.curvature, vector)
        return product if self.blur is None else product + self.blur * vector

    def kept_convex(self) -> "Hessian":
        if (blur := self.objective.penalty.blur(self.theta, for_a_step=True)) is None:
            return self
        matrix = None if self.matrix is None else self.matrix + jnp.diag(blur.ravel())
        return self._replace(matrix=matrix, blur=blur)

    def guided_by(self, kept: KeptMatrix) -> tuple["Hessian", KeptMatrix]:
        """With a multiple of the kept matrix, which is formed anew once no multiple is near.

        Only for solves that take no number from the matrix, but use it as a preconditioner.
        """
        objective, diagonal = self.objective, self.preconditioner.data

        def visit(block: Block, part: tuple[Rows, Any]) -> Array:
            return _whole_loss_matrix(objective, self.theta, block, *part)

        def form() -> KeptMatrix:
            return KeptMatrix(
                objective.design.reduce(visit, (objective.rows, self.curvature)), diagonal
            )

        def growth() -> Array:
            now, then = totals(diagonal, kept.diagonal)
            return jnp.where(then > 0, now / then, 1)

        drift = jnp.abs(growth() * kept.diagonal - diagonal)
        is_near = (drift <= _MOST_DRIFT * diagonal).all() & (jnp.abs(growth() - 1) <= _MOST_DRIFT)
        kept = when(~is_near, form, kept)
        matrix = growth() * kept.matrix + _penalty_matrix(objective, self.theta)
        return self._replace(matrix=matrix), kept

    def least_share(self) -> Any:
        """Of the preconditioner's curvature, what is left where terms that link weights cancel."""
        linking = [t.stiffness(self.theta) for t in self.objective.penalty.smooth if t.links]
        if not linking:
            return 1.0
        loss, whole = self.objective.loss, self.preconditioner.diagonal
        whole = loss.without_absent(whole) if loss.by_class else whole
        shares = jnp.where(whole > 0, 1 - sum(linking) / whole, 1)
        return jnp.maximum(shares.min(), tolerances(whole.dtype).eps)

    def times_roughly(self, vector: Theta) -> Theta:
        if self.matrix is None:
            return self.times(vector)
        return project(self.matrix, vector.ravel()).reshape(vector.shape)

    def times_damped(self, vector: Theta) -> Theta:
        return self.times(vector) + self.damp(vector)

    def damp(self, vector: Theta) -> Theta:
        floor, loss = self.damping * self.diagonal, self.objective.loss
        if not (self.objective.penalty.smooth and loss.by_class):
            return floor * vector
        # The solve must then find the shift of all classes, along which the loss adds no rounding.
        # A class that the penalty holds stiffly marks that shift, so that it damps no other.
        hold = self.objective.penalty.stiffness(self.theta) + self.preconditioner.data.mean(0)
        hold = jnp.broadcast_to(hold, vector.shape)
        of_contrasts = loss.shift_free(floor * loss.balance_by(vector, hold), hold)
        return of_contrasts + SHIFT_SHARE * floor * vector

    def system(self, active: Mask) -> System:
        """For the `active` coefficients. Its products go through X, and its residual is of all."""
        is_long = self.matrix is None and self.objective.penalty.is_smooth
        return System(self.times_damped, self.inverse(active), is_long)

    def inverse(self, active: Mask) -> Callable[[Theta], Theta]:
        """Roughly, on the `active` coefficients: the best preconditioner at hand."""

        def restrict(vector: Array) -> Array:
            return vector if active is None else jnp.where(active, vector, 0)

        inverse, guide = self.preconditioner.solve, self.matrix
        if (guide := self.by_class if guide is None else guide) is not None:
            inverse = damped_inverse(guide, restrict(self.diagonal))
        return lambda residual: restrict(inverse(restrict(residual)))

    def shift_free(self, gradient: Theta, theta: Theta) -> Theta:
        """The model's `gradient` at `theta`, less the rounding along a shift of all classes.

        A solve would magnify that. A class with little curvature is precise, so it is left alone.
        """
        loss, penalty = self.objective.loss, self.objective.penalty
        if not loss.by_class:
            return gradient
        own = penalty.smooth_gradient(self.theta) + penalty.curve(self.theta, theta - self.theta)
        return loss.shift_free(gradient - own, self.diagonal) + own


def hessian_at(
    objective: Objective, survey: Survey, theta: Theta, matrix: bool = False, damping: Any = None
) -> tuple[Hessian, Theta | None]:
    """Also the gradient, if the objective may be the barrier, which nothing else evaluates."""
    loss = objective.loss

    def visit(block: Block, rows: Rows) -> tuple[tuple, Any]:
        _, residual, variance, curvature = loss.terms(rows.logits(block, theta), rows.y)
        weighted, gradient = rows.weight * variance, None
        gram = _whole_loss_matrix(objective, theta, block, rows, curvature) if matrix else None
        by_class = lax.map(block.gram, weighted) if objective.form.by_class else None
        if loss.is_barrier is not None:
            gradient = block.weighted_sum(rows.weight * residual)
        moments = block.weighted_sum(weighted), block.squared().weighted_sum(weighted)
        mean = None if objective.use_bias else block.total(loss.pooled(variance), rows.weight)
        return (mean, *moments, gram, by_class, gradient), curvature

    (variance, sums, squares, gram, by_class, gradient), curvature = objective.design.scan(
        visit, objective.rows
    )
    variance = sums[..., -1] if objective.use_bias else variance
    each = 1 / jnp.where(variance > 0, variance, 1)[..., None]
    metric = from_moments(objective, survey, theta, variance, sums * each, squares * each)
    diagonal = jnp.maximum(squares - metric.data, 0) + metric.diagonal
    gram = None if gram is None else gram + _penalty_matrix(objective, theta)
    if by_class is not None:
        by_class += objective.penalty.stiffness(theta)[..., None] * identity(theta.shape[-1])
    damping = tolerances(theta.dtype).derivative_damping if damping is None else damping
    return Hessian(objective, theta, curvature, diagonal, metric, gram, damping, by_class), gradient


def _whole_loss_matrix(
    objective: Objective, theta: Theta, block: Block, rows: Rows, curvature: Any
) -> Float[Array, "size size"]:
    loss = objective.loss
    if not loss.shape:
        return block.gram(rows.weight * curvature)
    changes = loss.contrast(curvature, rows.y, block.times(_units(theta)))
    return loss_matrix(loss, rows.weight, curvature, changes)


def _penalty_matrix(objective: Objective, theta: Theta) -> Float[Array, "size size"]:
    if objective.penalty.smooth:
        return penalty_in(objective, theta, _units(theta))
    return jnp.diag(jnp.broadcast_to(objective.penalty.l2, theta.shape).ravel())


def _units(theta: Theta) -> Float[Array, "size *shape"]:
    return jnp.eye(theta.size, dtype=theta.dtype).reshape(-1, *theta.shape)
