"""Checkpoints: pytrees as named arrays with a JSON record, and their numbered directories in a run directory."""

import logging
import os
import re
import shutil
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxpg.errors import UserError
from jaxpg.storage.atomic import wrap_write_errors, write_directory_atomically
from jaxpg.storage.run_directory import CHECKPOINTS, RunDirectory
from jaxpg.storage.serialization import (
    CorruptCheckpointError,
    make_read_error,
    read_checkpoint_files,
    write_checkpoint_files,
)
from jaxpg.types import PyTree

STAGING_NAME = "partial"

# The stored key of each field of the training state whose name differs from it. Paths start after the stage name, so a
# field of the same name inside a user's own state keeps its name. The first match applies.
STORED_KEYS = {
    "collector/env_carry/hidden_state": "experience/games/memory",
    "collector/env_carry": "experience/games",
    "collector/normalizer": "experience/scales",
    "collector": "experience",
    "update_count": "updates",
    "step_count": "steps",
    "episode_count": "episodes",
    "metric_sums": "sums",
    "metric_sums_start": "sums_since",
}

logger = logging.getLogger("jaxpg")


class Checkpoint(NamedTuple):
    """The state of all stages of a training job.

    The methods take a `prefix`: a stage name, optionally followed by a path of field names, such as
    "group0/collector/normalizer".

    Attributes:
        record: JSON-serializable metadata.
        arrays: Arrays by stored key, such as "group0/learner/params/log_std". The first axis indexes the stage's runs.
    """

    record: dict[str, Any]
    arrays: dict[str, np.ndarray]

    def store(self, prefix: str, tree: PyTree) -> None:
        """Add or replace the leaves of `tree`, each of shape (run_count, ...), under `prefix`."""
        self.arrays.update({key: np.asarray(leaf) for key, leaf in flatten_with_keys(prefix, tree).items()})

    def restore(self, prefix: str, abstract_tree: PyTree) -> PyTree:
        """Return the arrays under `prefix` as a pytree.

        Args:
            prefix: The path of the tree's root.
            abstract_tree: The expected structure. Leaves have a dtype and a shape (run_count, ...), whose first axis is
                not checked.

        Raises:
            UserError: An array is missing or has another shape.
        """
        leaves = []
        for key, leaf in flatten_with_keys(prefix, abstract_tree).items():
            array = self.arrays.get(key)
            if array is None or array.shape[1:] != leaf.shape[1:]:
                actual = "no such array" if array is None else f"shape {array.shape[1:]}"
                raise UserError(
                    f"The checkpoint does not fit: {key} needs shape {leaf.shape[1:]}, but the checkpoint has {actual}."
                    " Use the environment and network that the run was trained with."
                )
            leaves.append(array.astype(leaf.dtype, copy=False))
        return jax.tree.unflatten(jax.tree.structure(abstract_tree), leaves)

    def restore_row(self, prefix: str, abstract_tree: PyTree, row: int) -> PyTree:
        """Like `restore`, for the run at index `row`. The leaves of `abstract_tree` and the result have no run axis."""
        batched_tree = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((1, *leaf.shape), leaf.dtype), abstract_tree)
        return jax.tree.map(lambda array: array[row], self.restore(prefix, batched_tree))

    def contains(self, prefix: str) -> bool:
        """Return whether any array is stored at or under `prefix`."""
        return bool(self._list_keys(prefix))

    def remove(self, prefix: str) -> None:
        """Delete the arrays at and under `prefix`."""
        for key in self._list_keys(prefix):
            del self.arrays[key]

    def _list_keys(self, prefix: str) -> list[str]:
        stored_prefix = _get_stored_key(prefix)
        return [key for key in self.arrays if _has_prefix(key, stored_prefix)]


def flatten_with_keys(prefix: str, tree: PyTree) -> dict[str, Any]:
    """Return the leaves of `tree` by stored key, in flattening order.

    Where different paths give one key, as {"a/b": x, "a": {"b": y}} does, each later one gets the suffix "#".
    """
    leaves = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        field_names = [jax.tree_util.keystr((entry,), simple=True) for entry in path]
        key = _get_stored_key("/".join([prefix, *field_names]))
        while key in leaves:
            key += "#"
        leaves[key] = leaf
    return leaves


def _get_stored_key(field_path: str) -> str:
    stage, _, path = field_path.partition("/")
    for field_prefix, stored_prefix in STORED_KEYS.items():
        if _has_prefix(path, field_prefix):
            return f"{stage}/{stored_prefix}{path.removeprefix(field_prefix)}"
    return field_path


def _has_prefix(path: str, prefix: str) -> bool:
    return path == prefix or path.startswith(f"{prefix}/")


def save_checkpoint(path: Path, checkpoint: Checkpoint, keep_count: int) -> None:
    """Add a checkpoint to a run directory. Older ones are deleted only after it has been read back.

    Args:
        path: The run directory. If it is renamed during the call, the checkpoint is saved in its new location.
        checkpoint: What to save.
        keep_count: How many checkpoints remain, including the new one.

    Raises:
        UserError: The checkpoint cannot be written or does not read back. The existing ones are unchanged.
    """
    with wrap_write_errors(path):
        path.mkdir(parents=True, exist_ok=True)
        run_directory = RunDirectory(path)
    with closing(run_directory):
        while True:
            try:
                _append_checkpoint(path, checkpoint)
                break
            except UserError:
                if run_directory.path == path:
                    raise
                path = run_directory.path
        _prune_checkpoints(run_directory.path, keep_count)


def _append_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    with wrap_write_errors(path / CHECKPOINTS):
        (path / CHECKPOINTS).mkdir(exist_ok=True)
        existing_paths = _list_checkpoints(path)
    number = int(existing_paths[-1].name) + 1 if existing_paths else 1
    checkpoint_path, read_error = path / CHECKPOINTS / f"{number:06d}", None
    with write_directory_atomically(checkpoint_path, STAGING_NAME) as staging_path:
        write_checkpoint_files(staging_path, checkpoint.record, checkpoint.arrays)
        try:
            read_checkpoint_files(staging_path)
        except UserError as error:  # no evidence of corruption, so the checkpoint is kept, but it replaces no other
            read_error = error.__cause__ or error
    if read_error is not None:
        raise make_read_error(checkpoint_path, read_error) from read_error


def _prune_checkpoints(path: Path, keep_count: int) -> None:
    with suppress(OSError):  # the new checkpoint is saved, and the next save prunes again
        for old_path in _list_checkpoints(path)[: -max(keep_count, 1)]:
            # The rename comes first, so that a crash leaves no incomplete directory with a number.
            shutil.rmtree(old_path.rename(old_path.with_name(STAGING_NAME)))


def load_latest_checkpoint(path: Path) -> tuple[Checkpoint | None, list[Path]]:
    """Read the latest intact checkpoint of the run directory `path`. Nothing on disk is modified.

    Returns:
        The checkpoint, or None if there are none at all, and the paths of the corrupt checkpoints that follow it.

    Raises:
        UserError: All checkpoints are corrupt, one has a newer format, or an error that is no evidence of corruption
            (I/O, permissions, memory) prevented reading one.
    """
    corrupt_paths: list[Path] = []
    # The listing is repeated because a process that is still training may add and prune checkpoints.
    while candidates := [candidate for candidate in _list_checkpoints(path) if candidate not in corrupt_paths]:
        try:
            checkpoint = Checkpoint(*read_checkpoint_files(candidates[-1]))
        except CorruptCheckpointError:
            if candidates[-1] in _list_checkpoints(path):
                corrupt_paths.append(candidates[-1])
            continue
        if corrupt_paths:
            logger.warning("The checkpoint %s is damaged; using the older %s.", corrupt_paths[0], candidates[-1].name)
        return checkpoint, corrupt_paths
    if corrupt_paths:
        raise UserError(
            f"Every checkpoint in {path / CHECKPOINTS} is damaged. Restore one from a backup, or move that directory"
            " elsewhere so that --resume trains from the start."
        )
    return None, []


def _list_checkpoints(path: Path) -> list[Path]:
    """Return the numbered checkpoints, oldest first. `Path.glob` would report an unreadable directory as empty."""
    try:
        names = os.listdir(path / CHECKPOINTS)
    except FileNotFoundError:
        return []
    except OSError as error:
        raise make_read_error(path / CHECKPOINTS, error) from error
    return [path / CHECKPOINTS / name for name in sorted(filter(re.compile("[0-9]+").fullmatch, names), key=int)]
