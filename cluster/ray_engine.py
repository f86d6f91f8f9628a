"""Joins or starts a Ray cluster, and runs a model's supervised engines on it."""

import contextlib
import logging
import re
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from moeray.cluster.calls import UNRECORDED
from moeray.cluster.embedded import EmbeddedCluster
from moeray.cluster.placement import check_fits
from moeray.config import EngineConfig, absolute
from moeray.errors import StartupError

NAMESPACE = "moeray"
SUPERVISOR = "moeray-supervisor-"


@contextlib.contextmanager
def ray_cluster(
    address: str | None,
    engines: Sequence[EngineConfig],
    variables: Mapping[str, str] = {},
    meanwhile: Callable[[], None] = lambda: None,
) -> Iterator[bool]:
    """Connects to the cluster at `address`, or to one started for the `engines`. Yields whether it is that.

    Actors get the environment `variables` on the first kind, and this process's environment on the second.
    `meanwhile` is work that needs no cluster, and is done while one starts.
    """
    if (ray := sys.modules.get("ray")) and ray.is_initialized():  # the program has a cluster of its own
        meanwhile()
        yield False
    elif address is not None:
        check_reachable(address)
        meanwhile()
        with connected(address, {**variables}):
            yield False
    else:
        with contextlib.ExitStack() as stack:
            cluster = EmbeddedCluster(sum(config.ranks for config in engines))
            stack.callback(cluster.stop)
            check_fits(engines, visible_gpus())
            meanwhile()
            stack.enter_context(staying_on_loopback())
            stack.enter_context(connected(cluster.address(), {}))
            yield True


def visible_gpus() -> int:
    """As Ray is about to count them."""
    from ray._private.accelerators import NvidiaGPUAcceleratorManager as Gpus

    found, named = Gpus.get_current_node_num_accelerators(), Gpus.get_current_process_visible_accelerator_ids()
    return found if named is None else min(found, len(named))


@contextlib.contextmanager
def staying_on_loopback() -> Iterator[None]:
    """Keeps this process from looking for a route to the internet, to replace 127.0.0.1 by its address on it."""
    from ray._private import ray_constants

    # Ray reads RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER into this when imported, which the program may have done long ago.
    before, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = before


def check_reachable(address: str) -> None:
    """Ray itself retries a wrong address for minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if "://" in address or not port.isdigit() or int(port) > 65535:
        raise StartupError(f"--ray-address {address} is not HOST:PORT or auto; give the head node's, as in head:6379")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except OSError as error:
        raise StartupError(
            f"no Ray cluster answers at {address} ({error}); start one, or leave out --ray-address"
        ) from None


@contextlib.contextmanager
def connected(address: str, variables: dict[str, str]) -> Iterator[None]:
    import ray

    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        try:
            runtime_env = {"env_vars": variables} if variables else None
            ray.init(address, namespace=NAMESPACE, runtime_env=runtime_env, logging_level=logging.ERROR)
        except (ConnectionError, RuntimeError, ray.exceptions.AuthenticationError) as error:
            raise StartupError(
                f"could not join the Ray cluster at {address}: {error}\n"
                "Run this on one of its nodes, with the same versions of Ray and Python, and with its token"
            ) from None
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray has put its own there
        yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def supervised(config: EngineConfig, *arguments: Any, embedded: bool, name: str | None = None) -> Iterator[Any]:
    """Yields a `Supervisor` on this node, while its engines are loading. One with a name outlives this process."""
    import ray

    from moeray.cluster.supervisor import Supervisor

    if not config.watchdog_seconds > 0:
        raise StartupError(f"watchdog_seconds is {config.watchdog_seconds}; give a number above 0")
    config = msgspec.structs.replace(config, model=absolute(config.model))
    options: dict[str, Any] = {"name": name, "namespace": NAMESPACE, "lifetime": "detached"} if name else {}
    actor: Any = ray.remote(num_cpus=0, label_selector=this_node(), **UNRECORDED, **options)(Supervisor)
    supervisor = actor.remote(config, *arguments)
    try:
        yield supervisor
    finally:
        if not embedded:  # which ends as a whole
            ray.kill(supervisor)


def this_node() -> dict[str, str]:
    import ray

    return {"ray.io/node-id": ray.get_runtime_context().get_node_id()}


def supervisor_name(model: int) -> str:
    """Of a server's model with this number. The server, or Ray Serve, puts its own name before it."""
    return f"{SUPERVISOR}{model}"


def find_supervisors(server: str | None = None) -> list[Any]:
    """Those of the server with this name that a command started, or all of the cluster's."""
    import ray

    pattern = f"{'.*' if server is None else re.escape(server) + '/'}{SUPERVISOR}[0-9]+"
    found = []
    for actor in ray.util.list_named_actors(all_namespaces=True):
        if isinstance(actor, dict) and re.fullmatch(pattern, actor["name"]):
            with contextlib.suppress(ValueError):  # it has just ended
                found.append(ray.get_actor(**actor))
    return found
