"""The `Environment` of any `Dynamics`: batching, time limits and resets."""

import copy
from collections.abc import Mapping
from contextlib import ExitStack
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpg.envs import fingerprint, rendering
from jaxpg.envs.compiled.dynamics import Dynamics, StepResult
from jaxpg.envs.compiled.state_types import list_nonempty_leaves, match_types, rebuild_state, remove_weak_types
from jaxpg.envs.protocol import MAX_EPISODE_STEPS, AdapterOptions, EnvState, TimeStep
from jaxpg.envs.spaces import RawAction, RawObservation, Spaces
from jaxpg.envs.validation import check_observation, check_step, wrap_environment_errors
from jaxpg.errors import UserError
from jaxpg.maths.loops import max_across_vmap, tree_where
from jaxpg.networks.model import Observation


class BatchState(NamedTuple):
    """The state of N environments.

    A reset is costly and under `vmap` runs for all N, so each environment caches the start of its next episode. The
    caches are refilled together, when an episode ends in an environment whose cache is empty. Every start is a function
    of `key` and the episode's index, so no result depends on when that happens.
    """

    dynamics: list[Array]
    """The non-empty leaves of the suite's state."""
    step_count: Array
    key: Array
    episode_index: Array
    next_start: tuple[list[Array], Observation]
    has_next_start: Array


def adapt_dynamics(dynamics: Dynamics, options: AdapterOptions, check: bool) -> "CompiledEnvironment":
    """Return the adapter of `dynamics`, and with `check` validate one reset and one step."""
    adapter = CompiledEnvironment(dynamics, options)
    if check:
        adapter.check_contract()
    return adapter


class CompiledEnvironment:
    """An `Environment` that vmaps a `Dynamics`, and resets it to a new initial state after each episode."""

    on_host = False
    keeps_state = False
    traceable_params: frozenset[str] = frozenset()

    def __init__(self, dynamics: Dynamics, options: AdapterOptions) -> None:
        self.dynamics, self.finite_horizon = dynamics, options.finite_horizon
        limits = [limit for limit in (dynamics.time_limit, options.max_episode_steps or None) if limit is not None]
        self.time_limit, self.has_time_limit = min(limits, default=MAX_EPISODE_STEPS), bool(limits)
        if not isinstance(self.time_limit, int) or self.time_limit < 1:
            raise UserError(f"The environment's time limit must be an integer of at least 1, not {self.time_limit!r}.")
        with wrap_environment_errors("reset"):
            self._state_template, observation = jax.eval_shape(
                lambda key: remove_weak_types(dynamics.reset(key)), jax.random.PRNGKey(0)
            )
            self.spaces = dynamics.read_spaces(observation, options.critic_keys)

    def with_params(self, params: Mapping[str, Array]) -> "CompiledEnvironment":
        return self

    def with_spaces(self, spaces: Spaces) -> "CompiledEnvironment":
        adapter = copy.copy(self)
        adapter.spaces = self.spaces.with_layout(spaces)
        return adapter

    def reset(self, key: Array, count: int) -> tuple[BatchState, Observation]:
        keys, zeros = _sample_raw_keys(key, (count,)), jnp.zeros(count, jnp.int32)
        state, observation = self._start_episodes(keys, zeros)
        return BatchState(state, zeros, keys, zeros, (state, observation), jnp.zeros(count, bool)), observation

    def sample_noise(self, key: Array, step_count: int, count: int) -> Array:
        return _sample_raw_keys(key, (step_count, count))

    def step_and_reset(
        self, state: BatchState, action: Array, noise: Array
    ) -> tuple[BatchState, Observation, TimeStep]:
        state, time_step = self._step_batch(state, action, noise)
        is_done = time_step.terminated | time_step.truncated

        def fill_cache(state: BatchState) -> BatchState:
            starts = self._start_episodes(state.key, state.episode_index + 1)
            return state._replace(
                next_start=tree_where(state.has_next_start, state.next_start, starts),
                has_next_start=state.has_next_start | True,
            )

        def restart_episodes(state: BatchState, observation: Observation) -> tuple[BatchState, Observation]:
            state = lax.cond(max_across_vmap(is_done & ~state.has_next_start), fill_cache, lambda same: same, state)
            dynamics_state, observation = tree_where(is_done, state.next_start, (state.dynamics, observation))
            restarted = state._replace(
                dynamics=dynamics_state,
                step_count=jnp.where(is_done, 0, state.step_count),
                episode_index=state.episode_index + is_done,
                has_next_start=state.has_next_start & ~is_done,
            )
            return restarted, observation

        # A predicate that is batched over runs would execute both branches.
        state, observation = lax.cond(
            max_across_vmap(is_done), restart_episodes, lambda *same: same, state, time_step.observation
        )
        return state, observation, time_step

    def step(self, state: BatchState, action: Array, key: Array) -> tuple[BatchState, TimeStep]:
        return self._step_batch(state, action, _sample_raw_keys(key, (len(action),)))

    def close(self) -> None:
        """Do nothing, because a compiled environment holds no resources."""

    def raise_pending_error(self) -> None:
        """Do nothing, because a compiled environment has no host callbacks."""

    def compute_fingerprint(self) -> list[float]:
        return [float(self.dynamics.time_limit or 0), *fingerprint.summarize_compiled_episodes(self)]

    def make_renderer(self, seed: int) -> "CompiledRenderer":
        return CompiledRenderer(self, seed)

    def check_contract(self) -> None:
        """Reset and step once, and raise a `UserError` that names an invalid result."""
        key = jax.random.PRNGKey(0)
        with wrap_environment_errors("reset"):
            leaves, observation = jax.jit(self.reset_single)(key)
        state = self.unpack_state(leaves)
        check_observation("reset", self.spaces, observation)
        action = fingerprint.select_first_action(self.spaces, observation)
        with wrap_environment_errors("step"):
            result = jax.jit(self.dynamics.step)(key, state, self.spaces.actions.decode(jnp.asarray(action), jnp))
        check_step("step", self.spaces, result.observation, result.reward, result.terminated, result.truncated)
        with wrap_environment_errors("step (its state must have the shapes of reset's)"):
            jax.eval_shape(match_types, result.state, state)

    def unpack_state(self, leaves: list[Array]) -> EnvState:
        """Return the suite's state of one environment from its non-empty leaves."""
        return rebuild_state(leaves, self._state_template)

    def reset_single(self, key: Array) -> tuple[list[Array], RawObservation]:
        """Reset one environment, and return its state's non-empty leaves and its unencoded observation."""
        state, observation = self.dynamics.reset(key)
        return list_nonempty_leaves(remove_weak_types(state)), observation

    def step_single(self, key: Array, leaves: list[Array], action: RawAction) -> StepResult:
        """Step one environment with an element of its action space. Both states are lists of non-empty leaves."""
        result = self.dynamics.step(key, self.unpack_state(leaves), action)
        reward, terminated, truncated = (
            jnp.reshape(value, ()) for value in (result.reward, result.terminated, result.truncated)
        )
        next_leaves = list_nonempty_leaves(match_types(result.state, self.unpack_state(leaves)))
        return StepResult(next_leaves, result.observation, reward.astype(float), terminated != 0, truncated != 0)

    def _start_episodes(self, keys: Array, episode_indices: Array) -> tuple[list[Array], Observation]:
        state, observation = jax.vmap(self.reset_single)(jax.vmap(jax.random.fold_in)(keys, episode_indices))
        return state, self.spaces.encode(observation, jnp)

    def _step_batch(self, state: BatchState, action: Array, keys: Array) -> tuple[BatchState, TimeStep]:
        result = jax.vmap(self.step_single)(keys, state.dynamics, self.spaces.actions.decode(action, jnp))
        step_count = state.step_count + 1
        truncated = result.truncated | (step_count >= self.time_limit)
        terminated = result.terminated | truncated if self.finite_horizon else result.terminated
        time_step = TimeStep(self.spaces.encode(result.observation, jnp), result.reward, terminated, truncated)
        return state._replace(dynamics=result.state, step_count=step_count), time_step


class CompiledRenderer:
    """A `Renderer` that uses the suite's renderer, or else shows the image observation."""

    def __init__(self, adapter: CompiledEnvironment, seed: int) -> None:
        self._spaces, self._remaining_steps = adapter.spaces, adapter.time_limit
        self._step, self._unpack_state = jax.jit(adapter.step_single), adapter.unpack_state
        self._key, key = jax.random.split(jax.random.PRNGKey(seed))
        with ExitStack() as stack:
            self._render = stack.enter_context(adapter.dynamics.open_renderer())
            self.fps = adapter.dynamics.fps
            if self._render is None and not rendering.has_visible_image(self._spaces):
                raise rendering.make_render_error("it has no renderer")
            self._state, observation = jax.jit(adapter.reset_single)(key)
            self.observation = jax.device_get(observation)
            self._resources = stack.pop_all()

    def step(self, action: RawAction) -> tuple[float, bool]:
        self._key, key = jax.random.split(self._key)
        result = self._step(key, self._state, action)
        self._state, self.observation = result.state, jax.device_get(result.observation)
        self._remaining_steps -= 1
        return float(result.reward), bool(result.terminated or result.truncated or self._remaining_steps <= 0)

    def render_frame(self) -> np.ndarray:
        if self._render is None:
            return rendering.render_observation(self._spaces, self.observation)
        with wrap_environment_errors("render"):
            return rendering.check_frame(self._render(self._unpack_state(self._state)))

    def close(self) -> None:
        self._resources.close()


def _sample_raw_keys(key: Array, shape: tuple[int, ...]) -> Array:
    return jax.random.bits(key, (*shape, *jax.eval_shape(jax.random.PRNGKey, 0).shape), jnp.uint32)
