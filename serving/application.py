"""moeray as an application for Ray Serve's own tools: `serve deploy`, `serve run` and KubeRay's `serveConfigV2`."""

import functools
import os
from typing import Any

import msgspec
import ray
from msgspec.structs import replace
from ray import serve
from ray.serve.config import DeploymentActorConfig

from moeray.cluster.attachment import SupervisorLink
from moeray.cluster.calls import UNRECORDED
from moeray.cluster.ray_engine import supervisor_name
from moeray.cluster.supervisor import Supervisor
from moeray.errors import StartupError
from moeray.serving.commands.server_flags import SERVER_FLAGS
from moeray.serving.deployment import Router, router_deployment
from moeray.serving.response_store import MemoryStore
from moeray.serving.server_config import ServerConfig, read_args, with_pinned_commits
from moeray.serving.shared_store import SharedStore

STORE = "moeray-responses"


def build_app(args: dict[str, Any]) -> serve.Application:
    """Takes the `args` of a Serve config. Serve owns the supervisors, so the engines end with the application."""
    config = with_pinned_commits(read_args(args))
    if config.port == 0:
        raise StartupError("port 0 would give each router a port that nobody knows; name one, or leave it out")
    options = {"num_cpus": 0, "resources": config.supervisor_resources}
    actors = [
        DeploymentActorConfig(name=STORE, actor_class=ray.remote(**UNRECORDED)(MemoryStore), actor_options=options)
    ]
    for number, model in enumerate(config.models):
        actors.append(
            DeploymentActorConfig(
                name=supervisor_name(number),
                actor_class=ray.remote(**UNRECORDED)(Supervisor),
                init_args=msgspec.to_builtins(config.supervisor_arguments(model)),  # `serve status` needs JSON
                init_kwargs={"logged_as": model.name},
                actor_options=options,
            )
        )
    deployment = router_deployment(
        DeployedRouter if config.port else serve.ingress()(DeployedRouter),
        config,
        ray_actor_options={"num_cpus": 0, "resources": config.router_resources},
        deployment_actors=actors,
        # The old engines keep their GPUs until the last old router has gone, and new routers wait for new engines.
        rolling_update_percentage=1.0,
    )
    return deployment.bind(config)


class DeployedRouter(Router):
    async def __init__(self, config: ServerConfig) -> None:  # type: ignore[misc]
        def finder(name: str) -> Any:
            return functools.partial(serve.get_deployment_actor, name)

        names = map(supervisor_name, range(len(config.models)))
        supervisors = [SupervisorLink(find=finder(name)) for name in names]
        await super().__init__(with_environment(config), supervisors, SharedStore(finder(STORE)))  # type: ignore[misc]

    async def __del__(self) -> None:
        await self.drain(self.drain_seconds)


def with_environment(config: ServerConfig) -> ServerConfig:
    """Each router reads the API key on its own node, as whatever passes through Serve is stored and shown."""
    found = {
        key: os.environ[flag.envvar] for key, flag in SERVER_FLAGS.items() if flag.envvar and os.getenv(flag.envvar)
    }
    return replace(
        config, models=[replace(model, settings=replace(model.settings, **found)) for model in config.models]
    )
