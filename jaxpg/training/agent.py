"""The functional API: an on-policy algorithm in an environment, as pure functions."""

import dataclasses
import math
from collections.abc import Callable
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpg.config.presets import resolve_config
from jaxpg.config.schema import SETTINGS, Config
from jaxpg.config.setting import format_flag
from jaxpg.envs.protocol import Environment
from jaxpg.errors import UserError, make_unknown_name_error
from jaxpg.maths.counters import UInt64
from jaxpg.networks.model import Model
from jaxpg.training.acting import Actor, choose_action
from jaxpg.training.collectors import make_episode_collector, make_rollout_collector
from jaxpg.training.explicit_sharding import call_with_auto_axes
from jaxpg.training.factories import (
    check_batch_shape,
    count_envs,
    list_hyperparameter_names,
    make_config_environment,
    make_model,
    make_normalizer,
    make_updater,
)
from jaxpg.training.loop import ChunkLimits, train_chunk
from jaxpg.training.observations import encode_observations, get_batch_shape
from jaxpg.training.state import Hyperparameters, PolicyState, TrainState
from jaxpg.training.step import Algorithm, Components, compute_episode_means
from jaxpg.types import HiddenState, Metrics, Params, PRNGKey, PyTree
from jaxpg.updaters.protocol import InParts, at_once


class Sharding(Protocol):
    """How one run's arrays are divided among devices and cores."""

    @property
    def splits_envs(self) -> bool: ...

    def shard_by_env(self, tree: PyTree, axis: int) -> PyTree: ...

    @property
    def map_microbatches(self) -> InParts: ...


class _NoSharding:
    splits_envs = False
    map_microbatches = staticmethod(at_once)

    def shard_by_env(self, tree: PyTree, axis: int) -> PyTree:
        return tree


@dataclasses.dataclass(frozen=True, eq=False)
class Agent:
    """An algorithm, a network and an environment. `make_agent` creates one.

    Its methods are pure functions of a `TrainState`, for use under `jit`, `vmap`, `scan` and sharding.
    """

    config: Config
    env: Environment
    model: Model
    batch_length: int
    """The steps of each environment in a batch: the rollout's length, or the episode buffer's."""
    sharding: Sharding = dataclasses.field(default_factory=_NoSharding)
    transform_params: Callable[[Params], Params] = lambda params: params
    """Applied to the freshly initialized parameters."""

    @property
    def algorithm(self) -> Algorithm:
        return Algorithm(self._make_components, self.config.unit, self.config.precision)

    def init_state(self, key: PRNGKey, hyperparameters: Hyperparameters | None = None) -> TrainState:
        """Initialize the network, the optimizer and the environments.

        Args:
            key: The run's root key. `jax.random.key(s)` gives the run that `fit` trains with `seed=s`.
            hyperparameters: Scalars that replace numbers of the config (`lr`, `gamma`, `clip`, ...) or parameters of
                the environment. They may be traced.

        Returns:
            The state before the first update.

        Raises:
            UserError: If a hyperparameter is unknown, is no scalar, or determines the shape of an array.
        """
        return call_with_auto_axes(self.algorithm.init_state, key, self._check_hyperparameters(hyperparameters or {}))

    def train_step(self, state: TrainState) -> tuple[TrainState, Metrics]:
        """Collect one batch and update the parameters with it.

        Schedules run over the config's budget, and keep their final values after it. Unlike `make_train`, this
        applies an update even if it is not finite.

        Args:
            state: From `init_state` or an earlier call.

        Returns:
            The next state, and scalar metrics named as the columns of metrics.csv. `return` and `length` are means
            over the episodes that ended in this batch, and NaN if none did.
        """
        return call_with_auto_axes(self._train_step, state)

    def _train_step(self, state: TrainState) -> tuple[TrainState, Metrics]:
        state, metrics, statistics = self.algorithm.collect_and_update(state, float(self.config.budget))
        episode_means = compute_episode_means(statistics.episode_sums or {}, statistics.episode_count)
        return state, _get_counters(state) | episode_means | metrics

    def init_hidden_state(self, state: TrainState, batch_size: int | None = None) -> HiddenState:
        """Return the hidden state at the start of an episode, for one environment or `batch_size` of them.

        It is None for a network that is not recurrent.
        """
        hidden_state = self.model.initial_hidden_state(state.params, batch_size or 1)
        return hidden_state if batch_size else jax.tree.map(lambda x: x[0], hidden_state)

    def select_action(
        self, state: TrainState, observation: PyTree, key: PRNGKey | None = None, hidden_state: HiddenState = None
    ) -> Array | tuple[Array, HiddenState]:
        """Return the policy's action, in the form that the environment's `step` accepts.

        Args:
            state: The run whose parameters and normalizer are used.
            observation: A raw observation of the environment, behind any number of batch axes.
            key: Samples the action. With None, the action is the mode of the distribution.
            hidden_state: For a recurrent network, with the same batch axes. None starts an episode.

        Returns:
            The action. For a recurrent network, the action and the next hidden state.
        """
        batch_shape = get_batch_shape(self.env.spaces, observation)
        if hidden_state is None:
            hidden_state = self.init_hidden_state(state, math.prod(batch_shape))
        else:
            hidden_state = jax.tree.map(lambda x: x.reshape(-1, *x.shape[len(batch_shape) :]), hidden_state)
        features = encode_observations(self.env.spaces, observation, jnp)
        outputs = choose_action(self.model, PolicyState.from_train_state(state), features, hidden_state, key)
        action, hidden_state = jax.tree.map(lambda x: x.reshape(batch_shape + x.shape[1:]), outputs)
        action = self.env.spaces.actions.decode(action, jnp)
        return (action, hidden_state) if self.model.recurrent else action

    def get_env(self, hyperparameters: Hyperparameters) -> Environment:
        """Return the environment with those of `hyperparameters` that are its parameters."""
        return self.env.with_params({name: value for name, value in hyperparameters.items() if name not in SETTINGS})

    def _check_hyperparameters(self, hyperparameters: Hyperparameters) -> Hyperparameters:
        known_names = [*list_hyperparameter_names(self.config), *sorted(self.env.traceable_params - set(SETTINGS))]
        for name, value in hyperparameters.items():
            if name in SETTINGS and name not in known_names:
                raise UserError(
                    f"{name} cannot be a hyperparameter of {self.config.family}: set it in the Config. The"
                    f" hyperparameters are: {', '.join(known_names)}."
                )
            if name not in known_names:
                raise make_unknown_name_error("hyperparameter", name, known_names)
            if np.shape(value):
                raise UserError(f"The hyperparameter {name} has shape {np.shape(value)}. Give a scalar, or use vmap.")
        return {name: jnp.asarray(x, float if name in SETTINGS else None) for name, x in hyperparameters.items()}

    def _make_components(self, hyperparameters: Hyperparameters) -> Components:
        config, collects_rollouts = self.config, self.config.algorithm.batch == "rollout"
        # An updater of rollouts divides its own rows, through `map_microbatches`.
        model = dataclasses.replace(self.model, shards_envs=self.sharding.splits_envs and not collects_rollouts)
        if "initial_std" in hyperparameters:
            head = model.head._replace(initial_log_std=jnp.log(hyperparameters["initial_std"]))
            model = dataclasses.replace(model, head=head)
        actor = Actor(self.get_env(hyperparameters), model, count_envs(config), self.sharding.shard_by_env)
        make_collector = make_rollout_collector if collects_rollouts else make_episode_collector
        gamma = hyperparameters.get("gamma", config.gamma)
        return Components(
            init_params=lambda key: self.transform_params(model.init(key)),
            collector=make_collector(actor, self.batch_length, make_normalizer(config, model), gamma),
            updater=make_updater(config, model, hyperparameters, self.sharding.map_microbatches),
        )


def assemble_agent(config: Config, env: Environment, max_episode_length: int = 0) -> Agent:
    """Build the network for the environment, and check the batch's shape.

    Args:
        config: Resolved settings of one run.
        env: The environment.
        max_episode_length: The length of the episode buffer; by default the environment's time limit.
    """
    model = make_model(config, env.spaces)
    collects_rollouts = config.algorithm.batch == "rollout"
    batch_length = config.rollout_steps if collects_rollouts else max_episode_length or env.time_limit
    check_batch_shape(config, model, batch_length)
    return Agent(config, env, model, batch_length)


def make_agent(config: Config) -> Agent:
    """Create the pure functions of an on-policy algorithm.

    Args:
        config: The algorithm, the environment and their settings. The preset fills in the rest, as in `fit`.
            `seed`, `seeds`, and the device and output settings have no effect: keys and sharding are the caller's.

    Returns:
        An agent with `init_state`, `train_step` and `select_action`.

    Raises:
        UserError: If the config has a sweep or `init_from`, or if its environment cannot be compiled.
    """
    config = resolve_config(config)
    if config.algorithm.batch == "log":
        raise UserError(f"algo={config.algo!r} learns from a log, not in an environment. Use jaxpg.fit.")
    for name, remedy in {"sweep": "vmap over hyperparameters", "init_from": "jaxpg.fit"}.items():
        if getattr(config, name):
            raise UserError(f"make_agent and make_train do not take {name} ({format_flag(name)}). Use {remedy}.")
    env = make_config_environment(config, check=True)
    if env.on_host:
        raise UserError(
            "A Gymnasium environment keeps its state in Python, so it cannot be part of a pure function. Use a gymnax"
            " environment, or jaxpg.fit or jaxpg.Learner."
        )
    return assemble_agent(config, env)


def make_train(config: Config) -> Callable[..., tuple[TrainState, Metrics]]:
    """Create a pure function that trains one run to the config's budget.

    Args:
        config: As for `make_agent`. `log_every` sets the interval between rows of metrics.

    Returns:
        `train(key, hyperparameters=None)`, whose arguments are those of `Agent.init_state`. It returns the final
        state, and metrics named as the columns of metrics.csv, each of shape (rows,). `step` and `episodes` are
        floats, and the state has the exact counts. A row in which no episode ended has a `return` of NaN.
        A run that diverges stays at its last finite state, and its `diverged` is True.
    """
    agent = make_agent(config)
    config, interval = agent.config, agent.config.log_every
    if config.algorithm.batch == "rollout" and config.unit == "steps":
        interval = max(interval, config.num_envs * config.rollout_steps)
    positions = np.append(np.arange(0, config.budget, interval, dtype=np.int64), config.budget)
    position_words = UInt64._make([(positions >> 32).astype(np.uint32), positions.astype(np.uint32)])
    row_bounds = jax.tree.map(lambda x: x[:-1], position_words), jax.tree.map(lambda x: x[1:], position_words)

    def train_row(state: TrainState, bounds: tuple[UInt64, UInt64]) -> tuple[TrainState, Metrics]:
        limits = ChunkLimits(*bounds, budget=float(config.budget), max_update_count=np.iinfo(np.int32).max)
        state, chunk = train_chunk(agent.algorithm, state, limits)
        episode_means = compute_episode_means(chunk.episode_sums, chunk.summed_episode_count)
        update_means = {name: total / chunk.summed_update_count for name, total in chunk.update_sums.items()}
        return state, _get_counters(state) | episode_means | update_means | {"diverged": state.diverged}

    def train(key: PRNGKey, hyperparameters: Hyperparameters | None = None) -> tuple[TrainState, Metrics]:
        state = agent.init_state(key, hyperparameters)
        return call_with_auto_axes(lambda state: lax.scan(train_row, state, row_bounds), state)

    return train


def _get_counters(state: TrainState) -> Metrics:
    """Steps and episodes are floats, since they may exceed 32 bits."""
    return {
        "step": state.step_count.to_float(),
        "episodes": state.episode_count.to_float(),
        "updates": state.update_count,
    }
