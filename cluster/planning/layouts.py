"""Lists the ways to lay a model over some GPUs, and picks one."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace

from moeray.cluster.planning.estimates import Load, kv_tokens, step_seconds, traffic
from moeray.cluster.planning.gpus import GIB, Cluster
from moeray.cluster.worker_class import footprints
from moeray.config import EngineConfig
from moeray.errors import StartupError

ONE_RANK: dict[str, Any] = {
    "tensor_parallel_size": 1, "data_parallel_size": 1, "pipeline_parallel_size": 1, "enable_expert_parallel": False,
}  # fmt: skip
USEFUL_CONTEXT = 32_768  # unless --max-model-len asks for another, or the model's is shorter
# The benchmarks' steps. A decode's length is its mean over the run.
DECODE_1, DECODE_32, PREFILL_8K = Load(1, 1, 1168), Load(32, 1, 1168), Load(1, 8192, 8192)


class Speeds(NamedTuple):
    """Tokens a second, over the whole engine."""

    decode_1: float
    decode_32: float  # with that many requests in each group
    prefill_8k: float


class Layout(NamedTuple):
    config: EngineConfig
    has_experts: bool
    weight_bytes: int  # of the fullest rank
    host_bytes: int  # that a rank keeps in its host's memory
    kv_tokens: int  # over all groups
    context: int
    holds_context: bool  # a useful one
    sent_bytes: float  # by a rank, in a step of `decode_32`
    speeds: Speeds | None


def shardings(config: EngineConfig, gpus: int, each_node: int, has_experts: bool) -> Iterator[EngineConfig]:
    """Stages are for crossing nodes, or for sizes that nothing else divides. Groups are for sharing experts."""
    for tensor in (size for size in range(min(gpus, each_node), 0, -1) if gpus % size == 0):
        rest, nodes = gpus // tensor, -(-gpus // each_node)
        sizes = {(rest, 1), (max(rest // nodes, 1), min(nodes, rest))} if has_experts else set()
        if not has_experts or rest <= 3:
            sizes.add((1, rest))
        for data, stages in sorted((size for size in sizes if size[0] * size[1] == rest), reverse=True):
            for whole in (False, True) if has_experts and tensor > 1 and data == 1 else (data > 1,):
                with contextlib.suppress(ValueError):  # the other flags rule it out, as drafts do stages
                    yield replace(
                        config, tensor_parallel_size=tensor, data_parallel_size=data, pipeline_parallel_size=stages,
                        enable_expert_parallel=whole,
                    )  # fmt: skip


def lay_out(config: EngineConfig, cluster: Cluster) -> Layout:
    """Raises `StartupError` if the model does not divide or fit so."""
    if not cluster.engines(config):
        raise StartupError(
            f"tensor-parallel groups of {config.tensor_parallel_size} do not fit nodes of {cluster.each_node} GPUs; "
            "lower --tensor-parallel-size and cross nodes by data or pipeline, or set --gpus-per-node"
        )
    ranks = footprints(config, cluster.gpu.capability)
    groups, stages = config.data_parallel_size, config.pipeline_parallel_size
    tokens, weight_bytes = min(kv_tokens(rank, config, cluster) for rank in ranks), max(r.weight_bytes for r in ranks)
    if tokens < (config.max_model_len or 1):
        raise StartupError(f"{weight_bytes / GIB:.1f} GiB of weights on a rank leave KV cache for {tokens:,} tokens")

    def speed(load: Load, busy_groups: int) -> float:
        """Each stage works on its own share of the sequences, and a sequence passes through them all."""
        share = load._replace(sequences=max(load.sequences / stages, 1))
        seconds = sum(step_seconds(rank, share, busy_groups, config, cluster) for rank in ranks) * stages / len(ranks)
        return load.tokens * busy_groups / seconds

    speeds = None
    if cluster.gpu.terabytes:
        speeds = Speeds(speed(DECODE_1, 1), speed(DECODE_32, groups), speed(PREFILL_8K, 1))
    context, sent = min(tokens, ranks[0].context), traffic(ranks[0], DECODE_32, config, cluster).bytes
    holds = context >= min(USEFUL_CONTEXT, ranks[0].context)
    has_experts, host_bytes = ranks[0].experts.layers > 0, max(rank.host_bytes for rank in ranks)
    return Layout(config, has_experts, weight_bytes, host_bytes, tokens * groups, context, holds, sent, speeds)


class Planner:
    def __init__(self, config: EngineConfig, cluster: Cluster) -> None:
        """Raises what no layout could mend, such as an unknown architecture."""
        self.config, self.cluster, self.refusal = config, cluster, ""
        self.has_experts = footprints(replace(config, **ONE_RANK), cluster.gpu.capability)[0].experts.layers > 0

    def layouts_on(self, gpus: int) -> list[Layout]:
        """Those that fit exactly so many, the best for one request first."""
        layouts, refusals = [], []
        for sharding in shardings(self.config, gpus, self.cluster.each_node, self.has_experts):
            try:
                layouts.append(lay_out(sharding, self.cluster))
            except StartupError as error:
                refusals.append(str(error).partition(";")[0])
        self.refusal = refusals[0] if refusals else ""
        return sorted(layouts, key=lambda each: (not each.holds_context, -each.speeds.decode_1 if each.speeds else 0))

    def smallest(self) -> Layout:
        """The best one on the fewest GPUs that hold a useful context, or else the one with the longest."""
        count, cramped = self.cluster.gpus, []
        for gpus in sorted({count, *(1 << power for power in range(count.bit_length()))}):
            for best in self.layouts_on(gpus)[:1]:
                if best.holds_context:
                    return best
                cramped.append(best)
        if not cramped:
            raise StartupError(
                f"the model does not fit {count} x {self.cluster.gpu.name}: {self.refusal}; use more GPUs, a lower "
                "--max-model-len, or a quantised checkpoint"
            )
        return max(cramped, key=lambda layout: layout.context)


def flags_of(config: EngineConfig) -> list[str]:
    """Those that name its layout."""
    sizes = [(name, getattr(config, name)) for name in ONE_RANK if name.endswith("size")]
    flags = [word for name, size in sizes if size > 1 for word in (f"--{name.replace('_', '-')}", str(size))]
    return flags + ["--enable-expert-parallel"] * config.enable_expert_parallel
