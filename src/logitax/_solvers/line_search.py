"""Backtracking, one trial at a time, so that no lane of a `vmap` waits for another's retries."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._objective import Objective, Point
from .._penalty import Theta
from .._survey import Survey
from .._transforms import select


class Search(NamedTuple):
    retry: Bool[Array, ""]  # Whether to try `step` before taking any new direction.
    step: Theta
    best_value: Float[Array, ""]
    best_estimate: Float[Array, ""]
    idle: Int[Array, ""]  # Trials since either improved.

    def afresh(self, condition: Bool[Array, ""]) -> "Search":
        """Forget past progress, because the estimates now come from another source."""
        return self._replace(
            best_estimate=jnp.where(condition, jnp.inf, self.best_estimate),
            idle=jnp.where(condition, 0, self.idle),
        )


def begin_search(objective: Objective, survey: Survey, start: Point) -> Search:
    """From a start far worse than no model, where curvature says little, go to no model first."""
    lost = ~(start.value < 2 * survey.entropy + 2) & (start.theta != survey.null.theta).any()
    unknown = jnp.full_like(start.value, jnp.inf)
    return Search(lost, survey.null.theta - start.theta, start.value, unknown, jnp.int32(0))


def try_step(
    objective: Objective,
    survey: Survey,
    point: Point,
    direction: Theta,
    estimate: Float[Array, ""],
    search: Search,
) -> tuple[Point, Bool[Array, ""], Search]:
    """Try `direction`, or a shorter version of the last refused step."""

    def size(theta: Theta) -> Array:
        return (jnp.abs(theta) * jnp.sqrt(survey.squares)).sum()

    # Where the loss is nearly linear, a Newton step is astronomically long.
    direction *= jnp.minimum(1, 100 * (1 + size(point.theta)) / size(direction))
    step = jnp.where(search.retry, search.step, direction)
    trial = objective.evaluate(point.theta + step)

    l1_change = objective.penalty.l1_change(point.theta, step)
    slope = (point.gradient * step).sum() + l1_change
    end_slope = (trial.gradient * step).sum() + l1_change
    # Near the optimum, rounding swamps the change in the value, but not yet the slopes.
    noise = 32 * jnp.finfo(step.dtype).eps * point.value
    change = trial.value - point.value
    change = jnp.where(jnp.abs(change) < noise, (slope + end_slope) / 2, change)
    descends = jnp.minimum(change, end_slope) < 1e-4 * jnp.minimum(slope, 0)
    moved = jnp.isfinite(trial.value) & (descends | ~jnp.isfinite(point.value))

    point = select(moved, trial, point)
    improved = (point.value < search.best_value - noise) | (estimate < 0.7 * search.best_estimate)
    retry = ~moved & (slope < -jnp.finfo(step.dtype).eps * noise) & jnp.isfinite(slope)
    shrink = jnp.clip(jnp.nan_to_num(slope / (slope - end_slope)), 0.1, 0.5)
    search = Search(
        retry,
        shrink * step,
        jnp.where(improved, point.value, search.best_value),
        jnp.where(improved, jnp.fmin(estimate, search.best_estimate), search.best_estimate),
        jnp.where(improved, 0, search.idle + ~(retry & (slope < -noise))),
    )
    return point, moved, search
