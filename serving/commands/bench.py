"""`moeray bench`: the latency and throughput of a server under load."""

import asyncio
import json
import math
import random
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from moeray.serving.errors import GenerationError
from moeray.serving.progress import counting_bar

_VOCABULARY = 10_000  # ids that any model has, for a server that does not state its own
_MODEL = re.compile(r"[./~].*|[\w-]+/(?!v1/?$)[\w.-]+")  # a folder or a Hub id, whose owner would be taken for a host


def bench(
    url: Annotated[str, typer.Argument(help="Any OpenAI-compatible server.")] = "http://127.0.0.1:8000",
    concurrency: Annotated[
        str, typer.Option("--concurrency", "--max-concurrency", help="Requests at once; a list is run in turn.")
    ] = "1,4,16",
    num_prompts: Annotated[
        int | None, typer.Option(min=1, help="Requests at each concurrency: four times that by default.")
    ] = None,
    input_len: Annotated[int, typer.Option(min=1, help="Random tokens in each prompt.")] = 256,
    output_len: Annotated[int, typer.Option(min=1, help="Tokens in each reply.")] = 64,
    request_rate: Annotated[
        float | None, typer.Option(min=0.001, help="Mean arrivals a second; without it, as fast as slots free up.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Repeats the prompts, which may then hit the prefix cache.")] = None,
    model_name: Annotated[str | None, typer.Option(help="Which of the server's models; its first by default.")] = None,
    api_key: Annotated[str | None, typer.Option(envvar="MOERAY_API_KEY", help="The server's key.")] = None,
    plot: Annotated[Path | None, typer.Option(dir_okay=False, help="Draw the figures in a .png, .svg or .pdf.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Measure a server's first-token and inter-token latency, and its throughput."""
    from moeray.serving.commands import bench_load, bench_report
    from moeray.serving.commands.remote import Remote

    if _MODEL.fullmatch(url):
        advice = f"start `moeray serve {url}` and give the URL that it prints, or put http:// before a server's name"
        raise typer.BadParameter(f"{url} is not a URL; {advice}")
    counts = _counts(concurrency)
    if plot and (plot.suffix.lower() not in (".png", ".svg", ".pdf") or not plot.parent.is_dir()):
        raise typer.BadParameter(f"--plot {plot} must be a .png, .svg or .pdf in a folder that exists")
    draws = random.Random(seed)

    def body(card: dict[str, Any]) -> dict[str, Any]:
        return {
            "model": card["id"],
            "prompt": draws.choices(range(card.get("vocab_size", _VOCABULARY)), k=input_len),
            "max_tokens": output_len,
            "temperature": 0,
            "ignore_eos": True,
            "skip_special_tokens": False,
            "stream_options": {"include_usage": True},
        }

    async def run() -> tuple[str, list[dict[str, Any]]]:
        remote, levels = Remote(url, api_key), []
        try:
            card = await remote.model_card(model_name)
            if input_len + output_len > (context := card.get("max_model_len") or math.inf):
                raise GenerationError(f"--input-len and --output-len are too long for a context of {context} tokens")
            if error := (await bench_load.measure(remote, body(card) | {"max_tokens": 2})).error:  # also warms up
                raise GenerationError(error)
            for count in counts:
                bodies = [body(card) for _ in range(num_prompts or 4 * count)]
                with counting_bar(f"Concurrency {count}", len(bodies)) as advance:
                    timings = await bench_load.run_level(remote, bodies, count, request_rate, draws, advance)
                levels.append({"concurrency": count} | bench_load.summarise(timings))
        finally:
            await remote.close()
        return card["id"], levels

    model, levels = asyncio.run(run())
    if as_json:
        typer.echo(json.dumps({"model": model, "input_len": input_len, "output_len": output_len, "levels": levels}))
    else:
        bench_report.print_table(levels)
    if plot:
        bench_report.plot(levels, f"{model}: {input_len} tokens in, {output_len} out", plot)
    if failed := [level for level in levels if level["failed"]]:
        raise GenerationError(f"{sum(level['failed'] for level in failed)} requests failed: {failed[0]['first_error']}")


def _counts(text: str) -> list[int]:
    words = text.replace(",", " ").split()
    if not words or not all(word.isdecimal() and int(word) > 0 for word in words):
        raise typer.BadParameter(f"--concurrency {text} must be numbers above 0, as in 1,8,64")
    return [int(word) for word in words]
