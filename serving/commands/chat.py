"""`moeray chat`: a conversation in the terminal, with a local model or with a server."""

import contextlib
import dataclasses
import io
import json
import re
import sys
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import typer

from moeray.serving.commands.engine_flags import engine_flags
from moeray.serving.commands.local_model import load
from moeray.serving.commands.media_files import Images, Part, Videos, media_parts, user_message
from moeray.serving.commands.remote import connected, is_url, refuse_engine_flags
from moeray.serving.commands.sampling_flags import sampling_flags
from moeray.serving.errors import GenerationError, RequestError
from moeray.serving.sampling_params import SamplingParams

Messages = list[dict[str, Any]]
Show = Callable[[str, str], None]  # takes a piece of reasoning and a piece of the answer
Answer = Callable[[Messages, Show], None]

_HELP = "/image FILE and /video FILE go with the next message, /clear forgets, Ctrl-C stops a reply, and /exit ends."
_SHOW = re.compile(r"/(image|video)\s+(.+)")


@engine_flags
@sampling_flags
def chat(
    model: Annotated[str, typer.Argument(help="A Hub id, a folder of safetensors, or a server's URL.")],
    engine_options: dict[str, Any],
    sampling: dict[str, Any],
    system: Annotated[str | None, typer.Option("--system", "--system-prompt", help="The system message.")] = None,
    quick: Annotated[str | None, typer.Option("--quick", "-q", help="Answer this one message, and end.")] = None,
    thinking: Annotated[bool | None, typer.Option(help="Turn a model's thinking on or off.")] = None,
    chat_template: Annotated[str | None, typer.Option(help="A Jinja file, in place of a local model's.")] = None,
    model_name: Annotated[str | None, typer.Option(help="Which of a server's models; its first by default.")] = None,
    api_key: Annotated[str | None, typer.Option(envvar="MOERAY_API_KEY", help="A server's key.")] = None,
    images: Images = None,
    videos: Videos = None,
) -> None:
    """Talk to a model. /image FILE and /video FILE go with the next message, /clear forgets, and /exit ends."""
    media = media_parts(images, videos)
    params = dataclasses.replace(SamplingParams(max_tokens=None), **sampling)
    fields = {} if thinking is None else {"chat_template_kwargs": {"enable_thinking": thinking}}
    options = engine_options | {"chat_template": chat_template}
    if is_url(model):
        refuse_engine_flags(options)
        answering = _remote(model, api_key, model_name, sampling | fields)
    else:
        answering = _local(model, options, params, fields)
    opening = [{"role": "system", "content": system}] if system else []
    with answering as answer:
        if quick is not None:
            _take_turn(answer, opening, user_message(quick, media))
        else:
            _converse(answer, opening, media)


@contextlib.contextmanager
def _local(model: str, options: dict[str, Any], params: SamplingParams, fields: dict[str, Any]) -> Iterator[Answer]:
    def answer(messages: Messages, show: Show) -> None:
        for piece in llm.stream(messages, params, **fields):
            show(piece.reasoning, piece.text)

    with load(model, options) as llm:
        yield answer


@contextlib.contextmanager
def _remote(url: str, api_key: str | None, name: str | None, fields: dict[str, Any]) -> Iterator[Answer]:
    async def answer(messages: Messages, show: Show) -> None:
        async for chunk in remote.chunks("chat/completions", fields | {"model": card["id"], "messages": messages}):
            for choice in chunk["choices"]:
                delta = choice["delta"]
                show(delta.get("reasoning_content") or delta.get("reasoning") or "", delta.get("content") or "")

    with connected(url, api_key) as (remote, runner):
        card = runner.run(remote.model_card(name))
        yield lambda messages, show: runner.run(answer(messages, show))


def _converse(answer: Answer, opening: Messages, media: list[Part]) -> None:
    if interactive := sys.stdin.isatty():
        import readline  # noqa: F401 (gives `input` its history and editing)

        typer.echo(_HELP, err=True)
    elif isinstance(sys.stdin, io.TextIOWrapper) and isinstance(pipe := sys.stdin.buffer, io.BufferedReader):
        sys.stdin.reconfigure(encoding=json.detect_encoding(pipe.peek(4)), errors="surrogateescape")
    messages, failed = opening, False
    while True:
        try:
            text = input("> " if interactive else "").removeprefix("\N{BYTE ORDER MARK}").strip()
        except EOFError:
            break
        if text in ("/exit", "/quit"):
            break
        try:
            if command := _SHOW.fullmatch(text):
                name = [command[2].strip("'\"").replace("\\ ", " ")]  # a terminal quotes a file that is dropped on it
                media += media_parts(name, None) if command[1] == "image" else media_parts(None, name)
            elif text in ("/help", "/image", "/video"):
                typer.echo(_HELP, err=True)
            elif text:
                message, media = user_message(text, media), []
                messages = opening if text == "/clear" else _take_turn(answer, messages, message)
        except (RequestError, GenerationError) as error:
            failed = True
            typer.echo(f"Error: {error}", err=True)
        except KeyboardInterrupt:
            if not interactive:
                raise
    if failed and not interactive:
        raise typer.Exit(1)


def _take_turn(answer: Answer, messages: Messages, message: dict[str, Any]) -> Messages:
    """Prints the reply, with any reasoning on stderr, and returns the conversation with both new messages."""
    messages = [*messages, message]
    pieces: list[str] = []
    thought = False

    def show(reasoning: str, piece: str) -> None:
        nonlocal thought
        if reasoning or (thought and piece):
            typer.secho(reasoning + "\n\n" * bool(piece), nl=False, err=True, dim=True)
            thought = not piece
        pieces.append(piece)
        typer.echo(piece, nl=False)

    try:
        answer(messages, show)
    finally:
        if pieces:
            typer.echo()
    return [*messages, {"role": "assistant", "content": "".join(pieces)}]
