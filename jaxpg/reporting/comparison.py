"""Comparing run directories: their best settings, their learning curves, and where their settings differ."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from jaxpg.config.files import get_stored_settings
from jaxpg.config.schema import BUDGET_UNITS, SETTINGS, Config
from jaxpg.experiment.sweeps import apply_sweep_point
from jaxpg.reporting import charts
from jaxpg.reporting.section import Section

_ENV_PARAM_PREFIX = "env_param."
_DEFAULT, _NOT_USED = "default", "-"


class ComparisonRow(NamedTuple):
    """A run directory at its best sweep point.

    Attributes:
        section: Its section of the report.
        task: Its environment or log, with the task settings in which it differs from other runs on that one.
        budget: Its budget, with the unit.
    """

    section: Section
    task: str
    budget: str


class ComparisonChart(NamedTuple):
    """The training return of the run directories that share an environment, with one legend entry for each."""

    title: str
    image_url: str
    legend: list[str]


class Comparison(NamedTuple):
    """The values that page.html.jinja shows above the sections.

    Attributes:
        rows: One for each run directory.
        differences: For each setting that differs, its text in each run directory.
        notices: What makes the scores not directly comparable.
        charts: One for each environment that several run directories share.
    """

    rows: list[ComparisonRow]
    differences: dict[str, list[str]]
    notices: list[str]
    charts: list[ComparisonChart]


def _format_settings(section: Section) -> dict[str, str]:
    """Returns the best sweep point's settings as text, with each environment parameter as a setting of its own."""
    stored = get_stored_settings(apply_sweep_point(section.config, section.ranking[0].settings))
    if isinstance(env_params := stored.pop("env_param", {}), dict):
        stored |= {_ENV_PARAM_PREFIX + name: value for name, value in env_params.items()}
    omitted = {"sweep", *BUDGET_UNITS, *(name for name, setting in SETTINGS.items() if setting.operational)}
    return {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True)
        for name, value in stored.items()
        if name not in omitted
    }


def _find_differences(settings_by_run: Sequence[dict[str, str]]) -> dict[str, list[str]]:
    """Compares each setting among the runs that use it. An environment parameter that is absent has its default."""
    differences = {}
    for name in dict.fromkeys(name for settings in settings_by_run for name in settings):
        fallback = _DEFAULT if name.startswith(_ENV_PARAM_PREFIX) else None
        values = [settings.get(name, fallback) for settings in settings_by_run]
        if len(set(values) - {None}) > 1:
            differences[name] = [_NOT_USED if value is None else value for value in values]
    return differences


def _format_task(section: Section, settings: dict[str, str], peer_settings: Sequence[dict[str, str]]) -> str:
    """Returns the task's name and the task settings that differ among `peer_settings`, which share that name."""
    qualifiers = [
        f"{name.removeprefix(_ENV_PARAM_PREFIX)}={settings.get(name, _DEFAULT)}"
        for name in _find_differences(peer_settings)
        if name.startswith(_ENV_PARAM_PREFIX) or SETTINGS[name].defines_task
    ]
    return f"{section.task_name} ({', '.join(qualifiers)})" if qualifiers else section.task_name


def _format_budget(config: Config) -> str:
    return f"{config.budget:,} {config.unit}" if config.budget else "automatic"


def _make_chart(rows: Sequence[ComparisonRow]) -> ComparisonChart | None:
    sections = [row.section for row in rows]
    curves = [x.history.make_curve("return", x.get_run_indices(x.ranking[0])) for x in sections]
    if len(rows) < 2 or not any(curves):
        return None
    has_differences = len({(row.task, row.budget) for row in rows}) > 1
    legend = [f"{x.section.name}: {x.task}, {x.budget}" if has_differences else x.section.name for x in rows]
    return ComparisonChart(sections[0].task_name, charts.render_chart(curves, "steps", charts.WIDE), legend)


def compare_sections(sections: Sequence[Section]) -> Comparison:
    """Compares the best sweep point of each section."""
    all_settings = [_format_settings(section) for section in sections]
    rows = []
    for section, settings in zip(sections, all_settings, strict=True):
        peers = [x for other, x in zip(sections, all_settings, strict=True) if other.task_name == section.task_name]
        rows.append(ComparisonRow(section, _format_task(section, settings, peers), _format_budget(section.config)))
    notices = []
    if len({row.task for row in rows}) > 1:
        notices.append("The tasks differ. Scores are comparable only between runs on the same task.")
    if len({row.budget for row in rows}) > 1:
        notices.append("The budgets differ, so the scores follow different amounts of training.")
    task_names = dict.fromkeys(section.task_name for section in sections)
    task_charts = [_make_chart([row for row in rows if row.section.task_name == name]) for name in task_names]
    return Comparison(rows, _find_differences(all_settings), notices, list(filter(None, task_charts)))
