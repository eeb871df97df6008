"""What pandas calls an argument's entries. Arrays match by position, so orders are compared."""

from typing import Any

import equinox as eqx

Labels = tuple[Any, ...]


def is_pandas(value: Any) -> bool:
    """The type is asked, since pandas makes attributes of columns."""
    return hasattr(type(value), "iloc")


def is_named_row(value: Any) -> bool:
    """Whether it is a Series with text among its labels, as a row of a frame is."""
    is_series = is_pandas(value) and value.ndim == 1 and len(value) > 0
    return is_series and any(isinstance(label, str) for label in value.index)


def labels_of(*values: Any) -> tuple[Labels, ...]:
    """Of the last axis of those that are from pandas, or were made from such arguments."""
    found: tuple[Labels, ...] = ()
    for value in values:
        if is_pandas(value):
            found += (tuple(value.axes[-1]),)
        elif isinstance(value, Labelled):
            found += value._labels
    return found


class Labelled(eqx.Module):
    """A penalty that keeps the `labels_of` its arguments, until it meets the columns."""

    _labels: tuple[Labels, ...] = eqx.field(static=True, default=(), kw_only=True, repr=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_labels": ()} | state)  # Pickles of format 2 lack it.
