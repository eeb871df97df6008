"""What the loop asks of a solver: a step to try. Judging it, and the status, are for the loop."""

from typing import Any, ClassVar, NamedTuple

from jaxtyping import Array

from .._core.module import Module
from .._objective import Objective, Point, Survey
from .._penalties import Scalar, Theta

_MOST_IDLE = 40  # Steps without progress: twice the memory of `LBFGS`.


class Proposal(NamedTuple):
    """
    Attributes:
        move: the step to try; for a solver without curvature, the point itself.
        estimate: the terms of a guess at the gap. It only decides when to look for proof.
        memory: the solver's, for `learn` and its next step.
        is_update: false for a step that changes nothing by design, as while gradients accumulate.
    """

    move: Theta
    estimate: Theta
    memory: Any
    is_update: Any = True


class Solver(Module):
    """
    Attributes:
        has_curvature: whether its purpose is the optimum, and not its own path there. Its steps
            then get a line search, Newton's may take over, and a path starts it from the last fit.
        is_newton: whether all its steps are Newton's, with the whole Hessian.
        closes_over_values: whether it holds Python closures, in which traced values can hide.
    """

    default_max_steps: ClassVar[int] = 1_000
    handles_kinks: ClassVar[bool] = False
    has_curvature: ClassVar[bool] = True
    is_default: ClassVar[bool] = False
    is_newton: ClassVar[bool] = False
    closes_over_values: ClassVar[bool] = False

    def settings(self) -> dict[str, Any]:
        """The traced scalars, by name. None of them may be negative."""
        return {}

    def proposes(self, objective: Objective) -> bool:
        """False if every step is left to Newton's method."""
        return not self.is_newton

    def init(self, objective: Objective, survey: Survey, start: Point) -> Any:
        """Its memory before the first step."""
        return None

    def propose(self, objective: Objective, survey: Survey, point: Point, memory: Any) -> Proposal:
        raise NotImplementedError

    def learn(self, memory: Any, secant: Any, best_length: Scalar) -> Any:
        """Its memory once the proposal has been tried."""
        return memory

    def is_stuck(
        self, objective: Objective, steps: Array, idle: Array, gap: Scalar, squared_norm: Scalar
    ) -> Any:
        """Rounding can ruin a memory. But a solver may also pause while it learns."""
        return idle >= _MOST_IDLE
