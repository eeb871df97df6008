"""The estimator for one penalty."""

import numbers
from typing import Any

import jax
import numpy as np
from sklearn.utils import check_scalar
from sklearn.utils.validation import check_is_fitted

import logitax as lgx

from .._core.transforms import is_traced
from .._input import describe_separation, raise_if_invalid, read_arguments
from .._tasks.fit import fit_silently
from .base import (
    LinearClassifier,
    all_or_nothing,
    as_model,
    check_numbers,
    is_float64,
    warn_as_estimator,
)


class LogisticClassifier(LinearClassifier):
    """Logistic regression for pipelines and grid searches.

    Args:
        lr: None finds the optimum with `solver`. A number selects gradient descent at that rate,
            from weights of 1e-5 and a bias of 1, stopped by `Plateau(tolerance or 1e-5)`.
        epochs: the most updates.
        lmbd: the penalty's strength, against the mean loss. `C` is `1 / (lmbd * S)`, where `S` is
            the sum of the sample and class weights, or the number of rows.
        tolerance: `fit`'s `tol`, or with `lr` the plateau's.
        l1_ratio: the share of the penalty that is L1; None is ridge.
        solver: as in `fit`.
        fit_intercept: whether the model has a bias.
        penalize_intercept: whether the penalty covers the bias.
        class_weight: None, "balanced" or a dict from class to weight.
        multi_class: "multinomial" or "ovr", for more than two classes.
        warm_start: whether `fit` starts from the last fit's coefficients.
        unseen: for a frame's factors, "error" or "zero", as in `Encoder.of`.

    Attributes:
        encoder_: for a frame, its `Encoder`, whose `names` are those of the coefficients.
        classes_: `(k,)`.
        coef_: `(1, d)` for two classes, else `(k, d)`.
        intercept_: `(1,)` or `(k,)`.
        n_iter_: `(1,)`, or `(k,)` for "ovr".
        losses_: `(steps + 1,)`, the last fit's objective at the start and after each update.
            For "ovr", a row for each class, padded with NaN.
        n_features_in_: the number of columns of `X`. With factors it need not be `d`.
        feature_names_in_: their names, if `X` was a table.
    """

    def __init__(
        self,
        lr: float | None = None,
        epochs: int = 1000,
        lmbd: float = 0.01,
        tolerance: float | None = None,
        *,
        l1_ratio: float | None = None,
        solver: Any = None,
        fit_intercept: bool = True,
        penalize_intercept: bool = False,
        class_weight: Any = None,
        multi_class: str = "multinomial",
        warm_start: bool = False,
        unseen: str = "error",
    ):
        self.lr = lr
        self.epochs = epochs
        self.lmbd = lmbd
        self.tolerance = tolerance
        self.l1_ratio = l1_ratio
        self.solver = solver
        self.fit_intercept = fit_intercept
        self.penalize_intercept = penalize_intercept
        self.class_weight = class_weight
        self.multi_class = multi_class
        self.warm_start = warm_start
        self.unseen = unseen

    @all_or_nothing
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> "LogisticClassifier":
        """Fit rows `X`, `(n, d)`, to labels `y`, `(n,)`, with optional weights, `(n,)`."""
        options, earlier = self._fit_options(), getattr(self, "encoder_", None)
        X, classes, labels, weight = self._read(X, y, sample_weight)
        one_vs_rest = len(classes) > 2 and self.multi_class == "ovr"
        n_classes = len(classes) if len(classes) > 2 and not one_vs_rest else None

        def fit_one(labels: Any, init: Any) -> tuple[lgx.FitResult, Any]:
            # `fit` without its warning, which is given below as scikit-learn's.
            call = read_arguments(
                X, labels, sample_weight=weight, n_classes=n_classes, init=init, **options
            )
            result, separating = fit_silently(call)
            if not is_traced(result):
                raise_if_invalid(call, result.status)
            return result, separating

        # Both settings are the thread's own. The history is padded with NaN, which is no fault.
        with jax.enable_x64(is_float64(X)), jax.debug_nans(False):
            init = self._start(classes, X.shape[1], one_vs_rest, earlier)
            if one_vs_rest:
                found = jax.vmap(fit_one)(labels == np.arange(len(classes))[:, None], init)
            else:
                found = fit_one(labels, init)
            result, separating = jax.device_get(found)

        self._keep(result, classes, one_vs_rest)
        self.losses_ = np.array(result.history)[..., : self.n_iter_.max() + 1]
        names = self.encoder_ and self.encoder_.names
        _warn_of_failure(result, describe_separation(separating, X.shape[1], names))
        return self

    @property
    def losses(self) -> np.ndarray:
        """The same as `losses_`."""
        check_is_fitted(self)
        return self.losses_

    def _fit_options(self) -> dict[str, Any]:
        check_scalar(self.epochs, "epochs", numbers.Integral, min_val=0)
        check_numbers(self, lr=np.inf, tolerance=np.inf, l1_ratio=1.0)
        check_scalar(self.lmbd, "lmbd", numbers.Real)
        check_numbers(self, lmbd=np.inf)
        if self.multi_class not in ("multinomial", "ovr"):
            raise ValueError(f"`multi_class` must be 'multinomial' or 'ovr': {self.multi_class!r}.")
        if self.lr is not None and self.solver is not None:
            raise ValueError("`lr` selects gradient descent, so `solver` must then be None.")

        options: dict[str, Any] = dict(
            l2=self.lmbd * (1 - (self.l1_ratio or 0)),
            l1=self.lmbd * self.l1_ratio if self.l1_ratio else None,
            use_bias=self.fit_intercept,
            penalize_bias=self.fit_intercept and self.penalize_intercept,
            max_steps=self.epochs,
            history=True,
        )
        if self.lr is None:
            return options | dict(solver=self.solver, tol=self.tolerance)
        plateau = lgx.Plateau(self.tolerance or 1e-5, window=20)
        return options | dict(solver=lgx.GradientDescent(self.lr), early_stopping=plateau)

    def _start(self, classes: np.ndarray, d: int, one_vs_rest: bool, earlier: Any) -> Any:
        k = len(classes) if len(classes) > 2 else 1
        fitted = hasattr(self, "coef_") and np.array_equal(classes, self.classes_)
        fitted &= None in (earlier, self.encoder_) or earlier == self.encoder_
        if self.warm_start and fitted and self.coef_.shape == (k, d):
            weights, bias = self.coef_, self.intercept_
        elif self.lr is not None:
            weights, bias = np.full((k, d), 1e-5), np.ones(k)
        else:
            return None
        return as_model(weights, bias if self.fit_intercept else None, one_vs_rest)


def _warn_of_failure(result: lgx.FitResult, detail: str) -> None:
    try:
        result.raise_for_status()
    except RuntimeError as failure:
        warn_as_estimator(str(failure), lgx.ConvergenceWarning, detail)
