"""Loops whose trip count depends on the data, also under `vmap`, and the pytree indexing that they need."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.sharding import NamedSharding, PartitionSpec

from jaxpg.types import PyTree


@custom_vmap
def max_across_vmap(array: Array) -> Array:
    """Computes the maximum over all axes of an array and over every enclosing `vmap`.

    A loop whose bound is batched copies its whole carry in every iteration. With this unbatched bound all runs iterate
    together, so the loop body must leave a finished run unchanged.

    Args:
        array: Integers or booleans of any shape.

    Returns:
        A scalar that is equal in all vmapped runs.
    """
    return jnp.max(array)


@max_across_vmap.def_vmap
def _reduce_batch_axis(axis_size: int, in_batched: list[bool], array: Array) -> tuple[Array, bool]:
    return max_across_vmap(array), False


def run_bounded_loop[Carry](body: Callable[[Array, Carry], Carry], carry: Carry, count: Array, max_count: int) -> Carry:
    """Runs `lax.fori_loop` with a traced trip count, in a form that supports reverse-mode differentiation.

    The loop is a `while` of `count` iterations. Only when it is differentiated does it become a `scan` of `max_count`
    iterations, which skips the body from iteration `count` on.

    Args:
        body: Maps the iteration index and the carry to the next carry.
        carry: The initial carry.
        count: The trip count, an integer scalar in [0, max_count]. Under `vmap`, reduce it with `max_across_vmap`.
        max_count: A static upper bound on `count`.

    Returns:
        The final carry.
    """
    first_index = jnp.zeros((), count.dtype)
    # A custom derivative rule cannot see values in a closure, so tracing turns them into explicit constants.
    traced_body = jax.make_jaxpr(body)(first_index, carry)
    typed_carry = match_carry_types(carry, (traced_body.consts, count))
    if typed_carry is not carry:
        carry = typed_carry
        traced_body = jax.make_jaxpr(body)(first_index, carry)
    if traced_body.effects:  # `custom_jvp` rejects host callbacks, which have no derivative anyway.
        return lax.fori_loop(0, count, body, carry)
    carry_leaves, carry_structure = jax.tree.flatten(carry)
    jaxpr = traced_body.jaxpr

    def evaluate_body(constants: list[Array], index: Array, leaves: list[Array]) -> list[Array]:
        return jax.core.eval_jaxpr(jaxpr, constants, index, *leaves)

    final_leaves = _run_while(evaluate_body, max_count, traced_body.consts, carry_leaves, count)
    return jax.tree.unflatten(carry_structure, final_leaves)


type _FlatBody = Callable[[list[Array], Array, list[Array]], list[Array]]


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _run_while(
    body: _FlatBody, max_count: int, constants: list[Array], carry: list[Array], count: Array
) -> list[Array]:
    return lax.fori_loop(0, count, partial(body, constants), carry)


@_run_while.defjvp
def _differentiate_as_scan(body: _FlatBody, max_count: int, primals: PyTree, tangents: PyTree) -> tuple[PyTree, PyTree]:
    def run_scan(constants: list[Array], carry: list[Array], count: Array) -> list[Array]:
        def step(carry: list[Array], index: Array) -> tuple[list[Array], None]:
            return lax.cond(index < count, partial(body, constants, index), lambda unchanged: unchanged, carry), None

        final_carry, _ = lax.scan(step, carry, jnp.arange(max_count, dtype=count.dtype))
        return final_carry

    return jax.jvp(run_scan, primals, tangents)


def scan_prefix[Carry](
    step: Callable[[Carry, PyTree], tuple[Carry, PyTree]],
    carry: Carry,
    inputs: PyTree,
    length: Array | None,
    reverse: bool = False,
) -> tuple[Carry, PyTree]:
    """Runs `lax.scan` over a prefix of the inputs, at a cost proportional to the prefix.

    Args:
        step: Maps the carry and one row of the inputs to the next carry and one row of the outputs.
        carry: The initial carry.
        inputs: Leaves of shape (T, ...).
        length: Integers of any shape, whose maximum across `vmap` is the number of rows to visit; None for all T.
        reverse: Whether to visit the prefix from its last row to its first.

    Returns:
        The final carry, and the outputs with leaves of shape (T, ...), which are zero after the prefix.
    """
    if length is None:
        return lax.scan(step, carry, inputs, reverse=reverse)
    row_count = _count_rows(inputs)
    prefix_length = jnp.minimum(max_across_vmap(length), row_count)
    jitted_step = jax.jit(step)  # One trace then serves both the shape inference and the loop.
    _, output_shapes = jitted_step.eval_shape(carry, jax.tree.map(lambda leaf: leaf[0], inputs))
    outputs = jax.tree.map(lambda leaf: jnp.zeros((row_count, *leaf.shape), leaf.dtype), output_shapes)

    def visit_row(iteration: Array, loop_state: tuple[Carry, PyTree]) -> tuple[Carry, PyTree]:
        carry, outputs = loop_state
        index = prefix_length - 1 - iteration if reverse else iteration
        carry, output = jitted_step(carry, tree_index(inputs, index))
        return carry, tree_update_index(outputs, index, output)

    return run_bounded_loop(visit_row, (carry, outputs), prefix_length, row_count)


def scan_blocks[Carry](
    step: Callable[[Carry, PyTree], tuple[Carry, PyTree]],
    carry: Carry,
    inputs: PyTree,
    length: Array,
    block_length: int,
) -> tuple[Carry, PyTree]:
    """Runs `scan_prefix` over blocks of consecutive rows.

    Args:
        step: Maps the carry and a block of the inputs to the next carry and a block of the outputs.
        carry: The initial carry.
        inputs: Leaves of shape (T, ...). The last block is padded with zeros.
        length: Integers of any shape, whose maximum across `vmap` is the number of rows that the blocks must cover.
        block_length: The number of rows in a block; reduced to T if it is larger.

    Returns:
        The final carry, and the outputs with leaves of shape (T, ...), which are zero after the last visited block.
    """
    row_count = _count_rows(inputs)
    block_length = min(block_length, row_count)
    padding = -row_count % block_length

    def split_blocks(leaf: Array) -> Array:
        padded = jnp.pad(leaf, [(0, padding)] + [(0, 0)] * (leaf.ndim - 1))
        return padded.reshape(-1, block_length, *leaf.shape[1:])

    def merge_blocks(leaf: Array) -> Array:
        return leaf.reshape(-1, *leaf.shape[2:])[:row_count]

    block_count = (length + block_length - 1) // block_length
    carry, outputs = scan_prefix(step, carry, jax.tree.map(split_blocks, inputs), block_count)
    return carry, jax.tree.map(merge_blocks, outputs)


def match_carry_types(carry: PyTree, inputs: PyTree) -> PyTree:
    """Prepares a loop's initial carry for `jax.shard_map` and explicit sharding. Otherwise it changes nothing.

    In those modes an array's type includes its mesh and the mesh axes over which it varies, and a carry must keep its
    type. A constant initial carry would not, once the loop has combined it with sharded inputs.

    Args:
        carry: The initial carry.
        inputs: The other arrays that the loop reads.

    Returns:
        `carry`, with every leaf on the mesh of these arrays and varying over every axis over which one of them varies.
    """
    varying_axes = _get_varying_axes((carry, inputs))
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves((carry, inputs)))
    explicit_mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if not varying_axes and explicit_mesh is None:
        return carry

    def cast_leaf(leaf: Array) -> Array:
        if explicit_mesh is not None and jax.typeof(leaf).sharding.mesh.empty:
            leaf = jax.sharding.reshard(leaf, NamedSharding(explicit_mesh, PartitionSpec()))
        missing_axes = varying_axes - _get_varying_axes(leaf)
        return lax.pcast(leaf, tuple(sorted(missing_axes)), to="varying") if missing_axes else leaf

    return jax.tree.map(cast_leaf, carry)


def _get_varying_axes(tree: PyTree) -> set[str]:
    return {axis for leaf in jax.tree.leaves(tree) for axis in jax.typeof(leaf).manual_axis_type.varying}


def tree_index(tree: PyTree, index: Array) -> PyTree:
    """Returns `leaf[index]` for every leaf, where `index` is a non-negative integer scalar."""
    return jax.tree.map(
        lambda leaf: lax.dynamic_index_in_dim(leaf, index, keepdims=False, allow_negative_indices=False), tree
    )


def tree_update_index(tree: PyTree, index: Array, rows: PyTree) -> PyTree:
    """Returns `leaf.at[index].set(row)` for every leaf, where `index` is a non-negative integer scalar."""
    return jax.tree.map(
        lambda leaf, row: lax.dynamic_update_index_in_dim(leaf, row, index, 0, allow_negative_indices=False), tree, rows
    )


def tree_where(condition: Array, on_true: PyTree, on_false: PyTree) -> PyTree:
    """Selects between two pytrees of equal structure.

    Args:
        condition: Booleans of shape (*batch,).
        on_true: Leaves of shape (*batch, ...), or scalars.
        on_false: Leaves that broadcast with those of `on_true`.

    Returns:
        `on_true` where `condition` holds, and `on_false` elsewhere.
    """

    def select_leaf(true_leaf: Array, false_leaf: Array) -> Array:
        trailing_axes = (1,) * (max(jnp.ndim(true_leaf), jnp.ndim(false_leaf)) - condition.ndim)
        return jnp.where(condition.reshape(condition.shape + trailing_axes), true_leaf, false_leaf)

    return jax.tree.map(select_leaf, on_true, on_false)


def _count_rows(tree: PyTree) -> int:
    return jax.tree.leaves(tree)[0].shape[0]
