"""Finding and configuring the devices."""

import contextlib
import math
import os
import shutil
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import jax
from jaxlib import xla_client

from jaxpg.errors import UserError

NVIDIA_FILES = ("/dev/nvidia0", "/proc/driver/nvidia/gpus")
_THREAD_COUNT_VARIABLE = "PJRT_NPROC"


def count_cpu_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def configure_devices(
    device_count: int = 0, coordinator: str = "", process_count: int = 1, process_id: int = 0
) -> None:
    """Give each CPU core a device, and join the other processes. JAX cannot undo either.

    The device count is left alone if the user has set it, or if JAX has already run something.
    """
    if jax.config.values["jax_num_cpu_devices"] <= 0 and "device_count" not in os.environ.get("XLA_FLAGS", ""):
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", math.ceil(device_count / process_count) or count_cpu_cores())
    if coordinator and not jax.distributed.is_initialized():
        from jaxpg.parallel.multihost import join_processes

        join_processes(coordinator, process_count, process_id)


def get_devices(device_count: int = 0) -> list[jax.Device]:
    """Return the first `device_count` devices, or all of them. JAX's default device, if the user set one, is first."""
    default = jax.config.values["jax_default_device"]
    devices = jax.devices(default if isinstance(default, str) else getattr(default, "platform", None))
    if jax.process_count() == 1:
        devices = sorted(devices, key=lambda device: device != default)
    if device_count > len(devices) or (jax.process_count() > 1 and device_count not in (0, len(devices))):
        raise UserError(
            f"--devices {device_count} does not match the {len(devices)} that JAX has. Leave it out to use them all."
        )
    return devices[: device_count or None]


def describe_devices(devices: Sequence[jax.Device]) -> str:
    """Return text such as "cpu × 2 on 2 hosts"."""
    first, host_count = devices[0], jax.process_count()
    description = first.platform if first.platform == "cpu" else f"{first.platform} ({first.device_kind})"
    description += f" × {len(devices)}" if len(devices) > 1 else ""
    return description + (f" on {host_count} hosts" if host_count > 1 else "")


def get_unused_gpu_warning() -> str | None:
    """Return a message if the host has an NVIDIA GPU and JAX runs on the CPU."""
    has_nvidia_gpu = any(map(os.path.exists, NVIDIA_FILES)) or (
        shutil.which("nvidia-smi") is not None and (os.name == "nt" or Path("/dev/dxg").exists())
    )
    if has_nvidia_gpu and jax.default_backend() == "cpu":
        return "An NVIDIA GPU is present, but JAX cannot use it. Install the cuda extra, and check JAX_PLATFORMS."
    return None


@cache
def get_single_threaded_cpu() -> jax.Device:
    """Return a CPU device with one thread. Handing small kernels between threads costs more than running them."""
    previous_value = os.environ.get(_THREAD_COUNT_VARIABLE)
    os.environ[_THREAD_COUNT_VARIABLE] = "1"
    try:
        return xla_client.make_cpu_client(asynchronous=False, num_devices=1).devices()[0]  # type: ignore[attr-defined]
    finally:
        os.environ.pop(_THREAD_COUNT_VARIABLE)
        os.environ.update({_THREAD_COUNT_VARIABLE: previous_value} if previous_value else {})
