"""From a config to the environment, the network, the normalizer and the updater of an on-policy algorithm."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from jaxpg.config.files import OBJECT_PREFIX
from jaxpg.config.presets import count_minibatch_rows
from jaxpg.config.schema import SETTINGS, Config
from jaxpg.config.setting import AUTO
from jaxpg.config.value_types import BUILT_IN_NETWORKS
from jaxpg.envs.protocol import Environment
from jaxpg.envs.registry import make_environment
from jaxpg.envs.spaces import Spaces
from jaxpg.errors import UserError, summarize_exception
from jaxpg.imports import import_reference
from jaxpg.networks.actor_critic import Architecture
from jaxpg.networks.model import Model
from jaxpg.training.normalization import NormalizerState
from jaxpg.training.published import get_published_network, make_published_updater
from jaxpg.training.state import Hyperparameters
from jaxpg.types import PRNGKey, PyTree
from jaxpg.updaters.protocol import InParts, Updater, at_once

# Indices into a batch are 32-bit integers.
MAX_BATCH_ELEMENTS = 2**31 - 1


def get_user_object(config: Config, name: str) -> object:
    """Return the setting `name`, which may hold the user's code. Raises UserError if a stored run only named it."""
    value = getattr(config, name)
    if isinstance(value, str) and value.startswith(OBJECT_PREFIX):
        raise UserError(
            f"This run was made with the object {value.removeprefix(OBJECT_PREFIX)}. Pass it again: {name}=... in"
            f" Python, or --{name} module:name."
        )
    return value


def _get_user_factory(config: Config, name: str) -> Callable[..., PyTree]:
    value = get_user_object(config, name)
    factory = import_reference(value) if isinstance(value, str) else value
    if not callable(factory):
        raise UserError(f"{name} must be a class or a function, not {factory!r}.")
    return factory


def make_config_environment(config: Config, check: bool = False) -> Environment:
    """Create the config's environment. With `check`, a few steps verify what it returns."""
    source = get_user_object(config, "env")
    finite_horizon = config.finite_horizon and config.uses("finite_horizon")
    return make_environment(
        source,
        config.get_env_params(),
        config.critic_keys,
        config.max_episode_steps,
        finite_horizon,
        check,
        allows_bytes=not config.normalise_observations,
        frame_stack=config.frame_stack,
        action_repeat=config.action_repeat,
        num_workers=None if config.num_workers == AUTO else config.num_workers,
        worker_timeout=config.worker_timeout,
    )


def count_envs(config: Config) -> int:
    """Return the number of environments in one run. The published updaters learn from one episode at a time."""
    return config.num_envs if config.uses("num_envs") else 1


def list_hyperparameter_names(config: Config) -> list[str]:
    """Return the algorithm's settings that may be traced."""
    return [name for name, setting in SETTINGS.items() if setting.traced and config.uses(name)]


def make_normalizer(config: Config, model: Model) -> NormalizerState:
    """Return the normalizer's state before any sample."""
    if not config.uses("normalise_observations"):
        return NormalizerState()
    return NormalizerState.create(model.sizes, config.normalise_observations, config.normalise_rewards)


def make_model(config: Config, spaces: Spaces) -> Model:
    """Build the config's network for `spaces`, as pure functions of its parameters."""
    head = spaces.head(math.log(config.initial_std))
    if config.as_published:
        if head.kind != "discrete":
            raise UserError("The originals take only Discrete actions. Leave out --as-published.")
        return Model.of(get_published_network(config), spaces.sizes, head)
    if config.network in BUILT_IN_NETWORKS:
        return Model.of(_choose_architecture(config, spaces).__call__, spaces.sizes, head)
    try:
        model = Model.of(_get_user_factory(config, "network"), spaces.sizes, head)
        _check_output_shapes(model)
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            "The network is built as Network(sizes, rngs) and called as network(observation, critic_observation), which"
            f" failed: {summarize_exception(error)}"
        ) from error
    return model


def _choose_architecture(config: Config, spaces: Spaces) -> Architecture:
    shape, image, kind = spaces.actor[0].shape, spaces.sizes.image, str(config.network)
    if kind == "auto":
        kind = "cnn" if spaces.has_large_image else "mlp"
    if kind == "cnn" and not image:
        raise UserError(f"--network cnn needs an image, but the observation has shape {shape}. Use --network mlp.")
    if config.shared_trunk and spaces.critic_only:
        raise UserError("A shared trunk would give the actor the critic's keys. Use --no-shared-trunk.")
    return Architecture(kind, config.hidden, config.activation, config.shared_trunk)


def _check_output_shapes(model: Model) -> None:
    batch_shape = (3,) if model.recurrent else (2, 3)

    def call_network(key: PRNGKey) -> PyTree:
        params = model.init(key)
        inputs = [jnp.zeros((*batch_shape, size)) for size in (model.sizes.observation, model.sizes.critic_observation)]
        hidden_state = [model.initial_hidden_state(params, *batch_shape)] if model.recurrent else []
        return model.module(params)(*inputs, *hidden_state)

    outputs, value, *_ = jax.eval_shape(call_network, jax.random.key(0))
    expected_shape = (*batch_shape, model.sizes.outputs)
    if (outputs.shape, value.shape) != (expected_shape, batch_shape):
        raise UserError(
            f"For a batch of shape {batch_shape} the network returned outputs of shape {outputs.shape} and values of"
            f" shape {value.shape}. They must be {expected_shape} and {batch_shape}."
        )


def make_updater(
    config: Config, model: Model, hyperparameters: Hyperparameters, map_microbatches: InParts = at_once
) -> Updater:
    """Build the config's updater. `hyperparameters` holds traced values that replace the config's."""

    def make_settings(settings_type: PyTree, **overrides: object) -> PyTree:
        values = {name: getattr(config, name) for name in settings_type._fields if name in SETTINGS}
        values |= {name: value for name, value in hyperparameters.items() if name in values}
        if "value_clip" in values and "value_clip" not in hyperparameters:
            values["value_clip"] = config.value_clip or None
        return settings_type(**values | overrides)

    if config.as_published:
        return make_published_updater(config, model, make_settings)
    spec = config.algorithm
    assert spec.settings_type and spec.updater
    settings = make_settings(import_reference(spec.settings_type))
    if config.updater:
        return _get_user_factory(config, "updater")(model, settings)
    factory = import_reference(spec.updater)
    return (partial(factory, in_parts=map_microbatches) if spec.batch == "rollout" else factory)(model, settings)


def check_batch_shape(config: Config, model: Model, step_count: int) -> None:
    """Raise UserError unless a batch of `step_count` steps divides into minibatches and is within the size limit."""
    if config.uses("minibatches"):
        row_count = count_minibatch_rows(config, model.recurrent)
        if row_count % config.minibatches:
            divisors = (n for n in range(1, min(row_count, 2**20) + 1) if row_count % n == 0)
            nearest = min(divisors, key=lambda n: abs(n - config.minibatches))
            rows = "environments (a recurrent network's minibatches are whole rollouts)" if model.recurrent else "steps"
            raise UserError(
                f"--minibatches {config.minibatches} does not divide the batch of {row_count} {rows}. Try --minibatches"
                f" {nearest}, or change --num-envs."
            )
    env_count, feature_count = count_envs(config), model.sizes.critic_observation
    if step_count * env_count * max(feature_count, config.epochs) > MAX_BATCH_ELEMENTS:
        length_flag = "--rollout-steps" if config.uses("rollout_steps") else "--max-episode-steps"
        raise UserError(
            f"A batch of {step_count:,} steps × {env_count:,} environments × {feature_count:,} features is past the"
            f" limit of {MAX_BATCH_ELEMENTS:,} numbers. Lower {length_flag} or --num-envs."
        )
