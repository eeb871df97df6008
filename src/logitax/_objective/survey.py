"""One look at the data before the first step: validity, class shares, and the columns' shape.

It holds for any penalty, so a sweep or a path pays for it once. It has no derivative.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._core.devices import AxisName
from .._core.exact import add_to_last, power_of_two_near, reciprocal
from .._core.kernels import sum_over, totals
from .._core.stages import constant, stage
from .._core.tolerances import tolerances
from .._core.transforms import Static
from .._designs import Block, Frame
from .._likelihoods import Annotated
from .._penalties import Penalty
from .correlation import Correlation, RowSpan, correlation_of, row_span_of
from .form import Form
from .objective import Objective, Point, Rows, make_objective
from .problem import Problem

_CONSTANT = 1e-6  # A variance this small beside the mean square is rounding.


class Survey(NamedTuple):
    """Moments are of the solver's columns, with the rows' weights.

    Attributes:
        valid: whether every row that has weight is valid.
        means: the columns' means.
        squares: their mean squares.
        correlation: None unless the form calls for it.
        row_span: likewise.
        null: the best fit with no weights, or with an offset one near it. It has no penalty.
        entropy: the loss of predicting the class shares; 1 if there is only one class.
        concentration: the sum of the squared weights: one over the effective number of rows.
        total_square: the sum of the `squares`.
        present: the classes that have weight.
        lacks_class: whether a free bias runs to infinity for a class that has no weight.
        has_one_class: whether it does so for all classes but one, which leaves nothing to fit.
        masks: whether the offset keeps a present class off some rows.
    """

    valid: Bool[Array, ""]
    means: Float[Array, " p"]
    squares: Float[Array, " p"]
    correlation: Correlation | None
    row_span: RowSpan | None
    null: Point
    entropy: Float[Array, ""]
    concentration: Float[Array, ""]
    total_square: Float[Array, ""]
    present: Bool[Array, " classes"]
    lacks_class: Bool[Array, ""]
    has_one_class: Bool[Array, ""]
    masks: Bool[Array, ""]

    @property
    def variances(self) -> Float[Array, " p"]:
        """Zero for a column that is constant within rounding."""
        variances = self.squares - self.means**2
        return jnp.where(variances > _CONSTANT * self.squares, variances, 0)

    @property
    def squared_outlier(self) -> Float[Array, ""]:
        """No entry's square exceeds the sum of them all; 64 allows for uneven weights."""
        most = 64 * self.total_square * reciprocal(power_of_two_near(self.concentration))
        return jnp.fmax(most, tolerances(most.dtype).largest_outlier ** 2)

    @property
    def is_in_range(self) -> Bool[Array, ""]:
        """Whether no square has overflowed, nor a penalty that is in proportion to one."""
        return self.squared_outlier < jnp.finfo(self.squares.dtype).max ** 0.8

    def penalised(self, point: Point, penalty: Penalty) -> Point:
        """`point.penalised`. The elastic net adds nothing to the null model."""
        return point if point is self.null and penalty.is_elastic_net else point.penalised(penalty)

    def of_columns(self, columns: Any) -> "Survey":
        def take(values: Any) -> Any:
            return None if values is None else values[..., columns]

        null, correlation = self.null, self.correlation
        return self._replace(
            means=take(self.means),
            squares=take(self.squares),
            correlation=correlation and correlation._replace(vectors=take(correlation.vectors)),
            null=null._replace(
                theta=take(null.theta), gradient=take(null.gradient), moments=take(null.moments)
            ),
        )


def prepare(
    problem: Problem, form: Form, axis_name: AxisName = None, frame: Frame | None = None
) -> tuple[Objective, Survey]:
    """The objective, which has no penalty yet, and the survey. Without a `frame` it chooses one."""
    unpenalised = problem.with_only(Penalty(np.zeros((), problem.dtype)))
    follows_shares = problem.has_free_bias and problem.likelihood.is_log_loss
    follows_shares &= not (problem.firth or problem.has_prior)
    settings = Static((axis_name, follows_shares))
    objective, survey, support = _survey(constant(unpenalised), frame, form.of_a_pass, settings)
    if form.correlation:
        correlation = correlation_of(problem, objective, survey.squares, support)
        survey = survey._replace(correlation=correlation)
    if form.row_span:
        survey = survey._replace(row_span=row_span_of(objective, survey.means, support))
    return objective.replace(form=form), survey


@stage
def _survey(
    problem: Problem, frame: Frame | None, form: Form, settings: Static
) -> tuple[Objective, Survey, Array | None]:
    """Also the rows that have weight.

    If the fit `follows_shares`, its bias matches them, and drives out a class that has none.
    """
    (axis_name, follows_shares), X, support = settings.value, problem.X, None
    if (weight := problem.sample_weight) is not None:
        support = _union_over_lanes(X.values, (weight > 0) & (weight >= 0).all())
    if frame is None:
        frame = X.frame(support, problem.has_free_bias, axis_name).with_bias(problem.use_bias)
    objective, valid = make_objective(problem, frame, form, axis_name)
    design, labels = objective.design, objective.loss.log_loss

    def tally(block: Block, rows: Rows) -> tuple[Array, Any]:
        y, weight, offset = Annotated.plain(rows.y), rows.weight, rows.offset
        sums = labels.tally(y, weight, block.total)
        if offset is None:
            return sums, None
        is_open, lead = labels.open_pairs(offset, y), labels.pair_logits(offset)
        # A class is never masked on its own rows, so its typical offset is taken from those.
        lead = labels.targets(y) * (lead - lead.max(0))
        return sums, block.total(jnp.stack([lead, is_open, ~is_open]), weight)

    sums, offsets = design.reduce(tally, objective.rows)
    shares, present, limits = sums[:-1], sums[:-1] > 0, tolerances(sums.dtype)
    log_shares = jnp.log(jnp.where(present, shares, limits.negligible_loss / 2))
    lacking, masked, lead = ~present, False, 0
    if offsets is not None:
        lead, opened, closed = offsets
        lead /= jnp.where(present, shares, 1)
        lacking, masked = ~present & (opened > 0), present & (closed > 0)
    entropy, n_present, n_lacking, n_masked, concentration = totals(
        -shares * log_shares, present, lacking, masked, sums[-1] * (1 / len(shares))
    )

    objective = objective.replace(loss=objective.loss.given(present, follows_shares))
    bias = jnp.zeros_like(shares, shape=labels.by_class)
    if follows_shares:
        bias = objective.loss.log_loss.logits_of(log_shares - lead)

    if follows_shares and labels.by_class and offsets is None:
        at_null, means, squares, broken = _at_the_shares(objective, shares)
    else:
        at_null, means, squares, broken = _at_the_bias(objective, bias)
    survey = Survey(
        valid=valid & (broken == 0),
        means=means,
        squares=squares,
        correlation=None,
        row_span=None,
        null=Point(add_to_last(jnp.zeros_like(at_null[1]), bias), *at_null),
        entropy=jnp.where(n_present < 2, 1, entropy),
        concentration=concentration,
        total_square=totals(squares)[0],
        present=present,
        lacks_class=follows_shares & (n_lacking > 0),
        has_one_class=follows_shares & (n_lacking > 0) & (n_present < 2),
        masks=n_masked > 0,
    )
    return objective, survey, support


def _at_the_bias(objective: Objective, bias: Array) -> tuple[Any, Array, Array, Array]:
    """The null model's sums as in a `Point`, the columns' moments, and broken rows' weight."""

    def visit(block: Block, rows: Rows) -> tuple:
        z = jnp.broadcast_to(bias[..., None], (*bias.shape, len(rows.weight)))
        *at_null, means = objective.loss_sums(block, rows, rows.with_offset(z), True)
        return at_null, means, *_squares_and_broken(block, rows.weight)

    return objective.design.reduce(visit, objective.rows)


def _at_the_shares(objective: Objective, shares: Array) -> tuple[Any, Array, Array, Array]:
    """The same for a softmax that predicts the class shares in every row."""
    p = shares / sum_over(shares, 0)
    is_most = p > 0.5  # One less its share would cancel.
    not_p = jnp.where(is_most, sum_over(jnp.where(is_most, 0, p), 0), 1 - p)

    def visit(block: Block, rows: Rows) -> tuple:
        targets = objective.loss.log_loss.targets(rows.y)
        residual = p[:, None] * (1 - targets) - not_p[:, None] * targets
        sums = map(block.weighted_sum, (rows.weight * residual, rows.weight))
        return *sums, *_squares_and_broken(block, rows.weight)

    gradient, means, *others = objective.design.reduce(visit, objective.rows)
    log_p, variance = jnp.where(is_most, jnp.log1p(-not_p), jnp.log(p)), p * not_p
    value = jnp.where(p > 0, -p * log_p, 0).sum()
    return (value, gradient, variance, variance[:, None] * means), means, *others


def _squares_and_broken(block: Block, weight: Array) -> tuple[Array, Array]:
    return block.squared().weighted_sum(weight), totals(block.broken * weight)[0]


@jax.custom_batching.custom_vmap
def _union_over_lanes(values: Array, support: Array) -> Array:
    """The rows with weight in any `vmap` lane that shares these `values` of X.

    What is found from those rows is then shared too, which saves each lane its own copy of X.
    """
    return support


@_union_over_lanes.def_vmap
def _union(size: int, batched: list[bool], values: Array, support: Array) -> tuple[Array, bool]:
    shares = batched[1] and not batched[0]
    return _union_over_lanes(values, support.any(0) if shares else support), batched[1] > shares
