"""The mixture-of-experts block. Experts are cut across ranks, or placed whole and reached by all-to-all."""

from collections.abc import Callable

import torch
from torch import Tensor

from moeray.kernels.experts import run_experts
from moeray.kernels.linear import norm_linear
from moeray.kernels.norm import Norm
from moeray.kernels.routing import route
from moeray.workers.batch import Batch
from moeray.workers.layers.dispatch import Dispatch
from moeray.workers.layers.mlp import feed_forward_pieces
from moeray.workers.layers.shard import Shard
from moeray.workers.weights import Piece

# How a checkpoint stores experts: from (expert, experts, hidden, inner, own channels) to its gate-up and down pieces.
Layout = Callable[[int, int, int, int, range], tuple[list[Piece], list[Piece]]]


def separate_experts(name: str, gate: str, up: str, down: str) -> Layout:
    """Three matrices for each expert."""

    def pieces(expert: int, experts: int, hidden: int, inner: int, own: range) -> tuple[list[Piece], list[Piece]]:
        prefix = f"{name}.{expert}."
        return feed_forward_pieces((prefix + gate, prefix + up, prefix + down), hidden, inner, own)

    return pieces


def stacked_experts(gate_up: str, down: str) -> Layout:
    """Two tensors for all experts, with each expert's gate above its up matrix."""

    def pieces(expert: int, experts: int, hidden: int, inner: int, own: range) -> tuple[list[Piece], list[Piece]]:
        halves = own, range(inner + own.start, inner + own.stop)
        return (
            [Piece(gate_up, (experts, 2 * inner, hidden), rows, range(hidden), (expert,)) for rows in halves],
            [Piece(down, (experts, hidden, inner), range(hidden), own, (expert,))],
        )

    return pieces


class MoE:
    def __init__(
        self, shard: Shard, router: str, layout: Layout, *, hidden: int, inner: int, experts: int, top_k: int,
        renormalize: bool = True,
    ) -> None:  # fmt: skip
        self.group, self.top_k, self.renormalize = shard.group, top_k, renormalize
        self.whole_experts = shard.expert_parallel and shard.group.size > 1
        own = shard.share(experts, "experts") if self.whole_experts else range(experts)
        channels = range(inner) if self.whole_experts else shard.share(inner, "expert channels")
        gate_ups, downs = zip(
            *(layout(expert, experts, hidden, inner, channels) for expert in range(experts)), strict=True
        )
        self.gate_up, self.down = shard.weights.stack(gate_ups, own), shard.weights.stack(downs, own)
        self.router = shard.weights.matrix([Piece.of(router, (experts, hidden))], quantizable=False)

    def __call__(self, branch: Tensor, residual: Tensor, norm: Norm, batch: Batch) -> tuple[Tensor, Tensor]:
        logits, x, residual = norm_linear(branch, residual, norm, self.router, dtype=torch.float32)
        experts, weights = route(logits, batch.positions, self.top_k, self.renormalize)
        if not self.whole_experts:
            return self.group.all_reduce(run_experts(x, experts, weights, self.gate_up, self.down)), residual
        dispatch = Dispatch(self.group, len(self.down.values), batch.fixed_shape)
        return dispatch.combine(run_experts(*dispatch.send(x, experts, weights), self.gate_up, self.down)), residual
