"""The front door: read the arguments, run the engine, report."""

from collections.abc import Hashable
from typing import Any

import optax
from jaxtyping import Array, Float

from .._core.chunks import in_chunks_of_lanes, overflows_the_cache
from .._core.devices import mesh_of
from .._core.models import Model, with_encoder
from .._core.results import FitResult
from .._core.stages import constant, run
from .._core.transforms import count_lanes, is_traced
from .._designs import Frame
from .._engine import (
    Conclusion,
    Options,
    Plateau,
    Solver,
    conclude,
    finish,
    minimise,
    set_out,
    with_derivatives,
)
from .._input import Call, Validation, pad_call, read_arguments, report, trim_result
from .._objective import Problem, prepare, with_units
from .predict import LossFunction, Penalties


def fit(
    X: Any,
    y: Any,
    *,
    l2: Any = 0.0,
    l1: Any = None,
    sample_weight: Any = None,
    offset: Any = None,
    penalize_bias: bool = False,
    use_bias: bool = True,
    n_classes: int | None = None,
    init: Model | None = None,
    solver: Solver | optax.GradientTransformation | optax.MultiSteps | None = None,
    tol: Any = None,
    max_steps: Any = None,
    early_stopping: Plateau | Validation | None = None,
    history: bool = False,
    progress: bool = False,
    axis_name: Hashable | None = None,
    penalty: Penalties = None,
    loss_fn: LossFunction | None = None,
    firth: bool = False,
    standardize: bool = False,
    row_data: Any = None,
) -> FitResult:
    """Minimise the weighted mean log loss plus `l2 / 2 * w**2 + l1 * |w|`, summed over weights.

    It is pure, compiles itself, and composes with `jit`, `vmap`, `grad`, `pmap` and `shard_map`.

    Args:
        X: `(n, d)`: an array, a list, a SciPy sparse matrix, a BCOO or a `Table`. Or a frame, whose
            text and categorical columns are factors, as in `Encoder.of`. Or `Choices`.
        y: `(n,)` labels in [0, 1]. With `n_classes=k`, class indices or `(n, k)` probabilities.
        l2: `()`, `(d,)` or `(k, d)`. scikit-learn's `C` is `1 / (l2 * sum(sample_weight))`.
        l1: likewise; None selects the smooth problem.
        sample_weight: `(n,)`, not negative. A zero removes its row, even one that holds NaN.
        offset: `(n,)` or `(n, k)`, added to the logits. For softmax, -inf masks a class.
        penalize_bias: whether `l2` and `l1`, which must then be scalars, cover the bias.
        use_bias: whether the model has a bias.
        n_classes: the number of classes of a softmax model; None for a binary one.
        init: the model to start from.
        solver: None, `Newton()`, `LBFGS()`, `BFGS()`, `GradientDescent(rate)` or from optax.
        tol: the bound on the relative gap to the optimum; 5e-7 in float32, 5e-13 in float64.
        max_steps: the most updates; 1,000, or 10,000 for gradient descent and optax.
        early_stopping: a `Plateau` or a `Validation`.
        history: whether to record the objective after each update.
        progress: whether to show a tqdm bar.
        axis_name: the `pmap` or `shard_map` axis over which the rows are split.
        penalty: a `SmoothPenalty`, a `ProximalPenalty` or a `Prior`, added to `l2` and `l1`; or a
            tuple of them, of which one may be proximal.
        loss_fn: `loss_fn(logits, labels)`, in place of the log loss. Both are `(rows,)`, or with
            `n_classes` `(rows, k)`, and it returns `(rows,)`. CONVERGED is then a local minimum.
        firth: whether to use Jeffreys' prior, which keeps a binary fit finite under separation.
        standardize: whether the penalties act on the weights of columns of unit weighted variance.
            The weights that come back, and any constraint, are still those of your own columns.
        row_data: a tree of arrays with a leading axis of rows. `loss_fn` then gets its rows' part
            as a third argument.

    Outside any trace, invalid values raise `ValueError` and a fit that reaches no optimum gives a
    `ConvergenceWarning`. Inside one, only the result's `status` tells.
    """
    call = read_arguments(
        X,
        y,
        l2=l2,
        l1=l1,
        sample_weight=sample_weight,
        offset=offset,
        penalize_bias=penalize_bias,
        use_bias=use_bias,
        n_classes=n_classes,
        init=init,
        solver=solver,
        tol=tol,
        max_steps=max_steps,
        early_stopping=early_stopping,
        history=history,
        progress=progress,
        axis_name=axis_name,
        penalty=penalty,
        loss_fn=loss_fn,
        firth=firth,
        standardize=standardize,
        row_data=row_data,
    )
    result, separating = fit_silently(call)
    if not is_traced(result):
        report(call, result.status, separating)
    return result


def fit_silently(call: Call) -> tuple[FitResult, Float[Array, " p"]]:
    """The result, and each column's part in a separation. It neither raises nor warns."""
    problem, init, options = pad_call(call.problem, call.init, call.options)
    if _is_a_large_stack(problem, options):
        return with_encoder(run(_fit_stack, problem, init, options, staged=False), call.encoder)
    staged, closures = options.axis_name is None, options.closes_over_values
    result, separating = run(_fit, problem, init, options, staged=staged, closures=closures)
    return with_encoder(trim_result(result, call.problem, call.options), call.encoder), separating


def _fit(problem: Problem, init: Model | None, options: Options) -> tuple[FitResult, Array]:
    form = options.form_for(problem, init is not None)
    problem = with_units(problem, options.axis_name)
    objective, survey = prepare(problem, form, options.axis_name)
    objective, start = set_out(problem, objective, survey, init, constant(options))
    end = minimise(objective, survey, constant(options), start)
    solved = finish(problem, objective, survey, options, *end)
    return solved.result, solved.separating


def _is_a_large_stack(problem: Problem, options: Options) -> bool:
    """Whether a `vmap` gives each lane its own X, and the lanes need nothing of each other."""
    values, lanes = problem.X.values, count_lanes(problem.X.values)
    alone = options.axis_name is None and not (options.progress or options.closes_over_values)
    return (
        alone and lanes > 1 and overflows_the_cache(lanes * values.size) and mesh_of(values).empty
    )


def _fit_stack(problem: Problem, init: Model | None, options: Options) -> tuple[FitResult, Array]:
    problem, form = with_units(problem, None), options.form_for(problem, init is not None)

    @in_chunks_of_lanes
    def fit_one(problem: Problem, init: Model | None, options: Options) -> tuple[Conclusion, Frame]:
        objective, survey = prepare(problem, form)
        objective, start = set_out(problem, objective, survey, init, options)
        end = minimise(objective, survey, options, start)
        return conclude(objective, survey, options, *end), objective.design.frame

    end, frame = fit_one(*constant((problem, init, options)))
    objective, survey = prepare(problem, form, None, frame)  # Only a derivative uses much of this.
    solved = with_derivatives(problem, objective.with_penalty_of(problem), survey, options, end)
    return solved.result, solved.separating
