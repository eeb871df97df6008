"""The Wald test that some combinations of the coefficients are all zero."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._core.arrays import as_count, as_floats, widest
from ..._core.labels import labels_of
from ..._core.models import Model, check_model, pack, with_encoder, without_nan
from ..._core.stages import run
from ..._core.transforms import is_traced
from ..._core.whitening import inverse_near, whiten
from ..._input import check_order, listed, names_of
from ..._newton import check_matrix_size
from .estimates import format_p_value
from .factor import Factor, Spread, spread_of_combinations
from .fitted import combine, matmul
from .given import LOST_IN_ROUNDING, Given, as_factor, read_covariance, weight_names
from .levels import MANY_LEVELS
from .summary import Summary

_MOST_IN_RESTRICTIONS = 2**27  # Numbers.
_FAULTS = (
    "`model`, `covariance` or `terms` holds NaN. Check the fit's status.",
    "`terms` asks about coefficients that the data do not identify: they are collinear or "
    "separated, or their class has no rows. Drop such columns or classes, or fit with `l2` or "
    "`firth=True`. A robust Summary also knows nothing of the levels of a factor with over "
    f"{MANY_LEVELS:,}.",
    "The restrictions in `terms` are singular: one follows from the others, or there are more than "
    "the clusters can tell apart. Leave some out.",
)


class WaldTest(eqx.Module):
    """The outcome of `wald_test`.

    Attributes:
        statistic: `()`, chi-squared if the restrictions hold.
        df: `()`, its degrees of freedom: the number of restrictions.
        p_value: `()`.
    """

    statistic: Float[Array, ""]
    df: Int[Array, ""]
    p_value: Float[Array, ""]

    def __repr__(self) -> str:
        if is_traced(self) or not eqx.is_array(self.df) or self.df.ndim:
            return eqx.tree_pformat(self)
        p_value = format_p_value(self.p_value)
        return f"WaldTest(statistic={self.statistic:.5g}, df={self.df}, p_value={p_value})"


def wald_test(model: Model, covariance: Any, terms: Any) -> WaldTest:
    """Test that some coefficients are all zero; in a softmax, that they are equal in all classes.

    What the data do not identify, or a restriction that follows from the others, raises
    `ValueError`. Inside a trace it gives NaN.

    Args:
        model: the fitted model.
        covariance: its `Summary` or a matrix, as in `predict_interval`.
        terms: a name or a position, or a list of them. A factor's name stands for all its weights.
            Or a matrix `R`, `(r, p)`, to test `R @ coefficients = 0`, with the bias last. For a
            softmax it is `(r, k * p)`, class by class; or like the Summary, if that has a
            `reference`. A Summary takes each coefficient less its mean over the classes.
    """
    check_model(model)
    dtype, shape = widest(model.weights.dtype), jnp.atleast_2d(pack(model)).shape
    given = read_covariance(covariance, model, dtype, needs_levels=False)
    terms = [terms] if isinstance(terms, str | int | np.integer) else terms
    if is_traced(terms) or np.ndim(terms) == 2 or np.asarray(terms).dtype.kind == "f":
        check_order(model.encoder, names_of(model.encoder, None), terms=labels_of(terms))
        restrictions = _from_matrix(as_floats(terms, "terms", dtype), covariance, shape)
    else:
        names = weight_names(model, covariance) + ("bias",) * (model.bias is not None)
        restrictions = _from_columns(_find(terms, names), shape, dtype)
    test, faults = run(_test, with_encoder(model, None), given, restrictions, staged=False)
    if not is_traced(faults) and faults.any():
        rounded = _FAULTS[2] if isinstance(given, Factor) else f"The test {LOST_IN_ROUNDING}"
        raise ValueError((*_FAULTS, rounded)[np.argmax(faults)])
    return test


def _find(terms: Any, names: tuple[str, ...]) -> list[int]:
    positions, terms = set(), list(terms)
    for term in terms:
        if isinstance(term, str):
            found = [j for j, name in enumerate(names) if name == term]
            if len(found) > 1:
                raise ValueError(f"The coefficients {found} are named {term!r}. Pass a position.")
            found = found or [j for j, name in enumerate(names) if name.startswith(f"{term}[")]
        elif np.asarray(term).dtype.kind in "iu":
            found = [int(term) % len(names)] * (-len(names) <= int(term) < len(names))
        else:
            raise TypeError(f"`terms` must hold names or positions, not {term!r}.")
        if not found:
            raise ValueError(f"The model has no coefficient {term!r}. It has {listed(names)}.")
        positions.update(found)
    numbers = [int(term) for term in terms if not isinstance(term, str)]
    is_contrast = len(numbers) == len(names) and min(numbers) < 0
    if is_contrast or len(set(numbers)) < len(numbers):
        raise ValueError(
            f"`terms` is read as positions, which {numbers} can hardly be. If it is one contrast, "
            "pass it as a matrix of one row: `[contrast]`."
        )
    return sorted(positions)


def _from_columns(columns: list[int], shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    k, p = shape
    contrasts = np.eye(k, dtype=dtype)[1:] - np.eye(k, dtype=dtype)[0] if k > 1 else np.ones((1, 1))
    _check_count(len(columns) * len(contrasts), k * p)
    is_column = np.array(columns)[:, None, None, None] == np.arange(p)
    return (contrasts.astype(dtype)[..., None] * is_column).reshape(-1, k, p)


def _from_matrix(matrix: Any, covariance: Any, shape: tuple[int, ...]) -> Array:
    (k, p), classes = shape, covariance.classes if isinstance(covariance, Summary) else ()
    widths = sorted({k * p, (len(classes) or k) * p})
    if matrix.ndim != 2 or matrix.shape[1] not in widths:
        raise ValueError(
            "`terms` must be names or positions, which cannot be traced, or a matrix of shape "
            f"(restrictions, {' or '.join(map(str, widths))}); not of shape {matrix.shape}."
        )
    _check_count(len(matrix), k * p)
    rows = jnp.reshape(matrix, (len(matrix), -1, p))
    if rows.shape[1] == k:
        return rows
    (reference,) = set(range(k)) - set(classes)
    return jnp.insert(rows, reference, -rows.sum(1), axis=1)


def _check_count(count: int, size: int) -> None:
    as_count(count, "the number of `terms`", 1)
    check_matrix_size(count, "`wald_test`", "Compare two fits' `log_evidence` instead.")
    as_count(count * size, "`terms` times the coefficients", 1, _MOST_IN_RESTRICTIONS)


def _test(
    model: Model, given: Given, restrictions: Float[Array, "r k p"]
) -> tuple[WaldTest, Bool[Array, " 4"]]:
    """The restrictions are combined until they are uncorrelated, before anything is squared."""
    factor, r = as_factor(model, given), len(restrictions)
    model, is_number = without_nan(model)
    if isinstance(given, Factor):
        restrictions = factor.balanced(restrictions)
    centred = factor.recentred(restrictions)

    def spread_in(basis: Array, factor: Factor, centred: Array) -> Spread:
        return spread_of_combinations(factor, combine(basis.T, centred))

    fixed = lax.stop_gradient((factor, centred))
    whitening = whiten(lambda basis: spread_in(basis, *fixed).covariance, centred[:, 0, 0])
    spread, values = spread_in(whitening.unit, factor, centred), restrictions * pack(model)
    values = matmul(values.reshape(r, -1).sum(1), whitening.unit)
    statistic = matmul(
        values, inverse_near(jnp.eye(r, dtype=values.dtype), spread.covariance), values
    )

    is_unidentified = spread_of_combinations(*fixed).is_unidentified.any()
    is_unidentified |= ((restrictions != 0) & (factor.present == 0)[:, None]).any()
    is_number &= jnp.isfinite(factor.middle).all() & jnp.isfinite(restrictions).all()
    faults = ~is_number, is_unidentified, whitening.is_flat.any(), spread.is_rounded.any()
    statistic = jnp.where(jnp.stack(faults).any(), jnp.nan, statistic)
    p_value = jax.scipy.special.gammaincc(r / 2, statistic / 2)
    return WaldTest(statistic, jnp.int32(r), p_value), jnp.stack(faults)
