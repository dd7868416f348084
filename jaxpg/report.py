"""Write one self-contained HTML page about run directories: learning curves, sweeps, diagnostics and settings."""

import sys
from pathlib import Path

from jaxpg.cli.commands import Parser, make_command
from jaxpg.cli.outputs import require_output_file
from jaxpg.storage.atomic import write_atomically
from jaxpg.storage.run_directory import read_stored_config


@make_command
def main(arguments: list[str]) -> int:
    parser = Parser("report", __doc__)
    parser.add_argument("run_directories", metavar="RUN", type=Path, nargs="+", help="finished or unfinished runs")
    parser.add_argument("--out", metavar="FILE.html", type=Path, default="report.html", help="default: report.html")
    parser.add_argument("--trust-code", action="store_true", help="has no effect: a report never imports a run's code")
    parsed = parser.parse(arguments)
    run_directories = list(dict.fromkeys(parsed.run_directories))
    for run_directory in run_directories:
        read_stored_config(run_directory)
    require_output_file(parsed.out, "report", "--out", (".html", ".htm"))

    from jaxpg.reporting.page import render_report

    # A directory's name may contain bytes that are not UTF-8.
    write_atomically(parsed.out, render_report(run_directories).encode(errors="replace"))
    print(f"Wrote {parsed.out}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
