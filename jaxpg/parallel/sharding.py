"""How runs are laid out on devices: a population is divided by run, and one large run by environment."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.stages import Wrapped

from jaxpg.maths.loops import tree_index
from jaxpg.parallel.collectives import gather_to_host
from jaxpg.parallel.devices import count_cpu_cores, get_single_threaded_cpu
from jaxpg.parallel.memory import get_device_memory_bytes
from jaxpg.types import Params, PyTree
from jaxpg.updaters.protocol import at_once

DEVICE_AXIS = "devices"
# On a CPU, the runs that are vmapped together and the rows of one gradient pass should stay in a core's cache.
CPU_SLICE_BYTES = 16 * 2**20
CPU_SLICE_RUNS = 8
CPU_MICROBATCH_ROWS = 1024
MAX_CORES_PER_RUN = 4
# A gradient step with at most this many multiplications per pass is fastest on one CPU thread.
MAX_SINGLE_THREAD_MULTIPLICATIONS = 2**23
# With fewer rows per device in a gradient step, or more parameters for each of those rows, exchanging gradients
# costs more than it saves.
MIN_SHARD_ROWS = {"cpu": 1_024, "gpu": 32_768, "tpu": 8_192}
MAX_SHARD_PARAMETERS_PER_ROW = 16


class WorkloadSize(NamedTuple):
    """The size of one run."""

    env_count: int
    """The environments that can be divided among devices; 1 if there are none."""
    gradient_row_count: int
    parameter_count: int
    working_bytes: int
    can_vmap: bool = True


@dataclasses.dataclass(frozen=True)
class ShardingPlan:
    """Runs are processed one slice at a time: `runs_per_device` on each device, or one across all if `splits_envs`."""

    devices: tuple[jax.Device, ...]
    runs_per_device: int = 1
    splits_envs: bool = False
    cores_per_run: int = 1

    @classmethod
    def choose(
        cls,
        devices: Sequence[jax.Device],
        run_count: int,
        size: WorkloadSize,
        use_all_devices: bool = False,
        max_runs_per_device: int = 0,
    ) -> Self:
        """Plan `run_count` runs of one size.

        Args:
            devices: The devices that may be used.
            run_count: The number of runs.
            size: The size of each.
            use_all_devices: Split a run even if it is too small to gain from that.
            max_runs_per_device: The limit of a slice; by default as many as fit.
        """
        device_count, is_multihost = len(devices), jax.process_count() > 1
        if not size.can_vmap:
            return cls._choose_single_device(devices[0], size)
        if run_count < device_count:
            shard_count = _count_env_shards(devices, size, use_all_devices or is_multihost)
            if shard_count > run_count and (shard_count == device_count or not is_multihost):
                return cls(tuple(devices[:shard_count]), splits_envs=True)
            device_count = device_count if is_multihost else run_count
        if run_count == device_count == 1:
            return cls._choose_single_device(devices[0], size)
        if devices[0].platform == "cpu":
            fitting_count = min(CPU_SLICE_RUNS, CPU_SLICE_BYTES // size.working_bytes)
        else:
            fitting_count = int(get_device_memory_bytes(devices[0].platform) / 2 / size.working_bytes)
        device_run_count = math.ceil(run_count / device_count)
        max_width = min(max_runs_per_device or max(fitting_count, 1), device_run_count)
        # The last slice is padded with copies, so narrower slices may waste less. Each also has a fixed cost.
        widths = range(max_width, max_width // 3, -1)
        width = min(widths, key=lambda width: math.ceil(device_run_count / width) * (width + 0.25))
        return cls(tuple(devices[:device_count]), width)

    @classmethod
    def _choose_single_device(cls, device: jax.Device, size: WorkloadSize) -> Self:
        is_small = size.gradient_row_count * size.parameter_count <= MAX_SINGLE_THREAD_MULTIPLICATIONS
        if device.platform == "cpu" and is_small and jax.process_count() == 1:
            return cls((get_single_threaded_cpu(),))
        return cls((device,), cores_per_run=math.gcd(count_cpu_cores() // 2 * 2 or 1, MAX_CORES_PER_RUN))

    @property
    def platform(self) -> str:
        return self.devices[0].platform

    @property
    def slice_size(self) -> int:
        """The number of runs in one call of a compiled program."""
        return 1 if self.splits_envs else self.runs_per_device * len(self.devices)

    @cached_property
    def mesh(self) -> Mesh:
        return Mesh(np.array(self.devices), (DEVICE_AXIS,))

    @property
    def run_sharding(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(None if self.splits_envs else DEVICE_AXIS))

    @property
    def replicated_sharding(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    def jit_over_runs(self, function: Callable[[PyTree, PyTree], PyTree], sequential_on_cpu: bool = False) -> Wrapped:
        """Jit `function(per_run, shared)`, written for one run, for a slice. `per_run` and the result gain an axis."""

        def map_runs(per_run: PyTree, shared: PyTree) -> PyTree:
            if self.runs_per_device > 1 and sequential_on_cpu and self.platform == "cpu":
                return lax.map(lambda run: function(run, shared), per_run)
            if self.runs_per_device > 1:
                return jax.vmap(function, (0, None))(per_run, shared)
            result = function(jax.tree.map(lambda x: x[0], per_run), shared)
            return jax.tree.map(lambda x: jnp.asarray(x)[None], result)

        map_runs.__name__ = function.__name__
        is_divided = len(self.devices) > 1 and not self.splits_envs
        return jax.jit(
            self._map_devices(map_runs) if is_divided else map_runs,
            in_shardings=(self.run_sharding, self.replicated_sharding),
            out_shardings=self.run_sharding,
        )

    def split_runs(self, tree: PyTree, run_count: int) -> list[PyTree]:
        """Split host arrays along their first axis into slices. The last is padded with copies of the last run."""
        padded_count = math.ceil(run_count / self.slice_size) * self.slice_size
        indices = np.minimum(np.arange(padded_count), run_count - 1)
        padded = tree if padded_count == run_count else jax.tree.map(lambda x: x[indices], tree)
        starts = range(0, padded_count, self.slice_size)
        return [jax.tree.map(lambda x, start=start: x[start : start + self.slice_size], padded) for start in starts]

    def get_abstract_slice(self, tree: PyTree) -> PyTree:
        """Return the shapes that one slice of `tree` has, to trace with."""
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((self.slice_size, *x.shape[1:]), x.dtype), tree)

    def join_runs(self, slices: list[PyTree], run_count: int) -> PyTree:
        """The inverse of `split_runs`, with NumPy arrays as the result."""
        return jax.tree.map(
            lambda *parts: (np.concatenate(parts) if len(parts) > 1 else parts[0])[:run_count], *gather_to_host(slices)
        )

    def put_slice(self, tree: PyTree) -> PyTree:
        """Move a slice's host arrays to the devices."""
        return _put_on_devices(tree, self.run_sharding)

    def put_replicated(self, tree: PyTree) -> PyTree:
        """Copy arrays to every device."""
        return _put_on_devices(tree, self.replicated_sharding)

    def shard_by_env(self, tree: PyTree, axis: int) -> PyTree:
        """Divide the arrays of a split run among the devices, along their axis of environments."""
        if not self.splits_envs:
            return tree
        return lax.with_sharding_constraint(tree, NamedSharding(self.mesh, PartitionSpec(*[None] * axis, DEVICE_AXIS)))

    def map_microbatches(
        self, function: Callable[..., PyTree], params: Params, rows: PyTree, *shared: PyTree
    ) -> PyTree:
        """Stack `function(params, microbatch, *shared)` over equal parts of `rows`: by device, and on a CPU by size."""

        def map_device_rows(rows: PyTree, replicated: PyTree) -> PyTree:
            params, *shared = replicated
            row_count = len(jax.tree.leaves(rows)[0])
            # Each microbatch reads all parameters and may write as many gradients, so large networks take more rows.
            max_rows = max(CPU_MICROBATCH_ROWS, optax.tree.size(params) // 128)
            max_rows = min(max_rows, max(row_count // self.cores_per_run, max_rows // 4))
            microbatch_count = _count_equal_parts(row_count, max_rows) if self.platform == "cpu" else 1
            if microbatch_count == 1:
                return at_once(function, params, rows, *shared)
            # XLA can run independent loops on different cores, without the cost of a collective.
            loop_indices = np.split(np.arange(microbatch_count), math.gcd(microbatch_count, self.cores_per_run))
            microbatches = jax.tree.map(lambda x: x.reshape(microbatch_count, -1, *x.shape[1:]), rows)
            apply_function = jax.jit(lambda index: function(params, tree_index(microbatches, index), *shared))
            results = [lax.map(apply_function, jnp.asarray(indices)) for indices in loop_indices]
            return jax.tree.map(lambda *parts: jnp.concatenate(parts), *results)

        if not self.splits_envs or len(jax.tree.leaves(rows)[0]) % len(self.devices):
            return map_device_rows(rows, (params, *shared))
        return self._map_devices(map_device_rows)(rows, (params, *shared))

    def _map_devices(self, function: Callable[[PyTree, PyTree], PyTree]) -> Callable[[PyTree, PyTree], PyTree]:
        divided, replicated = PartitionSpec(DEVICE_AXIS), PartitionSpec()
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=(divided, replicated), out_specs=divided, check_vma=False
        )


def _put_on_devices(tree: PyTree, sharding: NamedSharding) -> PyTree:
    return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, sharding, np.asarray(x).__getitem__), tree)


def _count_env_shards(devices: Sequence[jax.Device], size: WorkloadSize, use_all_devices: bool) -> int:
    """Return the most devices that divide the environments equally and each get enough rows."""
    min_rows = max(MIN_SHARD_ROWS.get(devices[0].platform, 2**62), size.parameter_count // MAX_SHARD_PARAMETERS_PER_ROW)
    max_count = len(devices) if use_all_devices else min(len(devices), size.gradient_row_count // min_rows)
    return max((count for count in range(2, max_count + 1) if size.env_count % count == 0), default=1)


def _count_equal_parts(row_count: int, max_rows: int) -> int:
    """Return the fewest equal parts of at most `max_rows`, or 1 if those would be very small."""
    min_count = math.ceil(row_count / max_rows)
    return next((count for count in range(min_count, 4 * min_count) if row_count % count == 0), 1)
