"""Agreement between the processes of a run. With one process these do nothing."""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxpg.errors import UserError
from jaxpg.types import PyTree


def is_main_process() -> bool:
    return jax.process_index() == 0


def all_reduce_max(*values: int) -> list[int]:
    """Return each value's maximum over all processes. Whatever depends on a clock or a signal is decided by this."""
    if jax.process_count() == 1:
        return list(values)
    return multihost_utils.process_allgather(np.array(values, np.int32)).max(0).tolist()


@contextlib.contextmanager
def propagate_host_errors() -> Iterator[None]:
    """Wrap work that only one process does. If it fails, the others raise too instead of waiting for that process."""
    try:
        yield
    except BaseException:
        all_reduce_max(1)
        raise
    if all_reduce_max(0)[0]:
        raise UserError("Another of the processes has failed. Its message says why.")


def gather_to_host(tree: PyTree) -> PyTree:
    """Return whole NumPy arrays in every process."""
    if jax.process_count() == 1:
        return jax.device_get(tree)
    return jax.tree.map(
        lambda x: multihost_utils.process_allgather(x, tiled=True) if isinstance(x, jax.Array) else x, tree
    )
