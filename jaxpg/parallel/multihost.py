"""Joining the other processes of a run. It uses private parts of JAX, and is imported only with a coordinator."""

import os
import socket
from pathlib import Path

import jax
from jax._src import distributed, xla_bridge
from jaxlib import _jax

from jaxpg.errors import UserError

RENDEZVOUS_TIMEOUT_MS = 300_000


def join_processes(coordinator: str, process_count: int, process_id: int) -> None:
    """Initialize `jax.distributed`. Only the address given is used: no cluster manager or metadata service is asked."""
    if xla_bridge.backends_are_initialized():
        raise UserError("JAX has already started on this host alone. With a coordinator, train before any other use.")
    bind_address = os.environ.get("JAX_COORDINATOR_BIND_ADDRESS") or coordinator
    if process_id == 0:
        require_free_port(bind_address)
    local_address = _find_local_address(coordinator)

    def make_cpu_client() -> _jax.Client:
        # By default Gloo listens wherever the host's name resolves, even for a coordinator on 127.0.0.1.
        client = distributed.global_state.client
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(client, hostname=local_address))

    xla_bridge.register_backend_factory("cpu", make_cpu_client, fail_quietly=False)
    jax.config.update("jax_enable_preemption_service", False)  # it would intercept SIGTERM
    jax.distributed.initialize(
        coordinator,
        process_count,
        process_id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=bind_address,
    )
    _divide_host_gpus(process_count, process_id)


def require_free_port(address: str) -> None:
    """Raise UserError if this host cannot listen on HOST:PORT. XLA would abort the process."""
    try:
        family, socket_address = _resolve_address(address)
        socket.create_server(socket_address, family=family).close()
    except OSError as error:
        raise _make_address_error(address, error) from error


def choose_local_gpus(owners: list[str], process_id: int, gpu_count: int) -> list[int]:
    """Return this process's share of the GPUs that it can see.

    Args:
        owners: For each process, an identifier that is equal for processes that see the same GPUs.
        process_id: This process.
        gpu_count: The number of GPUs that it sees.
    """
    neighbours = [index for index, owner in enumerate(owners) if owner == owners[process_id]]
    if gpu_count % len(neighbours):
        raise UserError(
            f"{len(neighbours)} processes on this host cannot share its {gpu_count} GPUs equally. Start one process on"
            " each host, or give each its own CUDA_VISIBLE_DEVICES."
        )
    share = gpu_count // len(neighbours)
    return [neighbours.index(process_id) * share + offset for offset in range(share)]


def _divide_host_gpus(process_count: int, process_id: int) -> None:
    """Keep processes on one host from each claiming all of its GPUs, unless the user has assigned them."""
    client, visible = distributed.global_state.client, os.environ.get("CUDA_VISIBLE_DEVICES")
    assert client is not None
    client.key_value_set(f"jaxpg/gpus/{process_id}", f"{socket.gethostname()}/{visible}")
    gpu_count = len(list(Path("/dev").glob("nvidia[0-9]*") if visible is None else filter(None, visible.split(","))))

    is_assigned = jax.config.values["jax_cuda_visible_devices"] != "all"
    if gpu_count and not is_assigned and jax.config.values["jax_platforms"] != "cpu":
        keys = [f"jaxpg/gpus/{index}" for index in range(process_count)]
        owners = [client.blocking_key_value_get(key, RENDEZVOUS_TIMEOUT_MS) for key in keys]
        local_gpus = choose_local_gpus(owners, process_id, gpu_count)
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, local_gpus)))


def _find_local_address(coordinator: str) -> str:
    """Return this host's address on the route to the coordinator."""
    try:
        family, socket_address = _resolve_address(coordinator)
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(socket_address)  # selects a route, and sends nothing
            return probe.getsockname()[0]
    except OSError as error:
        raise _make_address_error(coordinator, error) from error


def _resolve_address(address: str) -> tuple[socket.AddressFamily, tuple]:
    host, _, port = address.rpartition(":")
    family, *_, socket_address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
    return family, socket_address


def _make_address_error(address: str, error: OSError) -> UserError:
    return UserError(
        f"Cannot use --coordinator {address}: {error.strerror}. Give an address of process 0's host, and a free port."
    )
