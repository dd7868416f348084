import jax
import numpy as np
import pytest
from hypothesis import given

from jaxpg.maths.counters import KahanSum, UInt64
from jaxpg.maths.statistics import NORMALIZED_LIMIT, RunningMoments, explained_variance, masked_mean, standardise
from tests.maths.strategies import bool_arrays, float_arrays, seeded_settings

update_statistics = jax.jit(RunningMoments.update_statistics)
standardise_jitted = jax.jit(standardise)


def test_standardise_and_masked_mean_match_known_values():
    mask = np.bool_([0, 1, 1, 1])
    np.testing.assert_allclose(standardise_jitted(np.float32([np.nan, 1, 3, 5]), mask), [0, -1, 0, 1], atol=1e-6)
    assert masked_mean(np.float32([np.nan, 1, 3, 5]), mask) == 3


@pytest.mark.parametrize("mask", [[1, 1, 1, 0], [0, 0, 0, 1], [0, 0, 0, 0]])
def test_standardise_returns_zero_for_constant_or_too_few_elements(mask):
    assert standardise_jitted(np.float32([0.7, 0.7, 0.7, 5]), np.bool_(mask)).tolist() == [0] * 4


@seeded_settings
@given(float_arrays(4, 3), bool_arrays(4, 3))
def test_standardise_matches_definition_on_masked_elements(x, mask):
    mask[-1, 1:] = True
    selected = np.float64(x[mask])
    expected = np.where(mask, (x - selected.mean()) / (selected.std(ddof=1) + 1e-8), 0)
    np.testing.assert_allclose(standardise_jitted(x, mask), expected, atol=1e-4)


def test_explained_variance_matches_known_values():
    targets, explained_variance_jitted = np.float32([0, 2, 4]), jax.jit(explained_variance)
    assert [explained_variance_jitted(values, targets) for values in (targets + 1, targets / 2, 0 * targets)] == [
        1,
        0.75,
        0,
    ]
    assert explained_variance_jitted(targets, 0 * targets) == 0


@seeded_settings
@given(float_arrays(3, 5, 2), bool_arrays(3, 5))
def test_running_moments_match_numpy_on_masked_rows(batches, masks):
    masks[-1, 0] = True
    moments = RunningMoments.create((2,))
    for rows, mask in zip(batches, masks, strict=True):
        moments = update_statistics(moments, np.where(mask[:, None], rows, np.nan), mask)
    assert moments.seen.to_numpy() == masks.sum()
    np.testing.assert_allclose(moments.mean.value, batches[masks].mean(0), atol=1e-5)
    np.testing.assert_allclose(moments.variance.value, batches[masks].var(0), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("mean", "std"), [(0, 1e-6), (0, 1e9), (1e4, 1), (-1e-3, 1e-6)])
def test_running_moments_normalize_any_scale(mean, std):
    batches = np.float32(np.random.default_rng(0).normal(mean, std, (10, 200)))
    moments = RunningMoments.create()
    for rows in batches:
        moments = update_statistics(moments, rows)
    normalized = np.asarray(jax.jit(RunningMoments.normalize)(moments, batches))
    assert (normalized.mean(), normalized.std()) == pytest.approx((0, 1), abs=0.01)


def test_normalize_keeps_constant_near_zero_and_clips_outlier():
    moments = update_statistics(RunningMoments.create(), np.full(200, 1234.567, np.float32))
    constant, outlier = moments.normalize(np.float32([1234.567, 1e9]))
    assert abs(constant) < 0.1
    assert outlier == NORMALIZED_LIMIT


@pytest.mark.parametrize("initial_count", [2**31 - 1000, 2**32 - 1000, 2**34])
def test_running_moments_stay_accurate_beyond_32_bit_counts(initial_count):
    # Each batch changes the mean by far less than its float32 precision.
    start = RunningMoments(
        UInt64.from_int(initial_count), KahanSum.from_value(np.float32(1)), KahanSum.from_value(np.float32(1))
    )
    rows, batches = np.full(8, 4, np.float32), 200_000
    moments = jax.jit(
        lambda moments: jax.lax.fori_loop(0, batches, lambda _, moments: moments.update_statistics(rows), moments)
    )(start)
    weight = 8 * batches / (initial_count + 8 * batches)
    assert moments.seen.to_numpy() == initial_count + 8 * batches
    assert moments.mean.value == pytest.approx(1 + 3 * weight, abs=3e-7)
    assert moments.variance.value == pytest.approx((1 - weight) * (1 + 9 * weight), abs=3e-7)
