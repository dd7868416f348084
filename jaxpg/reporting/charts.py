"""Rendering curves as SVG. Titles and legends are HTML, so Matplotlib never parses a user's text as mathtext."""

import base64
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from jaxpg.reporting.curves import Curve

# Based on the Okabe-Ito palette, which is distinguishable with colour vision deficiencies.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8c6d31")
BACKGROUND_LINE_COLOUR = "#b4bac4"
# Matplotlib types the keys as a union of several hundred literals.
_RC_PARAMS: dict[Any, object] = {
    "backend": "svg",
    "svg.fonttype": "none",
    "svg.hashsalt": "jaxpg",
    "font.size": 9,
    "axes.edgecolor": BACKGROUND_LINE_COLOUR,
    "axes.labelcolor": "#59616e",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eceef1",
    "xtick.color": "#59616e",
    "ytick.color": "#59616e",
    "xtick.major.size": 0,
    "ytick.major.size": 0,
}

type Line = tuple[np.ndarray, np.ndarray]


class ChartLayout(NamedTuple):
    """A chart's size in inches, its line width in points, and the maximum number of tick intervals on each axis."""

    width: float
    height: float
    line_width: float
    x_bins: int
    y_bins: int


WIDE = ChartLayout(width=10.4, height=3.9, line_width=1.7, x_bins=8, y_bins=6)
SMALL = ChartLayout(width=3.5, height=2.2, line_width=1.1, x_bins=4, y_bins=4)


def get_colour(index: int) -> str:
    """Returns the colour of the curve at `index`."""
    return COLOURS[index % len(COLOURS)]


def is_dashed(index: int) -> bool:
    """Whether the curve at `index` reuses a colour, and is therefore dashed."""
    return index >= len(COLOURS)


def render_chart(
    curves: Sequence[Curve | None], x_label: str, layout: ChartLayout, background_lines: Sequence[Line] = ()
) -> str:
    """Draws the median and the interquartile range of each curve.

    Args:
        curves: Coloured by index; earlier ones are drawn on top. None skips a colour.
        x_label: "steps" or "episodes".
        layout: `WIDE` or `SMALL`.
        background_lines: `(x, y)` pairs of shape (points,), drawn in grey behind the curves.

    Returns:
        The SVG image as a data URL.
    """
    with matplotlib.rc_context({**matplotlib.rcParamsDefault, **_RC_PARAMS}):
        width, height = layout.width, layout.height
        figure = Figure((width, height))
        # Fixed margins in inches, because a layout engine would draw every figure twice.
        axes = figure.add_axes((0.62 / width, 0.42 / height, 1 - 0.82 / width, 1 - 0.5 / height), xlabel=x_label)
        if background_lines:
            segments = [np.column_stack(line) for line in background_lines]
            axes.add_collection(
                LineCollection(segments, colors=BACKGROUND_LINE_COLOUR, linewidths=0.6, alpha=0.55, zorder=1)
            )
        for index, curve in enumerate(curves):
            if curve is not None:
                _draw_curve(axes, curve, index, layout.line_width, zorder=3 + len(curves) - index)
        axes.set_xlim(0, 1.02 * axes.dataLim.x1 or 1)
        for axis, bin_count in ((axes.xaxis, layout.x_bins), (axes.yaxis, layout.y_bins)):
            axis.set_major_locator(MaxNLocator(bin_count, steps=[1, 2, 2.5, 5, 10]))
            axis.set_major_formatter(FuncFormatter(lambda value, position: _format_tick(value)))
        buffer = io.BytesIO()
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None, "Format": None, "Type": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def _draw_curve(axes: Axes, curve: Curve, index: int, line_width: float, zorder: int) -> None:
    colour = get_colour(index)
    if len(curve.values) > 1:
        lower, upper = curve.compute_quantile(0.25), curve.compute_quantile(0.75)
        axes.fill_between(curve.x, lower, upper, color=colour, alpha=0.16, linewidth=0, zorder=2)
    style = ("o" if len(curve.x) < 3 else "") + ("--" if is_dashed(index) else "-")
    axes.plot(curve.x, curve.compute_quantile(0.5), style, color=colour, linewidth=line_width, zorder=zorder)


def _format_tick(value: float) -> str:
    for suffix, scale in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if scale <= abs(value) < 1e3 * scale:
            return f"{value / scale:.4g}{suffix}"
    return f"{value:.4g}"
