"""Qwen3, dense and mixture-of-experts."""

from torch import Tensor

from moeray.workers.checkpoint import ModelConfig
from moeray.workers.layers.attention import Attention
from moeray.workers.layers.decoder import Decoder, Layer
from moeray.workers.layers.mlp import MLP
from moeray.workers.layers.moe import MoE, separate_experts
from moeray.workers.layers.shard import Shard
from moeray.workers.models.family import Family


def build(shard: Shard, config: ModelConfig) -> Decoder:
    def block(name: str, index: int, angles: Tensor) -> tuple[Layer, Layer]:
        attention = Attention(shard, f"{name}.self_attn", config, angles, head_norm=True)
        if not has_experts(config, index):
            return attention, MLP(shard, f"{name}.mlp", config.hidden_size, config.intermediate_size)
        return attention, MoE(
            shard,
            f"{name}.mlp.gate",
            separate_experts(f"{name}.mlp.experts"),
            hidden=config.hidden_size,
            inner=config.moe_intermediate_size,
            experts=config.num_experts,
            top_k=config.num_experts_per_tok,
            renormalize=config.norm_topk_prob,
        )

    return Decoder(shard, config, block)


def has_experts(config: ModelConfig, index: int) -> bool:
    if not getattr(config, "num_experts", 0):
        return False
    return index not in config.mlp_only_layers and (index + 1) % config.decoder_sparse_step == 0


FAMILY = Family(build)
