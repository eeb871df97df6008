"""The loop. Each piece of its work is compiled at one place, and a fit's `Phase` says which is due.

A *trial* evaluates the objective at one new point, in one pass over X. The fit's own solver
proposes such points until it seems near the optimum, and often a ridge then proves that it is.
Otherwise an *examination* finds the Newton step. That bounds the gap, and is the next trial. On
tall data the first are *subsampled*: they read only some of the rows, and often prove enough.

Under `vmap` a lane that is due for an examination waits for the others, so that they all pay for a
Hessian together.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core.stages import is_staged, may_be, repeat_until, stage
from .._core.transforms import count_lanes, in_turn, max_over_lanes, while_loop
from .._newton import exact_penalty_bound
from .._objective import Objective, Survey
from .options import Options
from .state import Examiner, Phase, State
from .turns import Loop

_WORK_BETWEEN_PAUSES = 2e9  # Multiplications: about a second, after which Ctrl-C is heard.
_TRIALS_IN_AN_EXAMINATION = 100  # By their cost, roughly.
_WORK_OF_A_TURN = 1e5  # What even the smallest trial costs, in the same unit.


class _Carry(NamedTuple):
    state: State
    examiner: Any  # None among trials.
    turns: Any  # Left before the next pause. None if the loop cannot pause.

    @property
    def has_turns(self) -> Any:
        return self.turns is None or self.turns > 0

    def after_a_turn(self, state: State, examiner: Examiner | None = None) -> "_Carry":
        return _Carry(state, examiner, None if self.turns is None else self.turns - 1)

    def run(self, is_due: Callable[..., Array], turn: Callable[..., "_Carry"]) -> "_Carry":
        """`while_loop` packs the parts of a plain tuple apart, so all loops pack a state alike."""
        end = while_loop(lambda c: is_due(_Carry(*c)), lambda c: (*turn(_Carry(*c)),), (*self,))
        return _Carry(*end)


def iterate(
    objective: Objective, survey: Survey, options: Options, state: State, examiner: Examiner
) -> tuple[State, Examiner]:
    most_turns = None
    if is_staged():
        entries = max(leaf.size for leaf in jax.tree.leaves(objective.design))
        work = entries * state.point.variance.size * count_lanes(state.phase) + _WORK_OF_A_TURN
        most_turns = np.int32(max(_WORK_BETWEEN_PAUSES / work, 1))

    # Newton's method changes phase at every step, and a call takes as long as a small one does.
    # But a solve in the span of the rows is mostly proven with no examination.
    is_newtons = not (options.solver.proposes(objective) or objective.form.row_span)
    advance = _rounds if is_newtons and most_turns is not None else _round
    return repeat_until(
        Phase.DONE.value,
        lambda carry: carry[0].phase,
        lambda carry: advance(objective, survey, options, *carry, most_turns),
        (state, examiner),
    )


def _round(
    objective: Objective,
    survey: Survey,
    options: Options,
    s: State,
    examiner: Examiner,
    most_turns: Any,
) -> tuple[State, Examiner]:
    if may_be(s.phase, *range(Phase.CONFIRM)):
        s = trials(objective, survey, options, s, most_turns)
    if may_be(s.phase, Phase.CONFIRM):
        s = _confirm(objective, survey, options, s)
    if may_be(s.phase, Phase.EXAMINE, Phase.SEARCH):
        return _examinations(objective, survey, options, s, examiner, most_turns)
    return s, examiner


@stage
def _rounds(
    objective: Objective,
    survey: Survey,
    options: Options,
    s: State,
    examiner: Examiner,
    most_turns: Any,
) -> tuple[State, Examiner]:
    def turn(c: _Carry) -> _Carry:
        return _Carry(
            *_round(objective, survey, options, c.state, c.examiner, most_turns), c.turns - 1
        )

    def is_due(c: _Carry) -> Array:
        return max_over_lanes(c.state.phase != Phase.DONE.value) & c.has_turns

    end = _Carry(s, examiner, _in_examinations(most_turns)).run(is_due, turn)
    return end.state, end.examiner


@stage
def trials(
    objective: Objective, survey: Survey, options: Options, s: State, most_turns: Any
) -> State:
    def turn(c: _Carry) -> _Carry:
        loop = Loop.within(objective, survey, options, c.state.point.theta)
        return c.after_a_turn(loop.trial(c.state))

    def is_due(c: _Carry) -> Array:
        is_sampling = c.state.phase == Phase.SAMPLE.value
        waits = objective.form.stride > 0 and max_over_lanes(is_sampling) & ~is_sampling
        return (c.state.phase < Phase.CONFIRM.value) & jnp.logical_not(waits) & c.has_turns

    return _Carry(s, None, most_turns).run(is_due, turn).state


@stage
def _confirm(objective: Objective, survey: Survey, options: Options, s: State) -> State:
    if not Loop(objective, survey, options).must_confirm:
        return s

    def turn(s: State) -> State:
        loop = Loop(objective, survey, options)
        s = s._replace(bound=jnp.fmin(s.bound, exact_penalty_bound(loop.objective, s.point)))
        return loop.enter(s, jnp.int32(Phase.EXAMINE.value), loop.is_met(s))

    return while_loop(lambda s: s.phase == Phase.CONFIRM.value, turn, s)


@stage
def _examinations(
    objective: Objective,
    survey: Survey,
    options: Options,
    s: State,
    examiner: Examiner,
    most_turns: Any,
) -> tuple[State, Examiner]:
    def is_due(c: _Carry) -> Array:
        phase = c.state.phase
        due = (phase >= Phase.EXAMINE.value) & (phase < Phase.DONE.value) & c.has_turns
        if (subsamples := c.examiner.will_subsample(c.state)) is None:
            return due
        return due & (subsamples | ~max_over_lanes(subsamples))

    def turn(c: _Carry) -> _Carry:
        point, pending = c.state.point, c.state.pending
        loop = Loop.within(objective, survey, options, pending)
        s = c.state._replace(point=point._replace(theta=in_turn(point.theta, pending)))
        s, examiner = loop.examination(s, c.examiner, is_due(c))
        return c.after_a_turn(s if options.early_stopping else s._replace(point=point), examiner)

    end = _Carry(s, examiner, _in_examinations(most_turns)).run(is_due, turn)
    return end.state, end.examiner


def _in_examinations(trials: Any) -> Any:
    return None if trials is None else trials // _TRIALS_IN_AN_EXAMINATION + 1
