"""What the tests of run directories share."""

import json
import signal
import sys

import numpy as np

import jaxpg.train
from jaxpg.config.files import to_plain_value
from jaxpg.config.setting import format_flag
from tests.helpers import get_weights, make_small_config

# Whatever the preset says, there are normalizers and a schedule to save.
STATEFUL = {"normalise_observations": True, "normalise_rewards": True, "lr_end": 0.0}
SWEEP = {"sweep": {"lr": [1e-3, 3e-3]}, "seeds": 2} | STATEFUL
# Sharding plans order their sums differently: float32 rounding, carried through a few dozen steps of Adam.
ROUNDING = 1e-5


class CallbackError(Exception):
    pass


def make_failing_callback(step, run=0):
    def raise_error(row):
        if row["run"] == run and row["step"] >= step:
            raise CallbackError

    return raise_error


def make_signalling_callback(step, number):
    def raise_signal(row):
        if (row["run"], row["step"]) == (0, step):
            signal.raise_signal(number)

    return raise_signal


def make_flags(**settings):
    """`make_small_config` as a command line."""
    arguments = []
    for name, value in to_plain_value(dict(make_small_config(**settings).explicit_values)).items():
        if isinstance(value, dict):
            value = [f"{key}={','.join(map(str, values))}" for key, values in value.items()]
        elif value is True:
            value = []
        arguments += [format_flag(name), *map(str, value if isinstance(value, list) else [value])]
    return arguments


def run_train(*arguments):
    return jaxpg.train.main(list(map(str, arguments)))


def make_train_command(*arguments):
    return [sys.executable, "-m", "jaxpg.train", *map(str, arguments)]


def get_checkpoint_bytes(result):
    return {name: array.tobytes() for name, array in result.checkpoint.arrays.items()}


def read_files(run_directory):
    paths = (path for path in run_directory.rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(run_directory): path.read_bytes() for path in paths}


def read_summary(run_directory):
    def reject_constant(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads((run_directory / "summary.json").read_text(), parse_constant=reject_constant)


def assert_same_run(expected_directory, actual_directory):
    expected, actual = jaxpg.load(expected_directory), jaxpg.load(actual_directory)
    assert get_checkpoint_bytes(actual) == get_checkpoint_bytes(expected)
    assert actual.runs == expected.runs
    assert (actual_directory / "metrics.csv").read_bytes() == (expected_directory / "metrics.csv").read_bytes()


def assert_same_to_rounding(actual, expected):
    for run in range(len(expected.runs)):
        np.testing.assert_allclose(get_weights(actual, run), get_weights(expected, run), atol=ROUNDING, rtol=0)
    assert list(actual.metrics) == list(expected.metrics)
    for name, column in expected.metrics.items():
        np.testing.assert_allclose(actual.metrics[name], column, atol=ROUNDING, rtol=10 * ROUNDING, err_msg=name)


def assert_usage_error(capsys, status, *phrases):
    message = capsys.readouterr().err
    assert status == 2
    assert message.startswith("Error: ") and message.count("\n") == 1 and len(message) < 500
    assert all(phrase in message for phrase in phrases), message
