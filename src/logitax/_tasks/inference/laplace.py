"""Draws from the Laplace approximation. A large model's need no square matrix.

If a force has the covariance H, then H^-1 times it has the covariance H^-1. And H is a sum over the
rows and the penalty, so the force is a sum of independent terms. Each draw is one linear solve
(Papandreou and Yuille, 2010).
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, PRNGKeyArray

from ..._core.arrays import as_count, fixed_noise
from ..._core.control import symmetric_solve, when
from ..._core.models import Model, pack, with_encoder
from ..._core.results import ConvergenceWarning
from ..._core.stages import looping_stage
from ..._core.transforms import Static, is_traced
from ..._core.warn import warn
from ..._designs import Block
from ..._newton import LARGEST_MATRIX, curvature_at, hessian_at, multiply
from ..._objective import Objective
from ..._penalties import Theta
from .fitted import Fitted, Verdict, ask, combine, in_batches, matmul, read_bayesian_fit, report
from .information import Basis, in_the_limit, information_of, is_void, reporter, unidentified
from .levels import Pair

_ACCURACY = 1e-7  # Of a solve's squared error. Far below the noise of any number of draws.
_MOST_TO_FACTORISE = 512  # Coefficients. Past this, a few solves cost less than the matrix.
_MOST_ROUNDING = 0.5  # Of a logit. Its own deviation is two or more, and grows by 1% at most.
_SIFTINGS = 3  # Each removes most of what the last left of the curved directions.
_LEAST_PART = 1e-3  # Of a probe. A coefficient with less left is in no flat direction.


def laplace_samples(
    key: PRNGKeyArray, model: Model, X: Any, y: Any, count: int, **objective: Any
) -> Model:
    """A stack of `count` models, drawn from the Gaussian with `covariance` around `model`.

    It needs only products with `X`, so it serves models of any size. A coefficient that the
    data do not identify is NaN in every draw. Outside a trace that gives a `ConvergenceWarning`, as
    does a `model` that is not at a finite optimum.

    Args:
        key: a JAX random key.
        model: the fitted model.
        X: `(n, d)`, as given to `fit`.
        y: `(n,)` or `(n, k)`, as given to `fit`.
        count: how many to draw. It is static, and becomes the leading axis.
        **objective: as in `covariance`, but for `loss_fn`. Weights count as frequencies.
    """
    if not eqx.is_array(key):
        raise TypeError(f"`key` must be a JAX key such as `jax.random.key(0)`, not {key!r}.")
    problem = read_bayesian_fit("laplace_samples", model, X, y, objective)
    count = as_count(count, "count", 1, jnp.iinfo(jnp.int32).max // pack(model).size)
    draws, verdict = ask(_draw, problem, model, key, Static(count))
    report(verdict, problem, model, X)
    if not is_traced(draws) and verdict.at_optimum and jnp.isnan(pack(draws)).any():
        warn(
            "Some coefficients are NaN in every draw, because the data do not identify them. Drop "
            "empty and collinear columns, or fit with `l2`.",
            ConvergenceWarning,
        )
    return with_encoder(draws, model.encoder)


@looping_stage
def _draw(fitted: Fitted, key: Array, count: Static) -> tuple[Model, Verdict]:
    problem, model = fitted.problem, fitted.model
    objective, theta = fitted.objective(), fitted.theta
    # A matrix is the more accurate where a penalty links its weights.
    factorises = theta.size <= (
        _MOST_TO_FACTORISE if objective.penalty.is_diagonal else LARGEST_MATRIX
    )
    (whole, contrasts), basis = (_by_factor if factorises else _by_solves)(fitted, key, count.value)
    changes = jax.vmap(reporter(objective, theta, None))(objective.to_user(contrasts))
    if objective.loss.by_class:
        changes = jnp.where(_keeps_shift(fitted, objective), objective.to_user(whole), changes)
    unknown = unidentified(fitted, basis) | is_void(fitted)
    draws = pack(model) + changes * lax.rsqrt(problem.total_weight())
    return objective.unpack(jnp.where(unknown, jnp.nan, draws)), fitted.verdict(unknown.all())


def _keeps_shift(fitted: Fitted, objective: Objective) -> Bool[Array, " p"]:
    """The columns whose draws can hold the prior's shift of all classes beside their contrasts.

    On a timestamp that shift, which changes no probability, would round the rest away.
    """
    objective, theta = lax.stop_gradient((objective, fitted.theta))
    (penalty, frame), (center, scale) = objective.penalty_as_stated(), objective.design.frame
    precision = (penalty.stiffness(frame.to_user(theta)) + 0 * theta).sum(0)
    size = jnp.abs(center) + scale * jnp.sqrt(fitted.survey.squares)
    is_idle = objective.idle_shifts(theta)
    is_lost = ~is_idle & (jnp.finfo(size.dtype).eps * size > _MOST_ROUNDING * jnp.sqrt(precision))
    return ~(is_idle | is_lost | (objective.is_free_bias & is_lost.any()))


def _by_factor(fitted: Fitted, key: Array, count: int) -> tuple[Pair, Basis]:
    """Draws with the inverse Hessian as their covariance, and a basis with the flat directions."""
    _, theta, basis, _, inverse, _ = information_of(fitted)
    excess = inverse - jnp.diag(basis.is_used)  # Next to zero, so a series gives the square root.
    noise = matmul(jax.random.normal(key, (count, theta.size), theta.dtype), basis.rotation)
    noise += matmul(noise, excess / 2 - matmul(excess, excess) / 8)
    return (combine(noise, basis.vectors), combine(noise, basis.contrasts)), basis


def _by_solves(fitted: Fitted, key: Array, count: int) -> tuple[Pair, Basis]:
    """The same from products with X and with the penalty's Hessian alone."""
    objective, theta, problem = in_the_limit(fitted), fitted.theta, fitted.problem
    fixed, fixed_theta = lax.stop_gradient((objective, theta))
    hessian, _ = hessian_at(fixed, fitted.survey, fixed_theta)
    metric = hessian.preconditioner  # It would all but divide by a separated column's zero.
    diagonal = jnp.where(metric.diagonal > 1e-20 * fitted.survey.squares, metric.diagonal, 0)
    hessian = hessian._replace(preconditioner=metric._replace(diagonal=diagonal), by_class=None)
    curvature, l2 = curvature_at(objective, theta), objective.penalty.l2
    root = jnp.sqrt(jnp.where(l2 > 0, l2, 1))

    def solve(rhs: Theta) -> Theta:
        size = jnp.abs(rhs).sum() + 1e-30
        found = hessian.system(None).solve(rhs / size, lambda d: _ACCURACY * d, fitted.valid)
        return jnp.where(found.accurate, size * found.x, jnp.nan)

    def times(vector: Theta) -> Theta:
        return multiply(objective, theta, curvature, vector)

    def draw(key: Array) -> Pair:
        of_rows, of_ridge, *of_terms = jax.random.split(key, 2 + len(objective.penalty.smooth))
        noise = (l2 > 0) * jax.random.normal(of_ridge, theta.shape, theta.dtype)
        force = _force_of_rows(objective, theta, of_rows, problem.X.shape[0]) + root * noise
        for term, its_key in zip(objective.penalty.smooth, of_terms, strict=True):
            force += term.scatter(theta, jax.random.normal(its_key, theta.shape, theta.dtype))
        force = objective.balance(force)
        change = symmetric_solve(times, force, solve)
        # Along a shift of all classes there is only the ridge, too weak for a solve to see.
        shift = (noise - objective.balance(noise)) / root
        return objective.balance(change) + shift, objective.loss.balance(change)

    flat = _flat_directions(fixed, fitted, lambda vector: solve(hessian.times(vector)))
    basis = Basis(0 * flat, 0 * flat, jnp.zeros(len(flat), bool), flat)
    return in_batches(draw, jax.random.split(key, count), problem), basis


def _flat_directions(fixed: Objective, fitted: Fitted, recover: Callable[[Theta], Theta]) -> Array:
    """What a solve cannot `recover` of an arbitrary vector from its product with the Hessian.

    Three rounds clear away the solve's own error. It is unlikely that two vectors both miss a
    coefficient by chance.
    """
    squares, is_free = fitted.survey.squares, ~fixed.penalty.covers()
    size = jnp.where(squares > 0, jnp.sqrt(squares), 1)
    probes = is_free * fixed_noise((2, *fitted.survey.null.theta.shape), size.dtype) / size

    def sift(vector: Theta) -> Theta:
        vector = lax.fori_loop(0, _SIFTINGS, lambda _, v: v - recover(fixed.balance(v)), vector)
        vector = fixed.balance(vector)
        return jnp.where(jnp.abs(vector * size) > _LEAST_PART, vector, 0)

    needed = (is_free & ~fixed.is_free_bias).any() | fitted.separated
    return when(needed, lambda: jax.vmap(sift)(probes), jnp.zeros_like(probes))


def _force_of_rows(objective: Objective, theta: Theta, key: Array, n: int) -> Theta:
    """The loss's gradient, were the labels to scatter as the model says that they do."""
    likelihood = objective.loss.log_loss
    # Rows first, so that padding them changes no draw.
    noise = jax.random.normal(key, (n, (*likelihood.shape, 2)[0]), theta.dtype).T

    def visit(block: Block, part: tuple[Any, Array]) -> Array:
        rows, noise = part
        z = likelihood.pair_logits(rows.logits(block, theta))
        root = jnp.exp(jax.nn.log_softmax(z, axis=0) / 2) * likelihood.open_pairs(None, rows.y)
        scatter = root * (noise - root * (root * noise).sum(0))  # Its covariance is diag p - p p'.
        counted = rows.weight > 0
        return block.weighted_sum(
            counted * jnp.sqrt(rows.weight + ~counted) * likelihood.from_pairs(scatter)
        )

    return objective.design.reduce(visit, (objective.rows, objective.design.arrange(noise)))
