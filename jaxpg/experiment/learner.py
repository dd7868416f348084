"""`Learner`: an updater for people who run their own data loop."""

import os
import secrets
from collections import deque
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpg.config.files import OBJECT_PREFIX
from jaxpg.config.presets import resolve_config
from jaxpg.config.schema import Config
from jaxpg.envs.spaces import Space, Spaces
from jaxpg.errors import UserError
from jaxpg.experiment.experience import (
    Experience,
    convert_episodes,
    convert_rollout,
    encode_continuous_action,
    get_log_scale,
)
from jaxpg.experiment.init_from import apply_imported_settings, read_initial_tensors
from jaxpg.experiment.learner_storage import STAGE_NAME, save_learner_checkpoint
from jaxpg.experiment.loading import load
from jaxpg.experiment.policy import Policy
from jaxpg.interop.importing import map_imported_weights, overlay_params
from jaxpg.interop.state_dicts import parse_state_dict
from jaxpg.networks.model import Observation
from jaxpg.storage.checkpoints import Checkpoint
from jaxpg.storage.run_directory import require_no_run
from jaxpg.training.acting import apply_policy
from jaxpg.training.batches import init_episode_totals
from jaxpg.training.external import ActionIntervals, make_external_collector
from jaxpg.training.factories import make_model, make_normalizer, make_updater
from jaxpg.training.loop import is_tree_finite
from jaxpg.training.observations import check_numbers, check_observation_values, encode_observations, get_batch_shape
from jaxpg.training.state import EnvCarry, Hyperparameters, PolicyState, TrainState
from jaxpg.training.step import Algorithm, Components, KeyPurpose, compute_episode_means, use_matmul_precision
from jaxpg.types import HiddenState, Metrics, Params, PyTree
from jaxpg.updaters.protocol import Episodes, Rollout

MAX_REMEMBERED_STEPS = 4096
_SCHEDULE_SETTINGS = ("lr_end", "clip_end", "entropy_end")


class _LoopState(NamedTuple):
    """What a learner remembers about the caller's N environments."""

    acting_hidden_state: HiddenState
    rollout_hidden_state: HiddenState
    """The hidden state before the first step of the next rollout."""
    totals: Array


class Learner:
    """PPO or an episodic updater behind NumPy arrays. It owns the normalizer, the schedules and the hidden states.

    Args:
        observation_space: The Gymnasium space of one environment's observations.
        action_space: The Gymnasium space of its actions.
        config: The algorithm and its settings. `env` is not used, and neither is its preset. Schedules run over `steps`
            or `episodes`; without such a budget the learning rate is constant. `out`, if set, is checked at once,
            and is the default directory of `save_checkpoint`.

    Raises:
        UserError: If a space or a setting is not supported.
    """

    def __init__(self, observation_space: Space, action_space: Space, config: Config | None = None) -> None:
        config = config or Config()
        if config.out:
            require_no_run(Path(config.out))
        spaces = Spaces.of(observation_space, action_space, config.critic_keys)
        adapts_minibatches = "minibatches" not in config.explicit_values
        self._build(_resolve_learner_config(config), spaces, adapts_minibatches)
        imported_params = {}
        if config.init_from:
            imported_params = map_imported_weights(parse_state_dict(read_initial_tensors(config)), self._model, spaces)
        self._state = jax.jit(self._init_state)(imported_params)

    def _build(self, config: Config, spaces: Spaces, adapts_minibatches: bool) -> None:
        self.config, self._spaces, self._adapts_minibatches = config, spaces, adapts_minibatches
        self._model = make_model(config, spaces)
        self._loop_state: _LoopState | None = None
        # The hidden state before each recent `sample_actions`, in case the caller discards steps before a rollout.
        self._recent_hidden_states: deque[HiddenState] = deque(maxlen=MAX_REMEMBERED_STEPS)
        self._sample_count, self._has_acted_since_update, self._identifier = 0, False, secrets.token_hex(8)
        self._jitted_sample, self._jitted_update = jax.jit(self._sample), jax.jit(self._update)

    @property
    def params(self) -> Params:
        """The network's parameters, as nested dicts of arrays."""
        return self._state.params

    @property
    def step_count(self) -> int:
        """The number of environment steps that the learner has been updated with."""
        return int(self._state.step_count.to_numpy())

    def policy(self, seed: int = 0) -> Policy:
        """Return a snapshot of the current policy, to evaluate or deploy without touching the learner's state."""
        return Policy(self._model, self._spaces, jax.device_get(PolicyState.from_train_state(self._state)), seed)

    def sample_actions(
        self, observations: PyTree, episode_start: PyTree = None, return_log_prob: bool = False
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """Sample one action for each of N environments.

        Args:
            observations: Raw observations of shape (N, *observation_shape), or a dict of such arrays.
            episode_start: Shape (N,): which observations are the first of an episode. A recurrent network requires it.
            return_log_prob: Also return each action's log-probability, of shape (N,).

        Returns:
            Elements of the action space, of shape (N, *action_shape).
        """
        spaces = self._spaces._replace(critic_only=())
        batch_shape = get_batch_shape(spaces, observations, "observations")
        if len(batch_shape) != 1 or not batch_shape[0]:
            raise UserError(f"observations has the batch shape {batch_shape}; expected (N,), for N environments.")
        check_observation_values(spaces, observations, "observations")
        loop_state, hidden_state = None, None
        if self._model.recurrent:
            episode_start = _check_episode_start(episode_start, batch_shape)
            loop_state = self._get_loop_state(*batch_shape)
            hidden_state = loop_state.acting_hidden_state
        policy, features = PolicyState.from_train_state(self._state), encode_observations(spaces, observations, np)
        sample_index = np.uint32(self._sample_count % 2**32)
        sample, log_prob, start_state, next_state = self._jitted_sample(
            policy, features, hidden_state, episode_start if loop_state else None, sample_index
        )
        if loop_state:
            rollout_state = loop_state.rollout_hidden_state if self._has_acted_since_update else start_state
            if loop_state is not self._loop_state:  # other environments
                self._recent_hidden_states.clear()
            self._recent_hidden_states.append(start_state)
            self._loop_state = _LoopState(next_state, rollout_state, loop_state.totals)
        self._sample_count, self._has_acted_since_update = self._sample_count + 1, True
        actions = np.array(spaces.actions.decode(np.asarray(sample), np))
        return (actions, np.asarray(log_prob) - get_log_scale(spaces.actions)) if return_log_prob else actions

    def update_policy(
        self,
        observation: PyTree,
        action: PyTree,
        reward: PyTree,
        terminated: PyTree,
        truncated: PyTree,
        next_observation: PyTree,
        log_prob: PyTree = None,
    ) -> dict[str, float]:
        """Update the parameters with experience that the current policy collected.

        PPO takes T consecutive steps of N environments: every argument has the leading axes (T, N).

        The episodic updaters take whole episodes of any lengths: every argument is a list with one entry for each
        episode, whose leading axis is that episode's steps. For `terminated`, `truncated` and `next_observation`, the
        last step's value alone is enough. Arrays with the leading axes (T,) or (T, N) work too, if their last step
        ends an episode.

        Args:
            observation: The raw observations that were acted on. For a Dict space, a dict of arrays.
            action: The actions, as the environment received them.
            reward: The raw rewards.
            terminated: Whether the step reached a terminal state.
            truncated: Whether a time limit ended the episode at that step.
            next_observation: The observation after each step, before any reset.
            log_prob: For PPO: the acting policy's log-probability of each action. By default it is computed.

        Returns:
            The metrics, named as the columns of metrics.csv. `return` and `length` are NaN if no episode ended.

        Raises:
            UserError: If a shape, dtype or value is wrong, if the update is not finite, or if the learning rate has
                reached 0. The learner is then unchanged.
        """
        self._require_learning_rate()
        experience = Experience(observation, action, reward, terminated, truncated, next_observation, log_prob)
        batch: Rollout | Episodes
        if self.config.algorithm.batch == "rollout":
            batch = convert_rollout(self._spaces, experience)
            step_count, env_count = batch.reward.shape
            loop_state, recent_states = self._get_loop_state(env_count), self._recent_hidden_states
            is_remembered = loop_state is self._loop_state and step_count <= len(recent_states)
            hidden_state = recent_states[-step_count] if is_remembered else loop_state.rollout_hidden_state
            batch, totals = batch._replace(memory=hidden_state), loop_state.totals
        else:
            pads_episode_count = not (self.config.as_published or self.config.updater)
            batch, totals = convert_episodes(self._spaces, experience, pads_episode_count), None
        state, carry, metrics, is_finite = self._jitted_update(self._state, batch, totals)
        if not is_finite:
            raise UserError(
                "This update made a parameter or a loss NaN or infinite, so it was discarded. Check the scale of the"
                " rewards and observations, or lower lr."
            )
        if carry:
            self._loop_state = _LoopState(carry.hidden_state, carry.hidden_state, carry.totals)
        self._state, self._has_acted_since_update = state, False
        self._recent_hidden_states.clear()
        return self._get_counters() | {name: float(value) for name, value in jax.device_get(metrics).items()}

    def save_checkpoint(self, output_directory: str | os.PathLike[str] | None = None) -> None:
        """Save the whole state as a run directory, which `load_checkpoint`, `jaxpg.load` and the commands open.

        Saving again to the same directory adds a checkpoint. A directory that holds another run is rejected.

        Args:
            output_directory: By default the config's `out`, or the directory that the learner was loaded from.
        """
        if not (output_directory := output_directory or self.config.out):
            raise UserError("save_checkpoint needs an output_directory, since the config has no `out`.")
        stage = {"runs": [0], "logged": 0, "spaces": self._spaces}
        learner_record = {
            "identifier": self._identifier,
            "adapts_minibatches": self._adapts_minibatches,
            "sample_count": self._sample_count,
            "has_acted_since_update": self._has_acted_since_update,
            "env_count": len(self._loop_state.totals) if self._loop_state else 0,
        }
        checkpoint = Checkpoint({"stages": {STAGE_NAME: stage}, "marks": {}, "learner": learner_record}, {})
        state, loop_state = jax.tree.map(lambda x: np.asarray(x)[None], (_drop_key(self._state), self._loop_state))
        checkpoint.store(STAGE_NAME, state)
        checkpoint.store(f"{STAGE_NAME}/loop", loop_state)
        save_learner_checkpoint(Path(output_directory), self.config, checkpoint, self._get_counters())

    @classmethod
    def load_checkpoint(
        cls,
        run_directory: str | os.PathLike[str],
        network: object = None,
        updater: object = None,
        trust_code: bool = False,
        steps: int | None = None,
        episodes: int | None = None,
    ) -> Self:
        """Continue exactly from a saved learner, or from the last state of the best run that `fit` stored.

        Args:
            run_directory: From `save_checkpoint` or `fit`.
            network: Your own network's class, if the run was made with one.
            updater: Your own updater's factory, likewise.
            trust_code: Allow importing the modules that the run names as `module:name`.
            steps: A new budget, over which the schedules are stretched.
            episodes: A new budget in episodes.
        """
        result = load(run_directory, network=network, updater=updater, trust_code=trust_code)
        result.require_trusted_code(("network", "updater"))
        run, stage, row = result.locate_run(None)
        checkpoint, record = result.checkpoint, result.checkpoint.record.get("learner", {})
        budget = {name: value for name, value in {"steps": steps, "episodes": episodes}.items() if value}
        config = _resolve_learner_config(result.get_run_config(run).replace(init_from="", out=run_directory, **budget))
        learner = cls.__new__(cls)
        spaces = Spaces.from_json(checkpoint.record["stages"][stage]["spaces"])
        learner._build(config, spaces, record.get("adapts_minibatches", False))
        abstract_state = _drop_key(jax.eval_shape(learner._init_state, {}))
        state = jax.tree.map(jnp.asarray, checkpoint.restore_row(stage, abstract_state, row))
        learner._state = state._replace(key=jax.random.key(config.seed))
        if record:
            learner._identifier, learner._sample_count = record["identifier"], record["sample_count"]
            learner._has_acted_since_update = record["has_acted_since_update"]
        if env_count := record.get("env_count"):
            learner._loop_state = checkpoint.restore_row(f"{stage}/loop", learner._get_loop_state(env_count), row)
        return learner

    def _get_counters(self) -> dict[str, float]:
        episode_count, update_count = int(self._state.episode_count.to_numpy()), int(self._state.update_count)
        return {"step": self.step_count, "episodes": episode_count, "updates": update_count}

    def _get_loop_state(self, env_count: int) -> _LoopState:
        """Another number of environments means other environments, whose episodes have not started."""
        if self._loop_state and len(self._loop_state.totals) == env_count:
            return self._loop_state
        hidden_state = self._model.initial_hidden_state(self.params, env_count)
        return _LoopState(hidden_state, hidden_state, init_episode_totals(env_count))

    def _require_learning_rate(self) -> None:
        config = self.config
        position = self._get_counters()["episodes" if config.unit == "episodes" else "step"]
        if config.uses("lr_end") and config.lr_end == 0 and position >= config.budget:
            raise UserError(
                f"The budget of {config.unit}={config.budget:,} is used up, and with lr_end=0 the learning rate is now"
                f" 0. Give the Config or load_checkpoint a larger {config.unit}, or set lr_end above 0."
            )

    def _make_algorithm(
        self,
        config: Config,
        imported_params: PyTree = None,
        batch: Rollout | Episodes | None = None,
        totals: Array | None = None,
    ) -> Algorithm:
        model, intervals = self._model, _get_action_intervals(self._spaces)

        def make_components(hyperparameters: Hyperparameters) -> Components:
            normalizer = make_normalizer(config, model)
            return Components(
                init_params=lambda key: overlay_params(model.init(key), imported_params),
                collector=make_external_collector(model, normalizer, config.gamma, intervals, batch, totals),
                updater=make_updater(config, model, hyperparameters),
            )

        return Algorithm(make_components, config.unit, config.precision)

    def _init_state(self, imported_params: PyTree) -> TrainState:
        return self._make_algorithm(self.config, imported_params).init_state(jax.random.key(self.config.seed))

    def _sample(
        self,
        policy: PolicyState,
        features: Observation,
        hidden_state: HiddenState,
        episode_start: Array | None,
        sample_index: Array,
    ) -> tuple[Array, Array, HiddenState, HiddenState]:
        model = self._model
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(self.config.seed), KeyPurpose.ACTING), sample_index)
        if episode_start is not None:
            hidden_state = model.reset_hidden_state(policy.params, hidden_state, episode_start)
        with use_matmul_precision(self.config.precision):
            distribution, next_hidden_state = apply_policy(model, policy, features, hidden_state)
        sample = scored_action = distribution.sample(model.sample_noise(key, features.actor.shape[:-1]))
        if _get_action_intervals(self._spaces):  # the caller sees the action after clipping
            decoded = jnp.asarray(self._spaces.actions.decode(sample, jnp)).reshape(sample.shape)
            with jax.numpy_rank_promotion("allow"):
                scored_action = encode_continuous_action(self._spaces.actions, decoded)  # type: ignore[arg-type,assignment]
        return sample, distribution.log_prob(scored_action), hidden_state, next_hidden_state

    def _update(
        self, state: TrainState, batch: Rollout | Episodes, totals: Array | None
    ) -> tuple[TrainState, EnvCarry | None, Metrics, Array]:
        config, (step_count, env_count) = self.config, batch.reward.shape
        if config.uses("minibatches"):
            row_count, rows = (env_count, "sequences") if self._model.recurrent else (step_count * env_count, "steps")
            if self._adapts_minibatches:
                divisors = [count for count in range(1, config.minibatches + 1) if row_count % count == 0]
                config = config.replace(minibatches=max(divisors))
            elif row_count % config.minibatches:
                raise UserError(f"minibatches={config.minibatches} does not divide this batch of {row_count} {rows}.")
        algorithm = self._make_algorithm(config, batch=batch, totals=totals)
        state, metrics, statistics = algorithm.collect_and_update(state, float(config.budget))
        is_finite = is_tree_finite((PolicyState.from_train_state(state), metrics))
        metrics = compute_episode_means(statistics.episode_sums or {}, statistics.episode_count) | metrics
        carry, collector = state.collector.env_carry, state.collector._replace(env_carry=None)
        return state._replace(collector=collector), carry, metrics, is_finite


def _resolve_learner_config(config: Config) -> Config:
    if config.algorithm.batch == "log":
        raise UserError(f"algo={config.algo!r} learns from a log. Use jaxpg.fit.")
    if config.sweep or config.seeds > 1:
        raise UserError("A Learner trains one run. Leave out sweep and seeds, and create one Learner for each run.")
    if not config.budget:
        unset_names = [name for name in _SCHEDULE_SETTINGS if config.uses(name) and name not in config.explicit_values]
        config = config.replace(**dict.fromkeys(unset_names, 1.0))
    config = config.replace(env=f"{OBJECT_PREFIX}Learner", eval_every=0)
    return resolve_config(apply_imported_settings(config), env_preset=False)


def _get_action_intervals(spaces: Spaces) -> ActionIntervals | None:
    actions = spaces.actions
    if actions.kind != "continuous":
        return None
    encode = partial(encode_continuous_action, actions)
    rounding = 0.5 * (np.dtype(actions.dtype).kind != "f")
    low, high, zero = np.array(actions.low), np.array(actions.high), np.zeros(len(actions.low))
    with np.errstate(over="ignore"):
        return ActionIntervals(*np.float32([encode(low), encode(high), encode(zero + rounding) - encode(zero)]))


def _check_episode_start(episode_start: PyTree, batch_shape: tuple[int, ...]) -> np.ndarray:
    if episode_start is None:
        raise UserError(f"A recurrent network needs episode_start, of shape {batch_shape}, to reset its hidden state.")
    flags = check_numbers("episode_start", episode_start)
    if flags.shape != batch_shape:
        raise UserError(f"episode_start has shape {flags.shape}; expected {batch_shape}.")
    return flags.astype(bool)


def _drop_key(state: TrainState) -> TrainState:
    return state._replace(key=None)  # type: ignore[arg-type]
