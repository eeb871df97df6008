"""Fits along a grid of penalties, each starting from the last."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._core.arrays import pad_last
from .._core.control import select
from .._core.labels import labels_of
from .._core.models import Model, with_encoder
from .._core.results import FitResult
from .._core.stages import array_module, constant, for_each, run, stage
from .._core.transforms import T, is_traced
from .._engine import (
    Conclusion,
    Options,
    ProgressBar,
    Solved,
    finish,
    first_point,
    minimise,
    penalise_and_begin,
)
from .._input import (
    Call,
    as_penalties,
    check_order,
    needs_a_search,
    pad_call,
    read_arguments,
    report,
    trim_result,
)
from .._newton import Existence
from .._objective import Objective, Point, Problem, Survey, prepare, with_units
from .._penalties import Bounds, Penalty, Theta
from .grid import Grid, choose_lambdas, read_grid
from .predict import Penalties


class Path(eqx.Module):
    """The outcome of `fit_path`.

    Attributes:
        lambdas: `(m,)`, the grid.
        fits: a `FitResult` stacked along it, so `fits[i]` belongs to `lambdas[i]`.
    """

    lambdas: Float[Array, " m"]
    fits: FitResult

    def __repr__(self) -> str:
        return f"Path(lambdas={eqx.tree_pformat(self.lambdas)}, fits={self.fits})"


class Request(NamedTuple):
    problem: Problem
    init: Model | None
    options: Options
    grid: Grid

    @property
    def may_run_by_stages(self) -> bool:
        """Fits are then stacked on the host, where no tracer can go."""
        hidden = self.options.closes_over_values
        return not (is_traced(self) or hidden) and self.options.axis_name is None


def fit_path(
    X: Any,
    y: Any,
    lambdas: Any = 100,
    *,
    l1_ratio: Any = None,
    penalty_factor: Any = 1.0,
    vary: Penalties = None,
    standardize: bool = False,
    **fit_options: Any,
) -> Path:
    """Fit at every penalty of a grid, with one compilation and the memory of one fit.

    At each `lam`, `l1 = lam * l1_ratio * penalty_factor` and
    `l2 = lam * (1 - l1_ratio) * penalty_factor`.

    Args:
        X: `(n, d)`, as in `fit`.
        y: `(n,)` or `(n, k)`, as in `fit`.
        lambdas: `(m,)`, the grid, in any order; or how many values to choose from the data. With
            L1, those descend from the smallest that zeroes every penalised weight.
        l1_ratio: `()`, between 0 and 1. None is ridge.
        penalty_factor: `()` or `(d,)`. A zero leaves a feature unpenalised.
        vary: a penalty for `lam` to scale, in place of the elastic net. For a norm such as
            `GroupLasso`, a chosen grid starts where every weight is zero.
        standardize: as in `fit`.
        **fit_options: any other argument of `fit`; `l2` and `l1` only with `vary`.
    """
    own = dict(l1_ratio=l1_ratio, penalty_factor=penalty_factor, vary=vary, standardize=standardize)
    path, call, separating, _ = fit_path_silently(X, y, lambdas, **own, **fit_options)
    if not is_traced(path):
        report(call, path.fits.status, separating)
    return path


def fit_path_silently(X: Any, y: Any, lambdas: Any, **options: Any) -> tuple[Path, Call, Any, Any]:
    """Also each column's part in a separation, and the fits that a score would count."""
    call, request = read_request(X, y, lambdas, **options)
    lambdas, fits, separating, succeeded = run(_fit_path, request, staged=request.may_run_by_stages)
    path = Path(*to_device((lambdas, trim_result(fits, call.problem, call.options))))
    return with_encoder(path, call.encoder), call, separating, succeeded


def read_request(
    X: Any,
    y: Any,
    lambdas: Any,
    *,
    l1_ratio: Any = None,
    penalty_factor: Any = 1.0,
    vary: Any = None,
    **fit_options: Any,
) -> tuple[Call, Request]:
    if fit_options.get("firth", False) is not False:
        raise ValueError("`firth=True` takes no other penalty, so it has no path. Use `fit`.")
    varied = as_penalties(vary, "vary")
    if any(isinstance(penalty, Bounds) for penalty in varied):
        raise ValueError(
            "`vary=Bounds(...)` would give one fit over and over, since a multiple of a constraint "
            "is the same constraint. Pass it as `penalty`, or `jax.vmap` over its limits."
        )
    if not varied:
        if "l2" in fit_options or "l1" in fit_options:
            raise TypeError(
                "A path sets `l2` and `l1` itself; use `l1_ratio` and `penalty_factor`."
            )
        fit_options |= dict(l2=0.0, l1=None if l1_ratio is None else 0.0)
    elif (
        l1_ratio is not None or is_traced(penalty_factor) or np.any(np.asarray(penalty_factor) != 1)
    ):
        raise ValueError(
            "`vary` cannot be combined with `l1_ratio` or `penalty_factor`, which shape the "
            "elastic net that it replaces. Pass a fixed `l2` or `l1`."
        )
    else:
        fit_options["penalty"] = (*as_penalties(fit_options.get("penalty"), "penalty"), *varied)
    call = read_arguments(X, y, **fit_options)
    check_order(call.encoder, call.names, penalty_factor=labels_of(penalty_factor))
    grid = read_grid(call.problem, lambdas, l1_ratio, penalty_factor, len(varied), call.options)
    if grid.factor.ndim and not varied:  # The form is chosen by the strengths' shapes.
        zeros = np.zeros(grid.factor.shape, call.problem.dtype)
        net = jax.tree.map(lambda _: zeros, call.problem.penalty)
        call = call._replace(problem=call.problem.replace(penalty=net))
    problem, init, options = pad_call(call.problem, call.init, call.options)
    options = options.replace(progress=False)  # The bar counts fits, not steps.
    if (weakest := grid.at_its_weakest(call.problem)) is not None:
        options = options.replace(searches=needs_a_search(weakest))
    grid = grid.replace(factor=pad_last(grid.factor, problem.X.shape[1]))
    return call, Request(problem, init, options, grid)


def to_device(tree: T) -> T:
    return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else jax.device_put(x), tree)


def _fit_path(request: Request) -> tuple[ArrayLike, FitResult, ArrayLike, ArrayLike]:
    def keep(solved: Solved) -> tuple[FitResult, Array, Array]:
        return solved.result, solved.separating, solved.end.succeeded

    request, objective, survey = prepare_request(request)
    lambdas = choose_lambdas(request.grid, request.problem, objective, survey, request.options)
    return lambdas, *walk(request, objective, survey, lambdas, keep, 0, 1)


def prepare_request(request: Request) -> tuple[Request, Objective, Survey]:
    problem, options = with_units(request.problem, request.options.axis_name), request.options
    prepared = prepare(problem, options.form_for(problem, is_warm=True), options.axis_name)
    return request._replace(problem=problem), *prepared


class _Predictor(NamedTuple):
    """Where the next fit starts.

    Attributes:
        point: the last solution, without its penalty.
        position: the logarithm of that penalty.
        guess: at the next solution, by a secant through the last two.
        attained: whether the next is known to exist. If one does, so do all at positive penalties.
    """

    point: Point
    position: Any
    guess: Theta
    attained: Any


def walk(
    request: Request,
    prepared: Objective,
    survey: Survey,
    lambdas: Any,
    keep: Callable[[Solved], Any],
    walks_before: Any,
    n_walks: int,
) -> Any:
    """Fit from the strongest penalty down; stack `keep` of each result in the grid's order."""
    options, xp = constant(request.options), array_module()
    grid, lambdas = jax.tree.map(xp.asarray, (request.grid, lambdas))

    def fit_next(last: _Predictor, i: Any, strength: Any, then: Any) -> tuple[_Predictor, Any]:
        problem = grid.apply(request.problem, strength)
        objective, start = penalise_and_begin(
            problem, prepared, survey, options, last.point, last.attained, last.guess
        )
        end = minimise(objective, survey, options, start, last.guess)
        solved = finish(problem, objective, survey, request.options, *end)
        if grid.progress:
            _show(solved.result.steps, walks_before * grid.size + i + 1, n_walks * grid.size)
        strengths = constant((strength, then))
        return _extend(last, solved.end, objective.penalty, options, *strengths), keep(solved)

    start = first_point(request.problem, prepared, survey, request.init, request.options)
    first = _Predictor(start, np.array(np.inf, start.value.dtype), start.theta, np.False_)
    reads = request.problem.penalty, request.problem.terms, grid, options.settings()
    order = (-lambdas).argsort()
    descending, rank = lambdas[order], order.argsort()
    kept = for_each(grid.size, fit_next, first, reads, descending, xp.roll(descending, -1))
    return jax.tree.map(lambda stack: stack[rank], kept)


@stage
def _extend(
    last: _Predictor, end: Conclusion, penalty: Penalty, options: Options, now: Array, then: Array
) -> _Predictor:
    """After the fit at the strength `now`, for the one at `then`."""
    # Where a fit stops short of its optimum by design, its start would change the answer.
    is_warm = options.solver.has_curvature and options.early_stopping is None
    solution = end.point.penalised(penalty, -1), jnp.log(now)
    point, position = select(is_warm & end.approaches_optimum, solution, last[:2])
    # Carry on in a straight line, if it is not far. No weight changes its sign.
    ahead = (jnp.log(then) - position) / (position - last.position)
    ahead = jnp.where((position - jnp.log(then) < 1) & (jnp.abs(ahead) < 2), ahead, 0)
    theta = point.theta + ahead * (point.theta - last.point.theta)
    guess = jnp.where((point.theta == 0) | (jnp.sign(theta) * point.theta < 0), 0, theta)
    attained = (end.existence == Existence.ATTAINED.value) & (then > 0)
    return _Predictor(point, position, guess, attained)


@stage
def _show(after: Array, count: Array, total: Any) -> None:
    ProgressBar.counting("fit").report(count + jnp.minimum(after, 0), total, count < total)
