"""A cheap stand-in for the Hessian, which undoes the columns' scale, location and correlation."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._core.exact import add_to_last
from .._core.kernels import combine, project, totals
from .._objective import Objective, Point, Survey
from .._penalties import Theta

LEAST_CURVATURE = 1e-32  # Of a column's mean square. One over it is still finite in float32.


class Preconditioner(NamedTuple):
    """Treats each class alone. Once its columns are centred, the bias is independent of them."""

    center: Theta  # Zero for the bias itself, and for all columns if the bias is not free.
    data: Theta  # The diagonal of the loss's Hessian in the centred columns.
    diagonal: Theta  # The same with the penalty.
    correlation: Any

    def center_gradient(self, gradient: Theta) -> Theta:
        return gradient - self.center * gradient[..., -1:]

    def uncenter_step(self, step: Theta) -> Theta:
        return add_to_last(step, -totals(self.center * step, axis=-1)[0])

    def solve(self, gradient: Theta) -> Theta:
        centered, is_used = self.center_gradient(gradient), self.diagonal > 0
        if self.correlation is None:
            return self.uncenter_step(centered / jnp.where(is_used, self.diagonal, jnp.inf))
        spectrum, vectors = self.correlation
        root = jnp.where(is_used, lax.rsqrt(self.diagonal), 0)
        # Along each eigenvector the data's part is correlated and the penalty's is not.
        share = project(vectors * vectors, self.data * root * root)
        scaled = project(vectors, root * centered)
        scaled = combine(scaled / (share * spectrum + jnp.maximum(1 - share, 0)), vectors)
        return self.uncenter_step(root * scaled)


def from_moments(
    objective: Objective, survey: Survey, theta: Theta, variance: Float[Array, "*k"], *moments: Any
) -> Preconditioner:
    """From the mean curvature, and the columns' means and mean squares with it as the weight."""
    means, squares = moments
    center = jnp.where(objective.has_free_bias & ~objective.is_free_bias, means, 0)
    # The difference is no more accurate than some roundings of its terms.
    spread = jnp.maximum(squares - center * center, 16 * jnp.finfo(means.dtype).eps * squares)
    data = jnp.maximum(variance[..., None] * spread, LEAST_CURVATURE * survey.squares)
    diagonal = data + objective.penalty.stiffness(theta)
    return Preconditioner(center, data, diagonal, survey.correlation)


def assuming_even_curvature(objective: Objective, survey: Survey, point: Point) -> Preconditioner:
    """Needs no pass over X: takes the columns' spread to be the same wherever the curvature is."""
    means, squares = survey.means, survey.squares
    if point.moments is not None:
        local = point.moments / jnp.maximum(point.variance, LEAST_CURVATURE)[..., None]
        means, squares = local, squares - means * means + local * local
    return from_moments(objective, survey, point.theta, point.variance, means, squares)
