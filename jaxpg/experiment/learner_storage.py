"""A `Learner`'s checkpoint as a run directory."""

from collections.abc import Mapping
from pathlib import Path

from jaxpg.config.files import FORMAT, format_config, get_stored_settings
from jaxpg.config.schema import Config
from jaxpg.storage.atomic import write_atomically
from jaxpg.storage.checkpoints import Checkpoint, load_latest_checkpoint, save_checkpoint
from jaxpg.storage.run_directory import (
    CONFIG,
    SUMMARY,
    create_run_directory,
    format_strict_json,
    lock_run_directory,
    require_no_run,
)

STAGE_NAME = "group0"


def save_learner_checkpoint(path: Path, config: Config, checkpoint: Checkpoint, counters: Mapping[str, float]) -> None:
    """Create a run directory at `path`, or add to one that the same learner created."""
    latest = load_latest_checkpoint(path)[0] if (path / CONFIG).is_file() else None
    identifier = checkpoint.record["learner"]["identifier"]
    is_own_directory = latest is not None and latest.record.get("learner", {}).get("identifier") == identifier
    if not is_own_directory:
        require_no_run(path)
    checkpoint.record["settings"] = get_stored_settings(config)
    run = {"seed": config.seed, "settings": {"lr": config.lr}, "status": "ok"}
    run |= {"steps": counters["step"], "episodes": counters["episodes"]}
    with (lock_run_directory if is_own_directory else create_run_directory)(path) as run_directory:
        write_atomically(run_directory.path / CONFIG, format_config(config))
        save_checkpoint(run_directory.path, checkpoint, config.keep_checkpoints)
        write_atomically(run_directory.path / SUMMARY, format_strict_json({"format": FORMAT, "runs": [run]}))
