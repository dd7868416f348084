import csv
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jaxpg.errors import UserError
from jaxpg.storage.metrics import INTEGER_COLUMNS, MetricWriter, read_metrics
from jaxpg.storage.run_directory import lock_run_directory

METRIC_NAMES = st.text("ab,\"'\r\n\t =+-@é#", max_size=4) | st.text(st.characters(codec="utf-8"), max_size=4)


@contextmanager
def open_writer(path, marks=None):
    with (
        lock_run_directory(path) as run_directory,
        closing(MetricWriter(run_directory, marks or {}, [""], 2)) as writer,
    ):
        yield writer


def make_row(step, **metrics):
    return {name: np.array([value]) for name, value in ({"run": 0, "step": step} | metrics).items()}


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(METRIC_NAMES.filter(lambda name: name not in INTEGER_COLUMNS), min_size=1, max_size=4, unique=True))
@example(["a,b", 'say "nan"', "line\r\nbreak", "=1+1", "'=1+1", "'quoted", "@SUM(A1)", " -x"])
def test_metric_names_round_trip_and_never_become_formulas(names):
    columns = {"run": np.arange(2)} | {name: np.array([-index - 0.5, np.nan]) for index, name in enumerate(names)}
    with tempfile.TemporaryDirectory() as directory:
        with open_writer(Path(directory)) as writer:
            writer.write(columns, 0)
            marks = writer.get_marks()
        with open_writer(Path(directory), marks) as writer:
            writer.write(columns, 1)
        np.testing.assert_equal(read_metrics(Path(directory)), {name: np.tile(x, 2) for name, x in columns.items()})
        with Path(directory, "metrics.csv").open(encoding="utf-8", newline="") as file:
            header, *rows = csv.reader(file)
    assert [len(row) for row in (header, *rows)] == [len(columns)] * 5
    assert not any(cell.lstrip().startswith(("=", "+", "-", "@")) for cell in header)


def test_metric_writer_truncates_to_marks_and_aligns_columns(tmp_path, caplog):
    with open_writer(tmp_path) as writer:
        writer.write(make_row(1, loss=0.5, kl=np.inf), 1)
        marks = writer.get_marks()
        writer.write(make_row(2, loss=9.0, kl=9.0), 2)
    with open_writer(tmp_path, marks) as writer:
        writer.write(make_row(2**40, added=3.0, kl=0.25), 2)
    assert (tmp_path / "metrics.csv").read_text() == f"run,step,loss,kl\n0,1,0.5,inf\n0,{2**40},,0.25\n"
    assert "metrics.csv has no column for added" in caplog.text


def test_metric_writer_follows_rename(tmp_path):
    with open_writer(tmp_path / "old") as writer:
        writer.write(make_row(1, loss=1.0), 1)
        (tmp_path / "old").rename(tmp_path / "new")
        writer.write(make_row(2, loss=2.0), 2)
    assert read_metrics(tmp_path / "new")["step"].tolist() == [1, 2]
    assert not (tmp_path / "old").exists()


def test_read_metrics_accepts_spreadsheet_output_and_omits_incomplete_line(tmp_path):
    (tmp_path / "metrics.csv").write_bytes(b'\xef\xbb\xbf"run","loss"\r\n0,\r\n1,"2.5"\r\n2,3')
    np.testing.assert_equal(read_metrics(tmp_path), {"run": [0, 1], "loss": [np.nan, 2.5]})


@pytest.mark.parametrize("content", ["run,loss\n0\n", "run,loss\n0,text\n", "run,loss\n,1\n"])
def test_read_metrics_rejects_malformed_file(content, tmp_path):
    (tmp_path / "metrics.csv").write_text(content)
    with pytest.raises(UserError, match=r"metrics\.csv is not as training wrote it"):
        read_metrics(tmp_path)
