"""Llama, and the many models that share its architecture."""

from torch import Tensor

from moeray.workers.checkpoint import ModelConfig
from moeray.workers.layers.attention import Attention
from moeray.workers.layers.decoder import Decoder, Layer
from moeray.workers.layers.mlp import MLP
from moeray.workers.layers.shard import Shard
from moeray.workers.models.family import Family


def build(shard: Shard, config: ModelConfig) -> Decoder:
    def block(name: str, index: int, angles: Tensor) -> tuple[Layer, Layer]:
        attention = Attention(shard, f"{name}.self_attn", config, angles)
        return attention, MLP(shard, f"{name}.mlp", config.hidden_size, config.intermediate_size)

    return Decoder(shard, config, block)


FAMILY = Family(build)
