"""Attention over a sliding window and some compressed entries. All heads share one vector, both key and value."""

from typing import Protocol

import torch
from torch import Tensor

from moeray.kernels.linear import linear
from moeray.kernels.recent import Recent, remember
from moeray.kernels.rounding import Rounding
from moeray.kernels.sparse_attention import Visible, Window, attend_picked
from moeray.kernels.turning import Turn, rotate, turn
from moeray.workers.batch import Batch
from moeray.workers.layers.costs import Scan
from moeray.workers.layers.shard import Shard
from moeray.workers.layers.v4.compressed import Entries, normed
from moeray.workers.layers.v4.config import Config
from moeray.workers.layers.v4.ring import Ring
from moeray.workers.weights import Piece

PACE, FEWEST_HEADS = 0.6, 54  # of a large product's; with fewer heads than that, the time goes to fetching keys


class Reach(Protocol):
    """What a layer reads beyond its window."""

    entries: Entries
    most_entries: float  # for a token

    def write(self, x: Tensor, batch: Batch) -> list[Entries]:
        """Adds the step's groups to the caches that are this layer's own, and returns those."""

    def picks(self, x: Tensor, latent: Tensor, batch: Batch) -> Tensor | Visible: ...


class WindowAttention:
    """Ranks share out the groups of heads in which the output is projected. Each has the whole cache."""

    def __init__(
        self, shard: Shard, name: str, config: Config, angles: Tensor, reach: Reach | None = None, *,
        head_norm: bool = False, rounding: Rounding | None = None,
    ) -> None:  # fmt: skip
        weights, hidden, width, rank = shard.weights, config.hidden_size, config.head_dim, config.q_lora_rank
        self.group, self.angles, self.reach, self.width, self.rank = shard.group, angles, reach, width, rank
        self.size, self.variant = config.sliding_window, getattr(reach, "variant", None)
        self.ring = Ring(shard, self.size, width, weights.dtype)
        self.latent_turn = normed(shard, f"{name}.q_norm", rank, config, Turn())
        self.key_turn = normed(shard, f"{name}.kv_norm", width, config, Turn(angles=angles, rounding=rounding))
        self.query_turn = Turn(config.rms_norm_eps, angles=angles) if head_norm else None

        groups, all_heads = shard.share(config.o_groups, "groups of attention heads"), config.num_attention_heads
        each, low_rank = all_heads // config.o_groups, config.o_groups * config.o_lora_rank
        heads, channels, lows = (
            range(groups.start * size, groups.stop * size) for size in (each, each * width, config.o_lora_rank)
        )
        self.inputs = weights.matrix(
            [Piece.of(f"{name}.wq_a", (rank, hidden)), Piece.of(f"{name}.wkv", (width, hidden))]
        )
        self.queries = weights.matrix([Piece.of(f"{name}.wq_b", (all_heads * width, rank), channels)])
        self.sinks = weights.vectors([(f"{name}.attn_sink", all_heads, heads)], torch.float32)
        narrowing = weights.matrix([Piece.of(f"{name}.wo_a", (low_rank, each * width), lows)], quantizable=False)
        self.by_group = narrowing.values.unflatten(0, (len(groups), -1))
        self.out = weights.matrix([Piece.of(f"{name}.wo_b", (hidden, low_rank), columns=lows)])

        shard.costs.query_width += len(channels)
        operations = 4 * max(len(heads), FEWEST_HEADS) * width / PACE
        costs = width * weights.dtype.itemsize, operations, operations
        shard.costs.scans.append(Scan(*costs, self.size))
        if reach:
            shard.costs.scans.append(Scan(*costs, reach.most_entries, reach.entries.ratio))

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        latent, recent = self.project(x, batch)
        if self.reach:
            self.reach.write(x, batch)
        out = self.attend(x, latent, Window(recent, self.size), batch)
        remember(*recent)
        return out

    def project(self, x: Tensor, batch: Batch) -> tuple[Tensor, Recent]:
        """The queries' latent, and the window's keys."""
        latent, keys = linear(x, self.inputs).split([self.rank, self.width], 1)
        recent = self.ring.behind(turn(keys, batch.positions, self.key_turn), batch)
        return turn(latent, batch.positions, self.latent_turn), recent

    def attend(self, x: Tensor, latent: Tensor, window: Window, batch: Batch) -> Tensor:
        queries, how = linear(latent, self.queries).unflatten(1, (-1, self.width)), self.query_turn
        queries = turn(queries, batch.positions, how) if how else rotate(queries, batch.positions, self.angles)
        entries = self.reach.entries.pages(batch).flatten(0, 1) if self.reach else None
        picks = self.reach.picks(x, latent, batch) if self.reach else None
        heads = attend_picked(queries, entries, picks, self.width**-0.5, window=window, sinks=self.sinks)
        grouped = rotate(heads, batch.positions, self.angles, -1).view(len(x), len(self.by_group), -1)
        low = x.new_empty(len(x), *self.by_group.shape[:2])
        torch.bmm(grouped.transpose(0, 1), self.by_group.mT, out=low.transpose(0, 1))
        return self.group.all_reduce(linear(low.flatten(1), self.out))
