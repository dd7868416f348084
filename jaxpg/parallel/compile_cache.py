"""JAX's persistent compilation cache, switched on only while jaxpg works."""

import contextlib
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import jax
import platformdirs
from jax.experimental.compilation_cache import compilation_cache

CACHE_VARIABLE = "JAXPG_CACHE_DIR"
MAX_CACHE_BYTES = 2**30
_CACHE_WARNING = r"Error (reading|writing) persistent compilation cache entry for '([\w.-]*)"


@contextlib.contextmanager
def use_compile_cache() -> Iterator[None]:
    """Cache compiled programs on disk within this block, unless the user has given JAX a cache directory."""
    location = os.environ.get(CACHE_VARIABLE, str(platformdirs.user_cache_path("jaxpg") / "compiled"))
    if not location or jax.config.values["jax_compilation_cache_dir"]:
        yield
        return
    settings = {
        "jax_compilation_cache_dir": location,
        "jax_compilation_cache_max_size": MAX_CACHE_BYTES,
        "jax_persistent_cache_min_compile_time_secs": 0.05,
        # XLA's own caches on a GPU have no size limit.
        "jax_persistent_cache_enable_xla_caches": "none",
    }
    previous_settings = {name: jax.config.values[name] for name in settings}
    with contextlib.suppress(OSError):
        Path(location).mkdir(mode=0o700, parents=True, exist_ok=True)  # private, since entries are machine code
    try:
        _apply_settings(settings)
        with _handle_cache_errors(Path(location)):
            yield
    finally:
        _apply_settings(previous_settings)


def _apply_settings(settings: dict[str, object]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


@contextlib.contextmanager
def _handle_cache_errors(cache_directory: Path) -> Iterator[None]:
    """A cache that cannot be used costs only a compilation, so JAX's warnings about it are not shown.

    JAX never replaces an entry that a kill left incomplete. Deleting it lets the compilation that follows do so.
    """
    show_other_warning = warnings.showwarning

    def show_warning(
        message: Warning | str,
        category: type[Warning],
        filename: str,
        lineno: int,
        file: TextIO | None = None,
        line: str | None = None,
    ) -> None:
        match = re.match(_CACHE_WARNING, str(message))
        if not match:
            show_other_warning(message, category, filename, lineno, file, line)
        elif match[1] == "reading":
            with contextlib.suppress(OSError):
                for entry in cache_directory.glob(f"{match[2]}-*-cache"):
                    entry.unlink()

    with warnings.catch_warnings():
        warnings.filterwarnings("always", _CACHE_WARNING)
        warnings.showwarning = show_warning
        yield
