"""The stage of an on-policy group: its environment's failures, its evaluations and its results."""

import logging

import jax
import jax.numpy as jnp
import numpy as np

from jaxpg.config.setting import AUTO
from jaxpg.errors import UserError
from jaxpg.experiment.evaluator import Evaluator
from jaxpg.experiment.group_trainer import GroupPrograms, GroupTrainer
from jaxpg.experiment.runner import Runner
from jaxpg.experiment.selection import PolicySelector, select_runs
from jaxpg.experiment.stage import Stage
from jaxpg.parallel.population import Population, RunSpec
from jaxpg.storage.checkpoints import Checkpoint
from jaxpg.training.loop import ChunkLimits, ChunkMetrics, is_tree_finite
from jaxpg.training.state import PolicyState, TrainState
from jaxpg.types import Columns, PyTree

logger = logging.getLogger("jaxpg")


class _BufferOverflowError(Exception):
    """An episode was longer than the episode buffer."""


class PolicyStage(Stage):
    """Trains `runs`, which are all of the trainer's or, in a host environment, one of them."""

    def __init__(
        self, name: str, trainer: GroupTrainer, programs: GroupPrograms, runs: RunSpec, runner: Runner
    ) -> None:
        population = Population(programs.population, runs, trainer.imported_params)
        super().__init__(name, population, trainer.config.budget)
        self.programs, self._trainer, self._runner, self._config = programs, trainer, runner, trainer.config
        evaluator = Evaluator(
            programs.evaluation.result(),
            population.plan,
            trainer.evaluation_batch_size,
            trainer.evaluation_env,
            runner.raise_if_stopped,
        )
        self._selector = PolicySelector(self._config, evaluator, runs, runner.checkpoint, name)
        self._has_new_scores = False

    @property
    def _record(self) -> dict[str, PyTree]:
        return self._runner.checkpoint.record["stages"][self.name]

    def init_states(self) -> None:
        self.population.init_states()
        self.population.get_states(lambda state: state.collector)  # waits for the environment's reset
        self._trainer.env.raise_pending_error()

    def restore_states(self, checkpoint: Checkpoint) -> None:
        """Episodes in progress start anew where the checkpoint cannot hold them, or holds them in another form."""
        abstract_state = self.population.programs.abstract_state
        states = checkpoint.restore(self.name, _replace_env_carry(abstract_state, None))
        if abstract_state.collector.env_carry is not None:
            try:
                env_carry = checkpoint.restore(f"{self.name}/collector/env_carry", abstract_state.collector.env_carry)
                is_restored = not self._trainer.env.on_host or self._record["logged"] >= self.budget
            except UserError:
                is_restored = False
            if not is_restored:
                logger.warning("The environment's state cannot be restored: the episodes in progress start anew.")
                self.init_states()
                env_carry = self.population.get_states(lambda state: state.collector.env_carry)
            states = _replace_env_carry(states, env_carry)
        if any(failures := self._record.pop("env_failures", ())):
            states = self._reactivate_runs(states, np.array([bool(failure) for failure in failures]))
        self.population.set_states(states)

    def _reactivate_runs(self, states: TrainState, has_failed: np.ndarray) -> TrainState:
        """Let runs that the environment stopped continue with fresh episodes, since it may have been fixed."""
        self.init_states()
        fresh_carry = self.population.get_states(lambda state: state.collector.env_carry)
        states = _replace_env_carry(states, select_runs(has_failed, fresh_carry, states.collector.env_carry))
        counter = states.episode_count if self._config.unit == "episodes" else states.step_count
        self._record["logged"] = int(counter.to_numpy()[has_failed].min())
        self._record.pop("final_scores", None)
        diverged, metric_sums = states.diverged & ~has_failed, np.zeros_like(states.metric_sums)  # all sums are logged
        return states._replace(diverged=diverged, metric_sums=metric_sums)  # type: ignore[arg-type]

    def train_chunk(self, limits: ChunkLimits) -> ChunkMetrics:
        while True:
            try:
                return self.population.train_chunk(limits, self._validate_chunk)
            except _BufferOverflowError:
                self._grow_buffer()

    def _validate_chunk(self, metrics: ChunkMetrics) -> None:
        self._trainer.env.raise_pending_error()
        if metrics.overflowed.any():
            raise _BufferOverflowError

    def _grow_buffer(self) -> None:
        """Each batch's episodes are seeded afresh, so repeating the chunk gives the same ones."""
        states = self.population.get_states()
        self._trainer.grow_buffer()
        with self._runner.exclude_from_train_time(), self._runner.compiling():
            self.programs = self._trainer.compile_programs()
        self.population = Population(self.programs.population, self.population.runs, self._trainer.imported_params)
        self.population.set_states(states)
        self._record["buffer_length"] = self._trainer.agent.batch_length

    def get_next_evaluation(self) -> int:
        return self._selector.get_next_position()

    def evaluate(self, positions: np.ndarray, logged_position: int) -> Columns:
        interval = self._config.eval_every
        if not interval:
            return {}
        columns = {name: np.full(len(positions), np.nan) for name in ("eval_return", "sampled_return")}
        if positions.min() >= self.budget:
            final_scores = self.get_final_scores()
            return {name: final_scores[name] for name in columns}
        if interval == AUTO:
            if positions.min() >= self._selector.get_next_position():
                columns |= self._selector.evaluate_periodically(*self._get_policies(), positions)
        elif (is_due := (positions // interval > logged_position // interval) | (positions >= self.budget)).any():
            columns |= self._selector.evaluate_fully(*self._get_policies(), is_due)
        return columns

    def commit_evaluation(self) -> None:
        self._selector.commit_schedule()

    def finish(self) -> bool:
        self.get_final_scores()
        if not self._trainer.env.on_host and self.population.get_states(lambda state: state.diverged).any():
            with self._runner.exclude_from_train_time():
                self._record["env_failures"] = self._find_env_failures(self.population.get_states())
        return self._has_new_scores

    def get_env_failures(self) -> list[str | None]:
        """Return, for each run, how a compiled environment made it diverge. A host environment raises instead."""
        return self._record.get("env_failures", [None] * self.population.run_count)

    def get_final_scores(self) -> Columns:
        """Return the scores at the budget. The checkpoint keeps them, since computing them settles the best policy."""
        conditions = [self.budget, self._config.eval_episodes]
        if self._record.get("final_scores", {}).get("conditions") != conditions:
            with self._runner.exclude_from_train_time():
                columns = self._selector.evaluate_finally(*self._get_policies())
            values = {name: x.tolist() for name, x in columns.items()}
            self._record["final_scores"], self._has_new_scores = {"conditions": conditions, "columns": values}, True
        return {name: np.array(values) for name, values in self._record["final_scores"]["columns"].items()}

    def _get_policies(self) -> tuple[PolicyState, np.ndarray]:
        policies, step_count = self.population.get_states(lambda x: (PolicyState.from_train_state(x), x.step_count))
        return policies, step_count.to_numpy()

    def _find_env_failures(self, states: TrainState) -> list[str | None]:
        """Repeat the collection at which each run diverged, to tell a faulty environment from unstable learning."""
        plan, run_count = self.population.plan, self.population.run_count

        def check_batch(per_run: tuple[RunSpec, TrainState], shared: None) -> jax.Array:
            state = self.programs.population.from_stored_form(*per_run)
            collector, batch, _ = self._trainer.agent.algorithm.collect_batch(state, float(self.budget))
            next_observation = batch.next_observation if hasattr(batch, "next_observation") else batch.last_observation
            observations = (batch.observation, next_observation, collector.normalizer._replace(returns=None))
            return jnp.stack([is_tree_finite(observations), is_tree_finite(batch.reward)])

        check_slice = plan.jit_over_runs(check_batch)
        slices = plan.split_runs((self.population.runs, states), run_count)
        is_finite = plan.join_runs([check_slice(plan.put_slice(part), None) for part in slices], run_count)
        return [
            f"the environment returned {'a reward' if observation_ok else 'an observation'} of NaN or infinity"
            if diverged and not (observation_ok and reward_ok)
            else None
            for diverged, (observation_ok, reward_ok) in zip(states.diverged, is_finite, strict=True)
        ]


def _replace_env_carry(state: TrainState, env_carry: PyTree) -> TrainState:
    return state._replace(collector=state.collector._replace(env_carry=env_carry))
