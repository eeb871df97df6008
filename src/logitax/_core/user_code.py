"""Users' own modules and functions, made fit to pass through `jit` and a custom derivative."""

import dataclasses
import hashlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import eval_jaxpr
from jax.extend.core import Literal
from jax.typing import DTypeLike
from jaxtyping import Array

from .arrays import as_floats, owned
from .devices import vary_like
from .transforms import is_traced


def fingerprint(function: Callable[..., Any], *examples: Any, is_captured: bool = False) -> str:
    """What `function` computes now. `jit` knows only which it is, though its globals may change.

    If the traced values that it closes over `is_captured`, they do not count.
    """
    # A new lambda, since JAX would otherwise reuse an earlier trace of `function`.
    traced = jax.make_jaxpr(lambda *args: function(*args))(*examples)
    digest = hashlib.sha256(re.sub(r"0x[0-9a-f]+", "", str(traced)).encode())
    for constant in _constants(traced):
        if is_traced(constant):
            digest.update(b"" if is_captured else str(id(constant)).encode())
            continue
        is_key = jnp.issubdtype(jax.typeof(constant).dtype, jax.dtypes.prng_key)
        with jax.ensure_compile_time_eval():
            digest.update(
                np.asarray(jax.random.key_data(constant) if is_key else constant).tobytes()
            )
    return digest.hexdigest()


def _constants(node: Any) -> Iterator[Any]:
    """Of a jaxpr and all that are nested in it. Its text leaves out the values of arrays."""
    if isinstance(node, tuple | list):
        for each in node:
            yield from _constants(each)
    elif isinstance(node, Literal):
        yield node.val
    elif hasattr(node, "eqns"):
        yield from getattr(node, "consts", ())
        yield from _constants([(eqn.invars, [*eqn.params.values()]) for eqn in node.eqns])


class Fields(eqx.Module):
    """A pytree whose arrays and floats are traced. Its other leaves are static.

    `code` is the `fingerprint` of its methods, once that is known.
    """

    numbers: list[Any]
    others: tuple[Any, ...] = eqx.field(static=True)
    structure: Any = eqx.field(static=True)
    code: str = eqx.field(static=True)

    def __init__(self, tree: Any, dtype: DTypeLike, code: str = ""):
        def is_number(leaf: Any) -> bool:
            return eqx.is_array(leaf) or isinstance(leaf, float)

        def read(leaf: Any) -> Any:
            is_float = isinstance(leaf, float) or jnp.issubdtype(leaf.dtype, jnp.floating)
            return as_floats(leaf, "a penalty's field", dtype) if is_float else leaf

        (leaves, self.structure), self.code = jax.tree.flatten(tree), code
        self.numbers = [read(leaf) if is_number(leaf) else None for leaf in leaves]
        self.others = tuple(None if is_number(leaf) else leaf for leaf in leaves)

    def rebuild(self) -> Any:
        pairs = zip(self.numbers, self.others, strict=True)
        return self.structure.unflatten(other if x is None else x for x, other in pairs)


@dataclasses.dataclass(frozen=True)
class _Code:
    """Equal only for the same function computing the same thing: its globals may have changed."""

    identity: int
    fingerprint: str
    function: Callable[..., Any] = dataclasses.field(compare=False)  # So that its id stays its own.
    jaxpr: Any = dataclasses.field(compare=False)
    constants: Any = dataclasses.field(compare=False)  # None if they are captured.


class Closure(eqx.Module):
    """A function of arrays like `examples`. The traced values that it closes over are leaves.

    It is traced now. By the time JAX traces a derivative, a loop may have changed what it reads.
    """

    captured: list[Any] | None
    code: _Code = eqx.field(static=True)

    def __init__(self, function: Callable[..., Any], *examples: Any):
        def with_derivatives(x: Array, *rest: Any) -> Any:  # A custom rule has constants too.
            total = jax.value_and_grad(lambda x: function(x, *rest).astype(x.dtype).sum())
            return jax.jvp(total, (x,), (x,))

        inputs = vary_everywhere(examples)
        mesh = jax.sharding.get_abstract_mesh()  # A fit turns its Explicit axes into Auto ones.
        mesh = mesh if mesh.manual_axes else jax.sharding.AbstractMesh((), ())
        with jax.default_matmul_precision("highest"), jax.sharding.use_abstract_mesh(mesh):
            traced = jax.make_jaxpr(lambda *args: function(*args))(*inputs)
        constants = owned(list(traced.consts))
        self.captured, constants = (constants, None) if is_traced(constants) else (None, constants)
        code = fingerprint(with_derivatives, *inputs, is_captured=True)
        self.code = _Code(id(function), code, function, traced.jaxpr, constants)

    def __call__(self, *args: Any) -> Array:
        constants = self.code.constants if self.captured is None else self.captured
        return eval_jaxpr(self.code.jaxpr, constants, *jax.tree.leaves(vary_everywhere(args)))[0]


def vary_everywhere(args: Any) -> Any:
    """A jaxpr fixes how its inputs vary across a `shard_map`, so it is given the most."""
    axes = jax.sharding.get_abstract_mesh().manual_axes
    return vary_like(args, lax.pcast(0.0, axes, to="varying")) if axes else args
