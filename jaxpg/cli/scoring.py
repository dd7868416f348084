"""The output of the evaluate command: mean returns with confidence intervals, as JSON and as tables."""

import math
from pathlib import Path
from typing import Any, NamedTuple

from jaxpg.cli.terminal import print_ranking, print_table
from jaxpg.config.files import to_plain_value
from jaxpg.experiment.result import Result
from jaxpg.experiment.sweeps import format_sweep_point
from jaxpg.reporting.formatting import format_cut_episodes_notice, format_interval
from jaxpg.reporting.statistics import Estimate, RankedSetting, estimate_mean, rank_settings

MAX_PRINTED_ROWS = 64


class EvaluationOptions(NamedTuple):
    """The validated flags of the evaluate command. `run` is None for every run."""

    episode_count: int
    greedy: bool
    seed: int
    checkpoint: str
    run: int | None
    gif_path: Path | None


class Scores(NamedTuple):
    """The result of the evaluate command.

    Attributes:
        result: What was evaluated.
        options: How it was evaluated.
        mean_returns: The mean return by run index.
        ranking: The points of the sweep, best first; empty for a single run.
        gif: The JSON object that describes the GIF, if one was recorded.
        weight_file: The path of the PyTorch file, if the result came from one.
    """

    result: Result
    options: EvaluationOptions
    mean_returns: dict[int, Estimate]
    ranking: list[RankedSetting]
    gif: dict[str, Any] | None
    weight_file: Path | None


def compute_scores(result: Result, options: EvaluationOptions, weight_file: Path | None = None) -> Scores:
    """Evaluates the selected runs of `result`, and records the GIF if `options` has a path for it."""
    gif = None
    if options.gif_path:  # first, so that an environment that cannot be rendered is rejected early
        run = result.best if options.run is None else options.run
        recording = result.record_gif(options.gif_path, run, options.greedy, options.seed, options.checkpoint)
        gif = {"file": str(options.gif_path), "run": run} | recording
    selected_runs = None if options.run is None else [options.run]
    returns = result.evaluate(
        options.episode_count, options.greedy, options.seed, checkpoint=options.checkpoint, runs=selected_runs
    )
    mean_returns = dict(zip(selected_runs or range(len(returns)), map(estimate_mean, returns), strict=True))
    ranking = []
    if len(mean_returns) > 1:
        runs = [result.runs[index] | _encode_estimate("mean", mean) for index, mean in mean_returns.items()]
        ranking = rank_settings(result.config, runs, "mean")
    return Scores(result, options, mean_returns, ranking, gif, weight_file)


def _encode_estimate(name: str, estimate: Estimate) -> dict[str, float | None]:
    values = {name: estimate.value, "low": estimate.low, "high": estimate.high}
    return {key: value if math.isfinite(value) else None for key, value in values.items()}


def encode_scores(scores: Scores) -> dict[str, object]:
    """Returns the object that `--json` prints."""
    config, options = scores.result.config, scores.options
    runs = []
    for index, mean_return in scores.mean_returns.items():
        if scores.weight_file:
            description = {"file": str(scores.weight_file)}
        else:
            description = {key: scores.result.runs[index][key] for key in ("seed", "settings", "steps", "status")}
        runs.append({"run": index, **description, **_encode_estimate("mean", mean_return)})
    ranking = [
        {"settings": to_plain_value(entry.settings), "seeds": config.seeds, "diverged": entry.diverged}
        | _encode_estimate("iqm", entry.score)
        for entry in scores.ranking
    ]
    return {
        "env": to_plain_value(config.env),
        "episodes": options.episode_count,
        "greedy": options.greedy,
        "seed": options.seed,
        "checkpoint": options.checkpoint,
        "runs": runs,
        **({"gif": scores.gif} if scores.gif else {}),
        **({"ranking": ranking} if ranking else {}),
    }


def _describe_run(scores: Scores, index: int) -> dict[str, object]:
    """Returns the cells that identify a run in the table, by column name."""
    if scores.weight_file:
        return {"file": scores.weight_file}
    run = scores.result.runs[index]
    setting = {"setting": format_sweep_point(run["settings"])} if len(scores.ranking) > 1 else {}
    return {"run": index, **setting, "seed": run["seed"], "steps": f"{run['steps']:,}", "status": run["status"]}


def print_scores(scores: Scores) -> None:
    """Prints a table of the runs and, for several runs, the ranking."""
    config, options = scores.result.config, scores.options
    actions = "greedy" if options.greedy else "sampled"
    weights = "" if scores.weight_file else f", {options.checkpoint} weights"
    print(
        f"{to_plain_value(config.env)}: {options.episode_count:,} new episodes per run, {actions} actions{weights}.\n"
    )
    rows = [
        _describe_run(scores, index) | {"mean return": mean.value, "95% interval": format_interval(mean)}
        for index, mean in scores.mean_returns.items()
    ]
    print_table(list(rows[0]), [list(row.values()) for row in rows], MAX_PRINTED_ROWS)
    if scores.ranking:
        print_ranking(scores.ranking, "mean return", config.seeds, MAX_PRINTED_ROWS)
    if notice := format_cut_episodes_notice(scores.result.runs):
        print(f"\n{notice}")
    if gif := scores.gif:
        extent = "an episode" if gif["whole_episode"] else "the start of an episode"
        print(f"\nWrote {gif['file']}: {extent} of run {gif['run']}, {gif['steps']} steps, return {gif['return']:.4g}.")
