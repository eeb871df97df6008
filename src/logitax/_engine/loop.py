"""The loop. Each piece of its work is compiled at one place, and a fit's `Phase` says which is due.

A *trial* evaluates the objective at one new point, in one pass over X. The fit's own solver
proposes such points until it seems near the optimum, and often a ridge then proves that it is.
Otherwise an *examination* finds the Newton step. That bounds the gap, and is the next trial. On
tall data the first are *subsampled*: they read only some of the rows, and often prove enough.

Under `vmap` a lane that is due for an examination waits for the others, so that they all pay for a
Hessian together.
"""

from typing import Any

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


def iterate(
    objective: Objective, survey: Survey, options: Options, state: State, examiner: Examiner
) -> tuple[State, Examiner]:
    most_turns = None
    if is_staged():
        work = (
            max(leaf.size for leaf in jax.tree.leaves(objective.design)) * state.point.variance.size
        )
        most_turns = np.int32(
            max(_WORK_BETWEEN_PAUSES / (work * count_lanes(state.phase) + 1e5), 1)
        )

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
    def turn(carry: tuple[State, Examiner, Any]) -> tuple[State, Examiner, Any]:
        return *_round(objective, survey, options, *carry[:2], most_turns), carry[2] - 1

    def is_due(carry: tuple[State, Examiner, Any]) -> Array:
        return max_over_lanes(carry[0].phase != Phase.DONE.value) & (carry[2] > 0)

    return while_loop(is_due, turn, (s, examiner, most_turns // _TRIALS_IN_AN_EXAMINATION + 1))[:2]


@stage
def trials(
    objective: Objective, survey: Survey, options: Options, s: State, most_turns: Any
) -> State:
    def turn(carry: tuple[State, Any]) -> tuple[State, Any]:
        loop = Loop.within(objective, survey, options, carry[0].point.theta)
        return loop.trial(carry[0]), _one_less(carry[1])

    def is_due(carry: tuple[State, Any]) -> Array:
        is_sampling = carry[0].phase == Phase.SAMPLE.value
        waits = objective.form.stride > 0 and max_over_lanes(is_sampling) & ~is_sampling
        return (
            (carry[0].phase < Phase.CONFIRM.value) & jnp.logical_not(waits) & _has_turns(carry[1])
        )

    return while_loop(is_due, turn, (s, most_turns))[0]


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
    def is_due(carry: tuple[State, Examiner, Any]) -> Array:
        phase = carry[0].phase
        due = (phase >= Phase.EXAMINE.value) & (phase < Phase.DONE.value) & _has_turns(carry[2])
        if (subsamples := carry[1].will_subsample(carry[0])) is None:
            return due
        return due & (subsamples | ~max_over_lanes(subsamples))

    def turn(carry: tuple[State, Examiner, Any]) -> tuple[State, Examiner, Any]:
        loop = Loop.within(objective, survey, options, carry[0].pending)
        s = carry[0]._replace(
            point=carry[0].point._replace(theta=in_turn(carry[0].point.theta, carry[0].pending))
        )
        s, examiner = loop.examination(s, carry[1], is_due(carry))
        return (
            s._replace(point=s.point if options.early_stopping else carry[0].point),
            examiner,
            _one_less(carry[2]),
        )

    turns = None if most_turns is None else most_turns // _TRIALS_IN_AN_EXAMINATION + 1
    return while_loop(is_due, turn, (s, examiner, turns))[:2]


def _has_turns(left: Any) -> Any:
    return left is None or left > 0


def _one_less(left: Any) -> Any:
    return None if left is None else left - 1
