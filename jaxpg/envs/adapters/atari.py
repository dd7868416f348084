"""Atari games on ale-py's vector environment, which preprocesses the frames in C++."""

import inspect
from collections.abc import Callable

import jax.numpy as jnp
from ale_py import roms
from ale_py.vector_env import AtariVectorEnv
from gymnasium.vector import AutoresetMode
from jax import Array

from jaxpg.envs.adapters import gymnasium
from jaxpg.envs.protocol import AdapterOptions, Environment, EnvNoise, EnvState, Renderer, TimeStep
from jaxpg.envs.registry import EnvironmentSource
from jaxpg.envs.spaces import Spaces
from jaxpg.envs.wrapper import EnvironmentWrapper
from jaxpg.errors import make_unknown_name_error
from jaxpg.networks.model import Observation

# Scores are those of whole games with raw rewards, and the final observation of a truncated game is kept.
FIXED_ARGUMENTS = {
    "reward_clipping": False,
    "episodic_life": False,
    "life_loss_info": False,
    "batch_size": 0,
    "autoreset_mode": AutoresetMode.SAME_STEP,
}


def get_factory(name: str) -> Callable[..., AtariVectorEnv]:
    """Return the factory of a game, named as "MsPacman" or "ms_pacman". It takes `AtariVectorEnv`'s parameters."""
    rom_ids = {rom_id.title().replace("_", ""): rom_id for rom_id in roms.get_all_rom_ids()}
    rom_id = rom_ids.get(name, name)
    if rom_id not in rom_ids.values():
        raise make_unknown_name_error("Atari game", name, rom_ids)
    known_names = inspect.signature(AtariVectorEnv).parameters.keys() - {"game", *FIXED_ARGUMENTS}

    def create_games(num_envs: int = 8, **arguments: object) -> AtariVectorEnv:
        for unknown_name in sorted(arguments.keys() - known_names):
            raise make_unknown_name_error("environment parameter", unknown_name, sorted(known_names))
        return AtariVectorEnv(rom_id, num_envs, **FIXED_ARGUMENTS, **arguments)  # type: ignore[arg-type]

    return create_games


def make_adapter(source: EnvironmentSource, options: AdapterOptions, check: bool) -> Environment:
    """Adapt an `AtariVectorEnv`; see `SuiteModule`."""
    env = gymnasium.make_adapter(source, options, check)
    return ByteObservations(env) if options.allows_bytes else env


class ByteObservations(EnvironmentWrapper):
    """Converts the features of a uint8 observation back to uint8, which divides a batch's memory by four."""

    def with_spaces(self, spaces: Spaces) -> "ByteObservations":
        return ByteObservations(self.inner.with_spaces(spaces))

    def reset(self, key: Array, count: int) -> tuple[EnvState, Observation]:
        state, observation = self.inner.reset(key, count)
        return state, _quantize_features(observation)

    def step_and_reset(self, state: EnvState, action: Array, noise: EnvNoise) -> tuple[EnvState, Observation, TimeStep]:
        state, observation, time_step = self.inner.step_and_reset(state, action, noise)
        final_observation = _quantize_features(time_step.observation)
        return state, _quantize_features(observation), time_step._replace(observation=final_observation)

    def step(self, state: EnvState, action: Array, key: Array) -> tuple[EnvState, TimeStep]:
        state, time_step = self.inner.step(state, action, key)
        return state, time_step._replace(observation=_quantize_features(time_step.observation))

    def make_renderer(self, seed: int) -> Renderer:
        return self.inner.make_renderer(seed)


def _quantize_features(observation: Observation) -> Observation:
    return observation._replace(actor=jnp.round(observation.actor * 255).astype(jnp.uint8))
