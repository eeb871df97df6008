"""Branches and loops that behave the same under `jit`, `vmap` and `shard_map`."""

import enum
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from .devices import vary_along, vary_like, varying_axes
from .transforms import T, max_over_lanes

_MOST_STACKED = 8  # XLA fuses a concatenation of no more arrays than this with what feeds it.


def select(condition: Bool[Array, ""], if_true: T, if_false: T) -> T:
    """`jnp.where` over two pytrees."""
    return jax.tree.map(
        lambda a, b: a if a is b else lax.select(condition, jnp.asarray(a, b.dtype), b),
        if_true,
        if_false,
    )


def first_of(*cases: tuple[Any, enum.IntEnum], otherwise: enum.IntEnum | Array) -> Int[Array, ""]:
    """The code of the first case whose condition holds."""
    code = jnp.int32(otherwise.value) if isinstance(otherwise, enum.IntEnum) else otherwise
    for holds, member in reversed(cases):
        code = jnp.where(holds, member.value, code)
    return code


def when(needed: Bool[Array, ""], compute: Callable[[], T], otherwise: T, *reads: Any) -> T:
    """`compute()` where needed. Unlike `lax.cond` under `vmap`, free if no lane needs it."""
    otherwise = vary_along(otherwise, varying_axes(needed, otherwise, reads))
    return lax.cond(
        max_over_lanes(needed),
        lambda: select(_given_any_lane(needed), compute(), otherwise),
        lambda: otherwise,
    )


@jax.custom_batching.custom_vmap
def _given_any_lane(holds: Bool[Array, ""]) -> Bool[Array, ""]:
    """A condition that holds in some lane. With no `vmap` it is a constant, and costs nothing."""
    return vary_like(jnp.bool_(True), holds)


_given_any_lane.def_vmap(lambda size, batched, holds: (holds, batched[0]))


def while_loop(keep_going: Callable[[T], Any], body: Callable[[T], T], start: T, *reads: Any) -> T:
    """`lax.while_loop` whose carry varies over the devices that `start` or `reads` vary over.

    Its scalars travel in a few short vectors, since each array that a loop carries costs a kernel.
    """
    axes, (leaves, structure) = varying_axes(start, reads), jax.tree.flatten(start)
    dtypes, packs = [jax.typeof(leaf).dtype for leaf in leaves], _packs_of(start)
    packed = {i for _, places in packs for i in places}

    def pack(state: T) -> Any:
        now = structure.flatten_up_to(state)

        def vector(dtype: np.dtype, places: list[int]) -> Array:
            scalars = (lax.convert_element_type(now[i], dtype) for i in places)
            return lax.concatenate(vary_like([lax.expand_dims(x, [0]) for x in scalars], now), 0)

        others = [None if i in packed else leaf for i, leaf in enumerate(now)]
        return vary_along(([vector(*each) for each in packs], others), axes)

    def unpack(carry: Any) -> T:
        now = list(carry[1])
        for vector, (_, places) in zip(carry[0], packs, strict=True):
            for j, i in enumerate(places):
                now[i] = lax.index_in_dim(vector, j, keepdims=False).astype(dtypes[i])
        return structure.unflatten(now)

    end = lax.while_loop(
        lambda c: keep_going(unpack(c)), lambda c: pack(body(unpack(c))), pack(start)
    )
    return unpack(end)


def _packs_of(carry: Any) -> list[tuple[np.dtype, list[int]]]:
    """The dtype of each vector of scalars, and their places among the leaves.

    A named tuple inside the carry gets its own, so loops that share it need not repack it.
    """
    parts = carry if isinstance(carry, tuple) else (carry,)
    owned = [
        (hasattr(part, "_fields") and j, leaf)
        for j, part in enumerate(parts, 1)
        for leaf in jax.tree.leaves(part)
    ]
    kinds: dict[tuple[np.dtype, int], list[int]] = {}
    for i, (owner, leaf) in enumerate(owned):
        if not jax.typeof(leaf).ndim and (dtype := jax.typeof(leaf).dtype).kind in "bif":
            dtype = np.dtype(np.int32) if dtype.kind == "b" else dtype
            kinds.setdefault((dtype, owner), []).append(i)
    return [
        (dtype, places[i : i + _MOST_STACKED])
        for (dtype, _), places in kinds.items()
        for i in range(0, len(places), _MOST_STACKED)
    ]


def scan(body: Callable[[T, Any], tuple[T, Any]], start: T, items: Any, *reads: Any) -> Any:
    """The stacked outputs of `lax.scan`, with a carry as in `while_loop`."""
    axes = varying_axes(start, items, reads)

    def varied(carry: T, item: Any) -> tuple[T, Any]:
        carry, output = body(carry, item)
        return vary_along(carry, axes), output

    return lax.scan(varied, vary_along(start, axes), items)[1]


def symmetric_solve(
    product: Callable[[T], T],
    rhs: T,
    solve: Callable[[T], T],
    project: Callable[[T], T] = lambda x: x,
) -> T:
    """`project(solve(rhs))`, with the derivatives of inverting `product`.

    `project` is orthogonal, and takes out what `product` annuls. Reverse mode applies it first.

    Under `shard_map`, JAX takes all that they close over to vary as `rhs` does. The caller sees to
    that for its arrays, and `jit` keeps the constants in a user's own code out of sight.
    """
    product, solve = jax.jit(product), jax.jit(solve)
    solves = lambda _, b: project(solve(b)), lambda _, b: solve(project(b))
    return lax.custom_linear_solve(product, rhs, *solves, symmetric=True)


def keeping_its_rule(custom_jvp: Any) -> Any:
    """For a function whose own body has the wrong derivative. `defjvp` gives it its rule.

    Reverse mode moves the constant part out of a `scan`. JAX 0.10 then inlines the function without
    its rule, so that the next derivative is silently wrong. But it leaves a checkpoint whole.
    """

    @functools.wraps(custom_jvp, updated=())
    def call(*args: Any) -> Any:
        saves_all = jax.checkpoint_policies.everything_saveable
        return eqx.filter_checkpoint(custom_jvp, prevent_cse=False, policy=saves_all)(*args)

    vars(call)["defjvp"] = getattr(custom_jvp, "def_jvp", custom_jvp.defjvp)  # Equinox's, or JAX's.
    return call
