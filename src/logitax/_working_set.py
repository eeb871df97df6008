"""Solving a wide L1 problem through the few columns that are nonzero or about to be."""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ._design import Block
from ._loop import Options, minimise
from ._objective import Objective, Point, Rows
from ._penalty import Theta
from ._result import Status
from ._solvers import AnySizeNewton, MatrixFreeNewton, NewtonOffer, Solver, Step
from ._solvers.line_search import Search
from ._survey import Survey
from ._transforms import select, when


def wants_working_sets(objective: Objective, options: Options) -> bool:
    """They stand in for the default L1 solver if the design is wide."""
    wide = objective.design.working_set_size is not None
    return wide and isinstance(options.solver, AnySizeNewton)


def with_working_sets(options: Options, guess: Theta) -> Options:
    inner = Options(
        MatrixFreeNewton(),
        options.tol,
        early_stopping=None,
        max_steps=100,
        history=False,
        progress=False,
        axis_name=options.axis_name,
    )
    return dataclasses.replace(options, solver=WorkingSets(inner, guess))


class _State(NamedTuple):
    search: Search
    guess: Theta  # Where the next inner loop starts.
    gave_up: Bool[Array, ""]


class WorkingSets(Solver):
    """Each step runs the loop on a few columns. Where they are too few, it is a Newton step."""

    inner: Options
    guess: Theta  # At the solution. It is zero wherever the start is.

    def init(self, objective: Objective, survey: Survey, start: Point) -> _State:
        return _State(
            self.inner.solver.init(objective, survey, start), self.guess, jnp.bool_(False)
        )

    def step(
        self, objective: Objective, survey: Survey, point: Point, newton: NewtonOffer, state: _State
    ) -> Step:
        columns = _most_urgent(objective, point)
        tried = ~newton.available & _has_room(objective, point)
        narrow, narrow_survey = _narrow(objective, survey, columns)
        start = narrow.evaluate(state.guess[..., columns])
        found = minimise(narrow, narrow_survey, start, self.inner, tried)
        target = jnp.zeros_like(point.theta).at[..., columns].set(found.point.theta)
        direction = jnp.where(tried, target - point.theta, 0)
        own = NewtonOffer(tried, direction, point.value - found.point.value)
        offer = select(newton.available, newton, own)
        focused = _Focused(**vars(objective), narrow=narrow, columns=columns)
        step = self.inner.solver.step(focused, survey, point, offer, state.search)

        # What was proven of these columns holds for all, if no other wants to leave zero.
        rounding = 4 * jnp.finfo(target.dtype).eps * (jnp.abs(target) + jnp.abs(point.theta))
        arrived = (jnp.abs(step.point.theta - target) <= rounding).all()
        solved = arrived & (found.status == Status.CONVERGED.value)
        complete = (_urge(objective, step.point).at[columns].set(0) <= 1).all()
        bound = jnp.where(solved & complete, found.optimality * found.point.value, jnp.inf)

        gave_up = state.gave_up | (tried & ~(solved & ~complete & step.moved))
        return step._replace(
            state=_State(step.state, step.point.theta, gave_up),
            estimate=jnp.where(newton.available, step.estimate, bound),
            wants_newton=gave_up | ~_has_room(objective, step.point),
            bound=bound,
        )


class _Focused(Objective):
    """The whole objective. Its logits come from the working set alone, when they can."""

    narrow: Objective
    columns: Int[Array, " size"]

    def evaluate(self, theta: Theta) -> Point:
        strays = theta.at[..., self.columns].set(0).any()
        z = _logits(self.narrow, theta[..., self.columns])
        z = when(strays, lambda: _logits(self, theta), z)
        sums = self.design.reduce(lambda block, part: self.loss_terms(block, *part), (self.rows, z))
        return Point(theta, *sums).with_penalty(self.penalty)


def _logits(objective: Objective, theta: Theta) -> Array:
    def visit(block: Block, rows: Rows) -> tuple[tuple[()], Array]:
        return (), rows.logits(block, theta)

    return objective.design.scan(visit, objective.rows)[1]


def _has_room(objective: Objective, point: Point) -> Bool[Array, ""]:
    return jnp.isinf(_urge(objective, point)).sum() <= 0.9 * _size(objective)


def _most_urgent(objective: Objective, point: Point) -> Int[Array, " size"]:
    """They end with the design's last column, which may be the bias."""
    urge = _urge(objective, point)[:-1].astype(jnp.float32)
    return jnp.append(lax.top_k(urge, _size(objective) - 1)[1], len(urge))


def _size(objective: Objective) -> int:
    return objective.design.working_set_size or 0


def _urge(objective: Objective, point: Point) -> Float[Array, " p"]:
    """Each column's gradient over its L1 penalty; infinite if L1 does not hold it at zero."""
    l1, active = objective.penalty.l1, objective.penalty.active(point.theta)
    assert l1 is not None and active is not None
    urge = jnp.where(active, jnp.inf, jnp.abs(point.gradient) / l1)
    return urge.reshape(-1, len(l1)).max(0)


def _narrow(objective: Objective, survey: Survey, columns: Array) -> tuple[Objective, Survey]:
    def take(leaf: Array) -> Array:
        return leaf[..., columns]

    parts = objective.design.narrow(columns), jax.tree.map(take, objective.penalty)
    null = survey.null._replace(theta=take(survey.null.theta))
    return (
        eqx.tree_at(lambda objective: (objective.design, objective.penalty), objective, parts),
        survey._replace(
            means=take(survey.means), squares=take(survey.squares), correlation=None, null=null
        ),
    )
