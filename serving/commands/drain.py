"""`moeray drain`: lets a node's requests finish before the node stops, as in a pod's preStop hook."""

from typing import Annotated

import typer


def drain(
    seconds: Annotated[
        float | None, typer.Option(min=0, max=86_400, help="The longest wait; each server's drain time if not given.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Drain every router of the cluster.")] = False,
    ray_address: Annotated[str, typer.Option(help="The cluster, as HOST:PORT or auto.")] = "auto",
) -> None:
    """Take this node's routers and engines out of use, and wait until their requests have finished."""
    from moeray.cluster.draining import drain_node
    from moeray.cluster.ray_engine import ray_cluster

    with ray_cluster(ray_address, []):
        outcomes = drain_node(seconds, everything)
    if not outcomes:
        typer.echo("The cluster serves no model.")
    else:
        typer.echo("Drained." if all(outcomes) else "The time is up, and some requests may still be running.")
