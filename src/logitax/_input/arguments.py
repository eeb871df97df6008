"""The arguments of `fit`, checked and sorted into what to fit and how."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._core.arrays import as_count, as_flag, as_floats, as_scalar
from .._core.models import Model, check_model, with_encoder
from .._core.transforms import is_known, is_outside_any_trace, is_traced
from .._engine import EarlyStopping, Options, as_solver
from .._objective import Problem
from .custom import prior_among
from .encoder import Encoder, check_same_columns, encode_anew, encode_for_prior, names_of
from .features import check_rounding, unwrap_table
from .problem import (
    OBJECTIVE,
    as_likelihood,
    check_alignment,
    check_keywords,
    check_penalties,
    make_problem,
)
from .tables import Names
from .validation import Validation

_LONGEST_HISTORY = 10**7


class Call(NamedTuple):
    """The first three go to the compiled fit. The columns' names are for messages."""

    problem: Problem
    init: Model | None
    options: Options
    names: Names
    held_out_names: Names
    encoder: Encoder | None


def read_arguments(
    X: Any,
    y: Any,
    *,
    n_classes: Any = None,
    init: Any = None,
    solver: Any = None,
    tol: Any = None,
    max_steps: Any = None,
    early_stopping: Any = None,
    history: Any = False,
    progress: Any = False,
    axis_name: Any = None,
    **objective: Any,
) -> Call:
    """Raises on any wrong shape, dtype or combination."""
    check_keywords(objective, OBJECTIVE | {"use_bias"})
    check_alignment(X, y, objective)
    use_bias = as_flag(objective.get("use_bias", True), "use_bias")
    if (prior := prior_among(objective.get("penalty"))) and prior._encoder is not None:
        X, encoder = encode_for_prior(prior._encoder, X)
    else:
        X, encoder = encode_anew(X, use_bias)
    check_penalties(encoder, X, objective)
    names, X = names_of(encoder, X), unwrap_table(X)
    held_out_names = names
    problem = make_problem(X, y, as_likelihood(n_classes), **objective)
    check_rounding(X, problem, names)

    solver = as_solver(solver, problem)
    if isinstance(early_stopping, Validation):
        held_out_names = early_stopping._names if encoder is None else names
        early_stopping = early_stopping._rule_for(problem, encoder)
    if not isinstance(early_stopping, EarlyStopping | None):
        raise TypeError(
            f"`early_stopping` must be Plateau(tol) or Validation(X, y), not {early_stopping!r}."
        )
    max_steps = solver.default_max_steps if max_steps is None else max_steps
    history = as_flag(history, "history")
    options = Options(
        solver,
        None if tol is None else as_scalar(tol, "tol"),
        early_stopping,
        _as_step_limit(max_steps),
        as_count(max_steps, "max_steps", 0, _LONGEST_HISTORY) + 1 if history else 0,
        as_flag(progress, "progress"),
        tuple(axis_name) if isinstance(axis_name, list) else axis_name,
        searches=needs_a_search(problem),
    )
    for name, setting in options.settings().items():
        if np.ndim(setting):
            raise ValueError(f"`{name}` must be a scalar. To try several values, use `jax.vmap`.")
    init = None if init is None else _as_start(init, problem, encoder)
    return Call(problem, init, options, names, held_out_names, encoder)


def needs_a_search(problem: Problem) -> bool:
    """False if the penalty is known to rule out separation, so that none need be compiled.

    Outside a trace only `l1` counts, since fits with and without a ridge share their stages.
    """
    may_mask = problem.offset is not None and problem.likelihood.by_class
    if problem.firth or may_mask or problem.has_prior or not problem.likelihood.is_log_loss:
        return not problem.firth
    strengths = problem.penalty.l1 if is_outside_any_trace(()) else problem.penalty
    known = map(jax.device_get, filter(is_known, jax.tree.leaves(strengths)))
    return not any((each >= np.finfo(each.dtype).tiny).all() for each in known)


def _as_step_limit(max_steps: Any) -> Any:
    if is_traced(max_steps) and jnp.issubdtype(jnp.result_type(max_steps), jnp.integer):
        return max_steps.astype(jnp.int32)
    if is_traced(max_steps):
        raise TypeError(f"`max_steps` must be an integer, not {jnp.result_type(max_steps)}.")
    return np.int32(min(as_count(max_steps, "max_steps", 0), np.iinfo(np.int32).max))


def _as_start(init: Any, problem: Problem, encoder: Encoder | None) -> Model:
    check_model(init, "init")
    if encoder is not None and init.encoder is not None:
        check_same_columns(encoder, init.encoder, "`init`")
    init = with_encoder(init, None)
    shape = (*problem.likelihood.by_class, problem.X.shape[1])
    if init.weights.shape != shape:
        raise ValueError(
            f"`init` has weights of shape {init.weights.shape}, but `X` and `n_classes` "
            f"call for {shape}."
        )
    if (init.bias is not None) != problem.use_bias:
        has = "no" if init.bias is None else "a"
        raise ValueError(f"`init` has {has} bias, but `use_bias={problem.use_bias}`.")
    return jax.tree.map(lambda leaf: as_floats(leaf, "init", problem.dtype), init)
