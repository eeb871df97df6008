"""Judging a model on held-out rows. Lower is always better."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core.devices import AxisName
from .._core.models import Model
from .._likelihoods import Likelihood, Logits, log_odds
from .problem import Problem


class Score(NamedTuple):
    """`function(model, problem, axis_name)` is NaN on invalid rows. `is_users` if they wrote it."""

    function: Callable[[Model, Problem, AxisName], Float[Array, ""]]
    is_users: bool = False

    def __call__(self, model: Model, problem: Problem, axis_name: AxisName) -> Float[Array, ""]:
        return self.function(model, problem, axis_name)


def _mean_of(measure: Callable[[Likelihood, Logits, Array], Array]) -> Score:
    def score(model: Model, problem: Problem, axis_name: AxisName) -> Array:
        return problem.mean(functools.partial(measure, problem.likelihood), model, axis_name)

    return Score(score)


def _probabilities(likelihood: Likelihood, z: Logits) -> Float[Array, "classes rows"]:
    p = likelihood.log_loss.probabilities(z)
    return p if likelihood.shape else jnp.stack([likelihood.log_loss.probabilities(-z), p])


def _error(likelihood: Likelihood, z: Logits, y: Array) -> Array:
    return (likelihood.log_loss.targets(y) * (1 - likelihood.log_loss.guesses(z))).sum(0)


def _brier(likelihood: Likelihood, z: Logits, y: Array) -> Array:
    """For labels that are proportions, the mean over the outcomes. Two classes count once."""
    targets, p = likelihood.log_loss.targets(y), _probabilities(likelihood, z)
    return (targets * (1 - p) ** 2 + (1 - targets) * p**2).sum(0) / (2 if len(p) == 2 else 1)


def _one_minus_auc(model: Model, problem: Problem, axis_name: AxisName) -> Array:
    """One class against the rest, averaged over the classes that have rows on both sides."""
    if axis_name is not None:
        raise ValueError(
            "`score='auc'` ranks all rows, and `axis_name` shows it one device's. Use another "
            "score, or pass row-sharded arrays without `axis_name`."
        )
    z, y, weight, valid = problem.logits(model, None)
    targets = problem.likelihood.log_loss.targets(y)
    ranks, targets = (log_odds(z), targets) if z.ndim == 2 else (z[None], targets[1:])
    wrong, pairs = jax.vmap(_misordered)(ranks, weight * targets, weight * (1 - targets))
    shares = jnp.where(pairs > 0, wrong / jnp.where(pairs > 0, pairs, 1), 0)
    return jnp.where(valid, shares.sum() / (pairs > 0).sum(), jnp.nan)


def _misordered(rank: Array, positive: Array, negative: Array) -> tuple[Array, Array]:
    """The weight of the pairs whose negative ranks higher, ties counting half, and of all pairs."""
    order = jnp.argsort(rank)
    rank, below = rank[order], jnp.pad(jnp.cumsum(positive[order]), (1, 0))
    beaten = sum(below[jnp.searchsorted(rank, rank, side)] for side in ("left", "right")) / 2
    return (negative[order] * beaten).sum(), positive.sum() * negative.sum()


OWN_LOSS = Score(lambda model, problem, axis_name: problem.mean_loss(model, axis_name))
SCORES = {
    "auc": Score(_one_minus_auc),
    "brier": _mean_of(_brier),
    "error": _mean_of(_error),
    "log_loss": _mean_of(lambda likelihood, z, y: likelihood.log_loss.loss(z, y)),
}
