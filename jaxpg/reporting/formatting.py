"""The text of numbers, intervals and notices, which the terminal and the HTML report share."""

import math
from collections.abc import Sequence

from jaxpg.reporting.statistics import Estimate, RunSummary

MAX_LISTED_INDICES = 10

type Table = tuple[str, Sequence[str], Sequence[Sequence[object]]]
"""A title, a header and rows. A table with one column is a list of sentences."""


def format_number(value: float | None) -> str:
    """Returns four significant digits, or all integer digits from 10,000 on, or "-" for a missing value."""
    if value is None or math.isnan(value):
        return "-"
    return f"{value:.4g}" if abs(value) < 1e4 else f"{value:,.0f}"


def format_cell(value: object) -> str:
    """Returns the text of a table cell."""
    return format_number(value) if isinstance(value, float) or value is None else str(value)


def format_interval(estimate: Estimate) -> str:
    """Returns "LOW to HIGH", or "-" if the estimate has no interval."""
    return "-" if math.isnan(estimate.low) else f"{format_number(estimate.low)} to {format_number(estimate.high)}"


def format_cut_episodes_notice(runs: Sequence[RunSummary]) -> str:
    """Returns a notice that names the runs whose `cut_episodes` is above 0, or "" if there are none."""
    counts = {index: run["cut_episodes"] for index, run in enumerate(runs) if run.get("cut_episodes")}
    if not counts:
        return ""
    indices = ", ".join(map(str, list(counts)[:MAX_LISTED_INDICES]))
    if len(counts) > MAX_LISTED_INDICES:
        indices += f" and {len(counts) - MAX_LISTED_INDICES:,} more"
    return (
        f"Training's evaluations cut {sum(counts.values()):,} episode(s) that did not end, in run(s) {indices}. Their"
        " returns count only the steps before the cut. Set the episode length with --max-episode-steps."
    )
