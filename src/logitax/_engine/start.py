"""Where a fit starts, and the loop's first state."""

from typing import Any, cast

import jax.numpy as jnp
import numpy as np
from jax import lax

from .._core.control import first_of
from .._core.models import Model
from .._core.stages import is_staged, stage
from .._core.transforms import Static
from .._newton import known_existence
from .._objective import Objective, Point, Problem, Survey, is_nonnegative
from .._penalties import Theta
from .line_search import Progress
from .options import Options
from .state import Ending, Examiner, Phase, State

_SAME_VALUE = 1e-3  # Two roundings of one objective differ by far less than this share.

Start = tuple[State, Examiner]


def set_out(
    problem: Problem, prepared: Objective, survey: Survey, init: Model | None, options: Options
) -> tuple[Objective, Start]:
    """The objective with its penalty, and the first state of a fit from `init`."""
    start = first_point(problem, prepared, survey, init, options)
    guess = start.theta if is_staged() else None  # Either is none. Paths share the stage.
    return penalise_and_begin(problem, prepared, survey, options, start, np.False_, guess)


def first_point(
    problem: Problem, prepared: Objective, survey: Survey, init: Model | None, options: Options
) -> Point:
    """With no penalty yet: `init`, unless there is none or it is a failure's NaN.

    Otherwise a prior's mean, if there is a prior; or else the best model with no weights, in place
    of which a solver without curvature starts from zeros.
    """
    has_curvature = options.solver.has_curvature
    if init is None and problem.is_standard and has_curvature:
        return survey.null
    # The elastic net moves no start but by a lasso's shift of classes, so fits share the stage.
    matters = not problem.is_standard or (problem.likelihood.by_class and problem.kink)
    stated, shared = problem if matters else None, prepared.replace(form=prepared.form.of_a_pass)
    return _evaluate_start(stated, shared, survey.null.theta, init, Static(has_curvature))


@stage
def _evaluate_start(
    problem: Problem | None, prepared: Objective, null: Theta, init: Model | None, curved: Static
) -> Point:
    objective = prepared if problem is None else prepared.with_penalty_of(problem)
    theta = null * curved.value
    for prior in (term for term in objective.penalty.smooth if term.reaches_bias):
        theta = cast(Any, prior).mean
    if init is not None:
        shift = objective.best_shift if curved.value else objective.loss.without_absent
        given = shift(objective.from_model(lax.stop_gradient(init)))
        theta = jnp.where(jnp.isfinite(given).all(), given, theta)
    return objective.loss_at(objective.penalty.project(theta))


@stage
def penalise_and_begin(
    problem: Problem,
    prepared: Objective,
    survey: Survey,
    options: Options,
    start: Point,
    attained: Any,
    guess: Theta | None,
) -> tuple[Objective, Start]:
    objective, valid = prepared.with_penalty_of(problem), problem.column_penalty()[1]
    start = survey.penalised(start, objective.penalty)
    guess = None if objective.form.working_set else guess
    return objective, begin(objective, survey, options, start, valid, attained, guess)


def begin(
    objective: Objective,
    survey: Survey,
    options: Options,
    start: Point,
    valid: Any,
    attained: Any = False,
    guess: Theta | None = None,
) -> Start:
    """The first state, given whether the penalty is `valid` and an optimum known `attained`.

    A `guess` at the optimum is the first trial.
    """
    solver, stopping, history = options.solver, None, None
    valid &= survey.valid
    if options.early_stopping is not None:
        stopping, valid_data = options.early_stopping.init(objective, start)
        valid &= valid_data
    for setting in options.settings().values():
        valid &= is_nonnegative(setting)
    # From a start worse than no model, a descent can saturate every row and lose all curvature.
    # But under the user's own loss, the start is how they choose among local minima.
    penalty, is_lost = objective.penalty, False
    null = survey.penalised(survey.null, penalty)
    if solver.has_curvature and objective.loss.is_log_loss:
        is_lost = ~(start.value <= null.value + _SAME_VALUE * null.size)
    if not objective.is_standard:
        is_lost &= null.is_finite
        valid &= start.is_finite | is_lost
    target, moves = null.theta, is_lost
    if guess is not None:
        target, moves = jnp.where(is_lost, target, guess), is_lost | (guess != start.theta).any()
    step = jnp.zeros_like(target)
    if target is not start.theta:
        step = penalty.project(target) - start.theta
    if options.history:
        history = jnp.full(options.history, jnp.nan, start.value.dtype).at[0].set(start.value)

    proposes, unknown = solver.proposes(objective), jnp.full_like(start.value, jnp.inf)
    first = Phase.SOLVER if proposes else Phase.EXAMINE
    phase = first_of(
        (~valid, Phase.DONE),
        (options.max_steps == 0, Phase.EXAMINE),
        (moves, Phase.WARM_START),
        otherwise=Phase.SAMPLE if objective.form.stride else first,
    )
    state = State(
        phase=phase,
        ending=first_of((~valid, Ending.INVALID_INPUT), otherwise=Ending.NONE),
        existence=known_existence(objective, survey, attained | (not options.searches)),
        steps=jnp.int32(0),
        point=start,
        bound=unknown,
        estimate=unknown,
        reserve=unknown,
        pending=step,
        kinked=penalty.kinked_change(start.theta, step) if penalty.proximal else None,
        retries=jnp.int32(0),
        memory=solver.init(objective, survey, start) if proposes else None,
        progress=Progress.none(start),
        check_below=None if solver.has_curvature else unknown,
        stopping=stopping,
        history=history,
    )
    return state, Examiner.start(objective, start)
