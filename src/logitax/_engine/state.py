"""What the loop carries from turn to turn."""

import enum
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._newton import Inquiry
from .._objective import Objective, Point
from .._penalties import Scalar, Theta
from .line_search import Progress

_MOST_SUBSAMPLED = 3  # One may only condition the basis, and one find that a step is left.


class Phase(enum.IntEnum):
    """The first four are trials."""

    SAMPLE = 0  # Of the solver's steps, on a sample of the rows.
    SOLVER = 1  # The same on all rows.
    WARM_START = 2  # Of a pending step to a better start.
    NEWTON = 3  # Of a pending Newton step.
    CONFIRM = 4  # A softmax's ridge may prove the gap. Find its exact bound.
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
        reserve: the gap that the rounding of the user's bias may add.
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
    reserve: Scalar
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
