"""One group of on-policy runs: its agent, its place on the devices, and its compiled programs."""

import dataclasses
import json
from collections import OrderedDict
from collections.abc import Hashable
from concurrent.futures import Future
from typing import NamedTuple

import jax
import numpy as np
from jax.stages import Compiled

from jaxpg.config.files import get_stored_settings
from jaxpg.config.references import list_code_references
from jaxpg.config.schema import SETTINGS, Config
from jaxpg.envs.spaces import Spaces
from jaxpg.errors import UserError
from jaxpg.experiment.evaluator import choose_batch_size, compile_evaluation
from jaxpg.experiment.sweeps import RunGroup
from jaxpg.interop.importing import map_imported_weights, overlay_params
from jaxpg.interop.state_dicts import ImportedWeights
from jaxpg.parallel import memory
from jaxpg.parallel.compiling import Compiler
from jaxpg.parallel.devices import get_devices
from jaxpg.parallel.population import PopulationPrograms, RunSpec, compile_population
from jaxpg.parallel.sharding import ShardingPlan, WorkloadSize
from jaxpg.training.agent import Agent, assemble_agent
from jaxpg.training.factories import count_envs, list_hyperparameter_names, make_config_environment
from jaxpg.training.state import PolicyState
from jaxpg.training.step import Algorithm
from jaxpg.types import PyTree
from jaxpg.updaters.episodic import get_block_length

MAX_HOST_ENVS = 16_384
# Without a time limit the episode buffer starts at this length, and grows by this factor when an episode needs it.
INITIAL_BUFFER_LENGTH, BUFFER_GROWTH = 1024, 4
# While a checkpoint is saved the host holds the live state, its copy, the packed arrays and what is read back.
STATE_COPY_COUNT = 4
MAX_CACHED_PROGRAMS = 16
_MEMORY_REMEDY = "Lower --num-envs, --rollout-steps, --hidden or --slice-runs"


class GroupPrograms(NamedTuple):
    population: PopulationPrograms
    evaluation: Future[Compiled]


_program_cache: OrderedDict[Hashable, GroupPrograms] = OrderedDict()


def clear_program_cache() -> None:
    """Drop the programs that later calls of `fit` in this process would reuse."""
    _program_cache.clear()


class GroupTrainer:
    """Checks a group on construction, and compiles it on demand."""

    def __init__(self, group: RunGroup, initial_weights: ImportedWeights | None = None) -> None:
        self.config, self.runs = group.config, _add_constant_hyperparameters(group)
        self.env = make_config_environment(self.config)
        # A host environment holds the episodes in progress, so evaluation needs its own.
        self.evaluation_env = make_config_environment(self.config) if self.env.on_host else self.env
        self.agent = self._assemble_agent(INITIAL_BUFFER_LENGTH)
        self.imported_params = (
            map_imported_weights(initial_weights, self.agent.model, self.env.spaces) if initial_weights else {}
        )
        self.evaluation_batch_size = choose_batch_size(self.agent, self.config.eval_episodes)
        if self.env.on_host and jax.process_count() > 1:
            raise UserError("A Gymnasium environment trains in one process. Leave out --coordinator.")
        if self.env.on_host and count_envs(self.config) > MAX_HOST_ENVS:
            raise UserError(f"A Gymnasium environment has at most {MAX_HOST_ENVS:,} copies. Lower --num-envs.")

    def close(self) -> None:
        """Close the simulators. They are built again if they are needed."""
        try:
            self.env.close()
        finally:
            self.evaluation_env.close()

    def estimate_state_bytes(self) -> int:
        """Return the host memory for the parameters, Adam's two moments and the best parameters of all runs."""
        return STATE_COPY_COUNT * len(self.runs.seed) * 4 * self.agent.model.parameter_count * np.float32().nbytes

    def adopt_stored_shapes(self, spaces: Spaces, buffer_length: int) -> None:
        """Continue with the spaces and the episode buffer that a checkpoint was made with."""
        self.env, self.evaluation_env = self.env.with_spaces(spaces), self.evaluation_env.with_spaces(spaces)
        self.agent = self._assemble_agent(max(buffer_length, self.agent.batch_length))

    def grow_buffer(self) -> None:
        self.agent = self._assemble_agent(BUFFER_GROWTH * self.agent.batch_length)

    def compile_programs(self) -> GroupPrograms:
        """Compile training and evaluation, or reuse the programs of an earlier group that differed only in numbers."""
        plan = self.choose_sharding()
        cache_key = self._get_cache_key(plan)
        programs = _program_cache.pop(cache_key, None) or self._compile(plan)
        for job in (programs.population.init_state, programs.population.train_chunk, programs.evaluation):
            available_bytes = memory.get_device_memory_bytes(plan.platform)
            required_bytes = memory.count_program_bytes(job.result())
            required_bytes *= len(plan.devices) if plan.platform == "cpu" else 1
            memory.require_memory("One update", required_bytes, available_bytes, _MEMORY_REMEDY)
        slice_bytes = memory.count_tree_bytes(programs.population.abstract_state)
        state_bytes = STATE_COPY_COUNT * slice_bytes * len(self.runs.seed) / plan.slice_size
        require_state_memory(state_bytes)
        if cache_key is not None:
            _program_cache[cache_key] = programs
            while len(_program_cache) > MAX_CACHED_PROGRAMS:
                _program_cache.popitem(last=False)
        return programs

    def choose_sharding(self) -> ShardingPlan:
        config, model, env_count = self.config, self.agent.model, count_envs(self.config)
        row_count = self.agent.batch_length * env_count
        if config.uses("minibatches"):
            gradient_row_count = row_count // config.minibatches
        else:
            gradient_row_count = get_block_length(model, env_count) * env_count
        batch_floats = row_count * (3 * model.sizes.critic_observation + 16)
        activation_floats = (row_count + 4 * gradient_row_count) * sum(config.hidden)
        working_bytes = 4 * (batch_floats + activation_floats + 8 * model.parameter_count)
        size = WorkloadSize(env_count, gradient_row_count, model.parameter_count, working_bytes, not self.env.on_host)
        devices = get_devices(config.devices)
        return ShardingPlan.choose(devices, len(self.runs.seed), size, bool(config.devices), config.slice_runs)

    def make_algorithm(self, plan: ShardingPlan, imported_params: PyTree) -> Algorithm:
        return dataclasses.replace(
            self.agent, sharding=plan, transform_params=lambda params: overlay_params(params, imported_params)
        ).algorithm

    def _assemble_agent(self, buffer_length: int) -> Agent:
        buffer_length = 0 if self.env.has_time_limit else min(buffer_length, self.env.time_limit)
        return assemble_agent(self.config, self.env, buffer_length)

    def _compile(self, plan: ShardingPlan) -> GroupPrograms:
        with Compiler(plan.platform, self.config.deterministic) as compiler:
            population = compile_population(
                lambda shared: self.make_algorithm(plan, shared), self.runs, plan, self.imported_params, compiler
            )
            evaluation = compile_evaluation(
                dataclasses.replace(self.agent, env=self.evaluation_env),
                self.runs,
                PolicyState.from_train_state(population.abstract_state),
                self.evaluation_batch_size,
                plan,
                compiler,
            )
        return GroupPrograms(population, evaluation)

    def _get_cache_key(self, plan: ShardingPlan) -> Hashable:
        """Return all that the programs depend on, or None if that includes the user's code or live simulators."""
        config = self.config
        if self.env.on_host or self.imported_params or _has_user_code(config):
            return None
        runtime_names = {"seed", "seeds", config.unit, *self.runs.hyperparameters}
        static_settings = {
            name: value
            for name, value in get_stored_settings(config).items()
            if name not in runtime_names and (name == "deterministic" or not SETTINGS[name].operational)
        }
        hyperparameter_types = {name: values.dtype.name for name, values in self.runs.hyperparameters.items()}
        description = json.dumps([static_settings, hyperparameter_types, config.unit], sort_keys=True)
        return description, self.env.spaces, self.evaluation_batch_size, plan, repr(jax.config.values)


def require_state_memory(state_bytes: float) -> None:
    remedy = "Lower --hidden, --num-envs or the number of runs"
    memory.require_memory("The state of these runs", state_bytes, memory.get_host_memory_bytes(), remedy)


def _has_user_code(config: Config) -> bool:
    has_objects = any(not isinstance(value, str) for value in (config.env, config.network, config.updater))
    has_object_params = any(not isinstance(value, str | int | float) for value in config.env_param.values())
    return has_objects or has_object_params or bool(list_code_references(config))


def _add_constant_hyperparameters(group: RunGroup) -> RunSpec:
    """Make every number an argument of the program, so that it serves other values too.

    A user's updater gets Python numbers for what is not swept, and a `value_clip` of 0 removes code.
    """
    config, runs = group
    names = [] if config.updater else list_hyperparameter_names(config)
    constants = {
        name: np.full(len(runs.seed), getattr(config, name), np.float32)
        for name in names
        if name != "value_clip" or config.value_clip
    }
    return runs._replace(hyperparameters=constants | runs.hyperparameters)
