"""GLM-4.5: grouped-query attention that turns half of each head, and DeepSeek V3's experts."""

from torch import Tensor

from moeray.workers.checkpoint import ModelConfig
from moeray.workers.layers.attention import Attention
from moeray.workers.layers.decoder import Decoder, Layer
from moeray.workers.layers.shard import Shard
from moeray.workers.models.deepseek_v3 import feed_forward
from moeray.workers.models.family import Family


def build(shard: Shard, config: ModelConfig) -> Decoder:
    def block(name: str, index: int, angles: Tensor) -> tuple[Layer, Layer]:
        attention = Attention(
            shard, f"{name}.self_attn", config, angles, head_norm=config.use_qk_norm, qkv_bias=config.attention_bias
        )
        return attention, feed_forward(shard, f"{name}.mlp", config, index)

    shard.weights.elsewhere += (f"model.layers.{config.num_hidden_layers}.",)  # an MTP head, which is not read
    return Decoder(shard, config, block)


FAMILY = Family(build)
