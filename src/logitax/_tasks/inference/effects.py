"""What each column does to the probabilities, averaged over rows, with errors by the delta method.

The gradient of each effect is summed over the rows in the centred columns, and only then meets the
covariance's factor. So a year and its square keep their digits.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from ..._core.arrays import after_reading
from ..._core.exact import about
from ..._core.kernels import contract
from ..._core.models import Model, pack, with_encoder, without_nan
from ..._core.stages import run
from ..._core.transforms import Static, is_traced
from ..._designs import Block, Frame, Span
from ..._input import check_alignment, encoder_of, features_for, problem_for
from ..._likelihoods import Logits
from ..._objective import Form, Objective, Problem, Rows, make_objective
from ..._penalties import Theta
from .estimates import Estimates, tested
from .factor import Factor, Spread, spread_of_combinations
from .fitted import Verdict, combine, report
from .given import LOST_IN_ROUNDING, Given, as_factor, read_covariance, weight_names
from .information import NEGLIGIBLE_PROBABILITY
from .levels import MANY_LEVELS
from .quantiles import read_level


class Effects(Estimates):
    """The outcome of `marginal_effects`. It prints as a table.

    For a softmax, each `(d,)` below is `(k, d)`: the effects on each class's probability.

    Attributes:
        names: the `d` weights' names.
        estimate: `(d,)`; NaN for an effect that the data do not identify.
        standard_error: `(d,)`.
        z: `(d,)`, their ratio.
        p_value: `(d,)`, two-sided, from the normal distribution.
        confidence_interval: `(d, 2)`, the lower and upper ends at `level`.
        level: `()`.
        classes: for a softmax, the class of each row of the fields.
    """

    names: tuple[str, ...] = eqx.field(static=True)
    estimate: Float[Array, "*k d"]
    standard_error: Float[Array, "*k d"]
    z: Float[Array, "*k d"]
    p_value: Float[Array, "*k d"]
    confidence_interval: Float[Array, "*k d 2"]
    level: Float[Array, ""]
    classes: tuple[int, ...] = eqx.field(static=True, default=())

    __repr__ = Estimates.__repr__

    def _notes(self) -> list[str]:
        note = (
            "NaN marks an effect that the data do not identify, an error of zero, or a level of a "
            f"factor with over {MANY_LEVELS:,}."
        )
        return [note] if np.isnan(self.standard_error).any() else []


def marginal_effects(
    model: Model,
    covariance: Any,
    X: Any,
    *,
    sample_weight: Any = None,
    offset: Any = None,
    level: Any = 0.95,
) -> Effects:
    """What each weight's column does to the probability, on average over the rows `X`.

    For a number it is the derivative, with the other columns held fixed. For a factor's level it is
    the change from the first level, were every row to take the one and then the other. The columns
    of a model without an encoder are all numbers. The levels of a factor with over 1,024 get NaN.

    Args:
        model: the fitted model.
        covariance: its `Summary` or a matrix, as in `predict_interval`.
        X: `(n, d)`, the rows to average over. They are taken as fixed.
        sample_weight: `(n,)`, their weights in that average.
        offset: `(n,)` or `(n, k)`, added to the logits.
        level: `()`, the coverage of the confidence intervals.
    """
    per_row = dict(sample_weight=sample_weight, offset=offset)
    check_alignment(X, None, per_row)
    features = features_for(model, X)
    if features.options:
        raise ValueError(
            "`marginal_effects` is not defined for `Choices`, where a column acts on one option at "
            "a time. Use `jax.jacobian` of `predict_proba` in the features."
        )
    problem = problem_for(model, features, np.zeros(features.shape[:1]), **per_row)
    if problem.offset is not None and problem.likelihood.shape:  # Any class that is not masked.
        problem = problem.replace(y=problem.offset.argmax(0).astype(problem.dtype))
    encoder = encoder_of(model.encoder, X)
    given = read_covariance(covariance, model, problem.dtype)
    level = read_level(level, problem.dtype)
    arguments = problem, with_encoder(model, None), given, level, Static(encoder and encoder._spans)
    fields, valid, is_rounded = run(_effects, *arguments, staged=False)
    report(Verdict(valid, valid, valid), problem, model, X)
    names = weight_names(model, covariance, X)
    if not (is_traced(is_rounded) or isinstance(given, Factor)) and is_rounded.any():
        raise ValueError(f"The error of {names[np.argmax(is_rounded)]!r} {LOST_IN_ROUNDING}")
    classes = tuple(range(*problem.likelihood.shape or [0]))
    return after_reading(arguments, Effects(names, **fields, classes=classes))


def _effects(
    problem: Problem, model: Model, given: Given, level: Array, spans: Static
) -> tuple[dict[str, Array], Bool[Array, ""], Bool[Array, " d"]]:
    factor, d = as_factor(model, given), problem.X.shape[1]
    factors: tuple[Span, ...] = spans.value or ()
    numbers = np.delete(np.arange(d), [j for span in factors for j in span.columns])
    # A level is set or not, so it has no centre here, though the summary of an array may have one.
    center = jnp.where(np.isin(np.arange(d), numbers), factor.center, 0)
    frame = Frame(center, jnp.ones_like(center)).with_bias(problem.use_bias)
    objective, valid = make_objective(problem, frame, Form(False, False), None)
    model, is_number = without_nan(model)
    valid &= is_number & ~(problem.X.broken_rows() & jnp.greater(problem.row_weights, 0)).any()
    averages = _Averages(objective, about(frame.center, pack(model).astype(problem.dtype)), factor)

    levels = np.array(
        [(j, *span) for span in factors if span.size <= MANY_LEVELS for j in span.columns], np.int32
    )
    parts = []
    if len(numbers):
        parts.append(
            (numbers, lax.map(lambda unit: averages.slopes(unit, numbers), averages.units))
        )
    if len(levels):
        parts.append((levels[:, 0], jax.tree.map(jnp.transpose, lax.map(averages.change, levels))))

    estimate = error = jnp.full((len(averages.units), d), jnp.nan, problem.dtype)
    is_rounded = jnp.zeros(d, bool)
    for columns, (values, (variance, unidentified, rounded)) in parts:
        known = valid & ~unidentified
        is_sure = known & ~rounded & (variance > 0)
        estimate = estimate.at[:, columns].set(jnp.where(known, values, jnp.nan))
        root = jnp.sqrt(jnp.where(is_sure, variance, 1))
        error = error.at[:, columns].set(jnp.where(is_sure, root, jnp.nan))
        is_rounded = is_rounded.at[columns].set((known & rounded).any(0))
    shape = model.weights.shape
    return tested(estimate.reshape(shape), error.reshape(shape), level), valid, is_rounded


class _Averages:
    """A *unit* picks out one class's logit, and so one probability."""

    def __init__(self, objective: Objective, theta: Theta, factor: Factor):
        self.objective, self.theta, self.factor = objective, theta, factor
        self.k, self.p = factor.basis.shape[1:]
        self.units = jnp.eye(self.k, dtype=theta.dtype).reshape(self.k, *theta.shape[:-1], 1)
        rows = factor.for_rows()
        may_separate = ((rows.flatness > 0) & (rows.basis != 0).any((1, 2))).any()
        self.negligible = jnp.where(may_separate, NEGLIGIBLE_PROBABILITY, 0)

    def slopes(self, unit: Array, columns: np.ndarray) -> tuple[Array, Spread]:
        """Of one probability, in each of these columns."""

        def visit(block: Block, rows: Rows) -> tuple[Array, Array]:
            z = rows.logits(block, self.theta)
            slope, bend = jax.linearize(lambda z: self._slope(z, rows, unit), z)
            bends = jax.vmap(bend)(self.units + 0 * z)
            return block.total(slope, rows.weight), block.weighted_sum(rows.weight * bends)

        slope, bends = self.objective.design.reduce(visit, self.objective.rows)
        weights = self.theta.reshape(self.k, -1)[:, columns].T
        own = slope.reshape(-1, 1) * (columns[:, None, None] == jnp.arange(self.p))
        return contract("jk,k->j", weights, slope.ravel()), self._spread(
            combine(weights, bends).reshape(own.shape) + own
        )

    def change(self, level: Array) -> tuple[Array, Spread]:
        """Of each probability, from a factor's first level to this one."""
        (column, start, size, dropped), places = level, jnp.arange(self.p)
        in_factor = (places >= start) & (places < start + size)
        ends = jnp.stack([places == column, (places == start) & (dropped == 0)])
        likelihood = self.objective.loss.log_loss

        def visit(block: Block, rows: Rows) -> tuple[Array, ...]:
            others = rows.logits(block, jnp.where(in_factor, 0, self.theta))
            logits = [others + (self.theta * end).sum(-1, keepdims=True) for end in ends]
            after, before = map(likelihood.probabilities, logits)
            slopes = jnp.stack(
                [jax.vmap(self._slope, (None, None, 0))(z, rows, self.units) for z in logits]
            )
            return (
                block.total(after - before, rows.weight),
                block.total(slopes, rows.weight),
                block.weighted_sum(rows.weight * (slopes[0] - slopes[1])),
            )

        change, slopes, of_others = self.objective.design.reduce(visit, self.objective.rows)
        of_own = slopes[0, ..., None] * ends[0] - slopes[1, ..., None] * ends[1]
        spread = self._spread(jnp.where(in_factor, of_own, of_others))
        # A separated level has no slope left, so its own weights are asked whether they are known.
        contrasts = self.factor.balanced(self.units.reshape(self.k, self.k, 1))
        own = self._spread(contrasts * jnp.subtract(*ends.astype(contrasts.dtype)))
        return change.ravel(), spread._replace(
            is_unidentified=spread.is_unidentified | own.is_unidentified
        )

    def _slope(self, z: Logits, rows: Rows, unit: Array) -> Logits:
        """A probability's gradient in the logits. What is left of a separated one's is dropped."""
        likelihood = self.objective.loss
        curvature = likelihood.curvature(z, rows.y)
        curvature = jnp.where(curvature < self.negligible, 0, curvature)
        return likelihood.curve(curvature, rows.y, unit + 0 * z)

    def _spread(self, gradients: Array) -> Spread:
        center = self.objective.design.frame.center
        gradients = self.factor.recentred(gradients.reshape(-1, self.k, self.p), center)
        spread = spread_of_combinations(self.factor, gradients)
        return spread._replace(covariance=jnp.diagonal(spread.covariance))
