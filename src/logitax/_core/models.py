"""The two models: plain, immutable data."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float

from .arrays import after_reading, as_floats, widest
from .kernels import totals
from .labels import is_named_row
from .transforms import T, is_traced, numpy_promotion


def _restore(model: Any, state: dict[str, Any]) -> None:
    vars(model).update({"encoder": None} | state)  # Pickles of formats 1 and 2 lack it.


class LogisticRegression(eqx.Module):
    """A binary model: `weights` of shape `(d,)`, and `bias` of shape `()` or None.

    Its static `encoder` knows the columns of the frame that it was fitted on; None for arrays.
    """

    weights: Float[Array, " d"]
    bias: Float[Array, ""] | None
    encoder: Any = eqx.field(static=True, default=None)

    def __init__(self, weights: Any, bias: Any, encoder: Any = None):
        (self.weights, self.bias), self.encoder = _as_parameters(weights, bias, encoder), encoder

    __setstate__ = _restore

    @classmethod
    def zeros(
        cls, n_features: int, *, use_bias: bool = True, dtype: DTypeLike | None = None
    ) -> "LogisticRegression":
        """The model that gives every row the probability 1/2."""
        return cls(jnp.zeros(n_features, dtype), jnp.zeros((), dtype) if use_bias else None)

    def __call__(
        self, x: Float[ArrayLike, " d"] | Sequence[Any], *, key: Any = None
    ) -> Float[Array, ""]:
        """The logit, `()`, of one example, `(d,)`. `key` is for `eqx.nn.Sequential`."""
        return _apply(self, x)


class SoftmaxRegression(eqx.Module):
    """A model of `k` classes: `weights` of shape `(k, d)`, and `bias` of shape `(k,)` or None.

    Its `encoder` is as in `LogisticRegression`.
    """

    weights: Float[Array, "k d"]
    bias: Float[Array, " k"] | None
    encoder: Any = eqx.field(static=True, default=None)

    def __init__(self, weights: Any, bias: Any, encoder: Any = None):
        (self.weights, self.bias), self.encoder = _as_parameters(weights, bias, encoder), encoder

    __setstate__ = _restore

    @classmethod
    def zeros(
        cls,
        n_features: int,
        n_classes: int,
        *,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
    ) -> "SoftmaxRegression":
        """The model that gives every class the same probability."""
        bias = jnp.zeros(n_classes, dtype) if use_bias else None
        return cls(jnp.zeros((n_classes, n_features), dtype), bias)

    def __call__(
        self, x: Float[ArrayLike, " d"] | Sequence[Any], *, key: Any = None
    ) -> Float[Array, " k"]:
        """The logits, `(k,)`, of one example, `(d,)`. `key` is for `eqx.nn.Sequential`."""
        return _apply(self, x)


Model = LogisticRegression | SoftmaxRegression


def check_model(model: Any, name: str = "model") -> None:
    """Raise unless `model` is one model, not a stack of them or something else."""
    if not isinstance(model, Model):
        hint = " Pass its `.model`." if hasattr(model, "model") else ""
        raise TypeError(
            f"`{name}` must be a LogisticRegression or SoftmaxRegression, "
            f"not {type(model).__name__}.{hint}"
        )
    shape = jnp.shape(model.weights)
    rank = 1 if isinstance(model, LogisticRegression) else 2
    if len(shape) > rank:
        raise ValueError(
            f"`{name}` is a stack of models: its weights have shape {shape}. "
            "Map over it with `jax.vmap`, or pick one with `result[i].model`."
        )
    bias_shape = shape[:-1] if model.bias is None else jnp.shape(model.bias)
    if len(shape) < rank or bias_shape != shape[:-1]:
        raise ValueError(
            f"`{name}` has weights of shape {shape} and a bias of shape {bias_shape}; "
            f"a {type(model).__name__} has {'(d,) and ()' if rank == 1 else '(k, d) and (k,)'}. "
            "To make one from its size, use `.zeros`."
        )


def with_encoder(tree: T, encoder: Any) -> T:
    """`tree`, with this encoder in each of its models. Compiled code gets None, to be shared."""

    def give(node: Any) -> Any:
        if not isinstance(node, Model) or node.encoder is encoder:
            return node
        copy = object.__new__(type(node))
        vars(copy).update(vars(node), encoder=encoder)
        return copy

    return jax.tree.map(give, tree, is_leaf=lambda node: isinstance(node, Model))


def pack(model: Model) -> Float[Array, "*k p"]:
    """The weights and then the bias, as one array."""
    if model.bias is None:
        return model.weights
    return jnp.concatenate([model.weights, model.bias[..., None]], axis=-1)


def without_nan(model: Model) -> tuple[Model, Bool[Array, ""]]:
    """Zeros in place of a failed fit's NaN, which would spread to the derivatives of other fits."""
    is_number = totals(jnp.float32(jnp.isnan(pack(model))))[0] == 0
    return jax.tree.map(lambda leaf: jnp.where(is_number, leaf, 0), model), is_number


def _as_parameters(weights: Any, bias: Any, encoder: Any) -> tuple[Any, Any]:
    if not (isinstance(weights, list | tuple) or hasattr(weights, "__array__")):
        return weights, bias  # A tree of axes, shardings or masks, shaped like a model.
    weights = weights if isinstance(weights, jax.Array) else _on_device(weights)
    if encoder is not None and weights.shape[-1:] != (len(encoder.names),):
        raise ValueError(
            f"`encoder` has {len(encoder.names)} names for weights of shape {weights.shape}."
        )
    if not jnp.issubdtype(weights.dtype, jnp.floating):
        weights = weights.astype(float)
    return weights, None if bias is None else _on_device(bias, weights.dtype)


def _on_device(value: Any, dtype: DTypeLike | None = None) -> Array:
    """JAX would share the memory of a host array, which its owner may change."""
    if not (is_traced(value) or isinstance(value, Array)):
        value = np.array(value, np.result_type(np.asarray(value)))  # In the machine's byte order.
    return jnp.asarray(value, dtype)


def _apply(model: Model, x: Any) -> Array:
    check_model(model)
    x = model.encoder(x) if model.encoder is not None and is_named_row(x) else x
    if hasattr(x, "codes") and x.shape == model.weights.shape[-1:]:  # One row of a `Table`.
        with numpy_promotion():
            z = x._features_for(model.encoder).times(model.weights)
            return z if model.bias is None else z + model.bias
    x = as_floats(x, "x")
    if x.shape != model.weights.shape[-1:]:
        raise ValueError(
            f"A model takes one example of shape {model.weights.shape[-1:]}, not {x.shape}. "
            "For many rows, use `logitax.logits(model, X)` or `jax.vmap(model)`."
        )
    dtype = widest(model.weights.dtype, x.dtype)
    z = jnp.matmul(model.weights.astype(dtype), x.astype(dtype), precision="highest")
    return after_reading(x, z if model.bias is None else z + model.bias.astype(dtype))
