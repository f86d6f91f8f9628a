"""Shows the figures of `moeray bench`, as a table and as a plot."""

from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

_LATENCIES = {
    "first_token_ms": "First token",
    "inter_token_ms": "Between tokens",
    "per_token_ms": "Mean per token",
    "request_ms": "Whole request",
}


def print_table(levels: list[dict[str, Any]]) -> None:
    table = Table("Concurrency", box=None)
    for level in levels:
        table.add_column(str(level["concurrency"]), justify="right")
    table.add_row("Completed / failed", *(f"{level['completed']} / {level['failed']}" for level in levels))
    table.add_row("Requests a second", *(f"{level['requests_per_second']:,.2f}" for level in levels))
    table.add_row("Output tokens a second", *(f"{level['output_tokens_per_second']:,.1f}" for level in levels))
    for key, label in _LATENCIES.items():
        for rank in levels[0][key]:
            values = [level[key][rank] for level in levels]
            table.add_row(f"{label}, {rank} (ms)", *("-" if value is None else f"{value:,.1f}" for value in values))
    Console().print(table)


def plot(levels: list[dict[str, Any]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    throughput, *latencies = figure.subplots(1, 3)
    labels = [str(level["concurrency"]) for level in levels]
    bars = throughput.bar(labels, [level["output_tokens_per_second"] for level in levels])
    throughput.bar_label(bars, fmt="{:,.0f}")
    throughput.margins(y=0.1)
    throughput.set(title="Throughput", xlabel="concurrent requests", ylabel="output tokens a second")
    for axes, key in zip(latencies, _LATENCIES, strict=False):
        for rank in levels[0][key]:
            axes.plot(labels, [level[key][rank] for level in levels], marker="o", label=rank)
        axes.set(title=_LATENCIES[key], xlabel="concurrent requests", ylabel="ms")
        axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
        axes.legend()
    figure.savefig(path)
