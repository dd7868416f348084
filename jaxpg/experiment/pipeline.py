"""What `fit` and `load` need from an algorithm. Its registry entry names the implementation."""

from pathlib import Path
from typing import Protocol

from jaxpg.config.schema import Config
from jaxpg.experiment.result import Result
from jaxpg.experiment.runner import Runner
from jaxpg.imports import import_reference
from jaxpg.storage.checkpoints import Checkpoint
from jaxpg.types import PyTree

type RunSummaries = dict[int, dict[str, PyTree]]
"""Each run's entry in summary.json, by the run's index."""


class Pipeline(Protocol):
    def __init__(self, config: Config, resuming: bool) -> None:
        """Check all that can be checked before a run directory is created."""

    def check_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Raise UserError unless training can continue from `checkpoint`. Nothing has been written yet."""

    def train(self, runner: Runner) -> RunSummaries:
        """Train every run. Each summary has at least `steps` and `status`."""

    def make_result(self, runner: Runner, summary: dict[str, PyTree], run_directory: Path | None) -> Result:
        """Return what `fit` returns."""

    @staticmethod
    def open_result(config: Config, checkpoint: Checkpoint, run_directory: Path) -> Result:
        """Return what `load` returns."""


def get_pipeline_type(config: Config) -> type[Pipeline]:
    return import_reference(config.algorithm.pipeline)
