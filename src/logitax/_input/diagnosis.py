"""Naming the invalid value, once a computation outside any trace has found that there is one."""

import math
from typing import Any

import jax
import numpy as np

from .._core.transforms import numpy_promotion
from .._designs import Features
from .._likelihoods import ROWS_ALONE
from .._objective import Problem
from .tables import Names, describe_column


@numpy_promotion()
def explain_invalid(problem: Problem, columns: Names, prefix: str = "") -> str | None:
    """What is wrong with the values of `problem`, and the remedy; None if nothing is."""
    leaves = jax.tree.leaves(problem)
    if not all(getattr(leaf, "is_fully_addressable", True) for leaf in leaves):
        return None  # The rows are on other hosts.
    problem = jax.device_get(problem)
    for name, strength in (("l2", problem.penalty.l2), ("l1", problem.penalty.l1)):
        if message := strength is not None and explain_negative(strength, name, "feature"):
            return message
    if not problem.likelihood.is_a_sum_over_rows(problem.dtype):
        return ROWS_ALONE
    for term in problem.terms:
        for sentence, holds in term.requirements(problem.zero_weights):
            if not holds:
                return sentence

    counted = np.ones(problem.X.shape[0], bool)
    if problem.sample_weight is not None:
        name = f"{prefix}sample_weight"
        if message := explain_negative(problem.sample_weight, name, "row"):
            return message
        counted = np.asarray(problem.sample_weight) >= np.finfo(problem.y.dtype).tiny
        if not (counted.any() or problem.has_prior):
            return f"`{name}` is zero on every row. Give at least one row a positive weight."
        if np.sum(problem.sample_weight, dtype=float) > np.finfo(problem.y.dtype).max:
            return f"The sum of `{name}` overflows {problem.y.dtype}. Divide it by its maximum."

    remedy = "Impute it, drop the row, or give the row a zero `sample_weight`."
    if found := _first_non_finite(problem.X, counted):
        value, row, column = found
        column = describe_column(column, columns)
        return f"`{prefix}X` holds {_show(value)} at row {row}, column {column}. {remedy}"
    for leaf in jax.tree.leaves(problem.row_data):
        if (bad := (leaf != leaf).reshape(-1, len(counted)).any(0) & counted).any():
            return f"`{prefix}row_data` holds NaN at row {bad.argmax()}. {remedy}"
    return _explain_labels(problem, counted, f"{prefix}y") or _explain_offset(
        problem, counted, prefix, remedy
    )


def explain_unknown_class(X: Features, row: int, columns: Names) -> str:
    """Why the logits of `row` are NaN."""
    if found := _first_non_finite(jax.device_get(X), np.arange(math.prod(X.shape[:-1])) == row):
        value, _, column = found
        return (
            f"Row {row} has no class because `X` holds {_show(value)} in column "
            f"{describe_column(column, columns)}. Impute it or drop the row."
        )
    return (
        f"Row {row} has no class because `offset` or the model holds NaN, or `offset` masks "
        "every class. Check the fit's status."
    )


def explain_negative(values: object, name: str, position: str = "index") -> str | None:
    values = np.asarray(values)
    bad = ~((values >= 0) & (values < np.inf))
    if not bad.any():
        return None
    where = f" at {position} {bad.argmax()}" if values.ndim else ""
    found = _show(values.flat[bad.argmax()])
    return f"`{name}` is {found}{where}. It must be finite and not negative; use 0 for none."


def _first_non_finite(X: Features, counted: np.ndarray) -> tuple[Any, ...] | None:
    """The value, row and column of the first NaN or infinity in the `counted` rows."""
    values, rows, columns = X.non_finite_entries()
    if not counted[rows].any():
        return None
    first = np.where(counted[rows], rows, len(counted)).argmin()
    return values[first], rows[first], columns[first]


def _explain_offset(problem: Problem, counted: np.ndarray, prefix: str, remedy: str) -> str | None:
    if problem.offset is None:
        return None
    offset, sound = map(
        np.asarray, problem.likelihood.log_loss.clean_offset(problem.offset, problem.y)
    )
    if not (bad := ~sound & counted).any():
        return None
    row = bad.argmax()
    given = np.asarray(problem.offset)[..., row].ravel()
    broken = ~np.isfinite(given) & (offset[..., row].ravel() == 0)
    if broken.any():
        return f"`{prefix}offset` holds {_show(given[broken][0])} at row {row}. {remedy}"
    return (
        f"`{prefix}offset` masks the class that `{prefix}y` gives row {row}, which no model can "
        "then predict. Unmask it, or give the row a zero `sample_weight`."
    )


def _explain_labels(problem: Problem, counted: np.ndarray, name: str) -> str | None:
    bad = ~np.asarray(problem.likelihood.log_loss.is_label(problem.y)) & counted
    if not bad.any():
        return None
    row = bad.argmax()
    label = np.asarray(problem.y)[..., row]
    if label.ndim:
        return (
            f"Row {row} of `{name}` is no probability distribution: it sums to {label.sum():g} and "
            f"its least entry is {label.min():g}. Normalise each row."
        )
    if not np.isfinite(label):
        remedy = "Drop the row, or give it a zero `sample_weight`."
    elif problem.likelihood.shape:
        k = problem.likelihood.shape[0]
        given = f"{k} options" if problem.X.options else f"`n_classes={k}`"
        remedy = f"With {given}, labels are the integers 0 to {k - 1}."
    elif label > 1 and label == np.round(label):
        remedy = "Binary labels lie in [0, 1]: recode them, or pass `n_classes` for more classes."
    else:
        remedy = "Binary labels lie in [0, 1]; for labels of -1 and 1, pass `y > 0`."
    return f"`{name}` holds the label {_show(label)} at row {row}. {remedy}"


def _show(value: object) -> str:
    number = float(np.asarray(value))
    if np.isinf(number):
        return f"{number} (infinite, or too large for its dtype)"
    return "NaN" if np.isnan(number) else f"{number:g}"
