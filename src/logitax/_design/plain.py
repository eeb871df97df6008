"""Products with X as the user gave it, for predictions and for the public loss."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._arrays import Features, SparseMatrix
from .._model import Model


def linear(model: Model, X: Features) -> Float[Array, "..."]:
    """The logits without an offset, rows first."""
    if isinstance(X, SparseMatrix):
        terms = (model.weights[..., X.columns] * X.values).T
        z = jax.ops.segment_sum(terms, X.rows, X.shape[0])
    else:
        contract = ((X.ndim - 1,), (model.weights.ndim - 1,))
        z = lax.dot_general(X, model.weights.astype(X.dtype), (contract, ((), ())), "highest")
    return z if model.bias is None else z + model.bias


def finite_features(X: Features) -> tuple[Features, Bool[Array, " n"]]:
    if isinstance(X, SparseMatrix):
        values = jnp.where(jnp.isfinite(X.values), X.values, 0)
        return eqx.tree_at(lambda X: X.values, X, values), X.broken_rows()
    finite = jnp.isfinite(X)
    return jnp.where(finite, X, 0), ~finite.all(-1)
