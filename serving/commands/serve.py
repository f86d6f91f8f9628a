"""`moeray serve`: engines and routers on Ray, for as long as the command runs."""

import contextlib
import json
import shlex
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from moeray.errors import StartupError
from moeray.messages import Capacity
from moeray.serving.commands.engine_flags import engine_flags
from moeray.serving.commands.load_progress import load_progress
from moeray.serving.commands.server_flags import scaling_flags, server_flags
from moeray.serving.monitoring.logs import print_as_json

if TYPE_CHECKING:
    from moeray.serving.server import Server

LAYOUT_FLAGS = {
    "tensor_parallel_size",
    "data_parallel_size",
    "pipeline_parallel_size",
    "enable_expert_parallel",
    "gpus_per_rank",
}
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
FAILURE_SECONDS = 5  # for the router to learn why the engine failed, and to tell its clients


@server_flags
@scaling_flags
@engine_flags
def serve(
    context: typer.Context,
    engine_options: dict[str, Any],
    scaling_options: dict[str, Any],
    server_options: dict[str, Any],
    model: Annotated[str | None, typer.Argument(help="A Hub id, or a folder of safetensors.")] = None,
    config: Annotated[
        Path | None, typer.Option(help="A Ray Serve config with the models, in place of MODEL. Flags override it.")
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on; 0.0.0.0 is all of them.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    num_routers: Annotated[int, typer.Option(min=1, help="Processes that share the port and its text work.")] = 1,
    ray_address: Annotated[
        str | None, typer.Option(help="A cluster to join, as HOST:PORT or auto, in place of starting one.")
    ] = None,
    name: Annotated[str, typer.Option(help="Tells this server from others on the cluster.")] = "moeray",
    replace: Annotated[bool, typer.Option("--replace", help="First remove the cluster's server of that name.")] = False,
    drain_seconds: Annotated[
        float,
        typer.Option(min=0, max=86_400, help="After SIGTERM, or on an engine that goes, live requests have this long."),
    ] = 120,
    enable_auto_tool_choice: Annotated[bool, typer.Option("--enable-auto-tool-choice", hidden=True)] = False,  # vLLM's
) -> None:
    """Serve models over HTTP, with the OpenAI and Anthropic protocols."""
    for number in STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as nohup leaves it
            signal.signal(number, stop)
    if (model is None) == (config is None):
        raise StartupError("give a MODEL, as in `moeray serve Qwen/Qwen3-30B-A3B`, or --config FILE, but not both")
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as started:
        from moeray.serving.server_config import ConfigFile, read_args, read_file

        file = read_file(config) if config else ConfigFile({"models": [{"model": model}]}, None, {})
        flags = {"host": host, "port": port, "num_routers": num_routers, "drain_seconds": drain_seconds}
        flags |= engine_options | scaling_options | server_options
        given = {key: value for key, value in flags.items() if was_given(context, key)}
        described = read_args({"host": host, "port": port} | file.args, given)
        if described.models[0].settings.log_format == "json":
            print_as_json()
        from moeray.serving.server import Server  # only now, as Ray reads its settings for logs when it is imported

        name = name if was_given(context, "name") else file.name or name
        with load_progress() as show:
            server = Server(name, described, file.variables, picks_layout=not (config or LAYOUT_FLAGS & given.keys()))
            capacities = started.enter_context(server.running(ray_address, replace, show))
        try:
            signal.signal(signal.SIGTERM, begin_drain)
            typer.echo(ready_message(server, capacities))
            failure = server.wait_for_failure(tell)
        except Drain:
            seconds = described.drain_seconds
            tell(f"Draining: live requests have {seconds:g} s to finish. Another signal ends them at once.")
            server.drain(seconds)
            ignore_signals()
        else:
            signal.signal(signal.SIGTERM, stop)
            tell(f"The engine has failed: {failure}")
            server.drain(FAILURE_SECONDS)
            ignore_signals()
            raise typer.Exit(1)


def was_given(context: typer.Context, parameter: str) -> bool:
    source = context.get_parameter_source(parameter)
    return source is not None and source.name != "DEFAULT"


class Drain(KeyboardInterrupt):
    """Of that class because asyncio lets no other through."""


class Stop(KeyboardInterrupt):
    """If a plain KeyboardInterrupt passes through an `exec`, as imports have, Python exits by SIGINT, caught or not."""


def tell(news: str) -> None:
    typer.echo(news, err=True)


def begin_drain(number: int, frame: object) -> None:
    signal.signal(signal.SIGTERM, stop)
    raise Drain


def stop(number: int, frame: object) -> None:
    """Unwinds the command."""
    ignore_signals()
    raise Stop


def ignore_signals() -> None:
    """Or they would cut the cleaning up short."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def ready_message(server: "Server", capacities: list[Capacity]) -> str:
    models = server.config.models
    body: dict[str, Any] = {"model": models[0].name, "max_tokens": 32}
    if server.can_chat:
        route, body["messages"] = "chat/completions", [{"role": "user", "content": "Hello!"}]
    else:
        route, body["prompt"] = "completions", "Hello"
    key = ' -H "Authorization: Bearer $MOERAY_API_KEY"' if models[0].settings.api_key else ""
    lines = [f"Ready at {server.url}"]
    for model, capacity in zip(models, capacities, strict=True):
        engines = f"{model.scaling.least} engines, each on" if model.scaling.least > 1 else "on"
        lines.append(
            f"  {model.name}: {engines} {model.engine.ranks} x {capacity.device}, with a context of "
            f"{capacity.max_model_len:,} tokens and KV cache for {capacity.pages * capacity.page_size:,}"
        )
        if count := model.scaling.prefill_engines:
            lines.append(f"  {model.name}: {count} more for prefill")
    if server.chosen_flags:
        lines.append(f"  The layout is the smallest that fits: {' '.join(server.chosen_flags)}")
    curl = f"curl {server.url}/v1/{route}{key} -H 'Content-Type: application/json' -d {shlex.quote(json.dumps(body))}"
    return "\n".join(lines) + f"\nTry it, and stop it with Ctrl-C:\n\n  {curl}\n"
