"""Tracking the progress of training."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import numpy as np

from jaxpg.config.files import to_plain_value
from jaxpg.config.presets import count_runs
from jaxpg.config.schema import Config
from jaxpg.types import Columns


class Monitor:
    """Computes a status line and shows nothing. Subclasses override `print_message` and `show_progress`."""

    def __init__(self, config: Config) -> None:
        self._config, self._latest_metric = config, ""
        self._start_time = self._first_fraction = math.nan

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Leave the time in this block out of the rate."""
        start_time = time.perf_counter()
        yield
        self._start_time += time.perf_counter() - start_time

    def start(self, device: str) -> None:
        """Announce the job and start the clock."""
        config = self._config
        run_count = count_runs(config)
        task = f" on {to_plain_value(config.env)}" if config.uses("env") else ""
        budget = f" of {config.budget:,} {config.unit}" if config.budget else ""
        self.print_message(f"{config.family}{task}: {run_count} run{'s' * (run_count > 1)}{budget}. Device: {device}.")
        self._start_time = time.perf_counter()

    def record_metrics(self, columns: Columns) -> None:
        """Remember the latest return or, without episodes, the latest loss."""
        name = "return" if "return" in columns else "policy_loss"
        values = columns[name][~np.isnan(columns[name])] if name in columns else ()
        if len(values):
            self._latest_metric = f"{name} {np.mean(values):.4g}  "

    def update_progress(self, fraction: float, step_count: int) -> None:
        """`fraction` is of the whole job, and `step_count` counts this launch's steps over all runs."""
        fraction = round(fraction, 9)  # the stages' fractions may sum to slightly less than 1
        self._first_fraction = fraction if math.isnan(self._first_fraction) else self._first_fraction
        seconds, gain = time.perf_counter() - self._start_time, fraction - self._first_fraction
        remaining = timedelta(seconds=round(min(seconds * max(1 - fraction, 0) / gain, 1e9))) if gain > 0 else "?"
        self.show_progress(fraction, f"{self._latest_metric}{step_count / seconds:,.0f} steps/s  {remaining} left")

    def print_message(self, text: str) -> None:
        """Show one line."""

    def show_progress(self, fraction: float, status: str) -> None:
        """Show the fraction done and the status line."""
