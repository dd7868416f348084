from functools import partial

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnax.environments import environment, spaces
from gymnax.wrappers.purerl import FlattenObservationWrapper, GymnaxWrapper, LogWrapper, StickyActionWrapper

from jaxpg.envs.fingerprint import are_fingerprints_equal
from jaxpg.envs.registry import make_environment
from jaxpg.errors import UserError
from tests.envs.stepping import KEY, run_steps


class Clock(environment.Environment):
    """Observes the time and rewards each step with 1. Truncates after 4 steps."""

    @property
    def default_params(self):
        return environment.EnvParams(max_steps_in_episode=4)

    def reset_env(self, key, params):
        return jnp.zeros(1), environment.EnvState(time=0)

    def step_env(self, key, state, action, params):
        state = state.replace(time=state.time + 1)
        return jnp.full(1, state.time, float), state, jnp.float32(1), jnp.bool_(False), {}

    def observation_space(self, params):
        return spaces.Box(-np.inf, np.inf, (1,))

    def action_space(self, params):
        return spaces.Discrete(2)


class ShiftObservation(GymnaxWrapper):
    """Adds 100, and leaves info["final_observation"] unchanged."""

    def reset(self, key, params=None):
        observation, state = self._env.reset(key, params)
        return observation + 100, state

    @partial(jax.jit, static_argnums=0)
    def step(self, key, state, action, params=None):
        observation, *results = self._env.step(key, state, action, params)
        return observation + 100, *results


class ShiftedClock(Clock):
    def reset(self, key, params=None):
        observation, state = super().reset(key, params)
        return observation + 100, state

    def step(self, key, state, action, params=None):
        observation, *results = super().step(key, state, action, params)
        return observation + 100, *results


class Stateful(GymnaxWrapper):
    """Applies `update(statistics, observation, reward, done) -> (statistics, observation, reward)` to each step."""

    def __init__(self, env, initial, update):
        super().__init__(env)
        self.initial, self.update = initial, update

    def reset(self, key, params=None):
        observation, state = self._env.reset(key, params)
        return observation, (state, self.initial)

    def step(self, key, state, action, params=None):
        observation, inner_state, reward, terminated, truncated, info = self._env.step(key, state[0], action, params)
        statistics, observation, reward = self.update(state[1], observation, reward, terminated | truncated)
        return observation, (inner_state, statistics), reward, terminated, truncated, info


class EarlyTruncation(GymnaxWrapper):
    def __init__(self, env, resets):
        super().__init__(env)
        self.resets = resets

    def step(self, key, state, action, params=None):
        observation, state, reward, terminated, _, info = self._env.step(key, state, action, params)
        truncated = state.time >= 3
        if self.resets:
            initial = self._env.reset(key, params)
            observation, state = jax.tree.map(partial(jnp.where, truncated), initial, (observation, state))
        return observation, state, reward, terminated, truncated, info


def count_steps(env):
    return Stateful(env, 0, lambda count, observation, reward, done: (count + 1, observation, reward))


@pytest.mark.parametrize(
    ("factory", "time_limit", "length"),
    [
        (lambda: ShiftObservation(Clock()), 0, 4),
        (lambda: LogWrapper(FlattenObservationWrapper(ShiftObservation(StickyActionWrapper(Clock(), 0.5)))), 3, 3),
        (ShiftedClock, 0, 4),
        (lambda: ShiftObservation(EarlyTruncation(Clock(), resets=True)), 0, 3),
        (lambda: ShiftObservation(EarlyTruncation(Clock(), resets=False)), 0, 3),
    ],
    ids=["wrapper", "nested and shortened", "subclass", "wrapper resets", "wrapper only truncates"],
)
def test_step_and_reset_passes_every_observation_through_the_wrapper(factory, time_limit, length):
    env = make_environment(factory, time_limit=time_limit, check=False)
    steps, times = run_steps(env, 9), np.arange(9) % length + 1
    assert env.keeps_state and steps.first_observation.actor == 100
    np.testing.assert_array_equal(steps.time_step.observation.actor.ravel(), 100 + times)
    np.testing.assert_array_equal(steps.next_observation.actor.ravel(), 100 + times % length)
    np.testing.assert_array_equal(steps.time_step.truncated.ravel(), times == length)


def test_final_observation_is_not_cleared_by_a_frame_stack():
    def add_previous_frame(previous, observation, reward, done):
        return observation, observation + 10 * jnp.where(done, observation, previous), reward

    steps = run_steps(make_environment(Stateful(Clock(), jnp.zeros(1), add_previous_frame)), 5)
    assert steps.time_step.observation.actor.ravel().tolist() == [1, 12, 23, 34, 1]
    assert steps.next_observation.actor.ravel().tolist() == [1, 12, 23, 0, 1]


@pytest.mark.parametrize("time_limit", [0, 2])
def test_wrapper_state_persists_across_episodes(time_limit):
    steps = run_steps(make_environment(count_steps(Clock()), time_limit=time_limit, check=False), 9)
    assert steps.state[1] == 9
    assert steps.time_step.truncated.sum() == 9 // (time_limit or 4)


def update_moments(moments, value):
    count, mean, square_sum = moments
    next_mean = mean + (value - mean) / (count + 1)
    moments = (count + 1, next_mean, square_sum + (value - mean) * (value - next_mean))
    return moments, (value - next_mean) / jnp.sqrt(moments[2] / moments[0] + 1e-8)


def normalize_observation(moments, observation, reward, done):
    return *update_moments(moments, observation), reward


def normalize_within_episode(moments, observation, reward, done):
    moments, observation = update_moments(moments, observation)
    return jax.tree.map(lambda value: value * ~done, moments), observation, reward


def scale_reward(mean_square, observation, reward, done):
    mean_square = 0.99 * mean_square + 0.01 * reward**2
    return mean_square, observation, reward / jnp.sqrt(mean_square)


def advance_curriculum(level, observation, reward, done):
    return jnp.minimum(level + (done & (reward > 0)), 3), observation + level, reward * (1 + level)


EMPTY_MOMENTS = (0.0, np.zeros(1, np.float32), np.zeros(1, np.float32))


@pytest.mark.parametrize(
    ("initial", "update", "message"),
    [(EMPTY_MOMENTS, normalize_observation, "observations with"), (1.0, scale_reward, "rewards with")],
)
def test_check_rejects_a_running_normalizer(initial, update, message):
    with pytest.raises(UserError, match=f"normalizes {message}.*--normalise-observations and --normalise-rewards"):
        make_environment(LogWrapper(Stateful(Clock(), initial, update)))


def test_check_accepts_state_that_is_no_running_normalizer():
    env = Stateful(Stateful(Clock(), EMPTY_MOMENTS, normalize_within_episode), 0, advance_curriculum)
    assert make_environment(LogWrapper(count_steps(env))).keeps_state


def test_check_rejects_a_wrapper_method_that_gymnax_never_calls():
    wrapper = type("RewardBonus", (GymnaxWrapper,), {"step_env": lambda self, *arguments: None})
    with pytest.raises(UserError, match="RewardBonus defines step_env but no step"):
        make_environment(wrapper(Clock()))


def test_check_rejects_a_wrapper_whose_final_observation_cannot_be_recovered():
    inner = ShiftedClock()
    names = ("reset", "step", "default_params", "observation_space", "action_space")
    with pytest.raises(UserError, match="final_observation"):
        make_environment(type("Opaque", (), {name: getattr(inner, name) for name in names})())


def test_check_rejects_a_wrapper_that_hides_the_truncation():
    class IgnoreTruncation(GymnaxWrapper):
        def step(self, key, state, action, params=None):
            *results, _, info = self._env.step(key, state, action, params)
            return *results, False, info

    with pytest.raises(UserError, match="IgnoreTruncation continues an episode"):
        make_environment(IgnoreTruncation(Clock()))


def test_state_may_hold_a_random_key():
    @struct.dataclass
    class KeyState(environment.EnvState):
        key: jax.Array

    class KeyClock(Clock):
        def reset_env(self, key, params):
            return jnp.zeros(1), KeyState(time=0, key=key)

    assert run_steps(make_environment(KeyClock), 9).state.time == 1


def test_max_episode_steps_changes_only_the_episode_length():
    whole, shortened = (
        run_steps(make_environment("DiscountingChain-bsuite", time_limit=limit), 100).time_step for limit in (0, 10)
    )
    np.testing.assert_array_equal(shortened.observation.actor[:10], whole.observation.actor[:10])
    assert np.flatnonzero(shortened.truncated).tolist() == list(range(9, 100, 10))
    # Only the task's own horizon is a termination.
    assert np.flatnonzero(whole.terminated).tolist() == np.flatnonzero(whole.truncated).tolist() == [99]
    assert not shortened.terminated.any()


def test_with_params_takes_traced_values():
    env = make_environment("Pendulum-v1")

    def compute_velocity(gravity):
        adapter = env.with_params({"g": gravity})
        return adapter.step(adapter.reset(KEY, 1)[0], jnp.zeros((1, 1)), KEY)[1].observation.actor[0, 2]

    velocities = jax.jit(jax.vmap(compute_velocity))(np.float32([0, 1, 2])).tolist()
    assert "g" in env.traceable_params and not env.keeps_state
    assert velocities[2] - velocities[1] == pytest.approx(velocities[1] - velocities[0], rel=1e-3) != 0


def test_fingerprint_separates_parameters_and_wrappers():
    env, params = gymnax.make("Pendulum-v1")
    sources = [env, (env, params.replace(g=10.00001)), (env, params.replace(g=30.0)), ShiftObservation(env)]
    first, *others = (make_environment(source, check=False).compute_fingerprint() for source in sources)
    assert [are_fingerprints_equal(first, other) for other in others] == [True, False, False]
