"""Confidence intervals, and ranking a sweep's points by the interquartile mean over seeds (Agarwal et al., 2021)."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxpg.config.schema import Config
from jaxpg.experiment.sweeps import format_sweep_point, list_sweep_points

RESAMPLE_COUNT = 2000
MAX_VALUES_PER_BATCH = 2**22

type RunSummary = Mapping[str, Any]
"""One entry of `runs` in summary.json."""


class Estimate(NamedTuple):
    """A statistic and its 95% confidence interval, whose bounds are NaN for a single sample."""

    value: float
    low: float
    high: float


class RankedSetting(NamedTuple):
    """One point of a sweep, scored over its seeds.

    Attributes:
        point: The point's index in the sweep.
        settings: The swept values.
        label: The swept values as text, such as "lr=0.001".
        score: The interquartile mean over the seeds.
        diverged: The number of seeds that diverged.
    """

    point: int
    settings: dict[str, object]
    label: str
    score: Estimate
    diverged: int


def compute_interquartile_mean(values: np.ndarray) -> np.ndarray:
    """Returns the mean without the lowest and the highest quarter, reducing shape (..., samples) to (...)."""
    count = values.shape[-1]
    return np.sort(values, -1)[..., count // 4 : count - count // 4].mean(-1)


def estimate_by_bootstrap(
    values: np.ndarray, statistic: Callable[[np.ndarray], np.ndarray] = compute_interquartile_mean
) -> Estimate:
    """Computes a statistic with a percentile bootstrap interval. The seed is fixed, so the result is reproducible.

    Args:
        values: Shape (samples,).
        statistic: Reduces the last axis.
    """
    if len(values) < 2:
        return Estimate(float(statistic(values)) if len(values) else np.nan, np.nan, np.nan)
    generator = np.random.default_rng(0)
    batch_size = max(1, min(RESAMPLE_COUNT, MAX_VALUES_PER_BATCH // len(values)))
    batch_count = math.ceil(RESAMPLE_COUNT / batch_size)
    resampled = [statistic(generator.choice(values, (batch_size, len(values)))) for _ in range(batch_count)]
    low, high = np.quantile(np.concatenate(resampled), [0.025, 0.975]).tolist()
    return Estimate(float(statistic(values)), low, high)


def estimate_mean(values: np.ndarray) -> Estimate:
    """Computes the mean of `values`, of shape (samples,), with Student's t interval."""
    from scipy.special import stdtrit

    mean, count = float(values.mean()), len(values)
    margin = float(stdtrit(count - 1, 0.975) * values.std(ddof=1) / np.sqrt(count)) if count > 1 else np.nan
    return Estimate(mean, mean - margin, mean + margin)


def list_return_keys(runs: Sequence[RunSummary]) -> tuple[str, ...]:
    """Returns the keys of the evaluation returns in `runs`, with the key that ranks them first.

    A format-1 summary has no `best_eval_return`, so `eval_return` ranks it.
    """
    keys = ("best_eval_return", "eval_return", "sampled_return")
    return tuple(key for key in keys if any(key in run for run in runs))


def get_run_indices(config: Config, point: int) -> range:
    """Returns the indices of the runs at the sweep point with index `point`."""
    return range(point * config.seeds, (point + 1) * config.seeds)


def rank_settings(config: Config, runs: Sequence[RunSummary], score_key: str) -> list[RankedSetting]:
    """Ranks the points of a sweep, best first.

    A diverged run counts with its score. A point whose runs all diverged ranks last.

    Args:
        config: The config with the sweep.
        runs: Every run of the sweep, in order.
        score_key: The key of a run's score. Runs without a score are omitted.
    """
    ranking = []
    for point, settings in enumerate(list_sweep_points(config)):
        point_runs = [runs[index] for index in get_run_indices(config, point)]
        scores = np.array([run[score_key] for run in point_runs if run.get(score_key) is not None], float)
        diverged_count = sum(run["status"] == "diverged" for run in point_runs)
        label = format_sweep_point(settings)
        ranking.append(RankedSetting(point, settings, label, estimate_by_bootstrap(scores), diverged_count))
    return sorted(ranking, key=lambda x: (x.diverged == config.seeds, -np.nan_to_num(x.score.value, nan=-np.inf)))
