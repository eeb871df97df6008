"""Tables from pandas, polars and pyarrow, read by one path: each column becomes a NumPy array.

None of these libraries is imported. They differ only in how they list their columns.
"""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from .._core.arrays import expose_missing, is_missing, not_numbers, read_numbers
from .._core.labels import Labels, is_pandas

Names = tuple[Any, ...] | None  # Of a table's columns.

_WORDS_PER_ENTRY = 9  # What a fit stores for an entry of a sparse matrix; a dense cell takes one.
_MOST_LISTED = 8  # Names in a sentence.


class Entries(NamedTuple):
    """A sparse table, column after column."""

    values: np.ndarray
    rows: np.ndarray
    columns: np.ndarray
    shape: tuple[int, int]


def column_names(X: Any) -> Names:
    """None unless `X` is a table. The type is asked, since pandas makes attributes of columns."""
    if hasattr(type(X), "column_names"):
        return tuple(X.column_names)
    if hasattr(type(X), "get_columns") or (is_pandas(X) and X.ndim == 2):
        names = tuple(X.columns)  # One unnamed column must not cost the others their names.
        return tuple(map(str, names)) if any(isinstance(name, str) for name in names) else names
    return None


def columns_of(table: Any) -> list[Any]:
    if is_pandas(table):
        return [column for _, column in table.items()]
    return table.get_columns() if hasattr(table, "get_columns") else table.columns


def as_feature_names(given: Iterable[Any] | None, d: int) -> tuple[str, ...]:
    """`d` names as text: those given, or x0, x1 and so on."""
    names = tuple(f"x{j}" for j in range(d)) if given is None else tuple(map(str, given))
    if len(names) != d:
        raise ValueError(f"`feature_names` has {len(names)} names for {d} features.")
    return names


def listed(names: Any) -> str:
    more = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + f" and {more} more" * (more > 0)


def describe_column(position: Any, names: Names) -> str:
    """By its name if it has one: beside factors, a weight's position is not the frame's."""
    return f"{position}" if names is None else repr(str(names[int(position)]))


def read_table(
    table: Any, name: str, *, keep_sparse: bool = False, lenient: bool = False
) -> np.ndarray | Entries:
    """The table's numbers, in float32 if that is its widest type and otherwise in float64.

    Args:
        table: anything that has `column_names`.
        name: the argument's name, for messages.
        keep_sparse: whether pandas' sparse columns may give `Entries`, where that saves memory.
        lenient: whether to take categories and text that spell numbers, as scikit-learn does.
    """
    if is_pandas(table):
        dtypes = set(table.dtypes)
        if all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes):
            return table.to_numpy(float_type(dtypes))  # Nothing to mend, and often no copy.
    columns = columns_of(table)
    rows, values, shape = [], [], (len(table), len(columns))
    for label, column in zip(column_names(table) or (), columns, strict=True):
        where = f"Column {label!r} of `{name}`"
        stored, column = _stored_part(column)
        rows.append(stored)
        values.append(read_column(column, where, lenient=lenient))

    dtype, sizes = float_type({each.dtype for each in values}), [len(each) for each in values]
    if keep_sparse and _WORDS_PER_ENTRY * sum(sizes) < shape[0] * shape[1]:
        rows = [np.arange(shape[0]) if stored is None else stored for stored in rows]
        positions = np.repeat(np.arange(shape[1]), sizes)
        return Entries(np.concatenate(values, dtype=dtype), np.concatenate(rows), positions, shape)
    matrix = np.zeros(shape, dtype, order="F")
    for j, (stored, each) in enumerate(zip(rows, values, strict=True)):
        matrix[slice(None) if stored is None else stored, j] = each
    return matrix


def read_column(column: Any, where: str, *, lenient: bool = False) -> np.ndarray:
    """One number for each row, with NaN where a value is missing."""
    if not lenient and _is_categorical(column):
        raise not_numbers(where, "categories")
    array = np.asarray(expose_missing(column))
    if array.ndim != 1:
        raise not_numbers(where, "nested values")
    return read_numbers(array, where, lenient=lenient)


def check_indexes(per_row: dict[str, Any]) -> None:
    """Refuse pandas arguments that were sorted or shuffled apart, which pandas would realign."""
    indexes = {name: value.index for name, value in per_row.items() if is_pandas(value)}
    for (one, a), (other, b) in itertools.combinations(indexes.items(), 2):
        comparable = len(a) == len(b) and a.nlevels == b.nlevels
        if comparable and not a.equals(b) and a.isin(b).all() and b.isin(a).all():
            raise _in_another_order(f"The index of `{one}`", f"the index of `{other}`")


def check_labels(names: Names, per_weight: dict[str, tuple[Labels, ...]]) -> None:
    """The same for the labels of arguments, beside the weights' `names`. A bias may follow them."""
    orders = [] if names is None else [("the weights", names)]
    orders += [(f"`{name}`", labels) for name, each in per_weight.items() for labels in each]
    for (one, a), (other, b) in itertools.combinations(orders, 2):
        short, long = sorted((a, b), key=len)
        shared = set(short) & set(long)
        moved = {label for pair in zip(a, b, strict=False) if pair[0] != pair[1] for label in pair}
        moved &= shared
        # Numbers may only count from another start, unless all of them are shared.
        if any(isinstance(label, str) or shared == set(short) for label in moved):
            raise _in_another_order(f"An index in {other}", one)


def _in_another_order(one: str, other: str) -> ValueError:
    return ValueError(
        f"{one} shares labels with {other}, in another order. logitax matches by position. To "
        "match by label, reorder one with `.loc`; if the positions are right, pass `.to_numpy()`."
    )


def _stored_part(column: Any) -> tuple[np.ndarray | None, Any]:
    """The rows and the values of a sparse column that leaves out zeros; else None and all of it."""
    array: Any = getattr(column, "array", None)
    if hasattr(array, "sp_index") and not is_missing(array.fill_value) and array.fill_value == 0:
        return array.sp_index.to_int_index().indices, array.sp_values
    return None, column


def _is_categorical(column: Any) -> bool:
    """Categories may be named by numbers, which NumPy would then take for quantities."""
    kind = column.dtype if hasattr(column, "dtype") else column.type
    return str(kind).lower().startswith(("categor", "dictionary", "enum"))


def float_type(dtypes: set[Any]) -> type:
    names = {dtype.name for dtype in dtypes} - {"bool"}
    return np.float32 if names and names <= {"float16", "float32"} else np.float64
