"""DeepSeek-V3.2's attention: latent attention over the few tokens that a light indexer picks."""

import torch
from torch import Tensor

from moeray.kernels.by_head import by_head
from moeray.kernels.index_keys import turn_for_index
from moeray.kernels.indexer import pick
from moeray.kernels.linear import linear
from moeray.kernels.sparse_attention import attend_picked
from moeray.workers.batch import Batch
from moeray.workers.checkpoint import ModelConfig
from moeray.workers.feeds import Feed
from moeray.workers.layers.costs import Scan
from moeray.workers.layers.latent_attention import LatentAttention, kernel_width
from moeray.workers.layers.shard import Shard
from moeray.workers.weights import Piece

INDEXER_PACE = 0.5  # of a model's large products: 300 TFLOP/s on an H100, counting the time of the top-k


class IndexedAttention(LatentAttention):
    """Every rank has the whole indexer. Its keys are not rounded, so they need no Hadamard transform, and its scores
    go without their constant factor: neither would change the picks."""

    def __init__(self, shard: Shard, name: str, config: ModelConfig, angles: Tensor) -> None:
        self.picks = min(config.index_topk, shard.max_model_len)
        super().__init__(shard, name, config, angles)
        weights, name, hidden, heads = shard.weights, f"{name}.indexer", config.hidden_size, config.index_n_heads
        width = kernel_width(shard, config, "index_head_dim")
        self.index_query = weights.matrix([Piece.of(f"{name}.wq_b", (heads * width, config.q_lora_rank))])
        self.index_key = weights.matrix([Piece.of(f"{name}.wk", (width, hidden))])
        self.index_weights = weights.matrix([Piece.of(f"{name}.weights_proj", (heads, hidden))], quantizable=False)
        parts = [(f"{name}.k_norm.{part}", width, range(width)) for part in ("weight", "bias")]
        self.key_norm = weights.vectors(parts, torch.float32).view(2, width)
        self.caches.append(shard.kv.declare_pages((shard.kv.page_size, width), weights.dtype))
        shard.costs.scans.append(Scan(width * weights.dtype.itemsize, *[2 * heads * width / INDEXER_PACE] * 2))

    def _scan(self, shard: Shard) -> Scan:
        dense = super()._scan(shard)
        return dense._replace(chunk_operations=dense.operations, most_keys=self.picks)

    def _plans(self, shard: Shard, widths: tuple[int, ...]) -> list[Feed]:
        return []  # each token has keys of its own

    def _store(self, first: Tensor, x: Tensor, batch: Batch) -> list[Tensor]:
        keys = linear(x, self.index_key)[:, None]
        turn_for_index(keys, batch.positions, self.angles, batch.slots, self.caches[-1].data, self.key_norm)
        return [*super()._store(first, x, batch), linear(x, self.index_weights, dtype=torch.float32)]

    def attend(self, asks: list[Tensor], batch: Batch, pages: list[Tensor]) -> Tensor:
        (latent, weights), (entries, *scales, keys), own, rank = asks, pages, self.own, self.rank
        queries, normed = self._queries(latent, batch)
        probes = linear(normed, self.index_query).view(*weights.shape, -1)
        turn_for_index(probes, batch.positions, self.angles)
        picks = pick(probes, weights, keys, batch.page_table, batch.rows, batch.positions, self.picks)

        absorbed = queries.new_empty(*queries.shape[:2], entries.shape[2])
        absorbed[..., rank:] = queries[..., own:]
        by_head(queries[..., :own], self.up[:, :own].mT, absorbed[..., :rank])
        own_scales = scales[0].flatten(0, 1) if scales else None
        mixed = attend_picked(absorbed, entries.flatten(0, 1), picks, self.scale, rank, scales=own_scales)
        heads = by_head(mixed, self.up[:, own:], mixed.new_empty(*mixed.shape[:2], self.up.shape[1] - own))
        return self.group.all_reduce(linear(heads.flatten(1), self.out))
