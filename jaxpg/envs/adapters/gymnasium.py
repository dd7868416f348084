"""Gymnasium environments, stepped on the host by callbacks from the compiled program."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from functools import partial
from typing import cast

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback

from jaxpg.envs import fingerprint, rendering
from jaxpg.envs.host import checks
from jaxpg.envs.host.batch import SimulatorBatch, Simulators, make_layout
from jaxpg.envs.host.copying import list_layers
from jaxpg.envs.host.factories import CopyFactory, RegisteredFactory
from jaxpg.envs.host.normalizers import check_normalizers
from jaxpg.envs.host.pool import WorkerPool
from jaxpg.envs.host.simulators import (
    FEATURES,
    REWARD,
    TERMINATED,
    TRUNCATED,
    Factory,
    SimulatorGroup,
    TimeLimit,
    make_shared_instance_error,
)
from jaxpg.envs.host.vector import VectorFactory, VectorGroup, VectorSimulator, check_vector_normalizers
from jaxpg.envs.protocol import MAX_EPISODE_STEPS, AdapterOptions, TimeStep
from jaxpg.envs.registry import EnvironmentSource
from jaxpg.envs.spaces import RawAction, Spaces
from jaxpg.envs.validation import wrap_environment_errors
from jaxpg.errors import make_unknown_name_error
from jaxpg.imports import import_reference
from jaxpg.networks.model import Observation

type BatchMethod = Callable[[np.ndarray], np.ndarray]


def get_factory(name: str) -> Callable[..., gymnasium.Env]:
    """Return the factory of a Gymnasium id, or of "module:id" for an id that `module` registers."""
    if ":" in name:
        module_name, _, name = name.partition(":")
        import_reference(f"{module_name}:__name__")
    return RegisteredFactory(name)


def make_adapter(source: EnvironmentSource, options: AdapterOptions, check: bool) -> "GymnasiumEnvironment":
    """Adapt a Gymnasium environment; see `SuiteModule`. A user's object is only copied, never stepped or closed."""
    if isinstance(source.instance, gymnasium.vector.VectorEnv):
        factory: Factory = VectorFactory(source.instance, source.factory)
        instance: gymnasium.Env = VectorSimulator(source.instance)
    else:
        instance = cast(gymnasium.Env, source.instance)
        factory = cast(Factory, source.factory or CopyFactory(instance))
    with ExitStack() as stack:
        first = instance if source.factory else factory()
        stack.callback(first.close)
        for name in source.params:
            raise make_unknown_name_error("environment parameter", name, source.factory_parameter_names)
        with wrap_environment_errors("observation_space"):
            observation_space = first.observation_space
        with wrap_environment_errors("action_space"):
            action_space = first.action_space
        spaces = Spaces.of(observation_space, action_space, options.critic_keys)
        if check:
            with wrap_environment_errors("factory"):
                second = factory()
            stack.callback(second.close)
            if checks.are_instances_coupled(first, second, spaces):
                stack.pop_all()  # Closing them would close the shared simulator, which the user owns.
                raise make_shared_instance_error()
            if isinstance(second, VectorSimulator):
                check_vector_normalizers(second, spaces)
            else:
                check_normalizers(second, spaces)
        return GymnasiumEnvironment(factory, spaces, _find_time_limit(first), options)


class GymnasiumEnvironment:
    """An `Environment` whose traced state is None, because the simulators hold the state."""

    on_host = True
    keeps_state = False
    traceable_params: frozenset[str] = frozenset()

    def __init__(
        self, factory: Factory, spaces: Spaces, own_time_limit: TimeLimit | None, options: AdapterOptions
    ) -> None:
        self.factory, self.spaces, self.own_time_limit, self.options = factory, spaces, own_time_limit, options
        requested_limit = TimeLimit(options.max_episode_steps) if options.max_episode_steps else None
        limits = [limit for limit in (own_time_limit, requested_limit) if limit]
        time_limit = min(limits, default=TimeLimit(MAX_EPISODE_STEPS))
        self.time_limit, self.has_time_limit = time_limit.step_count, bool(limits)
        self._batch = SimulatorBatch(_make_simulators(factory, spaces, time_limit, options), spaces)
        self.can_pause = not isinstance(factory, VectorFactory)  # A VectorEnv steps all its sub-environments.
        self._pending_error: BaseException | None = None

    def with_params(self, params: Mapping[str, Array]) -> "GymnasiumEnvironment":
        return self

    def with_spaces(self, spaces: Spaces) -> "GymnasiumEnvironment":
        return GymnasiumEnvironment(self.factory, self.spaces.with_layout(spaces), self.own_time_limit, self.options)

    def reset(self, key: Array, count: int) -> tuple[None, Observation]:
        seeds = jax.random.bits(key, (count,), jnp.uint32)
        return None, self._split_features(self._call_host(self._batch.reset, seeds, self._batch.feature_size))

    def sample_noise(self, key: Array, step_count: int, count: int) -> None:
        """Return None, because each simulator has its own generator."""

    def step_and_reset(self, state: None, action: Array, noise: None) -> tuple[None, Observation, TimeStep]:
        size = self._batch.feature_size
        results = self._call_host(self._batch.step_and_reset, action, FEATURES + 2 * size)
        return None, self._split_features(results[:, -size:]), self._make_time_step(results[:, :-size])

    def step(self, state: None, action: Array, key: Array) -> tuple[None, TimeStep]:
        results = self._call_host(self._batch.step, action, FEATURES + self._batch.feature_size)
        return None, self._make_time_step(results)

    def close(self) -> None:
        self._batch.close()

    def raise_pending_error(self) -> None:
        error, self._pending_error = self._pending_error, None
        if error is not None:
            raise error

    def compute_fingerprint(self) -> list[float] | None:
        def summarize_new_instance() -> tuple[list[float], object]:
            with wrap_environment_errors("factory"), closing(self.factory()) as env:
                seeds = range(fingerprint.EPISODE_COUNT)
                trajectories = [checks.record_trajectory(env, self.spaces, seed) for seed in seeds]
            # Unseeded draws from a global generator change its state, even if the episodes agree by chance.
            return fingerprint.summarize_trajectories(trajectories), checks.get_global_random_state()

        summary, random_state = summarize_new_instance()
        if (summary, random_state) != summarize_new_instance():
            return None
        return [float(self.own_time_limit.step_count if self.own_time_limit else 0), *summary]

    def make_renderer(self, seed: int) -> "GymnasiumRenderer":
        return GymnasiumRenderer(self, seed)

    def _call_host(self, method: BatchMethod, argument: Array, column_count: int) -> Array:
        # Each call's argument depends on the previous call's result, which keeps the calls in order.
        result_type = jax.ShapeDtypeStruct((len(argument), column_count), jnp.float32)
        callback = partial(self._run_guarded, method, column_count)
        if jax.default_backend() != "cpu":
            return io_callback(callback, result_type, argument)

        # Writing to XLA's own buffer takes 5 µs a call, where io_callback takes 160.
        def write_result(context: object, output: Array, argument: Array) -> None:
            np.asarray(output)[...] = callback(argument)

        return buffer_callback(write_result, result_type, has_side_effect=True)(argument)

    def _run_guarded(self, method: BatchMethod, column_count: int, argument: Array) -> np.ndarray:
        """Call `method` and record its exception, which XLA would replace with its own."""
        values = np.asarray(argument).copy()  # A simulator may keep or modify its action.
        # A diverged policy is not the simulator's fault, so it gets a NaN reward and no error.
        is_diverged = values.dtype.kind == "f" and not np.isfinite(values).all()
        if self._pending_error is None and not is_diverged:
            try:
                return method(values)
            except BaseException as error:
                self._pending_error = error
        results = np.zeros((len(values), column_count), np.float32)
        if column_count > self._batch.feature_size:
            results[:, TERMINATED] = 1
            results[:, REWARD] = np.nan if self._pending_error is None else 0
        return results

    def _split_features(self, features: Array) -> Observation:
        sizes = self.spaces.sizes
        actor, critic_only, mask = jnp.split(features, [sizes.observation, sizes.critic_observation], 1)
        return Observation(actor, critic_only if critic_only.size else None, mask != 0 if mask.size else None)

    def _make_time_step(self, results: Array) -> TimeStep:
        truncated = results[:, TRUNCATED] != 0
        terminated = (results[:, TERMINATED] != 0) | (truncated & self.options.finite_horizon)
        observation = self._split_features(results[:, FEATURES:])
        return TimeStep(observation, results[:, REWARD].astype(float), terminated, truncated)


class GymnasiumRenderer:
    """A `Renderer` that uses the render mode "rgb_array", or else shows the image observation."""

    def __init__(self, adapter: GymnasiumEnvironment, seed: int) -> None:
        self._spaces, self._remaining_steps = adapter.spaces, adapter.time_limit
        with ExitStack() as stack:
            self._env = stack.enter_context(closing(adapter.factory()))
            self._can_render = "rgb_array" in self._env.metadata.get("render_modes", ())
            if self._can_render:
                self._env.unwrapped.render_mode = "rgb_array"
            elif not rendering.has_visible_image(self._spaces):
                raise rendering.make_render_error("it has no render mode rgb_array")
            self.fps: float = self._env.metadata.get("render_fps") or rendering.DEFAULT_FPS
            with wrap_environment_errors("reset"):
                self.observation, _ = self._env.reset(seed=seed)
            stack.pop_all()

    def step(self, action: RawAction) -> tuple[float, bool]:
        with wrap_environment_errors("step"):
            self.observation, reward, terminated, truncated, _ = self._env.step(action)
        self._remaining_steps -= 1
        return float(reward), bool(terminated or truncated or self._remaining_steps <= 0)

    def render_frame(self) -> np.ndarray:
        if not self._can_render:
            return rendering.render_observation(self._spaces, self.observation)
        with wrap_environment_errors("render"), rendering.use_headless_drivers():
            return rendering.check_frame(self._env.render())

    def close(self) -> None:
        self._env.close()


def _make_simulators(factory: Factory, spaces: Spaces, time_limit: TimeLimit, options: AdapterOptions) -> Simulators:
    layout = make_layout(spaces)
    if isinstance(factory, VectorFactory):
        return VectorGroup(factory, layout, time_limit, bool(options.max_episode_steps))
    action_type = np.dtype((spaces.actions.dtype, spaces.actions.shape))
    return WorkerPool(
        SimulatorGroup(factory, layout, time_limit), options.num_workers, options.worker_timeout, action_type
    )


def _find_time_limit(env: gymnasium.Env) -> TimeLimit | None:
    """Return the outermost limit that a layer of `env` declares."""
    # A wrapper's spec is cached, so it does not show later changes to the limit.
    for layer in list_layers(env):
        if 0 < (limit := getattr(layer, "_max_episode_steps", None) or 0) < np.inf:
            return TimeLimit(int(limit), is_enforced=isinstance(layer, gymnasium.wrappers.TimeLimit))
    spec_limit = getattr(env.unwrapped.spec, "max_episode_steps", None)
    return TimeLimit(spec_limit) if spec_limit else None
