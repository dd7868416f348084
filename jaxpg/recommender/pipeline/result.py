"""What training a recommender returns: its evaluation, its recommendations, and its scores on a later log."""

import dataclasses
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NoReturn, Self

import polars as pl

from jaxpg.config.schema import Config
from jaxpg.errors import UserError, make_unknown_name_error
from jaxpg.experiment.result import Result
from jaxpg.experiment.sweeps import describe_runs
from jaxpg.parallel.compile_cache import use_compile_cache
from jaxpg.parallel.devices import configure_devices
from jaxpg.recommender.data.columns import LogFormat, is_recommendation_table
from jaxpg.recommender.data.merging import merge_logs
from jaxpg.recommender.data.reading import read_log
from jaxpg.recommender.data.splits import find_unseen_rows
from jaxpg.recommender.data.tables import open_table, wrap_read_errors
from jaxpg.recommender.evaluation.held_out import select_test_rows
from jaxpg.recommender.evaluation.metrics import Evaluator, Figures, describe_log
from jaxpg.recommender.evaluation.tables import list_verdicts, make_evaluation_tables
from jaxpg.recommender.pipeline.dataset import Dataset, make_log_format, require_known_items
from jaxpg.recommender.pipeline.stages import Fit
from jaxpg.recommender.pipeline.stored_models import StoredModel
from jaxpg.recommender.serving.recommender import Recommender, ServingOptions
from jaxpg.recommender.serving.requests import make_requests
from jaxpg.reporting.formatting import Table
from jaxpg.storage.checkpoints import Checkpoint
from jaxpg.storage.run_directory import read_stored_summary
from jaxpg.types import Params, PyTree


class RecommenderResult(Result):
    """The runs of `--algo topk`. The best run is selected on validation rows, never on test rows."""

    scores = ("hr_at_10", "ndcg_at_10")  # type: ignore[assignment]
    chosen_by = "validation"
    stage_names = tuple(fit.name.lower().replace("_", " ") for fit in Fit)

    @classmethod
    def open(cls, config: Config, checkpoint: Checkpoint, run_directory: Path) -> Self:
        """Return the result of a stored run, which may be unfinished."""
        summary = read_stored_summary(run_directory) or {}
        # A summary from before the budget was extended describes other parameters.
        if summary.get("evaluation", {}).get("steps") != config.steps:
            summary = {"runs": [run | {"steps": 0, "status": "unfinished"} for run in describe_runs(config)]}
            for stage in checkpoint.record["stages"].values():
                for index in stage["runs"]:
                    summary["runs"][index]["steps"] = stage["logged"]
        return cls(config, checkpoint, summary, run_directory)

    @cached_property
    def dataset(self) -> Dataset:
        """The log and the item features, as training read them."""
        assert self.run_directory is not None
        return Dataset.load(self.run_directory)

    @cached_property
    def best(self) -> int:
        """The index of the run with the best validation score, among those that have a complete model."""
        if "evaluation" in self.summary:
            return super().best
        scores = {}
        for run in range(len(self.runs)):
            with suppress(UserError):
                stage_name, row = self._find_complete_model(run)
                scores[run] = self.checkpoint.record["stages"][stage_name]["choices"][row]["validation"] or 0.0
        return max(scores, key=scores.__getitem__, default=0)

    @cached_property
    def evaluation(self) -> Figures:
        """Plain values: `runs`, `baselines`, `log`, `time_split` if there is one, `best` and `verdicts`.

        It is empty until training has finished.
        """
        return self._add_verdicts(self.summary["evaluation"], self.runs) if "evaluation" in self.summary else {}

    def evaluation_tables(self, evaluation: Figures | None = None) -> list[Table]:
        """Return `evaluation`, by default that of training, as tables."""
        evaluation = self.evaluation if evaluation is None else evaluation
        return make_evaluation_tables(evaluation) if evaluation else []

    def evaluate_log(self, log: object, **format_settings: PyTree) -> Figures:
        """Score each run's served model on a later log, beside baselines that are fitted to the stored log.

        Rows that the model was trained on are skipped, and an item that it does not know is a miss. The off-policy
        value needs logged propensities.

        Args:
            log: A path, or a pandas or Polars frame.
            **format_settings: Settings for reading it, such as `item_column`. The defaults are those of training,
                unless the log is output of `recommend`.

        Returns:
            Plain values with the keys of `evaluation`.
        """
        stored = self.dataset.interactions
        later, mapping = read_log(log, self._make_later_format(log, format_settings), stored.vocabulary)
        require_known_items(later, stored)
        merged = merge_logs(stored, later)
        is_unseen = find_unseen_rows(merged)
        rows = select_test_rows(
            merged, is_unseen, dataclasses.replace(stored.vocabulary, users=merged.vocabulary.users)
        )
        evaluator = Evaluator(stored, self.checkpoint.record["filter_seen"], round(self.config.slate_size))
        runs = []
        with use_compile_cache():
            for index, run in enumerate(describe_runs(self.config)):
                run_evaluator = dataclasses.replace(evaluator, slate_size=round(self.get_run_config(index).slate_size))
                runs.append(run | run_evaluator.compute_test_figures(self._make_recommender(index).policy, rows))
            baselines = evaluator.evaluate_baselines(rows)
        split = f"{int(is_unseen.sum()):,} rows that follow the training rows test"
        description = describe_log(later, str(mapping), split, rows, evaluator.filter_seen)
        return self._add_verdicts({"log": description, "baselines": baselines}, runs)

    def recommend(  # type: ignore[override]
        self,
        users: Iterable[object] | None = None,
        k: int = 10,
        *,
        history: Iterable[object] | None = None,
        rewards: Iterable[float] | None = None,
        context: Mapping[str, object] | None = None,
        requests: object = None,
        allow: Iterable[object] | None = None,
        deny: Iterable[object] | None = None,
        include_seen: bool | None = None,
        exclude_purchased: bool = False,
        purchase_reward: float | None = None,
        sample: bool = False,
        seed: int | None = None,
        run: int | None = None,
    ) -> pl.DataFrame:
        """Return k items for each of `users`, for one `history` and `context`, for `requests`, or for all users.

        Args:
            users: Ids of the log. An unknown user gets the items with the best rewards overall.
            k: The length of each list.
            history: The items of a user who is not in the log, oldest first.
            rewards: One for each item of `history`; by default the log's mean positive reward.
            context: That visit's context values, by column name.
            requests: A frame or a file with a row for each visit: a user column, context columns or both.
            allow: If given, only these items are eligible.
            deny: These items are never recommended.
            include_seen: Whether a user's earlier items are eligible; by default as in training's evaluation.
            exclude_purchased: Whether to exclude the items that each user has purchased.
            purchase_reward: The lowest reward that is a purchase. By default it is that of the purchase event in
                `event_rewards`, or any positive reward. Giving it implies `exclude_purchased`.
            sample: Whether to draw each list from the policy without replacement, instead of taking the top k.
            seed: The seed for `sample`; by default a different one on each call.
            run: The run's index; by default the best on validation rows.

        Returns:
            The columns `user`, `item`, `rank` (from 1), `score` (a log-probability) and `source`. `requests` adds
            `request`, the row's index there. `sample` adds `propensity`, the probability of that item at that rank,
            and the context columns.
        """
        options = ServingOptions(k, include_seen, allow, deny, exclude_purchased, purchase_reward, sample, seed)
        recommender = self.get_recommender(run)
        return recommender.recommend(
            make_requests(recommender.interactions, users, history, rewards, context, requests), options
        )

    def get_recommender(self, run: int | None = None) -> Recommender:
        """Return what serves a run's newest complete model; by default the best run's."""
        run = self.best if run is None else run
        if run not in self._recommenders:
            self._recommenders[run] = self._make_recommender(run)
        return self._recommenders[run]

    def get_params(self, run: int | None = None) -> Params:
        """Return the parameters of the network that serves; by default the best run's."""
        return self._get_stored_model(self.best if run is None else run).get_params()

    def policy(self, *arguments: object, **options: object) -> NoReturn:
        raise UserError("A run of --algo topk recommends items. Use .recommend(), or python -m jaxpg.recommend.")

    def evaluate(self, *arguments: object, **options: object) -> NoReturn:
        raise UserError("A run of --algo topk has no episodes. Use .evaluation, or .evaluate_log() for a later log.")

    @cached_property
    def _recommenders(self) -> dict[int, Recommender]:
        return {}

    def _make_recommender(self, run: int) -> Recommender:
        configure_devices()
        model, record = self._get_stored_model(run), self.checkpoint.record
        policy = model.make_policy(record["stages"][model.stage_name]["choices"][model.row]["count_share"])
        return Recommender(policy, self.dataset.interactions, record["filter_seen"], self.config.event_rewards)

    def _get_stored_model(self, run: int) -> StoredModel:
        return StoredModel(self.checkpoint, *self._find_complete_model(run), self.dataset, self.dataset.interactions)

    def _find_complete_model(self, run: int) -> tuple[str, int]:
        """Return the name of the last stage that has trained `run` to its chosen budget, and the run's row there."""
        self.locate_run(run)
        for name, stage in reversed(self.checkpoint.record["stages"].items()):
            if "choices" in stage and run in stage["runs"]:
                row = stage["runs"].index(run)
                if stage["logged"] >= stage["choices"][row]["steps"]:
                    return name, row
        raise UserError(f"Run {run} has no complete model yet. Continue training with --resume {self.run_directory}.")

    def _make_later_format(self, log: object, format_settings: Mapping[str, PyTree]) -> LogFormat:
        names = [field.name for field in dataclasses.fields(LogFormat)]
        if unknown_names := [name for name in format_settings if name not in names]:
            raise make_unknown_name_error("log format setting", unknown_names[0], names)
        explicit_settings = Config(**format_settings).explicit_values
        explicit_format = make_log_format(explicit_settings)
        # A log that does not open without training's settings is not output of `recommend`.
        with suppress(UserError), wrap_read_errors(log, "--log"):
            if is_recommendation_table(open_table(log, explicit_format).columns):
                return explicit_format
        return make_log_format(vars(self.config) | dict(explicit_settings))

    def _add_verdicts(self, evaluation: Figures, runs: list[Figures]) -> Figures:
        points = describe_runs(self.config)
        runs = [run | {"swept": point["settings"]} for run, point in zip(runs, points, strict=True)]
        evaluation = evaluation | {"runs": runs, "best": self.best}
        return evaluation | {"verdicts": list_verdicts(evaluation)}
