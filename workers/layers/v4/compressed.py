"""Compressed caches, with one entry for each few tokens, and the indexers that pick among their entries."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from moeray.kernels.attention_plan import PlanSize
from moeray.kernels.indexer import pick
from moeray.kernels.linear import linear
from moeray.kernels.pooling import pool
from moeray.kernels.recent import remember
from moeray.kernels.sparse_attention import Visible
from moeray.kernels.turning import Turn, turn, turn_into
from moeray.workers.batch import Batch
from moeray.workers.feeds import Feed
from moeray.workers.layers.costs import Scan
from moeray.workers.layers.indexed_attention import INDEXER_PACE
from moeray.workers.layers.shard import Shard
from moeray.workers.layers.v4.config import Config
from moeray.workers.layers.v4.ring import Ring
from moeray.workers.rows import Work
from moeray.workers.weights import Piece


class Notes:
    """What a layer leaves for those above it, within one step."""

    picks: Tensor
    candidates: Tensor  # a page table for each token, and the place of its newest entry in it
    lasts: Tensor

    def __init__(self) -> None:
        self.lent: dict[Entries, Tensor] = {}  # another group's pages, for the tokens that it lent


class NotesFeed(Feed):
    def arrays(self, work: Work, size: PlanSize) -> Sequence[np.ndarray]:
        return ()

    def read(self, tensors: Iterator[Tensor]) -> Notes:
        return Notes()


NOTES = NotesFeed()


def normed(shard: Shard, name: str, width: int, config: Config, then: Turn) -> Turn:
    """`then`, after the norm called `name`."""
    return then._replace(eps=config.rms_norm_eps, gains=shard.weights.gains([f"{name}.weight"], width))


class Compressor:
    """Gives each token that ends a group of `ratio` the group's row. Unfinished groups wait in a ring."""

    def __init__(
        self, shard: Shard, name: str, hidden: int, width: int, ratio: int, overlaps: bool = False, biased: bool = False
    ) -> None:
        self.width, self.ratio, groups, weights = width, ratio, 1 + overlaps, shard.weights
        parts, channels = ["wkv", "wgate"] if ratio > 1 else ["wkv"], groups * width
        self.matrix = weights.matrix([Piece.of(f"{name}.{part}", (channels, hidden)) for part in parts], False)
        self.ring = Ring(shard, groups * ratio, 2 * channels, torch.float32) if ratio > 1 else None
        self.biases = weights.whole(f"{name}.ape", ratio, channels, dtype=torch.float32) if biased else None

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        if self.ring is None:
            return linear(x, self.matrix)
        recent = self.ring.behind(linear(x, self.matrix, dtype=torch.float32), batch)
        rows = pool(x.new_empty(len(x), self.width), recent, self.biases, self.ratio)
        remember(*recent)
        return rows


class Entries:
    """A group's entry lies in the page of its tokens, so a cached prefix brings its entries along."""

    def __init__(self, shard: Shard, width: int, ratio: int, how: Turn) -> None:
        self.ratio, self.per_page, self.how = ratio, shard.kv.page_size // ratio, how
        self.cache = shard.kv.declare_pages((self.per_page, width), shard.weights.dtype)
        shard.feed(NOTES)

    def pages(self, batch: Batch) -> Tensor:
        return batch.fed[NOTES].lent.get(self, self.cache.data)

    def store(self, rows: Tensor, batch: Batch) -> None:
        turn_into(rows, batch.positions, self.how, self.cache.data.flatten(0, 1), batch.slots, self.ratio)

    def visible(self, batch: Batch) -> Visible:
        return Visible(batch.page_table, batch.rows, batch.positions, self.ratio, self.per_page)


class Indexer:
    """Every rank has all of its heads, so that scores need no exchange."""

    def __init__(
        self, shard: Shard, name: str, config: Config, keys: Entries, how: Turn, among: float = math.inf
    ) -> None:
        self.keys, self.how, self.heads, self.top_k = keys, how, config.index_n_heads, config.index_topk
        shape = self.heads * config.index_head_dim, config.q_lora_rank
        self.queries = shard.weights.matrix([Piece.of(f"{name}.wq_b", shape)])
        self.weigher = shard.weights.matrix([Piece.of(f"{name}.weights_proj", (self.heads, config.hidden_size))], False)
        operations = 2 * shape[0] / INDEXER_PACE
        shard.costs.scans.append(Scan(keys.cache.size // keys.per_page, operations, operations, among, keys.ratio))

    def ask(self, x: Tensor, latent: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Its heads' queries and weights. The model also scales the weights by a constant, which changes no choice."""
        queries = turn(linear(latent, self.queries).unflatten(1, (self.heads, -1)), batch.positions, self.how)
        return queries, linear(x, self.weigher, dtype=torch.float32)

    def __call__(self, x: Tensor, latent: Tensor, batch: Batch, refine: Callable[..., None] | None = None) -> Tensor:
        """The slots of each token's best entries."""
        where = self.keys.pages(batch), batch.page_table, batch.rows, batch.positions
        return pick(*self.ask(x, latent, batch), *where, self.top_k, self.keys.ratio, refine)
