"""A sweep's scores as coloured tables: one for a single swept setting, or else one for each pair of settings."""

from collections.abc import Mapping, Sequence
from itertools import combinations, islice
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.colors import to_hex

from jaxpg.experiment.sweeps import format_sweep_point
from jaxpg.reporting.formatting import format_number
from jaxpg.reporting.statistics import RankedSetting

MAX_HEAT_MAPS = 6
# The values of a single swept setting wrap after this many columns.
MAX_COLUMNS = 12


class Cell(NamedTuple):
    text: str
    tooltip: str = ""
    colour: str = "transparent"
    is_dark: bool = False


class Block(NamedTuple):
    """A header of column labels, and the rows below it as `(label, cells)`."""

    column_labels: list[str]
    rows: list[tuple[str, list[Cell]]]


class HeatMap(NamedTuple):
    """`row_setting` is empty if only one setting is swept."""

    row_setting: str
    column_setting: str
    blocks: list[Block]


def make_heat_maps(sweep: Mapping[str, Sequence[object]], ranking: Sequence[RankedSetting]) -> list[HeatMap]:
    """Makes the heat maps of a sweep. A cell has the best score over the settings that its map does not show.

    Args:
        sweep: The values of each swept setting.
        ranking: Every point of the sweep, in any order.
    """
    names = [name for name, values in sweep.items() if len(values) > 1]
    by_point = sorted(ranking, key=lambda entry: entry.point)
    scores = np.array([entry.score.value for entry in by_point])
    if not names or np.isnan(scores).all():
        return []
    min_score, max_score = np.nanmin(scores), np.nanmax(scores)
    points = np.arange(len(scores)).reshape([len(sweep[name]) for name in names])

    def make_cell(candidates: np.ndarray) -> Cell:
        point = candidates.flat[np.nan_to_num(scores[candidates], nan=-np.inf).argmax()]
        if np.isnan(scores[point]):
            return Cell("-")
        fraction = (scores[point] - min_score) / (max_score - min_score) if max_score > min_score else 0.5
        colour = to_hex(matplotlib.colormaps["viridis"](fraction))
        return Cell(format_number(scores[point]), by_point[point].label, colour, is_dark=fraction < 0.55)

    def format_values(name: str) -> list[str]:
        return [format_sweep_point({"": value}).removeprefix("=") for value in sweep[name]]

    if len(names) == 1:
        labels, cells = format_values(names[0]), [make_cell(points[[index]]) for index in range(len(points))]
        slices = [slice(start, start + MAX_COLUMNS) for start in range(0, len(cells), MAX_COLUMNS)]
        return [HeatMap("", names[0], [Block(labels[columns], [("", cells[columns])]) for columns in slices])]
    heat_maps = []
    for axes in islice(combinations(range(len(names)), 2), MAX_HEAT_MAPS):
        row_axis, column_axis = sorted(axes, key=lambda axis: -points.shape[axis])  # the longer axis is vertical
        row_setting, column_setting = names[row_axis], names[column_axis]
        grid = np.moveaxis(points[..., None], (row_axis, column_axis), (0, 1))
        rows = [(label, list(map(make_cell, row))) for label, row in zip(format_values(row_setting), grid, strict=True)]
        heat_maps.append(HeatMap(row_setting, column_setting, [Block(format_values(column_setting), rows)]))
    return heat_maps
