import functools

import jax
import numpy as np
import pytest
from scipy import stats

from jaxpg.maths.shuffle import sample_permutations

sample_jitted = jax.jit(sample_permutations, static_argnums=(1, 2))
# One size each for the sort, the Feistel network, and the Feistel network with cycle walking.
SIZES = [12, 128, 131]


@functools.cache
def sample_many(size):
    return np.asarray(sample_jitted(jax.random.key(0), 20_000, size))


@pytest.mark.parametrize("size", [1, 2, 127, 129, 257, 1000, 4096, 7919, 65_537, 1_000_003])
def test_sample_permutations_returns_permutations(size):
    rows = np.asarray(sample_jitted(jax.random.key(size), 2, size))
    np.testing.assert_array_equal(np.sort(rows), [np.arange(size)] * 2)
    assert size < 100 or (rows[0] == rows[1]).mean() < 0.1


@pytest.mark.parametrize("size", SIZES)
def test_sample_permutations_has_uniform_marginals(size):
    rows = sample_many(size)
    np.testing.assert_array_equal(np.sort(rows), np.broadcast_to(np.arange(size), rows.shape))
    counts = np.bincount((rows + size * np.arange(size)).ravel())
    # Each shuffle fills every row and column once, so the statistic is size/(size − 1) times a χ² on (size − 1)².
    statistic = stats.chisquare(counts).statistic * (size - 1) / size
    assert stats.chi2.sf(statistic, (size - 1) ** 2) > 1e-4


@pytest.mark.parametrize("gap", [1, 8, 11])
@pytest.mark.parametrize("size", SIZES)
def test_sample_permutations_has_uniform_pairs(size, gap):
    # Disjoint pairs from eight positions give every cell enough counts; gaps 1 and 8 differ in one half of the network.
    first = np.arange(0, size - gap, 16)
    rows = sample_many(size)
    counts = np.bincount((rows[:, first] * size + rows[:, first + gap]).ravel(), minlength=size**2)
    assert stats.chisquare(counts.reshape(size, size)[~np.eye(size, dtype=bool)]).pvalue > 1e-4


def test_sample_permutations_is_unchanged_by_vmap():
    keys = jax.random.split(jax.random.key(0), 3)
    batched = jax.jit(jax.vmap(lambda key: sample_permutations(key, 2, 129)))(keys)
    np.testing.assert_array_equal(batched, [sample_jitted(key, 2, 129) for key in keys])
