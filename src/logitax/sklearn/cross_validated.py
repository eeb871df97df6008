"""The estimator that chooses its own penalty."""

import copy
import inspect
import numbers
from typing import Any

import jax
import numpy as np
from sklearn.metrics import check_scoring
from sklearn.model_selection import check_cv
from sklearn.utils import _safe_indexing, check_scalar, indexable
from sklearn.utils.metadata_routing import get_routing_for_object

import logitax as lgx

from .._core.arrays import number_labels
from .._input import check_indexes, failures
from .._objective import SCORES
from .._tasks.cross_validation import cross_validate_silently
from .._tasks.path import fit_path_silently
from .base import LinearClassifier, all_or_nothing, check_numbers, is_float64, warn_as_estimator

_SCORES = {
    "accuracy": "error",
    "neg_brier_score": "brier",
    "neg_log_loss": "log_loss",
    "roc_auc": "auc",
    "roc_auc_ovr": "auc",
}


class LogisticClassifierCV(LinearClassifier):
    """`LogisticClassifier` with `lmbd` chosen by `cross_validate`, and refitted on all rows.

    Args:
        lmbd: `(m,)`, the penalties to try; or how many to choose from the data.
        cv: how many stratified folds to make, a splitter, or a list of `(train, test)` rows.
        scoring: any of scikit-learn's names or scorers, or a `score` of `cross_validate`, which
            takes four arguments. None is the log loss.
        standardize: whether the penalty acts on columns of unit variance in each fold.
        epochs: the most updates in each fit.
        tolerance: `fit`'s `tol`.
        l1_ratio: the share of the penalty that is L1; None is ridge.
        solver: as in `fit`.
        fit_intercept: whether the model has a bias.
        penalize_intercept: whether the penalty covers the bias.
        class_weight: None, "balanced" or a dict from class to weight. Scores are weighted too.
        unseen: for a frame's factors, "error" or "zero", as in `Encoder.of`.

    Attributes:
        encoder_: for a frame, its `Encoder`, whose `names` are those of the coefficients.
        lmbd_: the best penalty.
        lmbds_: `(m,)`, all that were tried.
        scores_: `(folds, m)`, lower is better: a `score` of `cross_validate`, or minus a scorer.
        classes_: `(k,)`.
        coef_: `(1, d)` for two classes, else `(k, d)`.
        intercept_: `(1,)` or `(k,)`.
        n_iter_: `(1,)`, the updates of the last fit, from that at the next stronger penalty.
    """

    def __init__(
        self,
        lmbd: Any = 20,
        *,
        cv: Any = 5,
        scoring: Any = None,
        standardize: bool = False,
        epochs: int = 1000,
        tolerance: float | None = None,
        l1_ratio: float | None = None,
        solver: Any = None,
        fit_intercept: bool = True,
        penalize_intercept: bool = False,
        class_weight: Any = None,
        unseen: str = "error",
    ):
        self.lmbd = lmbd
        self.cv = cv
        self.scoring = scoring
        self.standardize = standardize
        self.epochs = epochs
        self.tolerance = tolerance
        self.l1_ratio = l1_ratio
        self.solver = solver
        self.fit_intercept = fit_intercept
        self.penalize_intercept = penalize_intercept
        self.class_weight = class_weight
        self.unseen = unseen

    @all_or_nothing
    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None
    ) -> "LogisticClassifierCV":
        """Fit rows `X`, `(n, d)`, to labels `y`, `(n,)`. `groups`, `(n,)`, are for the splitter."""
        check_scalar(self.epochs, "epochs", numbers.Integral, min_val=0)
        check_numbers(self, tolerance=np.inf, l1_ratio=1.0)
        if np.ndim(self.lmbd) != 1 and not isinstance(self.lmbd, numbers.Integral):
            raise ValueError(
                f"`lmbd` must be a list of penalties or their number, not {self.lmbd}."
            )
        if isinstance(self.scoring, list | tuple | set | dict):
            raise ValueError("`scoring` must be one scorer, since it chooses one penalty.")
        check_indexes(dict(X=X, y=y, groups=groups))
        groups = None if groups is None else number_labels(groups, "groups")
        given, (X, classes, labels, weight) = X, self._read(X, y, sample_weight)
        splitter: Any = check_cv(self.cv, labels, classifier=True)
        folds = iter(splitter.split(X, labels, groups))
        options = dict(
            sample_weight=weight,
            n_classes=len(classes) if len(classes) > 2 else None,
            l1_ratio=self.l1_ratio or None,
            standardize=self.standardize,
            use_bias=self.fit_intercept,
            penalize_bias=self.fit_intercept and self.penalize_intercept,
            solver=self.solver,
            tol=self.tolerance,
            max_steps=self.epochs,
        )
        with jax.enable_x64(is_float64(X)):  # The setting is the thread's own.
            if _is_compiled(score := _SCORES.get(self.scoring, self.scoring)):
                result, problems = cross_validate_silently(
                    X, labels, self.lmbd, folds, None, score, options, classes
                )
            else:
                result, problems = self._by_scorer(given, X, classes, labels, folds, options)
            result = jax.device_get(result)
        if np.isnan(result.best_lambda):
            raise ValueError(f"At every penalty, the fit to some fold failed. {problems[0][0]}")
        self._keep(result.fit, classes, one_vs_rest=False)
        self.lmbd_ = float(result.best_lambda)
        self.lmbds_, self.scores_ = np.array(result.lambdas), np.array(result.scores)
        for message, category in problems:
            warn_as_estimator(message, category)
        return self

    def get_metadata_routing(self) -> Any:
        """Unless you have said otherwise, it asks for `groups` if its splitter does."""
        routing: Any = super().get_metadata_routing()
        if routing.fit.requests.get("groups") is None:
            wanted = get_routing_for_object(self.cv).consumes("split", ["groups"])
            routing.fit.add_request(param="groups", alias=bool(wanted))
        return routing

    def _by_scorer(
        self, given: Any, X: Any, classes: Any, labels: Any, folds: Any, options: dict[str, Any]
    ) -> tuple[Any, list[tuple[str, type[Warning]]]]:
        """A scorer runs on the host, so each fold's path is fitted and then handed to it."""
        scorer: Any = check_scoring(self, self.scoring)
        probe, weight, scores, status = copy.copy(self), options["sample_weight"], [], []
        whole, call, *_ = fit_path_silently(X, labels, self.lmbd, **options)
        for train, test in folds:
            train, test = (np.arange(len(labels))[rows] for rows in (train, test))
            shares = dict(sample_weight=weight * np.bincount(train, minlength=len(labels)))
            path, *_, succeeded = fit_path_silently(X, labels, whole.lambdas, **options | shares)
            rows = _safe_indexing(indexable(given)[0], test)
            held_out = rows, classes[labels[test]], weight[test] if np.ptp(weight) else None
            status.append(np.asarray(path.fits.status))
            for result, counts in zip(jax.device_get(path.fits), succeeded, strict=True):
                probe._keep(result, classes, one_vs_rest=False)
                scores.append(-_score(scorer, probe, *held_out) if counts else np.nan)
        scores, lambdas = np.reshape(scores, np.shape(status)), np.asarray(whole.lambdas)
        total = np.fmin(scores.sum(0), np.inf)  # NaN counts as infinite.
        best = np.lexsort((-lambdas, total))[0]  # Of equal scores, the strongest penalty.
        chosen, final = lambdas[best] if total[best] < np.inf else np.nan, whole.fits[best]
        messages = [failures(call, each) for each in (np.array(status), final.status)]
        messages += ["Or `scoring` is not finite on some fold."] * bool(np.isnan(chosen))
        result: Any = lambdas, scores, status, chosen, np.nan, final
        return lgx.CrossValidation(*result), [(m, lgx.ConvergenceWarning) for m in messages if m]


def _score(scorer: Any, estimator: Any, X: Any, y: Any, weight: Any) -> float:
    try:
        return scorer(estimator, X, y, **({} if weight is None else dict(sample_weight=weight)))
    except TypeError as error:
        if "sample_weight" in str(error):
            raise TypeError(
                "Scores are weighted by `sample_weight` and `class_weight`, so `scoring` must take "
                "a `sample_weight` argument. It may ignore it."
            ) from error
        raise


def _is_compiled(score: Any) -> bool:
    """Whether it is a `score` of `cross_validate`, and not a scorer that takes an estimator."""
    if score is None or isinstance(score, str):
        return score is None or score in SCORES
    parameters = list(inspect.signature(score).parameters.values()) if callable(score) else []
    required = [p for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    return len(required) > 3 or (len(parameters) > 3 and parameters[0].name == "model")
