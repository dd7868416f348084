"""The pipeline of `--algo topk`: select on validation rows, evaluate on test rows, then train on all rows."""

import dataclasses
import shutil
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from jaxpg.config.schema import Config
from jaxpg.config.setting import AUTO
from jaxpg.errors import UserError
from jaxpg.experiment.loading import load
from jaxpg.experiment.pipeline import RunSummaries
from jaxpg.experiment.runner import Runner
from jaxpg.experiment.sweeps import describe_runs, plan_groups
from jaxpg.parallel.collectives import is_main_process
from jaxpg.recommender.data.interactions import Interactions
from jaxpg.recommender.data.splits import Split, is_selected_by_reward
from jaxpg.recommender.evaluation.held_out import select_test_rows, select_validation_rows
from jaxpg.recommender.evaluation.metrics import Evaluator, Figures, describe_log, replace_non_finite
from jaxpg.recommender.models.policy import make_history_model, transfer_params
from jaxpg.recommender.pipeline.dataset import INTERACTIONS, Dataset, get_simulator
from jaxpg.recommender.pipeline.learners import WARM_START_PREFIX, TrainingData
from jaxpg.recommender.pipeline.result import RecommenderResult
from jaxpg.recommender.pipeline.stages import Choice, Fit, GroupTrainer, format_stage_name
from jaxpg.recommender.pipeline.stored_models import StoredModel, get_abstract_params
from jaxpg.recommender.serving.recommender import Recommender, ServingOptions
from jaxpg.recommender.serving.requests import read_requests
from jaxpg.storage.checkpoints import Checkpoint, flatten_with_keys
from jaxpg.storage.metrics import concatenate_rows
from jaxpg.storage.run_directory import CHECKPOINTS, METRICS
from jaxpg.types import PyTree

MAX_UPDATE_BYTES = 2**35


class RecommenderPipeline:
    """Implements `Pipeline`. Construction reads the log and validates all that needs no compilation."""

    open_result = staticmethod(RecommenderResult.open)

    def __init__(self, config: Config, resuming: bool = False) -> None:
        self._config, path = config, Path(config.out)
        if config.out and not resuming and (path / INTERACTIONS).exists():
            raise UserError(f"{path} already has {INTERACTIONS!r}, where a run keeps its log. Choose another --out.")
        self._is_stored = resuming and any((path / name).exists() for name in (INTERACTIONS, CHECKPOINTS))
        earlier = _load_earlier_run(config.init_from) if config.init_from and not self._is_stored else None
        dataset = Dataset.load(path) if self._is_stored else Dataset.read(config, earlier.dataset if earlier else None)
        self._split = dataset.make_split(config)
        self._time_split = dataset.make_time_split(config, self._split)
        train, groups = dataset.interactions.select_rows(self._split.is_train), plan_groups(config)
        if earlier:
            # In a sweep, any width but the earlier model's is rejected.
            for width in {group.config.width for group in groups}:
                dataset = dataclasses.replace(dataset, warm_start=_make_warm_start(earlier, train, width))
        self._dataset = dataset
        filters_by_default = train.has_users and not train.has_common_repeats
        self._filter_seen = filters_by_default if config.filter_seen == AUTO else bool(config.filter_seen)
        subsets = [self._split.is_train, ~self._split.is_test, np.ones(len(dataset.interactions), bool)]
        subsets += [~self._time_split.is_test] if self._time_split else []
        data = TrainingData(dataset, train, subsets, self._filter_seen)
        self._trainers = [GroupTrainer(index, group, data, 1 / len(groups)) for index, group in enumerate(groups)]
        for workload in (trainer.learner.workload for trainer in self._trainers):
            if workload.working_bytes > MAX_UPDATE_BYTES:
                raise UserError(
                    f"An update of {workload.gradient_row_count:,} rows and {workload.parameter_count:,} parameters "
                    f"needs about {workload.working_bytes / 2**30:.0f} GiB. Lower --batch-rows, --negatives or --width."
                )

    def check_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Accept the checkpoint: it always fits the run directory's own copy of the log."""

    def train(self, runner: Runner) -> RunSummaries:
        """Store the dataset, train and evaluate every run, and return their summaries."""
        new_directory = None if self._is_stored else runner.run_directory
        if new_directory:
            self._dataset.save(new_directory.path)
        try:
            return self._train_groups(runner)
        except BaseException:
            # A new run that fails before it has logged or saved anything leaves nothing behind.
            if new_directory and not _has_progress(new_directory.path):
                shutil.rmtree(new_directory.path / INTERACTIONS, ignore_errors=True)
            raise

    def make_result(self, runner: Runner, summary: dict[str, PyTree], run_directory: Path | None) -> RecommenderResult:
        """Return what `fit` returns."""
        metrics = None if run_directory else concatenate_rows(runner.metric_rows)
        result = RecommenderResult(self._config, runner.checkpoint, summary, run_directory, metrics, is_main_process())
        result.dataset = self._dataset
        return result

    def _train_groups(self, runner: Runner) -> RunSummaries:
        runner.checkpoint.record["filter_seen"] = self._filter_seen
        interactions = self._dataset.interactions
        test_rows = select_test_rows(interactions, self._split.is_test)
        log = describe_log(interactions, self._dataset.mapping, self._split.description, test_rows, self._filter_seen)
        users = f"{log['users']:,} users" if log["users"] else "no users"
        runner.monitor.print_message(self._dataset.mapping)
        runner.monitor.print_message(f"{log['rows']:,} rows, {users}, {log['items']:,} items; {log['split']}.")
        resumed_from = sum(stage["logged"] for stage in runner.checkpoint.record["stages"].values())
        summaries: RunSummaries = {}
        for trainer in self._trainers:
            summaries |= self._train_group(runner, trainer)
        # The runner counts every return to a stage as a resume, and the search returns after each validation.
        runner.resumed_from = resumed_from

        baselines = self._make_evaluator(~self._split.is_test).evaluate_baselines(test_rows)
        evaluation = {"steps": self._config.steps, "log": log, "baselines": baselines}
        if self._time_split:
            time_rows = select_test_rows(interactions, self._time_split.is_test)
            time_baselines = self._make_evaluator(~self._time_split.is_test).evaluate_baselines(time_rows)
            for name, figures in time_baselines.items():
                _move_off_policy_value(figures, baselines[name])
            evaluation["time_split"] = {"test_rows": len(time_rows.rewarded.item), "baselines": time_baselines}
        runner.summary_entries["evaluation"] = evaluation
        return summaries

    def _train_group(self, runner: Runner, trainer: GroupTrainer) -> RunSummaries:
        choices = trainer.select_settings(
            runner,
            self._make_evaluator(self._split.is_train),
            select_validation_rows(self._dataset.interactions, self._split.is_validation),
            needs_scores=len(describe_runs(self._config)) > 1,
        )
        refit_states = trainer.train_models(runner, [Fit.REFIT, *[Fit.TIME_SPLIT] * bool(self._time_split)], choices)
        serve_states = trainer.train_models(runner, [Fit.SERVE], choices)
        diverged = np.reshape(refit_states.diverged, (-1, len(choices))).any(0) | serve_states.diverged
        test_figures = self._evaluate_models(runner, trainer, choices, self._split, 0, not self._time_split)
        if self._time_split:
            time_figures = self._evaluate_models(runner, trainer, choices, self._time_split, len(choices), True)
            for figures, time_split_figures in zip(test_figures, time_figures, strict=True):
                _move_off_policy_value(time_split_figures, figures)
                figures["time_split"] = time_split_figures
        summaries = {}
        for row, (run_index, choice) in enumerate(zip(trainer.runs.run_index.tolist(), choices, strict=True)):
            summaries[run_index] = {
                "steps": min(choice["steps"], int(refit_states.update_count[row]) * trainer.learner.rows_per_update),
                "status": "diverged" if diverged[row] else "ok",
                **test_figures[row],
                "validation": choice["validation"],
                "chosen": {name: x for name, x in choice.items() if name != "validation" and self._config.uses(name)},
            }
        return replace_non_finite(summaries)

    def _evaluate_models(
        self,
        runner: Runner,
        trainer: GroupTrainer,
        choices: Sequence[Choice],
        split: Split,
        first_row: int,
        estimates_value: bool,
    ) -> list[Figures]:
        """Return each run's figures on the test rows of `split`, for the refit stage's models from `first_row` on."""
        config, evaluator = trainer.config, self._make_evaluator(~split.is_test)
        rows, stage_name = (
            select_test_rows(split.interactions, split.is_test),
            format_stage_name(Fit.REFIT, trainer.index),
        )
        has_behaviour = evaluator.train.propensity is None and not (config.as_published and config.estimator == "basic")
        slate_sizes = trainer.runs.hyperparameters.get("slate_size", np.full(len(choices), config.slate_size))
        all_figures = []
        for row, choice in enumerate(choices):
            model = StoredModel(runner.checkpoint, stage_name, first_row + row, self._dataset, evaluator.train)
            policy = model.make_policy(choice["count_share"])
            behaviour = model.make_behaviour(choice["count_share"]) if has_behaviour and estimates_value else None
            evaluator = dataclasses.replace(evaluator, slate_size=round(float(slate_sizes[row])))
            figures = evaluator.compute_test_figures(policy, rows, behaviour)
            if "off_policy" in figures and is_selected_by_reward(split):
                figures["off_policy"]["too_thin"] = "each user's last row is selected by its reward; use --split time"
            all_figures.append(
                figures | self._compute_true_values(Recommender(policy, evaluator.train, False), evaluator)
            )
        return all_figures

    def _compute_true_values(self, recommender: Recommender, evaluator: Evaluator) -> Figures:
        if not (simulator := get_simulator(self._config)):
            return {}
        requests = read_requests(evaluator.train, simulator.list_segments())
        lists = recommender.recommend(requests, ServingOptions(k=evaluator.train.item_count))
        return {
            "true_value": simulator.compute_served_value(lists.filter(lists["rank"] <= evaluator.slate_size)),
            "true_logging_value": simulator.logging_value,
            "true_slate_value": simulator.compute_draw_value(simulator.get_policy_table(lists), 10),
        }

    def _make_evaluator(self, is_train: np.ndarray) -> Evaluator:
        """Its slate size is the same for all runs of a sweep, so that their validation scores are comparable."""
        train = self._dataset.interactions.select_rows(is_train)
        return Evaluator(train, self._filter_seen, round(self._config.slate_size))


def _load_earlier_run(run_directory: str) -> RecommenderResult:
    result = load(run_directory)
    if not isinstance(result, RecommenderResult) or result.config.as_published:
        raise UserError(f"--init-from {run_directory} is a run of {result.config.family}. Give a run of --algo topk.")
    return result


def _make_warm_start(earlier: RecommenderResult, train: Interactions, width: int) -> dict[str, np.ndarray]:
    abstract_params = get_abstract_params(make_history_model(train, width))
    unset_params = jax.tree.map(lambda leaf: np.full(leaf.shape, np.nan, leaf.dtype), abstract_params)
    params = transfer_params(
        unset_params, train.vocabulary, earlier.get_params(), earlier.dataset.interactions.vocabulary
    )
    return flatten_with_keys(WARM_START_PREFIX, params)


def _move_off_policy_value(time_split_figures: Figures, figures: Figures) -> None:
    """A user's last row may be selected by its reward, so the time split's estimate replaces any from those rows."""
    if "off_policy" in time_split_figures:
        figures["off_policy"] = time_split_figures.pop("off_policy")


def _has_progress(run_directory: Path) -> bool:
    metrics_path = run_directory / METRICS
    return (run_directory / CHECKPOINTS).exists() or (metrics_path.exists() and metrics_path.stat().st_size > 0)
