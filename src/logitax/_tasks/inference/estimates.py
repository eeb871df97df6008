"""What the tables of estimates share: printing, looking up a row, and turning into a frame."""

import abc
import html
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._core.results import pick_lanes
from ..._core.transforms import is_traced
from ..._input import listed
from .quantiles import normal_quantile

_MOST_PRINTED = 1000  # Rows.
_HEADINGS = dict(
    estimate=("estimate", "{:#.5g}"),
    standard_error=("std. error", "{:#.4g}"),
    z=("z", "{:.2f}"),
    p_value=("p-value", ""),
    lower=("{tail:.3g}%", "{:#.4g}"),
    upper=("{rest:.4g}%", "{:#.4g}"),
    odds_ratio=("odds ratio", "{:#.4g}"),
)
_PRINTED_ENDS = 20  # Of a longer table, at its head and at its foot.


class Row(NamedTuple):
    """One name's entries in a table. Only a `Summary` has the last two."""

    estimate: Any
    standard_error: Any
    z: Any
    p_value: Any
    confidence_interval: Any
    odds_ratio: Any = None
    odds_ratio_interval: Any = None


def tested(estimate: Array, error: Array, level: Array) -> dict[str, Array]:
    """The fields that every table has."""
    margin = normal_quantile(level) * error
    return dict(
        estimate=estimate,
        standard_error=error,
        z=estimate / error,
        p_value=jax.scipy.special.erfc(jnp.abs(estimate / error) / 2**0.5),
        confidence_interval=jnp.stack([estimate - margin, estimate + margin], axis=-1),
        level=level,
    )


class Estimates(eqx.Module):
    names: eqx.AbstractVar[tuple[str, ...]]
    classes: eqx.AbstractVar[tuple[int, ...]]
    level: eqx.AbstractVar[Array]

    @abc.abstractmethod
    def _notes(self) -> list[str]: ...

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def __getitem__(self, index: Any) -> Any:
        """A name's entry in each field, as in `table["age"].p_value`; or lanes of a stack."""
        if isinstance(index, list) and any(isinstance(each, str) for each in index):
            raise TypeError("A table takes one name at a time. For more, use `to_frame().loc`.")
        if not isinstance(index, str):
            return pick_lanes(self, self.level.shape, index)
        if (count := self.names.count(index)) != 1:
            near = [name for name in self.names if name.startswith(index)] or self.names
            raise KeyError(
                f"{count or 'No'} rows are named {index!r}. The names are {listed(near)}."
            )
        j = self.names.index(index)
        return Row(
            **{
                name: values[..., j, :] if name.endswith("interval") else values[..., j]
                for name, values in self._fields().items()
            }
        )

    def to_frame(self) -> Any:
        """The table in pandas, indexed by name, or for a softmax by class and name."""
        import pandas as pd  # pyright: ignore[reportMissingImports]  # Only this needs it.

        if not self._is_printable():
            raise TypeError("`to_frame` needs one table, outside any trace. Pick it with `[i]`.")
        index = pd.Index(self.names, name="name")
        if self.classes:
            index = pd.MultiIndex.from_product([pd.Index(self.classes, name="class"), index])
        return pd.DataFrame(self._columns(), index)

    def __repr__(self) -> str:
        if not self._is_printable():
            return eqx.tree_pformat(self)
        rows = self._cells()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
            for name, *cells in rows
        ]
        return "\n".join([*lines, "", *self._notes()]).rstrip()

    def _repr_html_(self) -> str | None:
        if not self._is_printable():
            return None

        def row(cells: list[str], tag: str) -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

        header, *body = self._cells()
        return (  # The classes keep notebooks from reading $ as mathematics.
            f'<div class="tex2jax_ignore mathjax_ignore"><table><thead>{row(header, "th")}</thead>'
            f"<tbody>{''.join(row(cells, 'td') for cells in body)}</tbody></table>"
            f"<p>{'<br>'.join(map(html.escape, self._notes()))}</p></div>"
        )

    def _is_printable(self) -> bool:
        return not is_traced(self) and eqx.is_array(self.level) and self.level.ndim == 0

    def _fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in Row._fields if hasattr(self, name)}

    def _columns(self) -> dict[str, np.ndarray]:
        columns = {}
        for name, values in jax.device_get(self)._fields().items():
            if name.endswith("interval"):
                prefix = name.removesuffix("interval").removeprefix("confidence_")
                columns[f"{prefix}lower"], columns[f"{prefix}upper"] = values.reshape(-1, 2).T
            else:
                columns[name] = values.ravel()
        return {name: np.array(values) for name, values in columns.items()}

    def _cells(self) -> list[list[str]]:
        columns = {name: each for name, each in self._columns().items() if name in _HEADINGS}
        names, tail = row_names(self), 50 * (1 - float(self.level))

        def cell(column: str, value: Any) -> str:
            form = format_p_value if column == "p_value" else _HEADINGS[column][1].format
            return "NaN" if np.isnan(value) else form(value)

        def rows(places: range) -> list[list[str]]:
            return [[names[i], *(cell(c, each[i]) for c, each in columns.items())] for i in places]

        header = ["", *(_HEADINGS[name][0].format(tail=tail, rest=100 - tail) for name in columns)]
        if len(names) <= _MOST_PRINTED:
            return [header, *rows(range(len(names)))]
        gap = [f"({len(names) - 2 * _PRINTED_ENDS:,} more)", *[""] * len(columns)]
        places = range(len(names))
        return [header, *rows(places[:_PRINTED_ENDS]), gap, *rows(places[-_PRINTED_ENDS:])]


def row_names(table: Estimates) -> list[str]:
    """A name for each coefficient, class by class."""
    return [f"{name}, class {k}" for k in table.classes for name in table.names] or [*table.names]


def format_p_value(value: Any) -> str:
    return "<1e-30" if value < 1e-30 else f"{value:.3g}"  # Float32 underflows soon after.
