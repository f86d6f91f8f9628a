"""Tiny random checkpoints of Qwen3.6, built by transformers. Each divides over 1, 2 and 4 ranks, in FP8 too."""

import re
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from tests.tiny_models import SHARED, VOCAB_SIZE, save_fp8_twin, save_tiny

TEXT = SHARED | {
    "num_hidden_layers": 4, "full_attention_interval": 3, "head_dim": 64, "linear_key_head_dim": 32,
    "linear_value_head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 0.25, "mrope_interleaved": True,
        "mrope_section": [3, 3, 2],
    },
}  # fmt: skip
EXPERTS = {
    "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128,
}  # fmt: skip
TOWER = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "num_position_embeddings": 64}
FP8_MATRICES = re.compile(r"(?!model\.visual).*(_proj|in_proj_qkv|in_proj_z)\.weight")


def save_hybrid(folder, *, experts=True, vision=None, mtp=False, stacked=True, spare_rows=0, **overrides):
    """Writes a float32 checkpoint with the byte tokenizer of `save_tiny`.

    With `vision`, a dict of the whole config's fields ({} will do), it has a tower and a `text_config`. With `mtp` it
    has that head. `overrides` are the language model's fields.
    """
    folder, family = save_tiny("llama", folder), "qwen3_5_moe" if experts else "qwen3_5"
    text = TEXT | (EXPERTS if experts else {}) | {"vocab_size": VOCAB_SIZE + spare_rows} | overrides
    text |= {"mtp_num_hidden_layers": int(mtp)}
    if vision is None:
        config, kind = transformers.AutoConfig.for_model(f"{family}_text", **text), transformers.AutoModelForCausalLM
    else:
        tower = TOWER | {"out_hidden_size": text["hidden_size"], "initializer_range": 0.1}
        config = transformers.AutoConfig.for_model(family, **{"text_config": text, "vision_config": tower} | vision)
        kind = transformers.AutoModelForImageTextToText
    model = kind.from_config(config, dtype=torch.float32)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)

    tensors = dict(model.state_dict())
    tensors |= _mtp_head(tensors) if mtp else {}
    for name, tensor in tensors.items():
        if tensor.dim() == 1:  # left at 1 or 0, a misplaced norm or bias would go unseen
            is_plain_norm = name.endswith("weight") and ("visual" in name or "linear_attn" in name)
            tensor.normal_(-2 if name.endswith("A_log") else is_plain_norm, 1 if name.endswith("A_log") else 0.2)
    save_file(tensors if stacked else _unstacked(tensors), folder / "model.safetensors", {"format": "pt"})
    return Path(folder)


def _mtp_head(tensors):
    layer = next(name for name in tensors if "self_attn" in name).partition("self_attn")[0]
    hidden = tensors["lm_head.weight"].shape[1]
    shapes = {f"layers.0.{name[len(layer) :]}": own.shape for name, own in tensors.items() if name.startswith(layer)}
    shapes |= {f"{name}.weight": [hidden] for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    return {
        f"mtp.{name}": 0.1 * torch.randn(shape)
        for name, shape in (shapes | {"fc.weight": [hidden, 2 * hidden]}).items()
    }


def _unstacked(tensors):
    parts = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}
    stacks = [name.rpartition(".") for name in tensors if name.endswith(tuple(parts))]
    for experts, _, stack in stacks:
        for expert, matrix in enumerate(tensors.pop(f"{experts}.{stack}")):
            for part, rows in zip(parts[stack], matrix.chunk(len(parts[stack])), strict=True):
                tensors[f"{experts}.{expert}.{part}.weight"] = rows.clone()
    return tensors


def save_fp8_hybrid(source, folder):
    """`save_fp8_twin` for a checkpoint saved with `stacked=False`."""
    return save_fp8_twin(source, folder, FP8_MATRICES)
