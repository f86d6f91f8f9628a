"""DeepSeek V4: each layer has a window, and most have a compressed cache of their own."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from moeray.errors import StartupError
from moeray.kernels.sparse_attention import Visible
from moeray.kernels.turning import Turn
from moeray.workers.batch import Batch
from moeray.workers.layers.shard import Shard
from moeray.workers.layers.v4.attention import WindowAttention
from moeray.workers.layers.v4.compressed import Compressor, Entries, Indexer, normed
from moeray.workers.layers.v4.config import Config
from moeray.workers.layers.v4.lending import lendable
from moeray.workers.layers.v4.stack import Connected, HyperDecoder, connected, experts_of, mixer_of
from moeray.workers.models.family import Family

INDEXED_RATIO = 4  # its groups overlap, and an indexer picks among them; at other ratios a token reads every entry


def build(shard: Shard, config: Config) -> HyperDecoder:
    shard.weights.elsewhere += ("mtp.",)

    def block(name: str, index: int, angles: Tensor) -> list[Connected]:
        ratio = config.compress_ratios[index]
        reach = OwnReach(shard, f"{name}.attn", config, ratio, angles) if ratio else None
        attention = WindowAttention(shard, f"{name}.attn", config, angles, reach, head_norm=True)
        given = _by_token(shard, f"{name}.ffn.gate.tid2eid", config) if index < config.num_hash_layers else None
        experts = experts_of(shard, f"{name}.ffn", config, config.n_routed_experts, config.num_experts_per_tok, given)
        return connected(shard, name, config, lendable(shard, attention), experts, is_late=False)

    return HyperDecoder(shard, config, block, mixer_of(shard, "hc_head", config, only_reads=True))


class OwnReach:
    def __init__(self, shard: Shard, name: str, config: Config, ratio: int, angles: Tensor) -> None:
        self.variant, self.indexer, rotation = ratio, None, Turn(angles=angles)
        self.most_entries = config.index_topk if ratio == INDEXED_RATIO else math.inf
        self.caches: list[tuple[Compressor, Entries]] = []

        def cache(name: str, width: int) -> Entries:
            compressor = Compressor(shard, name, config.hidden_size, width, ratio, ratio == INDEXED_RATIO, biased=True)
            entries = Entries(shard, width, ratio, normed(shard, f"{name}.norm", width, config, rotation))
            self.caches.append((compressor, entries))
            return entries

        self.entries = cache(f"{name}.compressor", config.head_dim)
        if ratio == INDEXED_RATIO:
            keys = cache(f"{name}.indexer.compressor", config.index_head_dim)
            self.indexer = Indexer(shard, f"{name}.indexer", config, keys, rotation)

    def write(self, x: Tensor, batch: Batch) -> list[Entries]:
        for compressor, entries in self.caches:
            entries.store(compressor(x, batch), batch)
        return [entries for _, entries in self.caches]

    def picks(self, x: Tensor, latent: Tensor, batch: Batch) -> Tensor | Visible:
        return self.indexer(x, latent, batch) if self.indexer else self.entries.visible(batch)


def _by_token(shard: Shard, name: str, config: Config) -> Callable[[Batch], Tensor]:
    """Hash routing: a table gives each token's experts."""
    weights, vocabulary, experts = shard.weights, config.vocab_size, config.n_routed_experts
    table = weights.whole(name, vocabulary, config.num_experts_per_tok, dtype=torch.int32)

    def settle() -> None:
        if weights.stored is None:
            merits = torch.rand(vocabulary, experts, generator=torch.Generator().manual_seed(0))
            table.copy_(merits.topk(table.shape[1]).indices)
        if table.min() < 0 or table.max() >= experts:
            raise StartupError(f"{name} names experts beyond the {experts} of config.json; download the model again")

    weights.afterwards.append(settle)
    return lambda batch: table.index_select(0, batch.token_ids())


FAMILY = Family(build, parse=Config.parse, least_page_size=Config.least_page_size)
