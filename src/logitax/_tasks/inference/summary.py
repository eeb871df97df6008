"""The coefficient table."""

from collections.abc import Iterable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ..._core.arrays import as_count
from ..._core.models import LogisticRegression, Model, check_model
from ..._core.results import ConvergenceWarning
from ..._core.stages import run, stage
from ..._core.transforms import is_traced
from ..._core.warn import warn
from ..._input import as_feature_names, listed, names_of
from .covariance import Inference, infer
from .estimates import Estimates, row_names, tested
from .factor import Factor
from .fitted import NOT_AT_OPTIMUM
from .levels import MANY_LEVELS
from .quantiles import read_level

_PENALISED = "The fit is penalised: these p-values and intervals are not classical ones."
_UNIDENTIFIED = "NaN marks a coefficient that the data do not identify, or an error of zero."
_ELIMINATED = f"A factor with over {MANY_LEVELS:,} levels gets no robust errors. Use `covariance`."
_SEPARATED = (
    "The data are separated, so the model is not at a finite optimum. Rows of this table with NaN "
    "have no finite estimate: ignore their numbers. {others} For finite estimates of all, use "
    "`firth=True` or `l2`."
)
_CONSTANT = (
    "A column is constant, and so cannot be told from the bias. Drop it, or fit with "
    "`use_bias=False`."
)


class Summary(Estimates):
    """The outcome of `summary`. It prints as a table.

    For a softmax, each `(p,)` below is `(k, p)`, or against a reference class `(k - 1, p)`.

    Attributes:
        names: the `p` coefficients' names: the features, then "bias".
        estimate: `(p,)`.
        standard_error: `(p,)`; NaN for a coefficient that the data do not identify.
        z: `(p,)`, their ratio.
        p_value: `(p,)`, two-sided, from the normal distribution.
        confidence_interval: `(p, 2)`, the lower and upper ends at `level`.
        odds_ratio: `(p,)`, the exponential of the estimate. It is an odds ratio under the log loss.
        level: `()`.
        log_likelihood: `()`, minus the summed loss, without the penalty. With a `loss_fn`, this and
            the next two hold only if that is a negative log-likelihood.
        aic: `()`, from the effective number of coefficients, separated ones included.
        bic: `()`, likewise.
        at_optimum: `()`, whether the model is at a finite optimum of the objective given.
        penalised: `()`, whether any weight is penalised.
        separated: `()`, whether the data are separated, while the estimates that have a standard
            error hold.
        has_constant_column: `()`, whether a column is the bias over again.
        classes: for a softmax, the class of each row of the fields.
        factor: the covariance, for the functions that take a Summary. Its form is private.
    """

    names: tuple[str, ...] = eqx.field(static=True)
    estimate: Float[Array, "*k p"]
    standard_error: Float[Array, "*k p"]
    z: Float[Array, "*k p"]
    p_value: Float[Array, "*k p"]
    confidence_interval: Float[Array, "*k p 2"]
    odds_ratio: Float[Array, "*k p"]
    level: Float[Array, ""]
    log_likelihood: Float[Array, ""]
    aic: Float[Array, ""]
    bic: Float[Array, ""]
    at_optimum: Bool[Array, ""]
    penalised: Bool[Array, ""]
    separated: Bool[Array, ""] | None = None
    has_constant_column: Bool[Array, ""] | None = None
    classes: tuple[int, ...] = eqx.field(static=True, default=())
    factor: tuple[Array, ...] | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"factor": None} | state)  # Pickles of format 2 lack it.

    __repr__ = Estimates.__repr__

    @property
    def odds_ratio_interval(self) -> Any:
        """`(p, 2)`, the exponential of the confidence interval."""
        with np.errstate(over="ignore"):
            is_on_host = isinstance(self.confidence_interval, np.ndarray)
            return (np if is_on_host else jnp).exp(self.confidence_interval)

    def _notes(self) -> list[str]:
        fit = f"Log-likelihood {self.log_likelihood:.2f}, AIC {self.aic:.2f}, BIC {self.bic:.2f}"
        caveats = {
            _failure(self): not self.at_optimum,
            _PENALISED: self.penalised,
            _UNIDENTIFIED: np.isnan(self.standard_error).any() and not self.separated,
            _ELIMINATED: self.factor is not None and Factor(*self.factor).lacks_levels,
            _CONSTANT: self.has_constant_column,
        }
        return [fit, *(text for text, applies in caveats.items() if applies)]


def _failure(table: Summary) -> str:
    if not table.separated:
        return NOT_AT_OPTIMUM
    known = np.array(row_names(table))[~np.isnan(table.standard_error).ravel()]
    others = f"The other rows still hold, as the fit to the data that overlap: {listed(known)}."
    return _SEPARATED.format(others=others if len(known) else "No row holds.")


def summary(
    model: Model,
    X: Any,
    y: Any,
    *,
    feature_names: Iterable[Any] | None = None,
    level: Any = 0.95,
    reference: int | None = None,
    **covariance_options: Any,
) -> Summary:
    """Estimates, standard errors, tests and intervals for a fit.

    Outside a trace it gives a `ConvergenceWarning` if `model` is not at a finite optimum.

    Args:
        model: the fitted model.
        X: `(n, d)`, as given to `fit`.
        y: `(n,)` or `(n, k)`, as given to `fit`.
        feature_names: `d` names; by default those of the model or the frame, or x0, x1 and so on.
        level: `()`, the coverage of the confidence intervals.
        reference: for a softmax, a class to report the others against, as statsmodels and R do.
        **covariance_options: the other arguments of `covariance`, the fit's `l2` among them.
    """
    check_model(model)
    classes = _reported_classes(model, reference)
    read_level(level, float)
    reference = None if reference is None else int(reference)
    inference = infer(model, X, y, reference, False, **covariance_options)
    if feature_names is None:
        feature_names = names_of(model.encoder, X)
    names = as_feature_names(feature_names, model.weights.shape[-1])
    names += ("bias",) * (model.bias is not None)
    level = read_level(level, inference.variance.dtype)
    fields = run(_tabulate, inference, level)
    table = Summary(names, **fields, classes=classes)
    if not is_traced(table) and not table.at_optimum:
        warn(_failure(table), ConvergenceWarning)
    return table


def _reported_classes(model: Model, reference: Any) -> tuple[int, ...]:
    k = 0 if isinstance(model, LogisticRegression) else len(model.weights)
    if reference is not None and as_count(reference, "reference", 0) >= k:
        allowed = f"from 0 to {k - 1}" if k else "None, for a binary model"
        raise ValueError(
            f"`reference` is a class of a softmax. It must be {allowed}, not {reference}."
        )
    return tuple(each for each in range(k) if each != reference)


@stage
def _tabulate(inference: Inference, level: Array) -> dict[str, Any]:
    estimate = inference.estimate
    error = jnp.sqrt(inference.variance).reshape(estimate.shape)
    deviance, size = -2 * inference.log_likelihood, inference.degrees_of_freedom
    return dict(
        tested(estimate, error, jnp.copy(level)),  # A stage would hand back the NumPy array.
        odds_ratio=jnp.exp(estimate),
        log_likelihood=inference.log_likelihood,
        aic=deviance + 2 * size,
        bic=deviance + jnp.log(inference.observations) * size,
        at_optimum=inference.verdict.at_optimum,
        penalised=inference.penalised,
        separated=inference.verdict.separated,
        has_constant_column=inference.has_constant_column,
        factor=tuple(each for each in inference.factor if each is not None),
    )
