"""Starting and resuming a run. JAX is imported only once the settings have been checked."""

import contextlib
import json
import logging
import os
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

from jaxpg.config.files import FORMAT, OBJECT_PREFIX, format_config, get_stored_settings
from jaxpg.config.presets import resolve_config
from jaxpg.config.references import require_trusted_code
from jaxpg.config.schema import SETTINGS, Config
from jaxpg.config.setting import format_flag
from jaxpg.errors import UserError
from jaxpg.experiment.init_from import apply_imported_settings
from jaxpg.storage.atomic import write_atomically
from jaxpg.storage.run_directory import (
    CONFIG,
    SUMMARY,
    create_run_directory,
    format_strict_json,
    lock_run_directory,
    quarantine_path,
    read_stored_config,
    require_no_run,
)
from jaxpg.types import PyTree

if TYPE_CHECKING:
    from jaxpg.experiment.pipeline import RunSummaries
    from jaxpg.experiment.result import Result
    from jaxpg.experiment.runner import Callback, Runner
    from jaxpg.storage.checkpoints import Checkpoint

MAX_LISTED_RUNS = 10

logger = logging.getLogger("jaxpg")


def fit(config: Config | None = None, callback: "Callback | None" = None, progress: bool = False) -> "Result":
    """Train every seed and sweep point of a config, on all devices that it pays to use.

    Args:
        config: The settings; by default PPO on CartPole. No run directory is written unless `config.out` is set.
        callback: Called with each row of metrics as a dict, between compiled chunks.
        progress: Print the progress.

    Returns:
        The scores, the metrics and the trained policies.

    Raises:
        UserError: If the settings, the environment or the network are invalid, or a file cannot be written.
        KeyboardInterrupt: After Ctrl-C or SIGTERM, once a checkpoint is saved.
        Exception: Whatever the environment or the callback raised, once the last good state is saved.
    """
    config = resolve_config(apply_imported_settings(config or Config()))
    if config.out:
        require_no_run(Path(config.out))
    return _train(config, callback, progress, resuming=False)


def resume(
    run_directory: str | os.PathLike[str],
    callback: "Callback | None" = None,
    progress: bool = False,
    trust_code: bool = False,
    **changes: object,
) -> "Result":
    """Continue a stored run from its latest checkpoint.

    Args:
        run_directory: The run's `out`.
        callback: As for `fit`.
        progress: As for `fit`.
        trust_code: Allow importing the modules that the run names as `module:name`.
        **changes: A larger `steps` or `episodes` extends the run. Output and device settings may change. Objects that
            the run was made with (`env`, `network`, `updater`) must be passed again.

    Returns:
        As for `fit`.
    """
    path = Path(run_directory)
    stored = resolve_config(read_stored_config(path))
    if Path(str(changes.get("out") or path)).resolve() != path.resolve():
        raise UserError("A resumed run stays in its directory. Leave out --out, or copy the directory first.")
    config = resolve_config(stored.replace(**changes | {"out": path}))
    _require_same_run(get_stored_settings(stored), config)
    require_trusted_code(stored, changes, trust_code, path)
    return _train(config, callback, progress, resuming=True)


def _require_same_run(stored_settings: Mapping[str, PyTree], config: Config) -> None:
    """Raise UserError if `config` changes what the stored run learns, apart from the size of its budget."""
    # An algorithm that chooses its own budget stores none.
    stored_unit = "episodes" if "episodes" in stored_settings else "steps"
    if config.unit != stored_unit:
        raise UserError(f"This run's budget is not counted in {config.unit}. Extend it in its own unit.")
    if config.uses("eval_every") and bool(config.eval_every) != bool(stored_settings.get("eval_every")):
        raise UserError(
            "A resume cannot turn --eval-every on or off, since the columns of metrics.csv are fixed. Leave it as it"
            " was, and use jaxpg.evaluate."
        )
    for name, value in get_stored_settings(config).items():
        stored_value = stored_settings.get(name)
        if name != config.unit and not SETTINGS[name].operational and not _is_same_value(name, stored_value, value):
            raise UserError(
                f"A resume cannot change {name} (the run has {stored_value}, not {value}). Leave it as it was, or start"
                " a new run with --config and another --out."
            )


def _is_same_value(name: str, stored_value: PyTree, value: PyTree) -> bool:
    if isinstance(stored_value, str) and stored_value.startswith(OBJECT_PREFIX):
        # An object may be given again as `module:name`. An environment's behaviour is compared later.
        return stored_value.rpartition(":")[2] == str(value).rpartition(":")[2]
    # The order of a sweep numbers its runs.
    return json.dumps(value, sort_keys=name != "sweep") == json.dumps(stored_value, sort_keys=name != "sweep")


def _train(config: Config, callback: "Callback | None", progress: bool, resuming: bool) -> "Result":
    from jaxpg.experiment.pipeline import get_pipeline_type
    from jaxpg.experiment.progress import make_monitor
    from jaxpg.experiment.runner import Runner
    from jaxpg.parallel import devices
    from jaxpg.parallel.collectives import is_main_process, propagate_host_errors
    from jaxpg.parallel.compile_cache import use_compile_cache
    from jaxpg.storage.checkpoints import load_latest_checkpoint
    from jaxpg.training.step import use_matmul_precision

    devices.configure_devices(config.devices, config.coordinator, config.processes, config.process_id)
    devices.get_devices(config.devices)
    path, run_directory = Path(config.out) if config.out else None, None
    with contextlib.ExitStack() as stack:
        stack.enter_context(use_compile_cache())
        stack.enter_context(use_matmul_precision(config.precision))
        pipeline = get_pipeline_type(config)(config, resuming)
        with propagate_host_errors():
            if path and is_main_process():
                run_directory = stack.enter_context((lock_run_directory if resuming else create_run_directory)(path))
        with propagate_host_errors():  # also makes every process read the directory before one writes to it
            checkpoint, corrupt_paths = load_latest_checkpoint(path) if path and resuming else (None, [])
        if checkpoint:
            _check_checkpoint_settings(checkpoint, config)
            pipeline.check_checkpoint(checkpoint)
        if warning := devices.get_unused_gpu_warning():
            logger.warning(warning)
        with propagate_host_errors():
            if run_directory:
                for corrupt_path in corrupt_paths:
                    quarantine_path(corrupt_path)
                write_atomically(run_directory.path / CONFIG, format_config(config))
            monitor = stack.enter_context(make_monitor(config, progress and is_main_process()))
            runner = Runner(config, checkpoint, run_directory, monitor, callback)
        stack.callback(runner.close)
        summary = _make_summary(runner, pipeline.train(runner))
        if run_directory:
            path = run_directory.path
            write_atomically(path / SUMMARY, format_strict_json(summary))
    return pipeline.make_result(runner, summary, path)


def _check_checkpoint_settings(checkpoint: "Checkpoint", config: Config) -> None:
    """The checkpoint's own settings are the reference, since config.toml may have been edited."""
    settings: dict[str, PyTree] = get_stored_settings(Config.from_stored_settings(checkpoint.record["settings"]))
    if config.budget and not {"steps", "episodes"} & set(settings):  # the run chose its budget itself
        settings = settings | {"steps": max(stage["budget"] for stage in checkpoint.record["stages"].values())}
    _require_same_run(settings, config)
    if config.budget < (stored_budget := settings.get(config.unit, 0)):
        raise UserError(
            f"A resume can only extend the budget: {format_flag(config.unit)} must be at least {stored_budget}."
        )
    if config.budget > stored_budget:
        logger.warning("The schedules are stretched over the new total of %s %s.", f"{config.budget:,}", config.unit)


def _make_summary(runner: "Runner", run_summaries: "RunSummaries") -> dict[str, PyTree]:
    from jaxpg.experiment.sweeps import describe_runs

    config = runner.config
    runs = [run | run_summaries[index] for index, run in enumerate(describe_runs(config))]
    _warn_about_divergence(runs)
    versions = {}
    for package in ("jaxpg", "jax", "flax", "optax", "gymnax", "gymnasium"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "format": FORMAT,
        "resumed_from": runner.resumed_from,
        "compile_seconds": runner.compile_seconds,
        "train_seconds": runner.train_seconds,
        "steps_per_second": runner.new_step_count / runner.train_seconds,
        "device": runner.device,
        "precision": config.precision,
        "versions": versions,
        "runs": [run | {"settings": {"lr": config.lr} | run["settings"]} for run in runs],
    } | runner.summary_entries


def _warn_about_divergence(runs: list[dict[str, PyTree]]) -> None:
    descriptions = [
        f"run {index} (seed {run['seed']}) at step {run['steps']:,}" + (f" ({run['cause']})" if "cause" in run else "")
        for index, run in enumerate(runs)
        if run["status"] != "ok"
    ]
    if descriptions:
        unlisted_count = len(descriptions) - MAX_LISTED_RUNS
        listed = ", ".join(descriptions[:MAX_LISTED_RUNS]) + f" and {unlisted_count} more" * (unlisted_count > 0)
        logger.warning("Diverged, and frozen at the last finite state: %s.", listed)
