"""X as users hold it: arrays, lists, tables, and the sparse matrices of SciPy and JAX."""

import functools
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array

from .._core.arrays import as_floats, as_numbers
from .._core.transforms import is_traced, numpy_promotion
from .._designs import ChoiceMatrix, Choices, DenseMatrix, Features, SparseMatrix
from .._objective import Problem
from .encoder import Table
from .tables import Entries, Names, column_names, describe_column, read_table

_PROBED_ROWS, _NARROW = 64, 1e-4  # Only columns whose probed rows differ by less are read whole.
_MOST_ERASED = 0.01  # The share of a column's range that rounding to float32 may change.
_CONSTANT = 1e-13  # A relative range that is itself the rounding of float64.


def as_features(X: Any, name: str = "X", dtype: DTypeLike | None = None) -> Features:
    """Dense or sparse features in their own precision, float32 at least."""
    if isinstance(X, Features) and (dtype is None or dtype == X.dtype):  # Read already.
        return X
    X = X._features() if isinstance(X, Table) else unwrap_table(X, name)
    X = ChoiceMatrix(X.features) if isinstance(X, Choices) else X
    if isinstance(X, Entries):
        return _from_entries(X, name, dtype)
    if isinstance(X, Features):
        return X.replace(values=as_floats(X.values, name, dtype))
    if _is_instance(X, "jax.experimental.sparse", "BCSR"):
        X = X.to_bcoo()
    if _is_instance(X, "jax.experimental.sparse", "BCOO"):
        return _from_bcoo(X, name, dtype)
    if _is_scipy(X):
        return _from_scipy(X, name, dtype)
    return DenseMatrix(as_floats(X, name, dtype))


def is_half_precision(X: Any) -> bool:
    """A fit keeps such an array as it is, and widens it a block at a time."""
    is_array = type(X) is np.ndarray or isinstance(X, jax.Array)
    return is_array and X.dtype in (jnp.bfloat16, jnp.float16)


def unwrap_table(X: Any, name: str = "X") -> Any:
    """A table's numbers, with nothing rounded yet. Anything else is returned as it is."""
    return X if column_names(X) is None else read_table(X, name, keep_sparse=True)


def read_floats(value: Any, name: str, dtype: DTypeLike | None = None) -> Any:
    """`as_floats` for an argument that may also be a table."""
    return as_floats(value if column_names(value) is None else read_table(value, name), name, dtype)


def check_rounding(original: Any, problem: Problem, names: Names) -> None:
    """Timestamps a few seconds apart, say, differ in float64 and not in float32."""
    X, weight = problem.X, problem.sample_weight
    if X.dtype != np.float32 or not X.shape[1] or is_traced(X):
        return
    exact, positions = _unrounded(original, problem)
    if exact is None or exact.dtype.itemsize < 4 or exact.dtype == np.float32:
        return
    rows = np.flatnonzero(weight > 0) if isinstance(weight, np.ndarray) else np.arange(len(exact))
    if not len(rows):
        return

    def spread_of(values: np.ndarray) -> np.ndarray:
        """A choice is made within a row, so only that row's options need to differ."""
        return np.ptp(values, axis=1).max(0) if X.options else np.ptp(values, axis=0)

    # Unless it is coarse beside the size of a few rows' values, rounding cannot be beside all.
    few, others = exact[rows[:: max(len(rows) // _PROBED_ROWS, 1)]], tuple(range(exact.ndim - 1))
    with np.errstate(invalid="ignore", over="ignore"):
        size = np.abs(few.astype(float)).max(others)
        suspects = np.flatnonzero(spread_of(few.astype(float)) < _NARROW * size)
        values = exact[..., suspects][rows].astype(float)
        erased = is_erased(values, spread_of(values))
    if erased.any():
        column = describe_column(positions[suspects[erased.argmax()]], names)
        raise ValueError(
            f"Column {column} of `X` varies too little for its size to survive in float32. "
            f"Subtract its mean {'in each row ' * bool(X.options)}first, or enable JAX's 64-bit "
            "mode."
        )


@np.errstate(invalid="ignore", over="ignore")
def is_erased(values: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """For each column, which is the last axis: whether float32 would lose much of its `spread`."""
    others = tuple(range(values.ndim - 1))
    error, size = np.abs(values - np.float32(values)).max(others), np.abs(values).max(others)
    return (error > _MOST_ERASED * spread) & (error < np.inf) & (spread > _CONSTANT * size)


def _unrounded(original: Any, problem: Problem) -> tuple[Any, Any]:
    """The columns that the user holds on the host, or None, and their positions."""
    everywhere = np.arange(problem.X.shape[1])
    if isinstance(original, Table) and isinstance(original.numbers, np.ndarray):
        numeric = (name for name in original.encoder.columns if name not in original.encoder.levels)
        return original.numbers, [*map(original.encoder.sources.index, numeric)]
    if isinstance(original, Entries) or _is_scipy(original):
        return _full_columns(original)
    if isinstance(original, np.ndarray | list | tuple):
        return as_numbers(original, "X"), everywhere
    if isinstance(original, Choices) and isinstance(original.features, np.ndarray):
        X = ChoiceMatrix(original.features)
        if not (problem.offset is None or is_traced(problem.offset) or X.dtype == np.float32):
            X = X.without(problem.likelihood.log_loss.is_mask(np.asarray(problem.offset).T))
        return X.values, everywhere
    return None, everywhere


def _full_columns(X: Any) -> tuple[np.ndarray, np.ndarray]:
    """The columns of a sparse matrix on the host that store most rows, and their positions."""
    if not isinstance(X, Entries):
        if X.dtype == np.float32:
            return np.zeros((X.shape[0], 0), X.dtype), np.arange(0)
        X = X.tocoo()
        X = Entries(X.data, X.row, X.col, X.shape)
    is_full = np.bincount(X.columns, minlength=X.shape[1]) > X.shape[0] / 2
    kept, matrix = is_full[X.columns], np.zeros((X.shape[0], is_full.sum()))
    np.add.at(matrix, (X.rows[kept], np.cumsum(is_full)[X.columns[kept]] - 1), X.values[kept])
    return matrix, np.flatnonzero(is_full)


def _is_scipy(X: Any) -> bool:
    return _is_instance(X, "scipy.sparse", "sparray") or _is_instance(X, "scipy.sparse", "spmatrix")


def _is_instance(value: Any, module: str, class_name: str) -> bool:
    """A module that nobody imported has no instances, so this never imports one."""
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))


def _check_matrix(X: Any, name: str) -> None:
    if X.ndim != 2:
        raise ValueError(f"A sparse `{name}` must have shape (rows, features), not {X.shape}.")


def _from_scipy(X: Any, name: str, dtype: DTypeLike | None) -> SparseMatrix:
    _check_matrix(X, name)
    # Repeated entries add up, and Boolean ones stay true, as in `toarray`. Integers could overflow.
    X = (X.astype(float) if X.dtype.kind in "iu" else X).tocsr()
    if not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    if X.nnz >= 2**30:
        raise ValueError(f"`{name}` has {X.nnz} entries; the limit is 2**30. Shard its rows.")
    values, columns = as_floats(X.data[: X.nnz], name, dtype), X.indices[: X.nnz].astype(np.int32)
    if not X.nnz:
        return _empty(X.shape, values.dtype)
    rows = np.repeat(np.arange(X.shape[0], dtype=np.int32), np.diff(X.indptr))
    numbered = type(X)((np.arange(X.nnz, dtype=np.int32), columns, X.indptr), shape=X.shape)
    return SparseMatrix(values, rows, columns, (None, numbered.tocsc().data), X.shape)


def _from_entries(X: Entries, name: str, dtype: DTypeLike | None) -> SparseMatrix:
    values = as_floats(X.values, name, dtype)
    if not len(values):
        return _empty(X.shape, values.dtype)
    indices = X.rows, X.columns, np.argsort(X.rows, kind="stable")
    rows, columns, by_row = (each.astype(np.int32) for each in indices)
    return SparseMatrix(values, rows, columns, (by_row, None), X.shape)


def _from_bcoo(X: Any, name: str, dtype: DTypeLike | None) -> SparseMatrix:
    _check_matrix(X, name)
    if X.n_batch or X.n_dense:
        X = X.update_layout(n_batch=0, n_dense=0)
    values = as_floats(X.data, name, dtype)
    if not X.nse:
        return _empty(X.shape, values.dtype)
    return _merge_repeats(values, X.indices, X.shape, X.dtype == bool)


@functools.partial(jax.jit, static_argnums=(2, 3))
@numpy_promotion()
def _merge_repeats(
    values: Array, indices: Array, shape: tuple[int, int], is_boolean: bool
) -> SparseMatrix:
    """A sum of two BCOO matrices lists each entry twice. The first gets the total here."""
    stored = (indices.astype(int) < jnp.array([shape])).all(1)  # It pads with indices out of range.
    rows, columns = jnp.where(stored[:, None], indices, 0).astype(jnp.int32).T
    entries = jnp.arange(len(values), dtype=jnp.int32)
    rows, columns, order = lax.sort((rows, columns, entries), num_keys=2)
    repeats = (rows == jnp.roll(rows, 1)) & (columns == jnp.roll(columns, 1))
    first = lax.cummax(jnp.where(repeats, 0, entries))
    values = jnp.zeros_like(values).at[first].add(jnp.where(stored, values, 0)[order])
    values = jnp.minimum(values, 1) if is_boolean else values
    return SparseMatrix(values, rows, columns, (None, jnp.argsort(columns)), shape)


def _empty(shape: tuple[int, int], dtype: DTypeLike) -> SparseMatrix:
    origin = jnp.zeros(1, jnp.int32)  # One explicit zero, since JAX cannot index an empty array.
    return SparseMatrix(jnp.zeros(1, dtype), origin, origin, (None, None), shape)
