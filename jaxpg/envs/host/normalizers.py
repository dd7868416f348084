"""The normalizer probe for Gymnasium environments."""

import copy
import re
import warnings
from collections.abc import Mapping
from itertools import pairwise
from types import ModuleType
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium import wrappers

from jaxpg.envs.host.checks import record_trajectory
from jaxpg.envs.host.copying import list_layers
from jaxpg.envs.normalizer_probe import PROBE_SIGNAL, is_normalized, reject_normalizer
from jaxpg.envs.spaces import MASK_KEY, RawAction, RawObservation, Spaces
from jaxpg.errors import UserError

# Gymnasium's other wrappers keep no statistics, and some of them write files.
PROBED_WRAPPERS = (
    wrappers.NormalizeObservation,
    wrappers.NormalizeReward,
    wrappers.TransformObservation,
    wrappers.TransformReward,
)
VARIANCE_NAME = re.compile(r"(^|_)(var|variance|std|m2|sq|squares)($|_)", re.IGNORECASE)
HUGE_VARIANCE = 1e16


class _Tap:
    """Replaces a layer's `reset` and `step`. It records their results, and later replays them with a signal added."""

    def __init__(self, layer: gymnasium.Env) -> None:
        self.space, self._reset, self._step = layer.observation_space, layer.reset, layer.step
        self.signal: np.float32 | None = None
        self.action: RawAction = None
        self.observation: RawObservation = None
        self.reward_scale = 1.0
        self.info: dict[str, object] = {}
        vars(layer).update(reset=self.reset, step=self.step)

    def reset(self, *arguments: Any, **keywords: Any) -> tuple[RawObservation, dict[str, object]]:
        return self._reset(*arguments, **keywords) if self.signal is None else (self.make_observation(), {**self.info})

    def step(self, action: RawAction) -> tuple[object, ...]:
        if self.signal is not None:
            return self.make_observation(), self.make_reward(), False, False, dict(self.info)
        result = self._step(action)
        self.action, self.observation, self.info = action, result[0], result[-1]
        self.reward_scale = max(self.reward_scale, abs(float(result[1])))
        return result

    def make_reward(self) -> float:
        return float(self.signal or 0) * self.reward_scale

    def make_observation(self) -> RawObservation:
        return _add_signal(self.space, self.observation, self.signal or np.float32(0))


def check_normalizers(env: gymnasium.Env, spaces: Spaces) -> None:
    """Check the values that `env` returns, and reject running normalization. `env` is unusable afterwards.

    Raises:
        UserError: A value is invalid, or a layer normalizes observations or rewards with running statistics.
    """
    layers = list_layers(env)
    record_trajectory(env, spaces, seed=0)
    for layer in layers:
        check_running_variances(env, layer, spaces)
    if not any(map(_is_probed, layers[:-1])):
        return
    taps = [_Tap(layer) for layer in layers]
    record_trajectory(env, spaces, seed=0)
    for wrapper, (own_tap, inner_tap) in zip(layers, pairwise(taps), strict=False):
        if _is_probed(wrapper):
            own_tap.signal = None
            reject_normalizer(type(wrapper).__name__, *_probe_wrapper(wrapper, own_tap.action, inner_tap))


def _is_probed(wrapper: gymnasium.Env) -> bool:
    return type(wrapper) in PROBED_WRAPPERS or not type(wrapper).__module__.startswith("gymnasium.")


def _probe_wrapper(wrapper: gymnasium.Env, action: RawAction, inner_tap: _Tap) -> tuple[bool, bool]:
    """Return whether `wrapper` normalizes observations, and whether it normalizes rewards."""
    outputs = []
    with warnings.catch_warnings(action="ignore"):
        try:
            for episode_signal in PROBE_SIGNAL:
                inner_tap.signal, is_identity = episode_signal[-1], True
                wrapper.reset(seed=0, options=None)
                for inner_tap.signal in episode_signal:
                    observation, reward, *_ = wrapper.step(action)
                    outputs.append(_flatten((reward, observation)))
                    inputs = _flatten((inner_tap.make_reward(), inner_tap.make_observation()))
                    is_identity = is_identity and np.array_equal(outputs[-1], inputs)
                if is_identity:  # A wrapper that only logs never receives the extreme values.
                    return False, False
            stacked = np.reshape(outputs, (*PROBE_SIGNAL.shape, -1))
        except Exception:  # The synthetic values are outside the spaces, so a valid wrapper may refuse them.
            return False, False
    return is_normalized(stacked[..., 1:]), is_normalized(stacked[..., :1])


def _flatten(tree: object) -> np.ndarray:
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)], dtype=np.float32)


def _add_signal(space: gymnasium.Space, observation: RawObservation, signal: np.float32) -> RawObservation:
    if isinstance(space, gymnasium.spaces.Dict):
        return {
            key: observation[key] if key == MASK_KEY else _add_signal(subspace, observation[key], signal)
            for key, subspace in space.items()
        }
    if isinstance(space, gymnasium.spaces.Tuple):
        return tuple(_add_signal(*pair, signal) for pair in zip(space, observation, strict=True))
    if isinstance(space, gymnasium.spaces.Box):
        # In proportion to the real values, which a normalizer has already seen.
        values = np.asarray(observation) * np.float32(1)
        return values + signal * (1 + np.abs(values))
    return observation


def check_running_variances(env: gymnasium.Env, layer: object, spaces: Spaces) -> None:
    """Reject normalization of values that `layer` computes itself, which the probe cannot replace.

    It shows as an attribute named like a variance that stepping updates, and whose growth attenuates the results.
    """
    members = [value for value in vars(layer).values() if not isinstance(value, gymnasium.Env | type | ModuleType)]
    for attributes in (getattr(owner, "__dict__", {}) for owner in (layer, *members)):
        if not (variances := _copy_variances(attributes)):
            continue
        record_trajectory(env, spaces, seed=1)
        baseline = record_trajectory(env, spaces, seed=0)
        updated = {
            name: value
            for name, value in _copy_variances(attributes).items()
            if not np.array_equal(value, variances.get(name, value))
        }
        if not updated:
            continue
        attributes.update({name: value + HUGE_VARIANCE for name, value in updated.items()})
        try:
            with warnings.catch_warnings(action="ignore"):
                trajectory = record_trajectory(env, spaces, seed=0)
        except UserError:  # The variance scales the dynamics up, as a noise level does.
            continue
        finally:
            attributes.update(updated)
        reject_normalizer(type(layer).__name__, *map(_is_attenuated, baseline, trajectory))


def _is_attenuated(baseline: np.ndarray, values: np.ndarray) -> bool:
    magnitude = np.abs(values).max(0)
    return bool(np.any((magnitude > 0) & (magnitude < 1e-4 * np.abs(baseline).max(0))))


def _copy_variances(attributes: Mapping[str, object]) -> dict[str, float | np.floating | np.ndarray]:
    return {
        name: copy.copy(value)
        for name, value in attributes.items()
        if isinstance(value, float | np.floating | np.ndarray) and VARIANCE_NAME.search(name)
    }
