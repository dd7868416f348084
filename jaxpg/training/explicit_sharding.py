"""Running under a mesh with explicit axes, which is the default of `jax.make_mesh`."""

from collections.abc import Callable

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxpg.types import PyTree


def call_with_auto_axes[Output](function: Callable[..., Output], *arguments: PyTree) -> Output:
    """Call `function`, leaving its sharding to the compiler if an argument is on a mesh with explicit axes.

    With explicit axes every operation must agree on its operands' sharding, which environments and networks that
    were written without a mesh do not. An enclosing `vmap` keeps its axis sharded.
    """
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(arguments) if isinstance(leaf, jax.Array))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*arguments)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, out_sharding=NamedSharding(mesh, PartitionSpec()))(*arguments)
