"""What an engine asks of the cluster, and where its ranks go. Plain arithmetic on Ray's resource counts."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from moeray.config import EngineConfig
from moeray.errors import StartupError

Resources = Mapping[str, float]

UNITS = 10_000  # Ray counts a resource in whole numbers of these parts, and rounds down


def uses_gpus(config: EngineConfig, cluster: Resources) -> bool:
    return config.device == "cuda" or (config.device == "auto" and cluster.get("GPU", 0) > 0)


def bundles(config: EngineConfig, cluster: Resources) -> list[dict[str, float]]:
    """One for each tensor-parallel group: a bundle is on one node, and the group's all-reduces need its fast links."""
    size = config.tensor_parallel_size
    bundle = {"GPU": group_gpus(size, config.gpus_per_rank)} if uses_gpus(config, cluster) else {"CPU": float(size)}
    return [bundle] * (config.ranks // size)


def group_gpus(ranks: int, share: float) -> float:
    """Ray gives out a part of one GPU, or whole ones."""
    if ranks * share > 1:
        return math.ceil(ranks / math.floor(1 / share))
    units = round(ranks * share * UNITS)
    while int(units / UNITS * UNITS) < units:  # Ray would take 0.57 for 0.5699, too little for three ranks of 0.19
        units += 1
    return units / UNITS


def rank_bundles(bundle_nodes: Sequence[str], group_size: int) -> list[int]:
    """Each rank's bundle. A node's ranks are neighbours, so a pipeline stage spans as few nodes as it can."""
    order = sorted(range(len(bundle_nodes)), key=lambda bundle: bundle_nodes.index(bundle_nodes[bundle]))
    return [bundle for bundle in order for _ in range(group_size)]


def shortage(wanted: Sequence[Resources], nodes: Collection[Resources], free: Resources) -> str:
    """Says what an engine that cannot be placed is waiting for."""
    [(resource, amount)] = wanted[0].items()
    largest = max((node.get(resource, 0) for node in nodes), default=0)
    total = sum(node.get(resource, 0) for node in nodes)
    need = f"{len(wanted)} x {amount:g} {resource}" + (", each on one node" if amount > 1 else "")
    found = f"{free.get(resource, 0):g} of the cluster's {total:g} are free"
    if 0 < largest < amount:
        found = f"the largest node has {largest:g}; lower --tensor-parallel-size, and cross nodes by data or pipeline"
    return f"Waiting for {need}: {found}"


def check_fits(engines: Sequence[EngineConfig], gpus: int) -> None:
    """Refuses what a machine with so many GPUs could never place. A cluster that may yet grow is waited for instead."""
    machine = {"GPU": gpus}
    engines = [config for config in engines if uses_gpus(config, machine)]
    if engines and not gpus:
        raise StartupError("--device cuda needs a GPU, and none is visible; check nvidia-smi, or use --device cpu")
    taken: list[float] = []  # of each GPU
    for amount in (bundle["GPU"] for config in engines for bundle in bundles(config, machine)):
        if shared := [index for index, part in enumerate(taken) if round(part + amount, 4) <= 1]:
            taken[shared[0]] += amount
        else:
            taken += [min(amount, 1)] * math.ceil(amount)
    if len(taken) > gpus:
        ranks = sum(config.ranks for config in engines)
        share = math.floor(100 / math.ceil(ranks / gpus)) / 100
        raise StartupError(
            f"{ranks} ranks need {len(taken)} GPUs, and this machine has {gpus}; lower the parallel sizes or the "
            f"engines, join a larger cluster with --ray-address, or test the sharding with --gpus-per-rank {share}"
        )


def threads_per_rank(rank_nodes: list[str], nodes: Mapping[str, Resources], engines: int = 1) -> list[int]:
    """Divides each node's cores among the ranks on it, taking the server's `engines` to be spread evenly."""
    sharing = Counter(rank_nodes)
    neighbours = math.ceil(engines * len(sharing) / len(nodes))
    return [max(1, int(nodes[node].get("CPU", 1)) // (sharing[node] * neighbours)) for node in rank_nodes]
