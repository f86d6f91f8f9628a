"""The model families. Each is a file here, which is imported only for a model of its own."""

import importlib
from typing import Any

from moeray.errors import StartupError
from moeray.workers.checkpoint import ModelConfig, parse_config
from moeray.workers.models.family import Family

# By the architecture that config.json names: its `model_type`, and its file.
ARCHITECTURES = {
    "DeepseekV2ForCausalLM": ("deepseek_v2", "deepseek_v3"),
    "DeepseekV3ForCausalLM": ("deepseek_v3", "deepseek_v3"),
    "DeepseekV32ForCausalLM": ("deepseek_v32", "deepseek_v3"),
    "DeepseekV4ForCausalLM": ("deepseek_v4", "deepseek_v4"),
    "DeepseekV41ForCausalLM": ("deepseek_v41", "deepseek_v41"),
    "Glm4MoeForCausalLM": ("glm4_moe", "glm4_moe"),
    "GraniteMoeForCausalLM": ("granitemoe", "granite_moe"),
    "LlamaForCausalLM": ("llama", "llama"),
    "MixtralForCausalLM": ("mixtral", "mixtral"),
    "Qwen2MoeForCausalLM": ("qwen2_moe", "qwen2_moe"),
    "Qwen3ForCausalLM": ("qwen3", "qwen3"),
    "Qwen3MoeForCausalLM": ("qwen3_moe", "qwen3"),
    "Qwen3_5ForCausalLM": ("qwen3_5_text", "qwen3_5"),
    "Qwen3_5ForConditionalGeneration": ("qwen3_5", "qwen3_5"),
    "Qwen3_5MoeForCausalLM": ("qwen3_5_moe_text", "qwen3_5"),
    "Qwen3_5MoeForConditionalGeneration": ("qwen3_5_moe", "qwen3_5"),
}


def family_of(fields: dict[str, Any]) -> tuple[Family, ModelConfig]:
    """From the fields of config.json."""
    names = fields.get("architectures") or fields.get("model_type")
    names = names if isinstance(names, list) else [names]
    for architecture, (model_type, file) in ARCHITECTURES.items():
        if architecture in names or model_type in names:
            family: Family = importlib.import_module(f"{__name__}.{file}").FAMILY
            return family, family.parse(fields) if family.parse else parse_config(model_type, fields)
    raise StartupError(f"the architecture {names[0]} is not supported; use one of {', '.join(ARCHITECTURES)}")
