"""The two turns of the loop, a trial and an examination, and the phase that each leads to."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool

from .._core.exact import reciprocal
from .._core.tolerances import tolerances
from .._core.transforms import first_of, in_turn, max_over_lanes, select, totals
from .._newton import (
    MOST_SEARCH_STEPS,
    Examination,
    Existence,
    examine,
    may_separate,
    penalty_bound,
)
from .._objective import Objective, Point, Survey
from .._penalties import Scalar
from .line_search import Progress, judge, safe_share
from .options import Options
from .progress import ProgressBar
from .state import Ending, Examiner, Phase, State

_NEWTON_PATIENCE = 6  # Examinations without progress.
_MOST_REPEATS = 6  # Examinations of one point. Exactly collinear columns take four to resolve.
_SUBSAMPLED_GAIN = 1e4  # Two steps by the sample's curvature each gain about two decades.
_SMALL_WEIGHT = 0.1  # Of a scaled column. Below it, a weight's error is judged absolutely.
_MOST_LINKED_CLASSES = 2048  # `exact_penalty_bound` needs a matrix of them.
_QUICK_STEPS, _MOST_SLOWNESS = 16, 4  # A fit of more steps than the first aims at a smaller gap.
_MOST_FOR_BIAS = 0.9  # The share of the tolerance that may be kept for the bias's rounding.
_LOOSE = 1e-4  # The most that a logit's square may move within the gap, if columns are collinear.
_IN_REACH = 1e6  # The ridge's bound over the estimate, at which L-BFGS still gets there first.
_RECHECK = 0.1, 0.7  # The least and most of its estimate at which a first-order fit is checked.
_SAMPLE_POLISH = 1e4  # How far past its distance from the true optimum a sample's fit goes.


class Loop:
    """What the turns share."""

    def __init__(self, objective: Objective, survey: Survey, options: Options):
        self.objective, self.survey = objective, survey
        self.options, self.solver = options, options.solver
        self.limits = tolerances(survey.means.dtype)
        self.tol = options.tolerance(survey.means.dtype)
        self.searches = options.searches and objective.is_standard_but_for_priors
        self.is_coupled = bool(objective.loss.by_class) and objective.has_free_bias
        # Where every step is Newton's, its own bound comes sooner.
        self.must_confirm = (
            self.is_coupled
            and objective.is_standard
            and (self.solver.proposes(objective) or objective.form.row_span)
            and survey.null.variance.size <= _MOST_LINKED_CLASSES
        )
        # Under separation the objective may run to zero, so that no gap is small beside it.
        self.least_size = (
            survey.entropy * may_separate(objective, survey) if options.searches else 0
        )

    @staticmethod
    def within(objective: Objective, survey: Survey, options: Options, carry: Array) -> "Loop":
        moments = {
            name: getattr(survey, name) for name in ("means", "squares", "outlier", "concentration")
        }
        l2, moments = in_turn((objective.penalty.l2, moments), carry)
        loop = Loop(objective, survey, options)  # From the plain values, so all loops share it.
        loop.objective = objective.replace(penalty=objective.penalty.replace(l2=l2))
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
        center, scale = self.objective.design.frame
        (taken_up,) = totals(jnp.abs(s.point.theta * (center * reciprocal(scale))))
        rounding = s.point.variance.max() * (self.limits.eps / 2 * taken_up) ** 2
        allowed = self.tol * s.point.size
        allowed -= jnp.minimum(rounding, _MOST_FOR_BIAS * allowed)
        is_polished = s.estimate <= self.aim(s.steps) * s.point.size
        return jnp.where(is_polished, allowed / (1 + self.tol), -1)

    def is_met(self, s: State) -> Bool[Array, ""]:
        return s.bound <= self.largest_bound(s)

    def is_over(self, s: State) -> Bool[Array, ""]:
        vanishes = s.point.size < self.limits.negligible_loss * self.least_size
        return (s.ending != Ending.NONE.value) | (s.steps >= self.options.max_steps) | vanishes

    def trial(self, s: State) -> State:
        """Evaluate the objective at one new point, and move there if that is a descent."""
        objective, solver, old = self.objective, self.solver, s.point
        is_own, is_newtons = s.phase <= Phase.SOLVER.value, s.phase == Phase.NEWTON.value
        sampled = max_over_lanes(s.phase == Phase.SAMPLE.value) if objective.form.stride else None
        if sampled is not None:
            objective = self._with_a_rows_ridge(sampled)
        step, terms, proposal = s.pending, s.pending, None
        if solver.proposes(objective):
            proposal = solver.propose(objective, self.survey, old, s.memory)
            step, terms = (
                jnp.where(is_own & (s.retries == 0), proposal.move, step),
                proposal.estimate,
            )
        share, estimate = safe_share(objective, self.survey, old.theta, step, terms)
        share = jnp.where(s.phase == Phase.WARM_START.value, 1, share)  # It aims at a known point.
        if proposal is not None:
            s = s._replace(estimate=jnp.where(is_own, jnp.abs(estimate), s.estimate))
        if s.kinked is not None:
            s = s._replace(kinked=share * s.kinked)
        theta = old.theta + share * step if solver.has_curvature else step
        new = objective.evaluate(theta, sampled)

        if not solver.has_curvature:
            assert proposal is not None
            finite = jnp.isfinite(new.value) & jnp.isfinite(new.theta).all()
            stuck = (new.theta == old.theta).all() & (proposal.memory is None)
            ending = first_of((~finite, Ending.OVERFLOW), (stuck, Ending.STUCK), otherwise=s.ending)
            s = s._replace(
                ending=ending, memory=proposal.memory, bound=jnp.full_like(s.bound, jnp.inf)
            )
            return self.arrive(s, new, finite, s.phase, proposal.is_update)

        is_settled = is_newtons & (s.estimate == 0)
        verdict = judge(objective, self.survey, old, new, s.kinked, is_newtons, is_settled)
        retries = verdict.retries & (is_own | is_newtons)
        # A descent only narrows the gap, so what was proven of the last point still holds.
        bound = jnp.where(
            objective.is_convex | is_newtons, s.bound + verdict.accepted * verdict.rise, jnp.inf
        )
        s = s._replace(
            pending=verdict.retry_length * share * step,
            kinked=None if s.kinked is None else verdict.retry_length * s.kinked,
            retries=retries.astype(jnp.int32),
            bound=bound,
            estimate=jnp.where(is_newtons & retries, jnp.inf, s.estimate),
        )
        due = jnp.where(is_newtons & retries, Phase.NEWTON.value, Phase.EXAMINE.value)
        if proposal is None:
            return self.arrive(s, new, verdict.accepted, due)

        secant = verdict.secant._replace(usable=verdict.secant.usable & is_own)
        memory = solver.learn(s.memory, secant, jnp.where(is_own, verdict.best_length, 1))
        progress = s.progress.after(
            select(verdict.accepted, new, old), s.estimate, verdict.promising
        )
        norm = verdict.accepted * verdict.squared_norm
        stuck = solver.is_stuck(objective, s.steps, progress.idle, s.estimate / old.size, norm)
        s = s._replace(memory=memory, progress=progress)
        due = jnp.where(is_newtons | stuck, due, Phase.SOLVER.value)
        is_near = False
        if objective.form.subsamples:
            # The estimate is of the last point. A subsample is cheap enough to risk on a guess.
            allowed = jnp.minimum(self.tol / (2 * objective.form.stride), self.aim(s.steps))
            is_near = verdict.accepted & (s.estimate * verdict.shrinkage <= allowed * new.size)
        on_all_rows = self.arrive(s, new, verdict.accepted, due, is_near=is_near)
        if sampled is None:
            return on_all_rows
        return select(
            sampled, self._on_the_sample(s, select(verdict.accepted, new, old), stuck), on_all_rows
        )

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
        if objective.is_standard:
            forecast, looseness = penalty_bound(objective, self.survey, s.point)
            s = s._replace(
                bound=s.bound if self.is_coupled else jnp.fmin(s.bound, forecast),
                estimate=jnp.where(is_own, jnp.fmin(s.estimate, forecast), s.estimate),
            )
            # Only Newton's method sees how a weak ridge divides a weight between collinear columns.
            if (
                self.survey.correlation is not None
                and objective.form.matrix
                and self.solver.has_curvature
            ):
                gap = forecast + self.limits.curvature_floor * s.point.size
                is_loose = (
                    is_own & self.survey.correlation.may_be_singular & (gap * looseness > _LOOSE)
                )
                is_loose &= self.options.polishes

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

    def examination(self, s: State, examiner: Examiner, enabled: Array) -> tuple[State, Examiner]:
        """Find the Newton step: for the fit to take or to be checked by, or for the search."""
        searching, size = s.phase == Phase.SEARCH.value, s.point.size
        strict = jnp.where(self.is_over(s) | (not self.solver.has_curvature), jnp.inf, 4 * self.tol)
        sampled = (
            None if examiner.subsamples is None else max_over_lanes(examiner.will_subsample(s))
        )
        exam, inquiry = examine(
            self.objective,
            self.survey,
            s.point,
            examiner.inquiry,
            searching if self.searches else None,
            enabled,
            strict,
            sampled,
        )
        bound = jnp.where(exam.exact, exam.bound, jnp.inf)
        # Until a basis is resolved, its decrement is too small to measure progress by.
        progress = examiner.progress.after(s.point, exam.bound if inquiry.basis is None else bound)
        # An earlier bound came through steps whose rise may have been lost in rounding.
        earlier = jnp.fmax(s.bound, jnp.where(exam.exact, exam.decrement, 0))
        stuck = self.solver.has_curvature and (progress.idle >= _NEWTON_PATIENCE)
        before, is_settled = s, exam.exact & (exam.remainder <= self.limits.settled_gap * size)
        s = s._replace(
            ending=jnp.maximum(s.ending, Ending.STUCK.value * stuck),
            existence=jnp.maximum(s.existence, exam.existence),
            bound=jnp.where(
                searching, s.bound, jnp.fmin(bound, earlier) if self.objective.is_convex else bound
            ),
            estimate=jnp.where(searching, s.estimate, exam.decrement),
            kinked=exam.kinked,
            retries=jnp.int32(0),
        )
        over = self.is_over(s)
        repeats = ~exam.exact & (examiner.repeats < _MOST_REPEATS - 1) & ~searching
        if self.solver.has_curvature:
            repeats &= over
            due, ends = first_of((over, Phase.EXAMINE), otherwise=Phase.NEWTON), over & ~repeats
            # The estimate is for after the step, which squares the gap.
            after = jnp.where(
                self.options.polishes, jnp.where(is_settled, 0, jnp.inf), exam.decrement
            )
            s = s._replace(
                pending=exam.step, estimate=jnp.where(over | searching, s.estimate, after)
            )
        else:
            # The solver's estimate is off by a factor that this step has measured. Check again
            # after real progress, but within a decade, since that factor drifts.
            shortfall = jnp.clip(self.tol * size / exam.decrement, *_RECHECK)
            check_below = jnp.where(
                examiner.repeats == 0, shortfall * before.estimate, jnp.asarray(s.check_below)
            )
            s = s._replace(check_below=check_below)
            due, ends = (
                first_of((repeats, Phase.EXAMINE), otherwise=Phase.SOLVER),
                self.is_met(s) | (over & ~repeats),
            )
        s = self.enter(s, due, ends | searching, inquiry.searches < MOST_SEARCH_STEPS)
        left = None if sampled is None else jnp.int32(0)
        turned = s, Examiner(inquiry, progress, jnp.where(repeats, examiner.repeats + 1, 0), left)
        if sampled is None:
            return turned
        s, subsamples = self._after_a_subsample(before, exam, examiner.subsamples)
        return select(
            sampled, (s, examiner._replace(inquiry=inquiry, subsamples=subsamples)), turned
        )

    def _after_a_subsample(
        self, s: State, exam: Examination, subsamples: Any
    ) -> tuple[State, Array]:
        """End the fit, take the sample's step, or examine again. Also the subsamples left."""
        aim, theta = self.aim(s.steps), s.point.theta
        s = s._replace(existence=jnp.maximum(s.existence, exam.existence))
        # No Newton step follows to settle a rare column's weight, so it must be settled already.
        (unsettled,) = totals(1.0 * (exam.step**2 > aim * jnp.maximum(theta**2, _SMALL_WEIGHT**2)))
        s = s._replace(estimate=exam.decrement, pending=exam.step, retries=jnp.int32(0))
        ends = exam.exact & (exam.bound <= self.largest_bound(s))
        ends &= ~(self.options.polishes & (unsettled > 0))
        is_far = exam.decrement > _SUBSAMPLED_GAIN * aim * s.point.size
        gives_up = self.is_over(s) | (exam.exact & is_far)
        due = first_of((exam.exact & ~gives_up, Phase.WARM_START), otherwise=Phase.EXAMINE)
        s = s._replace(bound=jnp.where(ends, exam.bound, s.bound))
        return self.enter(s, due, ends), jnp.where(gives_up, 0, subsamples - 1)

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

    def _with_a_rows_ridge(self, sampled: Array) -> Objective:
        """One row's worth keeps a rare column that the sample separates from running off."""
        objective, survey = self.objective, self.survey
        ridge = jnp.minimum(survey.entropy, 1) * survey.concentration * objective.form.stride / 4
        l2 = objective.penalty.l2 + jnp.where(sampled & ~objective.is_free_bias, ridge, 0)
        return objective.replace(penalty=objective.penalty.replace(l2=l2))

    def _on_the_sample(self, s: State, point: Point, stuck: Array) -> State:
        """Near the sample's optimum, start there on all rows. Its curvature is nearly theirs."""
        # That optimum misses by about one over twice its rows for each coefficient. Steps far
        # past that are for the sake of the curvature that they teach.
        miss = point.theta.size * self.survey.concentration * self.objective.form.stride
        aim = miss / _SAMPLE_POLISH
        start = self.survey.null.penalised(self.objective.penalty)
        warm = s._replace(
            phase=jnp.int32(Phase.WARM_START.value),
            point=start,
            estimate=jnp.full_like(s.estimate, jnp.inf),
            pending=point.theta - start.theta,
            progress=Progress.none(start),
        )
        return select(stuck | ~(s.estimate > aim * point.value), warm, s._replace(point=point))
