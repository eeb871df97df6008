"""Turning numbers, lists and arrays of any dtype into float arrays, counts and flags."""

import decimal
import math
import numbers
import operator
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from .transforms import T, is_traced

_ADOPTED_BYTES = 2**20  # A smaller host array is always copied, which takes microseconds.
_ALIGNMENT = 64  # Bytes. On a CPU, JAX adopts an array so aligned, and copies any other slowly.


def after_reading(inputs: Any, result: T) -> T:
    """`result`, once it is computed if `inputs` has host memory that the caller may refill.

    JAX adopts an aligned host array without a copy, and reads it after the call has returned.
    """
    adopted = any(
        isinstance(leaf, np.ndarray) and leaf.nbytes >= _ADOPTED_BYTES
        for leaf in jax.tree.leaves(inputs)
    )
    return jax.block_until_ready(result) if adopted else result


def owned(tree: T) -> T:
    """For arrays that are kept: a copy of those that may be the caller's host memory."""
    return jax.tree.map(lambda a: a.copy() if isinstance(a, np.ndarray) else a, tree)


def take_rows(tree: T, rows: Any) -> T:
    """Of arrays whose first axis is the rows."""
    if isinstance(rows, tuple):
        if len(rows) != 2 or rows[1] is not ...:  # That form is scikit-learn's.
            raise IndexError(f"A {type(tree).__name__} is indexed by its rows alone.")
        rows = rows[0]
    if isinstance(rows, int):  # JAX would clamp it, so a loop over the rows would never end.
        rows = range(len(jax.tree.leaves(tree)[0]))[rows]
    rows = np.asarray(rows) if isinstance(rows, list) or hasattr(rows, "iloc") else rows
    return jax.tree.map(lambda part: (jnp.asarray(part) if is_traced(rows) else part)[rows], tree)


def as_floats(value: Any, name: str, dtype: DTypeLike | None = None) -> Any:
    """An array of `dtype`; by default of its own float type, or JAX's if it has none."""
    array = as_numbers(value, name)
    if dtype is None:
        floating = jnp.issubdtype(array.dtype, jnp.floating)
        dtype = np.float32 if floating and array.dtype.itemsize <= 4 else float
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    if isinstance(array, jax.Array):
        return array if array.dtype == dtype and not array.weak_type else array.astype(dtype)
    return _aligned(array, np.dtype(dtype))


def widest(*dtypes: np.dtype) -> np.dtype:
    """The float type to compute in. Unlike `jnp.promote_types`, allowed under strict promotion."""
    return max(np.dtype(np.float32), *dtypes, key=lambda dtype: dtype.itemsize)


def fixed_noise(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Numbers in (-1, 1) with no pattern, for probing a function. Far less code than a key's."""
    # Knuth's multiplicative hash, then a round of MurmurHash3's finaliser. 23 bits are kept.
    index = jnp.arange(1, np.prod(shape, dtype=int) + 1, dtype=jnp.uint32) * np.uint32(0x9E3779B1)
    mixed = (index ^ (index >> 15)) * np.uint32(0x85EBCA6B)
    return (((mixed >> 9).astype(dtype) + 0.5) / 2**22 - 1).reshape(shape)


def as_scalar(value: Any, name: str) -> Any:
    """A setting that is traced, so that a new value compiles nothing. Python floats stay exact."""
    if not is_traced(value):
        value = np.array(as_numbers(value, name), float)
    return value


def as_parameter(value: Any, name: str) -> Any:
    """A module's field: an array of floats that is its own, with nothing rounded yet."""
    array = as_numbers(value, name)
    if isinstance(array, jax.Array):
        return array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(float)
    return np.array(array, float)


def number_labels(labels: Any, name: str) -> np.ndarray:
    """Each label's place among the distinct ones, in sorted order if they have one."""
    is_list = isinstance(labels, list | tuple)  # NumPy would turn a NaN among text into text.
    array = np.asarray(expose_missing(labels), object if is_list else None)
    if array.ndim != 1:
        raise ValueError(f"`{name}` must be a 1-d array of labels, not of shape {array.shape}.")
    missing = list(map(is_missing, array)) if array.dtype == object else array != array
    if np.any(missing):
        raise ValueError(f"`{name}` is missing at row {np.argmax(missing)}. Give each a label.")
    try:
        return np.unique(array, return_inverse=True)[1].astype(np.int32)
    except TypeError:
        seen: dict[Any, int] = {}
        return np.array([seen.setdefault(label, len(seen)) for label in array], np.int32)


def as_numbers(value: Any, name: str) -> Any:
    """A JAX or NumPy array of real numbers, with nothing rounded yet."""
    if is_traced(value) and (isinstance(value, list | tuple) or hasattr(value, "__jax_array__")):
        value = jnp.asarray(value)
    value = expose_missing(value)
    try:
        array: Any = value if isinstance(value, jax.Array) else np.asarray(value)
    except ValueError as error:
        raise ValueError(f"`{name}` is not a rectangular array: {error}") from None
    if isinstance(array, np.ndarray) and (
        array.ndim or array.dtype != object or isinstance(value, decimal.Decimal)
    ):
        array = read_numbers(array, f"`{name}`")
    if array.dtype.kind not in "biuf" and not jnp.issubdtype(array.dtype, jnp.floating):
        found = type(value).__name__ if array.dtype == object else array.dtype
        raise TypeError(f"`{name}` must be an array of real numbers, not {found}.")
    return array


def as_count(value: Any, name: str, least: int, most: int | float = math.inf) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        found = type(value).__name__
        if is_traced(value):
            found = "traced. It fixes a shape, so close over it or name it in `static_argnames`"
        raise TypeError(f"`{name}` must be a Python int, not {found}.") from None
    if count < least:
        raise ValueError(f"`{name}` must be at least {least}, not {count}.")
    if count > most:
        raise ValueError(
            f"`{name}` is {count:,}; the limit is {most:,}. More would fill the memory."
        )
    return count


def as_flag(value: Any, name: str) -> bool:
    if is_traced(value) or value not in (True, False):
        raise TypeError(f"`{name}` must be True or False; under `jit`, make it a static argument.")
    return bool(value)


def read_numbers(array: np.ndarray, where: str, *, lenient: bool = False) -> np.ndarray:
    """Turn decimals and other Python numbers into floats. Refuses text and dates."""
    if array.dtype.kind in "Mm":  # NumPy would count them in a unit that the user never chose.
        raise not_numbers(where, "dates or durations")
    if array.dtype.kind == "c":
        raise TypeError(f"{where} must hold real numbers, not {array.dtype}.")
    if array.dtype.kind not in "OUST":
        return array

    def number(item: Any) -> float:
        if is_missing(item):
            return np.nan
        text = isinstance(item, str | bytes)
        try:
            if not text or (lenient and "_" not in str(item)):  # Python reads 18_24 as 1824.
                return float(item)
        except (TypeError, ValueError):
            pass
        raise not_numbers(where, f"{'text' if text else 'values'} such as {item!r}")

    return np.fromiter(map(number, array.ravel().tolist()), float).reshape(array.shape)


def expose_missing(given: Any) -> Any:
    """`given`, or an array with NaN or None where `np.asarray` would hide that some are missing.

    It drops a mask, and reads a null in an Arrow dictionary as the last category.
    """
    value: Any = given
    if isinstance(given, list | tuple) and any(map(np.ma.isMaskedArray, given)):
        return [expose_missing(row) for row in given]
    if isinstance(value, np.ma.MaskedArray):
        blank = np.float32("nan") if value.dtype.kind in "biuf" else None
        return np.where(value.mask, blank, value.data) if value.mask.any() else value.data  # pyright: ignore
    if hasattr(type(value), "to_pylist") and getattr(value, "null_count", 0):
        return np.fromiter(value.to_pylist(), object)
    if hasattr(type(value), "hasnans") and "dictionary" in str(value.dtype):  # pandas on Arrow.
        return value.astype(object).to_numpy(na_value=None)
    return value


def is_missing(item: Any) -> bool:
    pandas = sys.modules.get("pandas")
    if (
        item is None
        or item is np.ma.masked
        or (pandas is not None and (item is pandas.NA or item is pandas.NaT))
    ):
        return True
    return isinstance(item, numbers.Real | decimal.Decimal | np.generic) and bool(item != item)


def not_numbers(where: str, found: str) -> ValueError:
    return ValueError(
        f"{where} holds {found}, not numbers. Write dates as days since a start, and two labels "
        "by a comparison such as `y == 'yes'`; `logitax.sklearn.LogisticClassifier` takes text "
        "labels. Text and categories are factors in a frame with named columns, if the model was "
        "fitted with them as such."
    )


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.zeros(size + _ALIGNMENT, np.uint8)
    return buffer[-buffer.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def pad_last(array: Any, size: int, fill: Any = 0) -> Any:
    """`fill` after the last axis, if there is one. On the host if it can, to compile nothing."""
    if not array.ndim or array.shape[-1] == size:
        return array
    if is_traced(array):
        widths = [(0, 0)] * (array.ndim - 1) + [(0, size - array.shape[-1])]
        return jnp.pad(array, widths, constant_values=fill)
    padded = np.full((*array.shape[:-1], size), fill, array.dtype)
    padded[..., : array.shape[-1]] = array
    return padded


def _aligned(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    is_ready = (
        array.dtype == dtype and array.flags.c_contiguous and array.ctypes.data % _ALIGNMENT == 0
    )
    if is_ready and array.nbytes >= _ADOPTED_BYTES:
        return array
    result = aligned_zeros(array.shape, dtype)
    with np.errstate(over="ignore"):  # Becomes infinity, which is reported with its position.
        result[...] = array
    return result
