"""Mixtral."""

from torch import Tensor

from moeray.workers.checkpoint import ModelConfig
from moeray.workers.layers.attention import Attention
from moeray.workers.layers.decoder import Decoder, Layer
from moeray.workers.layers.moe import MoE, separate_experts
from moeray.workers.layers.shard import Shard
from moeray.workers.models.family import Family


def build(shard: Shard, config: ModelConfig) -> Decoder:
    def block(name: str, index: int, angles: Tensor) -> tuple[Layer, Layer]:
        return Attention(shard, f"{name}.self_attn", config, angles), MoE(
            shard,
            f"{name}.block_sparse_moe.gate",
            separate_experts(f"{name}.block_sparse_moe.experts", gate="w1", up="w3", down="w2"),
            hidden=config.hidden_size,
            inner=config.intermediate_size,
            experts=config.num_local_experts,
            top_k=config.num_experts_per_tok,
        )

    return Decoder(shard, config, block)


FAMILY = Family(build)
