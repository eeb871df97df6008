"""Running the loop, after a first step that solves a much smaller problem if the form has one.

It is only a step. The whole objective is evaluated where it lands, and the fit is proven or
finished as usual. So a poor small problem costs time, and nothing else.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._core.control import select, when, while_loop
from .._core.exact import add_to_last, reciprocal
from .._core.kernels import contract, totals
from .._core.stages import looping_stage, may_be, stage
from .._designs import DenseMatrix, Frame, Layout
from .._newton import Existence, decide_existence
from .._objective import Form, Objective, Point, Survey
from .._penalties import Penalty, Scalar, Theta
from .loop import iterate, trials
from .options import Options
from .phases import Loop
from .progress import ProgressBar
from .start import Start, begin
from .state import Phase, State

_MOST_INNER_STEPS = 300
_MOST_SETS = 50
_FULLEST = 0.9  # A set with less room than this admits new columns too slowly.
_LIKELY = 0.9  # The KKT ratio from which a column often leaves its kink before the set is solved.


def minimise(
    objective: Objective, survey: Survey, options: Options, start: Start, guess: Theta | None = None
) -> tuple[State, Any]:
    """The last state, and the last `Inquiry`, less its basis. Working sets can use a `guess`."""
    state, examiner = start
    if objective.form.row_span:
        state = _solve_in_row_span(objective, survey, options, state)
    elif objective.form.working_set:
        state = _solve_by_working_sets(objective, survey, options, state, guess)

    end, examiner = iterate(objective, survey, options, state, examiner)
    inquiry = examiner.inquiry._replace(basis=None)
    if options.progress:
        _close_bar(end.steps)
    if (
        options.searches
        and not objective.is_standard_but_for_priors
        and may_be(end.existence, Existence.UNKNOWN)
    ):
        return _search(objective, survey, end, inquiry)
    return end, inquiry


@looping_stage
def _search(objective: Objective, survey: Survey, s: State, inquiry: Any) -> tuple[State, Any]:
    """The loop's own search is for the log loss with the elastic net and priors."""
    needed = s.is_uninterrupted & (s.existence == Existence.UNKNOWN.value)
    existence, witness = when(
        needed,
        lambda: decide_existence(objective, survey, s.point, inquiry, needed),
        (s.existence, inquiry.witness),
    )
    return s._replace(existence=existence), inquiry._replace(witness=witness)


@stage
def _close_bar(steps: Array) -> None:
    ProgressBar.counting("step").report(steps, steps, jnp.bool_(False))


def _inner(options: Options) -> Options:
    return options.replace(max_steps=_MOST_INNER_STEPS, history=0, progress=False, searches=False)


def _may_move(options: Options, s: State) -> Bool[Array, ""]:
    return (s.phase != Phase.DONE.value) & (options.max_steps > 0)


@looping_stage
def _solve_in_row_span(objective: Objective, survey: Survey, options: Options, s: State) -> State:
    """Under an even ridge, the optimal weights are a combination of the centred rows.

    With X X' = U S U', the columns U sqrt(S) give the same logits and the same penalty as X
    (Hastie and Tibshirani, 2004).
    """
    span, (_, scale) = survey.row_span, objective.design.frame
    assert span is not None
    (n, _), d = span.vectors.shape, len(scale) - objective.use_bias
    ones: Any = np.ones(n + objective.use_bias, scale.dtype)
    sizes = jnp.where(np.arange(len(scale)) < d, scale * reciprocal(span.unit), 0)
    # Columns have a mean square of one, as the solver expects. The penalty takes their size.
    l2 = objective.penalty.l2[0] * sizes[0] ** 2
    strengths = jnp.where(span.spectrum > 0, l2 * n / span.spectrum, 1)
    small = objective.replace(
        design=DenseMatrix(span.vectors * n**0.5).design(Frame(0 * ones, ones), None, Layout()),
        penalty=Penalty(jnp.concatenate([strengths, objective.penalty.l2[d:]])),
        form=Form(correlation=False, matrix=False),
    )
    bias = survey.null.theta[..., d:]
    zeros = jnp.zeros((*bias.shape[:-1], len(ones)), l2.dtype)
    null = Point(
        zeros.at[..., n:].set(bias),
        survey.null.value,
        zeros,
        survey.null.variance,
        zeros if objective.loss.by_class else None,
    )
    # The moments only precondition, so those for rows of even weight will do.
    means = ones * (np.arange(len(ones)) >= n)
    small_survey = survey._replace(means=means, squares=ones, row_span=None, null=null)
    # A start of unknown value counts as lost, so the first trial evaluates the null model.
    start = null._replace(value=jnp.full_like(null.value, jnp.inf))
    # An eighth of the gap leaves room for the way back.
    inner = _inner(options).replace(
        tol=options.tolerance(l2.dtype) / 8, chose_tol=jnp.logical_not(options.polishes)
    )
    first, _ = begin(small, small_survey, inner, start, _may_move(options, s) & (l2 > 0))
    end = trials(small, small_survey, inner, first, None)

    factors = jnp.where(span.spectrum > 0, n**0.5 / span.spectrum, 0)
    of_rows = contract("...e,ne->...n", end.point.theta[..., :n] * factors, span.vectors)
    design = objective.design
    sums = design.reduce(lambda block, r: block.weighted_sum(r), design.arrange(of_rows))
    theta = (sums - span.center * sums[..., -1:]) * sizes**2
    bias = end.point.theta[..., n:].sum(-1) - totals(theta * span.center, axis=-1)[0]
    return s._replace(
        phase=jnp.where(_may_move(options, s), Phase.WARM_START.value, s.phase),
        pending=add_to_last(theta, bias) - s.point.theta,
        estimate=end.estimate,
    )


class _Sets(NamedTuple):
    """What one working set hands to the next."""

    point: Point
    start: Theta
    moved: Bool[Array, ""]
    bound: Scalar
    estimate: Scalar
    goes_on: Bool[Array, ""]
    solved: Int[Array, ""]


@looping_stage
def _solve_by_working_sets(
    objective: Objective, survey: Survey, options: Options, s: State, guess: Theta | None
) -> State:
    """Solve a wide lasso on the columns that are off their kinks, or about to be.

    Each set takes one more read of X, to see which other columns want to join (Massias, Gramfort
    and Salmon, 2018). The `guess` is zero wherever the start is.
    """
    size, inner = objective.form.working_set, _inner(options)

    def solve_a_set(last: _Sets) -> _Sets:
        point, start, moved, _, _, enabled, count = last
        ratios = _kkt_ratios(objective, point)
        # The design's last column, which may be the bias, stays last.
        columns = jnp.append(
            lax.top_k(ratios[:-1].astype(jnp.float32), size - 1)[1], len(ratios) - 1
        )
        design, held = objective.design.narrow(columns, ratios[columns] > _LIKELY)
        overflows = (~held & (ratios[columns] > 1)).any()
        has_room = (jnp.isinf(ratios).sum() <= _FULLEST * size) & ~overflows

        def take(leaf: Array) -> Array:
            return leaf[..., columns]

        form = dataclasses.replace(objective.form, matrix=False)  # Products cost less here.
        narrow = objective.replace(
            design=design, penalty=jax.tree.map(take, objective.penalty), form=form
        )
        its_survey = survey.of_columns(columns)
        # Without room it takes no step, but Newton's method still gets to start from the guess.
        first = narrow.evaluate(jnp.where(held, take(start), 0))
        begun = begin(narrow, its_survey, inner, first, enabled & has_room)
        end, _ = iterate(narrow, its_survey, inner, *begun)
        found = _widen(objective, narrow, end.point.theta, columns)

        # What was proven of these columns holds for all, if no other wants to leave its kink.
        outside = _kkt_ratios(objective, found)
        complete = (outside.at[columns].set(jnp.where(held, 0, outside[columns])) <= 1).all()
        solved = Loop(narrow, its_survey, inner).is_met(end)
        better = solved | (found.value < point.value)
        bound, estimate = (
            jnp.where(better & complete, each, jnp.inf) for each in (end.bound, end.estimate)
        )
        goes_on = solved & ~complete & (found.theta != point.theta).any() & (count < _MOST_SETS)
        point = select(better, found, point)
        return _Sets(point, point.theta, moved | better, bound, estimate, goes_on, count + 1)

    enabled, is_lost = _may_move(options, s), s.phase == Phase.WARM_START.value
    point = select(is_lost, survey.null, s.point)
    start = point.theta if guess is None else jnp.where(is_lost, point.theta, guess)
    first = _Sets(point, start, is_lost, s.bound, s.estimate, enabled, jnp.int32(0))
    found, _, moved, bound, estimate, *_ = while_loop(lambda last: last.goes_on, solve_a_set, first)
    known = s._replace(
        bound=jnp.where(moved, bound, jnp.inf), estimate=jnp.where(moved, estimate, jnp.inf)
    )
    loop = Loop(objective, survey, options)
    return select(enabled, loop.arrive(known, found, moved, jnp.int32(Phase.EXAMINE.value)), s)


def _kkt_ratios(objective: Objective, point: Point) -> Float[Array, " p"]:
    """Each column's largest gradient over what its kink can hold; infinite once it is off it."""
    penalty = objective.penalty
    ratios = jnp.where(
        (point.theta != 0) | (penalty.l1 == 0), jnp.inf, jnp.abs(point.gradient) / penalty.l1
    )
    return ratios.reshape(-1, ratios.shape[-1]).max(0)


def _widen(objective: Objective, narrow: Objective, theta: Theta, columns: Array) -> Point:
    """`objective.evaluate` with zeros elsewhere, whose logits need only the working set."""
    logits = narrow.design.scan(lambda block, rows: ((), rows.logits(block, theta)), narrow.rows)[1]
    sums = objective.design.reduce(
        lambda block, part: objective.loss_sums(block, *part), (objective.rows, logits)
    )
    wide = jnp.zeros_like(sums[1]).at[..., columns].set(theta)
    return Point(wide, *sums).penalised(objective.penalty)
