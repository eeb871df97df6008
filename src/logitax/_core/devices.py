"""Arrays that are spread over several devices, by `pmap`, `shard_map` or their sharding."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax import lax
from jaxtyping import Array

from .transforms import T, numpy_promotion

AxisName = Hashable | None


def psum(tree: T, axis_name: AxisName) -> T:
    return tree if axis_name is None else lax.psum(tree, axis_name)


def pmin(x: Array, axis_name: AxisName) -> Array:
    return x if axis_name is None else lax.pmin(x, axis_name)


def vary_like(tree: T, *others: Any) -> T:
    """Mark `tree` as differing between the devices of a `shard_map` wherever `others` do."""
    return vary_along(tree, varying_axes(others))


def varying_axes(*trees: Any) -> frozenset[Hashable]:
    """The axes of a `shard_map` along which it has seen any of these arrays differ."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return frozenset()
    types = (jax.typeof(leaf) for leaf in jax.tree.leaves(trees))
    return frozenset().union(*(type_.manual_axis_type.varying for type_ in types))


def vary_along(tree: T, axes: frozenset[Hashable]) -> T:
    """Mark `tree` as differing along these axes of a `shard_map`."""

    def cast(leaf: Array) -> Array:
        missing = tuple(axes - varying_axes(leaf))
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
