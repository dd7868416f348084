"""gymnax environments, stepped inside the compiled program."""

import copy
import dataclasses
import importlib.util
from collections.abc import Callable, Mapping
from typing import NamedTuple

import gymnasium
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
from gymnax.wrappers.compat import LegacyStepAPIWrapper
from jax import Array

from jaxpg.envs import fingerprint, gymnax_wrappers, rendering
from jaxpg.envs.blackjack import Blackjack
from jaxpg.envs.compiled.environment import adapt_dynamics
from jaxpg.envs.compiled.legacy_gymnax import LegacyDynamics, has_five_value_step
from jaxpg.envs.compiled.state_types import match_types, remove_weak_types
from jaxpg.envs.gymnax_wrappers import GymnaxEnv, GymnaxParams, Transition, WrapperStepper
from jaxpg.envs.protocol import AdapterOptions, Environment, EnvState, TimeStep
from jaxpg.envs.registry import EnvironmentSource
from jaxpg.envs.spaces import RawAction, RawObservation, Spaces
from jaxpg.envs.validation import check_observation, check_step, wrap_environment_errors
from jaxpg.errors import UserError, make_unknown_name_error
from jaxpg.maths.loops import tree_where
from jaxpg.networks.model import Observation

# These tasks terminate at their time limit, but report a truncation.
FINITE_HORIZON_NAMES = frozenset(
    {
        "Freeway-MinAtar",
        "DiscountingChain-bsuite",
        "BernoulliBandit-misc",
        "GaussianBandit-misc",
        "MetaMaze-misc",
        "PointRobot-misc",
    }
)
CLASSIC_CONTROL_FPS = {
    "Acrobot-v1": 15,
    "CartPole-v1": 50,
    "MountainCar-v0": 30,
    "MountainCarContinuous-v0": 30,
    "Pendulum-v1": 30,
}
TIME_LIMIT_FIELD = "max_steps_in_episode"
# Initial states of up to this many values are sampled for a whole rollout at once; larger ones take too much memory.
MAX_PRESAMPLED_STATE_SIZE = 32


class GymnaxNoise(NamedTuple):
    """The random draws of `step_and_reset`."""

    step_keys: Array
    resets: Array | tuple[EnvState, Observation]
    """Initial states and observations, or the keys to sample them from."""


def get_factory(name: str) -> Callable[..., GymnaxEnv]:
    """Return the constructor of a built-in environment."""
    if name == "MNISTBandit-bsuite":
        raise UserError(f"{name} downloads its data, so it is not built in. Wrap it in your own module:factory.")
    factories = gymnax.registration._registry | {"Blackjack-v1": Blackjack}
    if name in factories:
        return factories[name]
    if name in gymnasium.registry:
        raise UserError(f"Unknown environment {name!r}. Did you mean 'gymnasium:{name}'?")
    raise make_unknown_name_error("environment", name, factories)


def make_adapter(source: EnvironmentSource, options: AdapterOptions, check: bool) -> Environment:
    """Adapt a gymnax environment, or the pair (environment, params) of `gymnax.make`; see `SuiteModule`."""
    env: GymnaxEnv = source.instance
    with wrap_environment_errors("default_params"):
        env, params = env if isinstance(env, tuple) else (env, env.default_params)
        names = [field.name for field in dataclasses.fields(params)]
    for name, value in source.params.items():
        if name not in names:
            raise make_unknown_name_error("environment parameter", name, [*names, *source.factory_parameter_names])
        if isinstance(value, str) and not isinstance(getattr(params, name), str):
            raise UserError(f"The environment parameter {name} must be a number, not {value!r}.")
    env, params = env._env if type(env) is LegacyStepAPIWrapper else env, _replace_params(params, source.params)
    if has_five_value_step(env, params):
        return adapt_dynamics(LegacyDynamics(env, params), options, check)
    adapter = GymnaxEnvironment(env, params, options)
    if check:
        adapter.check_contract()
    return adapter


class GymnaxEnvironment:
    """An `Environment` that vmaps a gymnax environment."""

    on_host = False
    has_time_limit = True

    def __init__(self, env: GymnaxEnv, params: GymnaxParams, options: AdapterOptions) -> None:
        self.env, self.params = env, params
        with wrap_environment_errors(f"default_params.{TIME_LIMIT_FIELD}"):
            own_limit = int(getattr(params, TIME_LIMIT_FIELD))
        self.time_limit = min(own_limit, options.max_episode_steps or own_limit)
        if self.time_limit < 1:
            raise UserError(f"{TIME_LIMIT_FIELD} must be at least 1, not {self.time_limit}.")
        # `params` keeps the environment's own limit, because observations and rewards may depend on it.
        self._is_shortened = self.time_limit < own_limit
        self.traceable_params = frozenset(
            field.name
            for field in dataclasses.fields(params)
            if field.name != TIME_LIMIT_FIELD and field.metadata.get("pytree_node", True)
        )
        has_finite_horizon = getattr(env, "name", None) in FINITE_HORIZON_NAMES and not self._is_shortened
        self.finite_horizon = options.finite_horizon or has_finite_horizon
        self.keeps_state = gymnax_wrappers.has_own_step(env)
        self._stepper = WrapperStepper(env, self.time_limit if self._is_shortened else 0) if self.keeps_state else None
        self.spaces = gymnax_wrappers.read_spaces(env, params, options.critic_keys)

    def with_params(self, params: Mapping[str, Array]) -> "GymnaxEnvironment":
        adapter = copy.copy(self)
        adapter.params = _replace_params(self.params, params)
        return adapter

    def with_spaces(self, spaces: Spaces) -> "GymnaxEnvironment":
        adapter = copy.copy(self)
        adapter.spaces = self.spaces.with_layout(spaces)
        return adapter

    def reset(self, key: Array, count: int) -> tuple[EnvState, Observation]:
        return self._reset_batch(jax.random.split(key, count))

    def sample_noise(self, key: Array, step_count: int, count: int) -> GymnaxNoise:
        step_keys, reset_keys = jax.random.split(key, 2 * step_count * count).reshape(2, step_count, count)
        resets = self._reset_batch(reset_keys.ravel())
        if sum(leaf.size for leaf in jax.tree.leaves(resets)) > MAX_PRESAMPLED_STATE_SIZE * step_count * count:
            return GymnaxNoise(step_keys, reset_keys)
        return GymnaxNoise(step_keys, jax.tree.map(lambda x: x.reshape(step_count, count, *x.shape[1:]), resets))

    def step_and_reset(
        self, state: EnvState, action: Array, noise: GymnaxNoise
    ) -> tuple[EnvState, Observation, TimeStep]:
        transition, time_step = self._step_batch(state, action, noise.step_keys)
        resets = noise.resets if isinstance(noise.resets, tuple) else self._reset_batch(noise.resets)
        observation = self.spaces.encode(transition.observation, jnp) if self.keeps_state else time_step.observation
        state, observation = tree_where(transition.needs_reset, resets, (transition.state, observation))
        return state, observation, time_step

    def step(self, state: EnvState, action: Array, key: Array) -> tuple[EnvState, TimeStep]:
        transition, time_step = self._step_batch(state, action, jax.random.split(key, len(action)))
        return transition.state, time_step

    def close(self) -> None:
        """Do nothing, because a compiled environment holds no resources."""

    def raise_pending_error(self) -> None:
        """Do nothing, because a compiled environment has no host callbacks."""

    def compute_fingerprint(self) -> list[float]:
        # The parameters show differences that the first steps do not, such as a termination threshold.
        leaves = [leaf for leaf in jax.tree.leaves(self.params) if isinstance(leaf, int | float | np.ndarray | Array)]
        numeric = [np.ravel(leaf) for leaf in leaves if not jnp.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key)]
        params_summary = [fingerprint.summarize_values(values)[0] for values in numeric[: fingerprint.MAX_PARAM_COUNT]]
        return params_summary + fingerprint.summarize_compiled_episodes(self)

    def make_renderer(self, seed: int) -> "GymnaxRenderer":
        return GymnaxRenderer(self, seed)

    def check_contract(self) -> None:
        """Reset and step once, and raise a `UserError` that names an invalid result or a running normalizer."""
        key, actions = jax.random.key(0), self.spaces.actions
        reset_name, step_name = ("reset", "step") if self.keeps_state else ("reset_env", "step_env")
        with wrap_environment_errors(reset_name):
            observation, state = jax.jit(self.reset_single)(key)
        check_observation(reset_name, self.spaces, observation)
        action = fingerprint.select_first_action(self.spaces, observation)
        raw_action = jax.jit(lambda: actions.decode(jnp.asarray(action), jnp))()
        with wrap_environment_errors(step_name):
            result = jax.jit(self.step_single)(key, state, raw_action)
        check_step(step_name, self.spaces, result.final_observation, result.reward, result.terminated, result.truncated)

        def step_initial_state() -> object:
            noise = jax.tree.map(lambda leaf: leaf[0], self.sample_noise(key, 1, 1))
            return self.step_and_reset(self.reset(key, 1)[0], jnp.asarray(action)[None], noise)

        with wrap_environment_errors(f"{step_name} (its state must have the shapes of {reset_name}'s)"):
            jax.eval_shape(step_initial_state)
        if self.keeps_state:
            with wrap_environment_errors(step_name):
                gymnax_wrappers.check_layers(self.env, self.params, raw_action)
                gymnax_wrappers.check_truncation(self.env, self.params, raw_action)
                gymnax_wrappers.check_normalizers(self.env, self.params, self.spaces, raw_action)

    def reset_single(self, key: Array) -> tuple[RawObservation, EnvState]:
        """Reset one environment, and return its unencoded observation and its state."""
        return (self.env.reset if self.keeps_state else self.env.reset_env)(key, self.params)

    def step_single(self, key: Array, state: EnvState, action: RawAction) -> Transition:
        """Step one environment with an element of its action space."""
        if self._stepper:
            return self._stepper.step(key, state, action, self.params)
        observation, state, reward, terminated, _ = self.env.step_env(key, state, action, self.params)
        truncated = self.env.is_truncated(state, self.params)
        if self._is_shortened:
            truncated |= gymnax_wrappers.is_past_limit(self.env, state, self.params, self.time_limit)
        is_done = jnp.logical_or(terminated, truncated)
        return Transition(state, observation, observation, reward, terminated, truncated, is_done)

    def _reset_batch(self, keys: Array) -> tuple[EnvState, Observation]:
        observation, state = jax.vmap(self.reset_single)(keys)
        return remove_weak_types(state), self.spaces.encode(observation, jnp)

    def _step_batch(self, state: EnvState, action: Array, keys: Array) -> tuple[Transition, TimeStep]:
        transition = jax.vmap(self.step_single)(keys, state, self.spaces.actions.decode(action, jnp))
        terminated, truncated, needs_reset = (
            flags.reshape(len(keys)).astype(bool)
            for flags in (transition.terminated, transition.truncated, transition.needs_reset)
        )
        time_step = TimeStep(
            self.spaces.encode(transition.final_observation, jnp),
            transition.reward.reshape(len(keys)).astype(float),
            terminated | truncated if self.finite_horizon else terminated,
            truncated,
        )
        state = match_types(transition.state, state)
        return transition._replace(state=state, needs_reset=needs_reset), time_step


class GymnaxRenderer:
    """A `Renderer` that uses the environment's `render`, its image observation, or Gymnasium's classic control."""

    def __init__(self, adapter: GymnaxEnvironment, seed: int) -> None:
        self._adapter, self._step = adapter, jax.jit(adapter.step_single)
        self._name = getattr(adapter.env, "name", "")
        self.fps: float = CLASSIC_CONTROL_FPS.get(self._name, rendering.DEFAULT_FPS)
        self._render = self._select_render_method()
        self._key, key = jax.random.split(jax.random.key(seed))
        self.observation, self._state = adapter.env.reset(key, adapter.params)

    def step(self, action: RawAction) -> tuple[float, bool]:
        self._key, key = jax.random.split(self._key)
        transition = self._step(key, self._state, action)
        is_done = bool(np.any(transition.terminated) or np.any(transition.truncated))
        self.observation = jax.device_get(transition.final_observation)
        # After a wrapper's own reset, the state belongs to the next episode.
        if not is_done or transition.needs_reset:
            self._state = transition.state
        return float(transition.reward.item()), is_done

    def render_frame(self) -> np.ndarray:
        with wrap_environment_errors("render"), rendering.use_headless_drivers():
            return rendering.check_frame(self._render())

    def close(self) -> None:
        """Do nothing, because a compiled environment holds no resources."""

    def _select_render_method(self) -> Callable[[], object]:
        spaces = self._adapter.spaces
        module_name = getattr(getattr(self._adapter.env, "render", None), "__module__", None)
        # Where both exist, gymnax's own `render` shows no more than the observation, and is much slower.
        if rendering.has_visible_image(spaces) and (not module_name or module_name.startswith("gymnax.")):
            return lambda: rendering.render_observation(spaces, self.observation)
        if module_name:
            return self._call_render
        if self._name not in CLASSIC_CONTROL_FPS:
            raise rendering.make_render_error("it has no method render(state, params)")
        if not importlib.util.find_spec("pygame"):
            raise UserError(f"Rendering {self._name} needs pygame: pip install 'gymnasium[classic-control]'.")
        return self._render_classic_control

    def _render_classic_control(self) -> object:
        from gymnax.visualize.vis_gym import render_gym_frame

        return render_gym_frame(self._name, self._get_state_to_render(), self._adapter.params)

    def _get_state_to_render(self) -> EnvState:
        """Return the state on the host; the base environment's, unless the outermost wrapper defines `render`."""
        is_own_method = hasattr(type(self._adapter.env), "render")
        return jax.device_get(self._state if is_own_method else gymnax_wrappers.find_base_state(self._state))

    def _call_render(self) -> object:
        return rendering.capture_figure(
            lambda: self._adapter.env.render(self._get_state_to_render(), self._adapter.params)
        )


def _replace_params(params: GymnaxParams, changes: Mapping[str, object]) -> GymnaxParams:
    """Apply `changes`. An integer for a float parameter becomes a float, because gymnax's code needs equal dtypes."""

    def convert_value(default: object, value: object) -> object:
        if isinstance(value, list | tuple | Array) and not isinstance(default, tuple):
            return jnp.asarray(value, float if isinstance(default, float) else None)
        return float(value) if isinstance(default, float) and isinstance(value, int) else value

    return dataclasses.replace(
        params, **{name: convert_value(getattr(params, name), changes[name]) for name in changes}
    )
