"""The pipeline of the on-policy algorithms: each group of a sweep is trained as one population."""

import contextlib
from pathlib import Path

import jax
import numpy as np

from jaxpg.config.presets import count_runs
from jaxpg.config.schema import Config
from jaxpg.envs.fingerprint import are_fingerprints_equal
from jaxpg.envs.registry import get_module_name
from jaxpg.envs.spaces import Spaces
from jaxpg.errors import UserError
from jaxpg.experiment.evaluator import check_episode_count, warn_about_cut_episodes
from jaxpg.experiment.group_trainer import GroupTrainer, require_state_memory
from jaxpg.experiment.init_from import read_initial_tensors, save_initial_tensors
from jaxpg.experiment.pipeline import RunSummaries
from jaxpg.experiment.policy_stage import PolicyStage
from jaxpg.experiment.result import Result
from jaxpg.experiment.runner import Runner, columns_to_rows
from jaxpg.experiment.sweeps import describe_runs, plan_env_groups
from jaxpg.interop.state_dicts import parse_state_dict
from jaxpg.maths.counters import UInt64
from jaxpg.parallel.collectives import is_main_process
from jaxpg.parallel.population import RunSpec
from jaxpg.storage.checkpoints import Checkpoint
from jaxpg.storage.metrics import concatenate_rows
from jaxpg.storage.run_directory import read_stored_summary
from jaxpg.types import PyTree


class OnPolicyPipeline:
    """Implements `Pipeline`."""

    def __init__(self, config: Config, resuming: bool) -> None:
        check_episode_count(count_runs(config), config.eval_episodes, "--eval-episodes")
        self._initial_tensors = read_initial_tensors(config) if config.init_from else None
        initial_weights = parse_state_dict(self._initial_tensors) if self._initial_tensors else None
        self._trainers = [GroupTrainer(group, initial_weights) for group in plan_env_groups(config, check=True)]
        require_state_memory(sum(trainer.estimate_state_bytes() for trainer in self._trainers))
        # A name identifies a built-in environment. The user's own is identified by its behaviour.
        is_user_code = not isinstance(config.env, str) or get_module_name(config.env)
        self._fingerprint = self._trainers[0].env.compute_fingerprint() if is_user_code and config.out else None

    def check_checkpoint(self, checkpoint: Checkpoint) -> None:
        if expected := checkpoint.record.get("env_fingerprint"):
            actual = self._fingerprint or self._trainers[0].env.compute_fingerprint()
            if not are_fingerprints_equal(expected, actual):
                raise UserError(
                    "This env is not the one that the run was made with: from the same seed and actions it gives other"
                    " observations or rewards. Pass the original environment, or start a new run."
                )
        for group_index, trainer in enumerate(self._trainers):
            if trainer.env.on_host:
                _split_stage_by_run(checkpoint, f"group{group_index}")
            stage_names = [name for name, _ in _list_stages(trainer, group_index)]
            if records := [checkpoint.record["stages"][x] for x in stage_names if x in checkpoint.record["stages"]]:
                buffer_length = max(record.get("buffer_length", 0) for record in records)
                trainer.adopt_stored_shapes(Spaces.from_json(records[0]["spaces"]), buffer_length)

    def train(self, runner: Runner) -> RunSummaries:
        if self._initial_tensors and runner.run_directory:
            save_initial_tensors(runner.run_directory.path, self._initial_tensors)
        if self._fingerprint:
            runner.checkpoint.record.setdefault("env_fingerprint", self._fingerprint)
        summaries: RunSummaries = {}
        for group_index, trainer in enumerate(self._trainers):
            with runner.compiling():
                programs = trainer.compile_programs()
            stages = _list_stages(trainer, group_index)
            for name, runs in stages:
                stage = PolicyStage(name, trainer, programs, runs, runner)
                stage.progress_share = 1 / len(self._trainers) / len(stages)
                stage.metadata = {"spaces": trainer.env.spaces, "buffer_length": trainer.agent.batch_length}
                stage.saves_at_end = name == stages[-1][0]
                with contextlib.closing(trainer):
                    summaries |= _train_stage(runner, stage)
                programs = stage.programs
        warn_about_cut_episodes(sum(run["cut_episodes"] for run in summaries.values()), self._trainers[0].env)
        return summaries

    def make_result(self, runner: Runner, summary: dict[str, PyTree], run_directory: Path | None) -> Result:
        metrics = None if run_directory else concatenate_rows(runner.metric_rows)
        return Result(runner.config, runner.checkpoint, summary, run_directory, metrics, is_main_process())

    @staticmethod
    def open_result(config: Config, checkpoint: Checkpoint, run_directory: Path) -> Result:
        runs = [run | {"steps": 0, "status": "unfinished"} for run in describe_runs(config)]
        for name, stage in checkpoint.record["stages"].items():
            words, flags = np.zeros(1, np.uint32), np.zeros(1, bool)
            step_counts = checkpoint.restore(f"{name}/step_count", UInt64._make([words, words])).to_numpy().tolist()
            diverged = checkpoint.restore(f"{name}/diverged", flags)
            for index, step_count, has_diverged in zip(stage["runs"], step_counts, diverged, strict=True):
                runs[index] |= {"steps": step_count} | ({"status": "diverged"} if has_diverged else {})
        return Result(config, checkpoint, _read_current_summary(run_directory, runs), run_directory)


def _read_current_summary(run_directory: Path, runs: list[dict[str, PyTree]]) -> PyTree:
    """Return the stored summary, unless it describes other weights than the checkpoint's, as after an extension."""
    summary = read_stored_summary(run_directory)
    if not summary or [run["steps"] for run in summary["runs"]] != [run["steps"] for run in runs]:
        return {"runs": runs}
    # A format-1 run has only its last weights, so those are its best.
    return summary | {"runs": [{"best_eval_return": run.get("eval_return")} | run for run in summary["runs"]]}


def _train_stage(runner: Runner, stage: PolicyStage) -> RunSummaries:
    states = runner.train_stage(stage)
    columns = {
        "steps": states.step_count.to_numpy(),
        "status": np.where(states.diverged, "diverged", "ok"),
        "episodes": states.episode_count.to_numpy(),
    }
    rows = columns_to_rows(columns | stage.get_final_scores())
    for row, cause in zip(rows, stage.get_env_failures(), strict=True):
        row |= {"cause": cause} if cause else {}
    return dict(zip(stage.population.runs.run_index.tolist(), rows, strict=True))


def _get_run_stage_name(group_name: str, row: int) -> str:
    return f"{group_name}.{row}" if row else group_name


def _list_stages(trainer: GroupTrainer, group_index: int) -> list[tuple[str, RunSpec]]:
    """A group is one stage. In a host environment each run is one, so that only that run's simulators are open."""
    name = f"group{group_index}"
    if not trainer.env.on_host:
        return [(name, trainer.runs)]
    return [
        (_get_run_stage_name(name, row), jax.tree.map(lambda x, row=row: x[row : row + 1], trainer.runs))
        for row in range(len(trainer.runs.seed))
    ]


def _split_stage_by_run(checkpoint: Checkpoint, name: str) -> None:
    """Migrate a format-1 group in a host environment, which held all of its runs in one stage."""
    record = checkpoint.record["stages"].get(name, {"runs": []})
    arrays = {key.removeprefix(name): x for key, x in checkpoint.arrays.items() if key.startswith(f"{name}/")}
    if len(record["runs"]) > 1:
        for row, run_index in enumerate(record["runs"]):
            run_name = _get_run_stage_name(name, row)
            checkpoint.record["stages"][run_name] = record | {"runs": [run_index]}
            checkpoint.arrays.update({run_name + path: x[row : row + 1] for path, x in arrays.items()})
