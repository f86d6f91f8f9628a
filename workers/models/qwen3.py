"""Qwen3, dense and mixture-of-experts."""

from torch import Tensor

from moeray.workers.checkpoint import ModelConfig
from moeray.workers.layers.attention import Attention
from moeray.workers.layers.decoder import Decoder, Layer
from moeray.workers.layers.mlp import MLP
from moeray.workers.layers.moe import MoE, separate_experts
from moeray.workers.layers.shard import Shard
from moeray.workers.layers.shared_expert import SharedExpert
from moeray.workers.models.family import Family


def build(shard: Shard, config: ModelConfig) -> Decoder:
    def block(name: str, index: int, angles: Tensor) -> tuple[Layer, Layer]:
        attention = Attention(shard, f"{name}.self_attn", config, angles, head_norm=True)
        return attention, feed_forward(shard, f"{name}.mlp", config, index)

    return Decoder(shard, config, block)


def feed_forward(shard: Shard, name: str, config: ModelConfig, index: int, shared: SharedExpert | None = None) -> Layer:
    is_dense = not getattr(config, "num_experts", 0)
    if is_dense or index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step:
        return MLP(shard, name, config.hidden_size, config.intermediate_size)
    return MoE(
        shard,
        f"{name}.gate",
        separate_experts(f"{name}.experts"),
        hidden=config.hidden_size,
        inner=config.moe_intermediate_size,
        experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        renormalize=config.norm_topk_prob,
        shared=shared,
    )


FAMILY = Family(build)
