"""The `score` argument: a name, or a function of the user's."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._core.devices import AxisName, with_automatic_sharding
from .._core.models import Model
from .._core.user_code import fingerprint
from .._objective import OWN_LOSS, SCORES, Problem, Score

_NAMES = ", ".join(map(repr, SCORES))
_TRACING_ERRORS = jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError


def read_score(score: Any, held_out: Problem) -> Score:
    """The score for rows like `held_out`. A function is traced, so that a mistake has a name."""
    checked = as_score(score, held_out.offset is not None)
    if not checked.is_users:
        return checked

    def call(held_out: Problem) -> Array:
        weights = held_out.zero_weights
        bias = weights.sum(-1) if held_out.use_bias else None
        return checked(held_out.likelihood.log_loss.model(weights, bias), held_out, None)

    code = fingerprint(functools.partial(with_automatic_sharding, call), held_out)
    return Score(_UsersScore(score, code), is_users=True)


def as_score(score: Any, has_offset: bool) -> Score:
    if score is None:
        return OWN_LOSS
    if isinstance(score, str):
        if score not in SCORES:
            raise ValueError(f"`score` must be a function or one of {_NAMES}, not {score!r}.")
        return SCORES[score]
    try:
        inspect.signature(score).bind(*[None] * 4, **({"offset": None} if has_offset else {}))
    except TypeError:
        also = ", with the keyword argument `offset` as well" if has_offset else ""
        raise TypeError(
            f"`score` must be a function (model, X, y, sample_weight) written in JAX{also}; or "
            f"one of {_NAMES}."
        ) from None
    return Score(_UsersScore(score), is_users=True)


@dataclasses.dataclass(frozen=True)
class _UsersScore:
    function: Callable[..., Any]
    fingerprint: str = ""

    @jax.default_matmul_precision("highest")
    def __call__(self, model: Model, held_out: Problem, axis_name: AxisName) -> Array:
        if axis_name is not None:
            raise ValueError(
                "`score` would see one device's rows only. With `axis_name` use the default score, "
                "or pass row-sharded arrays without `axis_name`."
            )
        X, (y, _, offset, _) = held_out.X.finite(), held_out.rows(None)
        y = y.astype(jnp.int32) if held_out.likelihood.shape and y.ndim == 1 else y.T
        extra = {} if offset is None else {"offset": offset.T}
        try:
            value = self.function(model, X.public(), y, held_out.row_weights, **extra)
        except (TypeError, ValueError) as error:
            if not _comes_from_tracing(error):
                raise
            raise TypeError(
                "`score` must be written in JAX, since it runs inside the compiled fit. NumPy, "
                f"scikit-learn and Python's `if` cannot read its arguments. Or use one of {_NAMES}."
            ) from error
        if jnp.ndim(value):
            raise ValueError(f"`score` must return a scalar, not shape {jnp.shape(value)}.")
        return jnp.asarray(value, held_out.dtype)


def _comes_from_tracing(error: BaseException | None) -> bool:
    """Other libraries wrap JAX's error in their own."""
    return error is not None and (
        isinstance(error, _TRACING_ERRORS) or _comes_from_tracing(error.__context__)
    )
