"""Held-out rows for early stopping, as the user gives them."""

import copy
import dataclasses
from typing import Any

import equinox as eqx
import jax
from jaxtyping import ArrayLike, Float

from .._core.arrays import as_count, as_scalar, owned
from .._designs import DenseMatrix, Features
from .._engine import HeldOut
from .._objective import Problem
from .encoder import Encoder, Table, encode_with, has_names
from .factors import kind_of
from .features import as_features, read_floats
from .problem import check_alignment, check_width, make_problem
from .row_data import read_row_data
from .scores import as_score, read_score
from .tables import Names, column_names, columns_of


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Frame:
    frame: Any


class Validation(eqx.Module):
    """Stop after `patience` updates that fail to lower a held-out loss by more than `min_delta`.

    The fit returns the iterate with the lowest such loss, and has the status EARLY_STOPPED whenever
    that is not its last.

    Args:
        X: `(m, d)`, the held-out rows, as in `fit`.
        y: `(m,)` or `(m, k)`, their labels.
        patience: how many updates to wait.
        min_delta: `()`, the least fall that counts.
        sample_weight: `(m,)`.
        offset: `(m,)` or `(m, k)`.
        score: what to lower, as in `cross_validate`. None is the loss, without any penalty.
        row_data: for a `loss_fn` that takes it.
    """

    X: Any
    y: Any
    sample_weight: Any
    offset: Any
    min_delta: Float[ArrayLike, ""]
    patience: int = eqx.field(static=True)
    score: Any = eqx.field(static=True, default=None)
    _names: Names = eqx.field(static=True, default=None, repr=False)
    row_data: Any = None

    def __init__(
        self,
        X: Any,
        y: Any,
        *,
        patience: int = 10,
        min_delta: Any = 0.0,
        sample_weight: Any = None,
        offset: Any = None,
        score: Any = None,
        row_data: Any = None,
    ):
        def floats(value: Any, name: str) -> Any:
            return None if value is None else owned(read_floats(value, f"Validation's {name}"))

        check_alignment(X, y, dict(sample_weight=sample_weight, offset=offset, row_data=row_data))
        self._names = column_names(X)
        if has_names(X) and any(map(kind_of, columns_of(X))):  # Only the fit knows their levels.
            self.X = _Frame(copy.copy(X))
        elif isinstance(X, Table):
            self.X = owned(X)
        else:
            features = owned(as_features(X, "Validation's X"))
            self.X = features.values if isinstance(features, DenseMatrix) else features
        self.y = floats(y, "y")
        self.sample_weight = floats(sample_weight, "sample_weight")
        self.offset = floats(offset, "offset")
        self.min_delta = as_scalar(min_delta, "min_delta")
        self.patience = as_count(patience, "patience", 1)
        self.score, self.row_data = score, owned(row_data)
        as_score(score, offset is not None)

    def _rule_for(self, training: Problem, encoder: Encoder | None) -> HeldOut:
        rest: Any = dict(sample_weight=self.sample_weight, offset=self.offset)
        try:
            X = as_features(self._encoded(encoder), dtype=training.dtype)
            check_width(X, training.X.shape[1])
            problem = make_problem(
                X, self.y, training.likelihood, use_bias=training.use_bias, **rest
            )
            if X.options != training.X.options:
                raise ValueError("its X and the fit's must both be `Choices`, or neither.")
            problem = problem.replace(row_data=read_row_data(self.row_data, X.shape[0], X.dtype))
            if _types(problem.row_data) != _types(training.row_data):
                raise ValueError("its `row_data` must be a tree like the fit's, of the same types.")
        except ValueError as error:
            raise ValueError(f"In `early_stopping=Validation(...)`: {error}") from None
        return HeldOut(problem, self.min_delta, self.patience, read_score(self.score, problem))

    def _encoded(self, encoder: Encoder | None) -> Any:
        X, names = self.X, self._names
        if isinstance(X, _Frame | Table):
            return encode_with(encoder, X.frame if isinstance(X, _Frame) else X)
        if encoder is None or not names or not isinstance(names[0], str) or names == encoder.names:
            return X
        if encoder.levels or isinstance(X, Features) or not set(encoder.columns) <= set(names):
            raise ValueError(
                "its frame lacks columns or factors of the training rows. Give both the same "
                "columns, of the same types, or pass both through one `Encoder`."
            )
        return X[:, [names.index(name) for name in encoder.columns]]


def _types(row_data: Any) -> Any:
    leaves, structure = jax.tree.flatten(row_data)
    return structure, [(leaf.dtype, leaf.shape[:-1]) for leaf in leaves]
