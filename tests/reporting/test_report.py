import json
from html.parser import HTMLParser

import numpy as np
import pytest

from jaxpg import Config, UserError
from jaxpg.config.files import FORMAT, format_config
from jaxpg.config.presets import resolve_config
from jaxpg.experiment.sweeps import describe_runs
from jaxpg.reporting.comparison import compare_sections
from jaxpg.reporting.curves import Curve, MetricHistory
from jaxpg.reporting.heat_maps import make_heat_maps
from jaxpg.reporting.page import render_report
from jaxpg.reporting.record import LATEST_RETURN, read_record
from jaxpg.reporting.section import MAX_LISTED_RUNS, Section
from jaxpg.reporting.statistics import rank_settings


class Page(HTMLParser):
    def __init__(self, *run_directories):
        super().__init__()
        self.source, self.tags, self.texts = render_report(run_directories), [], []
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts += filter(None, [text.strip()])


def write_run(run_directory, rows=5, diverged=(), finished=True, extra_scores=(), **settings):
    """Writes a run directory without a checkpoint, in which run i has a final return of i."""
    config = resolve_config(Config(steps=100 * max(rows, 1), **settings))
    run_directory.mkdir()
    (run_directory / "config.toml").write_text(format_config(config), encoding="utf-8")
    runs = [
        run | {"steps": config.steps, "status": "ok", "eval_return": float(i), "sampled_return": None}
        for i, run in enumerate(describe_runs(config))
    ]
    for run, scores in zip(runs, extra_scores, strict=False):
        run |= scores
    for i in diverged:
        runs[i] |= {"steps": 0, "status": "diverged", "eval_return": None}
    lines = [
        f"{i},{run['seed']},{100 * row},{row},{row},{i * row / rows},,{1 / row}\n"
        for row in range(1, rows + 1)
        for i, run in enumerate(runs)
        if i not in diverged
    ]
    (run_directory / "metrics.csv").write_text(
        "run,seed,step,episodes,updates,return,length,entropy\n" + "".join(lines)
    )
    if finished:
        (run_directory / "summary.json").write_text(json.dumps({"format": FORMAT, "runs": runs}))
    return run_directory


def test_make_curve_interpolates_unaligned_steps():
    steps = np.array([10, 13, 11, 20, 24, 30, 35, 41, 47])
    runs = np.array([0, 1, 2, 0, 1, 0, 1, 0, 1])
    curve = MetricHistory({"run": runs, "step": steps, "return": steps * (runs + 1.0)}, 4).make_curve(
        "return", range(4)
    )
    np.testing.assert_array_equal(curve.x, [13, 20, 30, 41])
    np.testing.assert_allclose(curve.values[:2], [curve.x, 2 * curve.x])
    np.testing.assert_allclose(curve.compute_quantile(0.5), 1.5 * curve.x)
    assert np.isnan(curve.values[2]).all()  # a run that stopped early does not shorten the others


def test_compute_quantile_ignores_nan():
    generator = np.random.default_rng(0)
    values = np.where(generator.random((9, 50)) < 0.3, np.nan, generator.normal(size=(9, 50)))
    for probability in (0.25, 0.5, 0.75):
        np.testing.assert_allclose(
            Curve(np.arange(50), values).compute_quantile(probability), np.nanquantile(values, probability, 0)
        )


def test_heat_map_maximizes_over_omitted_settings(tmp_path):
    sweep = {"lr": [0.1, 0.2], "gamma": [0.7, 0.8, 0.9], "hidden": ["8", "8x8"]}
    record = read_record(write_run(tmp_path / "run", sweep=sweep))
    maps = make_heat_maps(record.config.sweep, rank_settings(record.config, record.runs, "eval_return"))
    assert [(x.row_setting, x.column_setting) for x in maps] == [("gamma", "lr"), ("lr", "hidden"), ("gamma", "hidden")]
    ((columns, rows),) = maps[0].blocks
    assert columns == ["0.1", "0.2"]
    texts = {gamma: [cell.text for cell in cells] for gamma, cells in rows}
    assert texts == {"0.7": ["1", "7"], "0.8": ["3", "9"], "0.9": ["5", "11"]}
    assert rows[2][1][1].tooltip == "lr=0.2 gamma=0.9 hidden=8x8"


def test_report_escapes_names_and_embeds_resources(tmp_path):
    name = r'<b>"a" & $\frac{$ 日本'
    run_directories = [write_run(tmp_path / f"{name}{i}", env=name, sweep={name: [name, "$x$"]}) for i in (1, 2)]
    metrics = run_directories[0] / "metrics.csv"
    metrics.write_text(metrics.read_text().replace("entropy", r"<i>$\oops$"))
    page = Page(*run_directories)
    assert {str(run_directories[0]), name, f"{name}={name}", "$x$", r"<i>$\oops$"} <= set(page.texts)
    assert not {"b", "i", "script", "link"} & {tag for tag, _ in page.tags}
    links = [value for _, attributes in page.tags for key, value in attributes.items() if key in ("src", "href")]
    assert len(links) == 7  # one comparison; for each run_directory a link, its return and one diagnostic
    assert all(link.startswith(("data:image/svg+xml", "#")) for link in links)


def test_report_ranks_unfinished_run_by_latest_return(tmp_path):
    run_directory = write_run(tmp_path / "run", finished=False, sweep={"lr": [0.1, 0.2]})
    with (run_directory / "metrics.csv").open("a") as file:
        file.write("0,0,600,6,6,99")  # still being written
    assert [(run["steps"], run[LATEST_RETURN]) for run in read_record(run_directory).runs] == [(500, 0), (500, 1)]
    texts = Page(run_directory).texts
    assert texts.index("lr=0.2") < texts.index("lr=0.1")


def test_read_record_ignores_stale_summary(tmp_path):
    run_directory = write_run(tmp_path / "run")
    assert read_record(run_directory).is_finished
    (run_directory / "config.toml").write_text(format_config(resolve_config(Config(steps=9000))))
    assert not read_record(run_directory).is_finished


@pytest.mark.parametrize(
    ("settings", "notice"),
    [
        ({"rows": 0, "finished": False}, "No metrics have been logged"),
        ({"rows": 1, "seeds": 3, "diverged": [1]}, "1 of 3 runs diverged"),
        ({"sweep": {"lr": [0.1, 0.2]}, "diverged": [0, 1]}, "2 of 2 runs diverged"),
        (
            {"seeds": 2, "extra_scores": [{"cut_episodes": 0}, {"cut_episodes": 3}]},
            "cut 3 episode(s) that did not end, in run(s) 1.",
        ),
    ],
)
def test_report_explains_missing_data(tmp_path, settings, notice):
    assert notice in Page(write_run(tmp_path / "run", **settings), write_run(tmp_path / "other")).source


def test_read_record_rejects_metrics_of_another_run(tmp_path):
    run_directory = write_run(tmp_path / "run", seeds=3)
    (run_directory / "config.toml").write_text(format_config(resolve_config(Config(seeds=2))))
    with pytest.raises(UserError, match="do not belong"):
        read_record(run_directory)


@pytest.mark.parametrize("settings", [{"seeds": 2048}, {"seeds": 2, "sweep": {"lr": np.arange(1, 1025) / 1e4}}])
def test_report_size_is_bounded_for_2048_runs(tmp_path, settings):
    page = Page(write_run(tmp_path / "run", rows=100, **settings))
    assert len(page.source) < 1_500_000
    assert page.texts.count("ok") == MAX_LISTED_RUNS
    assert "2047" in page.texts


def test_report_ranks_by_best_eval_return(tmp_path):
    scores = [{"best_eval_return": 9.0}, {"best_eval_return": 2.0}]
    texts = Page(write_run(tmp_path / "run", sweep={"lr": [0.1, 0.2]}, extra_scores=scores)).texts
    assert "best_eval_return (IQM)" in texts
    assert texts.index("lr=0.1") < texts.index("lr=0.2")


def compare_runs(tmp_path, *all_settings):
    paths = [write_run(tmp_path / str(index), **settings) for index, settings in enumerate(all_settings)]
    return compare_sections([Section(read_record(path)) for path in paths])


@pytest.mark.parametrize(
    ("first", "second", "expected_tasks"),
    [
        ({}, {"env_param": {"gravity": 5}}, ["(gravity=default)", "(gravity=5)"]),
        ({"env_param": {"gravity": 5}}, {"sweep": {"gravity": [5, 20]}}, ["(gravity=5)", "(gravity=20)"]),
        ({}, {"max_episode_steps": 50}, ["(max_episode_steps=0)", "(max_episode_steps=50)"]),
    ],
)
def test_comparison_distinguishes_tasks(tmp_path, first, second, expected_tasks):
    comparison = compare_runs(tmp_path, first, second)
    assert [row.task for row in comparison.rows] == [f"CartPole-v1 {task}" for task in expected_tasks]
    assert [notice.partition(".")[0] for notice in comparison.notices] == ["The tasks differ"]
    assert all(task in entry for task, entry in zip(expected_tasks, comparison.charts[0].legend, strict=True))


def test_comparison_lists_only_settings_that_affect_scores(tmp_path):
    comparison = compare_runs(tmp_path, {"lr": 0.1, "log_every": 7}, {"lr": 0.2})
    assert comparison.differences == {"lr": ["0.1", "0.2"]}
    assert [row.task for row in comparison.rows] == ["CartPole-v1"] * 2
    assert not comparison.notices


def test_report_shows_different_budgets_and_parameters(tmp_path):
    page = Page(write_run(tmp_path / "a"), write_run(tmp_path / "b", rows=20, env_param={"gravity": 5}))
    assert {"500 steps", "2,000 steps", "CartPole-v1 (gravity=5)", "env_param.gravity"} <= set(page.texts)
    assert "The budgets differ" in page.source
