"""Gated DeltaNet, cut across ranks by head. In place of keys and values, a sequence keeps a state of one size."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from moeray.errors import StartupError
from moeray.kernels.attention_plan import PlanSize
from moeray.kernels.delta_chunks import plan_tiles, run_chunks
from moeray.kernels.delta_rule import DeltaState, DeltaWeights, recur
from moeray.kernels.linear import linear, norm_linear
from moeray.kernels.norm import Norm
from moeray.workers.batch import Batch
from moeray.workers.checkpoint import ModelConfig
from moeray.workers.feeds import Feed
from moeray.workers.kv import PagedKV
from moeray.workers.layers.shard import Shard
from moeray.workers.rows import Work
from moeray.workers.weights import Piece


@dataclass(frozen=True)
class SpanFeed(Feed):
    """The streams' spans, the chunks' spans, and the chunks' tiles. Unused entries are zeros.

    A span is a sequence's part of a step: (first token, tokens, state slot, row). A stream's first token is certain,
    and any others are drafts. The layer learns how many were accepted only from the next step's `positions`.
    """

    kv: PagedKV

    def arrays(self, work: Work, size: PlanSize) -> Sequence[np.ndarray]:
        spans = np.stack([work.firsts, work.counts, self.kv.state_slots[work.rows], work.rows], axis=1)
        streams, chunks = np.zeros((size.singles, 4), np.int32), np.zeros((size.chunks, 4), np.int32)
        for table, own in (streams, spans[work.is_stream]), (chunks, spans[~work.is_stream]):
            table[: len(own)] = own
        return streams, chunks, plan_tiles(chunks, size.tokens)

    def read(self, tensors: Iterator[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        return next(tensors), next(tensors), next(tensors)


class DeltaNet:
    def __init__(self, shard: Shard, name: str, config: ModelConfig) -> None:
        weights, hidden, width = shard.weights, config.hidden_size, config.linear_value_head_dim
        if config.linear_key_head_dim != width or width not in (16, 32, 64, 128):
            raise StartupError(
                f"linear attention with keys of {config.linear_key_head_dim} and values of {width} is not supported; "
                "use a model where both are 16, 32, 64 or 128 wide"
            )
        all_keys, all_heads = config.linear_num_key_heads, config.linear_num_value_heads
        heads = shard.share(all_heads, "linear attention heads")
        keys = shard.share(all_keys, "linear attention key heads", replicable=True)
        self.group, self.plan = shard.group, shard.feed(SpanFeed(shard.kv))
        self.by_token = shard.kv.platform.deterministic  # tiles round by where a step's edges fall

        def channels(own: range, before: int = 0) -> range:
            return range((before + own.start) * width, (before + own.stop) * width)

        size, inner = (2 * all_keys + all_heads) * width, all_heads * width
        qkv = channels(keys), channels(keys, all_keys), channels(heads, 2 * all_keys)
        inputs = [Piece.of(f"{name}.in_proj_qkv", (size, hidden), own) for own in qkv]
        inputs.append(Piece.of(f"{name}.in_proj_z", (inner, hidden), channels(heads)))
        gates = [Piece.of(f"{name}.in_proj_{part}", (all_heads, hidden), heads) for part in "ba"]
        is_quantized = weights.scheme.format_of(inputs[0].name, inputs[0].shape, weights.stored)  # the gates stay plain
        self.inputs = weights.matrix(inputs if is_quantized else inputs + gates)
        self.gates = weights.matrix(gates, quantizable=False) if is_quantized else None
        self.out = weights.matrix([Piece.of(f"{name}.out_proj", (hidden, inner), columns=channels(heads))])
        self.widths = sum(len(piece.rows) for piece in inputs), len(heads) * width

        taps = config.linear_conv_kernel_dim
        by_channel = weights.vectors([(f"{name}.conv1d.weight", size, own) for own in qkv], row=(1, taps))
        weights.afterwards.append(lambda: self.weights.taps.copy_(by_channel[:, 0].T.clone()))
        self.weights = DeltaWeights(
            by_channel.view(taps, -1),
            weights.vectors([(f"{name}.A_log", all_heads, heads)], torch.float32),
            weights.vectors([(f"{name}.dt_bias", all_heads, heads)], torch.float32),
            weights.whole(f"{name}.norm.weight", width, dtype=torch.float32),
            config.rms_norm_eps,
        )
        parts = [((width, width), torch.float32), ((taps + shard.max_drafts, 3, width), weights.dtype)]
        logs = [((shard.max_drafts, 3, width), torch.float32), ((), torch.int32)] if shard.max_drafts else []
        self.caches = [shard.kv.declare_state((len(heads), *shape), dtype) for shape, dtype in (*parts, *logs)]

    @property
    def state(self) -> DeltaState:
        return DeltaState(*(cache.data for cache in self.caches))

    def __call__(self, branch: Tensor, residual: Tensor, norm: Norm, batch: Batch) -> tuple[Tensor, Tensor]:
        product, normed, residual = norm_linear(branch, residual, norm, self.inputs)
        inputs, heads = product[:, : self.widths[0]], branch.new_empty(len(branch), self.widths[1])
        gates = product[:, self.widths[0] :] if self.gates is None else linear(normed, self.gates)
        (streams, chunks, tiles), shared = batch.fed[self.plan], (heads, inputs, gates, self.weights, self.state)
        if len(streams):
            recur(*shared, streams, batch.positions, has_drafts=True)
        if len(chunks) and self.by_token:
            recur(*shared, chunks, batch.positions, has_drafts=False)
        elif len(chunks):
            run_chunks(*shared, chunks, batch.positions, tiles)
        return self.group.all_reduce(linear(heads, self.out)), residual
