"""Choosing a penalty by k-fold cross-validation. A fold is a mask, so X is never split."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from ._arrays import as_numbers, to_public
from ._inputs import report
from ._model import Model
from ._path import Request, choose_lambdas, read_request, walk
from ._problem import Problem, as_count, finite_features
from ._progress import ProgressBar
from ._result import FitResult, Status, void_if
from ._survey import prepare
from ._transforms import is_traced, with_automatic_sharding

Score = Callable[[Model, Any, Array, Array], Float[Array, ""]]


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


def cross_validate(
    X: Any,
    y: Any,
    lambdas: int | Float[ArrayLike, " m"] = 100,
    *,
    folds: int | Int[ArrayLike, " n"] = 5,
    key: PRNGKeyArray | None = None,
    score: Score | None = None,
    **path_options: Any,
) -> CrossValidation:
    """Score a path on held-out folds, and fit all rows at the best penalty.

    Args:
        X: `(n, d)`, as in `fit`.
        y: `(n,)` or `(n, k)`, as in `fit`.
        lambdas: the grid or its size, as in `fit_path`.
        folds: how many stratified folds to make; or `(n,)`, each row's fold number from 0 up.
            Their count is a shape, so under `jit` close over the numbers instead of passing them.
        key: shuffles the rows before they are dealt into folds.
        score: `score(model, X, y, sample_weight)`, a scalar; lower is better. It gets all rows,
            with zero weight on those outside the fold. The default is the unpenalised loss.
        **path_options: any other argument of `fit_path`.
    """
    l1_ratio, factor = path_options.pop("l1_ratio", None), path_options.pop("penalty_factor", 1.0)
    request = read_request(X, y, lambdas, l1_ratio, factor, path_options)
    numbers, n_folds = _read_folds(folds, key, request.problem.X.shape[0])
    if score is not None and not callable(score):
        raise TypeError(f"`score` must be a function (model, X, y, sample_weight), not {score!r}.")
    if score is not None and request.options.axis_name is not None:
        raise ValueError(
            "`score` would see one device's rows only. With `axis_name` use the default score, "
            "or pass row-sharded arrays without `axis_name`."
        )
    result = _compiled_cross_validation(request, numbers, key, n_folds, score)
    if not is_traced(result):
        report(result.status, request.problem, request.init, request.options)
        if np.isnan(result.best_lambda) and (result.status <= Status.EARLY_STOPPED.value).all():
            raise ValueError(
                "No penalty has a finite score on every fold. Check `score`, and that every fold "
                "has a row with positive weight."
            )
        if not np.isnan(result.best_lambda):
            report(result.fit.status, request.problem, request.init, request.options)
    return result


def _read_folds(folds: Any, key: Any, n: int) -> tuple[np.ndarray | None, int]:
    if is_traced(folds):
        raise TypeError(
            "`folds` sets the shape of the result, so it cannot be traced. Close over it, make a "
            "count static, or map over `key`."
        )
    if np.ndim(folds) == 0:
        if (count := as_count(folds, "folds", 2)) > n:
            raise ValueError(f"`folds={count}` is more than the {n} rows. Use fewer folds.")
        return None, count
    if key is not None:
        raise ValueError("`key` shuffles folds that are made for you; pass it or fold numbers.")
    numbers = np.asarray(as_numbers(folds, "folds"))
    if numbers.shape != (n,):
        raise ValueError(f"`folds` must be a count or have shape ({n},), not {numbers.shape}.")
    distinct, numbers = np.unique(numbers, return_inverse=True)
    if len(distinct) < 2 or distinct[0] < 0 or (distinct != np.round(distinct)).any():
        raise ValueError("`folds` must hold at least two different whole numbers, none negative.")
    return numbers.astype(np.int32), len(distinct)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _compiled_cross_validation(
    request: Request, numbers: Array | None, key: Array | None, n_folds: int, score: Score | None
) -> CrossValidation:
    run = functools.partial(_cross_validate, n_folds=n_folds, score=score)
    return with_automatic_sharding(run, request, numbers, key)


def _cross_validate(
    request: Request, numbers: Array | None, key: Array | None, n_folds: int, score: Score | None
) -> CrossValidation:
    problem, axis_name, size = request.problem, request.options.axis_name, request.grid.size
    weight = problem.sample_weight
    weight = jnp.ones(problem.X.shape[0], problem.X.dtype) if weight is None else weight
    fold_of = _stratify(problem, weight, n_folds, key) if numbers is None else numbers
    lambdas = choose_lambdas(request, *prepare(problem, axis_name))
    bar = ProgressBar((n_folds + 1) * size, "fit") if request.grid.progress else None

    def run_fold(fold: Array) -> tuple[FitResult, Array]:
        training = problem.with_weights(jnp.where(fold_of == fold, 0, weight))
        held_out = problem.with_weights(jnp.where(fold_of == fold, weight, 0))

        def keep(result: FitResult) -> tuple[FitResult, Array]:
            if score is None:
                return result, held_out.value(result.model, axis_name)
            return result, _custom_score(score, result.model, held_out)

        prepared = prepare(training, axis_name)
        return walk(request._replace(problem=training), *prepared, lambdas, keep, bar, fold * size)

    # The last "fold" holds out nothing. Its path has the final fit, from the same compiled code.
    fits, scores = lax.map(run_fold, jnp.arange(n_folds + 1))
    scores, status = scores[:-1], fits.status[:-1]
    sound = ((status <= Status.EARLY_STOPPED.value) & jnp.isfinite(scores)).all(0)
    mean = jnp.where(sound, scores.mean(0), jnp.inf)
    best, found = jnp.argmin(mean), sound.any()
    close = mean <= mean[best] + scores[:, best].std(ddof=1) / n_folds**0.5
    best_lambda, lambda_1se = (
        jnp.where(found, value, jnp.nan) for value in (lambdas[best], (lambdas * close).max())
    )
    final = jax.tree.map(lambda stack: stack[-1, best], fits)
    return CrossValidation(lambdas, scores, status, best_lambda, lambda_1se, void_if(~found, final))


def _stratify(problem: Problem, weight: Array, n_folds: int, key: Array | None) -> Int[Array, " n"]:
    """Sort the rows by class, those without weight apart, and deal them out like cards."""
    n, classes = len(weight), problem.likelihood.nearest_class(lax.stop_gradient(problem.y))
    stratum = jnp.where(weight > 0, classes, -1)
    within = jnp.arange(n) if key is None else jax.random.permutation(key, n)
    return jnp.argsort(jnp.lexsort((within, stratum))) % n_folds


def _custom_score(score: Score, model: Model, held_out: Problem) -> Array:
    X, y, weight = finite_features(held_out.X)[0], held_out.rows(None)[0].T, held_out.sample_weight
    if held_out.likelihood.shape and y.ndim == 1:
        y = y.astype(jnp.int32)
    extra = {} if held_out.offset is None else {"offset": held_out.offset.T}
    if extra and not _accepts(score, "offset"):
        raise ValueError("With `offset`, `score` must take the keyword argument `offset` as well.")
    value = jnp.asarray(score(model, to_public(X), y, weight, **extra), X.dtype)
    if value.ndim:
        raise ValueError(f"`score` must return a scalar, not shape {value.shape}.")
    return value


def _accepts(function: Callable[..., Any], keyword: str) -> bool:
    parameters = inspect.signature(function).parameters
    return keyword in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
