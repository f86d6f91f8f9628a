"""`moeray serve`: an engine and a router on Ray, for as long as the command runs."""

import contextlib
import json
import shlex
import signal
from typing import TYPE_CHECKING, Annotated, Any

import typer

from moeray.config import EngineConfig
from moeray.messages import Capacity
from moeray.serving.commands.engine_flags import Flag, engine_flags, flags_for
from moeray.serving.commands.load_progress import load_progress
from moeray.serving.settings import ServerSettings

if TYPE_CHECKING:
    from moeray.serving.server import Server

SERVER_FLAGS = {
    "served_model_name": Flag("The name that clients use, in place of MODEL."),
    "accept_any_model": Flag("Answer requests that name another model, in place of a 404."),
    "chat_template": Flag("A Jinja file, or the template itself, in place of the model's."),
    "tool_call_parser": Flag("The format of tool calls, if the template does not show it."),
    "reasoning_parser": Flag("The format of reasoning, if the template does not show it."),
    "api_key": Flag("Required on every route but /health and /metrics.", envvar="MOERAY_API_KEY"),
    "allowed_origins": Flag("A web origin whose pages may call the server; repeat it for more."),
    "max_body_bytes": Flag("A larger request gets a 413.", above=0),
    "max_queued_sequences": Flag("Beyond those that can run at once; then requests get a 429.", above=-1),
    "stalled_client_seconds": Flag("A stream whose client reads nothing for this long is ended.", above=0),
    "request_log": Flag("A JSONL file that gets a line for each request."),
    "request_log_text": Flag("Also log prompts and replies."),
}
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
FAILURE_SECONDS = 5  # for the router to learn why the engine failed, and to tell its clients


@flags_for(ServerSettings, SERVER_FLAGS, into="server_options", panel="Router")
@engine_flags
def serve(
    model: Annotated[str, typer.Argument(help="A Hub id, or a folder of safetensors.")],
    engine_options: dict[str, Any],
    server_options: dict[str, Any],
    host: Annotated[str, typer.Option(help="The address to listen on; 0.0.0.0 is all of them.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    ray_address: Annotated[
        str | None, typer.Option(help="A cluster to join, as HOST:PORT or auto, in place of starting one.")
    ] = None,
    name: Annotated[str, typer.Option(help="Tells this server from others on the cluster.")] = "moeray",
    replace: Annotated[bool, typer.Option("--replace", help="First remove the cluster's server of that name.")] = False,
    drain_seconds: Annotated[
        float, typer.Option(min=0, max=86_400, help="After SIGTERM, live requests have this long to finish.")
    ] = 120,
    enable_auto_tool_choice: Annotated[bool, typer.Option("--enable-auto-tool-choice", hidden=True)] = False,  # vLLM's
) -> None:
    """Serve a model over HTTP, with the OpenAI and Anthropic protocols."""
    for number in STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as nohup leaves it
            signal.signal(number, stop)
    config, settings = EngineConfig(model=model, **engine_options), ServerSettings(**server_options)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as started:
        from moeray.serving.server import Server

        with load_progress() as show:
            server = Server(name, config, settings, host, port)
            capacity = started.enter_context(server.running(ray_address, replace, show))
        try:
            signal.signal(signal.SIGTERM, begin_drain)
            typer.echo(ready_message(server, capacity))
            failure = server.wait_for_failure(tell)
        except Drain:
            tell(f"Draining: live requests have {drain_seconds:g} s to finish. Another signal ends them at once.")
            server.drain(drain_seconds)
            ignore_signals()
        else:
            signal.signal(signal.SIGTERM, stop)
            tell(f"The engine has failed: {failure}")
            server.drain(FAILURE_SECONDS)
            ignore_signals()
            raise typer.Exit(1)


class Drain(KeyboardInterrupt):
    """Of that class because asyncio lets no other through."""


def tell(news: str) -> None:
    typer.echo(news, err=True)


def begin_drain(number: int, frame: object) -> None:
    signal.signal(signal.SIGTERM, stop)
    raise Drain


def stop(number: int, frame: object) -> None:
    """Unwinds the command."""
    ignore_signals()
    raise KeyboardInterrupt


def ignore_signals() -> None:
    """Or they would cut the cleaning up short."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def ready_message(server: "Server", capacity: Capacity) -> str:
    body: dict[str, Any] = {"model": server.settings.served_model_name, "max_tokens": 32}
    if server.can_chat:
        route, body["messages"] = "chat/completions", [{"role": "user", "content": "Hello!"}]
    else:
        route, body["prompt"] = "completions", "Hello"
    key = ' -H "Authorization: Bearer $MOERAY_API_KEY"' if server.settings.api_key else ""
    return (
        f"Ready at {server.url} on {server.config.ranks} x {capacity.device}: a context of {capacity.max_model_len:,} "
        f"tokens, and KV cache for {capacity.pages * capacity.page_size:,}. Try it, and stop it with Ctrl-C:\n\n"
        f"  curl {server.url}/v1/{route}{key} -H 'Content-Type: application/json' -d {shlex.quote(json.dumps(body))}\n"
    )
