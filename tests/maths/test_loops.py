import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental import io_callback

from jaxpg.maths.loops import max_across_vmap, run_bounded_loop, scan_blocks, scan_prefix, tree_where
from tests.maths.strategies import float_arrays, seeded_settings

ROW_COUNT = 7


@jax.jit(static_argnums=2)
def compute_running_sums(values, length, reverse):
    return scan_prefix(lambda total, x: (total + x, total + x), jnp.zeros(()), values, length, reverse)


@jax.jit
def compute_block_sums(values, length):
    """Returns the total, the number of blocks visited, and the running sum."""

    def step(carry, block):
        total, block_count = carry
        return (total + block.sum(), block_count + 1), total + block.cumsum()

    return scan_blocks(step, (jnp.zeros(()), jnp.int32(0)), values, length, 3)


@pytest.mark.parametrize("reverse", [False, True])
@seeded_settings
@given(float_arrays(ROW_COUNT), st.integers(0, ROW_COUNT + 2))
def test_scan_prefix_visits_only_the_prefix(reverse, values, length):
    total, sums = compute_running_sums(values, length, reverse)
    order = slice(None, None, -1 if reverse else 1)
    assert total == values[:length].sum()
    assert sums.tolist() == values[:length][order].cumsum()[order].tolist() + [0] * (ROW_COUNT - length)


@seeded_settings
@given(float_arrays(ROW_COUNT), st.integers(0, ROW_COUNT))
def test_scan_blocks_visits_the_minimum_number_of_blocks(values, length):
    values[length:] = 0
    (total, block_count), sums = compute_block_sums(values, length)
    assert (total, block_count, sums.shape) == (values.sum(), np.ceil(length / 3), values.shape)
    np.testing.assert_array_equal(np.asarray(sums)[:length], values.cumsum()[:length])


def test_scan_blocks_under_vmap_runs_to_the_maximum_length():
    lengths = np.array([1, 5, 0])
    values = np.float32(np.arange(ROW_COUNT) < lengths[:, None])
    (totals, block_count), _ = jax.vmap(compute_block_sums)(values, lengths)
    assert (totals.tolist(), block_count.tolist()) == ([1, 5, 0], [2, 2, 2])
    _, sums = jax.vmap(lambda x, length: compute_running_sums(x, length, True))(values, lengths)
    np.testing.assert_array_equal(sums, values[:, ::-1].cumsum(1)[:, ::-1])


@jax.jit
def differentiate_power(base, exponent):
    """Returns base**exponent and its derivative in both modes, from a loop that closes over `base`."""

    def compute_power(base):
        return run_bounded_loop(lambda _, product: product * base, jnp.ones(()), exponent, ROW_COUNT)

    return compute_power(base), jax.grad(compute_power)(base), jax.jacfwd(compute_power)(base)


@pytest.mark.parametrize(("exponent", "power", "derivative"), [(0, 1, 0), (3, 8, 12), (ROW_COUNT, 128, 448)])
def test_run_bounded_loop_is_differentiable_in_both_modes(exponent, power, derivative):
    assert differentiate_power(2.0, exponent) == (power, derivative, derivative)


def test_run_bounded_loop_runs_host_callbacks_in_order():
    indices = []

    def record_index(index, carry):
        io_callback(lambda index: indices.append(int(index)), None, index, ordered=True)
        return carry

    jax.jit(lambda count: run_bounded_loop(record_index, 0, count, ROW_COUNT))(3)
    jax.effects_barrier()
    assert indices == [0, 1, 2]


def test_max_across_vmap_reduces_nested_vmaps():
    assert jax.vmap(jax.vmap(max_across_vmap))(np.arange(12).reshape(2, 3, 2)).tolist() == [[11] * 3] * 2
    assert jax.vmap(max_across_vmap)(np.bool_([[0, 0], [0, 1]])).tolist() == [True, True]


def test_tree_where_aligns_condition_with_leading_axis():
    selected = tree_where(jnp.array([True, False]), {"x": np.ones((2, 2)), "n": 7}, {"x": np.zeros((2, 2)), "n": 0})
    assert (selected["x"].tolist(), selected["n"].tolist()) == ([[1, 1], [0, 0]], [7, 0])
