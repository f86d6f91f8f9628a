"""The router as a Ray Serve deployment.

Serve places the replicas, watches them and restarts them. Given a port, clients reach them on sockets of their own:
Serve's proxy would relay every token through one more process.
"""

import asyncio
import contextlib
import functools
import gc
import logging
import os
from typing import Any

import ray
import uvicorn
from ray import serve
from ray._common.tls_utils import add_port_to_grpc_server
from ray.exceptions import RayError
from ray.serve._private import replica
from ray.serve.exceptions import RayServeException
from ray.serve.schema import ApplicationStatus, LoggingConfig
from starlette.types import ASGIApp, Receive, Scope, Send

from moeray.cluster.attachment import SupervisorLink, attach
from moeray.cluster.client import EngineClient
from moeray.cluster.ray_engine import this_node
from moeray.errors import StartupError
from moeray.serving.app import create_models_app
from moeray.serving.errors import RequestError
from moeray.serving.http.replies import error_response, json_response, route_path
from moeray.serving.listening import listen
from moeray.serving.server_config import ServerConfig
from moeray.serving.shared_store import SharedStore, named_store, remove_store

KEEP_ALIVE_SECONDS = 75  # longer than clients and load balancers keep an idle connection, so that they close first
LAST_WORDS_SECONDS = 2  # for the errors of the requests that a drain cuts off to reach their clients
QUIET = LoggingConfig(log_level="ERROR", enable_access_log=False)


class Front:
    """Answers the liveness probe, and stands in for the application while the models load."""

    app: ASGIApp | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":  # the router runs the application's own
            while True:
                await send({"type": (event := (await receive())["type"]) + ".complete"})
                if event == "lifespan.shutdown":
                    return
        elif route_path(scope) == "/live":
            await json_response({"status": "live"})(scope, receive, send)
        elif self.app is None:
            loading = RequestError("the model is loading; try again", status=503)
            await error_response(loading, scope)(scope, receive, send)
        else:
            await self.app(scope, receive, send)


class Router:
    async def __init__(  # type: ignore[misc]  # Serve awaits it
        self, config: ServerConfig, supervisors: list[SupervisorLink], store: SharedStore
    ) -> None:
        """Returns when every model has loaded."""
        confine_replica_port()
        self.drain_seconds = config.drain_seconds
        self._front = Front()
        self._engines = [EngineClient() for _ in supervisors]
        self._lifespan = contextlib.AsyncExitStack()
        self._server = uvicorn.Server(
            uvicorn.Config(
                self._front, log_level=logging.WARNING, access_log=False, timeout_keep_alive=KEEP_ALIVE_SECONDS
            )
        )
        self._serving: asyncio.Task[None] | None = None
        if config.require_api_key and not config.models[0].settings.api_key:
            raise StartupError(f"require_api_key is set, and {os.uname().nodename} has no MOERAY_API_KEY; set it there")
        if not all([(await supervisor.status()).capacity for supervisor in supervisors]):
            self._listen(config)  # for the probes; a later router would take requests from those that can answer
        models = [
            (model.engine, model.settings, engine) for model, engine in zip(config.models, self._engines, strict=True)
        ]
        app = await asyncio.to_thread(create_models_app, models, store)
        await asyncio.gather(*map(attach, self._engines, supervisors))
        await self._lifespan.enter_async_context(app.router.lifespan_context(app))
        self._front.app = app
        self._listen(config)
        gc.freeze()  # a full collection over all that Serve imports would stall every stream

    def _listen(self, config: ServerConfig) -> None:
        if config.port is not None and self._serving is None:
            self._serving = asyncio.create_task(self._server.serve([listen(config.host, config.port, shared=True)]))

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._front

    async def check_health(self) -> None:
        """Of the router alone: another replica would not mend a failed engine."""
        if self._serving and self._serving.done():
            raise RuntimeError("the HTTP server has stopped") from self._serving.exception()
        for engine in self._engines:
            if engine.fault:
                raise RuntimeError("the router lost track of its engines") from engine.fault

    async def drain(self, seconds: float) -> None:
        """Refuses new requests, and returns when the live ones have ended: after `seconds`, with an error."""
        for engine in self._engines:
            engine.drain()
        await self._until_idle(seconds)
        for engine in self._engines:
            engine.close("the server shut down before the reply was complete (--drain-seconds); send it again")
        await self._until_idle(LAST_WORDS_SECONDS)
        await self._lifespan.aclose()

    async def _until_idle(self, seconds: float) -> None:
        state = self._server.server_state
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while state.tasks or any(each.transport.get_write_buffer_size() for each in state.connections):
                    await asyncio.sleep(0.05)


def router_deployment(router: Any, config: ServerConfig, **options: Any) -> Any:
    defaults: dict[str, Any] = {
        "name": "Router",
        "num_replicas": config.num_routers,
        "max_ongoing_requests": 1_000_000,  # a router has its own limit, and a better answer beyond it
        "health_check_period_s": 1,
        "graceful_shutdown_wait_loop_s": 0.1,
        "graceful_shutdown_timeout_s": config.drain_seconds + 5 * LAST_WORDS_SECONDS,
        "logging_config": QUIET,
    }
    return serve.deployment(router, **defaults | options)


def confine_replica_port() -> None:
    """Serve is about to open a gRPC port on every interface, with no setting. Keep it to the node's address."""
    host = ray.util.get_node_ip_address()
    address = f"[{host}]:0" if ":" in host else f"{host}:0"
    replica.add_port_to_grpc_server = lambda server, _: add_port_to_grpc_server(server, address)  # type: ignore[assignment]


def start_routers(name: str, config: ServerConfig, supervisors: list[Any]) -> None:
    """Starts a command's routers on this node, without waiting for them: they are up when `routers_are_up`."""
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    placing = {"num_cpus": 0, "label_selector": this_node()}
    deployment = router_deployment(Router, config, ray_actor_options=placing, max_constructor_retry_count=1)
    links = [SupervisorLink(supervisor) for supervisor in supervisors]
    # Of no effect where Serve runs already. Its controller warns of a deprecated call of its own.
    unwarned = {"runtime_env": {"env_vars": {"PYTHONWARNINGS": "ignore::DeprecationWarning"}}}
    serve.start(proxy_location="Disabled", logging_config=QUIET, controller_options=unwarned)
    router = deployment.bind(config, links, SharedStore(functools.partial(named_store, name)))
    serve.run_many(
        [serve.RunTarget(router, name, route_prefix=None)],
        wait_for_ingress_deployment_creation=False,
        wait_for_applications_running=False,
    )


def has_routers(name: str) -> bool:
    return name in serve.status().applications


def routers_are_up(name: str) -> bool:
    application = serve.status().applications[name]
    if application.status == ApplicationStatus.DEPLOY_FAILED:
        causes = [deployment.message for deployment in application.deployments.values()]
        raise StartupError(f"the router did not start: {' '.join(causes) or application.message}")
    return application.status == ApplicationStatus.RUNNING


def drain_routers(name: str, seconds: float) -> None:
    # A router that has died or hangs has no stream that could finish.
    with contextlib.suppress(RayError, RayServeException, TimeoutError):
        draining = serve.get_app_handle(name).broadcast("drain", seconds)
        # Not `results`: it waits on a thread, which Python would join at exit though a signal has ended the drain.
        asyncio.run(asyncio.wait_for(draining.results_async(return_exceptions=True), seconds + 5 * LAST_WORDS_SECONDS))


def remove_routers(name: str) -> None:
    """Also ends a Serve that nobody else uses: its next user could not give it a proxy."""
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    remove_store(name)
    if has_routers(name):
        serve.delete(name)
        if not (left := serve.status()).applications and not left.proxies:
            serve.shutdown()
