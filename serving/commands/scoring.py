"""What a model, here or behind a URL, predicts at each token of a text, through a sliding window."""

import asyncio
import contextlib
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import typer

from moeray.serving.commands.local_model import load
from moeray.serving.commands.remote import connected
from moeray.serving.commands.text_files import read_lines
from moeray.serving.errors import GenerationError
from moeray.serving.progress import counting_bar
from moeray.serving.sampling_params import SamplingParams

_WINDOW = 2048
_WINDOWS_AT_ONCE = 8

Window = Annotated[int | None, typer.Option(min=2, help=f"Tokens seen at once: {_WINDOW}, or what the context allows.")]
Stride = Annotated[int | None, typer.Option(min=1, help="Tokens between windows: half a window.")]
Table = dict[int, float]  # by token, the logprobs of the likeliest tokens and of the one that came


class Prediction(NamedTuple):
    token: int
    logprobs: Table


class Scorer(NamedTuple):
    tokens: list[int]  # of the text
    context: int
    tables: Callable[[list[list[int]]], list[list[Table]]]  # for each token of each prompt; the first's is empty


def read_text(file: Path) -> str:
    lines = read_lines(file)
    if None in lines:
        raise typer.BadParameter(f"line {lines.index(None) + 1} of {file} is not UTF-8; save the file as that")
    if not (text := "\n".join(line or "" for line in lines).strip("\n")):
        raise typer.BadParameter(f"{file} is empty")
    return text


@contextlib.contextmanager
def local_scorer(model: str, options: dict[str, Any], text: str, likeliest: int) -> Iterator[Scorer]:
    params = SamplingParams(max_tokens=0, temperature=0, prompt_logprobs=likeliest, detokenize=False)

    def tables(prompts: list[list[int]]) -> list[list[Table]]:
        results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
        return [_plain(result.prompt_logprobs or []) for result in results]

    with load(model, options) as llm:
        yield Scorer(llm.tokenize(text), llm.capacity.max_model_len, tables)


class _Tokenized(msgspec.Struct):
    tokens: list[int]
    max_model_len: int


class _Logprob(msgspec.Struct):
    logprob: float


class _Choice(msgspec.Struct):
    prompt_logprobs: list[dict[int, _Logprob] | None]


class _Completion(msgspec.Struct):
    choices: tuple[_Choice]


@contextlib.contextmanager
def remote_scorer(url: str, name: str | None, api_key: str | None, text: str, likeliest: int) -> Iterator[Scorer]:
    """It needs two of vLLM's additions to OpenAI's routes: /tokenize and `prompt_logprobs`."""

    async def tables(prompts: list[list[int]]) -> list[list[Table]]:
        body = model | {"max_tokens": 1, "temperature": 0, "prompt_logprobs": likeliest}
        calls = (remote.post("completions", body | {"prompt": prompt}, _Completion) for prompt in prompts)
        return [_plain(reply.choices[0].prompt_logprobs) for reply in await asyncio.gather(*calls)]

    with connected(url, api_key) as (remote, runner):
        model = {"model": runner.run(remote.model_card(name))["id"]}
        reply = runner.run(remote.post("../tokenize", model | {"prompt": text}, _Tokenized))
        yield Scorer(reply.tokens, reply.max_model_len, lambda prompts: runner.run(tables(prompts)))


def _plain(tables: list[Any]) -> list[Table]:
    return [{token: entry.logprob for token, entry in (table or {}).items()} for table in tables]


def settle(scorer: Scorer, window: int | None, stride: int | None) -> tuple[int, int]:
    """The window and the stride, with their defaults."""
    longest = scorer.context - 1  # the engine draws one token after each window
    window = window or min(_WINDOW, longest)
    stride = stride or window // 2
    if window > longest:
        raise typer.BadParameter(f"--window {window} does not fit the context; give at most {longest}")
    if stride > window:
        raise typer.BadParameter(f"--stride {stride} would skip text; give at most the window, {window}")
    if len(scorer.tokens) < 2:
        raise typer.BadParameter("the text has one token, and so nothing to predict")
    return window, stride


def windows(length: int, window: int, stride: int) -> Iterator[tuple[int, int, int]]:
    """(start, first token scored, end). No token is scored twice, and a window's first has nothing to go by."""
    scored = 0
    for start in range(0, length - 1, stride):
        end = min(start + window, length)
        yield start, max(scored, start + 1), end
        if (scored := end) == length:
            return


def score(scorer: Scorer, window: int, stride: int) -> Iterator[Prediction]:
    spans = list(windows(len(scorer.tokens), window, stride))
    with counting_bar("Scoring", len(spans)) as advance:
        for place in range(0, len(spans), _WINDOWS_AT_ONCE):
            batch = spans[place : place + _WINDOWS_AT_ONCE]
            results = scorer.tables([scorer.tokens[start:end] for start, _, end in batch])
            for (start, first, end), tables in zip(batch, results, strict=True):
                found = [*map(Prediction, scorer.tokens[first:end], tables[first - start :])]
                if sum(token in table for token, table in found) < end - first:
                    raise GenerationError("the server left out some of a prompt's logprobs")
                yield from found
                advance()


def perplexity_of(loss: float) -> float:
    return math.exp(loss) if loss < 700 else math.inf
