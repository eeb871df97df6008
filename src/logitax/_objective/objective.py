"""Loss, penalty and design together, in the solver's well-scaled coordinates.

Coefficients are one array `theta`: the weights of the design's columns, then the bias. Only the
coordinates change. The objective is the user's, so the penalty is rescaled with the columns.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from .._core.devices import AxisName
from .._core.exact import about
from .._core.kernels import pair, totals
from .._core.models import Model, pack
from .._core.module import Module
from .._designs import Block, Design, Frame, Layout
from .._likelihoods import Likelihood, Logits
from .._penalties import Penalty, Theta
from .form import Form
from .jeffreys import Jeffreys
from .problem import Problem, weighted


class Rows(NamedTuple):
    """Per-row data, arranged by the design. The weights sum to one. `y` may be `Annotated`."""

    y: Any
    weight: Array
    offset: Array | None

    def logits(self, block: Block, theta: Theta) -> Logits:
        return self.with_offset(block.times(theta))

    def with_offset(self, z: Logits) -> Logits:
        return z if self.offset is None else z + self.offset


class Point(NamedTuple):
    """Coefficients, with all that one pass over X says of them.

    Attributes:
        gradient: of the loss and the penalty's smooth part.
        variance: the mean curvature of the loss in each logit.
        moments: for a softmax, each column's sum with that curvature as the weight. A class's
            curvature sits in one corner of the data, and knowing where saves many steps. Also over
            a wide table, where a bound on those sums would magnify the rounding of the bias.
    """

    theta: Theta
    value: Float[Array, ""]
    gradient: Theta
    variance: Float[Array, "*k"]
    moments: Theta | None

    @property
    def size(self) -> Float[Array, ""]:
        """What gaps are relative to. The user's own loss or penalty can be negative."""
        return jnp.abs(self.value)

    @property
    def is_finite(self) -> Bool[Array, ""]:
        return jnp.isfinite(self.value) & jnp.isfinite(self.gradient).all()

    def penalised(self, penalty: Penalty, sign: int = 1) -> "Point":
        """With the penalty added, or for a `sign` of -1 taken away."""
        value = totals(penalty.net_values(self.theta))[0] + penalty.terms_value(self.theta)
        value = value if penalty.floor is None else value + penalty.floor
        gradient = self.gradient + sign * penalty.smooth_gradient(self.theta)
        return self._replace(value=self.value + sign * value, gradient=gradient)


class Objective(Module):
    """Gradients are written out, because autodiff around a `psum` differs between transforms."""

    design: Design
    rows: Rows
    penalty: Penalty
    loss: Likelihood
    form: Form
    use_bias: bool = eqx.field(static=True)
    has_free_bias: bool = eqx.field(static=True)

    @property
    def is_standard(self) -> bool:
        """Whether it is the log loss with the elastic net, of which most is known."""
        return self.loss.is_log_loss and self.penalty.is_elastic_net

    @property
    def is_convex(self) -> bool:
        return self.loss.is_log_loss and self.penalty.is_convex

    @property
    def is_free_bias(self) -> Bool[np.ndarray, " p"]:
        p = len(self.design.frame.scale)
        return self.has_free_bias & (np.arange(p) == p - 1)

    @property
    def has_idle_bias(self) -> Any:
        """Whether no penalty at all tells one shift of a softmax's biases from another."""
        if not (self.has_free_bias and self.loss.by_class and self.penalty.reaches_bias):
            return self.has_free_bias
        zeros = jnp.zeros((*self.loss.by_class, len(self.is_free_bias)), self.rows.weight.dtype)
        return self.idle_shifts(zeros)[-1]

    def idle_shifts(self, theta: Theta) -> Bool[Array, " p"]:
        """The columns in which no smooth penalty tells one shift of all classes from another."""
        penalty, theta = lax.stop_gradient((self.penalty, theta))
        stiffness = jnp.broadcast_to(penalty.stiffness(theta), theta.shape)
        return (stiffness == 0).reshape(-1, theta.shape[-1]).all(0)

    @property
    def is_standard_but_for_priors(self) -> bool:
        penalty = self.penalty
        has_only_priors = all(term.reaches_bias for term in penalty.smooth) and not penalty.proximal
        return self.loss.is_log_loss and has_only_priors

    def with_penalty_of(self, problem: Problem) -> "Objective":
        return self.replace(penalty=_penalty_of(lax.stop_gradient(problem), self.design, self.rows))

    def restated(self, problem: Problem, blocked: bool = True) -> "Objective":
        """The same objective, with the derivatives that `problem` carries."""
        frame, axis_name = self.design.frame, self.design.axis_name
        objective, _ = make_objective(problem, frame, self.form, axis_name, blocked)
        return objective.replace(loss=self.loss.with_values_of(problem.likelihood))

    def evaluate(self, theta: Theta, sampled: Bool[Array, ""] | None = None) -> Point:
        """The value and the gradient, in one pass over X, or over its sample."""
        return self.loss_at(self.penalty.project(theta), sampled).penalised(self.penalty)

    def loss_at(self, theta: Theta, sampled: Bool[Array, ""] | None = None) -> Point:
        """The same without the penalty."""

        def visit(block: Block, rows: Rows) -> tuple:
            return self.loss_sums(block, rows, rows.logits(block, theta))

        sums = self.for_all_rows(self.design.reduce(visit, self.rows, sampled), sampled)
        return Point(theta, self.loss.checked(sums[0]), *sums[1:])

    def for_all_rows(self, sums: Any, sampled: Bool[Array, ""] | None) -> Any:
        """If they are the sample's, each of its rows stands for `stride` of them."""
        if sampled is None:
            return sums
        return jax.tree.map(lambda each: jnp.where(sampled, self.form.stride * each, each), sums)

    def loss_sums(self, block: Block, rows: Rows, z: Logits, means: bool = False) -> tuple:
        """One block's share of a `Point`'s sums, less the penalty; then of the columns' `means`."""
        if not (self.loss.by_class or self.form.row_span):
            loss, force, variance = self.loss.forces(z, rows.y, rows.weight)
            value, variance = block.total(pair(loss, variance), rows.weight)
            if means and not self.loss.shape:
                gradient, sums = block.weighted_sum(pair(force, rows.weight))
                return value, gradient, variance, None, sums
            gradient = block.weighted_sum(force)
            # Options have no bias, so nothing is centred on their means.
            return value, gradient, variance, None, *([jnp.zeros_like(gradient)] if means else [])
        terms = self.loss.terms(z, rows.y)
        # One wide product is faster than two.
        gradient, moments = block.weighted_sum(rows.weight * pair(terms.residual, terms.variance))
        # Without this choice, XLA would take the sum over classes into the total, a kernel each.
        value = block.total(jnp.where(terms.loss == jnp.inf, jnp.nan, terms.loss), rows.weight)
        variance = moments[..., -1] if self.use_bias else block.total(terms.variance, rows.weight)
        return (
            value,
            gradient,
            variance,
            moments,
            *([block.weighted_sum(rows.weight)] if means else []),
        )

    # Forms that can be differentiated.

    def mean_loss(
        self, theta: Theta, total: Callable[[Array], Array] = jnp.sum
    ) -> Float[Array, ""]:
        def visit(block: Block, rows: Rows) -> Array:
            losses = self.loss.loss(rows.logits(block, theta), rows.y)
            return total(weighted(losses, rows.weight))

        return self.design.reduce(visit, self.rows)

    def loss_slope(self, theta: Theta) -> Theta:
        def visit(block: Block, rows: Rows) -> Array:
            residual = self.loss.residual(rows.logits(block, theta), rows.y)
            return block.weighted_sum(rows.weight * residual)

        return self.design.reduce(visit, self.rows)

    # A softmax's loss is the same when all classes' coefficients shift alike.

    def balance(self, change: Theta) -> Theta:
        """`change` less any such shift, in the columns where a smooth optimum has a zero mean."""
        balanced, penalty = self.loss.balance(change), self.penalty
        if penalty.is_elastic_net or not self.loss.by_class:
            return balanced
        is_idle = self.is_free_bias & self.has_idle_bias
        if penalty.proximal is None and all(term.is_quadratic for term in penalty.smooth):
            is_idle = self.idle_shifts(jnp.zeros_like(change))
        return jnp.where(is_idle, balanced, change)

    def best_shift(self, theta: Theta) -> Theta:
        """Of the coefficients that differ by a shift, those of least penalty, however weak."""
        shifted = self.loss.balance(theta, self.penalty.location)
        if self.penalty.is_elastic_net or not self.loss.by_class:
            return shifted
        is_absent = self.loss.without_absent(jnp.ones_like(theta)) == 0  # Not best at zero.
        shifted = jnp.where(is_absent, theta, shifted)
        return jnp.where(self.is_free_bias & self.has_idle_bias, self.loss.balance(theta), shifted)

    # The user's own coordinates.

    def to_user(self, theta: Theta) -> Theta:
        return self.design.frame.to_user(theta)

    def from_user(self, coefficients: Theta) -> Theta:
        return self.design.frame.from_user(coefficients)

    def penalty_as_stated(self) -> tuple[Penalty, Frame]:
        """The penalty in its own coordinates, in which it is well scaled, and the way to them.

        They are the user's, unless a posterior has brought its centre and alone holds the bias.
        """
        center, scale = self.design.frame
        for prior in (t for t in self.penalty.smooth if t.reaches_bias and self.has_free_bias):
            center = -lax.stop_gradient(cast(Any, prior).shift)
        penalty = self.penalty.for_columns_divided_by(1 / scale).for_columns_less(-center)
        return penalty, Frame(center, scale)

    def from_model(self, model: Model) -> Theta:
        """Unlike `from_user`, it keeps the digits of a bias that the columns' centres dwarf."""
        center, scale = self.design.frame
        return about(center, pack(model)) * scale

    def unpack(self, coefficients: Theta) -> Model:
        if not self.use_bias:
            return self.loss.log_loss.model(coefficients, None)
        return self.loss.log_loss.model(coefficients[..., :-1], coefficients[..., -1])


def make_objective(
    problem: Problem, frame: Frame, form: Form, axis_name: AxisName, blocked: bool = True
) -> tuple[Objective, Bool[Array, ""]]:
    """The objective, and whether the labels, weights and offsets were valid."""
    design = problem.X.design(frame, axis_name, Layout(blocked, form.working_set > 0, form.stride))
    y, weight, offset, valid = problem.rows(axis_name)
    rows = Rows(*jax.tree.map(design.arrange, (problem.annotated(y), weight, offset)))
    flags = problem.use_bias, problem.has_free_bias
    penalty = _penalty_of(problem, design, rows)
    return Objective(design, rows, penalty, problem.likelihood, form, *flags), valid


def _penalty_of(problem: Problem, design: Design, rows: Rows) -> Penalty:
    penalty, _ = problem.column_penalty(design.axis_name, design.frame)
    if not problem.firth:
        return penalty
    total = problem.total_weight(design.axis_name)
    return penalty.replace(smooth=(Jeffreys(design, rows.weight, rows.offset, total),))
