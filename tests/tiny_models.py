"""Tiny random checkpoints of each family, built by transformers. Each divides over 1, 2 and 4 ranks."""

import json
import re
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL_TOKENS = ["<|end|>", "<|turn|>", "<|pad|>"]
VOCAB_SIZE = 256 + len(SPECIAL_TOKENS)  # odd, so that the ranks' shares of the head differ
CHAT_TEMPLATE = (
    "{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
SHARED = {
    "vocab_size": VOCAB_SIZE, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 2048, "initializer_range": 0.1,
    "bos_token_id": None, "eos_token_id": 0, "pad_token_id": 2,
}  # fmt: skip
LLAMA3_ROPE = {
    "rope_type": "llama3", "rope_theta": 10000.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}  # fmt: skip
YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 512}
LATENT = {
    "kv_lora_rank": 128, "q_lora_rank": 96, "qk_nope_head_dim": 64, "qk_rope_head_dim": 32, "v_head_dim": 32,
    "num_key_value_heads": 4, "first_k_dense_replace": 1, "n_routed_experts": 16, "num_experts_per_tok": 3,
    "moe_intermediate_size": 128, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.5,
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
}  # fmt: skip
FP8_MATRICES = re.compile(r"(?!.*weights_proj).*(_proj|_mqa|wq_b|wk)\.weight")
FAMILIES = {
    "deepseek_v2": LATENT | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    "deepseek_v3": LATENT,
    "deepseek_v32": LATENT | {"index_topk": 12, "index_n_heads": 32, "index_head_dim": 64},
    "qwen3_moe": {
        "num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 128, "head_dim": 64,
        "norm_topk_prob": False, "num_hidden_layers": 3, "mlp_only_layers": [1],
    },
    "qwen2_moe": {
        "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "num_hidden_layers": 5,
        "shared_expert_intermediate_size": 256, "mlp_only_layers": [3],
    },
    "qwen3": {"head_dim": 32, "num_attention_heads": 8, "num_key_value_heads": 1, "rope_parameters": YARN},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 4},
    "granitemoe": {
        "num_local_experts": 8, "num_experts_per_tok": 2, "tie_word_embeddings": True, "attention_multiplier": 0.1,
        "embedding_multiplier": 3.0, "residual_multiplier": 0.6, "logits_scaling": 2.0,
    },
    "glm4_moe": {
        "n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 128, "head_dim": 64,
        "routed_scaling_factor": 2.5, "attention_bias": True, "use_qk_norm": True,
    },
    "llama": {"attention_bias": True, "rope_parameters": LLAMA3_ROPE},
}  # fmt: skip


def save_tiny(family, folder, **overrides):
    """Writes a float32 checkpoint with a byte tokenizer and a chat template."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SHARED | FAMILIES[family] | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for name, parameter in model.state_dict().items():
        if parameter.dim() == 1 and parameter.is_floating_point():  # at 1 or 0, a misplaced one would go unseen
            parameter.data.normal_(0 if name.endswith("bias") else 1, 0.2)
    model.save_pretrained(folder)
    return save_tokenizer(folder)


def save_tokenizer(folder):
    alphabet = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|end|>", pad_token="<|pad|>", chat_template=CHAT_TEMPLATE
    ).save_pretrained(folder)
    return Path(folder)


def to_block_fp8(weight, block=128):
    """(e4m3 values, one scale for each block, the float32 matrix that they stand for)."""
    rows, columns = weight.shape[-2:]
    padded = torch.nn.functional.pad(weight.float(), (0, -columns % block, 0, -rows % block))
    scales = padded.unflatten(-1, (-1, block)).unflatten(-3, (-1, block)).abs().amax((-3, -1)) / 448
    scales *= 1 + 3 * torch.rand_like(scales)  # neighbours differ, so that reading the wrong scale shows
    spread = scales.repeat_interleave(block, -2).repeat_interleave(block, -1)[..., :rows, :columns]
    values = (weight / spread).to(torch.float8_e4m3fn)
    return values, scales, values.float() * spread


def save_fp8_twin(source, folder, matrices=FP8_MATRICES):
    """Writes `source` in block FP8 to `folder`, and rewrites `source` with exactly the weights that it stands for."""
    folder.mkdir(parents=True, exist_ok=True)
    plain, packed = load_file(source / "model.safetensors"), {}
    for name, weight in plain.items():
        if matrices.fullmatch(name):
            packed[name], packed[f"{name}_scale_inv"], plain[name] = to_block_fp8(weight)
        else:
            packed[name] = weight
    save_file(packed, folder / "model.safetensors", {"format": "pt"})
    save_file(plain, source / "rewritten", {"format": "pt"})
    (source / "rewritten").replace(source / "model.safetensors")
    scheme = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": scheme}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
