import sys
from pathlib import Path

import pytest

from jaxpg import evaluate, report, train

REFERENCE = "received_env:make_env"
ENV_MODULE = """
import gymnax

def make_env():
    return gymnax.make("CartPole-v1")
"""


@pytest.fixture
def received_run(copy_sweep, write_module):
    """A run whose checkpoint names a module, though its config.toml does not."""
    write_module("received_env", ENV_MODULE)
    return copy_sweep(env=REFERENCE)


@pytest.fixture
def stored_config_path(received_run):
    """The run's config.toml, which now names the module too."""
    path = received_run / "config.toml"
    path.write_text(path.read_text().replace("CartPole-v1", REFERENCE))
    return path


def test_commands_do_not_import_code_that_checkpoint_names(received_run, run_main, get_error):
    assert "--trust-code" in get_error(evaluate, received_run)
    assert "--trust-code" in get_error(evaluate, received_run, "--gif", "episode.gif")
    assert REFERENCE in get_error(train, "--resume", received_run)
    (received_run / "summary.json").unlink()  # so that the report opens the checkpoint
    run_main(report, received_run)
    assert "received_env" not in sys.modules


@pytest.mark.parametrize("consent", [["--trust-code"], ["--env", REFERENCE]])
def test_evaluate_imports_code_with_consent(received_run, consent, run_main):
    assert REFERENCE in run_main(evaluate, received_run, "--episodes", 12, "--sampled", "--seed", 3, *consent)
    assert "received_env" in sys.modules


def test_train_does_not_import_code_that_stored_config_names(stored_config_path, get_error):
    Path("link.toml").symlink_to(stored_config_path)
    assert "--trust-code" in get_error(train, "--config", stored_config_path)
    assert "--trust-code" in get_error(train, "--config", "link.toml")
    assert "--trust-code" in get_error(train, "--resume", "run")
    assert "--trust-code" in get_error(train, "--resume", "run", "--config", stored_config_path)
    assert "received_env" not in sys.modules


def test_train_accepts_code_with_consent(stored_config_path, run_main, get_error):
    Path("config.toml").write_text(stored_config_path.read_text())  # the user's own file, outside a run directory
    for arguments in (["config.toml"], [stored_config_path, "--trust-code"], [stored_config_path, "--env", REFERENCE]):
        # The check that follows the one under test stops these before they train.
        assert "already holds a run" in get_error(train, "--out", "run", "--config", *arguments)
    run_main(train, "--resume", "run", "--trust-code")
    assert "received_env" in sys.modules
