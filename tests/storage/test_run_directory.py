import os
import shutil
from pathlib import Path

import pytest

from jaxpg.errors import UserError
from jaxpg.storage.atomic import write_atomically, write_directory_atomically
from jaxpg.storage.outputs import get_signature, require_replaceable
from jaxpg.storage.run_directory import create_run_directory, lock_run_directory, quarantine_path, require_no_run


@pytest.mark.parametrize(
    ("source", "destination", "expected"),
    [("runs/a", "runs/b", "runs/b"), ("runs/a", "moved", "moved"), ("runs", "archive", "archive/a")],
)
def test_run_directory_path_and_lock_follow_rename(source, destination, expected, tmp_path):
    with create_run_directory(tmp_path / "runs/a") as run_directory:
        (tmp_path / source).rename(tmp_path / destination)
        (tmp_path / "runs/a").mkdir(parents=True)  # another directory under the old name
        assert run_directory.path.samefile(tmp_path / expected)
        with pytest.raises(UserError, match="Another process is training"), lock_run_directory(tmp_path / expected):
            pass
    with lock_run_directory(run_directory.path) as reopened:
        assert reopened.path.samefile(tmp_path / expected)


def test_run_directory_path_follows_change_of_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with create_run_directory(Path("run")) as run_directory:
        assert run_directory.path == Path("run")
        monkeypatch.chdir(tmp_path.parent)
        assert run_directory.path.samefile(tmp_path / "run")


def test_run_directory_path_reports_deletion(tmp_path):
    with create_run_directory(tmp_path / "run") as run_directory:
        shutil.rmtree(tmp_path / "run")
        with pytest.raises(UserError, match="was deleted or moved to another file system"):
            _ = run_directory.path


@pytest.mark.parametrize(("metrics", "is_kept"), [("", False), ("run\n0\n", True)])
def test_create_run_directory_removes_failed_run_only_without_results(metrics, is_kept, tmp_path):
    with pytest.raises(KeyboardInterrupt), create_run_directory(tmp_path / "runs/a") as run_directory:
        write_atomically(run_directory.path / "config.toml", "format = 2")
        write_atomically(run_directory.path / "metrics.csv", metrics)
        raise KeyboardInterrupt
    assert (tmp_path / "runs/a/config.toml").exists() == (tmp_path / "runs").exists() == is_kept


def test_create_run_directory_rejects_existing_run(tmp_path):
    write_atomically(tmp_path / "config.toml", "format = 2")
    with pytest.raises(UserError, match="already holds a run"), create_run_directory(tmp_path):
        pass
    assert (tmp_path / "config.toml").read_text() == "format = 2"


@pytest.mark.parametrize(
    "use_path",
    [require_no_run, lambda path: write_atomically(path, ""), lambda path: require_replaceable(path, "report")],
)
def test_output_path_rejects_url(use_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="gs://bucket/run is a URL"):
        use_path(Path("gs://bucket/run"))
    assert not os.listdir(tmp_path)


def test_quarantine_path_overwrites_no_earlier_file(tmp_path):
    for content in ("first", "second"):
        (tmp_path / "metrics.csv").write_text(content)
        quarantine_path(tmp_path / "metrics.csv")
    contents = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert contents == {"metrics.csv.set-aside-1": "first", "metrics.csv.set-aside-2": "second"}


def test_write_atomically_keeps_permissions_and_accepts_longest_name(tmp_path):
    path = tmp_path / ("x" * 255)
    path.touch(0o600)
    write_atomically(path, "é")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == ("é".encode(), 0o600)


def test_write_atomically_keeps_old_content_on_failure(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError("No space left on device")

    write_atomically(tmp_path / "summary.json", "old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(UserError, match=r"Cannot write .*summary.json: No space left on device. Free some disk space"):
        write_atomically(tmp_path / "summary.json", "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_write_directory_atomically_publishes_only_on_success(tmp_path):
    with pytest.raises(KeyboardInterrupt), write_directory_atomically(tmp_path / "data") as staging_path:
        (staging_path / "incomplete").touch()
        raise KeyboardInterrupt
    assert not os.listdir(tmp_path)
    with write_directory_atomically(tmp_path / "data") as staging_path:
        (staging_path / "complete").touch()
        assert not (tmp_path / "data").exists()
    assert (os.listdir(tmp_path), os.listdir(tmp_path / "data")) == (["data"], ["complete"])


def test_require_replaceable_accepts_only_signature_of_same_command(tmp_path):
    (tmp_path / "output").write_text(f"<!-- {get_signature('report')} -->")
    require_replaceable(tmp_path / "output", "report")
    with pytest.raises(UserError, match=r"is not from jaxpg\.export"):
        require_replaceable(tmp_path / "output", "export")
