"""Running one implementation in two ways.

Inside a trace, a *program* is compiled whole, and its *stages* are ordinary function calls. Outside
one, Python runs the program and calls each stage through its own `jit`. A stage that is never
reached is then never compiled, programs share the stages that they have in common, and Ctrl-C is
heard between any two. A program must leave all of JAX's arithmetic to its stages.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, ParamSpec

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import eval_context
from jaxtyping import Array

from .control import scan, while_loop
from .devices import with_automatic_sharding
from .transforms import (
    Static,
    T,
    all_lanes,
    is_differentiated,
    is_outside_any_trace,
    is_traced,
    max_over_lanes,
    numpy_promotion,
)

P = ParamSpec("P")

# Later versions have only the slower generator of code.
_EMITTERS = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__[:2] == (0, 10) else {}
_COMPILER_OPTIONS: dict[str, dict[str, Any] | None] = {
    "default": None,
    "light": {"xla_backend_optimization_level": 1, **_EMITTERS},
    "none": {"xla_backend_optimization_level": 0, **_EMITTERS},
    # Tuning Triton's products takes many times as long as the rest, for about the same speed.
    "gpu": {"xla_gpu_enable_triton_gemm": False},
}
_MOST_FOR_LIGHT, _MOST_FOR_NONE = 250_000, 2**16  # Numbers. With more, a CPU's slower code shows.
# Each compiled stage keeps some hundred memory maps, and Linux aborts a process at 65,530.
_MOST_COMPILED = 200
_STAGES_IN_A_WHOLE = 4  # A whole program is about as large as this many.
_SENT_ONCE = 2**16  # Numbers. A smaller array costs less to send again than to send apart.


class _Staging(NamedTuple):
    optimisation: str  # A key of `_COMPILER_OPTIONS`.
    closures: bool  # Whether they may read traced values that are not among their arguments.


# None while a program runs whole.
_staging: contextvars.ContextVar[_Staging | None] = contextvars.ContextVar("staging", default=None)
_compiled: list[Any] = []  # A jitted function, once for each program that it holds.


def run(program: Callable[..., T], *args: Any, staged: bool = True, closures: bool = False) -> T:
    """`program(*args)`, by stages if that is allowed and the values are known and on one device.

    Pass `closures` if any may hide traced values, which forbid compiler options.
    """
    if len(_compiled) > _MOST_COMPILED:
        for function in set(_compiled):
            function.clear_cache()
        _compiled.clear()
    leaves = jax.tree.leaves(args)
    if staged and is_outside_any_trace(()) and not is_differentiated(leaves):
        leaves = [all_lanes(leaf) for leaf in leaves]
        if not is_traced(leaves) and _is_on_one_device(leaves):
            staging = _Staging("default" if closures else _optimisation_for(leaves), closures)
            # What passes between stages holds infinities and NaN that no result does.
            with _in(staging), jax.debug_nans(False), jax.debug_infs(False):
                return program(*jax.tree.map(_send_if_large, args))
    return _whole(program)(*args)


def is_staged() -> bool:
    return _staging.get() is not None


def stage(function: Callable[P, T], loops: bool = False) -> Callable[P, T]:
    """Make a function of positional pytrees a stage. Arrays that it passes on are not copied."""
    call: Any = function

    def flat(level: str, structure: Any, *leaves: Array) -> tuple[list[Array], Static]:
        _compiled.append(jitted[level])
        with _in(None), numpy_promotion():
            outputs, layout = jax.tree.flatten(call(*structure.unflatten(leaves)))
        sources = {id(leaf): i for i, leaf in enumerate(leaves)}
        # No weak types, so that a stage's signature does not depend on which stage came before.
        new = [jnp.asarray(x, jnp.result_type(x)) for x in outputs if id(x) not in sources]
        return new, Static((layout, tuple(sources.get(id(x)) for x in outputs)))

    flat.__name__ = function.__name__
    jitted = {
        level: jax.jit(flat, static_argnums=(0, 1), compiler_options=options)
        for level, options in _COMPILER_OPTIONS.items()
    }

    @functools.wraps(function)
    def dispatch(*args: Any) -> Any:
        if (staging := _staging.get()) is None:
            return call(*args)
        leaves, structure = jax.tree.flatten(args)
        # A `vmap` that maps nothing of the stage's would still compile it again.
        is_plain = not (staging.closures or is_traced(leaves))
        level = "light" if staging.optimisation == "none" and loops else staging.optimisation
        with eval_context() if is_plain else contextlib.nullcontext():
            new, static = jitted[level](level, structure, *leaves)
        (layout, sources), new = static.value, iter(new)
        return layout.unflatten(next(new) if i is None else leaves[i] for i in sources)

    return dispatch  # pyright: ignore[reportReturnType]


def looping_stage(function: Callable[P, T]) -> Callable[P, T]:
    """A stage that runs long enough to repay some optimisation, even on a tiny table."""
    return stage(function, loops=True)


def may_be(code: Any, *values: int) -> bool:
    """False only if it is known now that no lane's `code` is one of `values`."""
    if not is_staged() or is_traced(codes := all_lanes(code)):
        return True
    return not set(values).isdisjoint(np.asarray(codes).ravel().tolist())


def repeat_until(done: int, code: Callable[[T], Array], turn: Callable[[T], T], state: T) -> T:
    """Apply `turn` until `code(state)` is `done`. It must leave a lane that is done as it is."""
    while is_staged() and not is_traced(codes := all_lanes(code(state))):
        if (np.asarray(codes) == done).all():
            return state
        state = turn(state)
    return while_loop(lambda state: max_over_lanes(code(state) != done), turn, state)


def for_each(
    count: int, body: Callable[..., tuple[T, Any]], start: T, reads: Any, *items: Any
) -> Any:
    """The stacked outputs of `body(carry, i, *its items)`. By stages they are on the host."""
    numbered = np.arange(count, dtype=np.int32), *items
    if not is_staged():
        return scan(lambda carry, each: body(carry, *each), start, numbered, reads)
    outputs = []
    for each in zip(*numbered, strict=True):
        start, output = body(start, *each)
        outputs.append(output)
    return jax.tree.map(lambda *leaves: np.stack([np.asarray(x) for x in leaves]), *outputs)


def array_module() -> Any:
    """For a little arithmetic between stages. NumPy compiles nothing."""
    return np if is_staged() else jnp


def constant(tree: T) -> T:
    """`lax.stop_gradient`. By stages, nothing is being differentiated."""
    return tree if is_staged() else lax.stop_gradient(tree)


@functools.cache
def _whole(program: Callable[..., T]) -> Callable[..., T]:
    @jax.jit
    @functools.wraps(program)
    def traced(*args: Any) -> T:
        _compiled.extend([traced] * _STAGES_IN_A_WHOLE)
        with _in(None):
            return with_automatic_sharding(program, *args)

    return traced


@contextlib.contextmanager
def _in(staging: _Staging | None) -> Iterator[None]:
    token = _staging.set(staging)
    try:
        yield
    finally:
        _staging.reset(token)


def _send_if_large(leaf: Any) -> Any:
    """Once, and not for each stage that reads it."""
    is_large = isinstance(leaf, np.ndarray) and leaf.size > _SENT_ONCE
    return jax.device_put(leaf) if is_large else leaf


def _is_on_one_device(leaves: list[Any]) -> bool:
    shardings = (leaf.sharding for leaf in leaves if isinstance(leaf, jax.Array))
    return jax.sharding.get_abstract_mesh().empty and all(
        sharding.num_devices == 1 and not getattr(sharding, "spec", None) for sharding in shardings
    )


def _optimisation_for(leaves: list[Any]) -> str:
    devices = [each for leaf in leaves if isinstance(leaf, jax.Array) for each in leaf.devices()]
    platforms = {device.platform for device in devices or jax.devices()}
    if platforms != {"cpu"}:
        return "gpu" if "gpu" in platforms else "default"
    numbers = max(map(np.size, leaves))  # Those of X, so that all calls on it share their stages.
    if numbers > _MOST_FOR_LIGHT or jax.config.read("jax_disable_most_optimizations"):
        return "default"
    return "light" if numbers > _MOST_FOR_NONE else "none"
