"""A stage: one population trained to one budget, under one name in the checkpoint."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from jaxpg.parallel.population import Population
from jaxpg.storage.checkpoints import Checkpoint
from jaxpg.training.loop import ChunkLimits, ChunkMetrics
from jaxpg.types import Columns


@dataclasses.dataclass(eq=False)
class Stage:
    """What `Runner.train_stage` trains. A subclass overrides the methods to add evaluation or validation."""

    name: str
    population: Population
    budget: int
    progress_share: float = 1.0
    """The stage's fraction of the whole job."""
    metadata: Mapping[str, object] = dataclasses.field(default_factory=dict)
    """Stored in the stage's entry of the checkpoint's record."""
    extra_columns: Columns = dataclasses.field(default_factory=dict)
    """Constant columns of the metrics, with one value for each run."""
    log_every: int = 0
    """The interval between rows of metrics, if the config has none."""
    saves_at_end: bool = True

    def init_states(self) -> None:
        self.population.init_states()

    def restore_states(self, checkpoint: Checkpoint) -> None:
        self.population.set_states(checkpoint.restore(self.name, self.population.programs.abstract_state))

    def train_chunk(self, limits: ChunkLimits) -> ChunkMetrics:
        return self.population.train_chunk(limits)

    def get_next_evaluation(self) -> int:
        """Return the position at which `evaluate` must be called next, whether or not a row is logged there."""
        return self.budget

    def evaluate(self, positions: np.ndarray, logged_position: int) -> Columns:
        """Return further columns for the rows at `positions`. It may be repeated if those rows fail to be logged."""
        return {}

    def commit_evaluation(self) -> None:
        """Called once the result of `evaluate` has been logged."""

    def finish(self) -> bool:
        """Called after the budget is reached, before the last save. Returns whether it changed the checkpoint."""
        return False
