"""A model in one file: a NumPy archive of plain arrays, so that reading it runs no code."""

import json
import os
import uuid
import zipfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._core.models import LogisticRegression, Model, SoftmaxRegression
from .._core.transforms import is_traced
from .._input import Encoder

_FORMAT = 3
_DAMAGE = (
    ValueError,
    KeyError,
    TypeError,
    AttributeError,
    EOFError,
    OSError,
    RuntimeError,
    zipfile.BadZipFile,
)
_KINDS = {"binary": LogisticRegression, "softmax": SoftmaxRegression}


def save(path: str | os.PathLike[str], model: Model) -> None:
    """Write a model, or a stack of them, with its encoder. A failure leaves an old file whole."""
    if not isinstance(model, Model):
        hint = " Pass its `.model`." * hasattr(model, "model")
        raise TypeError(f"`save(path, model)` takes a model, not {type(model).__name__}.{hint}")
    if is_traced(model):
        raise TypeError("`save` needs concrete values. Call it outside `jit` and `vmap`.")
    _check_bias(model.weights, model.bias)
    leaves = {"weights": model.weights} | ({} if model.bias is None else {"bias": model.bias})
    header = {
        "logitax": _FORMAT,
        "kind": "binary" if isinstance(model, LogisticRegression) else "softmax",
        "dtype": model.weights.dtype.name,
        "has_bias": model.bias is not None,
        "encoder": model.encoder and model.encoder._arguments(),
    }
    # NumPy's format has no bfloat16. Float32 holds every narrower type exactly.
    wide = np.float64 if model.weights.dtype == np.float64 else np.float32
    arrays: Any = {name: np.asarray(leaf, wide) for name, leaf in leaves.items()}
    target = Path(path).resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with draft.open("xb") as file:
            np.savez(file, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def load(path: str | os.PathLike[str]) -> Model:
    """The model that `save` wrote, with its encoder and dtype. It runs no code from the file."""
    with open(path, "rb") as file:
        try:
            with np.load(file, allow_pickle=False) as archive:
                if name := archive.zip.testzip():  # NumPy may stop reading before the checksum.
                    raise zipfile.BadZipFile(name)
                header = json.loads(archive["header"].tobytes())
                if header["logitax"] <= _FORMAT:
                    return _read(header, archive)
        except _DAMAGE as error:
            raise ValueError(
                f"{path} is damaged, or is no file that `logitax.save` wrote. For a file of "
                "Equinox's, use `equinox.tree_deserialise_leaves`."
            ) from error
    raise ValueError(
        f"{path} has format {header['logitax']}, from a newer logitax. Upgrade to read it."
    )


def _read(header: dict[str, Any], archive: Any) -> Model:
    kind, dtype = _KINDS[header["kind"]], jnp.dtype(header["dtype"])
    weights, bias = archive["weights"], archive["bias"] if header["has_bias"] else None
    encoder = header["encoder"] and Encoder(*header["encoder"])
    _check_bias(weights, bias)
    with jax.enable_x64(True):  # Or a float64 model would be rounded.
        return kind(weights.astype(dtype), bias, encoder)


def _check_bias(weights: Any, bias: Any) -> None:
    if bias is not None and bias.shape != weights.shape[:-1]:
        raise ValueError(
            f"Weights of shape {weights.shape} need a bias of shape {weights.shape[:-1]}, not "
            f"{bias.shape}. Reshape or broadcast it."
        )
