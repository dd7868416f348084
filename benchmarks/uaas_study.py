"""UAAS compared with the Monte Carlo and GAE baselines, both as published and corrected.

A run's score is its mean training return over the whole budget, which reflects learning speed and final performance.
Within a table, the contenders share their seeds, network, learning rate and budget.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

import jaxpg
from benchmarks import harness
from jaxpg.experiment.sweeps import format_sweep_point
from jaxpg.reporting.statistics import estimate_by_bootstrap

ALPHAS = [0.01, 0.02, 0.05, 0.1, 0.2]
# As published, the originals' own budgets take an hour on two cores; --full uses them.
SHORT_BUDGETS = {
    ("CartPole-v1", True): {"episodes": 400},
    ("CartPole-v1", False): {"steps": 100_000},
    ("Blackjack-v1", True): {"episodes": 2500},
    ("Blackjack-v1", False): {"steps": 50_000},
}
# The CartPole presets differ by algorithm, so every contender gets the defaults for an unknown environment.
SHARED_SETTINGS = {("CartPole-v1", False): {"lr": 5e-3, "gamma": 0.99, "normalise_observations": True}}


def list_contenders(published: bool) -> list[dict[str, Any]]:
    """Return each contender's settings. The published UAAS has no `bootstrap_on`."""
    directions = {} if published else {"bootstrap_on": ["large-error", "small-error"]}
    return [
        {"algo": "baseline", "sweep": {"advantage": ["monte-carlo", "gae"]}},
        {"algo": "uaas", "sweep": directions | {"alpha": ALPHAS}},
    ]


def compute_run_means(result: jaxpg.Result, name: str, start_fraction: float = 0) -> np.ndarray:
    """Return each run's mean of the metric `name`, skipping the first `start_fraction` of its rows."""
    columns, means = result.metrics, []
    for index in range(len(result.runs)):
        values = columns[name][columns["run"] == index]
        means.append(np.nanmean(values[int(start_fraction * len(values)) :]))
    return np.array(means)


def compare_contenders(env: str, published: bool, seed_count: int, full_budget: bool) -> list[dict[str, Any]]:
    rows, monte_carlo_scores = [], None
    for settings in list_contenders(published):
        settings |= SHARED_SETTINGS.get((env, published), {}) | ({} if full_budget else SHORT_BUDGETS[env, published])
        result = jaxpg.fit(jaxpg.Config(env=env, as_published=published, seeds=seed_count, eval_every=0, **settings))
        scores = compute_run_means(result, "return").reshape(-1, seed_count)
        final_returns = np.array([run["sampled_return"] for run in result.runs]).reshape(-1, seed_count)
        flagged = (
            compute_run_means(result, "flagged_share", 0.2) if "flagged_share" in result.metrics else scores * np.nan
        )
        monte_carlo_scores = scores[0] if monte_carlo_scores is None else monte_carlo_scores
        for point, score in enumerate(scores):
            swept = {name: result.runs[point * seed_count]["settings"][name] for name in result.config.sweep}
            rows.append(
                {
                    "contender": f"{settings['algo']} {format_sweep_point(swept)}",
                    "score": estimate_by_bootstrap(score, _compute_mean),
                    "over_monte_carlo": estimate_by_bootstrap(score - monte_carlo_scores, _compute_mean),
                    "final": estimate_by_bootstrap(final_returns[point], _compute_mean),
                    "flagged": float(flagged.reshape(-1, seed_count)[point].mean()),
                }
            )
    return rows


def _compute_mean(values: np.ndarray) -> np.ndarray:
    return values.mean(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=32)
    parser.add_argument("--full", action="store_true", help="the presets' and the originals' whole budgets")
    parser.add_argument("--out", type=Path, default=harness.RESULTS_DIRECTORY)
    arguments = parser.parse_args()
    results = {}
    for env, published in SHORT_BUDGETS:
        title = f"{env}, {'as published' if published else 'corrected'}"
        results[title] = rows = compare_contenders(env, published, arguments.seeds, arguments.full)
        print(f"\n{title}: means with 95% intervals\n")
        cells = [
            (
                row["contender"],
                *("{:.3g} ({:.3g} to {:.3g})".format(*row[key]) for key in ("score", "over_monte_carlo", "final")),
                "" if np.isnan(row["flagged"]) else f"{row['flagged']:.3f}",
            )
            for row in rows
        ]
        harness.print_table(("contender", "score", "gain over Monte Carlo", "final return", "flagged"), cells)
        harness.save_results(arguments.out, "uaas_study", results)


if __name__ == "__main__":
    main()
