"""Copies of the user's object, shared simulators, and running normalizers."""

import threading
from contextlib import closing

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.utils import EzPickle
from gymnasium.wrappers.utils import RunningMeanStd

from jaxpg.envs.host.copying import copy_environment
from jaxpg.envs.registry import make_environment
from jaxpg.errors import UserError
from tests.envs.probes import Counting, Doors


def make_cartpole():
    return gymnasium.make("CartPole-v1")


class Rebuilt(Counting, EzPickle):
    def __init__(self):
        EzPickle.__init__(self)
        self.physics = {"gravity": -9.81}


class Delegate(gymnasium.Env):
    """Wraps `get_inner()` without being a gymnasium.Wrapper."""

    def __init__(self, get_inner, passes_seed=True):
        self.get_inner, self.passes_seed = get_inner, passes_seed
        self.observation_space, self.action_space = get_inner().observation_space, get_inner().action_space

    def reset(self, *, seed=None, options=None):
        return self.get_inner().reset(seed=seed if self.passes_seed else None)

    def step(self, action):
        return self.get_inner().step(action)


def test_copy_environment_keeps_modifications_of_an_ezpickle_object():
    env = wrappers.TimeLimit(Rebuilt(), 5)
    env.unwrapped.physics["gravity"] = -1.62
    physics = copy_environment(env).unwrapped.physics
    assert physics == {"gravity": -1.62} and physics is not env.unwrapped.physics


def test_copy_environment_reproduces_a_modified_mujoco_model():
    pytest.importorskip("mujoco")
    pytest.importorskip("imageio")
    with closing(gymnasium.make("InvertedPendulum-v5")) as env:
        env.unwrapped.model.opt.gravity[2] = -1.62
        trajectories = []
        for simulator in (copy_environment(env), env):
            assert env.unwrapped.data.time == 0
            simulator.reset(seed=0)
            trajectories.append([simulator.step(np.float32([0.1]))[0] for _ in range(5)])
    np.testing.assert_array_equal(*trajectories)


def test_copy_environment_rebinds_functions_that_refer_to_the_original():
    base = Counting()
    namespace = {"base": base}
    functions = [lambda _: base.time, lambda _, env=base: env.time, eval("lambda _: base.time", namespace)]
    for function in functions:
        env = copy_environment(wrappers.TransformReward(base, function))
        env.reset()
        assert [env.step(0)[1] for _ in range(2)] == [1, 2]
    assert namespace["base"] is base and not hasattr(base, "time")


def test_make_environment_rejects_an_object_that_cannot_be_copied():
    env = Rebuilt()
    env.lock = threading.Lock()
    with pytest.raises(UserError, match=r"Rebuilt object cannot be copied.*Pass a factory"):
        make_environment(env)


@pytest.mark.filterwarnings("ignore:builtin type .* has no __module__ attribute:DeprecationWarning")
def test_make_environment_takes_box2d_by_name_but_not_as_an_object():
    pytest.importorskip("Box2D")
    assert make_environment("gymnasium:LunarLander-v3").time_limit == 1000
    with pytest.raises(UserError, match="Pass a factory"):
        make_environment(gymnasium.make("LunarLander-v3"))


def delegate_by_attribute(shared):
    env = Delegate(lambda: shared, passes_seed=False)
    env.inner = shared
    return env


@pytest.mark.parametrize(
    "wrap",
    [lambda env: env, wrappers.RecordEpisodeStatistics, lambda env: Delegate(lambda: env), delegate_by_attribute],
    ids=["itself", "wrapper", "closure", "unseeded attribute"],
)
def test_check_rejects_a_shared_simulator_and_leaves_it_open(wrap):
    shared = make_cartpole()
    shared.close = lambda: pytest.fail("The user's object was closed.")
    with pytest.raises(UserError, match="share one simulator"):
        make_environment(lambda: wrap(shared))


class GlobalRandomWalk(Counting):
    def __init__(self, template, instances, seeds_generator):
        self.template, self.instances, self.seeds_generator = template, instances, seeds_generator
        instances.append(self)

    def reset(self, *, seed=None, options=None):
        if self.seeds_generator:
            np.random.seed(seed)
        return np.zeros(2), {}

    def step(self, action):
        return np.random.random(2), 0.0, False, False, {}


@pytest.mark.parametrize("seeds_generator", [True, False])
def test_check_accepts_instances_that_share_only_data_and_a_global_generator(seeds_generator):
    template, instances = make_cartpole(), []
    assert make_environment(lambda: GlobalRandomWalk(template, instances, seeds_generator)).on_host


class ExponentialNormalizer:
    def __init__(self, center=True, scale=True):
        self.center, self.scale, self.moments = center, scale, (0.0, 1.0)

    def __call__(self, value):
        first, second = self.moments
        first = 0.99 * first + 0.01 * value * self.center
        self.moments = (first, 0.99 * second + 0.01 * (value - first) ** 2)
        return (value - first) / (np.sqrt(self.moments[1]) if self.scale else 1)


class RangeNormalizer(gymnasium.ObservationWrapper):
    low, high = -1e-3, 1e-3

    def observation(self, observation):
        self.low, self.high = np.minimum(self.low, observation), np.maximum(self.high, observation)
        return (observation - self.low) / (self.high - self.low)


class SelfNormalizing(Counting):
    def __init__(self):
        self.statistics = RunningMeanStd(shape=(2,))

    def step(self, action):
        observation, *results = super().step(action)
        self.statistics.update(observation[None])
        return observation / np.sqrt(self.statistics.var + 1e-8), *results


def transform_observation(function, env=None):
    return wrappers.TransformObservation(env or make_cartpole(), function, None)


SHARED_NORMALIZER = ExponentialNormalizer()


def normalize_dict_observation():
    normalize = ExponentialNormalizer()
    return transform_observation(lambda value: value | {"noise": normalize(value["noise"])}, Doors())


@pytest.mark.parametrize(
    ("factory", "quantity"),
    [
        (lambda: wrappers.NormalizeObservation(Counting()), "observations"),
        (lambda: wrappers.TimeLimit(wrappers.NormalizeReward(make_cartpole()), 9), "rewards"),
        (lambda: transform_observation(ExponentialNormalizer()), "observations"),
        (lambda: transform_observation(ExponentialNormalizer(scale=False)), "observations"),
        (lambda: transform_observation(SHARED_NORMALIZER), "observations"),
        (lambda: wrappers.TransformReward(Doors(), ExponentialNormalizer(center=False)), "rewards"),
        (lambda: wrappers.FrameStackObservation(RangeNormalizer(make_cartpole()), 3), "observations"),
        (normalize_dict_observation, "observations"),
        (SelfNormalizing, "observations"),
    ],
)
def test_check_rejects_a_running_normalizer(factory, quantity):
    with pytest.raises(UserError, match=f"normalizes {quantity} with.*--normalise-{quantity}"):
        make_environment(factory)


class Curriculum(gymnasium.Wrapper):
    """Raises the reward's weight after good episodes, and observes a step budget and the last episode's return."""

    observation_space = spaces.Box(-np.inf, np.inf, (6,))
    level, budget, episode_return, last_return = 1, 1e6, 0.0, 0.0

    def reset(self, **arguments):
        self.level += self.episode_return > 5
        self.episode_return, self.last_return = 0.0, self.episode_return
        observation, info = self.env.reset(**arguments)
        return np.append(observation, [self.budget, self.last_return]), info

    def step(self, action):
        observation, reward, *results = self.env.step(action)
        self.budget, self.episode_return = self.budget - 1, self.episode_return + reward
        return np.append(observation, [self.budget, self.last_return]), reward / self.level, *results


class DriftingNoise(Counting):
    noise_std = 1.0

    def step(self, action):
        self.noise_std *= 0.99
        observation, *results = super().step(action)
        return observation + self.noise_std * self.np_random.normal(size=2), *results


def freeze_normalizer():
    env = wrappers.NormalizeObservation(make_cartpole())
    env.update_running_mean = False
    return env


@pytest.mark.parametrize(
    "factory",
    [
        lambda: wrappers.RecordEpisodeStatistics(wrappers.FrameStackObservation(make_cartpole(), 4)),
        lambda: transform_observation(lambda value, rng=np.random.default_rng(0): value + rng.normal(size=4)),  # noqa: B008
        lambda: transform_observation(lambda value, rng=np.random.default_rng(0): value * (rng.random() < 0.3)),  # noqa: B008
        lambda: transform_observation(lambda value: value / np.linalg.norm(value)),
        lambda: Curriculum(make_cartpole()),
        DriftingNoise,
        freeze_normalizer,
    ],
    ids=["frame stack", "noise", "dropout", "unit norm", "curriculum", "noise schedule", "frozen statistics"],
)
def test_check_accepts_state_that_is_no_running_normalizer(factory):
    assert make_environment(factory).on_host


def test_check_sends_no_extreme_value_to_a_logging_wrapper():
    rewards = []
    make_environment(lambda: wrappers.TransformReward(make_cartpole(), lambda reward: rewards.append(reward) or reward))
    assert set(np.abs(rewards)) == {1}
