"""Asks every supervisor of a cluster to take a node out of use."""

import ray
from ray.exceptions import RayError

from moeray.cluster.ray_engine import find_supervisors
from moeray.cluster.supervisor import EVERY_NODE

ANSWER_SECONDS = 10  # beyond the drain's own time


def drain_node(seconds: float | None, everything: bool) -> list[bool]:
    """This node, or every router. For each model, whether its sequences there ended in time."""
    node = EVERY_NODE if everything else ray.get_runtime_context().get_node_id()
    calls = [supervisor.drain.remote(node, seconds) for supervisor in find_supervisors()]
    if calls:
        ray.wait(calls, num_returns=len(calls), timeout=None if seconds is None else seconds + ANSWER_SECONDS)
    return [has_ended(call) for call in calls]


def has_ended(call: ray.ObjectRef) -> bool:
    try:
        return ray.get(call, timeout=0)
    except RayError:
        return False
