"""Rendering the HTML report: a comparison of all run directories, then a section for each."""

from collections.abc import Sequence
from pathlib import Path

import jinja2

from jaxpg.config.files import format_config
from jaxpg.experiment.sweeps import format_sweep_point
from jaxpg.reporting import charts
from jaxpg.reporting.comparison import compare_sections
from jaxpg.reporting.formatting import format_cell, format_interval
from jaxpg.reporting.record import read_record
from jaxpg.reporting.section import Section
from jaxpg.storage.outputs import get_signature


def render_report(run_directories: Sequence[Path]) -> str:
    """Returns a self-contained HTML page about `run_directories`, whose training need not have finished.

    Raises:
        UserError: A directory holds no run, or its files do not belong together.
    """
    sections = [Section(read_record(run_directory)) for run_directory in run_directories]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "cell": format_cell,
        "interval": format_interval,
        "label": format_sweep_point,
        "thousands": "{:,.0f}".format,
        "toml": format_config,
    }
    return environment.get_template("page.html.jinja").render(
        sections=sections,
        comparison=compare_sections(sections) if len(sections) > 1 else None,
        get_colour=charts.get_colour,
        is_dashed=charts.is_dashed,
        signature=get_signature("report"),
    )
