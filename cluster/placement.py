"""What each rank asks of the cluster. Plain arithmetic on Ray's resource counts."""

import math
from collections import Counter
from collections.abc import Mapping

from moeray.config import EngineConfig
from moeray.errors import StartupError

Resources = Mapping[str, float]


def uses_gpus(config: EngineConfig, cluster: Resources) -> bool:
    return config.device == "cuda" or (config.device == "auto" and cluster.get("GPU", 0) > 0)


def rank_bundle(config: EngineConfig, cluster: Resources) -> dict[str, float]:
    """A rank's share: its GPU, or a core, or a part of one where there are more ranks than cores."""
    if uses_gpus(config, cluster):
        return {"GPU": config.gpus_per_rank}
    return {"CPU": min(1.0, math.floor(100 * cluster.get("CPU", 0) / config.ranks) / 100) or 1.0}


def check_fits(config: EngineConfig, machine: Resources) -> None:
    """Refuses what one machine could never place. A cluster that may yet grow is waited for instead."""
    if not uses_gpus(config, machine):
        return
    found = int(machine.get("GPU", 0))
    needed = math.ceil(config.ranks / math.floor(1 / config.gpus_per_rank))
    if not found:
        raise StartupError("--device cuda needs a GPU, and none is visible; check nvidia-smi, or use --device cpu")
    if needed > found:
        share = math.floor(100 / math.ceil(config.ranks / found)) / 100
        raise StartupError(
            f"{config.ranks} ranks need {needed} GPUs, and this machine has {found}; lower --tensor-parallel-size, "
            f"join a larger cluster with --ray-address, or test the sharding with --gpus-per-rank {share}"
        )


def threads_per_rank(rank_nodes: list[str], node_cores: Resources) -> list[int]:
    """Divides each node's cores among the ranks on it."""
    sharing = Counter(rank_nodes)
    return [max(1, int(node_cores[node]) // sharing[node]) for node in rank_nodes]
