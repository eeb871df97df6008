"""Heuristics that end a fit before its optimum."""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from .._core.arrays import as_count, as_scalar
from .._core.control import select
from .._core.exact import add_to_last
from .._objective import Objective, Point, Problem, Score
from .coefficients import ABSENT_LOGIT

_LONGEST_WINDOW = 10**7  # Its losses are kept.


class EarlyStopping(eqx.Module):
    @property
    def closes_over_values(self) -> bool:
        return False

    @abc.abstractmethod
    def settings(self) -> dict[str, Any]:
        """The traced scalars, by name. None of them may be negative."""

    @abc.abstractmethod
    def init(self, objective: Objective, start: Point) -> tuple[Any, Bool[Array, ""]]:
        """The rule's state, and whether its data are valid."""

    @abc.abstractmethod
    def update(self, objective: Objective, point: Point, state: Any) -> tuple[Any, Bool[Array, ""]]:
        """The state after an update, and whether to stop."""

    def best_iterate(self, state: Any) -> Point | None:
        """The iterate to return; None for the last."""
        return None


class Plateau(EarlyStopping):
    """Stop when the objective has changed by less than `tol` across the latest `window` updates.

    It is checked after update `i`, counted from 0, if `i > window` and `i % every == 0`.
    `tol` is a scalar and may be traced.
    """

    tol: Float[ArrayLike, ""]
    window: int = eqx.field(static=True)
    every: int = eqx.field(static=True)

    def __init__(self, tol: Any, *, window: int = 20, every: int = 1):
        self.tol = as_scalar(tol, "tol")
        self.window = as_count(window, "window", 2, _LONGEST_WINDOW)
        self.every = as_count(every, "every", 1)

    def settings(self) -> dict[str, Any]:
        return {"Plateau's tol": self.tol}

    def init(self, objective: Objective, start: Point) -> tuple[Any, Array]:
        return (jnp.int32(0), jnp.full(self.window, start.value)), jnp.bool_(True)

    def update(self, objective: Objective, point: Point, state: Any) -> tuple[Any, Array]:
        i, latest = state
        flat = jnp.abs(latest[1] - point.value) < self.tol
        state = i + 1, jnp.append(latest[1:], point.value)
        return state, flat & (i > self.window) & (i % self.every == 0)


class _Record(NamedTuple):
    best: Point
    best_loss: Float[Array, ""]
    to_beat: Float[Array, ""]
    waited: Int[Array, ""]


class HeldOut(EarlyStopping):
    """The rule of the public `Validation`, with its rows read into an unpenalised problem."""

    problem: Problem
    min_delta: Float[ArrayLike, ""]
    patience: int = eqx.field(static=True)
    score: Score = eqx.field(static=True)

    @property
    def closes_over_values(self) -> bool:
        return self.score.is_users

    def settings(self) -> dict[str, Any]:
        return {"min_delta": self.min_delta}

    def init(self, objective: Objective, start: Point) -> tuple[_Record, Array]:
        loss = self._loss(objective, start)
        return _Record(start, loss, loss, jnp.int32(0)), ~jnp.isnan(loss)

    def update(self, objective: Objective, point: Point, state: _Record) -> tuple[_Record, Array]:
        loss = self._loss(objective, point)
        best, best_loss = select(
            loss <= state.best_loss, (point, loss), (state.best, state.best_loss)
        )
        progressed = loss < state.to_beat - self.min_delta
        waited = jnp.where(progressed, 0, state.waited + 1)
        record = _Record(best, best_loss, jnp.where(progressed, loss, state.to_beat), waited)
        return record, waited >= self.patience

    def best_iterate(self, state: _Record) -> Point:
        return state.best

    def _loss(self, objective: Objective, point: Point) -> Array:
        problem = self.problem.judged_by(objective.loss)
        # A score that sees only the model must find the classes with no rows ruled out.
        is_absent = 1 - objective.loss.without_absent(jnp.ones_like(point.variance))
        coefficients = add_to_last(objective.to_user(point.theta), ABSENT_LOGIT * is_absent)
        return self.score(objective.unpack(coefficients), problem, objective.design.axis_name)
