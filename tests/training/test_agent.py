import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxpg
from tests.helpers import flatten_params, get_weights, make_small_config
from tests.support import ROUNDING, STATEFUL


@pytest.mark.parametrize(
    "settings",
    [STATEFUL, {"algo": "uaas"}, {"env": "Pendulum-v1", "network": "gru"}, {"algo": "ppo", "as_published": True}],
    ids=str,
)
def test_make_train_agrees_with_fit(settings):
    config = make_small_config(**settings, steps=512, seed=5)
    expected = jaxpg.fit(config)
    state, metrics = jax.jit(jaxpg.make_train(config))(jax.random.key(5))
    np.testing.assert_allclose(flatten_params(state.params), get_weights(expected), atol=ROUNDING, rtol=0)
    assert not metrics["diverged"].any()
    for name in set(expected.metrics) - {"run", "seed", "eval_return", "sampled_return"}:
        np.testing.assert_allclose(metrics[name], expected.metrics[name], 10 * ROUNDING, ROUNDING, err_msg=name)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_make_train_vmaps_and_shards_over_keys_and_hyperparameters(axis_type):
    config = make_small_config(steps=256)
    expected = jaxpg.fit(config.replace(seeds=2, sweep={"lr": [1e-3, 1e-2], "gravity": [30.0]}))
    keys = jax.vmap(jax.random.key)(jnp.array([0, 1, 0, 1]))
    hyperparameters = {"lr": jnp.array([1e-3, 1e-3, 1e-2, 1e-2]), "gravity": jnp.full(4, 30.0)}
    mesh = jax.make_mesh((2,), ("runs",), (axis_type,), devices=jax.devices("cpu"))
    arguments = jax.device_put((keys, hyperparameters), NamedSharding(mesh, PartitionSpec("runs")))
    with jax.set_mesh(mesh):
        states, metrics = jax.jit(jax.vmap(jaxpg.make_train(config)))(*arguments)
    assert metrics["return"].shape == (4, 1)
    for run in range(4):
        actual = flatten_params(jax.tree.map(lambda x, run=run: np.asarray(x)[run], states.params))
        np.testing.assert_allclose(actual, get_weights(expected, run), atol=ROUNDING, rtol=0)


def test_train_step_scans_to_the_same_state_as_fit():
    config = make_small_config(steps=256)
    agent = jaxpg.make_agent(config)
    state = jax.jit(agent.init_state)(jax.random.key(0))
    state, metrics = jax.jit(lambda x: jax.lax.scan(lambda x, _: agent.train_step(x), x, length=4))(state)
    assert metrics["step"].tolist() == [64, 128, 192, 256]
    np.testing.assert_allclose(flatten_params(state.params), get_weights(jaxpg.fit(config)), atol=ROUNDING, rtol=0)


@pytest.mark.parametrize("network", ["mlp", "gru"])
def test_select_action_matches_the_policy_that_fit_returns(network):
    config = make_small_config(env="Pendulum-v1", network=network, steps=64)
    agent, policy = jaxpg.make_agent(config), jaxpg.fit(config).policy(checkpoint="last")
    state = jax.jit(lambda key: agent.train_step(agent.init_state(key))[0])(jax.random.key(0))
    observations, select_action = np.random.default_rng(0).normal(size=(2, 5, 3)), jax.jit(agent.select_action)
    expected_action, expected_state = policy.step(observations, None)
    if network == "gru":
        action, hidden_state = select_action(state, observations)
        expected_second_action = policy.step(observations, expected_state)[0]
        np.testing.assert_allclose(
            select_action(state, observations, None, hidden_state)[0], expected_second_action, atol=1e-5
        )
    else:
        action = select_action(state, observations)
        sample = select_action(state, observations[0, 0], jax.random.key(1))
        assert sample.shape == (1,) and abs(sample[0]) <= 2 and sample[0] != action[0, 0, 0]
    np.testing.assert_allclose(action, expected_action, atol=1e-5)


def test_evaluate_policy_uses_each_runs_environment_parameters():
    agent = jaxpg.make_agent(make_small_config())

    def evaluate_untrained(threshold):
        state = agent.init_state(jax.random.key(0), {"theta_threshold_radians": threshold})
        return jaxpg.evaluate_policy(agent, state, jax.random.key(1), 6)

    returns = jax.jit(jax.vmap(evaluate_untrained))(jnp.array([0.0, 0.2]))
    assert returns.shape == (2, 6) and (returns[0] <= 1).all() and (returns[1] > 5).all()


@pytest.mark.parametrize(
    ("hyperparameters", "message"),
    [({"lrr": 1.0}, "Did you mean 'lr'"), ({"epochs": 2}, "set it in the Config"), ({"lr": np.ones(2)}, "use vmap")],
)
def test_init_state_rejects_an_invalid_hyperparameter(hyperparameters, message):
    with pytest.raises(jaxpg.UserError, match=message):
        jaxpg.make_agent(make_small_config()).init_state(jax.random.key(0), hyperparameters)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"env": "gymnasium:CartPole-v1"}, "Learner"), ({"sweep": {"lr": [1, 2]}}, "vmap"), ({"algo": "topk"}, "log")],
)
def test_make_agent_rejects_what_cannot_be_a_pure_function(settings, message):
    with pytest.raises(jaxpg.UserError, match=message):
        jaxpg.make_agent(jaxpg.Config(**settings))
