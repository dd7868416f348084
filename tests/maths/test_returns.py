import jax
import numpy as np
import pytest
from hypothesis import given

from jaxpg.maths.returns import compute_bootstrapped_returns, compute_gae, compute_td_targets, discounted_sums
from tests.maths.strategies import bool_arrays, float_arrays, seeded_settings, unit_floats

T, N = 7, 2
step_arrays = float_arrays(T, N)


@jax.jit
def compute_estimates(rewards, values, next_values, terminated, done, gamma, gae_lambda):
    targets = compute_td_targets(rewards, next_values, terminated, gamma)
    returns = compute_bootstrapped_returns(rewards, targets, done, gamma)
    return targets, returns, compute_gae(targets, values, done, gamma, gae_lambda)


def test_targets_returns_and_gae_match_known_values():
    # Two episodes of two steps: the first terminates, and the second is truncated where V = 8.
    rewards, values, next_values = np.float32([[1, 2, 3, 4], [1, 4, 2, 6], [4, 99, 6, 8]])
    terminated, done = np.bool_([[0, 1, 0, 0], [0, 1, 0, 1]])
    targets, returns, advantages = compute_estimates(rewards, values, next_values, terminated, done, 0.5, 0.5)
    assert targets.tolist() == [3, 2, 6, 8]
    assert returns.tolist() == [2, 2, 7, 8]
    assert advantages.tolist() == [1.5, -2, 4.5, 2]


@seeded_settings
@given(step_arrays, unit_floats)
def test_discounted_sums_match_definition_with_and_without_length(terms, gamma):
    terms[5:] = 0
    expected = [sum(gamma ** (k - t) * terms[k] for k in range(t, T)) for t in range(T)]
    for length in None, np.array([5, 3]):
        np.testing.assert_allclose(jax.jit(discounted_sums)(terms, gamma, length), expected, atol=2e-5)


@seeded_settings
@given(step_arrays, step_arrays, step_arrays, bool_arrays(T, N), bool_arrays(T, N), unit_floats)
def test_gae_interpolates_between_td_error_and_return(rewards, values, final_values, terminated, truncated, gamma):
    truncated[-1] = True
    done = terminated | truncated
    batch = rewards, values, np.where(done, final_values, np.roll(values, -1, 0)), terminated, done, gamma
    targets, returns, td_errors = compute_estimates(*batch, 0.0)
    np.testing.assert_allclose(td_errors, targets - values, atol=1e-5)
    np.testing.assert_allclose(compute_estimates(*batch, 1.0)[2], returns - values, atol=5e-5)


@seeded_settings
@given(float_arrays(3, T, N), float_arrays(3, T, N), bool_arrays(T, N), unit_floats)
def test_estimates_do_not_depend_on_later_episodes(batch, modified_batch, terminated, gamma):
    done = terminated | (np.arange(T) == 3)[:, None]
    modified_batch[:, :4] = batch[:, :4]
    first, second = (np.array(compute_estimates(*x, terminated, done, gamma, 0.9)) for x in (batch, modified_batch))
    np.testing.assert_array_equal(first[:, :4], second[:, :4])


def test_compute_gae_rejects_broadcasting():
    with pytest.raises(AssertionError):
        compute_gae(np.ones(3), np.ones((3, 1)), np.zeros(3, bool), 0.9, 0.9)
