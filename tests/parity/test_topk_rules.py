"""The corrected rules K1 to K10, and the estimators' limits in closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxpg.recommender.models.history import DROPOUT_SITE_COUNT, Events, HistoryModel
from jaxpg.recommender.models.topk import (
    LoggedWindows,
    TopKSettings,
    compute_returns,
    compute_topk_loss,
    compute_weights,
    make_topk_updater,
)

pytestmark = pytest.mark.usefixtures("float64")
POLICY, BEHAVIOUR = np.array([0.6, 0.3, 0.1]), np.array([0.2, 0.3, 0.5])


def make_batch(action, reward, propensity=None):
    shape = (1, len(action))
    first, no_context = np.ones(shape, bool), np.zeros((*shape, 0))
    events = Events(np.zeros(shape, int), np.zeros(shape), first, no_context, no_context.astype(int))
    propensity = None if propensity is None else np.array([propensity])
    return LoggedWindows(events, np.array([action]), np.array([reward], float), first, propensity, None, 0.0)


def make_bias_only_model(policy):
    """With a zero state and zero embeddings, neither has a gradient, and the logits are the item biases."""
    model = HistoryModel(len(policy), width=4, window=1)
    shapes = jax.eval_shape(model.init, jax.random.key(0))
    return model, jax.tree.map(lambda s: np.zeros(s.shape), shapes) | {"item_bias": np.log(policy)}


def make_no_dropout_draws(batch):
    return np.full((DROPOUT_SITE_COUNT, *batch.action.shape, 4), 255, np.uint8)


def compute_gradients(model, params, batch, **settings):
    def compute_loss(params):
        return compute_topk_loss(params, model, TopKSettings(**settings), batch, make_no_dropout_draws(batch))

    return jax.jit(jax.grad(compute_loss, has_aux=True))(params)


def compute_ascent_direction(batch, policy=POLICY, **settings):
    return -compute_gradients(*make_bias_only_model(policy), batch, **settings)[0]["item_bias"]


def train_params(batch, item_count, update_count, **settings):
    model, params = make_bias_only_model(np.full(item_count, 1 / item_count))
    updater = make_topk_updater(model, TopKSettings(**settings))

    def update_state(index, state):
        return updater.update(state, batch._replace(progress=index / update_count), make_no_dropout_draws(batch))[0]

    return jax.lax.fori_loop(0, update_count, update_state, updater.init(params)).params


def test_k1_loss_scores_logged_action_with_its_return():
    expected = (3 * (np.eye(3)[2] - POLICY) - (np.eye(3)[0] - POLICY)) / 2
    np.testing.assert_allclose(compute_ascent_direction(make_batch([2, 0], [3, -1]), estimator="basic"), expected)


def test_k2_importance_ratio_averages_one():
    action = np.repeat([0, 1, 2], [2, 3, 5])
    model, params = make_bias_only_model(POLICY)
    params["behaviour_bias"] = np.log(BEHAVIOUR)
    _, metrics = compute_gradients(model, params, make_batch(action, np.ones(10)), estimator="off-policy")
    assert metrics["mean_weight"] == pytest.approx(1)


def test_k3_weights_have_no_gradient():
    weight = 0.1 / 0.5 * 4 * 0.9**3
    np.testing.assert_allclose(
        compute_ascent_direction(make_batch([2], [1], [0.5]), slate_size=4), weight * (np.eye(3)[2] - POLICY)
    )


@pytest.mark.parametrize(("gamma", "expected"), [(0.5, [2, 2, 8]), (0.9, [2.8, 2, 11.2]), (0.0, [1, 2, 4])])
def test_k4_k5_returns_discount_one_users_rewards_past_window(gamma, expected):
    reward, last = jnp.array([[1.0], [2], [4], [8], [16]]), jnp.array([[False], [True], [False], [True], [False]])
    batch = make_batch([0], [0])._replace(action=np.zeros((3, 1), int), reward=reward, is_last=last)
    np.testing.assert_allclose(compute_returns(batch, gamma)[:, 0], expected)


def test_k6_updater_steps_on_first_call_with_one_row():
    bias = train_params(make_batch([1], [1], [0.5]), 3, update_count=1, lr=0.1)["item_bias"]
    np.testing.assert_allclose(bias - np.log(1 / 3), [-0.1, 0.1, -0.1], rtol=1e-6)


def test_k7_loss_uses_logged_reward_under_dropout():
    model, batch = HistoryModel(3, width=4, window=1), make_batch([0, 1], [2.5, 2.5])
    params, settings = model.init(jax.random.key(0)), TopKSettings("basic", dropout=0.5)
    loss = jax.jit(
        lambda key: compute_topk_loss(
            params, model, settings, batch, make_topk_updater(model, settings).draw(key, batch)
        )[1]
    )
    first, second = loss(jax.random.key(1)), loss(jax.random.key(2))
    assert first["log_prob"] != second["log_prob"]
    assert [-m["policy_loss"] / m["log_prob"] for m in (first, second)] == pytest.approx([2.5, 2.5])


def test_k8_behaviour_head_fits_logged_frequencies():
    params = train_params(make_batch(np.repeat([0, 1, 2], [5, 3, 2]), np.ones(10)), 3, update_count=500, lr=0.05)
    np.testing.assert_allclose(jax.nn.softmax(params["behaviour_bias"]), [0.5, 0.3, 0.2], atol=1e-4)


def test_k8_behaviour_head_sends_no_gradient_into_state():
    model = HistoryModel(3, width=4, window=1)
    params = model.init(jax.random.key(0)) | {"behaviour_embedding": np.eye(3, 4)}
    gradients, _ = compute_gradients(model, params, make_batch([0, 1], [0, 0]))
    nonzero_names = {
        name for name, gradient in gradients.items() if any(leaf.any() for leaf in jax.tree.leaves(gradient))
    }
    assert nonzero_names == {"behaviour_embedding", "behaviour_bias"}


def test_k9_weights_are_capped_after_exponent_and_log_probs_unclamped():
    settings = TopKSettings("off-policy", strength=0.5, cap=20)
    weights = compute_weights(jnp.zeros(2), jnp.log(jnp.array([0.01, 1e-300])), jnp.ones(2), settings)
    np.testing.assert_allclose(weights, [10, 20])
    np.testing.assert_allclose(
        compute_ascent_direction(make_batch([1], [1]), np.array([1, 1e-200]), estimator="basic"), [-1, 1]
    )


def test_weights_fully_correct_negative_returns_and_imitate_rows_without_propensity():
    log_prob, log_propensity = jnp.log(jnp.full(4, 0.01)), jnp.log(jnp.array([0.1, 0.1, jnp.nan, jnp.nan]))
    weights = compute_weights(
        log_prob, log_propensity, jnp.array([1, -1, 1, -1]), TopKSettings("off-policy", strength=0)
    )
    np.testing.assert_allclose(weights, [1, 0.1, 1, 0])


def test_k10_returns_are_unbounded():
    batch = make_batch([0], [0])._replace(reward=jnp.ones((3000, 1)), is_last=jnp.zeros((3000, 1), bool))
    assert compute_returns(batch, 0.99).item() == pytest.approx(100)


RANK = np.arange(1, 11)
TWO_GOOD = np.array([10, 9, *[1] * 8])


@pytest.mark.parametrize(
    ("rewards", "counts", "estimator", "limit"),
    [
        (RANK, 11 - RANK, "basic", RANK * (11 - RANK) / 220),
        (RANK, 11 - RANK, "off-policy", np.eye(10)[9]),
        (TWO_GOOD, np.ones(10, int), "off-policy", np.eye(10)[0]),
        (TWO_GOOD, np.ones(10, int), "top-k", np.array([10, 9, *[0] * 8]) / 19),
    ],
    ids=["uncorrected", "off-policy", "off-policy, two good items", "top-2"],
)
def test_estimators_converge_to_closed_form_limits(rewards, counts, estimator, limit):
    """The batch holds each item in the logging policy's exact proportion, so the gradient is exact."""
    action = np.repeat(np.arange(10), counts)
    batch = make_batch(action, rewards[action], counts[action] / counts.sum())
    params = train_params(batch, 10, update_count=5000, estimator=estimator, lr=0.1, slate_size=2, cap=np.inf)
    np.testing.assert_allclose(jax.nn.softmax(params["item_bias"]), limit, atol=2e-4)
