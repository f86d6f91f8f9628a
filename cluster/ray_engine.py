"""Joins or starts a Ray cluster, and runs one supervised engine on it."""

import contextlib
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from moeray.cluster.embedded import EmbeddedCluster
from moeray.cluster.placement import check_fits
from moeray.config import EngineConfig
from moeray.errors import StartupError

NAMESPACE = "moeray"


@contextlib.contextmanager
def ray_cluster(address: str | None) -> Iterator[bool]:
    """Connects to the cluster at `address`, or to one started for the purpose. Yields whether it is that."""
    if (ray := sys.modules.get("ray")) and ray.is_initialized():  # the program has a cluster of its own
        yield False
    elif address is not None:
        check_reachable(address)
        with connected(address, {}):
            yield False
    else:
        with contextlib.ExitStack() as stack:
            cluster = EmbeddedCluster()
            stack.callback(cluster.stop)
            stack.enter_context(staying_on_loopback())
            # The cluster has a scratch HOME, and the actors need the caches in the real one.
            stack.enter_context(connected(cluster.address(), {"HOME": str(Path.home())}))
            yield True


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
def supervised_engine(config: EngineConfig, embedded: bool, name: str | None = None) -> Iterator[Any]:
    """Yields the supervisor's handle while the engine is still loading. One with a name outlives this process."""
    import ray

    from moeray.cluster.supervisor import Supervisor

    if not config.watchdog_seconds > 0:
        raise StartupError(f"watchdog_seconds is {config.watchdog_seconds}; give a number above 0")
    if embedded:
        check_fits(config, ray.cluster_resources())
    config = msgspec.structs.replace(config, model=absolute(config.model))
    options: dict[str, Any] = {"name": name, "namespace": NAMESPACE, "lifetime": "detached"} if name else {}
    supervisor: Any = ray.remote(num_cpus=0, **options)(Supervisor).remote(config)
    try:
        yield supervisor
    finally:
        if not embedded:  # which ends as a whole
            ray.kill(supervisor)


def find_supervisor(name: str) -> Any | None:
    import ray

    try:
        return ray.get_actor(name, namespace=NAMESPACE)
    except ValueError:
        return None


def absolute(name_or_path: str) -> str:
    """A cluster's actors start in another directory. What names no file here, such as a Hub id, is left alone."""
    path = os.path.expanduser(name_or_path)
    return os.path.abspath(path) if os.path.exists(path) else name_or_path
