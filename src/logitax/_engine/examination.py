"""An examination: the Newton step, what it proves, and what the fit does next."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from .._core.control import first_of, select
from .._core.kernels import totals
from .._core.transforms import max_over_lanes
from .._newton import MOST_SEARCH_STEPS, Examination, examine
from .._penalties import Scalar
from .phases import Loop
from .state import Ending, Examiner, Phase, State

_NEWTON_PATIENCE = 6  # Examinations without progress.
_MOST_REPEATS = 6  # Examinations of one point. Exactly collinear columns take four to resolve.
_SUBSAMPLED_GAIN = 1e4  # Two steps by the sample's curvature each gain about two decades.
_SMALL_WEIGHT = 0.1  # Of a scaled column. Below it, a weight's error is judged absolutely.
_RECHECK = 0.1, 0.7  # The least and most of its estimate at which a first-order fit is checked.


def examination(loop: Loop, s: State, examiner: Examiner, enabled: Array) -> tuple[State, Examiner]:
    """Find the Newton step: for the fit to take or to be checked by, or for the search."""
    objective, takes_the_step, before = loop.objective, loop.solver.has_curvature, s
    searching, subsamples = s.phase == Phase.SEARCH.value, examiner.will_subsample(s)
    sampled = None if subsamples is None else max_over_lanes(subsamples)
    exam, inquiry = examine(
        objective,
        loop.survey,
        s.point,
        examiner.inquiry,
        searching=searching if loop.searches else None,
        enabled=enabled,
        strict=jnp.where(loop.is_over(s) | (not takes_the_step), jnp.inf, 4 * loop.tol),
        sampled=sampled,
    )
    bound = jnp.where(exam.exact, exam.bound, jnp.inf)
    # Until a basis is resolved, its decrement is too small to measure progress by.
    progress = examiner.progress.after(s.point, exam.bound if inquiry.basis is None else bound)
    stuck = takes_the_step and (progress.idle >= _NEWTON_PATIENCE)
    if objective.is_convex:
        # An earlier bound came through steps whose rise may have been lost in rounding.
        bound = jnp.fmin(bound, jnp.fmax(s.bound, jnp.where(exam.exact, exam.decrement, 0)))
    s = s._replace(
        ending=jnp.maximum(s.ending, Ending.STUCK.value * stuck),
        existence=jnp.maximum(s.existence, exam.existence),
        bound=jnp.where(searching, s.bound, bound),
        estimate=jnp.where(searching, s.estimate, exam.decrement),
        kinked=exam.kinked,
        retries=jnp.int32(0),
    )

    over = loop.is_over(s)
    repeats = ~exam.exact & (examiner.repeats < _MOST_REPEATS - 1) & ~searching
    if takes_the_step:
        repeats &= over
        due, ends = first_of((over, Phase.EXAMINE), otherwise=Phase.NEWTON), over & ~repeats
        estimate = jnp.where(over | searching, s.estimate, _estimate_after(loop, exam, s))
        s = s._replace(pending=exam.step, estimate=estimate)
    else:
        due = first_of((repeats, Phase.EXAMINE), otherwise=Phase.SOLVER)
        ends = loop.is_met(s) | (over & ~repeats)
        s = s._replace(check_below=_next_check(loop, exam, before, examiner.repeats == 0))
    s = loop.enter(s, due, ends | searching, inquiry.searches < MOST_SEARCH_STEPS)
    left = None if sampled is None else jnp.int32(0)
    turned = s, Examiner(inquiry, progress, jnp.where(repeats, examiner.repeats + 1, 0), left)
    if sampled is None:
        return turned
    s, left = _after_a_subsample(loop, before, exam, examiner.subsamples)
    return select(sampled, (s, examiner._replace(inquiry=inquiry, subsamples=left)), turned)


def _estimate_after(loop: Loop, exam: Examination, s: State) -> Scalar:
    """The step squares the gap. A fit that polishes goes on unless that leaves it settled."""
    is_settled = exam.exact & (exam.remainder <= loop.limits.settled_gap * s.point.size)
    return jnp.where(loop.options.polishes, jnp.where(is_settled, 0, jnp.inf), exam.decrement)


def _next_check(loop: Loop, exam: Examination, s: State, is_first: Array) -> Scalar:
    """The estimate at which a solver without curvature is examined again.

    Its own estimate is off by a factor that the first examination of a point measures. The next
    comes after real progress, but within a decade, since that factor drifts.
    """
    shortfall = jnp.clip(loop.tol * s.point.size / exam.decrement, *_RECHECK)
    return jnp.where(is_first, shortfall * s.estimate, jnp.asarray(s.check_below))


def _after_a_subsample(
    loop: Loop, s: State, exam: Examination, subsamples: Any
) -> tuple[State, Array]:
    """End the fit, take the sample's step, or examine again. Also the subsamples left."""
    aim, theta = loop.aim(s.steps), s.point.theta
    s = s._replace(existence=jnp.maximum(s.existence, exam.existence))
    # No Newton step follows to settle a rare column's weight, so it must be settled already.
    (unsettled,) = totals(1.0 * (exam.step**2 > aim * jnp.maximum(theta**2, _SMALL_WEIGHT**2)))
    s = s._replace(estimate=exam.decrement, pending=exam.step, retries=jnp.int32(0))
    ends = exam.exact & (exam.bound <= loop.largest_bound(s))
    ends &= ~(loop.options.polishes & (unsettled > 0))
    is_far = exam.decrement > _SUBSAMPLED_GAIN * aim * s.point.size
    gives_up = loop.is_over(s) | (exam.exact & is_far)
    due = first_of((exam.exact & ~gives_up, Phase.WARM_START), otherwise=Phase.EXAMINE)
    s = s._replace(bound=jnp.where(ends, exam.bound, s.bound))
    return loop.enter(s, due, ends), jnp.where(gives_up, 0, subsamples - 1)
