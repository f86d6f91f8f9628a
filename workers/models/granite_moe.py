"""Granite MoE: Mixtral's shape, with four fixed multipliers."""

from torch import Tensor

from moeray.workers.checkpoint import ModelConfig
from moeray.workers.layers.attention import Attention
from moeray.workers.layers.decoder import Decoder, Layer, Multipliers
from moeray.workers.layers.moe import MoE, stacked_experts
from moeray.workers.layers.shard import Shard
from moeray.workers.models.family import Family


def build(shard: Shard, config: ModelConfig) -> Decoder:
    def block(name: str, index: int, angles: Tensor) -> tuple[Layer, Layer]:
        moe = f"{name}.block_sparse_moe"
        return Attention(shard, f"{name}.self_attn", config, angles, scale=config.attention_multiplier), MoE(
            shard,
            f"{moe}.router.layer",
            stacked_experts(f"{moe}.input_linear", f"{moe}.output_linear"),
            hidden=config.hidden_size,
            inner=config.intermediate_size,
            experts=config.num_local_experts,
            top_k=config.num_experts_per_tok,
        )

    scale = Multipliers(config.embedding_multiplier, config.residual_multiplier, 1 / config.logits_scaling)
    return Decoder(shard, config, block, scale)


FAMILY = Family(build)
