"""A numeric summary of seeded episodes, by which a resumed run recognizes its environment."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpg.envs.protocol import Environment, EnvState, TimeStep
from jaxpg.envs.spaces import Actions, RawObservation, Spaces
from jaxpg.networks.model import Observation

EPISODE_COUNT = 4
# Short, so that chaotic dynamics do not amplify the rounding differences between machines.
STEP_COUNT = 16
MAX_PARAM_COUNT = 64


class Trajectory(NamedTuple):
    """The first T steps of one episode."""

    features: np.ndarray
    """Shape (T + 1, feature_size)."""
    rewards: np.ndarray
    """Shape (T,)."""


def make_action_scores(actions: Actions, seed: int) -> np.ndarray:
    """Return fixed values in [-1, 1], of shape (STEP_COUNT, output_size), that depend on no random generator."""
    indices = np.arange(STEP_COUNT * actions.output_size).reshape(STEP_COUNT, -1) + 1
    return np.sin((indices + seed) ** 2.0).astype(np.float32)


def select_action[T: (np.ndarray, Array)](actions: Actions, scores: T, mask: T | None, xp: ModuleType) -> T:
    """Convert one row of `make_action_scores` to a legal action, in the form of a policy's sample."""
    if actions.kind == "continuous":
        return scores
    if actions.kind == "multi_binary":
        return (scores > 0).astype(np.int32)
    scores = scores if mask is None else xp.where(mask, scores, -np.inf)
    indices = [group.argmax() for group in xp.split(scores, np.cumsum(actions.choices)[:-1])]
    return xp.asarray(indices[0]) if actions.kind == "discrete" else xp.stack(indices)


def select_first_action(spaces: Spaces, observation: RawObservation) -> np.ndarray:
    """Return a fixed action that is legal for one unencoded observation, in the form of a policy's sample."""
    mask = spaces.encode(jax.device_get(observation), np).mask
    scores = make_action_scores(spaces.actions, seed=0)[0]
    return select_action(spaces.actions, scores, None if mask is None else np.asarray(mask), np)


def summarize_values(values: np.ndarray) -> list[float]:
    """Return two position-dependent averages. `arcsinh` keeps large values from hiding the others."""
    compressed = np.arcsinh(np.nan_to_num(np.asarray(values, float).ravel()))
    weighted = compressed * (1.5 + np.sin(np.arange(compressed.size))) / math.sqrt(max(compressed.size, 1))
    return [float(weighted.sum()), float(np.linalg.norm(weighted))]


def summarize_trajectories(trajectories: Sequence[Trajectory]) -> list[float]:
    """Return five numbers for each trajectory: its length, and two each for its features and rewards."""
    summary: list[float] = []
    for features, rewards in trajectories:
        summary += [float(len(rewards)), *summarize_values(features), *summarize_values(rewards)]
    return summary


def summarize_compiled_episodes(env: Environment) -> list[float]:
    """Return `summarize_trajectories` of seeded episodes under fixed actions, for an environment not on the host."""
    actions = env.spaces.actions
    scores = np.stack([make_action_scores(actions, seed) for seed in range(EPISODE_COUNT)], 1)
    select_actions = jax.vmap(lambda scores, mask: select_action(actions, scores, mask, jnp))

    def step(carry: tuple[EnvState, Observation], inputs: tuple[Array, Array]) -> tuple[object, TimeStep]:
        (state, observation), (step_scores, key) = carry, inputs
        state, time_step = env.step(state, select_actions(step_scores, observation.mask), key)
        return (state, time_step.observation), time_step

    @jax.jit
    def run_episodes() -> tuple[Observation, TimeStep]:
        keys = jax.random.split(jax.random.key(0, impl="threefry2x32"), STEP_COUNT + 1)
        state, observation = env.reset(keys[0], EPISODE_COUNT)
        return observation, lax.scan(step, (state, observation), (scores, keys[1:]))[1]  # type: ignore[arg-type]

    first, steps = jax.device_get(run_episodes())
    is_done = steps.terminated | steps.truncated
    lengths = np.where(is_done.any(0), is_done.argmax(0) + 1, STEP_COUNT)
    features = np.concatenate([first.actor[None], steps.observation.actor])
    return summarize_trajectories(
        [
            Trajectory(features[: length + 1, index], steps.reward[:length, index])
            for index, length in enumerate(lengths)
        ]
    )


def are_fingerprints_equal(first: Sequence[float] | None, second: Sequence[float] | None) -> bool:
    """Return whether two fingerprints agree to rounding. None, which carries no information, agrees with any."""
    if first is None or second is None:
        return True
    return len(first) == len(second) and bool(np.allclose(first, second, rtol=1e-3, atol=1e-4))
