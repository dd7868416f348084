"""MuJoCo Playground environments, stepped inside the compiled program."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple, cast

import jax
from jax import Array
from mujoco import mjx
from mujoco_playground import MjxEnv, State, dm_control_suite, locomotion, manipulation, registry

from jaxpg.envs.compiled.dynamics import FrameFunction, StepResult
from jaxpg.envs.compiled.environment import CompiledEnvironment, adapt_dynamics
from jaxpg.envs.compiled.mujoco_rendering import open_mujoco_renderer
from jaxpg.envs.compiled.physics import DEFAULT_EPISODE_LENGTH, PhysicsDynamics, remove_training_wrappers
from jaxpg.envs.protocol import AdapterOptions
from jaxpg.envs.registry import EnvironmentSource
from jaxpg.envs.spaces import RawAction, RawObservation
from jaxpg.errors import UserError, make_unknown_name_error

RANDOMIZATION_PARAM = "domain_randomization"

type Randomizer = Callable[[mjx.Model, Array], tuple[mjx.Model, mjx.Model]]
"""Maps a model and N keys to a model with batched fields, and the `in_axes` that mark those fields."""


class PlaygroundState(NamedTuple):
    """One environment's state."""

    env_state: State
    model_leaves: dict[int, Array]
    """The episode's randomized leaves of the model, by their index in the flattened model."""


def get_factory(name: str) -> Callable[..., tuple[MjxEnv, Randomizer | None]]:
    """Return the factory of a registered environment. Its parameters override the environment's config."""
    # `registry.ALL_ENVS` lacks the environments that were registered after its import.
    names = [*dm_control_suite.ALL_ENVS, *locomotion.ALL_ENVS, *manipulation.ALL_ENVS]
    if name not in names:
        raise make_unknown_name_error("Playground environment", name, names)

    def load_env(domain_randomization: object = False, **overrides: object) -> tuple[MjxEnv, Randomizer | None]:
        config = registry.get_default_config(name)
        if "action_repeat" in overrides:
            raise UserError("A Playground environment ignores its parameter action_repeat. Use --action-repeat.")
        for key in overrides:
            if key.partition(".")[0] not in config:
                raise make_unknown_name_error("environment parameter", key, [*config, RANDOMIZATION_PARAM])
        env = registry.load(name, config, ({"impl": "jax"} if "impl" in config else {}) | overrides)
        return env, _select_randomizer(domain_randomization, lambda: registry.get_domain_randomizer(name))

    return load_env


def make_adapter(source: EnvironmentSource, options: AdapterOptions, check: bool) -> CompiledEnvironment:
    """Adapt an `MjxEnv`, or a pair of one and its randomizer; see `SuiteModule`."""
    source.reject_unknown_params("episode_length", RANDOMIZATION_PARAM)
    env, randomizer = source.instance if isinstance(source.instance, tuple) else (source.instance, None)
    env, episode_length = remove_training_wrappers(env)
    if RANDOMIZATION_PARAM in source.params:
        randomizer = _select_randomizer(source.params[RANDOMIZATION_PARAM], lambda: randomizer)
    if getattr(env.mjx_model, "impl", mjx.Impl.JAX) != mjx.Impl.JAX:
        raise UserError(
            f"The environment uses MJX's implementation {env.mjx_model.impl.value!r}, but jaxpg supports only 'jax'."
            " Load it with config_overrides={'impl': 'jax'}."
        )
    if episode_length is None:
        episode_length = getattr(getattr(env, "_config", None), "episode_length", DEFAULT_EPISODE_LENGTH)
    time_limit = cast(int, source.params.get("episode_length", episode_length))
    return adapt_dynamics(PlaygroundDynamics(env, time_limit, randomizer), options, check)


class PlaygroundDynamics(PhysicsDynamics):
    """A Playground environment. With a randomizer, each episode has its own model."""

    def __init__(self, env: MjxEnv, time_limit: int, randomizer: Randomizer | None) -> None:
        super().__init__(env, time_limit)
        self._randomizer = randomizer

    def reset_env(self, key: Array) -> tuple[PlaygroundState, RawObservation]:
        model_leaves = {}
        if self._randomizer:
            key, model_key = jax.random.split(key)
            model, in_axes = self._randomizer(self.env.mjx_model, model_key[None])
            leaves, structure = jax.tree.flatten(model)
            for index, axis in enumerate(structure.flatten_up_to(in_axes)):  # type: ignore[attr-defined]
                if axis is not None:
                    model_leaves[index] = leaves[index].squeeze(axis)
        with self._use_model(model_leaves):
            state, observation = super().reset_env(key)
        return PlaygroundState(state, model_leaves), observation

    def step_env(self, state: PlaygroundState, action: RawAction) -> StepResult:
        with self._use_model(state.model_leaves):
            result = super().step_env(state.env_state, action)
        return result._replace(state=state._replace(env_state=result.state))

    def open_renderer(self) -> AbstractContextManager[FrameFunction | None]:
        def get_pose(state: PlaygroundState) -> dict[str, Array]:
            return {name: getattr(state.env_state.data, name) for name in ("qpos", "mocap_pos", "mocap_quat")}

        self.fps = 1 / self.env.dt
        return open_mujoco_renderer(self.env.mj_model, get_pose)

    @contextmanager
    def _use_model(self, model_leaves: Mapping[int, Array]) -> Iterator[None]:
        """Replace leaves of the environment's model within the block, as Playground's own wrapper does."""
        if not model_leaves:
            yield
            return
        env = self.env.unwrapped
        nominal_model = env._mjx_model
        leaves, structure = jax.tree.flatten(nominal_model)
        env._mjx_model = jax.tree.unflatten(
            structure, [model_leaves.get(index, leaf) for index, leaf in enumerate(leaves)]
        )
        try:
            yield
        finally:
            env._mjx_model = nominal_model


def _select_randomizer(value: object, get_default: Callable[[], Randomizer | None]) -> Randomizer | None:
    if callable(value):
        return value
    if not isinstance(value, bool):
        raise UserError(f"{RANDOMIZATION_PARAM} must be true, false or a function (model, rng), not {value!r}.")
    randomizer = get_default() if value else None
    if value and randomizer is None:
        raise UserError(
            f"The environment has no domain randomizer. Pass env_param={{{RANDOMIZATION_PARAM!r}: function}}, or return"
            " (environment, function) from your factory."
        )
    return randomizer
