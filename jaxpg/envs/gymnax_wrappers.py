"""Stepping a gymnax wrapper, or a subclass with its own `step` or `reset`, as gymnax itself does.

gymnax resets inside the base environment's `step`, and reports the episode's last observation in
`info["final_observation"]`, which most wrappers do not transform. So the functions here work on shallow copies of the
wrappers around a modified base environment. The user's objects are never modified.
"""

import dataclasses
from collections.abc import Callable, Container, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments.environment import Environment
from gymnax.wrappers.purerl import GymnaxWrapper
from jax import Array, lax

from jaxpg.envs.compiled.state_types import match_types, remove_weak_types
from jaxpg.envs.normalizer_probe import EPISODE_LENGTH, PROBE_SIGNAL, is_normalized, reject_normalizer
from jaxpg.envs.protocol import EnvState
from jaxpg.envs.spaces import MASK_KEY, RawAction, RawObservation, Spaces
from jaxpg.envs.validation import wrap_environment_errors
from jaxpg.errors import UserError

type GymnaxEnv = Any
"""A gymnax `Environment`, or a wrapper, which forwards attributes and has no common base class with it."""
type GymnaxParams = Any
"""A dataclass with the field `max_steps_in_episode`."""


type Methods = Mapping[str, Callable[..., object]]


class Transition(NamedTuple):
    """One step of one environment."""

    state: EnvState
    observation: RawObservation
    """The observation of `state`, which follows the environment's own reset if there was one."""
    final_observation: RawObservation
    """The observation before any reset."""
    reward: Array
    terminated: Array
    truncated: Array
    needs_reset: Array
    """The episode ended, and the environment did not reset itself."""


def has_own_step(env: GymnaxEnv) -> bool:
    """Return whether `env` is more than its `reset_env` and `step_env`."""
    return any(
        getattr(type(env), name, None) is not getattr(Environment, name) or name in vars(env)
        for name in ("step", "reset")
    )


def read_spaces(env: GymnaxEnv, params: GymnaxParams, critic_keys: tuple[str, ...] = ()) -> Spaces:
    """Return the spaces that `env` declares for `params`."""
    with wrap_environment_errors("observation_space"):
        observation_space = env.observation_space(params)
    with wrap_environment_errors("action_space"):
        action_space = env.action_space(params)
    return Spaces.of(observation_space, action_space, critic_keys)


def is_past_limit(env: GymnaxEnv, state: EnvState, params: GymnaxParams, time_limit: int) -> Array:
    """Return whether a base environment's `state` has reached `time_limit`. Only this test sees the changed limit."""
    is_truncated = env.is_truncated(state, dataclasses.replace(params, max_steps_in_episode=time_limit))
    return jnp.logical_or(is_truncated, getattr(state, "time", 0) >= time_limit)


def find_base_state(state: EnvState) -> EnvState:
    """Return the innermost node of `state` with a `time` attribute, or `state` itself if there is none."""

    def is_inner_state(node: object) -> bool:
        return node is not state and hasattr(node, "time")

    inner_states = filter(is_inner_state, jax.tree.leaves(state, is_leaf=is_inner_state))
    return next(map(find_base_state, inner_states), state)


def override_methods(env: GymnaxEnv, make_methods: Callable[[GymnaxEnv], Methods]) -> GymnaxEnv:
    """Copy `env` and the layers in its attributes, and override methods of each copy.

    Args:
        env: A wrapper or a base environment.
        make_methods: Takes a layer around the modified inner layers, and returns functions to replace its methods.
    """

    def make_instance(cls: type, excluded_names: Container[str] = ()) -> GymnaxEnv:
        instance: GymnaxEnv = object.__new__(cls)  # `copy.copy` recurses without end in a wrapper's `__getattr__`.
        instance.__dict__.update({name: value for name, value in attributes.items() if name not in excluded_names})
        return instance

    attributes = {
        name: override_methods(value, make_methods) if _is_layer(value) else value for name, value in vars(env).items()
    }
    methods = {name: staticmethod(method) for name, method in make_methods(make_instance(type(env))).items()}
    return make_instance(type(type(env).__name__, (type(env),), methods), methods)


def override_base_methods(env: GymnaxEnv, make_methods: Callable[[GymnaxEnv], Methods]) -> GymnaxEnv:
    """Apply `override_methods` to the layers that subclass gymnax's `Environment`."""
    return override_methods(env, lambda layer: make_methods(layer) if isinstance(layer, Environment) else {})


class WrapperStepper:
    """Steps `env` through its own `step`, and recovers the last observation of each episode.

    That observation comes from a second step with the same key, in which no layer sees an inner layer's episode end.
    """

    def __init__(self, env: GymnaxEnv, max_episode_steps: int) -> None:
        """`max_episode_steps` truncates episodes before the environment's own limit; 0 does not."""

        def truncate_early(base: GymnaxEnv) -> Methods:
            return {"is_truncated": lambda state, params: is_past_limit(base, state, params, max_episode_steps)}

        self.max_episode_steps = max_episode_steps
        self.env = override_base_methods(env, truncate_early) if max_episode_steps else env
        self.endless_env = override_methods(override_base_methods(env, _disable_auto_reset), _hide_episode_end)

    def step(self, key: Array, state: EnvState, action: RawAction, params: GymnaxParams) -> Transition:
        """Step one environment."""
        observation, next_state, reward, terminated, truncated, _ = self.env.step(key, state, action, params)
        endless_observation, endless_state, *_ = self.endless_env.step(key, state, action, params)
        time, next_time, endless_time = map(_find_time, (state, next_state, endless_state))
        if self.max_episode_steps:
            if not hasattr(find_base_state(state), "time"):
                raise UserError(
                    "--max-episode-steps needs a gymnax EnvState, with its `time`, in the environment's state. Set the"
                    " environment's own limit with --env-param max_steps_in_episode=N."
                )
            truncated = jnp.logical_or(truncated, next_time >= self.max_episode_steps)
        is_done = jnp.any(jnp.logical_or(terminated, truncated))
        final_observation = jax.tree.map(partial(jnp.where, is_done), endless_observation, observation)
        # A wrapper may end an episode without resetting the base environment, whose time then keeps running.
        needs_reset = is_done & (next_time > time) & (next_time == endless_time)
        return Transition(next_state, observation, final_observation, reward, terminated, truncated, needs_reset)


def check_layers(env: GymnaxEnv, params: GymnaxParams, action: RawAction) -> None:
    """Raise a `UserError` for a layer that gymnax would bypass, or whose last observation cannot be recovered."""
    class_name, inner_layers = type(env).__name__, list(filter(_is_layer, vars(env).values()))
    for name in ("reset", "step"):
        if hasattr(type(env), f"{name}_env") and not hasattr(type(env), name):
            raise UserError(
                f"{class_name} defines {name}_env but no {name}, so gymnax never calls it. Define {name} in a wrapper,"
                " or subclass gymnax's Environment."
            )
    for layer in inner_layers:
        check_layers(layer, params, action)
    if inner_layers or not has_own_step(env):
        return
    key = jax.random.key(0)
    try:
        results = jax.device_get(jax.jit(lambda: env.step(key, env.reset(key, params)[1], action, params))())
    except Exception:  # An outer wrapper converts `params` or `action`, so this layer cannot be stepped alone.
        return
    observation, _, _, terminated, truncated, info = results
    is_reported = "final_observation" in info
    # Without a base environment to modify, the reported observation is the only source.
    if is_reported and not isinstance(env, Environment) and not (terminated or truncated):
        is_reported = all(map(np.array_equal, *map(jax.tree.leaves, (observation, info["final_observation"]))))
    if not is_reported:
        raise UserError(
            f'{class_name}.step must set info["final_observation"] to its observation before any reset, which is needed'
            " to bootstrap after a time limit."
        )


def check_truncation(env: GymnaxEnv, params: GymnaxParams, action: RawAction) -> None:
    """Raise a `UserError` if episodes outlast `max_steps_in_episode`, where evaluation would stop them."""
    key, calls = jax.random.key(0), []

    def is_truncated(*arguments: object) -> Array:
        calls.append(arguments)
        return jnp.bool_(True)

    probed_env = override_base_methods(env, lambda base: {"is_truncated": is_truncated})
    results = jax.jit(lambda: probed_env.step(key, probed_env.reset(key, params)[1], action, params))()
    _, _, _, terminated, truncated, _ = results
    if calls and not (terminated or truncated):
        raise UserError(
            f"{type(env).__name__} continues an episode after its base environment's truncation, so"
            " max_steps_in_episode is not the maximum episode length. Return `truncated` from the wrapper, or implement"
            " it as an Environment with its own step_env and max_steps_in_episode."
        )


def check_normalizers(env: GymnaxEnv, params: GymnaxParams, spaces: Spaces, action: RawAction) -> None:
    """Raise a `UserError` if `env` normalizes observations or rewards with statistics that outlive an episode."""
    key = jax.random.key(0)

    def run_probe(replaced_dtype: type) -> tuple[Array, Array]:
        def step(state: EnvState, inputs: tuple[Array, Array]) -> tuple[EnvState, tuple[Array, Array]]:
            probed_env = _inject_signal(env, replaced_dtype, *inputs)
            observation, next_state, reward, *_ = probed_env.step(key, state, action, params)
            return match_types(next_state, state), (spaces.encode(observation, jnp).critic, reward)

        is_last = jnp.arange(PROBE_SIGNAL.size) % EPISODE_LENGTH == EPISODE_LENGTH - 1
        _, state = _inject_signal(env, replaced_dtype, jnp.zeros(()), is_last[0]).reset(key, params)
        return lax.scan(step, remove_weak_types(state), (jnp.ravel(PROBE_SIGNAL), is_last))[1]

    # A valid wrapper may refuse floats in place of integer observations, for example to use them as indices.
    for replaced_dtype in (jnp.number, jnp.floating):
        try:
            outputs = jax.device_get(jax.jit(partial(run_probe, replaced_dtype))())
        except Exception:
            continue
        detected = (is_normalized(np.reshape(values, (*PROBE_SIGNAL.shape, -1))) for values in outputs)
        reject_normalizer(f"{type(env).__name__} or a wrapper inside it", *detected)
        return


def _disable_auto_reset(base: GymnaxEnv) -> Methods:
    def step_env(*arguments: object, **keywords: object) -> tuple[object, ...]:
        observation, state, reward, terminated, info = base.step_env(*arguments, **keywords)
        return observation, state, reward, jnp.zeros_like(terminated), info

    return {"step_env": step_env, "is_truncated": lambda state, params: jnp.bool_(False)}


def _hide_episode_end(layer: GymnaxEnv) -> Methods:
    """Return a `step` that never ends an episode, and that returns the observation before the layer's own reset."""

    def step(key: Array, state: EnvState, *arguments: object, **keywords: object) -> tuple[object, ...]:
        observation, next_state, reward, terminated, truncated, info = layer.step(key, state, *arguments, **keywords)
        if _get_shapes(info.get("final_observation")) == _get_shapes(observation):
            was_reset = jnp.any(jnp.logical_or(terminated, truncated) & (_find_time(next_state) <= _find_time(state)))
            observation = jax.tree.map(partial(jnp.where, was_reset), info["final_observation"], observation)
        flags = map(jnp.zeros_like, (terminated, truncated))
        return observation, next_state, reward, *flags, {**info, "final_observation": observation}

    return {"step": step}


def _inject_signal(env: GymnaxEnv, replaced_dtype: type, signal: Array, is_last: Array) -> GymnaxEnv:
    """Return `env` over a base environment that returns `signal` as its reward and in its observation."""

    def fill_observation(observation: RawObservation, value: Array | float) -> RawObservation:
        def fill_leaf(path: tuple[object, ...], leaf: Array) -> Array:
            is_replaced = jnp.issubdtype(jnp.result_type(leaf), replaced_dtype) and MASK_KEY not in str(path)
            return jnp.full(jnp.shape(leaf), value, jnp.result_type(leaf, float)) if is_replaced else leaf

        return jax.tree.map_with_path(fill_leaf, observation)

    def make_methods(base: GymnaxEnv) -> Methods:
        def reset_env(*arguments: object, **keywords: object) -> tuple[object, ...]:
            observation, state = base.reset_env(*arguments, **keywords)
            return fill_observation(observation, 0.0), state

        def step_env(*arguments: object, **keywords: object) -> tuple[object, ...]:
            observation, state, _, _, info = base.step_env(*arguments, **keywords)
            return fill_observation(observation, signal), state, signal, is_last, info

        return {"reset_env": reset_env, "step_env": step_env, "is_truncated": lambda *_: jnp.bool_(False)}

    # Only the innermost layer, so that a wrapper that subclasses `Environment` processes the signal.
    return override_base_methods(
        env, lambda base: {} if any(map(_is_layer, vars(base).values())) else make_methods(base)
    )


def _is_layer(value: object) -> bool:
    return not isinstance(value, type) and (
        isinstance(value, Environment | GymnaxWrapper) or (hasattr(value, "default_params") and hasattr(value, "step"))
    )


def _find_time(state: EnvState) -> Array:
    """Return the base environment's step counter, or 0 if it has none."""
    return jnp.asarray(getattr(find_base_state(state), "time", 0))


def _get_shapes(observation: RawObservation) -> object:
    return jax.tree.map(jnp.shape, observation)
