"""The adapters together with the collectors."""

from typing import NamedTuple

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.wrappers import FlattenObservationWrapper, LogWrapper

from jaxpg.envs.registry import make_environment
from jaxpg.networks.actor_critic import Architecture
from jaxpg.networks.model import Model
from jaxpg.training.acting import Actor
from jaxpg.training.collectors import make_episode_collector, make_rollout_collector
from jaxpg.training.normalization import NormalizerState
from jaxpg.updaters.ppo import PPOSettings, make_rows, ppo
from tests.envs.probes import Counting, Probe
from tests.envs.stepping import KEY, run_steps


class Collected(NamedTuple):
    model: object
    params: object
    state: object
    batch: object
    statistics: object


def collect_batches(env, step_count, network="mlp", batch_count=1, make_collector=make_rollout_collector, env_count=3):
    """Collect `batch_count` batches, and return the last."""
    model = Model.of(Architecture(network, (8,)), env.spaces.sizes, env.spaces.head())
    collector = make_collector(Actor(env, model, env_count), step_count, NormalizerState(), 0.9)
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda x: 0.3 * rng.normal(size=x.shape).astype(x.dtype), jax.eval_shape(model.init, KEY))
    state, collect = jax.block_until_ready(jax.jit(collector.init)(KEY, params)), jax.jit(collector.collect)
    for index in range(batch_count):
        state, batch, statistics = collect(state, params, jax.random.key(index), index, 0.0)
    return Collected(model, params, state, *jax.device_get((batch, statistics)))


@pytest.fixture(scope="module")
def recurrent_rollout():
    return collect_batches(make_environment("MemoryChain-bsuite"), 16, "gru", batch_count=2)


@pytest.fixture(scope="module")
def continuous_rollout():
    return collect_batches(make_environment("Pendulum-v1"), 16, batch_count=2)


def test_rollout_of_a_host_environment_counts_whole_episodes():
    *_, batch, statistics = collect_batches(make_environment(Counting, check=False), 16)
    difference = batch.next_observation.actor - batch.observation.actor
    np.testing.assert_array_equal(difference, np.broadcast_to([1, 0], difference.shape))
    assert (statistics.episode_count, statistics.episode_sums) == (12, {"return": 48, "length": 48})


def test_episode_collector_excludes_padding_from_the_step_count():
    env = make_environment(Probe(lambda cue, time, action: (1, (cue == 1) & (time == 2)), limit=20, observes_time=True))
    *_, batch, statistics = collect_batches(env, 20, make_collector=make_episode_collector, env_count=32)
    cue = batch.observation.actor[0, :, 0] > 0
    assert 0 < cue.sum() < 32
    np.testing.assert_array_equal(batch.length, np.where(cue, 3, 20))
    np.testing.assert_array_equal(batch.terminated, cue)
    np.testing.assert_array_equal(batch.last_observation.actor[:, 1], batch.length)
    np.testing.assert_array_equal(batch.reward, batch.valid)
    assert statistics.step_count == batch.length.sum()


def test_recurrent_rollout_replays_to_the_acting_policy_across_resets(recurrent_rollout):
    model, params, _, batch, _ = recurrent_rollout
    done = batch.terminated | batch.truncated
    assert done[:-1].any() and np.abs(batch.memory[0]).max() > 0

    @jax.jit
    def step(hidden_state, observation, action, done):
        distribution, _, hidden_state = model.apply(params, observation, hidden_state)
        return jax.tree.map(lambda x: jnp.where(done[:, None], 0, x), hidden_state), distribution.log_prob(action)

    hidden_state, expected = batch.memory, []
    for time in range(16):
        row = jax.tree.map(lambda x, time=time: x[time], (batch.observation, batch.action, done))
        hidden_state, log_prob = step(hidden_state, *row)
        expected.append(log_prob)
    actual = jax.jit(lambda: model.unroll(params, batch.observation, batch.memory, done)[0].log_prob(batch.action))()
    np.testing.assert_allclose(np.exp(actual - np.stack(expected)), 1, atol=1e-6)
    updater = ppo(model, PPOSettings(lr=0.0, minibatches=3))
    metrics = jax.jit(lambda params, batch: updater.update(updater.init(params), batch, updater.draw(KEY, batch))[1])
    assert abs(metrics(params, batch)["kl"]) < 1e-7


@pytest.mark.parametrize("fixture_name", ["continuous_rollout", "recurrent_rollout"])
def test_rollout_log_prob_equals_the_updaters(fixture_name, request):
    model, params, _, batch, _ = request.getfixturevalue(fixture_name)
    get_log_prob = jax.jit(lambda params, batch: make_rows(model, PPOSettings(), params, batch).old_log_prob)
    actual, expected = get_log_prob(params, batch), get_log_prob(params, batch._replace(log_prob=None))
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_shortened_episode_is_truncated_and_not_terminated():
    time_step = run_steps(make_environment("Pendulum-v1", time_limit=100), 100).time_step
    assert time_step.truncated[-1].all() and not time_step.terminated.any()


def test_episode_collector_keeps_wrapper_state_between_batches():
    env = make_environment(LogWrapper(FlattenObservationWrapper(gymnax.make("Catch-bsuite")[0])), check=False)
    *_, state, batch, statistics = collect_batches(env, 9, batch_count=2, make_collector=make_episode_collector)
    assert env.spaces.actor[0].shape == (50,) and statistics.episode_count == 3
    assert batch.terminated.all()
    np.testing.assert_array_equal(state.env_carry.state.returned_episode_lengths, 9)


@pytest.mark.parametrize("name", [name for name in gymnax.registered_envs if "MNIST" not in name] + ["Blackjack-v1"])
def test_built_in_environment_traces_with_constant_types(name):
    """`python -m benchmarks.learning --every-env` trains on each."""
    env = make_environment(name)
    model = Model.of(Architecture("mlp", (4,)), env.spaces.sizes, env.spaces.head())
    collector = make_rollout_collector(Actor(env, model, 2), 3, NormalizerState.create(model.sizes, True, True), 0.9)
    params = jax.eval_shape(model.init, KEY)
    state = jax.eval_shape(collector.init, KEY, params)
    # gymnax's Swimmer broadcasts across ranks in its own step_env.
    with jax.numpy_rank_promotion("allow" if name == "Swimmer-misc" else "raise"):
        next_state, batch, _ = jax.eval_shape(collector.collect, state, params, KEY, 0, 0.0)
    assert jax.tree.map(lambda x: (x.shape, x.dtype), next_state) == jax.tree.map(lambda x: (x.shape, x.dtype), state)
    assert batch.observation.actor.shape == (3, 2, env.spaces.sizes.observation)
