"""DeepSeek V4.1, for text: a few compressed caches serve all layers, and Engram adds to the stream."""

from torch import Tensor

from moeray.workers.layers.shard import Shard
from moeray.workers.layers.v4.attention import WindowAttention
from moeray.workers.layers.v4.config import ConfigV41
from moeray.workers.layers.v4.dspark import DSPARK
from moeray.workers.layers.v4.engram import Engram, check_host_memory, folded_ids
from moeray.workers.layers.v4.lending import lendable
from moeray.workers.layers.v4.sharing import SharedReach, Source, roundings_of
from moeray.workers.layers.v4.stack import Connected, HyperDecoder, connected, experts_of
from moeray.workers.models.family import Family

FOR_IMAGES = ("vision.", "aligner.", "image_")


def build(shard: Shard, config: ConfigV41) -> HyperDecoder:
    check_host_memory(shard, config)
    folded = folded_ids(shard, config) if config.engram_layer_ids else None
    sources: list[Source] = []
    shard.weights.elsewhere += ("mtp.", *FOR_IMAGES)

    def block(name: str, index: int, angles: Tensor) -> list[Connected]:
        ratio = config.compress_ratios[index]
        if ratio and index in config.kv_source_layer_ids:
            sources.append(Source(shard, f"{name}.attn", config, ratio, angles))
        reach = SharedReach(shard, f"{name}.attn", config, index, sources[-1]) if ratio else None
        attention = WindowAttention(shard, f"{name}.attn", config, angles, reach, rounding=roundings_of(config).window)
        experts = experts_of(shard, f"{name}.ffn", config, config.n_routed_experts, config.num_experts_per_tok)
        shard.weights.elsewhere += (f"{name}.ffn.gate.bias_vl",)
        layers = connected(shard, name, config, lendable(shard, attention), experts, is_late=True)
        if folded is not None and index in config.engram_layer_ids:
            layers[0].before.append(Engram(shard, f"{name}.engram", config, index, folded))
        return layers

    return HyperDecoder(shard, config, block)


FAMILY = Family(build, DSPARK, ConfigV41.parse, ConfigV41.least_page_size)
