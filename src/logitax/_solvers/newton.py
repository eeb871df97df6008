"""Newton's method."""

from typing import ClassVar

import jax.numpy as jnp

from .._hessian import check_matrix_size
from .._objective import Objective, Point
from .._survey import Survey
from .base import NewtonOffer, Solver, Step
from .line_search import Search, begin_search, try_step

NEWTON_PATIENCE = 4  # Trials without progress.


class _AbstractNewton(Solver):
    handles_l1: ClassVar[bool] = True
    starts_with_newton: ClassVar[bool] = True

    def init(self, objective: Objective, survey: Survey, start: Point) -> Search:
        return begin_search(objective, survey, start)

    def step(
        self, objective: Objective, survey: Survey, point: Point, newton: NewtonOffer, state: Search
    ) -> Step:
        point, moved, state = try_step(
            objective, survey, point, newton.direction, newton.gap, state
        )
        return Step(point, state, moved, newton.gap, jnp.bool_(True), state.idle >= NEWTON_PATIENCE)


class Newton(_AbstractNewton):
    """Damped Newton steps with the full Hessian, for up to 8,192 coefficients. Handles `l1`."""

    def forms_hessian(self, objective: Objective) -> bool:
        return True

    def init(self, objective: Objective, survey: Survey, start: Point) -> Search:
        check_matrix_size(start.theta.size, "Newton()", "Use the default solver or LBFGS().")
        return super().init(objective, survey, start)


class AnySizeNewton(_AbstractNewton):
    """The default with `l1`: Newton steps that form the Hessian only when it is small."""


class MatrixFreeNewton(_AbstractNewton):
    """For a working set, whose few products cost less than its Hessian."""

    def forms_hessian(self, objective: Objective) -> bool:
        return False
