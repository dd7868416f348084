"""Training on probe environments converges to the analytical values and actions."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnasium import spaces
from gymnax.environments import environment

import jaxpg
from jaxpg.networks.model import Observation
from tests.envs.probes import Doors, Probe

CUES = np.float32([[-1, 0], [1, 0]])
CONSTANT_REWARD, DELAYED_REWARD, FOLLOW_CUE = range(3)
# The algorithm, the action space, the optimal action for each cue, and finite_horizon.
SETUPS = {
    "reinforce": ("reinforce", spaces.Discrete(3, start=-1), [-1, 1], False),
    "uaas": ("uaas", spaces.Discrete(2), [0, 1], False),
    "baseline": ("baseline", spaces.MultiBinary(2), [[0, 1], [1, 0]], False),
    "ppo": ("ppo", spaces.MultiDiscrete([2, 3], start=[0, 5]), [[0, 7], [1, 5]], False),
    "ppo, finite horizon": (
        "ppo",
        spaces.Box(np.float32([10, -1]), np.float32([20, 1])),
        [[12, 0.5], [17, -0.5]],
        True,
    ),
}


def fit_probe(env, algo="ppo", **settings):
    budget = {"rollout_steps": 32, "minibatches": 2, "steps": 40_000} if algo == "ppo" else {"steps": 60_000}
    common = {"preset": False, "hidden": (16,), "num_envs": 8, "lr": 1e-2, "lr_end": 0, "gamma": 0.9, "eval_every": 0}
    return jaxpg.fit(jaxpg.Config(env=env, algo=algo, **common | budget | settings))


@struct.dataclass
class TaskParams(environment.EnvParams):
    task: int = 0


class MultiTaskProbe(Probe):
    """Three tasks, selected by a traced parameter so that one compiled program trains on all of them."""

    def __init__(self, actions, optimal_actions, limit):
        super().__init__(None, limit, observes_time=True, actions=actions)
        self.optimal_actions = np.array(optimal_actions)

    @property
    def default_params(self):
        return TaskParams(max_steps_in_episode=self.limit)

    def step_env(self, key, state, action, params):
        error = jnp.abs((action - jnp.array(self.optimal_actions)[state.cue]) / get_range(self.actions)).sum()
        is_second_step = state.time == 1
        reward = jnp.array([1.0, (2 * state.cue - 1) * is_second_step, -error])[params.task]
        terminated = jnp.array([False, is_second_step, True])[params.task]
        state = state.replace(time=state.time + 1)
        # The long constant task hides the time, so that its value does not depend on the time limit.
        hides_time = (params.task == CONSTANT_REWARD) & (self.limit > 2)
        return self.get_observation(state).at[1].multiply(1 - hides_time), state, reward, terminated, {}


def get_range(actions):
    return actions.high - actions.low if isinstance(actions, spaces.Box) else 1


@cache
def fit_tasks(name):
    algo, actions, optimal_actions, finite_horizon = SETUPS[name]
    env = MultiTaskProbe(actions, optimal_actions, limit=2 if finite_horizon else 8)
    settings = {"finite_horizon": True} if finite_horizon else {}
    return fit_probe(env, algo, sweep={"task": [CONSTANT_REWARD, DELAYED_REWARD, FOLLOW_CUE]}, **settings)


def compute_values(policy, observations):
    return jax.jit(policy.model.apply)(policy.params, Observation(np.float32(observations)))[1]


@pytest.mark.parametrize("name", ["ppo", "baseline", "uaas"])
def test_value_bootstraps_after_a_truncation(name):
    result = fit_tasks(name)
    np.testing.assert_allclose(compute_values(result.policy(CONSTANT_REWARD), CUES), 1 / (1 - 0.9), rtol=0.02)
    assert result.runs[CONSTANT_REWARD]["eval_return"] == 8
    np.testing.assert_array_equal(result.metrics["return"][result.metrics["run"] == CONSTANT_REWARD], 8)


def test_value_does_not_bootstrap_with_finite_horizon():
    policy = fit_tasks("ppo, finite horizon").policy(CONSTANT_REWARD)
    np.testing.assert_allclose(compute_values(policy, [[1, 0], [1, 1]]), [1.9, 1], atol=0.03)


@pytest.mark.parametrize("name", ["ppo", "baseline"])
def test_value_discounts_a_delayed_reward_within_its_episode(name):
    actual = compute_values(fit_tasks(name).policy(DELAYED_REWARD), [[-1, 0], [1, 0], [-1, 1], [1, 1]])
    np.testing.assert_allclose(actual, [-0.9, 0.9, -1, 1], atol=0.03)


@pytest.mark.parametrize("name", ["reinforce", "ppo", "baseline", "ppo, finite horizon"])
def test_policy_learns_the_optimal_action_in_each_space(name):
    _, actions, expected, _ = SETUPS[name]
    policy = fit_tasks(name).policy(FOLLOW_CUE)
    np.testing.assert_allclose((policy.act(CUES) - expected) / get_range(actions), 0, atol=0.03)
    assert all(actions.contains(policy.act(CUES[0], greedy=False)) for _ in range(20))


def test_gru_solves_memory_chain_and_mlp_does_not(optimized):
    def fit_network(network):
        return jaxpg.fit(
            jaxpg.Config(env="MemoryChain-bsuite", network=network, hidden=(16, 16), steps=60_000, eval_every=0)
        )

    assert fit_network("gru").runs[0]["eval_return"] == 1
    assert abs(fit_network("mlp").evaluate(2000).mean()) < 0.1


@pytest.mark.parametrize("algo", ["ppo", "baseline"])
def test_gru_trains_with_masks_and_critic_keys(algo, optimized):
    """Doors raises if a masked action is selected."""
    result = fit_probe(Doors, algo, network="gru", critic_keys=["answer"], normalise_observations=True, steps=8000)
    assert result.runs[0]["eval_return"] == 1
    policy, env = result.policy(), Doors()
    for seed in range(10):
        (observation, _), state = env.reset(seed=seed), policy.initial_state()
        for _ in range(2):
            del observation["answer"]
            action, state = policy.step(observation, state)
            observation, reward, *_ = env.step(action)
        assert reward == 1


def test_actor_is_independent_of_critic_keys():
    result = fit_probe(Doors, critic_keys=["answer"], normalise_observations=True, steps=8000)
    assert 0.4 < result.evaluate(500).mean() < 0.6
    policy = result.policy()
    observation = Observation(jnp.zeros((2, policy.model.sizes.observation)), jnp.eye(2))
    distribution, value, _ = policy.model.apply(policy.params, observation)
    np.testing.assert_array_equal(distribution.logits[0], distribution.logits[1])
    assert value[0] != value[1]
