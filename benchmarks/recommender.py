"""The recommender's quality, speed and memory. Each fit has its own process and a cold compilation cache.

python -m benchmarks.recommender --parts movielens --seeds 1    # the default run's wall time
python -m benchmarks.recommender --parts serving                # the rate of `recommend` on a sample of users
"""

import argparse
import dataclasses
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import datasets, harness
from benchmarks.contenders.recommenders import Catalogue
from jaxpg.types import PyTree

type Rows = list[dict[str, PyTree]]


class BrowsingShape(NamedTuple):
    user_count: int
    item_count: int
    mean_length: int
    seed: int = 0
    has_ratings: bool = True


ESTIMATORS = ("basic", "off-policy", "top-k")
RANKING_KEYS = ("hr_at_10", "ndcg_at_10", "coverage")
# No default was tuned on these.
UNSEEN_LOGS = {
    "long histories": BrowsingShape(800, 1200, 60, 101),
    "many short histories": BrowsingShape(8000, 500, 8, 102, has_ratings=False),
    "sampled softmax": BrowsingShape(3000, 3000, 25, 103),
}
LARGE_ITEM_COUNT, LARGE_USER_COUNT = 100_000, 1_000_000
SIMULATOR_STEPS = 200_000
WITHHELD_FRACTION = 0.1


def _call_in_worker[T](function: Callable[..., T], *arguments: object) -> T:
    with harness.start_worker() as worker:
        return worker.submit(function, *arguments).result()


def _fit(settings: dict[str, PyTree], measures_latency: bool) -> dict[str, PyTree]:
    with tempfile.TemporaryDirectory() as directory:
        os.environ["JAXPG_CACHE_DIR"], start_time = f"{directory}/compiled", time.perf_counter()
        import jaxpg

        result: PyTree = jaxpg.fit(jaxpg.Config(**{"algo": "topk", "out": f"{directory}/run"} | settings))
        cost = {"wall_seconds": time.perf_counter() - start_time, "peak_mib": harness.get_peak_mib()}
        cost |= {"train_seconds": result.summary["train_seconds"]}
        if measures_latency:
            cost |= {"latency_ms": _measure_latency_ms(jaxpg.load(result.run_directory))}
        return result.evaluation | cost


def _measure_latency_ms(result: PyTree) -> float:
    seconds = []
    for user in result.dataset.interactions.vocabulary.users.head(101):
        start_time = time.perf_counter()
        result.recommend([user])
        seconds.append(time.perf_counter() - start_time)
    return 1000 * statistics.median(seconds[1:])  # the first call compiles


def fit_in_worker(measures_latency: bool = False, **settings: PyTree) -> dict[str, PyTree]:
    """Return a run's evaluation, with its time and memory."""
    return _call_in_worker(_fit, settings, measures_latency)


def _write_browsing_log(path: Path, shape: BrowsingShape) -> None:
    from jaxpg.recommender.data.simulator import make_browsing_log

    log = make_browsing_log(shape.user_count, shape.item_count, shape.mean_length, shape.seed)
    log.drop([] if shape.has_ratings else ["rating"]).write_csv(path)


def fit_browsing_log(shape: BrowsingShape, **settings: PyTree) -> dict[str, PyTree]:
    """Like `fit_in_worker`, on a synthetic log."""
    with tempfile.TemporaryDirectory() as directory:
        _call_in_worker(_write_browsing_log, Path(directory, "log.csv"), shape)
        return fit_in_worker(log=Path(directory, "log.csv"), **settings)


def _make_ranking_row(name: str, figures: dict[str, PyTree]) -> dict[str, PyTree]:
    return {"model": name} | {key: figures[key] for key in RANKING_KEYS}


def _compare_with_baselines(evaluations: list[dict[str, PyTree]]) -> Rows:
    runs = [evaluation["runs"][0] | {"wall_seconds": evaluation["wall_seconds"]} for evaluation in evaluations]
    rows = [_make_ranking_row(f"seed {x['seed']}", x) | x["chosen"] | {"wall_seconds": x["wall_seconds"]} for x in runs]
    if len(runs) > 1:
        rows.append(_make_ranking_row("mean", {key: statistics.mean(x[key] for x in runs) for key in RANKING_KEYS}))
    rows += [_make_ranking_row(name, figures) for name, figures in evaluations[0]["baselines"].items()]
    if time_split := evaluations[0].get("time_split"):
        models = {f"seed {run['seed']}": run["time_split"] for run in runs} | time_split["baselines"]
        rows += [_make_ranking_row(f"time split, {name}", figures) for name, figures in models.items()]
    return rows


def measure_movielens(options: argparse.Namespace) -> Rows:
    """MovieLens 100K with default settings: each seed is a whole run, with model selection and compilation."""
    log = datasets.fetch_movielens_100k()
    return _compare_with_baselines([fit_in_worker(log=log, seed=seed) for seed in range(options.seeds or 3)])


def measure_cold_items(options: argparse.Namespace) -> Rows:
    """MovieLens 100K without the ratings of a tenth of its films, which are then ranked by their genres alone."""
    import polars as pl

    import jaxpg
    from jaxpg.recommender.data.reading import read_log
    from jaxpg.recommender.evaluation.ranking import ItemFilter, score_in_chunks

    ratings, films = (
        pl.read_csv(path, separator="\t", quote_char=None, infer_schema=False)
        for path in (datasets.fetch_movielens_100k(), datasets.fetch_movielens_100k_items())
    )
    withheld_ids = films["item_id:token"].sample(fraction=WITHHELD_FRACTION, seed=0).to_list()
    config = jaxpg.Config(
        algo="topk",
        log=ratings.filter(~pl.col("item_id:token").is_in(withheld_ids)),
        item_features=films.select("item_id:token", "class:token_seq"),
        steps=options.steps,
    )
    result: PyTree = jaxpg.fit(config)
    recommender, log = result.get_recommender(), read_log(ratings)[0]
    is_withheld = log.vocabulary.items.is_in(withheld_ids).to_numpy()
    rows = np.flatnonzero(is_withheld[log.item])
    # Each withheld rating is predicted from its user's earlier ratings of the other films.
    histories, offsets = log.get_histories_before(rows), np.concatenate([[0], np.cumsum(~is_withheld[log.item])])
    histories = dataclasses.replace(
        histories, interactions=recommender.interactions, start=offsets[histories.start], stop=offsets[histories.stop]
    )
    table = []
    for name, is_candidate in (("withheld films", is_withheld), ("all films", np.ones(log.item_count, bool))):
        ranks = []
        for chunk, scores in score_in_chunks(recommender.policy, histories, ItemFilter(is_allowed=is_candidate)):
            target_scores = np.take_along_axis(scores, log.item[rows[chunk], None], 1)
            # Films with the same genres tie, and a tie is broken at random.
            tie_offsets = np.random.default_rng(chunk.start).integers((scores == target_scores).sum(1))
            ranks.append((scores > target_scores).sum(1) + tie_offsets + 1)
        rank, count = np.concatenate(ranks), int(is_candidate.sum())
        figures = {"hr_at_10": np.mean(rank <= 10), "chance": 10 / count, "median_rank": np.median(rank)}
        table.append({"ranked among": name, "candidates": count, "rows": len(rows)} | figures)
    return table


def measure_unseen(options: argparse.Namespace) -> Rows:
    """The default settings on synthetic logs that they were not tuned on."""
    rows = []
    for name, shape in UNSEEN_LOGS.items():
        evaluations = [fit_browsing_log(shape, seed=x, steps=options.steps) for x in range(options.seeds or 1)]
        rows += [{"log": name} | row for row in _compare_with_baselines(evaluations)]
    return rows


def _summarize_seeds(values: list[float]) -> dict[str, float]:
    from scipy import stats

    margin = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return {
        "mean": statistics.mean(values),
        "low": statistics.mean(values) - margin,
        "high": statistics.mean(values) + margin,
    }


def measure_simulator(options: argparse.Namespace) -> Rows:
    """Each estimator's true values under a biased logging policy, with 95% intervals over seeds."""
    rows = []
    for estimator in ESTIMATORS:
        seed_count, step_count = max(options.seeds or 20, 2), options.steps or SIMULATOR_STEPS
        runs = fit_in_worker(estimator=estimator, seeds=seed_count, steps=step_count)["runs"]
        for key in ("true_slate_value", "true_value"):
            rows.append({"estimator": estimator, "value": key} | _summarize_seeds([run[key] for run in runs]))
    return rows


def measure_loop(options: argparse.Namespace) -> Rows:
    """The true value of the served top 10 over three rounds of serving, logging and retraining."""
    from examples.recommender_loop import run_loop

    rows = []
    for seed in range(options.seeds or 3):
        with tempfile.TemporaryDirectory() as directory:
            values = run_loop(directory, seed=seed)
        rows.append({"seed": seed} | {f"round {index}": value for index, value in enumerate(values)})
    return rows


def measure_intervals(options: argparse.Namespace) -> Rows:
    """The fraction of 400 simulated logs in which each 95% interval covers the true value."""
    from benchmarks.coverage import LOG_SHAPES, measure_coverage

    return [{"log": name} | measure_coverage(name) for name in LOG_SHAPES]


def measure_recnn(options: argparse.Namespace) -> Rows:
    """Rows a second at 5,000 items, beside torch_ref's RecNN updater."""
    workload = Catalogue(recnn_width=options.recnn_width)
    adapters = {
        "torch_ref": "prepare_torch_recnn",
        "jaxpg, default network": "prepare_corrected",
        "jaxpg, equal network": "prepare_published",
    }
    contenders = {name: (f"recommenders:{adapter}", workload) for name, adapter in adapters.items()}
    all_samples = harness.sample_in_turn(contenders, options.repeats)
    return [
        {
            "updater": name,
            "rows_per_second": statistics.median(sample.rate for sample in samples),
            "ratio": str(harness.compute_ratio(samples, all_samples["torch_ref"])),
            "peak_mib": samples[-1].peak_mib,
        }
        for name, samples in all_samples.items()
    ]


def measure_scale(options: argparse.Namespace) -> Rows:
    """One pass over logs of growing length, then the largest log with few steps, for its memory."""
    one_pass = [(options.rows // x, LARGE_ITEM_COUNT // 20, options.rows // x) for x in (40, 20, 10)]
    rows = []
    for row_count, item_count, steps in [*one_pass, (options.rows, LARGE_ITEM_COUNT, options.steps or 80_000)]:
        # The shorter logs fix the searched settings and the batch size, so that only their length differs.
        fixed = {} if item_count == LARGE_ITEM_COUNT else {"strength": 0.25, "count_share": 0.25, "batch_rows": 1024}
        shape = BrowsingShape(row_count // 20, item_count, 20)
        evaluation = fit_browsing_log(shape, measures_latency=True, steps=steps, **fixed)
        costs = {key: evaluation[key] for key in ("train_seconds", "wall_seconds", "peak_mib", "latency_ms")}
        rows.append({"rows": evaluation["log"]["rows"], "items": evaluation["log"]["items"], "steps": steps} | costs)
    return rows


def _run_recommend_command(arguments: list[str]) -> dict[str, float]:
    start_time = time.perf_counter()
    from jaxpg import recommend

    if recommend.main(arguments):
        raise RuntimeError(f"jaxpg.recommend {' '.join(arguments)} failed")
    return {"seconds": time.perf_counter() - start_time, "peak_mib": harness.get_peak_mib()}


def measure_serving(options: argparse.Namespace) -> Rows:
    """`recommend --out` from a model of a million users and 100,000 items, including start-up."""
    with tempfile.TemporaryDirectory() as directory:
        run_directory, users_path = Path(directory, "run"), Path(directory, "users.txt")
        settings = {"steps": 4096, "strength": 0, "count_share": 0.25, "split": "time", "held_out_share": 1e-4}
        log = fit_browsing_log(BrowsingShape(LARGE_USER_COUNT, LARGE_ITEM_COUNT, 3), out=run_directory, **settings)[
            "log"
        ]
        user_count = options.served_users or LARGE_USER_COUNT
        users_path.write_text("\n".join(map(str, range(user_count))))
        users = ["--user", str(users_path)] if options.served_users else ["--all"]
        cost = _call_in_worker(_run_recommend_command, [str(run_directory), *users, f"--out={directory}/top.parquet"])
    sizes = {"users": log["users"], "items": log["items"], "served_users": user_count}
    return [sizes | cost | {"users_per_second": user_count / cost["seconds"]}]


PARTS: dict[str, Callable[[argparse.Namespace], Rows]] = {
    "movielens": measure_movielens,
    "cold": measure_cold_items,
    "unseen": measure_unseen,
    "simulator": measure_simulator,
    "loop": measure_loop,
    "intervals": measure_intervals,
    "recnn": measure_recnn,
    "scale": measure_scale,
    "serving": measure_serving,
}


def _format_cell(value: str | float) -> str:
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.set_defaults(repeats=1)
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--seeds", type=int, help="default: 3 for movielens and loop, 1 for unseen, 20 for simulator")
    parser.add_argument("--steps", type=int, help="the budget for cold, unseen, simulator and the largest log of scale")
    parser.add_argument("--rows", type=int, default=10_000_000, help="the largest log of scale")
    parser.add_argument("--served-users", type=int, default=50_000, help="the sample for serving; 0 for --all")
    parser.add_argument("--recnn-width", type=int, default=Catalogue().recnn_width)
    options = parser.parse_args()
    for name in options.parts:
        print(f"\n{PARTS[name].__doc__}\n", flush=True)
        rows = PARTS[name](options)
        header = list(dict.fromkeys(key for row in rows for key in row))
        harness.print_table(header, [[_format_cell(row.get(key, "")) for key in header] for row in rows])
        harness.save_results(options.out, f"recommender-{name}", rows)


if __name__ == "__main__":
    main()
