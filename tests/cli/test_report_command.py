import shutil
from pathlib import Path

import jaxpg
from jaxpg import report


def test_report_shows_finished_and_unfinished_runs(sweep, run_main):
    shutil.copytree(sweep.path, "unfinished")
    Path("unfinished/summary.json").unlink()
    run_main(report, sweep.path)
    run_main(report, sweep.path, "unfinished")  # replaces the earlier report
    page = Path("report.html").read_text(encoding="utf-8")
    assert page.count("Training has not finished") == 1
    assert "best_eval_return (IQM)" in page
    for key in ("best_eval_return", "eval_return"):
        assert all(f"<td>{run[key]:.4g}</td>" in page for run in sweep.result.runs)
    assert page.count("<figcaption>explained_variance") == 2


def test_report_shows_recommender_evaluation(format_1_runs, run_main):
    result = jaxpg.load(shutil.copytree(format_1_runs / "recommender", "run"))
    run_main(report, "run")
    page = Path("report.html").read_text(encoding="utf-8")
    assert f"{result.runs[0]['ndcg_at_10']:.4g}" in page
    assert all(title in page for title, _, _ in result.evaluation_tables())
    assert "serve: policy_loss" in page
