"""From a frame's named columns to numbers and codes, the same way for every frame."""

import collections
import functools
import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from .._core.arrays import as_flag, as_floats, as_numbers, take_rows
from .._core.labels import Labels, is_named_row, is_pandas
from .._core.transforms import is_traced
from .._designs import CodedMatrix, DenseMatrix, Features, Span
from .factors import check_text, factorise, kind_of, renumber
from .tables import Names, check_labels, column_names, listed, read_table


class Encoder:
    """Which columns a model reads, and the levels of those that are factors. Make one with `of`.

    Calling it on a frame gives a `Table`. It finds its columns by name, and ignores the others.

    Attributes:
        columns: the names of the columns that it reads.
        levels: for each factor, its levels as text. A dropped one comes first.
        names: one for each weight, such as "age" or "town[b]".
        sources: for each weight, the name of its column. They can be a `GroupLasso`'s groups.
        unseen: "error", or "zero" if a level that it has not seen adds nothing to the logit.
    """

    def __init__(self, columns: Any, levels: Any, dropped: Any, unseen: str):
        if unseen not in ("error", "zero"):
            raise ValueError(f"`unseen` must be 'error' or 'zero', not {unseen!r}.")
        self.columns, self._dropped, self.unseen = tuple(columns), tuple(dropped), unseen
        self.levels = {name: tuple(each) for name, each in levels.items()}
        self._digest = hashlib.sha256(json.dumps(self._arguments()[:3]).encode()).digest()

    @classmethod
    def of(
        cls,
        frame: Any,
        *,
        drop_first: bool = True,
        categorical: Iterable[str] = (),
        unseen: str = "error",
        keep_first: Iterable[str] = (),
    ) -> "Encoder":
        """The encoder of all of a frame's columns. Text and categorical ones are factors.

        A factor's levels are those that occur, in the order of its type, or else sorted.

        Args:
            frame: from pandas, polars or Arrow, with text for its columns' names.
            drop_first: whether each factor's first level is the reference, and has no weight.
            categorical: more columns to take as factors. Text that looks like numbers, dates or
                names, or has levels that differ only in case or spaces, must be named here.
            unseen: "error" or "zero".
            keep_first: factors that keep every level whatever `drop_first` is, as the groups of a
                random intercept must. They are taken as `categorical`.
        """
        if not has_names(frame):
            raise TypeError(
                "An Encoder needs a pandas, polars or Arrow frame whose columns' names are text. "
                "In pandas, use `frame.rename(columns=str)`."
            )
        categorical, kept = (
            [n] if isinstance(n, str) else list(n) for n in (categorical, keep_first)
        )
        _find(frame, categorical + kept)
        whole = 0 if as_flag(drop_first, "drop_first") else len(frame.columns)
        return _learn(frame, categorical + kept, whole, unseen, kept)[0]

    def per_weight(self, values: Mapping[str, Any], default: Any = 0.0) -> Any:
        """`(d,)`: for each weight, the scalar that `values` has for its column, or else `default`.

        They may be traced. It makes an `l2`, an `l1` or the limits of `Bounds` from names.
        """
        for name in (name for name in values if name not in self.columns):
            raise ValueError(f"The encoder has no column {name!r}. It has {list(self.columns)}.")
        given = [as_numbers(values.get(name, default), name) for name in self.columns]
        if any(each.ndim for each in given):
            raise ValueError("`values` must be scalars. To try several, use `jax.vmap`.")
        counts = [
            len(self.levels.get(name, "-")) - (name in self._dropped) for name in self.columns
        ]
        if not is_traced(given):
            return np.repeat(np.array(given, float), counts)
        return jnp.repeat(jnp.stack([jnp.asarray(each, float) for each in given]), np.array(counts))

    def __call__(self, frame: Any) -> "Table":
        """The `Table` of a frame's rows, or of one row as a pandas Series."""
        if is_named_row(frame):
            return self(frame.to_frame().T.infer_objects())[0]
        if not has_names(frame):
            raise TypeError(
                f"An Encoder takes a frame with named columns, not {type(frame).__name__}."
            )
        _find(frame, self.columns)
        return self._encode(frame, {})

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(
            name if level is None else f"{name}[{level}]" for name, level in self._weights()
        )

    @functools.cached_property
    def sources(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self._weights())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Encoder) and (self._digest, self.unseen) == (
            other._digest,
            other.unseen,
        )

    def __hash__(self) -> int:
        return hash(self._digest)

    def __reduce__(self) -> tuple[Any, ...]:
        return Encoder, self._arguments()

    def __repr__(self) -> str:
        return f"Encoder({len(self.columns)} columns, {len(self.levels)} factors)"

    def _arguments(self) -> tuple[Any, ...]:
        """Plain data that make it anew. They are what a saved file holds."""
        return self.columns, self.levels, self._dropped, self.unseen

    def _weights(self) -> Iterable[tuple[str, str | None]]:
        for name in self.columns:
            for level in self.levels.get(name, [None])[name in self._dropped :]:
                yield name, level

    @functools.cached_property
    def _spans(self) -> tuple[Span, ...]:
        spans, start = [], 0
        for name in self.columns:
            size = len(self.levels.get(name, [None])) - (dropped := int(name in self._dropped))
            spans += [Span(start, size, dropped)] * (name in self.levels)
            start += size
        return tuple(spans)

    @functools.cached_property
    def _codes(self) -> dict[str, dict[str, int]]:
        return {name: {x: i for i, x in enumerate(each)} for name, each in self.levels.items()}

    def _encode(self, frame: Any, known: dict[str, np.ndarray]) -> "Table":
        """`known` has the codes of the factors that were read already."""
        frame = _by_text(frame)
        numeric = [name for name in self.columns if name not in self.levels]
        numbers: Any = (
            read_table(_select(frame, numeric), "X") if numeric else np.empty((len(frame), 0))
        )
        codes = np.empty((len(self.levels), len(frame)), np.int32)
        for j, name in enumerate(self.levels):
            codes[j] = known[name] if name in known else self._recode(name, frame[name])
        return Table(np.array(numbers), codes.T, self)

    def _recode(self, name: str, column: Any) -> np.ndarray:
        levels, codes = factorise(column, name)
        places = np.array([self._codes[name].get(level, -1) for level in levels], np.int32)
        if self.unseen == "error" and (places < 0).any():
            raise ValueError(
                f"Column {name!r} has the level {levels[places.argmin()]!r}, which the encoder has "
                "not seen. Drop or relabel those rows, or fit with `unseen='zero'`, an argument of "
                "`Encoder.of` and of the estimators."
            )
        return renumber(codes, places)


class Table(eqx.Module):
    """A frame's rows as arrays, made by an `Encoder`. It goes wherever an `X` does.

    It is a pytree, so it passes through `jit`, `vmap`, `grad` and sharding. `table[rows]` selects
    rows, and `shape` is `(n, d)` for `d` weights.

    Attributes:
        numbers: `(n, m)`, the columns that are not factors.
        codes: `(n, factors)`, each row's place in the encoder's `levels`; -1 if it is unseen.
        encoder: static.
    """

    numbers: Any
    codes: Any
    encoder: Encoder = eqx.field(static=True)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._features().shape

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Any) -> "Table":
        return take_rows(self, rows)

    def _features(self) -> Features:
        spans = self.encoder._spans
        return CodedMatrix(self.numbers, self.codes, spans) if spans else DenseMatrix(self.numbers)

    def _features_for(self, encoder: Encoder | None) -> Features:
        features = encode_with(encoder, self)._features()
        return features.replace(values=as_floats(features.values, "x"))


def has_names(X: Any) -> bool:
    """Whether it is a frame whose columns have text for their names."""
    return bool(names := column_names(X)) and isinstance(names[0], str)


def encode_anew(X: Any, use_bias: Any = True, unseen: str = "error") -> tuple[Any, Encoder | None]:
    """What `fit` makes of its `X`, and the encoder of the model."""
    if not has_names(X):
        return X, X.encoder if isinstance(X, Table) else None
    encoder, codes = _learn(X, [], int(not use_bias), unseen)
    # A frame of numbers is read as a whole, which keeps sparse columns sparse.
    return encoder._encode(X, codes) if codes else X, encoder


def encode_for_prior(encoder: Encoder, X: Any) -> tuple[Any, Encoder | None]:
    """The same for a fit whose `Prior` is on the coefficients of this `encoder`."""
    if not has_names(X):
        return encode_anew(X)
    if new := [repr(name) for name in column_names(X) or () if name not in encoder.columns]:
        raise ValueError(
            f"The `Prior` is the posterior of a model without the columns {listed(new)}. Drop "
            "them, or start again from a first fit that has them."
        )
    return encode_with(encoder, X), encoder


def encode_with(encoder: Encoder | None, X: Any) -> Any:
    """`X` in the columns of `encoder`. What has no names is taken as encoded already."""
    if encoder is not None and isinstance(X, Table):
        check_same_columns(encoder, X.encoder, "The Table")
        return X
    if encoder is None or not (has_names(X) or is_named_row(X)):
        return X
    if encoder.levels or is_named_row(X):
        return encoder(X)
    if column_names(X) == encoder.columns:
        return X
    _find(X, encoder.columns)
    return _select(X, list(encoder.columns))


def check_same_columns(ours: Encoder, theirs: Encoder, what: str) -> None:
    if ours._digest != theirs._digest:
        odd = sorted(set(ours.names) ^ set(theirs.names))[:3] or "their order or a reference level"
        raise ValueError(
            f"{what} was made with another encoder: they differ in {odd}. Encode all rows with "
            "one, such as `model.encoder(frame)`."
        )


def encoder_of(encoder: Encoder | None, X: Any) -> Encoder | None:
    """A model's `encoder`, or else that of its rows."""
    return X.encoder if encoder is None and isinstance(X, Table) else encoder


def names_of(encoder: Encoder | None, X: Any) -> tuple[Any, ...] | None:
    """A name for each column of the encoded `X`, if there are any."""
    encoder = encoder_of(encoder, X)
    return column_names(X) if encoder is None else encoder.names


def check_order(encoder: Encoder | None, names: Names, **per_weight: tuple[Labels, ...]) -> None:
    """Arguments may be labelled by the weights' `names`, or by the columns that they come from."""
    for order in names, encoder and encoder.sources:
        check_labels(order, per_weight)


def _learn(
    frame: Any, categorical: list[str], whole: int, unseen: str, kept: Iterable[str] = ()
) -> tuple[Encoder, dict[str, np.ndarray]]:
    """The encoder, and the codes that it found. The first `whole` factors keep every level."""
    columns, levels, codes = column_names(frame) or (), {}, {}
    _find(frame, columns)
    frame = _by_text(frame)
    # To take a column out of pandas costs as much as to read 10,000 rows.
    dtypes = frame.dtypes if is_pandas(frame) else [None] * len(columns)
    for name, dtype in zip(columns, dtypes, strict=True):
        if name not in categorical and isinstance(dtype, np.dtype) and dtype.kind != "O":
            continue
        column = frame[name]
        if kind := "categories" if name in categorical else kind_of(column):
            levels[name], codes[name] = factorise(column, name)
            if kind == "text":
                check_text(name, levels[name], len(frame))
    dropped = [name for name in list(levels)[whole:] if levels[name] and name not in kept]
    return Encoder(columns, levels, dropped, unseen), codes


def _select(frame: Any, names: list[str]) -> Any:
    return _by_text(frame)[names] if is_pandas(frame) else frame.select(names)


def _by_text(frame: Any) -> Any:
    """The frame under its `column_names`. Only pandas has other labels."""
    is_mixed = is_pandas(frame) and frame.columns.inferred_type != "string"
    return frame.rename(columns=str) if is_mixed else frame


def _find(frame: Any, names: Iterable[str]) -> None:
    """Raise unless the frame has one column of each name."""
    labels: Any = column_names(frame)
    counts, names = collections.Counter(labels), list(names)
    if missing := [repr(name) for name in names if name not in counts]:
        raise ValueError(
            f"The frame lacks the column{'s' * (len(missing) > 1)} {listed(missing)}. Columns are "
            "matched by name, so add or rename them. If they are dummies, fit the categories "
            "themselves."
        )
    for name in (name for name in names if counts[name] > 1):
        raise ValueError(
            f"The frame has {counts[name]} columns named {name!r}. Rename or drop one."
        )
