"""The section of the report about one run directory."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxpg.config.files import to_plain_value
from jaxpg.reporting import charts
from jaxpg.reporting.curves import Curve, MetricHistory
from jaxpg.reporting.formatting import format_cut_episodes_notice
from jaxpg.reporting.heat_maps import make_heat_maps
from jaxpg.reporting.record import RunRecord
from jaxpg.reporting.statistics import RankedSetting, RunSummary, get_run_indices, rank_settings
from jaxpg.storage.metrics import INTEGER_COLUMNS

MAX_BACKGROUND_LINES = 96
MAX_LISTED_RUNS = 256
# `return` has its own chart, and `strength` only identifies a candidate of a search.
NON_DIAGNOSTIC_COLUMNS = (*INTEGER_COLUMNS, "return", "strength")
METRIC_DESCRIPTIONS = {
    "eval_return": "greedy policy, evaluation episodes",
    "sampled_return": "sampling policy, evaluation episodes",
    "length": "steps per episode",
    "entropy": "of the action distribution",
    "kl": "between the policies before and after an update",
    "clip_fraction": "fraction of clipped ratios",
    "grad_norm": "before clipping",
    "explained_variance": "1 is a perfect critic",
    "threshold": "of the critic's error",
    "flagged_share": "fraction of errors above the threshold",
}


class Chart(NamedTuple):
    title: str
    description: str
    image_url: str


def _list_background_indices(count: int) -> range:
    """Returns at most `MAX_BACKGROUND_LINES` evenly spaced indices below `count`."""
    return range(0, count, max(1, math.ceil(count / MAX_BACKGROUND_LINES)))


class Section:
    """The values that section.html.jinja shows for `record`."""

    def __init__(self, record: RunRecord) -> None:
        self.record = record
        self.config = config = record.config
        self.name = str(record.run_directory)
        self.score_key = record.score_keys[0]
        self.task_name = str(to_plain_value(config.env)) if config.uses("env") else "an interaction log"
        self.history = MetricHistory(record.metrics, len(record.runs))
        self.ranking = rank_settings(config, record.runs, self.score_key)
        self.top_settings = self.ranking[: len(charts.COLOURS)]
        self.labels = {entry.point: entry.label for entry in self.ranking}
        self.heat_maps = make_heat_maps(config.sweep, self.ranking)
        self.diverged_count = sum(entry.diverged for entry in self.ranking)
        self.cut_episodes_notice = format_cut_episodes_notice(record.runs)

    def get_run_indices(self, entry: RankedSetting) -> range:
        """Returns the indices of the runs of one sweep point."""
        return get_run_indices(self.config, entry.point)

    def _make_curves(self, history: MetricHistory, name: str, entries: list[RankedSetting]) -> list[Curve | None]:
        x_column = "episodes" if self.config.episodes else "step"
        return [history.make_curve(name, self.get_run_indices(entry), x_column) for entry in entries]

    @cached_property
    def listed_runs(self) -> list[tuple[int, RunSummary]]:
        """`(index, run)` for the diverged runs, then for the best ones."""

        def get_sort_key(item: tuple[int, RunSummary]) -> tuple[bool, float]:
            _, run = item
            score = run.get(self.score_key)
            return run["status"] != "diverged", math.inf if score is None else -score

        return sorted(enumerate(self.record.runs), key=get_sort_key)[:MAX_LISTED_RUNS]

    @cached_property
    def learning_curve(self) -> str | None:
        """The image of the top settings' return, over the other settings or, without a sweep, the individual seeds."""
        curves = self._make_curves(self.history, "return", self.top_settings)
        if not any(curves):
            return None
        lines = []
        if len(self.ranking) > 1:
            others = self.ranking[len(self.top_settings) :]
            entries = [others[index] for index in _list_background_indices(len(others))]
            other_curves = self._make_curves(self.history, "return", entries)
            lines = [(curve.x, curve.compute_quantile(0.5)) for curve in other_curves if curve]
        elif (curve := curves[0]) and len(curve.values) > 1:
            lines = [(curve.x, curve.values[index]) for index in _list_background_indices(len(curve.values))]
        return charts.render_chart(curves, self.config.unit, charts.WIDE, lines)

    def _split_history_by_stage(self) -> dict[str, MetricHistory]:
        """Returns the history of each stage by title prefix, since each stage counts its steps from 0."""
        metrics, stage_names = self.record.metrics, dict(enumerate(self.record.stage_names))
        stages = np.unique(metrics.get("stage", ())).tolist()
        if len(stages) < 2:
            return {"": self.history}
        histories = {}
        for stage in stages:
            stage_metrics = {name: column[metrics["stage"] == stage] for name, column in metrics.items()}
            prefix = f"{stage_names.get(stage, f'stage {stage}')}: "
            histories[prefix] = MetricHistory(stage_metrics, len(self.record.runs))
        return histories

    @cached_property
    def diagnostics(self) -> list[Chart]:
        """A chart for each remaining column of metrics.csv that has values."""
        names = [name for name in self.record.metrics if name not in NON_DIAGNOSTIC_COLUMNS]
        diagnostics = []
        for prefix, history in self._split_history_by_stage().items():
            for name in names:
                if any(curves := self._make_curves(history, name, self.top_settings)):
                    image_url = charts.render_chart(curves, self.config.unit, charts.SMALL)
                    diagnostics.append(Chart(prefix + name, METRIC_DESCRIPTIONS.get(name, ""), image_url))
        return diagnostics
