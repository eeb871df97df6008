"""Newton's method, and the default solver, which falls back on it."""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from .._hessian import check_matrix_size, matrix_is_affordable
from .._objective import Objective, Point
from .._survey import Survey
from .base import NewtonOffer, Solver, Step
from .line_search import Search, begin_search, try_step
from .quasi_newton import PATIENCE, Pairs

_NEWTON_PATIENCE = 4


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
        return Step(
            point, state, moved, newton.gap, jnp.bool_(True), state.idle >= _NEWTON_PATIENCE
        )


class Newton(_AbstractNewton):
    """Damped Newton steps with the full Hessian, for up to 8,192 coefficients. Handles `l1`."""

    def forms_hessian(self, objective: Objective) -> bool:
        return True

    def init(self, objective: Objective, survey: Survey, start: Point) -> Search:
        check_matrix_size(start.theta.size, "Newton()", "Use the default solver or LBFGS().")
        return super().init(objective, survey, start)


class AnySizeNewton(_AbstractNewton):
    """The default with `l1`: Newton steps that form the Hessian only when it is small."""


class _HybridState(NamedTuple):
    pairs: Pairs
    search: Search
    trials: Int[Array, ""]
    switched: Bool[Array, ""]


class Hybrid(Solver):
    """The default: L-BFGS while it goes well, and Newton from the first examination on."""

    def init(self, objective: Objective, survey: Survey, start: Point) -> _HybridState:
        search = begin_search(objective, survey, start)
        return _HybridState(Pairs.none(start, 10), search, jnp.int32(0), jnp.bool_(False))

    def step(
        self,
        objective: Objective,
        survey: Survey,
        point: Point,
        newton: NewtonOffer,
        state: _HybridState,
    ) -> Step:
        direction, estimate = state.pairs.direction(objective, survey, point)
        direction = jnp.where(newton.available, newton.direction, direction)
        estimate = jnp.where(newton.available, newton.gap, estimate)
        search = state.search.afresh(newton.available & ~state.switched)
        new, moved, search = try_step(objective, survey, point, direction, estimate, search)

        switched = state.switched | newton.available
        if matrix_is_affordable(objective):  # One Newton step then takes float64 to its last digit.
            slow = (state.trials >= 60) | (estimate < 1e-13 * point.value)
        else:
            slow = state.trials >= 300
        wants_newton = switched | slow | (search.idle >= PATIENCE // 4)
        stuck = switched & (search.idle >= _NEWTON_PATIENCE)
        state = _HybridState(state.pairs.learn(point, new), search, state.trials + 1, switched)
        return Step(new, state, moved, estimate, wants_newton, stuck)
