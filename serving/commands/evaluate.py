"""`moeray eval`: how far other configurations, or servers, stray from one that is taken as right."""

import functools
import json
import math
import shlex
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from moeray.config import EngineConfig
from moeray.hub import model_folder
from moeray.serving import limits
from moeray.serving.commands import scoring
from moeray.serving.commands.engine_flags import engine_flags
from moeray.serving.commands.remote import is_url, refuse_engine_flags
from moeray.serving.commands.scoring import Prediction, Stride, Table, Window

LEAST_REST = 1e-6  # the unlisted tokens' share is a difference of float32 sums, and below this it is noise


@engine_flags
def evaluate(
    model: Annotated[str, typer.Argument(help="The baseline: a Hub id, a folder of safetensors, or a server's URL.")],
    file: Annotated[Path, typer.Argument(help="A text file; - is stdin.")],
    against: Annotated[list[str], typer.Option(help="A URL, or in quotes a model, engine flags or both. Repeat it.")],
    engine_options: dict[str, Any],
    window: Window = None,
    stride: Stride = None,
    model_name: Annotated[str | None, typer.Option(help="The model to ask servers for: their first.")] = None,
    api_key: Annotated[str | None, typer.Option(envvar="MOERAY_API_KEY", help="For servers.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Compare configurations on a text, by perplexity, KL divergence and agreement on the likeliest token."""
    sides = [(model, model, engine_options), *((words, *_side(words, model, engine_options)) for words in against)]
    text, tokens, baseline, rows = scoring.read_text(file), None, None, []
    if not (local := [(source, options) for _, source, options in sides if not is_url(source)]):
        refuse_engine_flags(engine_options)
    for source, options in local:  # a wrong name is found before any scoring
        model_folder(source, options.get("revision"))
    for name, source, options in sides:  # one at a time, so that each has all of the memory
        if is_url(source):
            opened = functools.partial(scoring.remote_scorer, source, model_name, api_key)
        else:
            opened = functools.partial(scoring.local_scorer, source, options)
        with opened(text, limits.LOGPROBS) as scorer:
            if (tokens := tokens or scorer.tokens) != scorer.tokens:
                raise typer.BadParameter(f"{name} cuts the text into other tokens than {model}; use one tokenizer")
            window, stride = scoring.settle(scorer, window, stride)
            predictions = list(scoring.score(scorer, window, stride))
        baseline = baseline or predictions
        rows.append({"name": name} | compare(baseline, predictions))
    if as_json:
        typer.echo(json.dumps({"tokens": len(predictions), "window": window, "stride": stride, "results": rows}))
    else:
        typer.echo("\n".join(_lines(rows)))
        typer.echo(
            f"\nOver {len(predictions):,} tokens (window {window}, stride {stride}). KL is a lower bound: it is taken "
            f"over the tokens among both sides' top {limits.LOGPROBS}, with all others as one."
        )


@engine_flags
def _flags(engine_options: dict[str, Any], model: Annotated[str | None, typer.Argument()] = None) -> None:
    """What `--against` takes."""


def _side(words: str, model: str, options: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The model or URL that `words` name, and the baseline's options with those in `words` laid over them."""
    parser = typer.Typer(add_completion=False)
    parser.command()(_flags)
    try:
        parsed = typer.main.get_command(parser).make_context("--against", shlex.split(words))
        given = {
            name: value
            for name, value in parsed.params.items()
            if getattr(parsed.get_parameter_source(name), "name", None) == "COMMANDLINE"
        }
        source = given.pop("model", model)
        if given and is_url(source):
            raise ValueError("a server takes no engine flags; name a model before them")
        options = (options if source == model else options | {"revision": None}) | given
        EngineConfig(model=source, **options)
    except ValueError as error:
        raise typer.BadParameter(f"--against {words!r}: {error}") from None
    return source, options


def compare(baseline: list[Prediction], other: list[Prediction]) -> dict[str, float]:
    """`standard_error` is that of the change in the mean loss, and so about that of the perplexity's relative one."""
    pairs = [(first.logprobs, second.logprobs, first.token) for first, second in zip(baseline, other, strict=True)]
    changes = [first[token] - second[token] for first, second, token in pairs]
    return {
        "perplexity": scoring.perplexity_of(-statistics.fmean(second[token] for _, second, token in pairs)),
        "change": scoring.perplexity_of(statistics.fmean(changes)) - 1,
        "standard_error": statistics.pstdev(changes) / len(changes) ** 0.5,
        "kl_divergence": statistics.fmean(divergence(first, second) for first, second, _ in pairs),
        "top_token_agreement": statistics.fmean(_top(first) == _top(second) for first, second, _ in pairs),
    }


def divergence(first: Table, second: Table) -> float:
    """KL(first || second) in nats, with all tokens that either leaves out counted as one: that can only lower it."""
    shared = [(first[token], second[token]) for token in first.keys() & second.keys()]
    p, q = (max(1 - math.fsum(math.exp(pair[side]) for pair in shared), LEAST_REST) for side in (0, 1))
    return max(math.fsum(math.exp(a) * (a - b) for a, b in shared) + p * math.log(p / q), 0)


def _top(table: Table) -> int:
    return min(table, key=lambda token: (-table[token], token))


def _lines(rows: list[dict[str, Any]]) -> Iterable[str]:
    width = max(len(row["name"]) for row in rows)
    yield f"{'':{width}}  Perplexity {'Change':>17} {'KL':>8}  Same top token"
    for index, row in enumerate(rows):
        change = f"{row['change']:+.2%} ± {row['standard_error']:.2%}"
        beside = f" {change:>17} {row['kl_divergence']:8.4f} {row['top_token_agreement']:15.1%}" if index else ""
        yield f"{row['name']:{width}}  {row['perplexity']:10.4f}{beside}"
