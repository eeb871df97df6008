"""The `row_data` argument: what the user's own loss needs to know of each row."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._core.arrays import as_floats, as_numbers
from .features import is_erased
from .tables import column_names, read_table

_LARGEST_WHOLE = 2**24  # Up to here float32 holds every integer.
_GOLDEN = 0.618034  # Its multiples spread evenly over the unit interval.


def read_row_data(row_data: Any, n: int, dtype: Any) -> Any:
    """The same tree, with each leaf an array that has its rows last, as labels do."""

    def read(path: Any, leaf: Any) -> Any:
        name = f"row_data{jax.tree_util.keystr(path)}"
        array = as_numbers(leaf if column_names(leaf) is None else read_table(leaf, name), name)
        if array.shape[:1] != (n,):
            raise ValueError(
                f"`{name}` must have a leading axis of {n} rows, not shape {array.shape}. Close "
                "`loss_fn` over what all rows share."
            )
        is_on_host = isinstance(array, np.ndarray)
        if is_on_host and array.dtype == np.float64 and dtype == np.float32:
            _check_rounding(array.reshape(n, -1), name)
        array = (np if is_on_host else jnp).moveaxis(array, 0, -1)
        if jnp.issubdtype(array.dtype, jnp.floating):
            return as_floats(array, name, dtype)
        narrow = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
        if is_on_host and (narrow != array).any():
            raise ValueError(
                f"`{name}` holds integers too large for {narrow.dtype}. Renumber them."
            )
        return narrow

    def is_a_list_of_numbers(node: Any) -> bool:
        is_list = isinstance(node, list) and len(node) == n
        return is_list and all(np.isscalar(leaf) for leaf in jax.tree.leaves(node[0]))

    return jax.tree.map_with_path(read, row_data, is_leaf=is_a_list_of_numbers)


@np.errstate(invalid="ignore")
def _check_rounding(columns: np.ndarray, name: str) -> None:
    """Only of numbers as large as timestamps. A loss may need no more than the size of others."""
    is_large = np.abs(columns).max(0) > _LARGEST_WHOLE
    if (is_large & is_erased(columns, np.ptp(columns, axis=0))).any():
        raise ValueError(
            f"`{name}` varies too little for its size to survive in float32. Subtract its mean "
            "first, or fit in float64."
        )


def made_up_like(row_data: Any, rows: int) -> Any:
    """Rows first, for spot checks: floats between zero and a half, and else zeros and ones."""

    def make(leaf: Any) -> np.ndarray:
        shape = rows, *leaf.shape[:-1]
        places = np.arange(1, np.prod(shape) + 1).reshape(shape)
        is_float = jnp.issubdtype(leaf.dtype, jnp.floating)
        return (places * _GOLDEN % 1 / 2 if is_float else places % 2).astype(leaf.dtype)

    return jax.tree.map(make, row_data)
