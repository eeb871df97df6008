"""One objective as the user states it. Its shapes have been checked, and its values have not.

Nothing can raise inside a trace. So each method replaces invalid values by harmless ones, and says
whether it had to. Replacing them, not just masking their results, keeps NaN out of derivatives.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from .._core.devices import AxisName, psum
from .._core.exact import power_of_two_near
from .._core.kernels import totals
from .._core.models import Model, pack, without_nan
from .._core.module import Module
from .._core.stages import stage
from .._core.transforms import Static
from .._designs import Features, Frame
from .._likelihoods import Annotated, Likelihood, Logits
from .._penalties import Penalty, Theta


class Problem(Module):
    """Arrays may still be on the host. All but X have their rows last.

    Attributes:
        X: `(n, d)`.
        y: `(n,)` or `(k, n)`.
        sample_weight: `(n,)` or None.
        offset: `(n,)`, `(k, n)` or None.
        penalty: the elastic net. Its strengths are `()` or `(d,)`.
        n_features: how many columns are the user's, if the rest are padding.
        terms: the user's own penalties.
        standardize: whether the penalties act on the weights of columns of unit variance.
        units: `(d,)`, the columns' standard deviations, once `with_units` has found them.
        firth: whether Jeffreys' prior is the penalty.
        has_prior: whether a term is a `Prior`, so that the rows may have no weight at all.
        row_data: None, or the tree that the user's loss takes.
    """

    X: Features
    y: Any
    sample_weight: Any
    offset: Any
    penalty: Penalty
    likelihood: Likelihood
    use_bias: bool = eqx.field(static=True)
    penalize_bias: bool = eqx.field(static=True)
    n_features: Any = None
    terms: tuple[Any, ...] = ()
    standardize: bool = eqx.field(static=True, default=False)
    units: Any = None
    firth: bool = eqx.field(static=True, default=False)
    has_prior: bool = eqx.field(static=True, default=False)
    row_data: Any = None

    @property
    def is_standard(self) -> bool:
        """Whether it is the log loss with the elastic net."""
        return self.likelihood.is_log_loss and not self.terms and not self.firth

    @property
    def kink(self) -> str | None:
        """The name of a penalty that has kinks, if there is one."""
        proximal = (term.name for term in self.terms if term.is_proximal)
        return next(proximal, None if self.penalty.is_smooth else "`l1`")

    @property
    def size(self) -> int:
        """The number of coefficients."""
        return math.prod(self.likelihood.by_class) * (self.X.shape[1] + self.use_bias)

    @property
    def zero_weights(self) -> Float[Array, "*k d"]:
        return jnp.zeros((*self.likelihood.by_class, self.X.shape[1]), self.dtype)

    @property
    def dtype(self) -> np.dtype:
        """What is computed in. Only a dense X may be narrower."""
        return self.y.dtype

    @property
    def has_free_bias(self) -> bool:
        return self.use_bias and not self.penalize_bias

    @property
    def row_weights(self) -> Float[ArrayLike, " n"]:
        ones = self.sample_weight is None
        return jnp.ones(self.X.shape[0], self.dtype) if ones else self.sample_weight

    @property
    def is_padding(self) -> Bool[Array, " p"]:
        d, column = self.X.shape[1], jnp.arange(self.X.shape[1] + self.use_bias)
        return (column >= (d if self.n_features is None else self.n_features)) & (column < d)

    @property
    def column_units(self) -> Float[Array, " p"]:
        return jnp.pad(self.units, (0, int(self.use_bias)), constant_values=1)

    @property
    def penalty_frame(self) -> Frame | None:
        """Columns on which a standardized penalty is near its stated strength, whatever theirs."""
        if self.units is None:
            return None
        scale = power_of_two_near(lax.stop_gradient(self.column_units))
        return Frame(jnp.zeros_like(scale), scale)

    def penalty_coefficients(self, model: Model) -> Theta:
        """In the `penalty_frame`."""
        coefficients, frame = pack(without_nan(model)[0]), self.penalty_frame
        return coefficients if frame is None else coefficients * frame.scale

    def total_weight(self, axis_name: AxisName = None) -> Float[Array, ""]:
        """What the mean loss is divided by: one, if there is nothing but a prior."""
        total = self._sum_of_weights(axis_name)
        return jnp.where(total > 0, total, 1)

    def _sum_of_weights(self, axis_name: AxisName) -> Float[Array, ""]:
        if self.sample_weight is None:
            return jnp.asarray(psum(self.X.shape[0], axis_name), self.dtype)
        weight = self.sample_weight
        return psum(jnp.where(is_nonnegative(weight), weight, 0).sum(), axis_name)

    def with_only(self, penalty: Penalty) -> "Problem":
        return self.replace(penalty=penalty, terms=(), standardize=False, units=None, firth=False)

    def judged_by(self, likelihood: Likelihood) -> "Problem":
        """Held-out rows, less those of a class that the fit never saw: every model fails them."""
        labels = likelihood.log_loss
        unseen = (labels.targets(self.y) > 0) & ~labels.open_pairs(None, self.y)
        kept = ~unseen.any(0) | ~labels.is_label(self.y)
        weight = jnp.multiply(self.row_weights, kept)
        return self.replace(sample_weight=weight, likelihood=likelihood, has_prior=False)

    def column_penalty(
        self, axis_name: AxisName = None, frame: Frame | None = None
    ) -> tuple[Penalty, Bool[Array, ""]]:
        """The penalty on the weights and then the bias, and whether it was valid.

        It is on the user's coefficients, or on those of the `frame`'s columns.
        """
        n_penalised = self.X.shape[1] + (self.use_bias and self.penalize_bias)
        is_penalised = np.arange(n_penalised + self.has_free_bias) < n_penalised

        def per_column(strength: Array) -> Array:
            strength = jnp.where(is_nonnegative(strength), strength, 0)
            if strength.size != 1:
                strength = jnp.pad(strength, (0, int(self.has_free_bias)))
            strength = jnp.where(is_penalised, strength, 0)
            return strength if self.n_features is None else jnp.where(self.is_padding, 1, strength)

        valid = [is_nonnegative(each).all() for each in jax.tree.leaves(self.penalty)]
        for term in self.terms:
            valid += [
                is_nonnegative(term.strength),
                *dict(term.requirements(self.zero_weights)).values(),
            ]
        net, terms = jax.tree.map(per_column, self.penalty), self.terms
        if self.units is not None:
            terms = tuple(term.standardized(self.units, self.zero_weights) for term in terms)
        if frame is not None:
            terms = tuple(
                term.for_columns_less(frame.center).for_columns_divided_by(frame.scale)
                for term in terms
            )
        if self.units is not None:  # As one ratio, since either square alone may overflow.
            scale = 1 if frame is None else frame.scale
            net = net.for_columns_divided_by(scale / self.column_units)
        elif frame is not None:
            net = net.for_columns_divided_by(frame.scale)
        if any(term.reaches_bias for term in terms):
            # Beside the total loss, the other penalties count once for each row.
            share, has_rows = 1 / self.total_weight(axis_name), self._sum_of_weights(axis_name) > 0
            net = jax.tree.map(lambda strength: strength * has_rows, net)
            net = net.replace(floor=jnp.astype(~has_rows, self.dtype))
            terms = tuple(
                term.replace(strength=term.strength * (share if term.reaches_bias else has_rows))
                for term in terms
            )
        smooth = tuple(term for term in terms if not term.is_proximal)
        proximal = next((term for term in terms if term.is_proximal), None)
        is_valid = functools.reduce(jnp.logical_and, valid)
        return net.replace(smooth=smooth, proximal=proximal), is_valid

    def annotated(self, y: Array) -> Any:
        """Labels as the loss takes them. A row of no weight borrows the data that it lacks."""
        if self.row_data is None or self.sample_weight is None:
            return y if self.row_data is None else Annotated(y, self.row_data)

        def mend(leaf: Array) -> Array:
            heaviest = jnp.asarray(leaf)[..., jnp.argmax(self.sample_weight), None]
            return jnp.where(jnp.isfinite(leaf) | (self.sample_weight != 0), leaf, heaviest)

        return Annotated(y, jax.tree.map(mend, self.row_data))

    def rows(self, axis_name: AxisName) -> tuple[Array, Array, Array | None, Bool[Array, ""]]:
        """Labels, weights that sum to one and offsets, and whether they were valid."""
        labels, offset, weight = self.likelihood.log_loss, self.offset, self.row_weights
        sound = labels.is_label(self.y)
        y = labels.normalise(jnp.where(sound, self.y, 0))
        if offset is not None:
            offset, sound_offset = labels.clean_offset(offset, y)
            sound &= sound_offset
        usable = sound & is_nonnegative(weight)
        (faults,) = totals(lax.stop_gradient(~usable & (weight != 0)).astype(y.dtype))
        faults += jnp.logical_not(self.likelihood.is_a_sum_over_rows(y.dtype))
        if self.sample_weight is None:  # Every row counts, and a fault voids them all.
            total = jnp.asarray(psum(len(sound), axis_name), y.dtype)
            return y, jnp.divide(weight, total), offset, psum(faults, axis_name) == 0
        weight = jnp.where(usable, weight, 0)
        faults, total = psum((faults, weight.sum()), axis_name)
        valid = (faults == 0) & ((total > 0) | self.has_prior) & (total < jnp.inf)
        return y, weight / jnp.where(valid & (total > 0), total, 1), offset, valid

    def mean(
        self, measure: Callable[[Logits, Array], Array], model: Model, axis_name: AxisName = None
    ) -> Float[Array, ""]:
        """The weighted mean of `measure(logits, labels)`; NaN if anything is invalid."""
        z, y, weight, valid = self.logits(model, axis_name)
        return jnp.where(valid, psum(weighted(measure(z, y), weight).sum(), axis_name), jnp.nan)

    def mean_loss(self, model: Model, axis_name: AxisName = None) -> Float[Array, ""]:
        return self.mean(lambda z, y: self.likelihood.loss(z, self.annotated(y)), model, axis_name)

    def logits(
        self, model: Model, axis_name: AxisName
    ) -> tuple[Logits, Array, Array, Bool[Array, ""]]:
        """The logits, then labels and weights as in `rows`, and whether all of them are valid."""
        y, weight, offset, valid = self.rows(axis_name)
        model, is_number = without_nan(model)
        z, broken = linear(model, self.X.finite()).T, self.X.broken_rows()
        valid &= is_number & (psum((broken & (weight > 0)).sum(), axis_name) == 0)
        return z if offset is None else z + offset, y, weight, valid

    def value(self, model: Model, axis_name: AxisName = None) -> Float[Array, ""]:
        """The objective, in the form that users differentiate; NaN if anything is invalid."""
        penalty, valid = self.column_penalty(axis_name, self.penalty_frame)
        of_penalty = penalty.stated_value(self.penalty_coefficients(model))
        return jnp.where(valid, self.mean_loss(model, axis_name) + of_penalty, jnp.nan)


def linear(model: Model, X: Features) -> Float[Array, "..."]:
    """The logits without an offset, rows first."""
    z = X.times(model.weights)
    return z if model.bias is None else z + model.bias


def with_units(problem: Problem, axis_name: AxisName) -> Problem:
    """`problem`, ready for its penalties to be evaluated."""
    if not problem.standardize:
        return problem
    return problem.replace(units=_deviations(problem, Static(axis_name)))


@stage
def _deviations(problem: Problem, axis: Static) -> Array:
    """One for a constant column, which has nothing to standardise."""
    variance, scale = problem.X.variances(problem.rows(axis.value)[1], axis.value)
    return jnp.where(variance > 0, jnp.sqrt(jnp.where(variance > 0, variance, 1)) * scale, 1)


def weighted(each: Float[Array, " rows"], weight: Float[Array, " rows"]) -> Float[Array, " rows"]:
    """A weight of zero removes even a NaN."""
    return weight * jnp.where(jnp.isfinite(each) | (weight > 0), each, 0)


def is_nonnegative(x: ArrayLike) -> Bool[Array, "..."]:
    """False for NaN and infinity too."""
    return jnp.greater_equal(x, 0) & jnp.less(x, jnp.inf)
