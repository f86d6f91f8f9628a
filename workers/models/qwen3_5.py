"""Qwen3.5 and Qwen3.6, dense and mixture-of-experts: Gated DeltaNet, with gated attention in every fourth layer."""

import re
from typing import Any

from torch import Tensor

from moeray.workers.checkpoint import ModelConfig, token_count
from moeray.workers.drafting.drafter import OwnDrafter
from moeray.workers.drafting.mtp import MTP, MTPNames
from moeray.workers.layers.attention import Attention
from moeray.workers.layers.decoder import Decoder, Layer, Names
from moeray.workers.layers.delta_net import DeltaNet
from moeray.workers.layers.mlp import MLP
from moeray.workers.layers.moe import MoE, separate_experts, stacked_experts
from moeray.workers.layers.shard import Shard
from moeray.workers.layers.shared_expert import SharedExpert
from moeray.workers.models.family import Family
from moeray.workers.vision.intake import add_vision

BARE_STACK = re.compile(r"(.*\.experts\.(?:gate_up|down)_proj)(_scale_inv)?")


def build(shard: Shard, config: ModelConfig) -> Decoder:
    def block(name: str, index: int, angles: Tensor) -> tuple[Layer, Layer]:
        if config.layer_types[index] == "full_attention":
            return attention_block(shard, config, name, angles)
        return DeltaNet(shard, f"{name}.linear_attn", config), _feed_forward(shard, config, f"{name}.mlp")

    weights, stored = shard.weights, shard.weights.stored or {}
    _name_stacks(stored)
    weights.elsewhere += ("mtp.",)  # a drafter reads them, if there is one
    root = "model" if "model.embed_tokens.weight" in stored else "model.language_model"
    names = Names(f"{root}.embed_tokens", f"{root}.layers", f"{root}.norm", centred_norms=True)
    model = Decoder(shard, config, block, names=names)
    if weights.device.type != "meta":  # the head has spare rows, which are not zero
        model.token_count = min(token_count(shard.config) or model.vocab_size, model.vocab_size)
    add_vision(model, shard, config)
    return model


def attention_block(shard: Shard, config: ModelConfig, name: str, angles: Tensor) -> tuple[Layer, Layer]:
    attention = Attention(shard, f"{name}.self_attn", config, angles, head_norm=True, centred=True, gated=True)
    return attention, _feed_forward(shard, config, f"{name}.mlp")


def _mtp_head(shard: Shard, config: ModelConfig, model: Decoder) -> MTP:
    names = MTPNames("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.layers.0", "mtp.norm", True)
    return MTP(shard, config, model, names, attention_block(shard, config, names.block, model.angles))


def _mtp_prefix(config: ModelConfig) -> str | None:
    return "mtp." if getattr(config, "mtp_num_hidden_layers", 0) else None


def _feed_forward(shard: Shard, config: ModelConfig, name: str) -> Layer:
    hidden, experts, shared = config.hidden_size, f"{name}.experts", f"{name}.shared_expert"
    if not getattr(config, "num_experts", 0):
        return MLP(shard, name, hidden, config.intermediate_size)
    if f"{experts}.down_proj.weight" in (shard.weights.stored or {}):
        layout = stacked_experts(f"{experts}.gate_up_proj", f"{experts}.down_proj")
    else:
        layout = separate_experts(experts)
    return MoE(
        shard,
        f"{name}.gate",
        layout,
        hidden=hidden,
        inner=config.moe_intermediate_size,
        experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        shared=SharedExpert(shard, shared, hidden, config.shared_expert_intermediate_size, f"{shared}_gate"),
    )


def _name_stacks(stored: dict[str, Any]) -> None:
    """Stacked experts are stored without the `.weight` that ends every other matrix's name."""
    for match in filter(None, map(BARE_STACK.fullmatch, list(stored))):
        stored[f"{match[1]}.weight{match[2] or ''}"] = stored.pop(match[0])


FAMILY = Family(build, OwnDrafter("mtp", 3, _mtp_prefix, _mtp_head))
