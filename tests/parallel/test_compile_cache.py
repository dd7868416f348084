import jax
import numpy as np
import pytest

from jaxpg.parallel.compile_cache import CACHE_VARIABLE, use_compile_cache

events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))


@pytest.fixture
def run_program(monkeypatch):
    """Compiles a function anew, and returns its result and the number of programs that came from the cache."""

    def run_with_cache(cache_directory):
        monkeypatch.setenv(CACHE_VARIABLE, str(cache_directory))
        events.clear()
        with use_compile_cache():
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
            result = int(jax.jit(lambda x: (2 * x).sum())(np.arange(4)))
        return result, sum(event.endswith("cache_hits") for event in events)

    return run_with_cache


@pytest.mark.parametrize("position", [0, 5, -1])
@pytest.mark.parametrize("truncates", [True, False])
def test_compile_cache_replaces_a_corrupt_entry_without_a_warning(position, truncates, run_program, tmp_path):
    assert run_program(tmp_path) == (12, 0)
    (entry,) = tmp_path.glob("*-cache")
    content = bytearray(entry.read_bytes())
    content[position] ^= 1
    entry.write_bytes(content[:100] if truncates else content)
    assert run_program(tmp_path) == (12, 0)
    assert run_program(tmp_path) == (12, 1)


def test_compile_cache_tolerates_an_unwritable_directory(run_program, tmp_path):
    # Permissions do not stop root, but a file in the directory's path stops everyone.
    (tmp_path / "file").touch()
    assert run_program(tmp_path / "file" / "cache") == (12, 0)


def test_compile_cache_leaves_the_users_cache_directory_in_use(tmp_path):
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    try:
        settings = dict(jax.config.values)
        with use_compile_cache():
            assert dict(jax.config.values) == settings
    finally:
        jax.config.update("jax_compilation_cache_dir", None)
