"""Environments in the style of gymnax 0.x and Craftax, with a five-value `step`."""

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import spaces


@struct.dataclass
class WalkParams:
    max_timesteps: int = 4


@struct.dataclass
class WalkState:
    position: jax.Array
    timestep: int


class NoAutoReset:
    default_params = WalkParams()

    def reset(self, key, params):
        return self.reset_env(key, params)

    def step(self, key, state, action, params):
        return self.step_env(key, state, action, params)


class AutoReset(NoAutoReset):
    def step(self, key, state, action, params):
        observation, state, reward, done, info = self.step_env(key, state, action, params)
        results = jax.tree.map(lambda *pair: jnp.where(done, *pair), self.reset_env(key, params), (observation, state))
        return *results, reward, done, info


class Walk:
    """Observes (position, timestep). Action 1 adds 1 to the position, which starts in [0, 1) and terminates at 3."""

    def reset_env(self, key, params):
        state = WalkState(jax.random.uniform(key), 0)
        return jnp.array([state.position, 0]), state

    def step_env(self, key, state, action, params):
        state = WalkState(state.position + action, state.timestep + 1)
        done = (state.position >= 3) | (state.timestep >= params.max_timesteps)
        return jnp.array([state.position, state.timestep]), state, state.position, done, {}

    def observation_space(self, params):
        return spaces.Box(0, 10, (2,))

    def action_space(self, params):
        return spaces.Discrete(2)


# The adapter calls `step_env` directly only if the class that defines it precedes the one that defines `step`.
class AutoResetWalk(Walk, AutoReset):
    pass


class NoAutoResetWalk(Walk, NoAutoReset):
    pass


class ScaleWrapper:
    """Multiplies observations and rewards by 10."""

    def __init__(self, env):
        self._env = env

    def __getattr__(self, name):
        return getattr(self._env, name)

    def reset(self, key, params):
        observation, state = self._env.reset(key, params)
        return 10 * observation, state

    def step(self, key, state, action, params):
        observation, state, reward, done, info = self._env.step(key, state, action, params)
        return 10 * observation, state, 10 * reward, done, info
