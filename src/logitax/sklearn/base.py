"""What the estimators share: reading the data, keeping a fit, and predicting from it."""

import contextlib
import functools
import numbers
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import numpy as np
from scipy import sparse, special
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_array, check_scalar, check_X_y
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

import logitax as lgx

from .._core.arrays import expose_missing, number_labels
from .._core.labels import is_named_row
from .._core.models import with_encoder
from .._core.warn import warn
from .._input import (
    Entries,
    check_indexes,
    column_names,
    columns_of,
    encode_anew,
    encode_with,
    has_names,
    kind_of,
    read_column,
    read_table,
)

Method = TypeVar("Method", bound=Callable[..., Any])

_VALIDATION: dict[str, Any] = dict(accept_sparse="csr", dtype=[np.float64, np.float32])
_TEXT_NEEDS_A_FRAME = (
    "Text is a factor only in a frame. In a pipeline, call `set_output(transform='pandas')`."
)
_OUR_NAMES = {
    "`max_steps`": "`epochs`",
    " or, for two classes, `firth=True`": "",
    "`lambdas`": "values of `lmbd`",
    "`l2": "`lmbd",
    "`tol`": "`tolerance`",
    "penalize_bias": "penalize_intercept",
    "the learning rate": "`lr`",
}


class LinearClassifier(ClassifierMixin, BaseEstimator):
    class_weight: Any
    l1_ratio: float | None
    fit_intercept: bool
    unseen: str = "error"  # Pickles of formats 1 and 2 lack these two.
    encoder_: lgx.Encoder | None = None

    def decision_function(self, X: Any) -> np.ndarray:
        """The logits of `X`, `(n, d)`: shape `(n,)` for two classes, else `(n, k)`."""
        check_is_fitted(self)
        X = self._validate(X, reset=False)
        z = (
            _times(X, self.coef_) if isinstance(X, lgx.Table) else X @ self.coef_.T
        ) + self.intercept_
        return z[:, 0] if len(self.coef_) == 1 else z

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithm of `predict_proba`, `(n, k)`, finite even where that is zero."""
        z = self.decision_function(X)
        if z.ndim == 1:
            return special.log_expit(np.stack([-z, z], axis=1))
        return special.log_softmax(special.log_expit(z) if self._one_vs_rest else z, axis=1)

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each of `classes_`, `(n, k)`."""
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest class of each row, `(n,)`."""
        z = self.decision_function(X)
        return self.classes_[(z > 0).astype(int) if z.ndim == 1 else z.argmax(1)]

    @property
    def model_(self) -> lgx.LogisticRegression | lgx.SoftmaxRegression:
        """The Equinox model, in JAX's current precision. For "ovr", a stack of binary models."""
        check_is_fitted(self)
        model = as_model(self.coef_, self.intercept_ if self._has_bias else None, self._one_vs_rest)
        return with_encoder(model, self.encoder_)

    @property
    def param(self) -> np.ndarray:
        """The weights: `(d,)` for two classes, else `(k, d)`."""
        check_is_fitted(self)
        return self.coef_[0] if len(self.coef_) == 1 else self.coef_

    @property
    def bias(self) -> Any:
        """The bias: a scalar for two classes, else `(k,)`."""
        check_is_fitted(self)
        return self.intercept_[0] if len(self.coef_) == 1 else self.intercept_

    @property
    def penalty(self) -> str:
        """One of "l1", "l2" and "elasticnet", which `SelectFromModel` reads."""
        return {0.0: "l2", 1.0: "l1"}.get(self.l1_ratio or 0.0, "elasticnet")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _validate(self, X: Any, y: Any = "no_validation", *, reset: bool) -> Any:
        """scikit-learn's checks. A table is first read as `fit` reads it, by named columns."""
        if reset:
            is_coded = isinstance(X, lgx.Table) or _has_factors(X)
            encoded, self.encoder_ = (
                encode_anew(X, self.fit_intercept, self.unseen) if is_coded else (X, None)
            )
            if not is_coded and has_names(X):
                self.encoder_ = lgx.Encoder(column_names(X), {}, (), self.unseen)
        else:
            is_coded = self.encoder_ is not None and (
                isinstance(X, lgx.Table) or bool(self.encoder_.levels)
            )
            encoded = encode_with(self.encoder_, X) if is_coded and not is_named_row(X) else X
        if is_coded:
            return self._validate_coded(encoded, y, reset=reset)
        if (names := column_names(X)) is None:
            try:
                return validate_data(self, expose_missing(X), y, reset=reset, **_VALIDATION)
            except ValueError as error:
                if "convert string" not in str(error):
                    raise
                raise ValueError(f"`X` holds text ({error}). {_TEXT_NEEDS_A_FRAME}") from error
        validate_data(self, cast(Any, X), y, reset=reset, skip_check_array=True)
        X = read_table(X, "X", keep_sparse=True, lenient=True)
        if isinstance(X, Entries):
            X = sparse.csr_array((X.values, (X.rows, X.columns)), X.shape)
        _check_finite(X, names)
        if reset:
            return check_X_y(X, y, estimator=self, **_VALIDATION)
        return check_array(X, estimator=self, **_VALIDATION)

    def _validate_coded(self, X: Any, y: Any, *, reset: bool) -> Any:
        assert self.encoder_ is not None
        if not isinstance(X, lgx.Table):  # Rows without names are taken as encoded already.
            return check_array(X, estimator=self, **_VALIDATION)
        numeric = [name for name in X.encoder.columns if name not in X.encoder.levels]
        _check_finite(np.asarray(X.numbers), numeric)
        if not reset:
            return X
        self.feature_names_in_ = np.array(self.encoder_.columns, object)
        self.n_features_in_ = len(self.encoder_.columns)
        return X, check_X_y(np.zeros((len(X), 1)), y, estimator=self)[1]

    def _read(
        self, X: Any, y: Any, sample_weight: Any
    ) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray]:
        """The features, the classes, each row's class number and its weight."""
        check_indexes(dict(X=X, y=y, sample_weight=sample_weight))
        if (exposed := expose_missing(y)) is not y:
            number_labels(np.ravel(exposed), "y")  # It names the row whose label is missing.
        X, y = self._validate(X, y, reset=True)
        check_classification_targets(y)
        classes, labels = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(
                f"`y` has only one class, {classes.tolist()[0]!r}; at least two are needed."
            )
        return X, classes, labels, self._weights(sample_weight, classes, labels)

    def _keep(self, result: lgx.FitResult, classes: np.ndarray, one_vs_rest: bool) -> None:
        """Only NumPy arrays are kept, so that a pickle opens the same in any JAX mode."""
        self.classes_, self._one_vs_rest = classes, one_vs_rest
        self._has_bias = result.model.bias is not None
        self.coef_ = np.array(result.model.weights, ndmin=2)
        self.intercept_ = np.zeros(len(self.coef_), self.coef_.dtype)
        if self._has_bias:
            self.intercept_[:] = result.model.bias
        self.n_iter_ = np.array(result.steps, ndmin=1)

    def _weights(self, sample_weight: Any, classes: np.ndarray, labels: np.ndarray) -> np.ndarray:
        if sample_weight is None or isinstance(sample_weight, numbers.Real):
            sample_weight = np.full(len(labels), 1.0 if sample_weight is None else sample_weight)
        weight = check_array(
            expose_missing(sample_weight),
            ensure_2d=False,
            dtype="float64",
            ensure_non_negative=True,
            input_name="sample_weight",
        )
        if weight.shape != labels.shape:
            raise ValueError(f"`sample_weight` has shape {weight.shape}, not {labels.shape}.")
        if not weight.any():
            raise ValueError("`sample_weight` is all zero. Give some rows a positive weight.")
        if self.class_weight is not None:
            if isinstance(self.class_weight, str) and self.class_weight == "balanced":
                totals = np.bincount(labels, weight)
                by_class = 1 / np.where(totals > 0, totals, 1)
            else:
                by_class = compute_class_weight(self.class_weight, classes=classes, y=classes)
            weight = weight * np.where(weight > 0, by_class[labels], 0)
            if not (np.isfinite(weight).all() and weight.min() >= 0 and weight.any()):
                raise ValueError("`class_weight` must be finite, not negative and not all zero.")
        return weight / weight.max()


def all_or_nothing(fit: Method) -> Method:
    """A `fit` that fails leaves the last one whole, and not its weights beside new columns."""

    @functools.wraps(fit)
    def guarded(self: Any, *args: Any, **kwargs: Any) -> Any:
        before = dict(vars(self))
        try:
            return fit(self, *args, **kwargs)
        except BaseException:
            vars(self).clear()
            vars(self).update(before)
            raise

    return cast(Method, guarded)


def is_float64(X: Any) -> bool:
    return (X.numbers if isinstance(X, lgx.Table) else X).dtype == np.float64


def _has_factors(X: Any) -> bool:
    """Text that spells numbers is none, since scikit-learn reads it as those."""

    def is_factor(column: Any) -> bool:
        if (kind := kind_of(column)) == "text":
            with contextlib.suppress(ValueError):
                return read_column(column, "", lenient=True) is None
        return kind is not None

    return has_names(X) and any(map(is_factor, columns_of(X)))


def _check_finite(X: Any, names: Any) -> None:
    if not (finite := np.isfinite(X.T @ np.full(X.shape[0], 1e-30, X.dtype))).all():
        raise ValueError(
            f"Column {names[finite.argmin()]!r} of `X` holds NaN or infinity. Impute it, "
            "for example with `sklearn.impute.SimpleImputer`, or drop those rows."
        )


def _times(table: lgx.Table, weights: np.ndarray) -> np.ndarray:
    with jax.enable_x64(weights.dtype == np.float64):
        return np.asarray(lgx.logits(lgx.SoftmaxRegression(weights, None), table))


def as_model(weights: Any, bias: Any, one_vs_rest: bool) -> Any:
    if len(weights) == 1:
        return lgx.LogisticRegression(weights[0], None if bias is None else bias[0])
    return (lgx.LogisticRegression if one_vs_rest else lgx.SoftmaxRegression)(weights, bias)


def check_numbers(estimator: Any, **largest: float) -> None:
    """Each parameter named must be None, or lie between zero and its `largest`."""
    for name, most in largest.items():
        if (value := getattr(estimator, name)) is not None:
            check_scalar(value, name, numbers.Real, min_val=0, max_val=most)
            if not np.isfinite(value):
                raise ValueError(f"`{name}` must be finite, not {value}.")


def warn_as_estimator(message: str, category: type[Warning], detail: str = "") -> None:
    """With the estimator's names for the arguments, and scikit-learn's category."""
    for theirs, ours in _OUR_NAMES.items():
        message = message.replace(theirs, ours)
    warn(message + detail, ConvergenceWarning if category is lgx.ConvergenceWarning else category)
