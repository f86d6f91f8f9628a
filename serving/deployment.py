"""The router as a Ray Serve deployment.

Serve places the replica, watches it and restarts it, but clients reach it on a socket of its own: Serve's proxy
relays too few events a second for one GPU's tokens. docs/serve.md has the figures.
"""

import asyncio
import contextlib
import gc
import logging
from collections.abc import Iterator
from typing import Any

import ray
import uvicorn
from ray import serve
from ray._common.tls_utils import add_port_to_grpc_server
from ray.exceptions import RayError
from ray.serve._private import replica
from ray.serve.exceptions import RayServeException
from ray.serve.schema import ApplicationStatus, LoggingConfig

from moeray.cluster.attachment import attach
from moeray.config import EngineConfig
from moeray.errors import StartupError
from moeray.serving.app import create_app
from moeray.serving.listening import listen
from moeray.serving.settings import ServerSettings
from moeray.serving.shared_store import SharedStore, remove_store

KEEP_ALIVE_SECONDS = 75  # longer than clients and load balancers keep an idle connection, so that they close first
LAST_WORDS_SECONDS = 2  # for the errors of the requests that a drain cuts off to reach their clients
QUIET = LoggingConfig(log_level="ERROR", enable_access_log=False)


class Router:
    async def __init__(  # type: ignore[misc]  # Serve awaits it
        self, config: EngineConfig, settings: ServerSettings, supervisor: Any, store: SharedStore, host: str, port: int
    ) -> None:
        confine_replica_port()
        self._engine = await attach(supervisor)
        self._server = uvicorn.Server(
            uvicorn.Config(
                create_app(config, settings, self._engine, store),
                log_level=logging.WARNING,
                access_log=False,
                timeout_keep_alive=KEEP_ALIVE_SECONDS,
            )
        )
        self._serving = asyncio.create_task(self._server.serve([listen(host, port)]))
        while not self._server.started:
            await self.check_health()
            await asyncio.sleep(0.01)
        gc.freeze()  # a full collection over all that Serve imports would stall every stream

    async def check_health(self) -> None:
        """Of the router alone: another replica would not mend a failed engine."""
        if self._serving.done():
            raise RuntimeError("the HTTP server has stopped") from self._serving.exception()

    async def drain(self, seconds: float) -> None:
        """Refuses new requests, and returns when the live ones have ended: after `seconds`, with an error."""
        self._engine.drain()
        await self._until_idle(seconds)
        self._engine.close("the server shut down before the reply was complete (--drain-seconds); send it again")
        await self._until_idle(LAST_WORDS_SECONDS)

    async def _until_idle(self, seconds: float) -> None:
        state = self._server.server_state
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while state.tasks or any(each.transport.get_write_buffer_size() for each in state.connections):
                    await asyncio.sleep(0.05)


def confine_replica_port() -> None:
    """Serve is about to open a gRPC port on every interface, with no setting. Keep it to the node's address."""
    host = ray.util.get_node_ip_address()
    address = f"[{host}]:0" if ":" in host else f"{host}:0"
    replica.add_port_to_grpc_server = lambda server, _: add_port_to_grpc_server(server, address)  # type: ignore[assignment]


@contextlib.contextmanager
def deployed_router(
    name: str, config: EngineConfig, settings: ServerSettings, supervisor: Any, host: str, port: int, embedded: bool
) -> Iterator[None]:
    """Starts a router on this node, without waiting for it: it is up when `router_is_up`."""
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    this_node = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    deployment = serve.deployment(
        Router,
        ray_actor_options={"num_cpus": 0, "label_selector": this_node},
        health_check_period_s=1,
        graceful_shutdown_wait_loop_s=0.1,
        max_constructor_retry_count=1,
        logging_config=QUIET,
    )
    try:
        # Of no effect where Serve runs already. Its controller warns of a deprecated call of its own.
        unwarned = {"runtime_env": {"env_vars": {"PYTHONWARNINGS": "ignore::DeprecationWarning"}}}
        serve.start(proxy_location="Disabled", logging_config=QUIET, controller_options=unwarned)
        router = deployment.bind(config, settings, supervisor, SharedStore(name), host, port)
        serve.run_many(
            [serve.RunTarget(router, name, route_prefix=None)],
            wait_for_ingress_deployment_creation=False,
            wait_for_applications_running=False,
        )
        yield
    finally:
        if not embedded:  # which ends as a whole
            remove_router(name)


def router_is_up(name: str) -> bool:
    application = serve.status().applications[name]
    if application.status == ApplicationStatus.DEPLOY_FAILED:
        causes = [deployment.message for deployment in application.deployments.values()]
        raise StartupError(f"the router did not start: {' '.join(causes) or application.message}")
    return application.status == ApplicationStatus.RUNNING


def drain_router(name: str, seconds: float) -> None:
    # A router that has died or hangs has no stream that could finish.
    with contextlib.suppress(RayError, RayServeException, TimeoutError):
        serve.get_app_handle(name).drain.remote(seconds).result(timeout_s=seconds + 5 * LAST_WORDS_SECONDS)


def remove_router(name: str) -> None:
    """Also ends a Serve that nobody else uses: its next user could not give it a proxy."""
    remove_store(name)
    if name in serve.status().applications:
        serve.delete(name)
        if not (left := serve.status()).applications and not left.proxies:
            serve.shutdown()
