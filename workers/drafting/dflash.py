"""DFlash: a few Qwen3 layers, from a checkpoint of their own, that draft a whole block of tokens in one pass.

Their keys and values for the context are made from the model's residual streams. The block is the anchor followed by
mask tokens, and each mask gives the token at its own position.
"""

from dataclasses import replace
from typing import Any

import msgspec
import torch
from torch import Tensor

from moeray.config import EngineConfig
from moeray.errors import StartupError
from moeray.kernels.block_attention import NO_WINDOW, attend_blocks
from moeray.kernels.linear import linear
from moeray.kernels.norm import add_norm
from moeray.workers import checkpoint
from moeray.workers.batch import Batch
from moeray.workers.checkpoint import ModelConfig
from moeray.workers.drafting.drafter import Drafter, Picker, Tap, move_on, without_queries
from moeray.workers.layers.attention import Attention
from moeray.workers.layers.decoder import Decoder, Names
from moeray.workers.layers.mlp import MLP
from moeray.workers.layers.rotary import rotary_angles
from moeray.workers.layers.shard import Shard
from moeray.workers.quantized.formats import Rounded
from moeray.workers.weights import Piece

PREFIX = "dflash."  # sets its tensors apart from the model's


class Settings(msgspec.Struct):
    """What its config.json has beyond Qwen3's."""

    block_size: int
    mask_token_id: int
    target_layer_ids: list[int]
    sliding_window: int | None = None
    layer_types: list[str] | None = None
    is_causal: bool | None = None  # by default, the layers with a window are


class DraftCheckpoint:
    def __init__(self, name: str, revision: str | None) -> None:
        self.source = EngineConfig(model=name, revision=revision)
        fields = checkpoint.read_fields(self.source)
        try:
            self.settings = msgspec.convert(fields | dict(fields.get("dflash_config") or {}), Settings)
        except (msgspec.ValidationError, TypeError, ValueError) as error:
            raise StartupError(f"{name} is not a DFlash checkpoint: {error}; give the drafter of this model") from None
        self.config = checkpoint.parse_config("qwen3", fields)
        self.config.sliding_window = None  # `Attention` would refuse it

    def check(self, target: ModelConfig) -> None:
        taps, name = self.settings.target_layer_ids, self.source.model
        for what, fits in (
            ("hidden_size", self.config.hidden_size == target.hidden_size),
            ("target_layer_ids", taps and all(0 <= layer < target.num_hidden_layers - 1 for layer in taps)),
            ("mask_token_id", 0 <= self.settings.mask_token_id < target.vocab_size),
        ):
            if not fits:
                raise StartupError(f"the {what} of {name} does not suit the model; give the drafter of this model")

    def tensors(self) -> dict[str, Any]:
        return {PREFIX + name: tensor for name, tensor in checkpoint.open_tensors(self.source).items()}


class Block:
    def __init__(self, shard: Shard, own: DraftCheckpoint, index: int, angles: Tensor) -> None:
        name, config, settings = f"{PREFIX}layers.{index}", own.config, own.settings
        self.attention = Attention(shard, f"{name}.self_attn", config, angles, head_norm=True)
        self.mlp = MLP(shard, f"{name}.mlp", config.hidden_size, config.intermediate_size)
        self.norms = [
            shard.norm(f"{name}.{part}", config.hidden_size, config.rms_norm_eps) for part in Names().block_norms
        ]
        slides = bool(settings.layer_types and settings.layer_types[index] == "sliding_attention")
        self.window = (slides and settings.sliding_window) or NO_WINDOW
        self.is_causal = slides if settings.is_causal is None else settings.is_causal
        self.context = without_queries(self.attention)

    def __call__(self, branch: Tensor, residual: Tensor, batch: Batch, size: int) -> tuple[Tensor, Tensor]:
        attention = self.attention
        queries, residual = attention.store(branch, residual, self.norms[0], batch)
        heads = attend_blocks(
            queries, attention.cache.data, batch.page_table, batch.rows, batch.positions, size, self.window,
            self.is_causal,
        )  # fmt: skip
        return self.mlp(attention.join_heads(heads), residual, self.norms[1], batch)


class DFlash(Drafter):
    def __init__(self, own: DraftCheckpoint, shard: Shard, target: ModelConfig, model: Decoder) -> None:
        own.check(target)
        if type(model) is not Decoder:
            raise StartupError('DFlash reads one residual stream, and this model has several; use the method "ngram"')
        weights, config, width = shard.weights, own.config, target.hidden_size
        if weights.stored is not None:
            weights.stored.update(own.tensors())
        elif not any(isinstance(rule.format, Rounded) for rule in weights.scheme.rules):
            # How the model is stored says nothing of this checkpoint.
            weights.scheme = weights.scheme._replace(ignored=[*weights.scheme.ignored, f"{PREFIX}*"])
        self.model, self.mask, self.page_size = model, own.settings.mask_token_id, shard.kv.page_size
        self.taps = [Tap(model, layer + 1) for layer in own.settings.target_layer_ids]
        self.projection = weights.matrix([Piece.of(f"{PREFIX}fc", (width, len(self.taps) * width))], quantizable=False)
        self.context_norm = shard.norm(f"{PREFIX}hidden_norm", width, config.rms_norm_eps)
        self.norm = shard.norm(f"{PREFIX}norm", width, config.rms_norm_eps)
        # Its kernel needs no plan, and reads keys and values in the activations' type.
        shard = replace(shard, feeds=[], config=msgspec.structs.replace(shard.config, kv_cache_dtype="auto"))
        angles = rotary_angles(config, shard.max_model_len, weights.device)
        self.blocks = [Block(shard, own, index, angles) for index in range(config.num_hidden_layers)]

    def observe(self, hidden: Tensor, batch: Batch) -> None:
        zeros, streams = torch.zeros_like(hidden), torch.cat([tap.take()[0] for tap in self.taps], dim=1)
        context = linear(streams, self.projection)
        for block in self.blocks:
            block.context.store(zeros, context, self.context_norm, batch)

    def propose(self, batch: Batch, count: int, pick: Picker) -> Tensor:
        """The block's keys and values go where the next step will write the context's."""
        streams, size = len(batch.rows), 1 + count
        places, rows, positions, slots = (column.repeat_interleave(size) for column in batch[:4])
        batch = batch._replace(places=places, rows=rows, positions=positions, slots=slots)
        move_on(batch, self.page_size, torch.arange(1, size + 1, device=rows.device, dtype=rows.dtype).repeat(streams))
        tokens = batch.token_ids()
        tokens.view(streams, size)[:, 1:].fill_(self.mask)
        residual = self.model.embed(tokens)
        branch = torch.zeros_like(residual)
        for block in self.blocks:
            branch, residual = block(branch, residual, batch, size)
        hidden = add_norm(branch, residual, self.norm)[0].view(streams, size, -1)[:, 1:]
        return pick(self.model.logits(hidden.transpose(0, 1).flatten(0, 1)), slice(None)).view(count, streams)
