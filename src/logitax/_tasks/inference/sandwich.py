"""The meat of the sandwich estimator: the variance of the gradient, from independent units."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ..._core.exact import accurate_sum, sum_by_group
from ..._core.kernels import eigh
from ..._core.tolerances import tolerances
from ..._designs import Block
from ..._objective import Objective, Problem, Rows
from ..._penalties import Theta
from .fitted import combine, in_batches
from .information import Basis, gram


class Units(eqx.Module):
    """What is independent: `clusters`, or else sampled rows, or else each of a row's repeats."""

    clusters: Any
    are_sampled: bool = eqx.field(static=True)


def _by_row(per_logit: Array) -> Float[Array, " rows"]:
    return per_logit.reshape(-1, per_logit.shape[-1]).sum(0)


class Meat:
    """The scores are those at the exact optimum, one Newton step from a `stationary` model.

    The model's own differ from them by little, but by more than a true variance of zero.
    """

    def __init__(
        self,
        problem: Problem,
        objective: Objective,
        theta: Theta,
        basis: Basis,
        units: Units,
        stationary: Bool[Array, ""],
    ):
        self.problem, self.objective, self.theta, self.units = problem, objective, theta, units
        fixed, fixed_theta = lax.stop_gradient((objective, theta))

        def slope_along(vector: Theta) -> Array:  # A plain sum would drift on rows sorted by label.
            def visit(block: Block, rows: Rows) -> tuple[tuple[()], Array]:
                residual = fixed.loss.residual(rows.logits(block, fixed_theta), rows.y)
                return (), rows.weight * _by_row(residual * block.times(vector))

            return accurate_sum(fixed.design.restore(fixed.design.scan(visit, fixed.rows)[1]))

        basis = lax.stop_gradient(basis)
        slopes = in_batches(slope_along, basis.contrasts, problem)
        slopes += (basis.vectors * fixed.penalty.slope(fixed_theta)).reshape(len(slopes), -1).sum(1)
        step = jnp.where(stationary & (not problem.firth), -combine(slopes, basis.contrasts), 0)

        def visit(block: Block, rows: Rows) -> tuple[tuple[Array, Array], Array]:
            loss, z, dz = objective.loss, rows.logits(block, theta), block.times(step)
            residual = loss.residual(z, rows.y) + loss.curve(loss.curvature(z, rows.y), rows.y, dz)
            curvature = rows.weight * lax.stop_gradient(loss).terms(lax.stop_gradient(z), rows.y)[2]
            return (block.squared().weighted_sum(curvature), (curvature * dz**4).sum()), residual

        sums, self.residuals = objective.design.scan(visit, objective.rows)
        self.diagonal, self.remainder = lax.stop_gradient(sums)

    def in_basis(self, basis: Basis) -> Float[Array, "q q"]:
        return gram(self._times, basis.contrasts, self.problem)

    def principal_axes(self, basis: Basis) -> Basis:
        """The basis turned to make the meat diagonal, so that a small variance keeps its digits."""
        meat = lax.stop_gradient(self.in_basis(basis))
        meat = jnp.nan_to_num(meat / jnp.trace(meat)) - jnp.diag(~basis.is_used)
        turn, order = eigh(meat)[1].T, jnp.argsort(basis.is_used)  # Flat ones come first in both.
        turn *= basis.is_used[order, None]
        vectors, contrasts = combine(turn, basis.vectors), combine(turn, basis.contrasts)
        return basis._replace(
            vectors=vectors,
            contrasts=contrasts,
            is_used=basis.is_used[order],
            flat=basis.flat[order],
            rotation=None,
        )

    def rounding(self, basis: Basis, data: Float[Array, " q"]) -> Float[Array, " q"]:
        """The meat that rounding alone could give along each vector, whose curvature is `data`."""
        objective, theta, basis, data = lax.stop_gradient((self.objective, self.theta, basis, data))
        weight, clusters = objective.design.restore(objective.rows.weight), self.units.clusters
        apart = together = (weight * weight).sum()
        if clusters is not None:
            together = (jax.ops.segment_sum(weight, clusters, len(weight)) ** 2).sum()
        elif not self.units.are_sampled:
            apart = together = 1 / lax.stop_gradient(self.problem).total_weight()
        # A score is a residual times a change of logit. Each is off by eps times its terms, which
        # differs from row to row, and by eps times itself, which a cluster's rows may share.
        terms = (basis.contrasts**2 * self.diagonal).reshape(len(data), -1).sum(1)
        terms += data * (theta**2 * self.diagonal).sum()
        # Among few units, noise also changes a variance to first order, by its product with that.
        margin = (1 + 100 * together) * tolerances(theta.dtype).eps ** 2
        noise = margin * (apart * terms + 4 * together * data)
        return noise + data * self.remainder / 4  # Cauchy and Schwarz, on the step's second order.

    def _times(self, vector: Theta) -> Theta:
        design, weight = self.objective.design, self.objective.rows.weight

        def score(block: Block, residual: Array) -> tuple[tuple[()], Array]:
            return (), _by_row(residual * block.times(vector))

        scores = design.scan(score, self.residuals)[1]
        if (clusters := self.units.clusters) is not None:
            sums = sum_by_group(design.restore(weight * scores), clusters, len(clusters))
            scores = design.arrange(sums[clusters])
        else:
            scores *= weight if self.units.are_sampled else 1 / self.problem.total_weight()
        parts = weight * scores, self.residuals
        return design.reduce(lambda block, part: block.weighted_sum(part[0] * part[1]), parts)
