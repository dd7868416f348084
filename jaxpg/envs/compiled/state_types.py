"""Casting an environment's state so that it is a valid loop carry."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxpg.envs.protocol import EnvState


def remove_weak_types(state: EnvState) -> EnvState:
    """Return `state` with explicit dtypes. Weak types would change in the first step and force a recompilation."""
    return jax.tree.map(lambda leaf: _cast_leaf(leaf, leaf), state)


def match_types(state: EnvState, template: EnvState) -> EnvState:
    """Return `state` with the shapes and dtypes of `template`, as a loop's carry requires."""
    return jax.tree.map(_cast_leaf, state, template)


def list_nonempty_leaves(state: EnvState) -> list[Array]:
    """Return the leaves that have elements. MJX's state has many without, on which XLA's partitioner can crash."""
    return [leaf for leaf in jax.tree.leaves(state) if leaf.size]


def rebuild_state(leaves: list[Array], template: EnvState) -> EnvState:
    """Invert `list_nonempty_leaves` for a state with the structure, shapes and dtypes of `template`."""
    remaining = iter(leaves)
    return jax.tree.map(lambda leaf: next(remaining) if leaf.size else jnp.zeros(leaf.shape, leaf.dtype), template)


def _cast_leaf(leaf: Array, template: Array) -> Array:
    leaf, template = jnp.asarray(leaf), jnp.asarray(template)
    return (
        leaf if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf.astype(template.dtype).reshape(template.shape)
    )
