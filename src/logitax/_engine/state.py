"""What the loop carries from turn to turn, and how that begins."""

import enum
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._core.control import first_of
from .._core.models import Model
from .._core.stages import stage
from .._newton import Inquiry, known_existence
from .._objective import Objective, Point, Problem, Survey, is_nonnegative
from .._penalties import Scalar, Theta
from .line_search import Progress
from .options import Options

_MOST_SUBSAMPLED = 3  # One may only condition the basis, and one find that a step is left.
_SAME_VALUE = 1e-3  # Two roundings of one objective differ by far less than this share.


class Phase(enum.IntEnum):
    """The first four are trials."""

    SAMPLE = 0  # Of the solver's steps, on a sample of the rows.
    SOLVER = 1  # The same on all rows.
    WARM_START = 2  # Of a pending step to a better start.
    NEWTON = 3  # Of a pending Newton step.
    CONFIRM = 4  # A softmax's ridge is forecast to prove the gap. Make sure.
    EXAMINE = 5
    SEARCH = 6  # The fit is over, and an examination of the barrier looks for separation.
    DONE = 7


class Ending(enum.IntEnum):
    """What ended a fit, other than its goal or `max_steps`. The last three come from outside."""

    NONE = 0
    STUCK = 1
    EARLY_STOPPING = 2
    OVERFLOW = 3
    INVALID_INPUT = 4


class State(NamedTuple):
    """
    Attributes:
        bound: the proven gap, or infinity.
        estimate: the guessed gap.
        pending: a step to try: in the solver's own phases, only if it `retries`.
        kinked: with a proximal term, a bound on the kinked part's change along that step.
        check_below: for a solver without curvature, the estimate that is worth an examination.
    """

    phase: Int[Array, ""]
    ending: Int[Array, ""]
    existence: Int[Array, ""]
    steps: Int[Array, ""]
    point: Point
    bound: Scalar
    estimate: Scalar
    pending: Theta
    kinked: Scalar | None
    retries: Int[Array, ""]
    memory: Any
    progress: Progress
    check_below: Scalar | None
    stopping: Any
    history: Float[Array, " steps"] | None

    @property
    def is_uninterrupted(self) -> Bool[Array, ""]:
        return self.ending <= Ending.STUCK.value


class Examiner(NamedTuple):
    """What only examinations need, and trials therefore do not carry."""

    inquiry: Inquiry
    progress: Progress
    repeats: Int[Array, ""]
    subsamples: Int[Array, ""] | None  # How many more may read only the sample.

    @staticmethod
    def start(objective: Objective, point: Point) -> "Examiner":
        subsamples = jnp.int32(_MOST_SUBSAMPLED) if objective.form.subsamples else None
        inquiry = Inquiry.start(objective, point.theta)
        return Examiner(inquiry, Progress.none(point), jnp.int32(0), subsamples)

    def will_subsample(self, s: State) -> Bool[Array, ""] | None:
        if self.subsamples is None:
            return None
        return (s.phase == Phase.EXAMINE.value) & (self.subsamples > 0)


@stage
def set_out(
    problem: Problem, prepared: Objective, survey: Survey, init: Model | None, options: Options
) -> tuple[Objective, State]:
    """The objective with its penalty, and the first state of a fit from `init`."""
    objective = prepared.with_penalty_of(problem)
    start = options.solver.starting_point(objective, survey, init)
    return objective, begin(objective, survey, options, start, problem.column_penalty()[1])


def begin(
    objective: Objective,
    survey: Survey,
    options: Options,
    start: Point,
    valid: Any,
    attained: Any = False,
    guess: Theta | None = None,
) -> State:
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
    null = survey.null.penalised(penalty)
    if solver.has_curvature and objective.loss.is_log_loss:
        is_lost = ~(start.value <= null.value + _SAME_VALUE * null.size)
    if not objective.is_standard:
        is_lost &= null.is_finite
        valid &= start.is_finite | is_lost
    target, moves = null.theta, is_lost
    if guess is not None:
        target, moves = jnp.where(is_lost, target, guess), is_lost | (guess != start.theta).any()
    step = penalty.project(target) - start.theta
    if options.history:
        history = jnp.full(options.history, jnp.nan, start.value.dtype).at[0].set(start.value)

    proposes, unknown = solver.proposes(objective), jnp.full_like(start.value, jnp.inf)
    phase = first_of(
        (~valid, Phase.DONE),
        (options.max_steps == 0, Phase.EXAMINE),
        (moves, Phase.WARM_START),
        otherwise=Phase.SAMPLE
        if objective.form.stride
        else Phase.SOLVER
        if proposes
        else Phase.EXAMINE,
    )
    return State(
        phase=phase,
        ending=first_of((~valid, Ending.INVALID_INPUT), otherwise=Ending.NONE),
        existence=known_existence(objective, survey, attained),
        steps=jnp.int32(0),
        point=start,
        bound=unknown,
        estimate=unknown,
        pending=step,
        kinked=penalty.kinked_change(start.theta, step) if penalty.proximal else None,
        retries=jnp.int32(0),
        memory=solver.init(objective, survey, start) if proposes else None,
        progress=Progress.none(start),
        check_below=None if solver.has_curvature else unknown,
        stopping=stopping,
        history=history,
    )
