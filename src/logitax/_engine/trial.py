"""A trial: one pass over X, or over its sample, at a point that the solver or Newton proposes."""

import jax.numpy as jnp
from jaxtyping import Array

from .._core.control import first_of, select
from .._core.transforms import max_over_lanes
from .._objective import Objective, Point
from .line_search import Progress, Verdict, judge, safe_share
from .phases import Loop
from .solver import Proposal
from .state import Ending, Phase, State

_SAMPLE_POLISH = 1e4  # How far past its distance from the true optimum a sample's fit goes.


def trial(loop: Loop, s: State) -> State:
    """Evaluate the objective at one new point, and move there if that is a descent."""
    objective, survey, solver, old = loop.objective, loop.survey, loop.solver, s.point
    is_own, is_newtons = s.phase <= Phase.SOLVER.value, s.phase == Phase.NEWTON.value
    sampled = max_over_lanes(s.phase == Phase.SAMPLE.value) if objective.form.stride else None
    if sampled is not None:
        objective = _with_a_rows_ridge(loop, sampled)

    step, terms, proposal = s.pending, s.pending, None
    if solver.proposes(objective):
        proposal = solver.propose(objective, survey, old, s.memory)
        step, terms = jnp.where(is_own & (s.retries == 0), proposal.move, step), proposal.estimate
    share, estimate = safe_share(objective, survey, old.theta, step, terms)
    share = jnp.where(s.phase == Phase.WARM_START.value, 1, share)  # It aims at a known point.
    if proposal is not None:
        s = s._replace(estimate=jnp.where(is_own, jnp.abs(estimate), s.estimate))
        if not solver.has_curvature:
            return _follow(loop, s, objective.evaluate(step, sampled), proposal)

    new = objective.evaluate(old.theta + share * step, sampled)
    kinked = None if s.kinked is None else share * s.kinked
    is_settled = is_newtons & (s.estimate == 0)
    verdict = judge(objective, survey, old, new, kinked, is_newtons, is_settled)
    retries = verdict.retries & (is_own | is_newtons)
    # A descent only narrows the gap, so what was proven of the last point still holds.
    bound = s.bound + verdict.accepted * verdict.rise
    s = s._replace(
        pending=verdict.retry_length * share * step,
        kinked=None if kinked is None else verdict.retry_length * kinked,
        retries=retries.astype(jnp.int32),
        bound=jnp.where(objective.is_convex | is_newtons, bound, jnp.inf),
        estimate=jnp.where(is_newtons & retries, jnp.inf, s.estimate),
    )
    due = jnp.where(is_newtons & retries, Phase.NEWTON.value, Phase.EXAMINE.value)
    if proposal is None:
        return loop.arrive(s, new, verdict.accepted, due)

    s, stuck = _learn(loop, s, new, verdict, is_own)
    due = jnp.where(is_newtons | stuck, due, Phase.SOLVER.value)
    is_near = False
    if objective.form.subsamples:
        # The estimate is of the last point. A subsample is cheap enough to risk on a guess.
        allowed = jnp.minimum(loop.tol / (2 * objective.form.stride), loop.aim(s.steps))
        is_near = verdict.accepted & (s.estimate * verdict.shrinkage <= allowed * new.size)
    on_all_rows = loop.arrive(s, new, verdict.accepted, due, is_near=is_near)
    if sampled is None:
        return on_all_rows
    on_the_sample = _on_the_sample(loop, s, select(verdict.accepted, new, old), stuck)
    return select(sampled, on_the_sample, on_all_rows)


def _follow(loop: Loop, s: State, new: Point, proposal: Proposal) -> State:
    """A solver without curvature goes wherever it proposes, so long as that is finite."""
    finite = jnp.isfinite(new.value) & jnp.isfinite(new.theta).all()
    stuck = (new.theta == s.point.theta).all() & (proposal.memory is None)
    ending = first_of((~finite, Ending.OVERFLOW), (stuck, Ending.STUCK), otherwise=s.ending)
    s = s._replace(ending=ending, memory=proposal.memory, bound=jnp.full_like(s.bound, jnp.inf))
    return loop.arrive(s, new, finite, s.phase, proposal.is_update)


def _learn(
    loop: Loop, s: State, new: Point, verdict: Verdict, is_own: Array
) -> tuple[State, Array]:
    """The solver learns from its own steps. Also gives whether it is stuck."""
    solver, old = loop.solver, s.point
    secant = verdict.secant._replace(usable=verdict.secant.usable & is_own)
    memory = solver.learn(s.memory, secant, jnp.where(is_own, verdict.best_length, 1))
    progress = s.progress.after(select(verdict.accepted, new, old), s.estimate, verdict.promising)
    norm = verdict.accepted * verdict.squared_norm
    stuck = solver.is_stuck(loop.objective, s.steps, progress.idle, s.estimate / old.size, norm)
    return s._replace(memory=memory, progress=progress), stuck


def _with_a_rows_ridge(loop: Loop, sampled: Array) -> Objective:
    """One row's worth keeps a rare column that the sample separates from running off."""
    objective, survey = loop.objective, loop.survey
    ridge = jnp.minimum(survey.entropy, 1) * survey.concentration * objective.form.stride / 4
    l2 = objective.penalty.l2 + jnp.where(sampled & ~objective.is_free_bias, ridge, 0)
    return objective.replace(penalty=objective.penalty.replace(l2=l2))


def _on_the_sample(loop: Loop, s: State, point: Point, stuck: Array) -> State:
    """Near the sample's optimum, start there on all rows. Its curvature is nearly theirs."""
    # That optimum misses by about one over twice its rows for each coefficient. Steps far
    # past that are for the sake of the curvature that they teach.
    miss = point.theta.size * loop.survey.concentration * loop.objective.form.stride
    aim = miss / _SAMPLE_POLISH
    start = loop.survey.null
    warm = s._replace(
        phase=jnp.int32(Phase.WARM_START.value),
        point=start,
        estimate=jnp.full_like(s.estimate, jnp.inf),
        pending=point.theta - start.theta,
        progress=Progress.none(start),
    )
    return select(stuck | ~(s.estimate > aim * point.value), warm, s._replace(point=point))
