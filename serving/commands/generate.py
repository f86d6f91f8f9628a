"""`moeray generate`: one prompt, or a file of them."""

import contextlib
import sys
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, BinaryIO

import msgspec
import typer

from moeray.serving.commands.engine_flags import engine_flags
from moeray.serving.commands.local_model import load
from moeray.serving.commands.media_files import Images, Part, Videos, media_parts, user_message, with_files
from moeray.serving.commands.prompt_files import Entry, read_entries
from moeray.serving.commands.sampling_flags import sampling_flags
from moeray.serving.errors import GenerationError, RequestError
from moeray.serving.progress import counting_bar
from moeray.serving.sampling_params import SamplingParams

if TYPE_CHECKING:
    from moeray.serving.llm import LLM
    from moeray.serving.outputs import RequestOutput

_MAX_TOKENS = 256
_BATCHES_AHEAD = 8  # lines in flight, in batches: a long reply then leaves no rows idle, and memory stays flat


@engine_flags
@sampling_flags
def generate(
    model: Annotated[str, typer.Argument(help="A Hub id, or a folder of safetensors.")],
    engine_options: dict[str, Any],
    sampling: dict[str, Any],
    prompt: Annotated[str | None, typer.Argument(help="The text to continue.")] = None,
    input: Annotated[
        Path | None, typer.Option("--input", "-i", help="A text or JSONL file with a prompt on each line; - is stdin.")
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write JSONL here, not to stdout.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send each text as a user's message.")] = False,
    chat_template: Annotated[str | None, typer.Option(help="A Jinja file, in place of the model's.")] = None,
    images: Images = None,
    videos: Videos = None,
) -> None:
    """Continue a prompt, or each line of a file."""
    if (prompt is None) == (input is None):
        raise typer.BadParameter("give either a PROMPT or --input FILE")
    sampling = {"max_tokens": _MAX_TOKENS} | sampling
    params = SamplingParams(**sampling)
    entries = [Entry(1, {"prompt": prompt})] if input is None else read_entries(input)
    if not entries:
        raise typer.BadParameter(f"{input} has no prompts")
    if input and output and output.exists() and input.exists() and output.samefile(input):
        raise typer.BadParameter("--output is the input file; name another")
    media, folder = media_parts(images, videos), input.parent if input else Path()
    chat = chat or bool(media)

    with _opened(output) as sink, load(model, engine_options | {"chat_template": chat_template}) as llm:
        if prompt is not None and output is None:
            for piece in llm.stream([user_message(prompt, media)] if chat else prompt, params):
                typer.echo(piece.reasoning, nl=False, err=True)
                typer.echo(piece.text, nl=False)
            typer.echo()
            return
        if output and output.is_file():
            sink.truncate(0)
        failed = _write_all(
            llm, entries, lambda entry: _submit(llm, entry, sampling, media if chat else None, folder), sink
        )
    if failed:
        typer.echo(f"{failed} of {len(entries)} prompts failed.", err=True)
        raise typer.Exit(1)


def _opened(output: Path | None) -> contextlib.AbstractContextManager[BinaryIO]:
    """Opens without emptying: a bad path is found before the model loads, and a bad model costs no old results."""
    try:
        return contextlib.nullcontext(sys.stdout.buffer) if output is None else output.open("ab")
    except OSError as error:
        raise typer.BadParameter(f"{output} cannot be written: {error.strerror}") from None


def _submit(
    llm: "LLM", entry: Entry, sampling: dict[str, Any], media: list[Part] | None, folder: Path
) -> "Future[RequestOutput]":
    """A line has the fields of a chat or completions request, which take the place of the flags.

    Unless `media` is None, a text is sent as a user's message, after those parts.
    """
    from moeray.serving.protocols import openai_chat, openai_completions, wire

    if entry.error:
        raise RequestError(entry.error)
    wire.refuse_fields(body := sampling | entry.fields, ["echo"])
    if "messages" in body:
        body["messages"] = with_files(body["messages"], folder)
    elif media is not None and isinstance(body.get("prompt"), str):
        body["messages"] = [user_message(body["prompt"], media)]
    if "messages" in body:
        fields = {name: body[name] for name in openai_chat.ChatFields.__struct_fields__ if name in body}
        return llm.submit(fields.pop("messages"), openai_chat.read(body)[1].params, **fields)
    if "prompt_token_ids" in body:
        body["prompt"] = body["prompt_token_ids"]
    request = openai_completions.read(body)[1]
    if len(request.prompts) != 1:
        raise RequestError("prompt must be one string, or one list of token ids")
    text = request.prompts[0]
    if isinstance(text, str) and not request.add_special_tokens:
        text = llm.tokenize(text, add_special_tokens=False)
    return llm.submit(text if isinstance(text, str) else {"prompt_token_ids": text}, request.params)


def _write_all(
    llm: "LLM", entries: list[Entry], submit: Callable[[Entry], "Future[RequestOutput]"], sink: BinaryIO
) -> int:
    """Writes a record for each entry, in order and as soon as it can. Returns how many failed."""
    failed = 0
    with counting_bar("Generating", len(entries), show=not sink.isatty()) as advance:
        for entry, running in _started(entries, submit, advance, _BATCHES_AHEAD * llm.capacity.max_num_seqs):
            record = {"line": entry.line} | {key: entry.fields[key] for key in ("id", "prompt") if key in entry.fields}
            try:
                record |= _result(running.result(), bool(entry.fields.get("return_token_ids")))
            except (RequestError, GenerationError) as error:
                failed += 1
                record["error"] = str(error)
                print(f"line {entry.line}: {error}", file=sys.stderr)
            sink.write(msgspec.json.encode(record) + b"\n")
            sink.flush()
    return failed


def _started(
    entries: list[Entry], submit: Callable[[Entry], "Future[RequestOutput]"], advance: Callable[[], None], ahead: int
) -> Iterator[tuple[Entry, "Future[RequestOutput]"]]:
    window: deque[tuple[Entry, Future[RequestOutput]]] = deque()
    for entry in entries:
        try:
            running = submit(entry)
        except RequestError as error:
            running = Future()
            running.set_exception(error)
        running.add_done_callback(lambda _: advance())
        window.append((entry, running))
        if len(window) > ahead:
            yield window.popleft()
    yield from window


def _result(result: "RequestOutput", with_ids: bool) -> dict[str, Any]:
    choices = []
    for output in result.outputs:
        optional: dict[str, Any]
        optional = {"reasoning": output.reasoning, "tool_calls": output.tool_calls, "logprobs": output.logprobs}
        optional["token_ids"] = output.token_ids if with_ids else None
        choice = {"text": output.text, "finish_reason": output.finish_reason, "output_tokens": len(output.token_ids)}
        choices.append(choice | {name: value for name, value in optional.items() if value})
    about_prompt: dict[str, Any] = {"prompt_tokens": len(result.prompt_token_ids)}
    if with_ids:
        about_prompt["prompt_token_ids"] = result.prompt_token_ids
    if result.prompt_logprobs:
        about_prompt["prompt_logprobs"] = result.prompt_logprobs
    return choices[0] | about_prompt | ({"choices": choices} if len(choices) > 1 else {})
