"""What the loop asks of a solver. Judging convergence is not among it."""

import abc
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
from jaxtyping import Array, Bool, Float

from .._hessian import matrix_is_affordable
from .._objective import Objective, Point
from .._penalty import Theta
from .._survey import Survey


class NewtonOffer(NamedTuple):
    """The loop computes Newton steps to judge convergence, and a solver may reuse them."""

    available: Bool[Array, ""]  # Whether the rest belongs to the current point.
    direction: Theta
    gap: Float[Array, ""]


class Step(NamedTuple):
    """The outcome of one evaluation of the objective."""

    point: Point
    state: Any
    moved: Bool[Array, ""]  # False if a line search turned the trial down.
    estimate: Float[Array, ""]  # A guess at the gap, which decides when to look for proof.
    wants_newton: Bool[Array, ""]
    stuck: Bool[Array, ""]
    bound: Float[Array, ""] | None = None  # On the gap, if an inner run of the loop has proven one.


class Solver(eqx.Module):
    # Whether it uses curvature. Those that do not start from zeros and get more steps.
    second_order: ClassVar[bool] = True
    handles_l1: ClassVar[bool] = False
    starts_with_newton: ClassVar[bool] = False

    def forms_hessian(self, objective: Objective) -> bool:
        return matrix_is_affordable(objective)

    @abc.abstractmethod
    def init(self, objective: Objective, survey: Survey, start: Point) -> Any:
        """The solver's state."""

    @abc.abstractmethod
    def step(
        self, objective: Objective, survey: Survey, point: Point, newton: NewtonOffer, state: Any
    ) -> Step:
        """Evaluate the objective at one new point, and move there or not."""
