"""`moeray plan`: the layouts of a model that fit some GPUs, from its config alone."""

import json
import shlex
from typing import Annotated, Any

import msgspec
import typer

from moeray.cluster.planning.gpus import GIB, Cluster, read_gpus
from moeray.cluster.planning.layouts import ONE_RANK, Layout, Planner, flags_of, lay_out
from moeray.config import EngineConfig
from moeray.errors import StartupError
from moeray.serving.commands.engine_flags import engine_flags

COLUMNS = ["TP", "DP", "PP", "Experts", "Weights", "KV tokens", "Sent", "decode_1", "decode_32", "prefill_8k"]
FIGURES = ["weight_bytes", "host_bytes", "kv_tokens", "context", "sent_bytes"]  # of a `Layout`, for --json
LEGEND = """\
A row is one engine. Weights are those of one GPU, and Sent is what one GPU sends in a step of decode_32. Speeds are
tokens a second: of one request, of 32 in each data-parallel group, and of a prompt of 8,192 tokens.
KV tokens and speeds are estimates. They were checked on one H100, and on no other GPU and no layout of several."""


@engine_flags
def plan(
    model: Annotated[str, typer.Argument(help="A Hub id, or a folder with config.json.")],
    engine_options: dict[str, Any],
    gpus: Annotated[str, typer.Option(help="As in 16xH100, or for a kind that is not listed, 2x48GiB.")],
    gpus_per_node: Annotated[int, typer.Option(min=1, help="A tensor-parallel group stays on one node.")] = 8,
    network_gbps: Annotated[float, typer.Option(min=0.1, help="Gigabits a second between nodes, for each GPU.")] = 400,
    as_json: Annotated[bool, typer.Option("--json", help="Print the layouts as JSON.")] = False,
) -> None:
    """Show how a model fits on some GPUs, how fast it should be, and the command that serves it."""
    config = EngineConfig(model=model, **engine_options)
    cluster = Cluster(*read_gpus(gpus), gpus_per_node, network_gbps)
    if config.device == "cpu" or config.gpus_per_rank < 1:
        raise StartupError("a plan gives each rank a whole GPU; leave out --device cpu and --gpus-per-rank")
    if config.ranks > cluster.gpus:
        raise StartupError(f"{config.ranks} ranks need more than --gpus {gpus}; lower the parallel sizes")
    if config.ranks > 1:
        layouts = [lay_out(config, cluster)]
    else:
        planner = Planner(config, cluster)
        smallest = planner.smallest()
        layouts = [smallest, *(each for each in planner.layouts_on(cluster.gpus) if each != smallest)]
    if as_json:
        typer.echo(json.dumps([as_fields(layout, cluster) for layout in layouts], indent=2))
        return
    rows = [COLUMNS, *map(as_row, layouts)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for number, row in zip(["", *range(1, len(rows))], rows, strict=True):
        typer.echo(f"{number:>2}  " + "  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)))
    typer.echo(f"\n{LEGEND}\n")
    for number, layout in enumerate(layouts, 1):
        typer.echo(f"{number:>2}  {command_for(layout, cluster)}")


def as_row(layout: Layout) -> list[str]:
    config = layout.config
    on_host = f" + {layout.host_bytes / GIB:.1f} on its host" if layout.host_bytes else ""
    return [
        *map(str, (config.tensor_parallel_size, config.data_parallel_size, config.pipeline_parallel_size)),
        "whole"
        if config.enable_expert_parallel
        else "cut"
        if layout.has_experts and config.tensor_parallel_size > 1
        else "",
        f"{layout.weight_bytes / GIB:.1f} GiB{on_host}",
        f"{layout.kv_tokens:,}",
        f"{layout.sent_bytes / 1e6:.1f} MB",
        *([f"{float(f'{speed:.2g}'):,.0f}" for speed in layout.speeds] if layout.speeds else ["?"] * 3),
    ]


def as_fields(layout: Layout, cluster: Cluster) -> dict[str, Any]:
    return {
        **{name: getattr(layout.config, name) for name in ONE_RANK},
        **{name: getattr(layout, name) for name in FIGURES},
        "estimated_tokens_a_second": layout.speeds._asdict() if layout.speeds else None,
        "command": command_for(layout, cluster),
    }


def command_for(layout: Layout, cluster: Cluster) -> str:
    """It uses all the GPUs that whole engines can."""
    config = layout.config
    words = ["moeray", "serve", config.model, *flags_of(config)]
    for field in msgspec.structs.fields(config):
        value, flag = getattr(config, field.name), field.name.replace("_", "-")
        if field.required or field.name in ONE_RANK or value in (field.default, {}):
            continue
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            words += [f"--{flag}", json.dumps(value) if isinstance(value, dict) else str(value)]
    if (engines := cluster.engines(config)) > 1:
        words += ["--num-engines", str(engines)]
    return shlex.join(words + ["--ray-address", "auto"] * (cluster.gpus > cluster.each_node))
