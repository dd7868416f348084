from contextlib import closing

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces, wrappers

from jaxpg.envs.fingerprint import are_fingerprints_equal
from jaxpg.envs.protocol import MAX_EPISODE_STEPS
from jaxpg.envs.registry import make_environment
from jaxpg.errors import UserError
from tests.envs.probes import Counting, Doors
from tests.envs.stepping import KEY, run_steps


class Scripted(gymnasium.Env):
    """Never ends. `results` maps a step's number to an exception, or to replacements for its results."""

    observation_space = spaces.Box(0, 1, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, results=None, instances=None):
        self.results, self.close_count, self.step_count = results or {}, 0, 0
        if instances is not None:
            instances.append(self)

    def reset(self, *, seed=None, options=None):
        return np.ones(2, np.float32), {}

    def step(self, action):
        self.step_count += 1
        changes = self.results.get(self.step_count, {})
        if isinstance(changes, BaseException):
            raise changes
        results = {"observation": np.ones(2, np.float32), "reward": 1.0, "terminated": False, "truncated": False}
        return *(results | changes).values(), {}

    def close(self):
        self.close_count += 1


def test_step_and_reset_never_joins_two_episodes():
    steps = run_steps(make_environment(Counting, check=False), 16, count=3)
    observation = np.concatenate([steps.first_observation.actor[None], steps.next_observation.actor[:-1]])
    final = steps.time_step.observation.actor
    np.testing.assert_array_equal(final - observation, np.broadcast_to([1, 0], final.shape))
    np.testing.assert_array_equal(observation[:, 0, 0], [0, 1, 2, 0, 1, 2, 3, 4] * 2)
    np.testing.assert_array_equal(steps.time_step.terminated, (final[..., 0] == 3) & (final[..., 1] % 2 == 0))
    np.testing.assert_array_equal(steps.time_step.truncated, final[..., 0] == 5)


def test_step_leaves_a_finished_simulator_alone():
    env = make_environment(Counting)
    state, _ = env.reset(KEY, 1)
    times = [env.step(state, jnp.zeros(1, int), KEY)[1].observation.actor.item(0) for _ in range(5)]
    env.raise_pending_error()
    assert times == [1, 2, 3, 3, 3]


def test_time_limit_defaults_to_max_episode_steps():
    env = make_environment(Scripted)
    assert (env.time_limit, env.has_time_limit) == (MAX_EPISODE_STEPS, False) == (100_000, False)
    env = make_environment(lambda: Scripted({12_000: {"reward": 100.0, "terminated": True}}))
    time_step = run_steps(env, 12_000).time_step
    assert not time_step.truncated.any() and time_step.terminated[-1] and time_step.reward[-1] == 100


@pytest.mark.parametrize(("own", "requested", "expected"), [(None, 3, 3), (4, 0, 4), (4, 3, 3), (4, 5, 4)])
def test_time_limit_is_the_shorter_of_own_and_requested(own, requested, expected):
    env = make_environment(wrappers.TimeLimit(Scripted(), own) if own else Scripted, time_limit=requested)
    assert (env.time_limit, env.has_time_limit) == (expected, True)
    assert np.flatnonzero(run_steps(env, 9).time_step.truncated).tolist() == list(range(expected - 1, 9, expected))


def test_time_limit_follows_the_users_modifications():
    env = gymnasium.make("CartPole-v1")
    assert env.spec.max_episode_steps == 500
    env._max_episode_steps = 1000
    assert make_environment(env).time_limit == 1000
    assert not make_environment(env.unwrapped).has_time_limit


def test_time_limit_that_a_wrapper_hides_is_an_error():
    class IgnoreTruncation(gymnasium.Wrapper):
        def step(self, action):
            return *self.env.step(action)[:3], False, {}

    env = make_environment(IgnoreTruncation(wrappers.TimeLimit(Scripted(), 4)))
    run_steps(env, 9)
    with pytest.raises(UserError, match="continued past max_episode_steps=4"):
        env.raise_pending_error()


@pytest.mark.parametrize("error", [RuntimeError("simulator failed"), KeyboardInterrupt()])
def test_raise_pending_error_raises_the_users_exception_once(error):
    instances = []
    env = make_environment(lambda: Scripted({3: error}, instances), check=False)
    time_step = run_steps(env, 9).time_step
    assert time_step.reward.ravel().tolist() == [1] * 2 + [0] * 7
    assert time_step.terminated.ravel().tolist() == [False] * 2 + [True] * 7
    assert instances[-1].step_count == 3
    with pytest.raises(type(error)) as raised:
        env.raise_pending_error()
    assert raised.value is error
    assert run_steps(env, 9).time_step.reward.all()
    env.raise_pending_error()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"observation": np.float32([0, np.nan])}, r"observation\[1\] = nan"),
        ({"observation": np.array([1e300, 0])}, r"observation\[0\] = 1e\+300"),
        ({"observation": None}, "observation = None"),
        ({"observation": np.zeros((1, 2))}, r"an observation of shape \(1, 2\)"),
        ({"reward": None}, "a reward of None"),
        ({"reward": -np.inf}, r"a non-finite reward \(-inf\)"),
        ({"reward": np.ones(2)}, r"a reward of shape \(2,\)"),
        ({"terminated": None}, "a terminated of None"),
    ],
)
def test_raise_pending_error_names_an_invalid_value(changes, message):
    env = make_environment(lambda: Scripted({1: changes}), check=False)
    state, _ = env.reset(KEY, 2)
    _, time_step = env.step(state, jnp.zeros(2, int), KEY)
    assert time_step.terminated.all() and not time_step.observation.actor.any()
    with pytest.raises(UserError, match=f"step returned {message}"):
        env.raise_pending_error()


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"action_mask": np.zeros(4)}, "no legal action"), ({"cue": 2}, r"observation\['cue'\] = 2.0, which is outside")],
)
def test_raise_pending_error_names_an_invalid_reset(changes, message):
    env = make_environment(wrappers.TransformObservation(Doors(), lambda value: value | changes, None), check=False)
    jax.block_until_ready(env.reset(KEY, 2))
    with pytest.raises(UserError, match=f"reset returned .*{message}"):
        env.raise_pending_error()


def test_non_finite_action_is_not_attributed_to_the_environment():
    with closing(make_environment("gymnasium:Pendulum-v1")) as env:
        assert np.isnan(run_steps(env, 2, action=np.nan).time_step.reward).all()
        env.raise_pending_error()


def test_integer_observations_may_have_a_wider_dtype():
    space = spaces.Box(0, 255, (2,), np.uint8)
    env = make_environment(wrappers.TransformObservation(Scripted(), lambda _: np.int64([51, 255]), space))
    np.testing.assert_allclose(run_steps(env, 1).next_observation.actor.ravel(), [0.2, 1], rtol=1e-6)


def test_close_closes_each_simulator_once():
    instances = []
    env = make_environment(lambda: Scripted(instances=instances))
    env.compute_fingerprint()
    assert all(instance.close_count == 1 for instance in instances)
    for count in (3, 3, 2):
        jax.block_until_ready(env.reset(KEY, count))
        assert sum(not instance.close_count for instance in instances) == count
    assert len(instances) == 2 + 2 + 3 + 2
    env.close()
    env.close()
    assert all(instance.close_count == 1 for instance in instances)
    assert run_steps(env, 1).time_step.reward == 1


@pytest.mark.parametrize("options", [{}, {"params": {"unknown": 1}}, {"critic_keys": ["unknown"]}])
def test_make_environment_closes_simulators_after_an_error(options):
    instances = []
    with pytest.raises(UserError):
        make_environment(lambda: Scripted({1: {"reward": None}}, instances), **options)
    assert instances and all(instance.close_count == 1 for instance in instances)


def test_users_object_is_never_stepped_or_closed():
    original = Scripted()
    with closing(make_environment(original)) as env:
        assert run_steps(env, 1).time_step.reward == 1
    assert (original.step_count, original.close_count) == (0, 0)


def test_fingerprint_separates_dynamics_and_time_limits():
    variants = [{}, {"g": 10.00001}, {"g": 30.0}, {"g": 9.81}, {"max_episode_steps": 100}]
    first, *others = (make_environment("gymnasium:Pendulum-v1", params).compute_fingerprint() for params in variants)
    assert [are_fingerprints_equal(first, other) for other in others] == [True, False, False, False]


@pytest.mark.parametrize("draw", [np.random.default_rng(0).random, lambda: np.random.random() < 1e-9])
def test_fingerprint_is_none_for_unseeded_randomness(draw):
    env = make_environment(lambda: wrappers.TransformReward(Scripted(), lambda reward: reward + draw()))
    assert env.compute_fingerprint() is None
