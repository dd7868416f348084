"""Checks of a Gymnasium environment before training: its return values, and the independence of its instances."""

import itertools
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import gymnasium
import numpy as np

from jaxpg.envs.fingerprint import Trajectory, make_action_scores, select_action
from jaxpg.envs.host.copying import list_layers, walk_objects
from jaxpg.envs.spaces import RawObservation, Spaces
from jaxpg.envs.validation import check_observation, check_step, wrap_environment_errors
from jaxpg.errors import UserError

# The steps of one instance before which the other is used. The first covers episodes of one step.
INTERLEAVED_STEPS = (0, 2)
# Unseeded randomness also changes an episode, but not in exactly the interleaved ones of this many trials.
INTERFERENCE_TRIAL_COUNT = 10


def record_trajectory(
    env: gymnasium.Env, spaces: Spaces, seed: int, before_step: Callable[[], object] = lambda: None
) -> Trajectory:
    """Run the start of a seeded episode under fixed legal actions, and check every value that `env` returns.

    Raises:
        UserError: A method of `env` raised an exception or returned an invalid value.
    """

    def encode(observation: RawObservation) -> np.ndarray:
        return np.concatenate([field.encode(observation, np) for field in spaces.fields])

    with wrap_environment_errors("reset (it takes seed and options, and returns observation, info)"):
        observation, info = env.reset(seed=seed, options=None)
        dict(info)
    check_observation("reset", spaces, observation)
    features, rewards = [encode(observation)], []
    for scores in make_action_scores(spaces.actions, seed):
        mask = spaces.encode(observation, np).mask
        action = select_action(spaces.actions, scores, None if mask is None else np.asarray(mask), np)
        before_step()
        with wrap_environment_errors("step (it returns observation, reward, terminated, truncated, info)"):
            observation, reward, terminated, truncated, _ = env.step(spaces.actions.decode(action[None], np)[0])
        check_step("step", spaces, observation, reward, terminated, truncated)
        features.append(encode(observation))
        rewards.append(float(reward))
        if terminated or truncated:
            break
    return Trajectory(np.stack(features), np.array(rewards))


def get_global_random_state() -> tuple[object, ...]:
    """Return a comparable snapshot of the global generators of `random` and `numpy.random`."""
    _, words, *position = np.random.get_state()
    return random.getstate(), np.asarray(words).tobytes(), *position


def are_instances_coupled(first: gymnasium.Env, second: gymnasium.Env, spaces: Spaces) -> bool:
    """Return whether two results of a factory share a simulator."""
    return (
        first.unwrapped is second.unwrapped
        or _steps_shared_member(first, second, spaces)
        or _interferes(first, second, spaces)
    )


def _steps_shared_member(first: gymnasium.Env, second: gymnasium.Env, spaces: Spaces) -> bool:
    """Return whether stepping `first` changes an environment that the attributes of both refer to."""
    second_ids = set(map(id, walk_objects(second, list_layers(first))))
    members = walk_objects(first, list_layers(second))
    shared = [vars(member) for member in members if isinstance(member, gymnasium.Env) and id(member) in second_ids]
    if not shared:
        return False
    snapshots = {repr(shared)}
    record_trajectory(first, spaces, 0, before_step=lambda: snapshots.add(repr(shared)))
    return snapshots != {repr(shared)}


def _interferes(first: gymnasium.Env, second: gymnasium.Env, spaces: Spaces) -> bool:
    """Return whether using `second` changes a reproducible episode of `first`."""

    def use_second() -> None:
        # Instances that only share a global random generator are valid.
        with _preserve_global_random_state():
            record_trajectory(second, spaces, seed=1)

    def matches(trajectory: Trajectory) -> bool:
        return all(map(np.array_equal, expected, trajectory))

    def matches_when_interleaved() -> bool:
        step_indices = itertools.count()

        def interleave() -> None:
            if next(step_indices) in INTERLEAVED_STEPS:
                use_second()

        try:
            return matches(record_trajectory(first, spaces, 0, interleave))
        except UserError:
            # An invalid `second` raises again here. Otherwise it ended or invalidated the episode of `first`.
            use_second()
            return False

    expected = record_trajectory(first, spaces, seed=0)
    trials = range(INTERFERENCE_TRIAL_COUNT)
    return all(not matches_when_interleaved() and matches(record_trajectory(first, spaces, 0)) for _ in trials)


@contextmanager
def _preserve_global_random_state() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
