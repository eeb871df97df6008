"""Choosing a penalty by k-fold cross-validation. A fold is a mask, so X is never split."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from .._core.arrays import pad_last
from .._core.devices import psum
from .._core.models import Model, with_encoder
from .._core.results import ConvergenceWarning, FitResult, Status, tally, void_if
from .._core.stages import array_module, constant, for_each, may_be, run, stage
from .._core.transforms import Static, is_traced
from .._core.warn import warn
from .._engine import Solved
from .._input import (
    Call,
    Folds,
    check_alignment,
    failures,
    read_folds,
    read_score,
    trim_model,
    trim_result,
)
from .._likelihoods import Likelihood
from .._objective import Problem
from .grid import choose_lambdas
from .path import Request, prepare_request, read_request, to_device, walk


class CrossValidation(eqx.Module):
    """The outcome of `cross_validate`.

    Attributes:
        lambdas: `(m,)`, the grid.
        scores: `(folds, m)`, each fit's score on its held-out rows.
        status: `(folds, m)`, each fit's `Status`.
        best_lambda: `()`, the lowest mean score among the penalties at which no fold failed;
            NaN if there is none.
        lambda_1se: `()`, the strongest such penalty within one standard error of the best.
        fit: the fit on all rows at `best_lambda`; INVALID_INPUT if that is NaN.
    """

    lambdas: Float[Array, " m"]
    scores: Float[Array, "folds m"]
    status: Int[Array, "folds m"]
    best_lambda: Float[Array, ""]
    lambda_1se: Float[Array, ""]
    fit: FitResult

    def __repr__(self) -> str:
        if is_traced(self) or not eqx.is_array(self.scores) or self.scores.ndim != 2:
            return eqx.tree_pformat(self)
        return (
            f"CrossValidation(best_lambda={self.best_lambda:.4g}, "
            f"lambda_1se={self.lambda_1se:.4g}, scores={eqx.tree_pformat(self.scores)}, "
            f"status=[{tally(self.status)}], fit={self.fit})"
        )


def cross_validate(
    X: Any,
    y: Any,
    lambdas: Any = 100,
    *,
    folds: Any = 5,
    key: PRNGKeyArray | None = None,
    score: str | Callable[..., Any] | None = None,
    **path_options: Any,
) -> CrossValidation:
    """Score a path on held-out folds, and fit all rows at the best penalty.

    Args:
        X: `(n, d)`, as in `fit`.
        y: `(n,)` or `(n, k)`, as in `fit`.
        lambdas: the grid or its size, as in `fit_path`.
        folds: how many stratified folds to make; `(n,)`, each row's fold as labels of any type,
            in sorted order; a scikit-learn splitter; or a list of `(train, test)` row numbers.
            Their count is a shape, so under `jit` close over them instead of passing them.
        key: shuffles the rows before they are dealt into folds.
        score: lower is better. None is the loss, without any penalty. The names are "log_loss",
            "error", "brier" and "auc", which is 1 - AUC. Or `score(model, X, y, sample_weight)`,
            a scalar written in JAX; it gets all rows, with zero weight outside the fold.
        **path_options: any other argument of `fit_path`.
    """
    result, problems = cross_validate_silently(X, y, lambdas, folds, key, score, path_options)
    for message, category in problems:
        warn(message, category)
    return result


def cross_validate_silently(
    X: Any,
    y: Any,
    lambdas: Any,
    folds: Any,
    key: Any,
    score: Any,
    path_options: dict[str, Any],
    classes: Any = None,
) -> tuple[CrossValidation, list[tuple[str, type[Warning]]]]:
    """The result, and the warnings that it calls for. They name the `classes`, if given."""
    if "groups" in path_options:
        raise TypeError(
            "There is no argument `groups`. Pass `folds=groups` for one fold to each group, or "
            "`folds=list(splitter.split(X, y, groups))`."
        )
    call, request = read_request(X, y, lambdas, **path_options)
    check_alignment(X, y, path_options | dict(folds=folds))
    folds = read_folds(folds, key, call.problem.X.shape[0], call.problem.y)
    score = read_score(score, call.problem)
    staged = request.may_run_by_stages and not is_traced(key) and not score.is_users
    arguments = request, call.problem, folds, key, Static(score)
    result, scored, present, separating = run(_cross_validate, *arguments, staged=staged)
    final = with_encoder(trim_result(result.fit, call.problem, call.options), call.encoder)
    result = eqx.tree_at(lambda cv: cv.fit, result, final)
    if is_traced(result):
        return result, []
    lacking = _describe_lacking(np.asarray(present), classes)
    problems = _review(call, jax.device_get(result), np.asarray(scored), lacking, separating)
    return result, [problem for problem in problems if problem[0]]


def _describe_lacking(present: np.ndarray, classes: Any) -> dict[int, str]:
    """A sentence for each fold whose training rows lack a class that all the rows have."""
    names = np.arange(present.shape[1]) if classes is None else np.asarray(classes)
    sentences = {}
    for fold, lacks in enumerate(present[-1] & ~present[:-1]):
        if lacks.any() and present[fold].any():
            listed = ", ".join(map(repr, names[lacks].tolist()))
            sentences[fold] = (
                f"The training rows of fold {fold} lack a class, since all rows of class {listed} "
                "are held out. Use stratified folds, as a count of folds gives, or shuffle rows "
                "that are sorted by class. Merge or drop a class that has very few rows."
            )
    return sentences


def _review(
    call: Call,
    result: CrossValidation,
    scored: np.ndarray,
    lacking: dict[int, str],
    separating: ArrayLike,
) -> Iterator[tuple[str, type[Warning]]]:
    """`scored` marks the fits whose scores count."""
    lacks_class = scored & (result.status == Status.SEPARATED)
    failed = failures(call, np.where(lacks_class, Status.CONVERGED, result.status), separating)
    for fold, sentence in lacking.items():
        if np.isnan(result.best_lambda) and not (scored & np.isfinite(result.scores))[fold].any():
            if scored.all():
                raise ValueError(f"{sentence} No row that is left can be scored.")
            failed = f"{sentence} {failed}"
            break
    yield failed, ConvergenceWarning
    if lacks_class.any():
        fold = int(lacks_class.any(1).argmax())
        cause = lacking.get(fold, f"The rows lack a class, in fold {fold} as in all.")
        yield (
            f"{cause} The fold's status is SEPARATED, and it is scored on the other classes.",
            ConvergenceWarning,
        )
    if np.isnan(result.best_lambda):
        if scored.all():
            fold = np.isfinite(result.scores).sum(1).argmin()
            raise ValueError(
                f"No penalty has a finite score on every fold; see fold {fold}. It must hold out a "
                "row with positive weight, or for 'auc' two classes, as stratified folds do. Check "
                "a `score` of your own."
            )
        return
    yield failures(call, result.fit.status), ConvergenceWarning
    if _is_still_falling(result):
        yield (
            f"The best penalty, {result.best_lambda:.3g}, is the weakest tried, and the score is "
            "still falling there. Pass `lambdas` that reach lower.",
            UserWarning,
        )


def _is_still_falling(result: CrossValidation) -> bool:
    """Whether the grid ends on its best score, at a hundredth of its steepest slope or more."""
    lambdas, first = np.unique(result.lambdas, return_index=True)
    if len(lambdas) < 2 or not 0 < lambdas[0] == result.best_lambda:
        return False
    mean = result.scores[:, first].mean(0, dtype=float)
    with np.errstate(invalid="ignore"):
        slopes = np.diff(mean) / np.diff(np.log(lambdas, dtype=float))
    rounding = 16 * np.finfo(lambdas.dtype).eps * abs(mean[0])
    steepest = slopes.max(where=np.isfinite(slopes), initial=0)
    return bool(mean[1] - mean[0] > rounding and slopes[0] > steepest / 100)


class _Fold(NamedTuple):
    """A fold's path, and the sum of the earlier folds' scores with its fit at the best of those."""

    scores: Array
    status: Array
    scored: Array
    separating: Array
    present: Array
    total: Array
    best_so_far: FitResult


def _cross_validate(
    request: Request, unpadded: Problem, folds: Folds, key: Array | None, score: Static
) -> tuple[CrossValidation, ArrayLike, ArrayLike, ArrayLike]:
    problem, options = request.problem, request.options
    if not jax.tree.leaves(folds):
        folds = _stratify(unpadded, key, folds)
    padded_folds = folds
    if folds.numbers is not None:
        padded_folds = Folds(pad_last(folds.numbers, problem.X.shape[0]), None, folds.count)
    whole, objective, survey = prepare_request(request)
    lambdas = choose_lambdas(request.grid, whole.problem, objective, survey, options)
    lambdas = array_module().asarray(lambdas)

    def add_fold(total: Any, fold: Any) -> tuple[Any, _Fold]:
        training, held_out = _split(problem, padded_folds, fold)
        if score.value.is_users:
            _, held_out = _split(unpadded, folds, fold)
        fold_request, its_objective, its_survey = prepare_request(
            request._replace(problem=training)
        )

        def keep(solved: Solved) -> tuple[FitResult, Array, Array, Array]:
            model, axis = solved.result.model, Static(options.axis_name)
            value = _score(score, model, held_out, its_objective.loss, axis)
            return solved.result, value, solved.end.succeeded, solved.separating

        kept = walk(fold_request, its_objective, its_survey, lambdas, keep, fold, folds.count + 1)
        (fits, scores, scored, separating), present = kept, its_survey.present
        new_total, best = _add_scores(total, lambdas, fits, scores, scored)
        return new_total, _Fold(scores, fits.status, scored, separating, present, total, best)

    # The last "fold" holds out nothing. It gives the final fit, from the same compiled code.
    reads = [survey.null, problem.penalty, problem.terms, request.grid, options.settings(), lambdas]
    if options.axis_name is not None:
        reads.append(psum(folds.shares(jnp.int32(0), problem.X.shape[0]).sum(), options.axis_name))
    zeros = np.zeros(lambdas.shape, lambdas.dtype)
    by_fold = for_each(folds.count + 1, add_fold, zeros, reads)
    total, final = jax.tree.map(lambda stack: stack[-1], (by_fold.total, by_fold.best_so_far))
    result = _choose(lambdas, by_fold.scores[:-1], by_fold.status[:-1], total, final)
    return result, by_fold.scored[:-1], by_fold.present, by_fold.separating[:-1]


@stage
def _split(problem: Problem, folds: Folds, fold: Array) -> tuple[Problem, ...]:
    """The rows to train on, and those held out."""
    shares = folds.shares(fold, problem.X.shape[0]).astype(problem.dtype)
    weights = jnp.where(shares > 0, problem.row_weights * shares, 0)
    return tuple(problem.replace(sample_weight=weight) for weight in weights)


@stage
def _score(score: Static, model: Model, rows: Problem, loss: Likelihood, axis: Static) -> Array:
    held_out = rows.judged_by(loss.with_values_of(rows.likelihood))
    return score.value(trim_model(model, held_out), held_out, axis.value)


@np.errstate(over="ignore")
def _add_scores(
    total: Any, lambdas: Any, fits: FitResult, scores: Any, scored: Any
) -> tuple[Any, Any]:
    """The new total, and this fold's fit at the penalty that was best before it."""
    best, xp = _best(total, lambdas), array_module()
    best_so_far = jax.tree.map(lambda stack: stack[best], fits)
    return total + xp.where(scored & xp.isfinite(scores), constant(scores), np.inf), best_so_far


def _best(total: Any, lambdas: Any) -> Any:
    """Of equal scores, the strongest penalty's, whatever the grid's order."""
    return array_module().where(total == total.min(), lambdas, -np.inf).argmax()


@np.errstate(all="ignore")  # Failed fits may have any score.
def _choose(
    lambdas: Any, scores: Any, status: Any, total: Any, final: FitResult
) -> CrossValidation:
    xp = array_module()
    mean, best, found = total / len(scores), _best(total, lambdas), xp.isfinite(total).any()
    error = scores[:, best].std(ddof=min(len(scores) - 1, 1)) / len(scores) ** 0.5
    close = mean <= mean[best] + error
    best_lambda, lambda_1se = (
        xp.where(found, value, np.nan) for value in (lambdas[best], (lambdas * close).max())
    )
    final = void_if(~found, final) if may_be(found, False) else final
    return CrossValidation(*to_device((lambdas, scores, status, best_lambda, lambda_1se, final)))


@stage
def _stratify(problem: Problem, key: Array | None, folds: Folds) -> Folds:
    """Sort the rows by class, those without weight apart, and deal them out like cards."""
    weight = jnp.asarray(problem.row_weights)
    n, classes = len(weight), problem.likelihood.log_loss.targets(problem.y).argmax(0)
    stratum = jnp.where(weight > 0, classes, -1)
    within = jnp.arange(n) if key is None else jax.random.permutation(key, n)
    return Folds(jnp.argsort(jnp.lexsort((within, stratum))) % folds.count, None, folds.count)
