"""The loop. Each piece of its work is compiled at one place, and a fit's `Phase` says which is due.

A *trial* evaluates the objective at one new point, in one pass over X. The fit's own solver
proposes such points until it seems near the optimum, and often a ridge then proves that it is.
Otherwise an *examination* finds the Newton step. That bounds the gap, and is the next trial. On
tall data the first are *subsampled*: they read only some of the rows, and often prove enough.

Under `vmap` a lane that is due for an examination waits for the others, so that they are all
examined together.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core.control import select, while_loop
from .._core.kernels import in_turn
from .._core.stages import is_staged, looping_stage, may_be, repeat_until
from .._core.transforms import count_lanes, max_over_lanes
from .._newton import exact_penalty_bound
from .._objective import Objective, Survey
from .examination import examination
from .options import Options
from .phases import Loop
from .state import Examiner, Phase, State
from .trial import trial

_WORK_BETWEEN_PAUSES = 2e9  # Multiplications: about a second, after which Ctrl-C is heard.
_TRIALS_IN_AN_EXAMINATION = 100  # By their cost, roughly.
_WORK_OF_A_TURN = 1e5  # What even the smallest trial costs, in the same unit.


class _Carry(NamedTuple):
    state: State
    examiner: Any = None  # Trials need none.
    allowance: Any = None  # Of trials before the next pause. None if the loop cannot pause.

    @property
    def may_go_on(self) -> Any:
        return self.allowance is None or self.allowance > 0

    def after(self, trials: int, state: State, examiner: Examiner | None = None) -> "_Carry":
        return _Carry(state, examiner, None if self.allowance is None else self.allowance - trials)


def iterate(
    objective: Objective, survey: Survey, options: Options, state: State, examiner: Examiner
) -> tuple[State, Examiner]:
    allowance = None
    if is_staged():
        entries = max(leaf.size for leaf in jax.tree.leaves(objective.design))
        work = entries * state.point.variance.size * count_lanes(state.phase) + _WORK_OF_A_TURN
        allowance = np.int32(max(_WORK_BETWEEN_PAUSES / work, 1))

    # Newton's method changes phase at every step, and a call takes as long as a small one does.
    # But a solve in the span of the rows is mostly proven with no examination.
    is_newtons = not (options.solver.proposes(objective) or objective.form.row_span)
    advance = _rounds if is_newtons and allowance is not None else _round
    return repeat_until(
        Phase.DONE.value,
        lambda carry: carry[0].phase,
        lambda carry: advance(objective, survey, options, *carry, allowance),
        (state, examiner),
    )


def _round(
    objective: Objective,
    survey: Survey,
    options: Options,
    s: State,
    examiner: Examiner,
    allowance: Any,
) -> tuple[State, Examiner]:
    if may_be(s.phase, *range(Phase.CONFIRM)):
        s = trials(objective, survey, options, s, allowance)
    if may_be(s.phase, Phase.CONFIRM):
        s = _confirm(objective, survey, options, s)
    if may_be(s.phase, Phase.EXAMINE, Phase.SEARCH):
        return _examinations(objective, survey, options, s, examiner, allowance)
    return s, examiner


@looping_stage
def _rounds(
    objective: Objective,
    survey: Survey,
    options: Options,
    s: State,
    examiner: Examiner,
    allowance: Any,
) -> tuple[State, Examiner]:
    def is_due(c: _Carry) -> Array:
        return max_over_lanes(c.state.phase != Phase.DONE.value) & c.may_go_on

    def turn(c: _Carry) -> _Carry:
        turned = _round(objective, survey, options, c.state, c.examiner, allowance)
        return c.after(_TRIALS_IN_AN_EXAMINATION, *turned)

    end = while_loop(is_due, turn, _Carry(s, examiner, allowance))
    return end.state, end.examiner


@looping_stage
def trials(
    objective: Objective, survey: Survey, options: Options, s: State, allowance: Any
) -> State:
    def is_due(c: _Carry) -> Array:
        is_sampling = c.state.phase == Phase.SAMPLE.value
        waits = objective.form.stride > 0 and max_over_lanes(is_sampling) & ~is_sampling
        return (c.state.phase < Phase.CONFIRM.value) & jnp.logical_not(waits) & c.may_go_on

    def turn(c: _Carry) -> _Carry:
        loop = Loop.within(objective, survey, options, c.state.point.theta)
        return c.after(1, trial(loop, c.state))

    return while_loop(is_due, turn, _Carry(s, None, allowance)).state


@looping_stage
def _confirm(objective: Objective, survey: Survey, options: Options, s: State) -> State:
    loop = Loop(objective, survey, options)
    if not loop.must_confirm:
        return s

    new = s._replace(bound=jnp.fmin(s.bound, exact_penalty_bound(objective, survey, s.point)))
    new = loop.enter(new, jnp.int32(Phase.EXAMINE.value), loop.is_met(new))
    return select(s.phase == Phase.CONFIRM.value, new, s)


@looping_stage
def _examinations(
    objective: Objective,
    survey: Survey,
    options: Options,
    s: State,
    examiner: Examiner,
    allowance: Any,
) -> tuple[State, Examiner]:
    def is_due(c: _Carry) -> Array:
        phase = c.state.phase
        due = (phase >= Phase.EXAMINE.value) & (phase < Phase.DONE.value) & c.may_go_on
        if (subsamples := c.examiner.will_subsample(c.state)) is None:
            return due
        return due & (subsamples | ~max_over_lanes(subsamples))

    def turn(c: _Carry) -> _Carry:
        point, pending = c.state.point, c.state.pending
        loop = Loop.within(objective, survey, options, pending)
        s = c.state._replace(point=point._replace(theta=in_turn(point.theta, pending)))
        s, examiner = examination(loop, s, c.examiner, is_due(c))
        s = s if options.early_stopping else s._replace(point=point)
        return c.after(_TRIALS_IN_AN_EXAMINATION, s, examiner)

    end = while_loop(is_due, turn, _Carry(s, examiner, allowance))
    return end.state, end.examiner
