"""Picks the layout of a model that was given none, on the GPUs that the cluster has."""

import subprocess

from moeray.cluster.planning.gpus import GPUS, Cluster, Gpu
from moeray.cluster.planning.layouts import Planner
from moeray.config import EngineConfig
from moeray.errors import StartupError


def fitted(config: EngineConfig, engines: int) -> EngineConfig:
    """Call it when connected to Ray. With one GPU for each engine there is no choice, and it returns at once."""
    import ray

    nodes = {node["NodeID"]: int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"]}
    count, largest = sum(nodes.values()) // engines, max(nodes, key=nodes.__getitem__)
    if count < 2 or config.device == "cpu":
        return config
    task = ray.remote(num_cpus=0, label_selector={"ray.io/node-id": largest})(_fit_here)
    try:
        return ray.get(task.remote(config, count, nodes[largest]))
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None


def _fit_here(config: EngineConfig, count: int, each_node: int) -> EngineConfig:
    return Planner(config, Cluster(local_gpu(), count, each_node)).smallest().config


def local_gpu() -> Gpu:
    """This node's smallest. The driver is asked, as CUDA sees no GPU that Ray has not handed out."""
    query = ["nvidia-smi", "--query-gpu=name,memory.total,memory.reserved,compute_cap", "--format=csv,noheader,nounits"]
    try:
        lines = subprocess.run(query, capture_output=True, text=True, check=True).stdout.splitlines()
        return min(map(_read_gpu, lines), key=lambda gpu: gpu.gibibytes)
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        raise StartupError(
            f"cannot choose a layout, as nvidia-smi does not tell the GPUs' memory ({error}); "
            "give --tensor-parallel-size"
        ) from None


def _read_gpu(line: str) -> Gpu:
    name, total, reserved, capability = map(str.strip, line.rsplit(",", 3))
    like = next((gpu for gpu in GPUS if gpu.name in name.replace("-", " ").split()), Gpu(name, 0))
    usable = int(total) - (int(reserved) if reserved.isdigit() else 0)
    return like._replace(name=name, gibibytes=usable / 1024, capability=round(10 * float(capability)))
