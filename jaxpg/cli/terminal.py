"""Printing tables, including the summary at the end of training."""

from collections.abc import Sequence

from jaxpg.experiment.result import Result
from jaxpg.reporting.formatting import Table, format_cell, format_cut_episodes_notice, format_interval
from jaxpg.reporting.statistics import RankedSetting, rank_settings

DEFAULT_ROW_LIMIT = 12


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]], limit: int = DEFAULT_ROW_LIMIT) -> None:
    """Prints the first `limit` rows, with the first column aligned left and the others aligned right."""
    cells = [list(map(format_cell, row)) for row in (header, *rows[:limit])]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for first, *others in cells:
        print("  ".join([first.ljust(widths[0]), *map(str.rjust, others, widths[1:])]).rstrip())
    if len(rows) > limit:
        print(f"... and {len(rows) - limit} more")


def print_tables(tables: Sequence[Table]) -> None:
    """Prints each table below its title. A table with one column is printed as lines, without its header."""
    for title, header, rows in tables:
        print(f"\n{title}")
        if len(header) > 1:
            print_table(header, rows)
        else:
            print(*(line for (line,) in rows), sep="\n")


def print_ranking(
    ranking: Sequence[RankedSetting], score_name: str, seed_count: int, limit: int = DEFAULT_ROW_LIMIT
) -> None:
    """Prints the first `limit` points of a sweep, each with its score over `seed_count` seeds."""
    rows = [(x.label or "all", x.score.value, format_interval(x.score), seed_count, x.diverged) for x in ranking]
    print()
    print_table(("setting", f"{score_name} (IQM)", "95% interval", "seeds", "diverged"), rows, limit)


def print_training_summary(result: Result) -> None:
    """Prints the scores of the runs, the ranking of a sweep, the throughput and the run directory."""
    config, runs, summary = result.config, result.runs, result.summary
    if not config.sweep:
        rows = [
            (index, run["seed"], f"{run['steps']:,}", run["status"], *map(run.get, result.scores))
            for index, run in enumerate(runs)
        ]
        print()
        print_table(("run", "seed", "steps", "status", *result.scores), rows)
    if config.sweep or len(runs) > 1:
        print_ranking(rank_settings(config, runs, result.chosen_by), result.chosen_by, config.seeds)
    print_tables(result.evaluation_tables())
    if notice := format_cut_episodes_notice(runs):
        print(f"\n{notice}")
    print(
        f"\n{summary['steps_per_second']:,.0f} steps/s on {summary['device']}:"
        f" {summary['train_seconds']:.1f} s of training, {summary['compile_seconds']:.1f} s of compiling."
    )
    print(f"Run directory: {result.run_directory}")
