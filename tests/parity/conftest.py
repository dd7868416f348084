"""Parametrizes `recording` over the files of `--golden-dir`."""

import pytest

from tests.parity.recordings import GOLDEN_DIR, Recording


def get_golden_directory(config):
    option = config.getoption("--golden-dir")
    return GOLDEN_DIR if option is None else config.invocation_params.dir / option


def pytest_generate_tests(metafunc):
    if "recording" in metafunc.fixturenames:
        # With no files there is still one case, which fails: an empty list would skip.
        paths = sorted(get_golden_directory(metafunc.config).glob("*.npz")) or [None]
        metafunc.parametrize("recording", paths, ids=lambda path: path.stem if path else "none", indirect=True)


@pytest.fixture(scope="session")
def recordings(pytestconfig):
    recordings = Recording.load_directory(get_golden_directory(pytestconfig))
    if not recordings:
        pytest.fail(f"There are no .npz recordings in {get_golden_directory(pytestconfig)}.", pytrace=False)
    return recordings


@pytest.fixture
def recording(request, recordings):
    return recordings[request.param.stem]
