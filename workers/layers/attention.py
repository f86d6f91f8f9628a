"""Grouped-query attention, cut across ranks by head."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from moeray.errors import StartupError
from moeray.kernels.attention import attend
from moeray.kernels.attention_plan import AttentionPlan, Geometry, PlanSize, plan_attention
from moeray.kernels.drafts import set_stops
from moeray.kernels.kv_quantize import KV_DTYPES, SCALE_DTYPE
from moeray.kernels.linear import linear, norm_linear
from moeray.kernels.norm import Norm
from moeray.kernels.rope import rotate_and_store
from moeray.workers.batch import Batch
from moeray.workers.checkpoint import ModelConfig
from moeray.workers.feeds import Feed
from moeray.workers.kv import PagedKV
from moeray.workers.layers.rotary import head_width
from moeray.workers.layers.shard import Shard
from moeray.workers.rows import Work
from moeray.workers.weights import Piece


@dataclass(frozen=True)
class AttentionFeed(Feed):
    kv: PagedKV
    geometry: Geometry

    def arrays(self, work: Work, size: PlanSize) -> Sequence[np.ndarray]:
        work = work.split_drafts()
        plan = plan_attention(work.rows, work.counts, work.lengths, size, self.geometry, self.kv.platform)
        return *plan, np.zeros(int(size.is_long), np.int32)  # the host sees an array's shape, but not its numbers

    def read(self, tensors: Iterator[Tensor]) -> AttentionPlan:
        return AttentionPlan(next(tensors), next(tensors), next(tensors), len(next(tensors)) > 0, self.geometry.beside)

    def correct(self, value: AttentionPlan, positions: Tensor) -> None:
        set_stops(positions, value)


def narrow_dtype(shard: Shard) -> torch.dtype | None:
    """The 8-bit type that `--kv-cache-dtype` asks for, if any."""
    if shard.config.kv_cache_dtype == "fp8" and 0 < shard.kv.platform.capability < 89:
        raise StartupError("--kv-cache-dtype fp8 needs compute capability 8.9 or more; use --kv-cache-dtype int8")
    return KV_DTYPES.get(shard.config.kv_cache_dtype)


class Attention:
    def __init__(
        self, shard: Shard, name: str, config: ModelConfig, angles: Tensor, *, head_norm: bool = False,
        scale: float | None = None, qkv_bias: bool | None = None, centred: bool = False, gated: bool = False,
    ) -> None:  # fmt: skip
        """`centred` is for the head norms. If `gated`, `q_proj` gives each head a query, then a gate for its output.

        `qkv_bias` is for a family whose output never has a bias. Otherwise `attention_bias` is for all four matrices.
        """
        if (window := getattr(config, "sliding_window", None)) and window < shard.max_model_len:
            raise StartupError(
                f"sliding-window attention is not supported; use --max-model-len {window}, the window's size"
            )
        weights, hidden, width = shard.weights, config.hidden_size, head_width(config)
        heads = shard.share(config.num_attention_heads, "attention heads")
        kv_heads = shard.share(config.num_key_value_heads, "key-value heads", replicable=True)
        self.group, self.angles, self.scale, self.gated = shard.group, angles, scale or width**-0.5, gated
        narrow, page_size = narrow_dtype(shard), shard.kv.page_size
        vectors = 2, len(kv_heads), page_size
        self.cache = shard.kv.declare_pages((*vectors, width), narrow or weights.dtype)
        self.scales = shard.kv.declare_pages(vectors, SCALE_DTYPE) if narrow else None
        shard.costs.query_width += len(heads) * width

        queries, keys = (range(own.start * width, own.stop * width) for own in (heads, kv_heads))
        query_size, key_size = config.num_attention_heads * width, config.num_key_value_heads * width
        inputs = [("q_proj", query_size, queries), ("k_proj", key_size, keys), ("v_proj", key_size, keys)]
        if gated:
            inputs[0] = ("q_proj", 2 * query_size, range(2 * queries.start, 2 * queries.stop))
        self.qkv = weights.matrix([Piece.of(f"{name}.{part}", (size, hidden), own) for part, size, own in inputs])
        if shard.mixtures and shard.mixtures[-1].ahead is None:
            shard.mixtures[-1].ahead = self.qkv
        self.out = weights.matrix([Piece.of(f"{name}.o_proj", (hidden, query_size), columns=queries)])
        self.geometry = Geometry(len(heads), len(kv_heads), width, page_size, weights.dtype, narrow, self.out.kind)
        self.plan = shard.feed(AttentionFeed(shard.kv, self.geometry))

        self.qkv_bias = self.out_bias = self.head_norm = None
        all_biased = qkv_bias is None and getattr(config, "attention_bias", False)
        if all_biased or qkv_bias:
            self.qkv_bias = weights.vectors([(f"{name}.{part}.bias", size, own) for part, size, own in inputs])
        if all_biased:
            self.out_bias = weights.whole(f"{name}.o_proj.bias", hidden)
        if head_norm:
            gains = weights.gains([f"{name}.{part}_norm.weight" for part in "qk"], width, centred)
            self.head_norm = Norm(gains.view(2, width), config.rms_norm_eps)

    def __call__(self, branch: Tensor, residual: Tensor, norm: Norm, batch: Batch) -> tuple[Tensor, Tensor]:
        queries, residual = self.store(branch, residual, norm, batch)
        heads = attend(
            queries, self.cache.data, batch.page_table, batch.rows, batch.positions, batch.fed[self.plan], self.scale,
            self.scales.data if self.scales else None,
        )  # fmt: skip
        return self.join_heads(heads), residual

    def store(self, branch: Tensor, residual: Tensor, norm: Norm, batch: Batch) -> tuple[Tensor, Tensor]:
        """Writes the tokens' keys and values. Returns their queries, and the residual stream."""
        qkv, _, residual = norm_linear(branch, residual, norm, self.qkv)
        if self.qkv_bias is not None:
            qkv += self.qkv_bias
        angles, turns = batch.rotary or (self.angles, batch.positions)
        queries = rotate_and_store(
            qkv, self.cache.data, turns, batch.slots, angles, self.head_norm, self.gated,
            self.scales.data if self.scales else None,
        )  # fmt: skip
        return queries, residual

    def join_heads(self, heads: Tensor) -> Tensor:
        out = self.group.all_reduce(linear(heads.flatten(1), self.out))
        return out if self.out_bias is None else out + self.out_bias
