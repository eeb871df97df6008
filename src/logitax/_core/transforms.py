"""Control flow that behaves the same under `jit`, `vmap` and `shard_map`."""

import contextlib
import dataclasses
import enum
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer
from jaxtyping import Array, ArrayLike, Bool, Float, Int

T = TypeVar("T")
AxisName = Hashable | None

LEAST_VECTORISED = 64  # A shorter last axis fills no vector registers, so the rows go last.
_FEW_TERMS = 10
_MOST_IN_SEQUENCE = 4096
_MOST_IN_ONE_KERNEL = 32  # Terms of a plain sum.
_LEAST_UNFUSED = 2**14  # Numbers. With fewer, one more kernel costs more than it gains.
_MOST_STACKED = 8  # XLA fuses a concatenation of no more arrays than this with what feeds it.
_LARGEST_CONSTANT = 1024  # Rows of an identity matrix that is written into the program.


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


@functools.partial(jax.jit, static_argnums=0, inline=True)  # Traced once for each shape.
def contract(spec: str, a: Array, b: Array) -> Array:
    """`jnp.einsum` in full precision. A CPU's always is, and asking for it picks slower kernels."""
    return lax.platform_dependent(
        a,
        b,
        cpu=functools.partial(jnp.einsum, spec),
        default=functools.partial(jnp.einsum, spec, precision="highest"),
    )


def combine(factors: Float[Array, "*k m"], vectors: Float[Array, "m p"]) -> Float[Array, "*k p"]:
    """`factors @ vectors`. Not to be differentiated."""
    if factors.ndim > 1:
        return contract("...i,ij->...j", factors, vectors)
    return _times_vector(
        "i,ij->j", lambda x, matrix: (x[:, None] * matrix).sum(0), factors, vectors
    )


def project(vectors: Float[Array, "m size"], x: Float[Array, "*k size"]) -> Float[Array, "*k m"]:
    """The product of `x` with each of the `vectors`. Not to be differentiated."""
    if x.ndim > 1:
        return contract("kj,ij->ki", x, vectors)
    return _times_vector("ij,j->i", lambda matrix, x: (matrix * x).sum(1), vectors, x)


def _times_vector(spec: str, as_sum: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    """A tiny product is a sum, which fuses with what feeds it. Many lanes' are faster as one."""
    product = functools.partial(contract, spec)
    if max(*a.shape, *b.shape) > _MOST_IN_ONE_KERNEL:
        return product(a, b)
    alone = jax.custom_batching.custom_vmap(as_sum)

    @alone.def_vmap
    def in_lanes(size: int, batched: list[bool], a: Array, b: Array) -> tuple[Array, bool]:
        return jax.vmap(product, [0 if each else None for each in batched])(a, b), True

    return alone(a, b)


def pair(a: Array, b: Array) -> Array:
    """`jnp.stack`, which XLA's concatenation would make slow."""
    return jnp.where(np.arange(2).reshape(2, *[1] * max(a.ndim, b.ndim)) == 0, a, b)


def identity(size: int) -> Any:
    """A Boolean matrix. A small one is a constant, which costs no kernel."""
    return (np if size <= _LARGEST_CONSTANT else jnp).eye(size, dtype=bool)


def diagonal_of(matrix: Float[Array, "p p"]) -> Float[Array, " p"]:
    """As a slice, which fuses. `jnp.diagonal` is a gather."""
    return matrix.ravel()[:: len(matrix) + 1]


def in_turn(tree: T, carry: Any) -> T:
    """`tree`, hidden from XLA as if it changed with a loop's `carry`.

    XLA would move each bit of arithmetic on it out of the loop, into a kernel of its own.
    """
    if jax.sharding.get_abstract_mesh().manual_axes:  # The barrier would make all of it vary.
        return tree
    return lax.optimization_barrier((tree, carry))[0]


def sum_over(x: Array, axis: int) -> Array:
    """Over the classes, which come before the rows. As a product it is far faster on a CPU."""
    if x.shape[axis] <= _FEW_TERMS:  # Written out, it fuses with its neighbours.
        return functools.reduce(jnp.add, jnp.unstack(x, axis=axis))
    ones = lax.optimization_barrier(jnp.ones(x.shape[axis], x.dtype))
    return contract("k,...kn->...n", ones, x)


def totals(*terms: ArrayLike, axis: int | None = None) -> tuple[Array, ...]:
    """The sum of each array, once they are broadcast together. Not to be differentiated.

    XLA compiles three kernels for each sum, but only one for a reduction with several operands,
    together with all that feeds it. That adds in sequence, which suits only short arrays.
    """
    dtype = jnp.result_type(*terms)
    arrays = [array.astype(dtype) for array in jnp.broadcast_arrays(*terms)]
    length = arrays[0].size if axis is None else arrays[0].shape[axis]
    if length > _MOST_IN_SEQUENCE or (len(arrays) == 1 and length <= _MOST_IN_ONE_KERNEL):
        return tuple(array.sum(axis) for array in arrays)
    if len(arrays) == 1:
        return (jnp.maximum(*totals(*arrays, *arrays, axis=axis)),)
    axes = range(arrays[0].ndim) if axis is None else [axis % arrays[0].ndim]
    zeros = vary_like((np.zeros((), dtype),) * len(arrays), arrays)
    return lax.reduce(tuple(vary_like(arrays, arrays)), zeros, _add_each, tuple(axes))


def _add_each(a: tuple[Array, ...], b: tuple[Array, ...]) -> tuple[Array, ...]:
    return tuple(map(lax.add, a, b))


def at_least_cost(costs: Array, *values: ArrayLike) -> tuple[Array, ...]:
    """The least of `costs` over the last two axes, and the `values` there. It is one kernel."""

    def cheaper(a: tuple[Array, ...], b: tuple[Array, ...]) -> tuple[Array, ...]:
        return select(b[0] < a[0], b, a)

    arrays = jnp.broadcast_arrays(costs, *values)
    none = np.array(np.inf, costs.dtype), *(np.zeros((), each.dtype) for each in arrays[1:])
    arrays, none = vary_like((tuple(arrays), none), arrays)
    return lax.reduce(arrays, none, cheaper, (costs.ndim - 2, costs.ndim - 1))


def stored(x: Array) -> Array:
    """`x`, computed once and laid out by rows, where XLA would work it out anew at each use."""
    return lax.optimization_barrier(x.ravel()).reshape(x.shape)


def unfused(x: Array, least: int = _LEAST_UNFUSED) -> Array:
    """`x`, in a kernel of its own. Fused with a reshape or a slice, it would not be vectorised."""
    if x.size < least:
        return x
    # XLA may fuse across a barrier, but never into a branch.
    always = lax.optimization_barrier(np.bool_(True))
    return lax.cond(always, lambda: x, lambda: vary_like(jnp.zeros_like(x), x))


def psum(tree: T, axis_name: AxisName) -> T:
    return tree if axis_name is None else lax.psum(tree, axis_name)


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


def pmin(x: Array, axis_name: AxisName) -> Array:
    return x if axis_name is None else lax.pmin(x, axis_name)


def lane_by_lane(factorisation: Callable[..., Any]) -> Callable[..., Any]:
    """On a CPU, map a LAPACK call in sequence. Not to be differentiated.

    jaxlib's batched kernels block a thread of the pool on which they wait for their own work, so
    a few of them at once, in one program or on several CPU devices, deadlock.
    """
    in_sequence = jax.custom_batching.sequential_vmap(factorisation)
    return functools.partial(lax.platform_dependent, cpu=in_sequence, default=factorisation)


def eigh(matrix: Float[Array, "p p"]) -> tuple[Array, Array]:
    """LAPACK reads by columns, so the transpose spares a copy."""
    return lane_by_lane(lambda m: tuple(jnp.linalg.eigh(m.T, symmetrize_input=False)))(matrix)


def when(needed: Bool[Array, ""], compute: Callable[[], T], otherwise: T, *reads: Any) -> T:
    """`compute()` where needed. Unlike `lax.cond` under `vmap`, free if no lane needs it."""
    otherwise = _vary(otherwise, _varying_axes(needed, otherwise, reads))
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
    axes, (leaves, structure) = _varying_axes(start, reads), jax.tree.flatten(start)
    leaves = [jnp.asarray(leaf) for leaf in leaves]
    # A state that several loops share is packed alike in each, so that none has to repack it.
    shared = start if isinstance(start, tuple) else ()
    owners = [
        j * hasattr(part, "_fields")
        for j, part in enumerate(shared, 1)
        for _ in jax.tree.leaves(part)
    ]
    kinds: dict[Any, list[int]] = {}
    for i, leaf in enumerate(leaves):
        if not leaf.ndim and leaf.dtype.kind in "bif":
            dtype = np.dtype(np.int32) if leaf.dtype == bool else leaf.dtype
            kinds.setdefault((dtype, owners[i] if owners else 0), []).append(i)
    packs = [
        (dtype, places[i : i + _MOST_STACKED])
        for (dtype, _), places in kinds.items()
        for i in range(0, len(places), _MOST_STACKED)
    ]
    packed = {i for _, places in packs for i in places}

    def pack(state: T) -> Any:
        now = structure.flatten_up_to(state)
        vectors = [
            lax.concatenate(
                vary_like(
                    [lax.expand_dims(lax.convert_element_type(now[i], dtype), [0]) for i in places],
                    now,
                ),
                0,
            )
            for dtype, places in packs
        ]
        return _vary((vectors, [None if i in packed else leaf for i, leaf in enumerate(now)]), axes)

    def unpack(carry: Any) -> T:
        now = list(carry[1])
        for vector, (_, places) in zip(carry[0], packs, strict=True):
            for j, i in enumerate(places):
                now[i] = lax.index_in_dim(vector, j, keepdims=False).astype(leaves[i].dtype)
        return structure.unflatten(now)

    end = lax.while_loop(
        lambda c: keep_going(unpack(c)), lambda c: pack(body(unpack(c))), pack(start)
    )
    return unpack(end)


def scan(body: Callable[[T, Any], tuple[T, Any]], start: T, items: Any, *reads: Any) -> Any:
    """The stacked outputs of `lax.scan`, with a carry as in `while_loop`."""
    axes = _varying_axes(start, items, reads)

    def varied(carry: T, item: Any) -> tuple[T, Any]:
        carry, output = body(carry, item)
        return _vary(carry, axes), output

    return lax.scan(varied, _vary(start, axes), items)[1]


def vary_like(tree: T, *others: Any) -> T:
    """Mark `tree` as differing between the devices of a `shard_map` wherever `others` do."""
    return _vary(tree, _varying_axes(others))


def _varying_axes(*trees: Any) -> frozenset[Hashable]:
    """The axes of a `shard_map` along which it has seen any of these arrays differ."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return frozenset()
    types = (jax.typeof(leaf) for leaf in jax.tree.leaves(trees))
    return frozenset().union(*(type_.manual_axis_type.varying for type_ in types))


def _vary(tree: T, axes: frozenset[Hashable]) -> T:
    def cast(leaf: Array) -> Array:
        missing = tuple(axes - _varying_axes(leaf))
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(cast, tree) if axes else tree


def mesh_of(tree: Any) -> jax.sharding.AbstractMesh:
    """The mesh that the arrays live on; empty for arrays on one device."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree))
    return max(meshes, key=lambda mesh: mesh.size)


@numpy_promotion()
def with_automatic_sharding(function: Callable[..., T], *args: Any) -> T:
    """Call `function`, leaving Explicit mesh axes to the compiler. The result is replicated."""
    mesh = mesh_of(args)
    if not mesh.explicit_axes:
        return function(*args)
    with jax.sharding.use_abstract_mesh(mesh):
        result: Any = jax.sharding.auto_axes(
            function, axes=mesh.explicit_axes, out_sharding=jax.P()
        )(*args)
    return result


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(tree))


_NOTHING = jax.jit(lambda: jnp.zeros(()))  # Needs no transfer from the host.


def is_outside_any_trace(arguments: Any) -> bool:
    """Under `jit`, arguments that were closed over are not traced, but a new array is."""
    return not is_traced((arguments, _NOTHING()))
