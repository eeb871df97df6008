"""Reading a frame's column as a factor: which columns are, their levels, and each row's code."""

import numbers
import re
import sys
from typing import Any

import numpy as np

from .._core.arrays import is_missing
from .._core.labels import is_pandas

_MANY_LEVELS = 20  # With more, and under two rows for each, a column is likely names or notes.
_NUMBER = re.compile(r"[-+($€£]{0,2} ?[.,]?\d[\d.,' ]*(e[-+]?\d+)? ?[%)$€£]?", re.IGNORECASE)
_DATE = re.compile(r"(\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}|\d{4}-\d\d|\d\d?:\d\d)([ T:].*)?")


def kind_of(column: Any) -> str | None:
    """Either "categories" or "text"; None for anything else."""
    import narwhals as nw  # It is slow to import, and only frames need it.

    dtype = getattr(column, "dtype", None)  # Asking pandas itself takes a tenth of the time.
    if (isinstance(dtype, np.dtype) and dtype.kind != "O") or hasattr(dtype, "ordered"):
        return None if isinstance(dtype, np.dtype) else "categories"
    series = _as_series(column)
    if series.dtype in (nw.Categorical, nw.Enum) or "dictionary" in str(dtype):
        return "categories"
    if series.dtype == nw.Object or str(dtype) == "object":
        return "text" if any(isinstance(item, str) for item in series.to_list()) else None
    return "text" if series.dtype == nw.String else None


def factorise(column: Any, name: str) -> tuple[list[str], np.ndarray]:
    """The levels that occur, as text, and each row's place among them.

    They are in the order of the column's type if it has one, and are otherwise sorted.
    """
    values, codes, is_ordered = _distinct(column)
    blanks = [i for i, value in enumerate(values) if is_missing(value)]
    if len(codes) and (codes.min() < 0 or (blanks and np.isin(codes, blanks).any())):
        row = np.argmax((codes < 0) | np.isin(codes, blanks))
        raise ValueError(
            f"Column {name!r} is missing at row {row}. Fill it with a level such as 'unknown', or "
            "drop the row."
        )
    used = np.flatnonzero(np.bincount(codes, minlength=len(values))).tolist()
    if not is_ordered:
        is_mixed = len({type(values[i]) for i in used}) > 1
        used.sort(key=lambda i: str(values[i]) if is_mixed else values[i])
    places: dict[str, int] = {}  # Two values may read alike, as 1 and "1" do.
    renumbered = np.zeros(len(values), np.int32)
    renumbered[used] = [places.setdefault(_as_text(values[i]), len(places)) for i in used]
    return list(places), renumber(codes, renumbered)


def renumber(codes: np.ndarray, places: np.ndarray) -> np.ndarray:
    """`places[codes]`, which is often the codes themselves."""
    return codes if (places == np.arange(len(places))).all() else places.take(codes)


def check_text(name: str, levels: list[str], rows: int) -> None:
    """Refuse text that was hardly meant as a factor."""
    remedy = (
        f"If it is a factor as it stands, give it a categorical type, or name it in "
        f"`Encoder.of(frame, categorical=[{name!r}])`."
    )
    for pattern, what in (_DATE, "dates"), (_NUMBER, "numbers"):
        if 2 * len(found := [each for each in levels if pattern.fullmatch(each.strip())]) > len(
            levels
        ):
            raise ValueError(
                f"Column {name!r} holds {what} written as text, such as {found[0]!r}. Convert it "
                f"to numbers. {remedy}"
            )
    spellings: dict[str, str] = {}
    for level in levels:
        if (other := spellings.setdefault(level.strip().casefold(), level)) != level:
            raise ValueError(
                f"Column {name!r} has the levels {other!r} and {level!r}, which differ only in "
                f"case or spaces. Spell them alike. {remedy}"
            )
    if len(levels) > _MANY_LEVELS and rows < 2 * len(levels):
        raise ValueError(
            f"Column {name!r} has {len(levels):,} levels in {rows:,} rows, so it looks like names "
            f"or free text. Drop it. {remedy}"
        )


def _distinct(column: Any) -> tuple[list[Any], np.ndarray, bool]:
    """Some values, each row's place among them or -1, and whether their order is the type's."""
    import narwhals as nw

    if not len(column):
        return [], np.zeros(0, np.int32), False
    if is_pandas(column) and "dictionary" not in str(column.dtype):
        # narwhals has no way to the codes that pandas already holds.
        if hasattr(column.array, "categories"):
            return column.array.categories.tolist(), column.array.codes, True
        codes, values = column.factorize()
        return values.tolist(), codes, False
    if is_pandas(column) or hasattr(column, "to_pylist"):
        return _distinct_in_arrow(column)
    series = _as_series(column)
    is_ordered = isinstance(dtype := series.dtype, nw.Enum)
    series = series.cast(nw.String) if dtype in (nw.Categorical, nw.Enum) else series
    values = list(dtype.categories) if is_ordered else series.drop_nulls().unique().to_list()
    places = list(range(len(values)))
    codes = series.replace_strict([*values, None], [*places, -1], return_dtype=nw.Int32)
    return values, codes.fill_null(-1).to_numpy(), is_ordered


def _distinct_in_arrow(column: Any) -> tuple[list[Any], np.ndarray, bool]:
    arrow = sys.modules["pyarrow"]
    column = arrow.array(column) if is_pandas(column) else column
    chunks = arrow.chunked_array(column if hasattr(column, "chunks") else [column])
    coded = chunks.dictionary_encode().combine_chunks()
    codes = coded.indices.cast(arrow.int32()).fill_null(-1).to_numpy()
    return coded.dictionary.to_pylist(), codes, coded.type.ordered


def _as_series(column: Any) -> Any:
    import narwhals as nw

    if hasattr(column, "to_pylist") and not hasattr(column, "chunks"):  # Of a record batch.
        column = sys.modules["pyarrow"].chunked_array([column])
    return nw.from_native(column, series_only=True)


def _as_text(value: Any) -> str:
    """A number reads alike in any type. One NaN makes pandas' integers floats, for instance."""
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        return str(value)
    if value % 1 == 0:
        return str(int(value))  # pyright: ignore[reportArgumentType]
    narrow = np.float32(number := float(value))
    is_widened = float(narrow) == number != float(f"{number:.12g}")  # As 0.10000000149011612 is.
    return str(float(str(narrow)) if is_widened else value)
