import jax
import numpy as np
import pytest
from hypothesis import given

from jaxpg.maths import losses
from jaxpg.maths.optimisers import anneal_linearly, apply_adam, clip_by_norm, init_adam
from tests.maths.strategies import float_arrays, seeded_settings, unit_floats


def test_clipped_surrogate_loss_matches_known_values():
    ratios, advantages = np.float32([[1.5, 1.5, 0.5, 0.5, 1], [2, -2, 2, -2, 2]])
    assert losses.clipped_surrogate_loss(ratios, advantages, 0.25).tolist() == [-2.5, 3, -1, 1.5, -2]
    gradients = jax.jit(jax.grad(lambda x: losses.clipped_surrogate_loss(x, advantages, 0.25).sum()))(ratios)
    assert gradients.tolist() == [0, 2, -2, 0, -2]


@seeded_settings
@given(float_arrays(6, limit=2), float_arrays(6), unit_floats)
def test_clipped_surrogate_loss_matches_definition(log_ratios, advantages, clip):
    ratios = np.exp(log_ratios)
    expected = -np.minimum(ratios * advantages, ratios.clip(1 - clip, 1 + clip) * advantages)
    np.testing.assert_allclose(jax.jit(losses.clipped_surrogate_loss)(ratios, advantages, clip), expected, atol=1e-5)


def test_clipped_squared_error_takes_the_larger_error():
    # The old value is 0 and the target 4. The new values are unclipped, clipped to 1, and clipped to −1.
    values, old, targets = np.float32([[0.5, 3, -3], [0, 0, 0], [4, 4, 4]])
    assert losses.clipped_squared_error(values, old, targets, 1.0).tolist() == [12.25, 9, 49]


def test_score_function_loss_stops_gradient_of_weights():
    assert jax.grad(losses.score_function_loss, (0, 1))(-2.0, 3.0) == (-3, 0)


def test_approximate_kl_is_positive_and_unbiased():
    old, new = np.float32([[0.5, 0.3, 0.2], [0.1, 0.6, 0.3]])
    estimates = np.asarray(losses.approximate_kl(np.log(new / old)))
    assert (estimates > 0).all()
    assert old @ estimates == pytest.approx(old @ np.log(old / new), rel=1e-5)


@pytest.mark.parametrize(
    "loss",
    [
        losses.score_function_loss,
        losses.squared_error,
        lambda a, b: losses.clipped_surrogate_loss(a, b, 0.2),
        lambda a, b: losses.clipped_squared_error(a, a, b, 0.2),
    ],
)
def test_losses_reject_broadcasting(loss):
    with pytest.raises(AssertionError):
        loss(np.ones((3, 1)), np.ones(3))


def test_clip_by_norm_uses_pytorch_epsilon(float64):
    clipped, norm = clip_by_norm([np.array([0.3]), np.array([0.4])], 0.5)
    assert norm == pytest.approx(0.5, abs=1e-15)
    assert np.hypot(*clipped) == pytest.approx(0.499999, abs=1e-11)


def test_apply_adam_first_step_has_size_lr():
    params = np.zeros(3, np.float32)
    updated_params, _, _ = jax.jit(apply_adam)(params, init_adam(params), np.float32([100, -0.01, 0]), 0.1)
    np.testing.assert_allclose(updated_params, [-0.1, 0.1, 0], rtol=1e-4)


def test_anneal_linearly_matches_known_values():
    assert anneal_linearly(8.0, 0.25, np.float32([0, 0.5, 1])).tolist() == [8, 5, 2]
