import sys

import pytest

from jaxpg import Config, UserError
from jaxpg.config.references import list_code_references, require_trusted_code
from jaxpg.envs.registry import SUITES
from jaxpg.imports import import_reference


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"env": "CartPole-v1", "network": "gru", "updater": ""}, []),
        ({"env": "gymnasium:CartPole-v1", "network": "object:Net", "updater": len}, []),
        ({"env": "maze:make"}, [("env", "maze:make")]),
        ({"env": "gymnasium:maze:Maze-v0"}, [("env", "gymnasium:maze:Maze-v0")]),
        ({"updater": "rules"}, [("updater", "rules")]),
        ({"sweep": {"network": ["mlp", "models:Net"]}}, [("network", "models:Net")]),
    ],
)
def test_list_code_references_finds_every_import(settings, expected):
    assert list_code_references(Config(**settings)) == expected


@pytest.mark.parametrize("prefix", [prefix for prefix in SUITES if prefix])
def test_list_code_references_skips_every_suite(prefix):
    assert list_code_references(Config(env=f"{prefix}:Name-v0")) == []


def test_require_trusted_code_needs_consent_for_each_reference():
    stored = Config(env="maze:make", sweep={"network": ["mlp", "models:Net"]})
    require_trusted_code(stored, {}, True, "run")
    require_trusted_code(stored, {"env": "maze:make", "sweep": stored.sweep}, False, "run")
    require_trusted_code(stored, {"env": "CartPole-v1", "network": "mlp"}, False, "run")
    require_trusted_code(stored, {}, False, "run", names=["updater"])
    with pytest.raises(UserError, match=r"'maze:make' as its env.*--trust-code"):
        require_trusted_code(stored, {"env": None, "network": "mlp"}, False, "run")
    with pytest.raises(UserError, match="'models:Net' as its network"):
        require_trusted_code(stored, {"env": "maze:make"}, False, "run")


@pytest.mark.parametrize("is_on_path", [False, True])
def test_import_reference_restores_sys_path(is_on_path, tmp_path, monkeypatch):
    (tmp_path / "valid_module.py").write_text("value = 3")
    (tmp_path / "failing_module.py").write_text("1 / 0")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)] if is_on_path else list(sys.path))
    expected = list(sys.path)
    assert import_reference("valid_module:value") == 3
    del sys.modules["valid_module"]
    with pytest.raises(UserError, match="ZeroDivisionError"):
        import_reference("failing_module:value")
    assert sys.path == expected
