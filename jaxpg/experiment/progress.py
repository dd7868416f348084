"""What `fit(progress=True)` prints: a progress bar on a terminal, and plain lines in a pipe."""

import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from jaxpg.config.schema import Config
from jaxpg.experiment.monitor import Monitor

if TYPE_CHECKING:
    from rich.progress import Progress

MAX_LINE_INTERVAL_SECONDS = 30


class _LineMonitor(Monitor):
    _printed_tenths, _last_print_time = 0, math.inf

    def print_message(self, text: str) -> None:
        print(text, flush=True)
        self._last_print_time = time.perf_counter()

    def show_progress(self, fraction: float, status: str) -> None:
        is_overdue = time.perf_counter() - self._last_print_time > MAX_LINE_INTERVAL_SECONDS
        if int(fraction * 10) > self._printed_tenths or is_overdue:
            self._printed_tenths = int(fraction * 10)
            self.print_message(f"{fraction:4.0%}  {status}")


class _BarMonitor(Monitor):
    def __init__(self, config: Config, bar: "Progress") -> None:
        super().__init__(config)
        self._bar, self._task = bar, bar.add_task("", total=1)

    @contextmanager
    def compiling(self) -> Iterator[None]:
        self._bar.update(self._task, description="compiling")
        with super().compiling():
            yield

    def print_message(self, text: str) -> None:
        self._bar.console.print(text, markup=False, highlight=False)

    def show_progress(self, fraction: float, status: str) -> None:
        self._bar.update(self._task, completed=fraction, description=status)


@contextmanager
def make_monitor(config: Config, is_visible: bool) -> Iterator[Monitor]:
    """Return the monitor that suits standard output, or a silent one."""
    if not is_visible or not sys.stdout.isatty():
        yield (_LineMonitor if is_visible else Monitor)(config)
        return
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    columns = (BarColumn(24), TaskProgressColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, refresh_per_second=4) as bar:
        yield _BarMonitor(config, bar)
