"""The host loop. Between compiled chunks it evaluates, logs, saves checkpoints and handles signals."""

import importlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from jaxpg.config.files import get_stored_settings
from jaxpg.config.schema import Config
from jaxpg.errors import UserError
from jaxpg.experiment.interrupts import ForcedInterrupt, defer_interrupts
from jaxpg.experiment.monitor import Monitor
from jaxpg.experiment.stage import Stage
from jaxpg.experiment.sweeps import format_sweep_point, list_sweep_points
from jaxpg.parallel.collectives import all_reduce_max, is_main_process, propagate_host_errors
from jaxpg.parallel.devices import describe_devices
from jaxpg.parallel.population import make_chunk_limits
from jaxpg.storage.checkpoints import Checkpoint, save_checkpoint
from jaxpg.storage.metrics import MetricWriter
from jaxpg.storage.run_directory import RunDirectory
from jaxpg.training.loop import ChunkMetrics
from jaxpg.training.state import TrainState
from jaxpg.types import Columns, PyTree

# Long enough to hide the host's work, and short enough for Ctrl-C. Results never depend on it.
CHUNK_SECONDS = 0.5

type Callback = Callable[[dict[str, int | float | None]], object]

logger = logging.getLogger("jaxpg")


class Runner:
    """Trains stages one after another. A stage that the checkpoint holds continues from there.

    Attributes:
        run_directory: Where this process writes; None without an output directory, and in all processes but the first.
        metric_rows: The metrics of a job that has no output directory.
        summary_entries: Further top-level entries of summary.json.
    """

    def __init__(
        self,
        config: Config,
        checkpoint: Checkpoint | None,
        run_directory: RunDirectory | None,
        monitor: Monitor,
        callback: Callback | None,
    ) -> None:
        self.config, self.run_directory, self.monitor, self._callback = config, run_directory, monitor, callback
        self.checkpoint = checkpoint or Checkpoint({"stages": {}, "marks": {}}, {})
        self.checkpoint.record["settings"] = get_stored_settings(config)
        self._writer = None
        if run_directory:
            importlib.import_module("orbax.checkpoint")  # a broken installation should fail before any training
            labels = [format_sweep_point(point) for point in list_sweep_points(config)]
            self._writer = MetricWriter(run_directory, self.checkpoint.record["marks"], labels, config.seeds)
        self.metric_rows: list[Columns] = []
        self.summary_entries: dict[str, PyTree] = {}
        self.compile_seconds = self.train_seconds = 0.0
        self.new_step_count = self.resumed_from = 0
        self.device = ""
        self._finished_share, self._stop_requested = 0.0, threading.Event()
        self._has_unsaved_progress, self._last_save_time = False, time.perf_counter()

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Count the time in this block as compilation."""
        start_time = time.perf_counter()
        with self.monitor.compiling():
            yield
        seconds = time.perf_counter() - start_time
        self.compile_seconds += seconds
        self._last_save_time += seconds

    @contextmanager
    def exclude_from_train_time(self) -> Iterator[None]:
        """Within a stage, leave the time in this block out of `train_seconds`."""
        start_time = time.perf_counter()
        yield
        self.train_seconds -= time.perf_counter() - start_time

    def raise_if_stopped(self) -> None:
        """Raise KeyboardInterrupt in every process if any of them received a signal."""
        if all_reduce_max(self._stop_requested.is_set())[0]:
            raise _StopRequested

    def train_stage(self, stage: Stage) -> TrainState:
        """Train every run of the stage to its budget, and return their states as NumPy arrays."""
        population = stage.population
        if not self.device:
            self.device = describe_devices(population.plan.devices)
            self.monitor.start(self.device)
        start_time = time.perf_counter()
        with defer_interrupts(self._stop_requested):
            self._start_stage(stage)
            initial_step_count = int(_get_step_counts(stage).sum())
            self._run_chunks(stage, initial_step_count)
            with self._save_on_error(stage):
                self._has_unsaved_progress |= stage.finish()
            states = stage.population.get_states()
            self.checkpoint.store(stage.name, states)
            if self._has_unsaved_progress and stage.saves_at_end:
                self._save_checkpoint()
        self._finished_share += stage.progress_share
        self.new_step_count += int(states.step_count.to_numpy().sum()) - initial_step_count
        self.train_seconds += time.perf_counter() - start_time
        return states

    def _start_stage(self, stage: Stage) -> None:
        is_stored = self.checkpoint.contains(f"{stage.name}/update_count")
        try:
            if is_stored:
                stage.restore_states(self.checkpoint)
            else:
                stage.init_states()
        except Exception:
            if self._has_unsaved_progress:  # of earlier stages
                self._save_checkpoint()
            raise
        record = self.checkpoint.record["stages"].setdefault(stage.name, {"logged": 0})
        record |= {**stage.metadata, "runs": stage.population.runs.run_index.tolist()}
        if is_stored:
            self.resumed_from = max(self.resumed_from, int(_get_step_counts(stage).max()))

    def _run_chunks(self, stage: Stage, initial_step_count: int) -> None:
        record, budget, max_update_count = self.checkpoint.record["stages"][stage.name], stage.budget, 1
        while record["logged"] < budget:
            row_position = self._get_next_row_position(stage, record["logged"])
            target_position = min(row_position, stage.get_next_evaluation())
            start_time = time.perf_counter()
            with self._save_on_error(stage):
                metrics = stage.train_chunk(
                    make_chunk_limits(record["logged"], target_position, budget, max_update_count)
                )
            chunk_seconds, self._has_unsaved_progress = time.perf_counter() - start_time, True
            counter = metrics.episode_count if self.config.unit == "episodes" else metrics.step_count
            positions = np.where(metrics.diverged, budget, counter.to_numpy())
            if positions.min() >= target_position:
                self._evaluate_and_log(stage, metrics, positions, row_position)
                max_update_count = max(max_update_count // (2 if chunk_seconds > 2 * CHUNK_SECONDS else 1), 1)
            else:
                affordable_count = max_update_count * CHUNK_SECONDS / chunk_seconds
                max_update_count = int(np.clip(affordable_count, 1, min(16 * max_update_count, 2**30)))
            fraction = self._finished_share + stage.progress_share * np.minimum(positions / budget, 1).mean()
            step_count = self.new_step_count + int(metrics.step_count.to_numpy().sum()) - initial_step_count
            self.monitor.update_progress(fraction, step_count)
            is_save_due = time.perf_counter() - self._last_save_time >= self.config.checkpoint_seconds
            max_update_count, must_save = all_reduce_max(max_update_count, is_save_due and bool(self.config.out))
            with self._save_on_error(stage):
                self.raise_if_stopped()
            if must_save:
                self._save_stage(stage)

    def _get_next_row_position(self, stage: Stage, logged_position: int) -> int:
        intervals = [self.config.log_every or stage.log_every, self.config.eval_every]
        multiples = [(logged_position // x + 1) * x for x in intervals if isinstance(x, int) and x > 0]
        return min([stage.budget, *multiples])

    def _evaluate_and_log(self, stage: Stage, metrics: ChunkMetrics, positions: np.ndarray, row_position: int) -> None:
        """Nothing is marked as done until the callback has returned, so a resume after its failure repeats the row."""
        record, runs = self.checkpoint.record["stages"][stage.name], stage.population.runs
        with self._save_on_error(stage):
            evaluation = stage.evaluate(positions, record["logged"])
        if positions.min() >= row_position:
            columns = {"run": runs.run_index, "seed": runs.seed} | compute_metric_columns(metrics)
            columns |= stage.extra_columns | evaluation
            if (has_updates := metrics.summed_update_count > 0).any():
                self._log_rows(stage, {name: values[has_updates] for name, values in columns.items()}, row_position)
            # One update may pass several row positions, and those have nothing to log.
            record["logged"] = min(int(positions.min()), stage.budget)
        stage.commit_evaluation()

    def _log_rows(self, stage: Stage, columns: Columns, position: int) -> None:
        self.monitor.record_metrics(columns)
        with self._save_on_error(stage), propagate_host_errors():
            if self._callback and is_main_process():
                for row in columns_to_rows(columns):
                    self._callback(row)
        with propagate_host_errors():
            if self._writer:
                self._writer.write(columns, position)
            elif not self.config.out:
                self.metric_rows.append(columns)

    @contextmanager
    def _save_on_error(self, stage: Stage) -> Iterator[None]:
        """Wrap code that may call the user's or notice a signal. Its exception is raised after a checkpoint."""
        try:
            yield
        except ForcedInterrupt:
            raise
        except _StopRequested:
            self._save_stage(stage)
            hint = f" Saved; continue with --resume {self.run_directory.path}" if self.run_directory else ""
            raise KeyboardInterrupt(f"Stopped at {int(_get_step_counts(stage).min()):,} steps.{hint}") from None
        except BaseException as error:
            if self._has_unsaved_progress and self.config.out:
                try:
                    self._save_stage(stage)
                except UserError as save_error:
                    logger.warning("The last good state could not be saved. %s", save_error)
                    raise error from error.__cause__
            if self.run_directory and self.checkpoint.arrays:
                logger.warning("The last good state is saved. Continue with --resume %s", self.run_directory.path)
            raise

    def _save_stage(self, stage: Stage) -> None:
        self.checkpoint.store(stage.name, stage.population.get_states())
        self._save_checkpoint()

    def _save_checkpoint(self) -> None:
        with propagate_host_errors():
            if self.run_directory and self._writer:
                self.checkpoint.record["marks"] = self._writer.get_marks()
                save_checkpoint(self.run_directory.path, self.checkpoint, self.config.keep_checkpoints)
        self._has_unsaved_progress, self._last_save_time = False, time.perf_counter()


class _StopRequested(BaseException):
    """Unwinds to the nearest `_save_on_error`."""


def _get_step_counts(stage: Stage) -> np.ndarray:
    return stage.population.get_states(lambda state: state.step_count).to_numpy()


def compute_metric_columns(metrics: ChunkMetrics) -> Columns:
    """Return the counters and the means since the last row. The mean over no episodes is NaN."""
    counters = {
        "step": metrics.step_count.to_numpy(),
        "episodes": metrics.episode_count.to_numpy(),
        "updates": np.asarray(metrics.update_count),
    }
    with np.errstate(all="ignore"):
        episode_sums = sorted(metrics.episode_sums.items(), reverse=True)  # return, then length
        episode_means = {name: np.divide(total, metrics.summed_episode_count) for name, total in episode_sums}
        update_means = {name: np.divide(x, metrics.summed_update_count) for name, x in metrics.update_sums.items()}
    return counters | episode_means | update_means


def columns_to_rows(columns: Columns) -> list[dict[str, PyTree]]:
    """Return one dict of plain Python values for each row, with None for a number that is not finite."""
    lists = [
        np.where(np.isfinite(x), x, np.array(None)).tolist() if x.dtype.kind == "f" else x.tolist()
        for x in columns.values()
    ]
    return [dict(zip(columns, values, strict=True)) for values in zip(*lists, strict=True)]
