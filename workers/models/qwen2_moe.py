"""Qwen2-MoE and Qwen1.5-MoE, which have a gated shared expert."""

from torch import Tensor

from moeray.workers.checkpoint import ModelConfig
from moeray.workers.layers.attention import Attention
from moeray.workers.layers.decoder import Decoder, Layer
from moeray.workers.layers.shard import Shard
from moeray.workers.layers.shared_expert import SharedExpert
from moeray.workers.models.family import Family
from moeray.workers.models.qwen3 import feed_forward


def build(shard: Shard, config: ModelConfig) -> Decoder:
    def block(name: str, index: int, angles: Tensor) -> tuple[Layer, Layer]:
        attention = Attention(shard, f"{name}.self_attn", config, angles, qkv_bias=config.qkv_bias)
        part, inner = f"{name}.mlp.shared_expert", config.shared_expert_intermediate_size
        shared = SharedExpert(shard, part, config.hidden_size, inner, f"{part}_gate")
        return attention, feed_forward(shard, f"{name}.mlp", config, index, shared)

    return Decoder(shard, config, block)


FAMILY = Family(build)
