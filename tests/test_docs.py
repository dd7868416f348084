"""The manual: its Python code runs and learns, its links resolve, and its API reference is current."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import jaxpg
from docs import generate_api
from jaxpg import export

ROOT = Path(__file__).parents[1]
OWN_LOOP_PATH = ROOT / "examples" / "own_loop.py"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
SOLVED_RETURN = 475
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_code_blocks(page, language):
    text = (ROOT / page).read_text(encoding="utf-8")
    return [code for block_language, code in CODE_BLOCK.findall(text) if block_language == language]


def run_code_blocks(blocks):
    """Run a page's blocks in order, and return their variables."""
    namespace = {}
    for block in blocks:
        exec(block, namespace)
    return namespace


def test_quickstart_solves_cartpole_with_fit_and_with_pure_functions():
    *blocks, own_loop_block = read_code_blocks("docs/quickstart.md", "python")
    assert own_loop_block == OWN_LOOP_PATH.read_text(encoding="utf-8").partition('"""\n\n')[2]
    assert set(read_code_blocks("README.md", "python")) <= set(blocks), "The README's code runs as the quickstart's."
    namespace = run_code_blocks(blocks)
    result = namespace["result"]
    assert result.runs[result.best]["best_eval_return"] >= SOLVED_RETURN
    assert namespace["returns"].shape == (4, 20)
    assert namespace["returns"].mean(1).max() >= SOLVED_RETURN
    assert namespace["actions"].shape == (4,)


def test_own_loop_example_solves_cartpole_and_its_checkpoint_exports(capsys):
    torch = pytest.importorskip("torch")
    learner = runpy.run_path(str(OWN_LOOP_PATH))["learner"]
    assert float(capsys.readouterr().out.rpartition("mean return:")[2]) >= SOLVED_RETURN

    observations = np.random.default_rng(0).normal(0, 0.1, (64, 4)).astype(np.float32)
    expected = learner.policy().act(observations)
    assert set(expected) == {0, 1}
    np.testing.assert_array_equal(jaxpg.load("runs/own-loop").policy().act(observations), expected)
    assert export.main(["runs/own-loop", "--out", "policy.pt2"]) == 0
    exported_policy = torch.export.load("policy.pt2").module()
    np.testing.assert_array_equal(exported_policy(torch.from_numpy(observations)).numpy(), expected)


def test_migration_guide_code_trains():
    namespace = run_code_blocks(read_code_blocks("docs/migrating.md", "python"))
    assert namespace["metrics"]["episodes"] == 30
    assert namespace["metrics"]["return"] == sum(namespace["rewards"])
    training_returns = namespace["result"].metrics["return"]
    assert training_returns[-1] > training_returns[0]


def test_experiments_code_extends_a_run():
    namespace = run_code_blocks(read_code_blocks("docs/experiments.md", "python"))
    assert namespace["result"].runs[0]["steps"] >= 100_000


def test_api_reference_is_current():
    assert {name for section in generate_api.SECTIONS.values() for name in section} == set(jaxpg.__all__)
    actual = generate_api.OUTPUT_PATH.read_text(encoding="utf-8")
    assert actual == generate_api.generate_reference(), "Run: python -m docs.generate_api"


def test_architecture_tables_name_existing_definitions():
    rows = re.findall(r"\| `(\w+)` \| `([\w/]+\.py)`", (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8"))
    assert len(rows) > 20
    for name, path in rows:
        source = (ROOT / "jaxpg" / path).read_text(encoding="utf-8")
        assert re.search(rf"(def|class) {name}\b", source), f"{name} is not defined in {path}"


def read_prose(path):
    return CODE_BLOCK.sub("", path.read_text(encoding="utf-8"))


def list_anchors(path):
    headings = re.findall(r"^#+ (.*)$", read_prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for relative_path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", read_prose(page)):
        target = page.parent / relative_path if relative_path else page
        assert target.exists(), relative_path
        assert not anchor or anchor in list_anchors(target), f"{relative_path}#{anchor}"
