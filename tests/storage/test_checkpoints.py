import errno
import os
import shutil
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies

from jaxpg.errors import UserError
from jaxpg.storage import checkpoints
from jaxpg.storage.checkpoints import Checkpoint, load_latest_checkpoint, save_checkpoint

FORMAT_1_RUN = Path(__file__).parents[1] / "stored_runs" / "format-1" / "uaas"
SPECIAL_NAMES = ["hidden[64]", "a*?{b,c}", "é %20#|x", "back\\slash", "line\nbreak", "run.__lock"]
DTYPES = [bool, np.uint8, np.int32, np.uint64, np.float16, np.float32, np.complex64, jnp.bfloat16, jnp.float8_e4m3fn]


def make_checkpoint(version):
    values = np.random.default_rng(version).normal(size=(2, 1000))
    return Checkpoint({"version": version}, {"group0/learner": values})


def read_version(path):
    checkpoint, _ = load_latest_checkpoint(path)
    expected = make_checkpoint(checkpoint.record["version"])
    np.testing.assert_array_equal(checkpoint.arrays["group0/learner"], expected.arrays["group0/learner"])
    return checkpoint.record["version"]


def list_checkpoint_names(path):
    return sorted(os.listdir(path / "checkpoints"))


def read_files(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


def flip_array_bit(checkpoint_path):
    files = [path for path in (checkpoint_path / "arrays").rglob("*") if path.is_file()]
    largest_file = max(files, key=lambda path: path.stat().st_size)
    content = bytearray(largest_file.read_bytes())
    content[len(content) // 2] ^= 1
    largest_file.write_bytes(content)


def truncate_array_files(checkpoint_path):
    for path, content in read_files(checkpoint_path / "arrays").items():
        path.write_bytes(content[: len(content) // 2])


def edit_record(checkpoint_path):
    record_path = checkpoint_path / "record.json"
    record_path.write_text(record_path.read_text().replace('"version": 2', '"version": 3'))


def inject_errors(monkeypatch, owner, name, error, count=np.inf):
    """Make the first `count` calls of `owner.name` raise `error`."""
    original, calls = getattr(owner, name), []

    def call_or_raise(*args, **kwargs):
        calls.append(args)
        if len(calls) <= count:
            raise error
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, call_or_raise)


def make_os_error(code):
    return OSError(code, os.strerror(code))


@pytest.fixture
def run_path(tmp_path):
    """A run directory with the checkpoints of versions 1 and 2."""
    for version in (1, 2):
        save_checkpoint(tmp_path / "run", make_checkpoint(version), keep_count=2)
    return tmp_path / "run"


@st.composite
def leaf_arrays(draw):
    dtype = np.dtype(draw(st.sampled_from(DTYPES)))
    shape = (2, *draw(numpy_strategies.array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=3)))
    return draw(numpy_strategies.arrays(np.int8, shape)).astype(dtype)


def make_containers(children):
    return (
        st.dictionaries(st.text("a/0#", max_size=3), children, max_size=3)
        | st.dictionaries(st.integers(-1, 11), children, max_size=3)
        | st.lists(children, max_size=3).map(tuple)
    )


def assert_tree_round_trips(tree):
    checkpoint = Checkpoint({}, {})
    checkpoint.store("group0/collector", tree)
    with tempfile.TemporaryDirectory() as directory:
        save_checkpoint(Path(directory), checkpoint, keep_count=2)
        restored = load_latest_checkpoint(Path(directory))[0].restore("group0/collector", tree)
    assert jax.tree.structure(restored) == jax.tree.structure(tree)
    for actual, expected in zip(jax.tree.leaves(restored), jax.tree.leaves(tree), strict=True):
        assert (actual.shape, actual.dtype, actual.tobytes()) == (expected.shape, expected.dtype, expected.tobytes())


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.recursive(leaf_arrays() | st.none(), make_containers, max_leaves=6))
def test_checkpoint_round_trips_any_pytree(tree):
    assert_tree_round_trips(tree)


@pytest.mark.parametrize(
    "tree",
    [
        {"a/b": np.zeros(2), "a": {"b": np.ones(2)}, "a/b#": np.full(2, 2.0)},
        {"only_empty": np.zeros((2, 0), np.float32)},
        {index: np.arange(2).astype(dtype) for index, dtype in enumerate(DTYPES)},
    ],
)
def test_checkpoint_round_trips_colliding_paths_empty_arrays_and_all_dtypes(tree):
    assert_tree_round_trips(tree)


def test_store_maps_only_leading_field_names_to_stored_keys():
    leaf, checkpoint = np.zeros(1), Checkpoint({}, {})
    env_carry = {"hidden_state": (leaf,), "state": {"step_count": leaf, "collector": leaf}}
    state = {"collector": {"normalizer": leaf, "env_carry": env_carry}, "step_counter": leaf}
    state |= dict.fromkeys(["update_count", "step_count", "episode_count", "metric_sums", "metric_sums_start"], leaf)
    checkpoint.store("group0", state)
    checkpoint.store("group0/best", {"normalizer": leaf, "step_count": leaf})
    assert {key.removeprefix("group0/") for key in checkpoint.arrays} == {
        *("experience/scales", "experience/games/memory/0"),
        *("experience/games/state/step_count", "experience/games/state/collector"),
        *("updates", "steps", "episodes", "sums", "sums_since", "step_counter", "best/normalizer", "best/step_count"),
    }


def test_contains_and_remove_match_whole_path_components():
    checkpoint = Checkpoint({}, {})
    for stage in ("group1", "group10"):
        checkpoint.store(stage, {"update_count": np.zeros(1)})
    assert checkpoint.contains("group1/update_count") and not checkpoint.contains("group1/update")
    checkpoint.remove("group1")
    assert list(checkpoint.arrays) == ["group10/updates"]


def test_restore_row_selects_one_run_and_rejects_other_shapes():
    checkpoint = Checkpoint({}, {"group0/params/kernel": np.arange(6.0).reshape(2, 3)})
    assert checkpoint.restore_row("group0/params", {"kernel": np.zeros(3)}, 1)["kernel"].tolist() == [3, 4, 5]
    with pytest.raises(UserError, match=r"params/kernel needs shape \(4,\), but the checkpoint has shape \(3,\)"):
        checkpoint.restore_row("group0/params", {"kernel": np.zeros(4)}, 1)
    with pytest.raises(UserError, match="has no such array"):
        checkpoint.restore_row("group0/params", {"bias": np.zeros(3)}, 1)


@pytest.mark.parametrize("name", SPECIAL_NAMES)
def test_checkpoints_of_both_formats_load_from_any_path(name, tmp_path):
    save_checkpoint(tmp_path / name, make_checkpoint(1), keep_count=2)
    assert read_version(tmp_path / name) == 1
    copied, _ = load_latest_checkpoint(shutil.copytree(FORMAT_1_RUN, tmp_path / name / name))
    np.testing.assert_equal(copied.arrays, load_latest_checkpoint(FORMAT_1_RUN)[0].arrays)
    assert os.listdir(tmp_path) == [name]


def test_save_checkpoint_accepts_brackets_without_symbolic_links(tmp_path, monkeypatch):
    inject_errors(monkeypatch, Path, "symlink_to", make_os_error(errno.EPERM))
    save_checkpoint(tmp_path / "hidden[64]", make_checkpoint(1), keep_count=2)
    assert read_version(tmp_path / "hidden[64]") == 1


def test_save_checkpoint_keeps_latest_and_removes_stale_staging_directory(run_path):
    (run_path / "checkpoints" / "partial" / "arrays").mkdir(parents=True)
    save_checkpoint(run_path, make_checkpoint(3), keep_count=2)
    assert list_checkpoint_names(run_path) == ["000002", "000003"]
    assert read_version(run_path) == 3


def test_save_checkpoint_that_does_not_read_back_replaces_nothing(run_path, monkeypatch):
    write_files, expected_files = checkpoints.write_checkpoint_files, read_files(run_path)

    def write_corrupt_files(path, *arguments):
        write_files(path, *arguments)
        flip_array_bit(path)

    monkeypatch.setattr(checkpoints, "write_checkpoint_files", write_corrupt_files)
    with pytest.raises(UserError, match=r"Cannot write .*000003.* does not read back"):
        save_checkpoint(run_path, make_checkpoint(3), keep_count=2)
    assert read_files(run_path) == expected_files


def test_save_checkpoint_that_cannot_be_verified_is_kept_without_pruning(run_path, monkeypatch):
    inject_errors(monkeypatch, ocp.Checkpointer, "restore", MemoryError(), count=2)
    with pytest.raises(UserError, match=r"Cannot read .*000003: MemoryError"):
        save_checkpoint(run_path, make_checkpoint(3), keep_count=2)
    assert list_checkpoint_names(run_path) == ["000001", "000002", "000003"]
    assert read_version(run_path) == 3


def test_save_checkpoint_tolerates_unsupported_fsync(run_path, monkeypatch):
    inject_errors(monkeypatch, os, "fsync", make_os_error(errno.EINVAL))
    save_checkpoint(run_path, make_checkpoint(3), keep_count=2)
    assert read_version(run_path) == 3


@pytest.mark.parametrize(
    ("owner", "name"), [(ocp.Checkpointer, "save"), (ocp.Checkpointer, "restore"), (checkpoints, "_prune_checkpoints")]
)
def test_save_checkpoint_follows_rename_during_save(owner, name, run_path, monkeypatch):
    original, new_path = getattr(owner, name), run_path.with_name("renamed")

    def rename_and_call(*args, **kwargs):
        if not new_path.exists():
            run_path.rename(new_path)
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, rename_and_call)
    save_checkpoint(run_path, make_checkpoint(3), keep_count=2)
    assert not run_path.exists()
    assert "partial" not in list_checkpoint_names(new_path)
    assert read_version(new_path) == 3


@pytest.mark.parametrize(
    "corrupt",
    [
        flip_array_bit,
        truncate_array_files,
        edit_record,
        lambda path: shutil.rmtree(path / "arrays"),
        lambda path: shutil.rmtree(path / "arrays" / "ocdbt.process_0"),
        lambda path: (path / "arrays" / "manifest.ocdbt").unlink(),
        lambda path: (path / "record.json").unlink(),
        lambda path: (path / "record.json").write_text(""),
        lambda path: (path / "record.json").write_text("[]"),
    ],
)
def test_load_latest_checkpoint_skips_corrupt_checkpoint(corrupt, run_path, caplog):
    latest_path = run_path / "checkpoints" / "000002"
    corrupt(latest_path)
    checkpoint, corrupt_paths = load_latest_checkpoint(run_path)
    assert (checkpoint.record, corrupt_paths) == ({"version": 1}, [latest_path])
    assert f"{latest_path} is damaged" in caplog.text


def test_load_latest_checkpoint_rejects_only_corrupt_checkpoints(run_path):
    for path in (run_path / "checkpoints").iterdir():
        flip_array_bit(path)
    with pytest.raises(UserError, match=r"Every checkpoint .* backup"):
        load_latest_checkpoint(run_path)


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [
        (Path, "read_bytes", make_os_error(errno.ESTALE)),
        (Path, "read_bytes", make_os_error(errno.EACCES)),
        (ocp.Checkpointer, "restore", MemoryError()),
        (ocp.Checkpointer, "restore", RuntimeError("can't start new thread")),
        (ocp.Checkpointer, "restore", ValueError("UNKNOWN: [OS error 116: ESTALE Stale file handle]")),
    ],
)
def test_load_latest_checkpoint_does_not_treat_system_error_as_corruption(owner, name, error, run_path, monkeypatch):
    inject_errors(monkeypatch, owner, name, error, count=3)
    with pytest.raises(UserError, match=r"Cannot read .*000002.* try again"):
        load_latest_checkpoint(run_path)
    checkpoint, corrupt_paths = load_latest_checkpoint(run_path)  # the third error is absorbed by the retry
    assert (checkpoint.record, corrupt_paths) == ({"version": 2}, [])


def test_load_latest_checkpoint_detects_io_error_that_orbax_reports_as_missing_file(run_path):
    manifest_path = run_path / "checkpoints" / "000002" / "arrays" / "manifest.ocdbt"
    manifest_path.unlink()
    manifest_path.symlink_to(manifest_path.name)  # opening it fails with ELOOP, even for root
    with pytest.raises(UserError, match=r"Cannot read .*000002"):
        load_latest_checkpoint(run_path)


def test_load_latest_checkpoint_does_not_treat_unreadable_directory_as_empty(run_path, monkeypatch):
    assert load_latest_checkpoint(run_path / "absent") == (None, [])
    inject_errors(monkeypatch, os, "listdir", make_os_error(errno.ESTALE), count=1)
    with pytest.raises(UserError, match=r"Cannot read .*checkpoints"):
        load_latest_checkpoint(run_path)


def test_load_latest_checkpoint_retries_when_training_prunes_concurrently(run_path, monkeypatch):
    read_checkpoint_files = checkpoints.read_checkpoint_files

    def prune_and_read(path):
        monkeypatch.undo()
        for version in (3, 4):
            save_checkpoint(run_path, make_checkpoint(version), keep_count=2)
        return read_checkpoint_files(path)

    monkeypatch.setattr(checkpoints, "read_checkpoint_files", prune_and_read)
    checkpoint, corrupt_paths = load_latest_checkpoint(run_path)
    assert (checkpoint.record, corrupt_paths) == ({"version": 4}, [])
