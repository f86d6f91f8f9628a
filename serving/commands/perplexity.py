"""`moeray perplexity`: how well a model predicts a text, through a sliding window."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from moeray.serving.commands.engine_flags import engine_flags
from moeray.serving.commands.local_model import load
from moeray.serving.commands.text_files import read_lines
from moeray.serving.progress import counting_bar
from moeray.serving.sampling_params import SamplingParams

if TYPE_CHECKING:
    from moeray.serving.llm import LLM

_WINDOW = 2048
_WINDOWS_AT_ONCE = 8


@engine_flags
def perplexity(
    model: Annotated[str, typer.Argument(help="A Hub id, or a folder of safetensors.")],
    file: Annotated[Path, typer.Argument(help="A text file; - is stdin.")],
    engine_options: dict[str, Any],
    window: Annotated[
        int | None, typer.Option(min=2, help=f"Tokens seen at once: {_WINDOW}, or what the context allows.")
    ] = None,
    stride: Annotated[int | None, typer.Option(min=1, help="Tokens between windows: half a window.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Measure a model's perplexity on a text."""
    lines = read_lines(file)
    if None in lines:
        raise typer.BadParameter(f"line {lines.index(None) + 1} of {file} is not UTF-8; save the file as that")
    if not (text := "\n".join(line or "" for line in lines).strip("\n")):
        raise typer.BadParameter(f"{file} is empty")

    with load(model, engine_options) as llm:
        longest = llm.capacity.max_model_len - 1  # the engine draws one token after each window
        window = window or min(_WINDOW, longest)
        stride = stride or window // 2
        if window > longest:
            raise typer.BadParameter(f"--window {window} does not fit the context; give at most {longest}")
        if stride > window:
            raise typer.BadParameter(f"--stride {stride} would skip text; give at most the window, {window}")
        if len(tokens := llm.tokenize(text)) < 2:
            raise typer.BadParameter(f"{file} has one token, and so nothing to predict")
        logprobs = score(llm, tokens, window, stride)

    loss = -math.fsum(logprobs) / len(logprobs)
    value = math.exp(loss) if loss < 700 else math.inf
    if as_json:
        figures = {"perplexity": value, "loss": loss, "tokens": len(logprobs), "window": window, "stride": stride}
        typer.echo(json.dumps(figures))
    else:
        typer.echo(f"Perplexity {value:.4f} over {len(logprobs):,} tokens (window {window}, stride {stride})")


def windows(length: int, window: int, stride: int) -> Iterator[tuple[int, int, int]]:
    """(start, first token scored, end). No token is scored twice, and a window's first has nothing to go by."""
    scored = 0
    for start in range(0, length - 1, stride):
        end = min(start + window, length)
        yield start, max(scored, start + 1), end
        if (scored := end) == length:
            return


def score(llm: "LLM", tokens: list[int], window: int, stride: int) -> list[float]:
    params = SamplingParams(max_tokens=0, temperature=0, prompt_logprobs=0, detokenize=False)
    spans = list(windows(len(tokens), window, stride))
    logprobs = []
    with counting_bar("Scoring", len(spans)) as advance:
        for place in range(0, len(spans), _WINDOWS_AT_ONCE):
            batch = spans[place : place + _WINDOWS_AT_ONCE]
            running = [llm.submit({"prompt_token_ids": tokens[start:end]}, params) for start, _, end in batch]
            for (start, first, end), future in zip(batch, running, strict=True):
                tables = (future.result().prompt_logprobs or [])[first - start :]
                logprobs += [at[token].logprob for token, at in zip(tokens[first:end], tables, strict=True) if at]
                advance()
    return logprobs
