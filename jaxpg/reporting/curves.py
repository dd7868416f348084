"""Learning curves: the rows of metrics of several runs, interpolated onto common steps."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from jaxpg.types import Columns

MAX_POINTS = 200


class Curve(NamedTuple):
    """One metric of several runs.

    Attributes:
        x: The steps or episodes, of shape (points,).
        values: Shape (runs, points); NaN outside the range that a run has logged.
    """

    x: np.ndarray
    values: np.ndarray

    def compute_quantile(self, probability: float) -> np.ndarray:
        """Equals `np.nanquantile` over the runs, without its Python loop over the points. Returns shape (points,)."""
        sorted_values = np.sort(self.values, 0)
        rank = probability * np.maximum((~np.isnan(sorted_values)).sum(0) - 1, 0)
        points = np.arange(len(rank))
        lower = sorted_values[np.floor(rank).astype(int), points]
        upper = sorted_values[np.ceil(rank).astype(int), points]
        return lower + (upper - lower) * (rank % 1)


class MetricHistory:
    """The columns of metrics.csv, indexed by run.

    Args:
        metrics: Arrays of shape (rows,) by column name.
        run_count: The number of runs, including those without rows.
    """

    def __init__(self, metrics: Columns, run_count: int) -> None:
        self.metrics = metrics
        run_indices = metrics.get("run", np.zeros(0, int))
        order = np.argsort(run_indices, kind="stable")
        self._rows_by_run = np.split(order, np.searchsorted(run_indices[order], np.arange(1, run_count)))

    def make_curve(self, name: str, runs: Iterable[int], x_column: str = "step") -> Curve | None:
        """Interpolates the column `name` of `runs` onto common values of `x_column`. None if it has no values."""
        if name not in self.metrics:
            return None
        x, y = self.metrics[x_column], self.metrics[name]
        finite_rows = [rows[np.isfinite(y[rows])] for rows in (self._rows_by_run[run] for run in runs)]
        series = [_average_duplicates(x[rows], y[rows]) for rows in finite_rows if len(rows)]
        if not series:
            return None
        grid = _make_grid([run_x for run_x, _ in series])
        return Curve(grid, np.stack([np.interp(grid, run_x, run_y, np.nan, np.nan) for run_x, run_y in series]))


def _average_duplicates(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Averages `y` over equal values of `x`, which a run logs when it trains several candidates."""
    if (x[1:] > x[:-1]).all():
        return x, y
    unique_x, group = np.unique(x, return_inverse=True)
    return unique_x, np.bincount(group, y) / np.bincount(group)


def _make_grid(x_by_run: list[np.ndarray]) -> np.ndarray:
    """Returns the x values of the run with the most rows, clipped to the range that the completed runs all cover."""
    densest, farthest = max(x_by_run, key=len), max(x_by_run, key=lambda x: x[-1])
    candidates = np.concatenate([densest, farthest[farthest > densest[-1]]])
    if len(candidates) < 2:
        return candidates
    start = max(x[0] for x in x_by_run)
    end = min(x[-1] for x in x_by_run if x[-1] >= farthest[-2:][0])
    if start >= end:
        start, end = candidates[0], candidates[-1]
    grid = np.unique(candidates.clip(start, end))
    return grid if len(grid) <= MAX_POINTS else np.linspace(start, end, MAX_POINTS)
