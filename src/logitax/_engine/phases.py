"""What the loop's two turns share: the goal, and the phase that a new point or proof leads to."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool

from .._core.control import first_of, select
from .._core.exact import reciprocal
from .._core.kernels import in_turn, sum_over, totals
from .._core.tolerances import tolerances
from .._newton import Existence, may_separate, penalty_bound
from .._objective import Objective, Point, Survey, may_be_singular
from .._penalties import Scalar
from .options import Options
from .progress import ProgressBar
from .state import Ending, Phase, State

_MOST_LINKED_CLASSES = 2048  # `exact_penalty_bound` needs a matrix of them.
_QUICK_STEPS, _MOST_SLOWNESS = 16, 4  # A fit of more steps than the first aims at a smaller gap.
_MOST_FOR_BIAS = 0.9  # The share of the tolerance that may be kept for the bias's rounding.
_LOOSE = 1e-4  # The most that a logit's square may move within the gap, if columns are collinear.
_IN_REACH = 1e6  # The ridge's bound over the estimate, at which L-BFGS still gets there first.


class Loop:
    """All that stays the same from turn to turn."""

    def __init__(self, objective: Objective, survey: Survey, options: Options):
        self.objective, self.survey = objective, survey
        self.options, self.solver = options, options.solver
        self.frame = objective.design.frame
        self.spectrum = survey.correlation and survey.correlation.spectrum
        self.limits = tolerances(survey.means.dtype)
        self.tol = options.tolerance(survey.means.dtype)
        self.searches = options.searches and objective.is_standard_but_for_priors
        self.is_coupled = bool(objective.loss.by_class) and objective.has_free_bias
        # Where every step is Newton's, its own bound comes sooner.
        self.must_confirm = (
            self.is_coupled
            and objective.is_standard
            and (objective.form.row_span or self.solver.proposes(objective))
            and survey.null.variance.size <= _MOST_LINKED_CLASSES
        )
        # Under separation the objective may run to zero, so that no gap is small beside it.
        self.least_size: Any = 0
        if options.searches:
            self.least_size = survey.entropy * may_separate(objective, survey)
        elif not objective.loss.by_class:  # A softmax's lone class has no loss from the start.
            self.least_size = survey.entropy * survey.has_one_class

    @staticmethod
    def within(objective: Objective, survey: Survey, options: Options, carry: Array) -> "Loop":
        """For the body of a loop with this `carry`, so that small arithmetic stays in it."""
        names = "means", "squares", "total_square", "concentration", "entropy"
        moments = {name: getattr(survey, name) for name in names}
        loop = Loop(objective, survey, options)  # From the plain values, so all loops share it.
        small = objective.penalty.l2, moments, loop.frame, loop.spectrum, loop.least_size
        l2, moments, loop.frame, loop.spectrum, loop.least_size = in_turn(small, carry)
        rows = objective.rows._replace(y=in_turn(objective.rows.y, carry))
        loop.objective = objective.replace(penalty=objective.penalty.replace(l2=l2), rows=rows)
        loop.survey = survey._replace(**moments)
        return loop

    def aim(self, steps: Array) -> Scalar:
        """The relative gap that the estimate must reach.

        A slow fit has flat directions, where a gap leaves more error in the coefficients. The
        condition number grows about as the square of the steps.
        """
        limits = self.limits
        polished = (
            limits.polished_gap_with_matrix if self.objective.form.matrix else limits.polished_gap
        )
        slowness = jnp.clip(steps.astype(self.tol.dtype) / _QUICK_STEPS, 1, _MOST_SLOWNESS)
        return jnp.where(self.options.polishes, polished / slowness**2, self.tol)

    def largest_bound(self, s: State) -> Scalar:
        """That ends the fit, with room for its bias to round. Negative until it is polished."""
        allowed = self.tol * s.point.size
        allowed -= jnp.minimum(s.reserve, _MOST_FOR_BIAS * allowed)
        is_polished = s.estimate <= self.aim(s.steps) * s.point.size
        return jnp.where(is_polished, allowed / (1 + self.tol), -1)

    def is_met(self, s: State) -> Bool[Array, ""]:
        return s.bound <= self.largest_bound(s)

    def is_over(self, s: State) -> Bool[Array, ""]:
        vanishes = s.point.size < self.limits.negligible_loss * self.least_size
        return (s.ending != Ending.NONE.value) | (s.steps >= self.options.max_steps) | vanishes

    def arrive(
        self,
        s: State,
        new: Point,
        moved: Array,
        due: Array,
        is_update: Any = True,
        is_near: Any = False,
    ) -> State:
        """Go to `new` if the fit has `moved`. The `due` phase is next, unless proof is near."""
        objective, rule = self.objective, self.options.early_stopping
        is_own = s.phase != Phase.NEWTON.value
        s = s._replace(point=select(moved, new, s.point), steps=s.steps + moved)
        if s.history is not None:
            s = s._replace(history=s.history.at[s.steps].set(s.point.value))
        if self.options.progress:
            ProgressBar.counting("step").report(s.steps, self.options.max_steps, jnp.bool_(True))

        forecast, is_loose = jnp.full_like(s.bound, jnp.inf), False
        center, scale = self.frame
        terms = jnp.abs(s.point.theta * (center * reciprocal(scale)))  # The bias takes them up.
        if objective.is_standard:
            forecast, looseness, taken_up = penalty_bound(objective, self.survey, s.point, terms)
            s = s._replace(
                bound=s.bound if self.is_coupled else jnp.fmin(s.bound, forecast),
                estimate=jnp.where(is_own, jnp.fmin(s.estimate, forecast), s.estimate),
            )
            # Only Newton's method sees how a weak ridge divides a weight between collinear columns.
            if self.spectrum is not None and objective.form.matrix and self.solver.has_curvature:
                gap = forecast + self.limits.curvature_floor * s.point.size
                is_loose = is_own & may_be_singular(self.spectrum) & (gap * looseness > _LOOSE)
                is_loose &= self.options.polishes
        else:
            (taken_up,) = totals(terms, axis=-1)
        error = objective.loss.coupling * self.limits.eps / 2 * taken_up
        s = s._replace(reserve=sum_over(jnp.ravel(s.point.variance * error**2), 0))

        near = s.estimate <= self.aim(s.steps) * jnp.maximum(s.point.size, self.least_size)
        near |= is_near
        if self.solver.has_curvature:
            # A few more cheap steps cost less than Newton's, if the ridge's bound is in reach:
            # each gains about a decade or half of one, and Newton's costs a dozen.
            near &= ~(forecast < _IN_REACH * s.estimate) | is_loose
        worthwhile = is_own & (s.check_below is None or s.estimate <= s.check_below)
        largest = self.largest_bound(s)
        met = (s.bound <= largest) & jnp.logical_not(is_loose)
        confirms = self.is_coupled and worthwhile & (forecast <= largest)
        due = first_of(
            (confirms & self.must_confirm & jnp.logical_not(is_loose), Phase.CONFIRM),
            (worthwhile & (near | confirms), Phase.EXAMINE),
            otherwise=due,
        )
        if rule is not None:
            stopping, fired = rule.update(objective, s.point, s.stopping)
            # Reaching the goal is no early stop, even on the step at which the rule fires.
            ending = first_of(
                (moved & is_update & fired & ~met, Ending.EARLY_STOPPING), otherwise=s.ending
            )
            s = s._replace(stopping=select(moved & is_update, stopping, s.stopping), ending=ending)
        return self.enter(s, first_of((self.is_over(s), Phase.EXAMINE), otherwise=due), met)

    def enter(self, s: State, due: Array, ends: Array, may_search: Any = True) -> State:
        """Go on to the phase that is `due`, or if the fit `ends` to what it still needs."""
        unknown = (
            self.searches
            & may_search
            & (s.existence == Existence.UNKNOWN.value)
            & s.is_uninterrupted
        )
        s = s._replace(
            phase=first_of((ends & unknown, Phase.SEARCH), (ends, Phase.DONE), otherwise=due)
        )
        rule = self.options.early_stopping
        if (best := None if rule is None else rule.best_iterate(s.stopping)) is None:
            return s
        # At the end, go back to the iterate that early stopping prefers, and examine that.
        rewinds = (ends | self.is_over(s)) & (s.ending != Ending.OVERFLOW.value)
        codes = dict(
            phase=jnp.int32(Phase.EXAMINE.value), ending=jnp.int32(Ending.EARLY_STOPPING.value)
        )
        rewound = s._replace(point=best, bound=jnp.full_like(s.bound, jnp.inf), **codes)
        return select(rewinds & (best.theta != s.point.theta).any(), rewound, s)
