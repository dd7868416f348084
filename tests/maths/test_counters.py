import jax
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from jaxpg.maths.counters import KahanSum, UInt64
from tests.maths.strategies import seeded_settings

counter_values = st.integers(0, 2**62)


@seeded_settings
@given(counter_values, st.integers(0, 2**31 - 1))
@example(2**31 - 1, 1)
@example(2**32 - 1, 1)
@example(2**32 - 1, 0)
def test_uint64_add_matches_python_integers(start, amount):
    total = jax.jit(UInt64.add)(UInt64.from_int(start), amount)
    assert total.to_numpy() == start + amount
    assert total.to_float() == pytest.approx(start + amount, rel=2e-7)


@seeded_settings
@given(counter_values, counter_values)
@example(2**32 - 1, 2**32)
@example(2**32, 2**32 - 1)
@example(2**32, 2**32)
def test_uint64_is_less_than_matches_python_integers(a, b):
    assert UInt64.from_int(a).is_less_than(UInt64.from_int(b)) == (a < b)


def test_kahan_sum_accumulates_increments_below_float32_precision(optimized):
    start, increment = np.float32(1), np.float32(1e-9)
    assert start + increment == start
    total = jax.jit(
        lambda kahan_sum: jax.lax.fori_loop(0, 10**6, lambda _, kahan_sum: kahan_sum.add(increment), kahan_sum)
    )(KahanSum.from_value(start))
    assert total.value == pytest.approx(1.001, abs=2e-7)
