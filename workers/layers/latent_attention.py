"""Multi-head latent attention (MLA), cut across ranks by head. Every rank keeps the whole cache."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from moeray.errors import StartupError
from moeray.kernels.attention_plan import PlanSize
from moeray.kernels.kv_quantize import SCALE_DTYPE
from moeray.kernels.latent_attention import attend_latents
from moeray.kernels.latent_plan import HOPPER_WIDTHS, Expansion, LatentGeometry, plan_expansion
from moeray.kernels.latent_store import Latents, turn_and_store
from moeray.kernels.linear import linear, norm_linear
from moeray.kernels.norm import Norm
from moeray.workers.batch import Batch
from moeray.workers.checkpoint import ModelConfig
from moeray.workers.feeds import Feed
from moeray.workers.kv import PagedKV
from moeray.workers.layers.attention import AttentionFeed, narrow_dtype
from moeray.workers.layers.costs import Scan
from moeray.workers.layers.shard import Shard
from moeray.workers.rows import Work
from moeray.workers.weights import Piece

ABSORBED_PACE = 0.7  # of a model's large products: 420 TFLOP/s on an H100, with 128 heads
LATENT_EPS = 1e-6  # the latents' norms do not follow the config


@dataclass(frozen=True)
class ExpansionFeed(Feed):
    kv: PagedKV

    def arrays(self, work: Work, size: PlanSize) -> Sequence[np.ndarray]:
        (rows, pages), chunk = self.kv.host_table.shape, ~work.is_stream
        longest = pages * self.kv.page_size
        return plan_expansion(work.rows[chunk], work.counts[chunk], work.lengths[chunk], size, rows, longest)

    def read(self, tensors: Iterator[Tensor]) -> Expansion:
        return Expansion(*itertools.islice(tensors, len(Expansion._fields)))


class LatentAttention:
    """It works in two halves, which a drafter and `ContextParallel` call apart: `store`, and then `attend`."""

    def __init__(self, shard: Shard, name: str, config: ModelConfig, angles: Tensor) -> None:
        rank, rotary, own, value = widths = _widths(shard, config)
        weights, kv, hidden, all_heads = shard.weights, shard.kv, config.hidden_size, config.num_attention_heads
        heads = shard.share(all_heads, "attention heads")
        self.group, self.angles, self.heads, self.own, self.rank = shard.group, angles, len(heads), own, rank
        self.scale = (own + rotary) ** -0.5 * _yarn_gain(config.rope_parameters) ** 2
        self.query_width = len(heads) * (own + rotary + value) // 2  # of ordinary attention that multiplies as much

        def by_head(part: str, width: int, columns: int) -> Piece:
            own_rows = range(heads.start * width, heads.stop * width)
            return Piece.of(f"{name}.{part}", (all_heads * width, columns), own_rows)

        entry = Piece.of(f"{name}.kv_a_proj_with_mqa", (rank + rotary, hidden))
        self.has_query_latent = bool(query_rank := config.q_lora_rank)
        if query_rank:
            self.first = weights.matrix([Piece.of(f"{name}.q_a_proj", (query_rank, hidden))])
            self.query_norm = shard.norm(f"{name}.q_a_layernorm", query_rank, LATENT_EPS, branch_scale=0.0)
            self.query = weights.matrix([by_head("q_b_proj", own + rotary, query_rank)])
            self.entry = weights.matrix([entry])
        else:
            self.first = weights.matrix([by_head("q_proj", own + rotary, hidden), entry])
        self.norm = shard.norm(f"{name}.kv_a_layernorm", rank, LATENT_EPS)
        up = weights.matrix([by_head("kv_b_proj", own + value, rank)], quantizable=False)
        self.up = up.values.view(len(heads), own + value, rank)
        outputs = range(heads.start * value, heads.stop * value)
        self.out = weights.matrix([Piece.of(f"{name}.o_proj", (hidden, all_heads * value), columns=outputs)])

        stored = narrow_dtype(shard) or weights.dtype
        self.latents = [kv.declare_pages((kv.page_size, rank + rotary), stored)]
        if stored != weights.dtype:
            self.latents.append(kv.declare_pages((kv.page_size, 2), SCALE_DTYPE))
        self.caches = [*self.latents]  # all that `attend` reads
        shard.costs.scans.append(self._scan(shard))
        shard.costs.query_width += self.query_width
        self.feeds = [shard.feed(feed) for feed in self._plans(shard, widths)]

    def _scan(self, shard: Shard) -> Scan:
        absorbed = 2 * self.heads * (self.latents[0].shape[1] + self.rank) / ABSORBED_PACE
        return Scan(sum(cache.size for cache in self.latents) // shard.kv.page_size, absorbed, 4 * self.query_width)

    def _plans(self, shard: Shard, widths: tuple[int, ...]) -> list[Feed]:
        kv, dtype, platform = shard.kv, shard.weights.dtype, shard.kv.platform
        geometry = LatentGeometry.of(self.heads, sum(widths[:2]), kv.page_size, dtype)
        expands = platform.capability == 90 and widths == HOPPER_WIDTHS and dtype.itemsize == 2 and kv.page_size >= 64
        return [AttentionFeed(kv, geometry), *([ExpansionFeed(kv)] if expands and not platform.deterministic else [])]

    def __call__(self, branch: Tensor, residual: Tensor, norm: Norm, batch: Batch) -> tuple[Tensor, Tensor]:
        asks, residual = self.store(branch, residual, norm, batch)
        return self.attend(asks, batch, [cache.data for cache in self.caches]), residual

    def store(self, branch: Tensor, residual: Tensor, norm: Norm, batch: Batch) -> tuple[list[Tensor], Tensor]:
        """Writes the caches. Returns what `attend` needs, with a row for each token, and the residual stream."""
        first, x, residual = norm_linear(branch, residual, norm, self.first)
        return self._store(first, x, batch), residual

    def _store(self, first: Tensor, x: Tensor, batch: Batch) -> list[Tensor]:
        queries, cache = None, Latents(*(cache.data for cache in self.latents))
        if self.has_query_latent:
            fresh = linear(x, self.entry)
        else:
            first, fresh = first.tensor_split([-cache.values.shape[2]], dim=1)
            queries = first.unflatten(1, (self.heads, -1))
        turn_and_store(batch.positions, self.angles, queries, fresh, batch.slots, cache, self.norm)
        return [first]

    def attend(self, asks: list[Tensor], batch: Batch, pages: list[Tensor]) -> Tensor:
        """Reads `pages`, which stand for the data of `caches`."""
        queries = self._queries(asks[0], batch)[0] if self.has_query_latent else asks[0].unflatten(1, (self.heads, -1))
        plan, expansion, *_ = *(batch.fed[feed] for feed in self.feeds), None
        heads = attend_latents(
            queries,
            Latents(*pages),
            self.up,
            batch.page_table,
            batch.rows,
            batch.positions,
            plan,
            expansion,
            self.scale,
        )
        return self.group.all_reduce(linear(heads.flatten(1), self.out))

    def _queries(self, latent: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """The turned queries, and their latent once normed. That norm adds no branch: its scale for one is 0."""
        flat, normed, _ = norm_linear(latent, latent, self.query_norm, self.query)
        queries = flat.unflatten(1, (self.heads, -1))
        turn_and_store(batch.positions, self.angles, queries)
        return queries, normed


def _yarn_gain(rope: dict) -> float:
    if rope["rope_type"] == "default" or rope["factor"] <= 1:
        return 1.0
    return 1 + 0.1 * (rope.get("mscale_all_dim") or 0) * math.log(rope["factor"])


def _widths(shard: Shard, config: ModelConfig) -> tuple[int, int, int, int]:
    names = "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"
    if config.attention_bias or not getattr(config, "rope_interleave", True):
        raise StartupError(
            "latent attention is supported without attention_bias and with rope_interleave; check config.json and "
            "--hf-overrides"
        )
    rank, rotary, own, value = (kernel_width(shard, config, name) for name in names)
    return rank, rotary, own, value


def kernel_width(shard: Shard, config: ModelConfig, name: str) -> int:
    width = getattr(config, name)
    if shard.kv.platform.uses_triton and (width < 16 or width.bit_count() != 1):
        raise StartupError(f"{name} is {width}, and the GPU kernels need a power of two from 16 up; use --device cpu")
    return width
