"""Bringing problems on the host to a few shapes, so that they share compiled programs.

Added rows have no weight. Added columns are zero and penalised, so their weights stay zero.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .._core.arrays import pad_last, widest
from .._core.models import LogisticRegression, Model, SoftmaxRegression
from .._core.results import FitResult
from .._core.transforms import count_lanes, is_outside_any_trace, is_traced
from .._designs import Features
from .._engine import HeldOut, Options
from .._objective import Problem

_SMALL = 2**19  # Numbers. Up to here even a fourfold padding takes less time than a call does.
_MOST_DENSE = 2**24  # Past these, a copy costs too much memory, and compiling is the lesser wait.
_MOST_SPARSE = 2**20
_MOST_COLUMNS = 127
_MOST_COEFFICIENTS = 256  # A Hessian of padding costs the square of its size.
# The smallest shape of each kind. Larger ones are these times a power of two.
_LEAST_ROWS, _LEAST_ROWS_OF_MANY_CLASSES, _LEAST_ROWS_IF_WIDE = 1024, 256, 32
_LEAST_COLUMNS, _LEAST_ENTRIES, _LEAST_HISTORY, _LEAST_PREDICTED = 32, 1024, 1024, 64
_FEW_CLASSES, _FEW_PREDICTED_ENTRIES = 4, 2**14


def pad_call(
    problem: Problem, init: Model | None, options: Options
) -> tuple[Problem, Model | None, Options]:
    """The same fit. A small one gets every optional number: an absent one is another program."""
    if options.axis_name is not None:
        return problem, init, options
    # An optax transformation and held-out rows would see the added columns.
    seen = options.closes_over_values or isinstance(options.early_stopping, HeldOut)
    padded = pad_problem(problem, keep_columns=seen)
    if padded.n_features is None:
        return padded, init, options
    dtype, shape, d = problem.dtype, problem.likelihood.by_class, padded.X.shape[1]
    if init is None:
        init = _no_start(shape, d, problem.use_bias, dtype)
    else:  # On later versions of JAX, the model's own `jnp.asarray` would compile.
        init = type(init)(jax.device_put(pad_last(init.weights, d)), init.bias)
    history = options.history and _coarse(options.history, _LEAST_HISTORY)
    return padded, init, options.with_tol(dtype).replace(history=history)


@functools.lru_cache(64)
def _no_start(shape: tuple[int, ...], d: int, use_bias: bool, dtype: np.dtype) -> Model:
    """An `init` that is not finite stands for the default start. It stays on the host."""
    weights, bias = np.full((*shape, d), np.inf, dtype), np.full(shape, np.inf, dtype)
    blank = (SoftmaxRegression if shape else LogisticRegression)(0, 0 if use_bias else None)
    return jax.tree.unflatten(jax.tree.structure(blank), [weights, bias][: 1 + use_bias])


def pad_problem(problem: Problem, *, keep_columns: bool = False) -> Problem:
    """`problem` itself if it is very large, or if its rows are traced or on a device."""
    if not _may_pad(problem.X, problem.y, problem.sample_weight, problem.offset, problem.row_data):
        return problem
    (n, d), k, size = problem.X.shape, math.prod(problem.likelihood.shape), problem.X.size()
    least_rows = _LEAST_ROWS if k <= _FEW_CLASSES else _LEAST_ROWS_OF_MANY_CLASSES
    rows, columns = _coarse(n, least_rows, factor=4), _coarse(d + 1, _LEAST_COLUMNS) - 1
    if d >= n or d > _MOST_COLUMNS:
        rows, columns = _coarse(n, _LEAST_ROWS_IF_WIDE), d
    keep_columns |= not size.narrows or bool(problem.terms) or problem.firth or d == 0
    if keep_columns or k * (columns + 1) > _MOST_COEFFICIENTS:
        columns = d
    cells = rows * k + (size.entries // n * rows if size.is_blocked else size.entries)
    cells += rows * (columns - d) * size.is_dense
    lanes = max(map(count_lanes, jax.tree.leaves((problem.penalty, problem.terms))))
    if is_small := cells <= _SMALL and lanes * rows * k <= 4 * _SMALL:
        X = problem.X.replace(values=np.asarray(problem.X.values, widest(problem.X.dtype)))
        X = X.padded(rows, columns, functools.partial(_coarse, least=_LEAST_ENTRIES))
    else:
        X = problem.X.padded(_fine(n), d, _fine)
    (rows, columns), weight = X.shape, problem.sample_weight

    def like_last_row(leaf: Any) -> Any:
        return pad_last(leaf, rows, np.asarray(leaf)[..., -1:])

    return problem.replace(
        X=X,
        y=pad_last(problem.y, rows),
        sample_weight=pad_last(np.ones(n, problem.dtype) if weight is None else weight, rows),
        offset=None if problem.offset is None else pad_last(problem.offset, rows),
        row_data=jax.tree.map(like_last_row, problem.row_data),
        penalty=jax.tree.map(lambda strength: pad_last(strength, columns), problem.penalty),
        n_features=np.int32(d) if is_small else None,
    )


def with_padded_rows(function: Callable[..., Any], model: Model, X: Features, offset: Any) -> Any:
    """`function(model, X, offset)`, whose outputs have a row for each of X's."""
    is_numpy = all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves((X, offset)))
    if not is_numpy or len(X.shape) != 2 or is_traced(model) or not _may_pad(X, model):
        return function(model, X, offset)
    n, is_small = X.shape[0], X.size().entries < _FEW_PREDICTED_ENTRIES
    rows = _coarse(n, _LEAST_PREDICTED) if is_small else _fine(n)
    offset = None if offset is None else pad_last(offset.T, rows).T
    outputs = function(model, X.padded(rows, X.shape[1], _fine), offset)
    return jax.tree.map(lambda output: trim_rows(output, n), outputs)


def trim_rows(array: Any, n: int) -> Any:
    if len(array) == n:
        return array
    return array[:n] if is_traced(array) else jax.device_put(np.asarray(array)[:n])


def trim_last(array: Any, size: int) -> Any:
    if array.shape[-1] == size:
        return array
    return array[..., :size] if is_traced(array) else jax.device_put(np.asarray(array)[..., :size])


def trim_model(model: Model, problem: Problem) -> Model:
    """A model, or a stack of them, for the columns of the unpadded `problem`."""
    return type(model)(trim_last(model.weights, problem.X.shape[1]), model.bias)


def trim_result(result: FitResult, problem: Problem, options: Options) -> FitResult:
    def trim(leaf: Any) -> Any:
        if leaf is result.model.weights:
            return trim_last(leaf, problem.X.shape[1])
        return trim_last(leaf, options.history) if leaf is result.history else leaf

    return jax.tree.map(trim, result)


def _may_pad(X: Features, *others: Any) -> bool:
    def is_at_hand(array: Any) -> bool:
        """JAX's arrays count if nobody placed them, and they cost little to fetch."""
        if isinstance(array, np.ndarray) or is_traced(array):
            return not is_traced(array)
        return not array.committed and (array.device.platform == "cpu" or array.size <= _SMALL)

    if not all(map(is_at_hand, jax.tree.leaves((X, others)))) or not is_outside_any_trace(()):
        return False
    size = X.size()
    return size.entries <= (_MOST_DENSE if size.has_gram else _MOST_SPARSE)


def _coarse(size: int, least: int, factor: int = 2) -> int:
    return least if size <= least else _coarse(size, least * factor, factor)


def _fine(size: int) -> int:
    """One of four sizes in each octave."""
    unit = max(_coarse(size, 1) // 8, 1)
    return unit * math.ceil(size / unit)
