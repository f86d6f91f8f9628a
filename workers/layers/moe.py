"""The mixture-of-experts block. Experts are cut across ranks, or placed whole and reached by all-to-all."""

from collections.abc import Callable

import torch
from torch import Tensor

from moeray.errors import StartupError
from moeray.kernels.dispatch import Format
from moeray.kernels.experts import run_experts
from moeray.kernels.linear import linear, norm_linear
from moeray.kernels.matrix import Matrix
from moeray.kernels.norm import Norm
from moeray.kernels.routing import SOFTMAX, Always, Scoring, route
from moeray.workers.batch import Batch
from moeray.workers.layers.dispatch import Dispatch
from moeray.workers.layers.mlp import feed_forward_pieces
from moeray.workers.layers.shard import Shard
from moeray.workers.layers.shared_expert import SharedExpert
from moeray.workers.layers.slots import Slots
from moeray.workers.weights import Piece

GATE_ROWS = 8  # copies of a shared expert's gate under the router: cuBLAS wants a multiple of 8 rows

# How a checkpoint stores experts: from (expert, experts, hidden, inner, own channels) to its gate-up and down pieces.
Layout = Callable[[int, int, int, int, range], tuple[list[Piece], list[Piece]]]


def separate_experts(name: str, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj") -> Layout:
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
    """`given` names each token's experts, where the router only weighs them. `limit` clamps their activation."""

    def __init__(
        self, shard: Shard, router: str, layout: Layout, *, hidden: int, inner: int, experts: int, top_k: int,
        renormalize: bool = True, shared: SharedExpert | None = None, scoring: Scoring = SOFTMAX,
        given: Callable[[Batch], Tensor] | None = None, limit: float = 0.0,
    ) -> None:  # fmt: skip
        _check_groups(scoring, experts, top_k)
        self.scoring, self.given, self.limit = scoring, given, limit
        self.mesh, self.top_k, self.renormalize = shard.mesh, top_k, renormalize
        self.dispatches, self.whole_experts = shard.dispatches, shard.config.enable_expert_parallel
        weights, stage, balancing = shard.weights, shard.mesh.stage, shard.config.balancing
        holder = (stage.rank, stage.size) if self.whole_experts else (0, 1)
        self.slots = Slots(experts, balancing.num_redundant_experts if balancing else 0, *holder, weights.device)
        channels = range(inner) if self.whole_experts else _own_channels(inner, shard)
        listed, own = (1, range(1)) if weights.one_expert_will_do else (experts, self.slots.own)
        routed = [layout(expert, experts, hidden, inner, channels) for expert in range(listed)]
        stays = not self.dispatches and not self.whole_experts
        always = shared.as_routed(inner, channels, routed[0]) if shared and stays else []
        self.shared = shared.stand_alone(limit) if shared and not always else None
        gate_rows = shared.gate_rows * GATE_ROWS if shared and always else []
        self.always = Always(len(always), len(gate_rows))
        own, room = range(own.start, own.stop + len(always)), self.slots.each + len(always)
        self.gate_up, self.down = (weights.stack(part, own, room) for part in zip(*routed, *always, strict=True))
        self.router = weights.matrix([Piece.of(router, (experts, hidden)), *gate_rows], quantizable=False)
        self.format = Format(hidden, top_k, weights.dtype, self.gate_up.fp8_group)
        self.ahead: Matrix | None = None  # the next layer's first matrix, which that layer puts here
        shard.mixtures.append(self)

    @property
    def variant(self) -> bool:
        return self.ahead is None

    def __call__(self, branch: Tensor, residual: Tensor, norm: Norm, batch: Batch) -> tuple[Tensor, Tensor]:
        logits, x, residual = norm_linear(branch, residual, norm, self.router, dtype=torch.float32)
        return self.forward(x, batch, logits), residual

    def forward(self, x: Tensor, batch: Batch, logits: Tensor | None = None) -> Tensor:
        """For an `x` that is already normed."""
        logits = linear(x, self.router, dtype=torch.float32) if logits is None else logits
        given = self.given(batch) if self.given else None
        experts, weights = route(
            logits, batch.positions, self.top_k, self.renormalize, self.scoring, given, self.always
        )
        if self.dispatches:
            return self._dispatch(x, experts, weights, batch)
        out = run_experts(x, experts, weights, self.gate_up, self.down, limit=self.limit, ahead=self.ahead)
        return self.mesh.tensor.all_reduce(out.add_(self.shared(x)) if self.shared else out)

    def _dispatch(self, x: Tensor, experts: Tensor, weights: Tensor, batch: Batch) -> Tensor:
        """The ranks of a group each see to a slice of its tokens. Cut experts need every token on every rank."""
        group = self.mesh.tensor
        size = -(-len(x) // group.size)
        own, rows = range(group.rank * size, (group.rank + 1) * size), x[group.rank * size :][:size]
        shared = self.shared.start(rows) if self.shared and len(rows) else None
        dispatch = Dispatch(self.mesh.stage, self.slots, self.format, own, batch.fixed_shape or not self.whole_experts)
        load = self.mesh.stage.size * size * self.top_k / self.slots.table.size
        arrived = dispatch.send(x, experts, weights)
        out = dispatch.combine(run_experts(*arrived, self.gate_up, self.down, load, limit=self.limit))
        if shared:
            out[: len(rows)].add_(shared())
        return group.all_gather(out).flatten(0, 1)[: len(x)]


def _check_groups(scoring: Scoring, experts: int, top_k: int) -> None:
    size, left = divmod(experts, scoring.groups)
    if left or scoring.top_groups * size < top_k:
        raise StartupError(
            f"{top_k} of {experts} experts cannot be chosen from {scoring.top_groups} of {scoring.groups} equal "
            "groups; check config.json and --hf-overrides"
        )


def _own_channels(inner: int, shard: Shard) -> range:
    stage = shard.mesh.stage
    size, left = divmod(inner, stage.size)
    if left:
        raise StartupError(
            f"{inner} expert channels do not divide over {stage.size} ranks; add --enable-expert-parallel"
        )
    if shard.kv.platform.uses_triton and size * shard.weights.dtype.itemsize % 16:  # the copy engine's alignment
        raise StartupError(
            f"a rank's {size} expert channels do not fill a multiple of 16 bytes, which the kernels need; "
            "use fewer ranks, or add --enable-expert-parallel"
        )
    return range(stage.rank * size, (stage.rank + 1) * size)
