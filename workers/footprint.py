"""What one rank would hold, read and send, from a dry build of the model that needs no weights and no GPU."""

import math
from collections import Counter
from typing import Any, NamedTuple

import torch

from moeray.config import EngineConfig
from moeray.kernels.matrix import Matrix
from moeray.kernels.platform import Platform
from moeray.workers.layers.costs import Scan
from moeray.workers.layers.moe import MoE
from moeray.workers.startup import Startup


class Experts(NamedTuple):
    """A rank's part of the routed experts."""

    layers: int = 0
    total: int = 1  # in a layer, over all ranks
    top_k: int = 0
    bytes: int = 0  # in all of its layers, as is the next
    weights: int = 0
    inner: int = 0
    message_bytes: int = 0  # for a dispatched token, or 0 if tokens stay where they are
    code: str | None = None  # of packed weights


class Footprint(NamedTuple):
    context: int
    step_tokens: int
    step_sequences: int
    layers: int
    hidden: int
    vocab: int
    itemsize: int  # of activations
    is_fp8: bool
    weight_bytes: int
    host_bytes: int  # of further weights, in the host's memory
    dense_bytes: int  # that every step reads
    dense_weights: int  # that every token meets
    dense_inner: int
    query_width: int  # of a layer, on average
    token_bytes: int  # of KV, in all layers
    experts: Experts
    state_bytes: int  # of a sequence, in all layers
    scans: tuple[Scan, ...]
    page_size: int
    streams: int  # copies of the residual stream, under hyper-connections
    code: str | None  # of most of its dense weights, if they are packed

    def attention(self, count: int, length: int) -> tuple[float, float]:
        """The bytes that a sequence reads and the operations that it takes, for its last `count` tokens of `length`."""
        ordinary = 4 * self.query_width * self.layers
        read = operations = 0.0
        for size, stream, chunk, most, ratio in self.scans or [Scan(self.token_bytes, ordinary, ordinary)]:
            read += size * min(length / ratio, count * most)
            operations += (stream if count == 1 else chunk) * count * min((length - (count - 1) / 2) / ratio, most)
        return read, operations


class _Absent(NamedTuple):
    """A group whose other ranks do not exist: a dry build asks only for its place."""

    rank: int
    size: int

    def subgroup(self, members: tuple[int, ...]) -> "_Absent":
        return _Absent(members.index(self.rank), len(members))


def footprint_of(config: EngineConfig, rank: int, capability: int) -> Footprint:
    """Raises the `StartupError` that this rank would, on a GPU of that compute capability."""
    world: Any = _Absent(rank, config.ranks)
    startup = Startup(config, Platform(torch.device("cuda"), "GPU", True, capability=capability), world)
    model, shard = startup.dry_build()
    costs, experts, layers = shard.costs, _experts_of(model.mixtures), len(model.layers) // 2
    return Footprint(
        context=startup.max_model_len,
        step_tokens=startup.max_tokens,
        step_sequences=startup.max_sequences,
        layers=layers,
        hidden=startup.model_config.hidden_size,
        vocab=model.vocab_size,
        itemsize=startup.dtype.itemsize,
        is_fp8=any(matrix.fp8_group for matrix in shard.weights.quantized),
        weight_bytes=shard.weights.size,
        host_bytes=costs.host_bytes,
        dense_bytes=costs.weight_bytes - experts.bytes + model.head.values.nbytes,
        dense_weights=costs.weights - experts.weights,
        dense_inner=costs.dense_inner,
        query_width=costs.query_width // layers,
        token_bytes=shard.kv.page_bytes // shard.kv.page_size,
        experts=experts,
        state_bytes=shard.kv.state_bytes,
        scans=tuple(costs.scans),
        page_size=shard.kv.page_size,
        streams=costs.residual_copies,
        code=_commonest_code([matrix for matrix in shard.weights.quantized if matrix.shape[0] == 1]),
    )


def _commonest_code(matrices: list[Matrix]) -> str | None:
    weights = Counter[str | None]()
    for matrix in matrices:
        weights[matrix.code] += math.prod(matrix.shape)
    return max(weights, key=weights.__getitem__, default=None)


def _experts_of(mixtures: list[MoE]) -> Experts:
    if not mixtures:
        return Experts()
    stacks, first = [stack for layer in mixtures for stack in (layer.gate_up, layer.down)], mixtures[0]
    return Experts(
        layers=len(mixtures),
        total=first.slots.experts + first.always.experts,
        top_k=first.top_k + first.always.experts,
        bytes=sum(tensor.nbytes for stack in stacks for tensor in stack.tensors),
        weights=sum(math.prod(stack.shape) for stack in stacks),
        inner=first.down.shape[-1],
        message_bytes=first.format.size if first.dispatches else 0,
        code=first.down.code,
    )
