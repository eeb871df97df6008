"""Evaluating a model on data."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._core.arrays import after_reading
from .._core.models import Model, with_encoder, without_nan
from .._core.stages import run, stage
from .._core.transforms import is_traced, numpy_promotion
from .._designs import Features
from .._input import (
    check_indexes,
    explain_invalid,
    explain_unknown_class,
    features_for,
    names_of,
    pad_problem,
    problem_for,
    with_offset,
    with_padded_rows,
)
from .._likelihoods import likelihood_of
from .._objective import Problem, linear, with_units
from .._penalties import Prior, ProximalPenalty, SmoothPenalty

AnyPenalty = SmoothPenalty | ProximalPenalty | Prior
Penalties = AnyPenalty | Sequence[AnyPenalty] | None
LossFunction = Callable[..., Array]


def logits(model: Model, X: Any, *, offset: Any = None) -> Float[Array, "..."]:
    """The logits of rows `X`, `(..., d)`: shape `(...)` if binary, `(..., k)` for softmax.

    `offset` has the logits' shape and is added to them.
    """
    return _on_rows(_logits, model, X, offset)


def predict_proba(model: Model, X: Any, *, offset: Any = None) -> Float[Array, "..."]:
    """For rows `X`, `(..., d)`: the probability of class 1, `(...)`, or of each, `(..., k)`."""
    return _on_rows(_probabilities, model, X, offset)


def predict(model: Model, X: Any, *, offset: Any = None) -> Int[Array, "..."]:
    """The likeliest class of each row of `X`, `(..., d)`, shape `(...)`. A binary tie is class 1.

    A row whose logits are NaN has no class: that raises `ValueError`, or gives -1 inside a trace.
    """
    classes = _on_rows(_classes, model, X, offset)
    if not is_traced(classes) and (unknown := np.asarray(classes) < 0).any():
        row = int(np.argmax(unknown))
        raise ValueError(
            explain_unknown_class(features_for(model, X), row, names_of(model.encoder, X))
        )
    return classes


def loss(
    model: Model,
    X: Any,
    y: Any,
    *,
    l2: Any = 0.0,
    l1: Any = None,
    sample_weight: Any = None,
    offset: Any = None,
    penalize_bias: bool = False,
    penalty: Penalties = None,
    loss_fn: LossFunction | None = None,
    standardize: bool = False,
    row_data: Any = None,
) -> Float[Array, ""]:
    """The objective that `fit` minimises, shape `()`: the weighted mean log loss plus the penalty.

    `X` is `(n, d)`, and the other arguments are as in `fit`. The model itself says how many classes
    there are. Invalid values raise `ValueError`, or give NaN inside a trace.
    """
    problem = problem_for(
        model,
        X,
        y,
        l2=l2,
        l1=l1,
        sample_weight=sample_weight,
        offset=offset,
        penalize_bias=penalize_bias,
        penalty=penalty,
        loss_fn=loss_fn,
        standardize=standardize,
        row_data=row_data,
    )
    value = run(
        _value,
        problem if is_traced(model) else pad_problem(problem, keep_columns=True),
        with_encoder(model, None),
    )
    failed = not is_traced(value) and np.isnan(value)
    if failed and (message := explain_invalid(problem, names_of(model.encoder, X))):
        raise ValueError(message)
    return value


def _on_rows(function: Callable[..., Array], model: Model, X: Any, offset: Any) -> Array:
    check_indexes(dict(X=X, offset=offset))
    X = features_for(model, X)
    if offset is not None:
        X, offset = with_offset(X, offset, likelihood_of(model, X.options))
    return after_reading(
        (X, offset), with_padded_rows(function, with_encoder(model, None), X, offset)
    )


@jax.jit
@numpy_promotion()
def _logits(model: Model, X: Features, offset: Array | None) -> Array:
    model, is_number = without_nan(model)
    z = linear(model, X)
    return jnp.where(is_number, z if offset is None else z + offset, jnp.nan)


@jax.jit
@numpy_promotion()
def _probabilities(model: Model, X: Features, offset: Array | None) -> Array:
    return likelihood_of(model, X.options).probabilities(_logits(model, X, offset).T).T


@jax.jit
@numpy_promotion()
def _classes(model: Model, X: Features, offset: Array | None) -> Array:
    z, likelihood = _logits(model, X, offset).T, likelihood_of(model, X.options)
    unknown = jnp.isnan(z).any(tuple(range(len(likelihood.shape))))
    return jnp.where(unknown, -1, likelihood.decide(z)).T


@stage
def _value(problem: Problem, model: Model) -> Array:
    return with_units(problem, None).value(model)
