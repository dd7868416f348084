"""How much memory there is, and rejecting work that needs more."""

import contextlib
import math
import os
from pathlib import Path

import jax
import numpy as np
from jax.stages import Compiled

from jaxpg.errors import UserError
from jaxpg.types import PyTree

_CGROUP_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# The rest is left to Python, the compiler and the system.
HOST_MEMORY_SHARE = 0.75


def get_host_memory_bytes() -> float:
    """Return the memory that this process may plan to use: a share of the machine's, or of its container's limit."""
    limits = [math.inf]
    with contextlib.suppress(AttributeError, ValueError):  # Windows has no sysconf
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CGROUP_LIMIT_FILES:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    with contextlib.suppress(ImportError):
        import resource

        soft_limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
        limits += [limit for limit in soft_limits if limit != resource.RLIM_INFINITY]
    return HOST_MEMORY_SHARE * min(limits)


def get_device_memory_bytes(platform: str) -> float:
    """Return the memory of one of this process's devices."""
    statistics = None if platform == "cpu" else jax.local_devices(backend=platform)[0].memory_stats()
    return (statistics or {}).get("bytes_limit") or get_host_memory_bytes()


def count_tree_bytes(tree: PyTree) -> int:
    """Return the size of a pytree of arrays or abstract arrays."""
    return sum(math.prod(leaf.shape) * np.dtype(leaf.dtype).itemsize for leaf in jax.tree.leaves(tree))


def count_program_bytes(compiled: Compiled) -> int:
    """Return the memory that one call needs on each device, by XLA's own buffer assignment."""
    usage = compiled.memory_analysis()
    return usage.temp_size_in_bytes + usage.argument_size_in_bytes + usage.output_size_in_bytes if usage else 0


def require_memory(subject: str, required_bytes: float, available_bytes: float, remedy: str) -> None:
    """Raise UserError with the estimate if `subject` needs more memory than is available."""
    if required_bytes > available_bytes:
        raise UserError(
            f"{subject} needs about {required_bytes / 2**30:,.1f} GiB of memory, and {available_bytes / 2**30:,.1f} GiB"
            f" can be used. {remedy}."
        )
