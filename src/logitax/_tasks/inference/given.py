"""The `covariance` argument of the functions that answer questions about a model."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._core.arrays import as_floats
from ..._core.labels import labels_of
from ..._core.models import Model, pack
from ..._core.stages import run, stage
from ..._core.transforms import Static, is_traced
from ..._input import as_feature_names, check_order, names_of, read_floats
from .factor import Factor, rounding_of
from .levels import MANY_LEVELS
from .summary import Summary

Given = Factor | tuple[Any, Static]  # Or a matrix, and the precision that it has been held in.

_SAME = 1e-3  # Of a coefficient, or of its error. Two fits of one problem agree that well.

LOST_IN_ROUNDING = (
    "is lost in the rounding of `covariance`, since columns are nearly collinear or far from zero. "
    "Pass the model's `summary` in its place."
)


def read_covariance(covariance: Any, model: Model, dtype: Any, needs_levels: bool = True) -> Given:
    names = names_of(model.encoder, None)
    if not isinstance(covariance, Summary):
        check_order(model.encoder, names, covariance=labels_of(covariance))
        return _read_matrix(covariance, model, dtype)
    if names and (theirs := covariance.names[: len(names)]) != names and set(theirs) == set(names):
        raise ValueError(
            "`covariance` is the Summary of a model whose columns are in another order. Pass this "
            "model's."
        )
    if covariance.factor is None:
        raise ValueError("This Summary was made before version 0.3.0. Call `summary` again.")
    factor = Factor(*(as_floats(each, "covariance", dtype) for each in covariance.factor))
    shape = (1, *model.weights.shape[:-1])[-1], model.weights.shape[-1] + (model.bias is not None)
    if factor.basis.shape[1:] != shape or factor.center.shape != model.weights.shape[-1:]:
        raise ValueError(
            "`covariance` is the Summary of a model of another shape, or a stack of them. Pass "
            "this model's, or pick one lane with `summary[i]`."
        )
    own, table = (model.weights, model.bias), (covariance.estimate, covariance.standard_error)
    differs = run(_differ, *own, *table, Static(covariance.classes or (0,)))
    if is_traced(differs):
        factor = factor._replace(middle=jnp.where(differs, jnp.nan, factor.middle))
    elif differs:
        raise ValueError(
            "`covariance` is the Summary of another model: its estimates are not this one's "
            "coefficients. Call `summary` on this model."
        )
    if needs_levels and factor.lacks_levels and not is_traced(factor):
        raise ValueError(
            f"A robust Summary has no errors for the levels of a factor with over {MANY_LEVELS:,}, "
            "and this needs them. Use `kind='model'`, or pass the matrix from `covariance`."
        )
    return factor


def as_factor(model: Model, given: Given) -> Factor:
    if isinstance(given, Factor):
        return given
    matrix, eps = given
    is_flat, size = jnp.isnan(jnp.diagonal(matrix)), len(matrix)
    middle = jnp.where(is_flat | is_flat[:, None], 0, matrix)
    basis = jnp.eye(size, dtype=matrix.dtype).reshape(size, -1, pack(model).shape[-1])
    center = jnp.zeros(model.weights.shape[-1], matrix.dtype)
    flatness, present = is_flat.astype(matrix.dtype), jnp.ones(basis.shape[1], matrix.dtype)
    return Factor(center, basis, middle, rounding_of(middle, eps.value), flatness, present)


def weight_names(model: Model, covariance: Any, X: Any = None) -> tuple[str, ...]:
    d = model.weights.shape[-1]
    if isinstance(covariance, Summary):
        return covariance.names[:d]
    return as_feature_names(names_of(model.encoder, X), d)


@stage
def _differ(weights: Array, bias: Any, estimate: Array, error: Array, classes: Static) -> Array:
    """Whether a table of these `classes` is of other coefficients."""
    own = weights if bias is None else jnp.append(weights, bias[..., None], -1)
    own, listed = jnp.atleast_2d(own.astype(estimate.dtype)), np.array(classes.value)
    rounding = (_SAME + float(jnp.finfo(weights.dtype).eps)) * jnp.abs(own).max(0)
    reference = jnp.delete(own, listed, 0).sum(0)  # Zero if there is none.
    change = jnp.where(jnp.isnan(error), jnp.nan, estimate - (own[listed] - reference))
    if len(listed) == len(own) > 1:  # A softmax's may have been shifted alike.
        change -= jnp.nanmin(change, 0)
    return (jnp.abs(change) > rounding + _SAME * error).any()


def _read_matrix(matrix: Any, model: Model, dtype: Any) -> tuple[Array | np.ndarray, Static]:
    given, size = read_floats(matrix, "covariance"), pack(model).size
    if given.shape != (size, size):
        raise ValueError(
            f"`covariance` must be a Summary or have shape ({size}, {size}) for this model, not "
            f"{given.shape}. Pass what `logitax.summary` returns."
        )
    eps = max(np.finfo(given.dtype).eps, np.finfo(dtype).eps)
    return as_floats(given, "covariance", dtype), Static(float(eps))
