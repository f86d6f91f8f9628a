"""DeepSeek-V2, V3 and V3.2, and the models that share their architecture, such as R1 and Kimi-K2."""

import torch
from torch import Tensor

from moeray.errors import StartupError
from moeray.kernels.routing import Scoring
from moeray.workers.checkpoint import ModelConfig
from moeray.workers.drafting.drafter import OwnDrafter
from moeray.workers.drafting.mtp import MTP, MTPNames
from moeray.workers.layers.context_parallel import shared_among_groups
from moeray.workers.layers.decoder import Decoder, Layer
from moeray.workers.layers.indexed_attention import IndexedAttention
from moeray.workers.layers.latent_attention import LatentAttention
from moeray.workers.layers.mlp import MLP
from moeray.workers.layers.moe import MoE, separate_experts
from moeray.workers.layers.shard import Shard
from moeray.workers.layers.shared_expert import SharedExpert
from moeray.workers.models.family import Family


def build(shard: Shard, config: ModelConfig) -> Decoder:
    def block(name: str, index: int, angles: Tensor) -> tuple[Layer, Layer]:
        attention = shared_among_groups(shard, _attention(shard, name, config, angles))
        return attention, feed_forward(shard, f"{name}.mlp", config, index)

    shard.weights.elsewhere += (f"{_mtp_name(config)}.",)  # a drafter reads them, if there is one
    return Decoder(shard, config, block)


def _mtp_name(config: ModelConfig) -> str:
    return f"model.layers.{config.num_hidden_layers}"


def _mtp_head(shard: Shard, config: ModelConfig, model: Decoder) -> MTP:
    name = _mtp_name(config)
    shard.weights.elsewhere += f"{name}.embed_tokens.", f"{name}.shared_head.head."  # copies of the model's own
    names = MTPNames(f"{name}.enorm", f"{name}.hnorm", f"{name}.eh_proj", name, f"{name}.shared_head.norm")
    attention = _attention(shard, name, config, model.angles)
    experts = feed_forward(shard, f"{name}.mlp", config, config.num_hidden_layers)
    return MTP(shard, config, model, names, (attention, experts))


def _mtp_prefix(config: ModelConfig) -> str | None:
    return f"{_mtp_name(config)}." if getattr(config, "num_nextn_predict_layers", 0) else None


def _attention(shard: Shard, name: str, config: ModelConfig, angles: Tensor) -> LatentAttention:
    kind = IndexedAttention if hasattr(config, "index_topk") else LatentAttention
    return kind(shard, f"{name}.self_attn", config, angles)


def feed_forward(shard: Shard, name: str, config: ModelConfig, index: int) -> Layer:
    hidden, inner, shared = config.hidden_size, config.moe_intermediate_size, config.n_shared_experts
    if index < config.first_k_dense_replace:
        return MLP(shard, name, hidden, config.intermediate_size)
    return MoE(
        shard,
        f"{name}.gate",
        separate_experts(f"{name}.experts"),
        hidden=hidden,
        inner=inner,
        experts=config.n_routed_experts,
        top_k=config.num_experts_per_tok,
        renormalize=bool(config.norm_topk_prob),
        shared=SharedExpert(shard, f"{name}.shared_experts", hidden, shared * inner) if shared else None,
        scoring=_scoring(shard, f"{name}.gate", config),
    )


def _scoring(shard: Shard, name: str, config: ModelConfig) -> Scoring:
    method, experts = getattr(config, "topk_method", "noaux_tc"), config.n_routed_experts
    groups = (config.n_group, config.topk_group) if config.n_group and method != "greedy" else (1, 1)
    if method == "noaux_tc":
        bias = shard.weights.whole(f"{name}.e_score_correction_bias", experts, dtype=torch.float32)
        return Scoring("sigmoid", config.routed_scaling_factor, bias, *groups)
    if method not in ("greedy", "group_limited_greedy"):
        raise StartupError(f"topk_method {method!r} is not supported; use greedy, group_limited_greedy or noaux_tc")
    return Scoring("softmax", config.routed_scaling_factor, None, *groups)


FAMILY = Family(build, OwnDrafter("mtp", 1, _mtp_prefix, _mtp_head))  # the head was trained for one draft
