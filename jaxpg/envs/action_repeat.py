"""Action repeat around any `Environment`: one step applies an action several times and sums the rewards."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpg.envs.protocol import Environment, EnvNoise, EnvState, Renderer, TimeStep
from jaxpg.envs.spaces import MASK_KEY, RawAction, Spaces
from jaxpg.envs.wrapper import EnvironmentWrapper, RendererWrapper
from jaxpg.errors import UserError
from jaxpg.maths.loops import match_carry_types, tree_where
from jaxpg.networks.model import Observation
from jaxpg.types import PyTree

type InnerStep = Callable[[EnvState, Array, EnvNoise], tuple[EnvState, Observation, TimeStep]]


class ActionRepeat(EnvironmentWrapper):
    """Repeats each action `repeat_count` times, or until the episode ends or the action mask forbids the action."""

    def __init__(self, inner: Environment, repeat_count: int) -> None:
        super().__init__(inner)
        if inner.on_host and (inner.spaces.mask or not getattr(inner, "can_pause", True)):
            cause = f"a Gymnasium environment with an {MASK_KEY!r}" if inner.spaces.mask else "a VectorEnv"
            raise UserError(f"--action-repeat is not supported for {cause}. Repeat actions in a wrapper of your own.")
        self.repeat_count = repeat_count
        if not inner.spaces.mask:
            self.time_limit = math.ceil(inner.time_limit / repeat_count)

    def with_spaces(self, spaces: Spaces) -> "ActionRepeat":
        return ActionRepeat(self.inner.with_spaces(spaces), self.repeat_count)

    def reset(self, key: Array, count: int) -> tuple[EnvState, Observation]:
        return self.inner.reset(key, count)

    def sample_noise(self, key: Array, step_count: int, count: int) -> EnvNoise:
        noise = self.inner.sample_noise(key, step_count * self.repeat_count, count)
        return jax.tree.map(lambda x: jnp.swapaxes(x.reshape(step_count, -1, *x.shape[1:]), 1, 2), noise)

    def step_and_reset(self, state: EnvState, action: Array, noise: EnvNoise) -> tuple[EnvState, Observation, TimeStep]:
        if not self.on_host:
            noise = jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1), noise)
            return self._repeat_step(self.inner.step_and_reset, state, action, noise, self.repeat_count)
        # A simulator's step cannot be undone, but it is skipped after the episode's end. So only the last one resets.
        keys = jax.random.split(jax.random.key(0), self.repeat_count - 1)  # Simulators ignore them.
        state, _, earlier = self._repeat_step(self._step_inner, state, action, keys, len(keys))
        has_ended = earlier.terminated | earlier.truncated
        # The dependency on `earlier` keeps the host callbacks in order.
        state, observation, last = self.inner.step_and_reset(state, tree_where(has_ended, 0, action), noise)
        return state, observation, tree_where(has_ended, earlier, last._replace(reward=earlier.reward + last.reward))

    def step(self, state: EnvState, action: Array, key: Array) -> tuple[EnvState, TimeStep]:
        keys = jax.random.split(key, self.repeat_count)
        state, _, time_step = self._repeat_step(self._step_inner, state, action, keys, self.repeat_count)
        return state, time_step

    def make_renderer(self, seed: int) -> "ActionRepeatRenderer":
        return ActionRepeatRenderer(self.inner.make_renderer(seed), self.spaces, self.repeat_count)

    def _step_inner(self, state: EnvState, action: Array, key: Array) -> tuple[EnvState, Observation, TimeStep]:
        state, time_step = self.inner.step(state, action, key)
        return state, time_step.observation, time_step

    def _repeat_step(
        self, step: InnerStep, state: EnvState, action: Array, noise: EnvNoise, step_count: int
    ) -> tuple[EnvState, Observation, TimeStep]:
        """Call `step` for each row of `noise`, and discard an environment's steps after its repetition stops."""

        def run_step(carry: tuple[EnvState, Array], step_noise: EnvNoise) -> tuple[tuple[EnvState, Array], PyTree]:
            state, is_active = carry
            next_state, observation, time_step = step(state, action, step_noise)
            continues = is_active & ~time_step.terminated & ~time_step.truncated
            if observation.mask is not None:
                continues &= jax.vmap(self._is_legal)(action, observation.mask)
            return (tree_where(is_active, next_state, state), continues), (is_active, observation, time_step)

        carry = match_carry_types((state, jnp.ones(len(action), bool)), (action, noise))
        (state, _), (is_active, *results) = lax.scan(run_step, carry, noise, step_count)
        last_indices = is_active.sum(0) - 1
        observation, time_step = jax.tree.map(lambda x: x[last_indices, jnp.arange(len(action))], results)
        return state, observation, time_step._replace(reward=jnp.where(is_active, results[1].reward, 0).sum(0))

    def _is_legal(self, action: Array, mask: Array) -> Array:
        return mask[self.spaces.actions.offsets + action].all()


class ActionRepeatRenderer(RendererWrapper):
    """A `Renderer` that shows the last frame of each repetition."""

    def __init__(self, inner: Renderer, spaces: Spaces, repeat_count: int) -> None:
        super().__init__(inner)
        self._spaces, self._repeat_count, self.fps = spaces, repeat_count, inner.fps / repeat_count

    def step(self, action: RawAction) -> tuple[float, bool]:
        reward_sum = 0.0
        for _ in range(self._repeat_count):
            reward, is_done = self.inner.step(action)
            reward_sum, self.observation = reward_sum + reward, self.inner.observation
            if is_done or not self._is_legal(action):
                break
        return reward_sum, is_done

    def _is_legal(self, action: RawAction) -> bool:
        actions, mask = self._spaces.actions, self._spaces.encode(self.observation, np).mask
        if mask is None:
            return True
        if actions.joint_choices:
            return bool(mask[np.ravel_multi_index(tuple(action), actions.joint_choices)])
        return bool(mask[actions.offsets + np.ravel(action) - actions.starts].all())
