"""A recommender's evaluation as tables and verdicts, the same in the terminal and in the report."""

import math

from jaxpg.experiment.sweeps import format_sweep_point
from jaxpg.recommender.evaluation.metrics import Figures
from jaxpg.reporting.formatting import Table

type NamedFigures = list[tuple[str, Figures]]

_RANKING_HEADERS = {"hr_at_10": "HR@10", "ndcg_at_10": "NDCG@10", "coverage": "coverage"}
_ESTIMATE_HEADERS = {"ips": "IPS", "snips": "SNIPS", "doubly_robust": "doubly robust"}
_TRUTH_HEADERS = {
    "true_value": "value of one served item",
    "true_logging_value": "logging policy",
    "true_slate_value": "value of ten draws",
}
_Z_95 = 1.96


def list_verdicts(evaluation: Figures) -> list[str]:
    """Return sentences about the run that validation selected."""
    best, log = evaluation["best"], evaluation["log"]
    run = evaluation["runs"][best]
    verdicts = [_compare_with_baselines(f"Run {best}", run, evaluation["baselines"], log)]
    if log["propensities"] == "logged":
        verdicts.append("Propensities were logged, so compare by off-policy value: HR@10 favours imitating the log.")
    elif "off_policy" in run:
        verdicts.append("Propensities were estimated, and the off-policy intervals do not include that error.")
    value = run.get("off_policy", {})
    if value.get("too_thin"):
        verdicts.append(f"Run {best}'s off-policy estimate is unreliable, too thin to trust: {value['too_thin']}.")
    elif "logging_policy" in value:
        served, logged = value["snips"], value["logging_policy"]
        relation = _describe_relation(served["low"] > logged["high"], served["high"] < logged["low"])
        verdicts.append(
            f"Run {best} {relation} the logging policy: {served['value']:.3g} for each displayed item (SNIPS) against "
            f"{logged['value']:.3g}."
        )
    if value and "logging_policy" not in value:
        verdicts.append(
            "An earlier version stored this evaluation: its off-policy value is that of one draw from the policy, and "
            "its hits include rows without a reward. Train again, or evaluate a newer --log."
        )
    return verdicts


def make_evaluation_tables(evaluation: Figures) -> list[Table]:
    """Return the tables for an `evaluation` of training or of a later log."""
    log = evaluation["log"]
    runs = [(f"run {i} {format_sweep_point(run['swept'])}".strip(), run) for i, run in enumerate(evaluation["runs"])]
    # The selected run comes first, so that a truncated table still shows it.
    runs.insert(0, runs.pop(evaluation["best"]))
    models = [*evaluation["baselines"].items(), *runs]
    tables = [_make_selection_table(runs, log)] if "chosen" in runs[0][1] else []
    seen = "excluded" if log["filter_seen"] else "included"
    tables.append(
        _make_table(f"Ranking of {log['test_rows']:,} rewarded test rows, seen items {seen}", _RANKING_HEADERS, models)
    )
    if time_split := evaluation.get("time_split"):
        title = f"Ranking of {time_split['test_rows']:,} rewarded rows under a global time split"
        time_models = [*time_split["baselines"].items(), *((name, run["time_split"]) for name, run in runs)]
        tables.append(_make_table(title, _RANKING_HEADERS, time_models))
    if values := [(name, figures["off_policy"]) for name, figures in models if "off_policy" in figures]:
        tables.append(_make_value_table(values, log["propensities"]))
    if truth_headers := {key: header for key, header in _TRUTH_HEADERS.items() if key in runs[0][1]}:
        tables.append(_make_table("The simulator's truth", truth_headers, runs))
    return [*tables, ("Verdicts", ("verdict",), [(verdict,) for verdict in evaluation["verdicts"]])]


def _describe_relation(is_higher: bool, is_lower: bool) -> str:
    return "beats" if is_higher else "loses to" if is_lower else "is within noise of"


def _compare_with_baselines(subject: str, run: Figures, baselines: dict[str, Figures], log: Figures) -> str:
    if not log["test_rows"]:
        return "No test row has a reward above 0, so there are no ranking metrics."
    name = max(baselines, key=lambda name: baselines[name]["hr_at_10"])
    run_rate, baseline_rate = run["hr_at_10"], baselines[name]["hr_at_10"]
    # The standard error of independent samples, which overstates that of a paired comparison.
    margin = _Z_95 * math.sqrt(sum(rate * (1 - rate) for rate in (run_rate, baseline_rate)) / log["test_rows"])
    relation = _describe_relation(run_rate > baseline_rate + margin, run_rate < baseline_rate - margin)
    return f"{subject} {relation} the best baseline, {name}: HR@10 {run_rate:.4f} against {baseline_rate:.4f}."


def _make_table(title: str, headers: dict[str, str], models: NamedFigures) -> Table:
    rows = [(name, *("-" if figures[key] is None else figures[key] for key in headers)) for name, figures in models]
    return title, ("model", *headers.values()), rows


def _make_selection_table(runs: NamedFigures, log: Figures) -> Table:
    headers = {key: key.replace("_", " ") for key in runs[0][1]["chosen"]}
    headers["validation"] = "served value" if log["propensities"] == "logged" else "reward-weighted NDCG@10"
    selections = [(name, run["chosen"] | {"validation": run["validation"]}) for name, run in runs]
    return _make_table("Chosen on validation rows", headers, selections)


def _make_value_table(values: NamedFigures, propensities: str) -> Table:
    headers = _ESTIMATE_HEADERS | {
        "effective_sample_size": "effective sample size",
        "largest_weight": "largest weight",
        "trust": "trust",
    }
    rows = []
    if logged := values[0][1].get("logging_policy"):
        rows.append(
            ("logging policy", dict.fromkeys(headers) | dict.fromkeys(_ESTIMATE_HEADERS, _format_estimate(logged)))
        )
    for name, value in values:
        estimates = {key: _format_estimate(value[key]) for key in _ESTIMATE_HEADERS}
        rows.append((name, value | estimates | {"trust": "too thin" if value["too_thin"] else "ok"}))
    subject = "one displayed item of the served list" if logged else "one draw from the policy"
    return _make_table(f"Off-policy value of {subject}, with 95% intervals; propensities {propensities}", headers, rows)


def _format_estimate(estimate: Figures) -> str:
    return "-" if None in estimate.values() else "{value:.3g} ({low:.3g} to {high:.3g})".format(**estimate)
