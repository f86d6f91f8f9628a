"""`moeray doctor`: checks a cluster before it serves."""

import asyncio
import contextlib
import io
import sys
from typing import Annotated, Literal

import msgspec
import typer

from moeray.cluster.doctor.finding import Finding
from moeray.config import EngineConfig
from moeray.errors import StartupError
from moeray.serving.commands.engine_flags import ENGINE_FLAGS, Flag

SHARE = ENGINE_FLAGS["gpus_per_rank"]
SECONDS = Flag("Seconds that one part of a check may take before it counts as hung.", above=0, at_most=86_400)


def doctor(
    ranks: Annotated[
        int | None, typer.Option(min=1, help="Ranks to test; all GPUs, or 2 on CPUs, if not given.")
    ] = None,
    ray_address: Annotated[str | None, typer.Option(help="A cluster to join, as HOST:PORT or auto.")] = None,
    device: Annotated[Literal["auto", "cuda", "cpu"], typer.Option(help=ENGINE_FLAGS["device"].help)] = "auto",
    gpus_per_rank: Annotated[float, typer.Option(help=SHARE.help, callback=SHARE.check)] = 1.0,
    timeout: Annotated[float, typer.Option(help=SECONDS.help, callback=SECONDS.check)] = 120,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object at the end.")] = False,
) -> None:
    """Check each node's software, time the collectives, and compare a tiny sharded model with one rank."""
    from moeray.cluster.ray_engine import ray_cluster

    findings: list[Finding] = []
    out = sys.stdout

    def show(finding: Finding) -> None:
        findings.append(finding)
        line = f"{finding.status:<5} {finding.check:<18} {finding.message}".replace("\n", "\n" + " " * 25)
        typer.echo(line, sys.stderr if as_json else out)

    config = EngineConfig(model="", device=device, gpus_per_rank=gpus_per_rank, data_parallel_size=ranks or 1)
    try:
        # Ray prints on stdout what actors do, and reports the ranks as crashed when they are ended.
        with contextlib.redirect_stdout(io.StringIO()), ray_cluster(ray_address, [config]):
            from moeray.cluster.doctor.checkup import Checkup

            asyncio.run(Checkup(config, ranks, timeout, show).run())
    except StartupError as error:
        show(Finding("fail", "cluster", str(error)))
    failures, warnings = (sum(finding.status == status for finding in findings) for status in ("fail", "warn"))
    report = msgspec.json.encode({"ok": not failures, "checks": findings}).decode()
    typer.echo(report if as_json else f"\nFailures: {failures}. Warnings: {warnings}.")
    raise typer.Exit(1 if failures else 0)
