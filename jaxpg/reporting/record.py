"""Reading a finished or unfinished run directory for the report. No code that it names is imported."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxpg.config.presets import count_runs
from jaxpg.config.schema import Config
from jaxpg.errors import UserError
from jaxpg.experiment.loading import load
from jaxpg.experiment.sweeps import describe_runs
from jaxpg.reporting.formatting import Table
from jaxpg.reporting.statistics import RunSummary, list_return_keys
from jaxpg.storage.metrics import read_metrics
from jaxpg.storage.run_directory import read_stored_config, read_stored_summary
from jaxpg.types import Columns

LATEST_RETURN = "latest training return"


class RunRecord(NamedTuple):
    """The content of a run directory.

    Attributes:
        run_directory: Its path.
        config: Its config.toml.
        metrics: The columns of metrics.csv.
        summary: Its summary.json; only `runs` until training has finished.
        score_keys: The keys of the runs' scores. The first one ranks them.
        tables: The algorithm's own evaluation tables.
        stage_names: The names of the values in the `stage` column.
    """

    run_directory: Path
    config: Config
    metrics: Columns
    summary: dict[str, Any]
    score_keys: tuple[str, ...]
    tables: Sequence[Table] = ()
    stage_names: Sequence[str] = ()

    @property
    def runs(self) -> list[RunSummary]:
        return self.summary["runs"]

    @property
    def is_finished(self) -> bool:
        return "format" in self.summary


def read_record(run_directory: Path) -> RunRecord:
    """Reads a run directory. Its checkpoint is opened only if the summary lacks current evaluation returns.

    Raises:
        UserError: The directory holds no run, or its files do not belong together.
    """
    config, metrics = read_stored_config(run_directory), read_metrics(run_directory)
    if metrics and not ({"run", "step"} <= set(metrics) and np.isin(metrics["run"], range(count_runs(config))).all()):
        raise UserError(f"The metrics in {run_directory} do not belong to its config.toml. Restore the original files.")
    summary = read_stored_summary(run_directory) or {}
    if (return_keys := list_return_keys(summary.get("runs", ()))) and _is_summary_current(summary, config):
        return RunRecord(run_directory, config, metrics, summary, return_keys)

    runs = [run | {"steps": 0, "status": "unfinished"} for run in describe_runs(config)]
    with contextlib.suppress(UserError):  # without a checkpoint, the report shows only the metrics
        result = load(run_directory)
        if config.algorithm.batch == "log":
            score_keys = (result.chosen_by, *result.scores) if config.sweep else result.scores
            tables, stage_names = result.evaluation_tables(), result.stage_names
            return RunRecord(run_directory, config, metrics, result.summary, score_keys, tables, stage_names)
        for run, saved_run in zip(runs, result.runs, strict=False):
            if saved_run["status"] == "diverged":
                run["status"] = "diverged"
    for key, column in (("steps", "step"), (LATEST_RETURN, "return")):
        for index, value in _get_latest_values(metrics, column).items():
            runs[index][key] = value
    return RunRecord(run_directory, config, metrics, {"runs": runs}, (LATEST_RETURN,))


def _get_latest_values(metrics: Columns, column: str) -> dict[int, float]:
    """Returns the last finite value of `column` by run index."""
    if column not in metrics:
        return {}
    is_finite = np.isfinite(metrics[column])
    return dict(zip(metrics["run"][is_finite].tolist(), metrics[column][is_finite].tolist(), strict=True))


def _is_summary_current(summary: dict[str, Any], config: Config) -> bool:
    """A resume that extends the budget leaves the earlier summary in place until it finishes."""
    runs = summary["runs"]
    return len(runs) == count_runs(config) and all(x["status"] != "ok" or x[config.unit] >= config.budget for x in runs)
