"""What a function can learn of the `jit`, `vmap` and `grad` around it, by public means alone."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import Tracer
from jaxtyping import Array

T = TypeVar("T")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Static:
    """A hashable value that passes through `jit` as it is."""

    value: Any


@contextlib.contextmanager
def numpy_promotion() -> Iterator[None]:
    """Trace our own code with NumPy's broadcasting, whatever rules the user has set for theirs."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@jax.custom_batching.custom_vmap
def max_over_lanes(x: Array) -> Array:
    """The identity, except that under `vmap` all lanes share their maximum. None is negative."""
    return x


@max_over_lanes.def_vmap
def _max_over_lanes_rule(size: int, batched: list[bool], x: Array) -> tuple[Array, bool]:
    return max_over_lanes(x.max(0, initial=0) if batched[0] else x), False


def all_lanes(x: Any) -> Any:
    """The array that the `vmap`s around this call map, with their axes and with no derivative."""
    if not isinstance(x, Tracer):
        return x
    found, probe = [x], jax.custom_batching.custom_vmap(lambda x: ())

    @probe.def_vmap
    def look(size: int, batched: list[bool], x: Array) -> tuple[tuple[()], tuple[()]]:
        found.append(all_lanes(x))
        return (), ()

    probe(lax.stop_gradient(x))  # The derivative of a probe is mapped anew, without end.
    return found[-1]


def is_known(array: Any) -> bool:
    """Whether this process can read its values now."""
    return not is_traced(array) and getattr(array, "is_fully_addressable", True)


def is_differentiated(tree: Any) -> bool:
    """Whether any leaf carries a derivative. One taken from outside a `jit` does not show."""
    found, probe = [], jax.custom_jvp(lambda leaves: ())

    @probe.defjvp
    def note(primals: tuple, tangents: tuple) -> tuple[tuple[()], tuple[()]]:
        found.append(True)
        return (), ()

    if leaves := [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, Tracer)]:
        probe(leaves)
    return bool(found)


def count_lanes(array: Any) -> int:
    return all_lanes(array).size // max(array.size, 1)


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(tree))


_NOTHING = jax.jit(lambda: jnp.zeros(()))  # Needs no transfer from the host.


def is_outside_any_trace(arguments: Any) -> bool:
    """Under `jit`, arguments that were closed over are not traced, but a new array is."""
    return not is_traced((arguments, _NOTHING()))
