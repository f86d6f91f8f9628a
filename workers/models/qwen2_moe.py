"""Qwen2-MoE and Qwen1.5-MoE, which have a gated shared expert."""

from torch import Tensor

from moeray.workers.checkpoint import ModelConfig
from moeray.workers.layers.attention import Attention
from moeray.workers.layers.decoder import Decoder, Layer
from moeray.workers.layers.mlp import MLP
from moeray.workers.layers.moe import MoE, separate_experts
from moeray.workers.layers.shard import Shard
from moeray.workers.layers.shared_expert import SharedExpert
from moeray.workers.models.family import Family
from moeray.workers.models.qwen3 import has_experts


def build(shard: Shard, config: ModelConfig) -> Decoder:
    def block(name: str, index: int, angles: Tensor) -> tuple[Layer, Layer]:
        attention = Attention(shard, f"{name}.self_attn", config, angles, qkv_bias=config.qkv_bias)
        mlp, shared, hidden = f"{name}.mlp", f"{name}.mlp.shared_expert", config.hidden_size
        if not has_experts(config, index):
            return attention, MLP(shard, mlp, hidden, config.intermediate_size)
        return attention, MoE(
            shard,
            f"{mlp}.gate",
            separate_experts(f"{mlp}.experts"),
            hidden=hidden,
            inner=config.moe_intermediate_size,
            experts=config.num_experts,
            top_k=config.num_experts_per_tok,
            renormalize=config.norm_topk_prob,
            shared=SharedExpert(shard, shared, hidden, config.shared_expert_intermediate_size, f"{shared}_gate"),
        )

    return Decoder(shard, config, block)


FAMILY = Family(build)
