"""Costly work for some lanes of a `vmap`, which the others should not pay for."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool

from .devices import mesh_of, vary_like
from .transforms import T, numpy_promotion

_pick = functools.partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
_put = functools.partial(lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)


def one_lane_at_a_time(function: Callable[..., T], needed: Bool[Array, ""]) -> Callable[..., T]:
    """On a CPU, `vmap` then skips the lanes that have not `needed` it, which get zeros.

    `function` must not be differentiated, close over a traced value or sum over a named axis.
    """
    call = jax.jit(lambda args: function(*args), inline=True)  # Traced once.
    alone = jax.custom_batching.custom_vmap(lambda needed, args: call(args))

    @alone.def_vmap
    @numpy_promotion()
    def in_lanes(size: Any, batched: list[Any], needed: Array, args: Any) -> tuple[T, Any]:
        axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, batched[1])

        def at_once(_: Array, args: Any) -> T:
            return jax.vmap(call, (axes,), axis_size=size)(args)

        # The lanes of an outer `vmap` take turns too. Lanes on several devices stay where they are.
        in_turn = jax.custom_batching.sequential_vmap(functools.partial(_each, call, batched[1]))
        can_queue = isinstance(size, int) and size > 0 and not mesh_of(args).auto_axes
        on_cpu = in_turn if can_queue else at_once
        needed = jnp.broadcast_to(needed, (size,))
        found = lax.platform_dependent(needed, args, cpu=on_cpu, default=at_once)
        return found, jax.tree.map(lambda _: True, found)

    return lambda *args: alone(needed, args)


@numpy_promotion()
def _each(call: Callable[[Any], T], is_mapped: Any, needed: Bool[Array, " lanes"], args: Any) -> T:
    size = len(needed)
    lanes = np.arange(size + 1, dtype=np.int32)
    queue = jnp.sort(jnp.where(jnp.append(needed, False), lanes, size))  # It ends with `size`.

    def lane(i: Any) -> Any:
        return jax.tree.map(lambda mapped, x: _pick(x, i) if mapped else x, is_mapped, args)

    def serve(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        served, rows = carry
        i = _pick(queue, served)
        return served + 1, _put(rows, ravel_pytree(call(lane(i)))[0], i)

    # A lane's results travel as one row, since each array that a loop carries costs kernels.
    zeros, unravel = ravel_pytree(jax.tree.map(jnp.zeros_like, jax.eval_shape(call, lane(0))))
    start = vary_like((jnp.int32(0), jnp.broadcast_to(zeros, (size, len(zeros)))), needed, args)
    _, rows = lax.while_loop(lambda carry: _pick(queue, carry[0]) < size, serve, start)
    return jax.vmap(unravel)(rows)
