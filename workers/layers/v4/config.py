"""DeepSeek's own config.json for V4 and V4.1. transformers has no class for the second."""

from typing import Annotated, Any, Literal

import msgspec
import torch
from torch import Tensor
from transformers import LlamaConfig

from moeray.config import Positive
from moeray.errors import StartupError
from moeray.workers.layers.rotary import rotary_angles

Count = Annotated[int, msgspec.Meta(ge=0)]


class Config(msgspec.Struct, kw_only=True):
    vocab_size: Positive
    hidden_size: Positive
    num_hidden_layers: Positive
    max_position_embeddings: Positive
    rms_norm_eps: float
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    dtype: Any = None
    quantization_config: dict[str, Any] | None = None

    num_attention_heads: Positive
    head_dim: Positive
    qk_rope_head_dim: Positive
    q_lora_rank: Positive
    o_groups: Positive
    o_lora_rank: Positive
    sliding_window: Positive
    rope_theta: float
    compress_rope_theta: float
    rope_scaling: dict[str, Any] | None = None
    compress_ratios: list[Count]  # tokens for each entry, by layer; 0 for a window alone
    index_n_heads: Positive
    index_head_dim: Positive
    index_topk: Positive

    hc_mult: Literal[2, 4, 8]
    hc_sinkhorn_iters: Positive
    hc_eps: float

    n_routed_experts: Positive
    num_experts_per_tok: Positive
    moe_intermediate_size: Positive
    n_shared_experts: Literal[1] = 1
    scoring_func: Literal["sqrtsoftplus", "sigmoid", "softmax"] = "sqrtsoftplus"
    norm_topk_prob: bool = True
    routed_scaling_factor: float
    swiglu_limit: float
    num_hash_layers: Count = 0
    num_nextn_predict_layers: Count = 0

    def __post_init__(self) -> None:
        if len(self.compress_ratios) < self.num_hidden_layers:
            raise ValueError(f"compress_ratios has no entry for each of {self.num_hidden_layers} layers")
        if any(ratio.bit_count() > 1 for ratio in self.compress_ratios):
            raise ValueError("compress_ratios must be powers of two")
        if self.num_attention_heads % self.o_groups:
            raise ValueError("o_groups must divide num_attention_heads")
        if self.qk_rope_head_dim % 2 or self.qk_rope_head_dim > min(self.head_dim, self.index_head_dim):
            raise ValueError("qk_rope_head_dim must be even, and fit head_dim and index_head_dim")

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> "Config":
        try:
            config = msgspec.convert(fields | (fields.get("text_config") or {}), cls)
        except (msgspec.ValidationError, TypeError) as error:
            raise StartupError(
                f"the model's config is not valid: {error}; use DeepSeek's own config.json, and check --hf-overrides"
            ) from error
        config.dtype = getattr(torch, str(config.dtype or fields.get("torch_dtype")), None)
        return config

    def least_page_size(self) -> int:
        """A page holds whole entries."""
        return max(self.compress_ratios)

    @property
    def rope_parameters(self) -> dict[str, Any]:
        """Those of the layers that compress. Their YaRN leaves the angles' amplitude alone."""
        scaling = dict(self.rope_scaling or {})
        kind = scaling.pop("type", "default")
        amplitude = {"attention_factor": 1.0} if scaling else {}
        return {"rope_type": kind} | scaling | amplitude | {"rope_theta": self.compress_rope_theta}

    def angles(self, ratio: int, length: int, device: torch.device) -> Tensor:
        holder = LlamaConfig(max_position_embeddings=self.max_position_embeddings)
        plain = {"rope_type": "default", "rope_theta": self.rope_theta}
        holder.rope_parameters = self.rope_parameters if ratio else plain
        return rotary_angles(holder, length, device, self.qk_rope_head_dim)


class ConfigV41(Config, kw_only=True):
    kv_source_layer_ids: list[Count]
    index_source_layer_ids: list[Count]
    candidate_source_layer_id: int = -1
    candidate_topk_blocks: Count = 0
    candidate_block_size: Count = 0

    engram_layer_ids: list[Count] = []
    engram_num_embeddings: list[Annotated[int, msgspec.Meta(gt=0, lt=2**31)]] = []
    engram_max_ngram_size: Annotated[int, msgspec.Meta(ge=2)] = 4
    engram_vocab_size: Positive = 16_000_000
    engram_n_heads: Positive = 8
    engram_head_dim: Annotated[int, msgspec.Meta(gt=0, multiple_of=32)] = 256
    engram_pad_token_id: Count = 2
    engram_compressed_vocab_size: Positive = 99_092

    dspark_block_size: Count = 0
    dspark_noise_token_id: Count = 0
    dspark_target_layer_ids: list[Count] = []
    dspark_markov_rank: Positive = 256
    dspark_n_routed_experts: Count = 0
    dspark_num_experts_per_tok: Count = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        sources, first = self.kv_source_layer_ids, self.candidate_source_layer_id
        for layer, ratio in enumerate(self.compress_ratios[: self.num_hidden_layers]):
            source = max((source for source in sources if source <= layer), default=None)
            if ratio and (source not in self.index_source_layer_ids or self.compress_ratios[source] != ratio):
                raise ValueError(f"layer {layer} follows no layer of its ratio that is a KV source and an index source")
        if first >= 0 and (first not in self.index_source_layer_ids or first < max(sources, default=0)):
            raise ValueError("candidate_source_layer_id must be an index source that no KV source follows")
        if first >= 0 and (self.candidate_block_size.bit_count() != 1 or self.candidate_topk_blocks < 2):
            raise ValueError("candidate_block_size must be a power of two, and candidate_topk_blocks at least 2")
        if len(self.engram_layer_ids) != len(self.engram_num_embeddings):
            raise ValueError("engram_layer_ids and engram_num_embeddings differ in length")

    def least_page_size(self) -> int:
        """A page holds whole blocks of candidates."""
        return max(self.compress_ratios) * max(self.candidate_block_size, 1)
