"""Training one group of runs: the search on validation rows, the refit for the test figures, and the served model."""

import dataclasses
import enum
import math
from collections.abc import Sequence
from functools import partial
from typing import TypedDict

import jax
import numpy as np
from jaxtyping import Float

from jaxpg.config.presets import ROWS_PER_RUN
from jaxpg.config.setting import AUTO
from jaxpg.experiment.runner import Runner
from jaxpg.experiment.stage import Stage
from jaxpg.experiment.sweeps import RunGroup
from jaxpg.parallel.compiling import Compiler
from jaxpg.parallel.devices import get_devices
from jaxpg.parallel.population import Population, PopulationPrograms, RunSpec, compile_population
from jaxpg.parallel.sharding import ShardingPlan
from jaxpg.recommender.evaluation.held_out import HeldOutRows
from jaxpg.recommender.evaluation.metrics import Evaluator
from jaxpg.recommender.models.blending import blend_with_counts, count_transitions, list_count_shares
from jaxpg.recommender.pipeline.learners import CorrectedLearner, LogLearner, PublishedLearner, TrainingData
from jaxpg.recommender.pipeline.stored_models import StoredModel
from jaxpg.training.state import TrainState
from jaxpg.training.step import Algorithm
from jaxpg.types import PyTree

# Far apart, so that an early stop wins by a real margin and not by the noise of a small validation set.
STOP_FRACTIONS = (0.125, 0.25, 0.5, 1.0)
MAX_PADDED_STAGE_BYTES = 2**36
"""A stage that processes fewer bytes over all its updates takes about as long as a compilation or two."""


class Fit(enum.IntEnum):
    """A model's purpose. It is the `stage` column of the metrics, and the index of the subset of rows trained on."""

    SEARCH = 0
    REFIT = 1
    SERVE = 2
    TIME_SPLIT = 3


class Choice(TypedDict):
    """The settings that one run selected, and their validation score."""

    strength: float
    count_share: float
    steps: int
    validation: float | None


def format_stage_name(fit: Fit, group_index: int) -> str:
    """Return the name of a stage in the checkpoint, such as `refit0`."""
    return f"{fit.name.lower()}{group_index}"


class GroupTrainer:
    """Trains runs that share one program. Construction validates the settings, and compiles nothing.

    Args:
        index: The group's index.
        group: Its config and runs.
        data: What it trains on.
        progress_share: The group's fraction of the whole job.
    """

    def __init__(self, index: int, group: RunGroup, data: TrainingData, progress_share: float) -> None:
        self.index, self.config, self.runs = index, group.config, group.runs
        self._dataset, train, config = data.dataset, data.train, group.config
        learner_type = PublishedLearner if config.as_published else CorrectedLearner
        self.learner: LogLearner = learner_type(group, data)
        self._budget = self.learner.update_count * self.learner.rows_per_update
        strengths = (1.0,) if config.as_published else data.dataset.recipe.list_strengths(train)
        self._strengths = self._list_candidates("strength", (0.0,) if config.estimator == "basic" else strengths)
        self._count_shares = self._list_candidates(
            "count_share", (0.0,) if config.as_published else list_count_shares(train)
        )
        fractions = (1.0,) if config.steps or config.as_published else STOP_FRACTIONS
        self._stops = sorted(
            {math.ceil(x * self.learner.update_count) * self.learner.rows_per_update for x in fractions}
        )
        self._progress_share, self._stage_count = progress_share, 2
        self._programs: dict[ShardingPlan, PopulationPrograms] = {}

    def select_settings(
        self, runner: Runner, evaluator: Evaluator, rows: HeldOutRows, needs_scores: bool
    ) -> list[Choice]:
        """Return each run's choice, searching on the validation `rows` if there is more than one candidate.

        `needs_scores` forces the search, for runs that are ranked by their validation scores.
        """
        choices: list[Choice]
        if refit := runner.checkpoint.record["stages"].get(format_stage_name(Fit.REFIT, self.index)):
            choices = refit["choices"]
        elif needs_scores or self._strengths.size * self._count_shares.size * len(self._stops) > 1:
            choices = self._search(runner, evaluator, rows)
        else:
            strength, count_share = self._strengths.item(), self._count_shares.item()
            choices = [Choice(strength=strength, count_share=count_share, steps=self._budget, validation=None)]
        # A resume that extends the budget keeps the other choices.
        return [choice | {"steps": self._budget} for choice in choices] if self.config.steps else choices

    def train_models(self, runner: Runner, fits: Sequence[Fit], choices: list[Choice]) -> TrainState:
        """Train every run with its choice once for each of `fits`, in parallel, as the stage named by the first.

        Returns:
            The final states, whose first axis is `len(fits) * len(choices)` long. The runs vary fastest.
        """
        runs = jax.tree.map(lambda x: np.tile(x, len(fits)), self.runs)
        strengths = np.tile([choice["strength"] for choice in choices], len(fits))
        steps = np.tile([choice["steps"] for choice in choices], len(fits))
        population = self._make_population(runner, runs, np.repeat(fits, len(choices)), strengths, steps)
        return self._train_stage(runner, fits[0], population, int(steps.max()), 1.0, {"choices": choices})

    def _list_candidates(self, name: str, defaults: Sequence[float]) -> Float[np.ndarray, "runs candidates"]:
        """A value that the user set or swept is the only candidate."""
        value = self.runs.hyperparameters.get(name, getattr(self.config, name) if self.config.uses(name) else AUTO)
        candidates = np.array([defaults]) if isinstance(value, str) else np.reshape(value, (-1, 1))
        return np.broadcast_to(candidates, (len(self.runs.seed), candidates.shape[1]))

    def _search(self, runner: Runner, evaluator: Evaluator, rows: HeldOutRows) -> list[Choice]:
        """The checkpoint stores the scores at each stopping point, because training then overwrites the model."""
        stage_name, strength_count = format_stage_name(Fit.SEARCH, self.index), self._strengths.shape[1]
        runs = jax.tree.map(lambda x: np.repeat(x, strength_count), self.runs)
        fits, steps = (np.full(self._strengths.size, value) for value in (Fit.SEARCH, self._budget))
        population = self._make_population(runner, runs, fits, self._strengths.ravel(), steps)
        self._stage_count = 3
        transitions = count_transitions(evaluator.train, self._dataset.recipe.weights_counts_by_reward)

        def score_candidates(row: int) -> list[float]:
            policy = StoredModel(runner.checkpoint, stage_name, row, self._dataset, evaluator.train).make_policy()
            blends = (blend_with_counts(policy, transitions, x) for x in self._count_shares[row // strength_count])
            return [evaluator.compute_validation_score(blend, rows) for blend in blends]

        for start, stop in zip([0, *self._stops], self._stops, strict=False):
            self._train_stage(runner, Fit.SEARCH, population, stop, (stop - start) / self._budget, {})
            scores_by_stop = runner.checkpoint.record["stages"][stage_name].setdefault("scores", {})
            if str(stop) not in scores_by_stop:
                scores_by_stop[str(stop)] = [score_candidates(row) for row in range(population.run_count)]
        runner.checkpoint.remove(stage_name)
        # Of equal scores, the longest training wins, then the weakest correction, then the fewest counts.
        stops = self._stops[::-1]
        scores = np.reshape([scores_by_stop[str(stop)] for stop in stops], (len(stops), *self._strengths.shape, -1))
        choices = []
        for run, run_scores in enumerate(scores.swapaxes(0, 1)):
            stop_index, strength_index, share_index = np.unravel_index(run_scores.argmax(), run_scores.shape)
            choices.append(
                Choice(
                    strength=round(float(self._strengths[run, strength_index]), 7),
                    count_share=round(float(self._count_shares[run, share_index]), 7),
                    steps=stops[stop_index],
                    validation=float(run_scores.max()),
                )
            )
        return choices

    def _make_population(
        self, runner: Runner, runs: RunSpec, fits: np.ndarray, strengths: np.ndarray, steps: np.ndarray
    ) -> Population:
        config, learner = self.config, self.learner
        hyperparameters = {
            "subset": fits.astype(np.int32),
            "strength": strengths.astype(np.float32),
            "update_count": (steps // learner.rows_per_update).astype(np.float32),
        }
        runs = runs._replace(hyperparameters=runs.hyperparameters | hyperparameters)
        plan = self._choose_plan(len(fits))

        def make_algorithm(shared: PyTree) -> Algorithm:
            return Algorithm(partial(learner.make_components, shared), "steps")

        with runner.compiling(), Compiler(plan.platform, config.deterministic) as compiler:
            shared = learner.get_shared_arrays(int(fits[0]))
            # RecNN's arrays have another shape in each stage.
            if plan not in self._programs or config.as_published:
                self._programs[plan] = compile_population(make_algorithm, runs, plan, shared, compiler)
            return Population(self._programs[plan], runs, shared)

    def _choose_plan(self, run_count: int) -> ShardingPlan:
        """A short stage on a CPU reuses the search's program, even if that leaves a core with a padding run."""
        config, workload = self.config, self.learner.workload
        plan, search_plan = (
            ShardingPlan.choose(get_devices(config.devices), count, workload, bool(config.devices), config.slice_runs)
            for count in (run_count, max(self._strengths.size, run_count))
        )
        is_short = (
            plan.platform == "cpu" and workload.working_bytes * self.learner.update_count <= MAX_PADDED_STAGE_BYTES
        )
        return search_plan if is_short and search_plan.runs_per_device == 1 else plan

    def _train_stage(
        self, runner: Runner, fit: Fit, population: Population, steps: int, fraction: float, metadata: dict[str, object]
    ) -> TrainState:
        hyperparameters = population.runs.hyperparameters
        columns = {"stage": hyperparameters["subset"]}
        if self.config.uses("strength"):
            columns["strength"] = hyperparameters["strength"]
        stage = Stage(
            format_stage_name(fit, self.index),
            population,
            steps,
            progress_share=self._progress_share * fraction / self._stage_count,
            metadata=metadata | {"model": dataclasses.asdict(self.learner.model), "budget": self._budget},
            extra_columns=columns,
            log_every=max(self._budget // ROWS_PER_RUN, self.learner.rows_per_update),
        )
        return runner.train_stage(stage)
