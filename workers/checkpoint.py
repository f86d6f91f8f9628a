"""A model's config and its safetensors files."""

import json
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING

from moeray.config import EngineConfig
from moeray.errors import StartupError
from moeray.hub import model_folder
from moeray.workers.stored import Stored, tensors_in

INDEX, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"

ModelConfig = Any  # one of transformers' config classes, whose fields differ by family


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path} ({error}); give a folder in the Hugging Face format") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} does not hold a JSON object; download the model again")
    return content


def read_fields(config: EngineConfig) -> dict[str, Any]:
    """config.json with `--hf-overrides` applied."""
    fields = _read_json(model_folder(config.model, config.revision) / "config.json")
    if "rope_scaling" in config.hf_overrides and "rope_parameters" in fields:  # the older name of the same field
        fields["rope_theta"] = fields.pop("rope_parameters").get("rope_theta")
    return fields | config.hf_overrides


def parse_config(model_type: str, fields: dict[str, Any]) -> ModelConfig:
    try:
        return CONFIG_MAPPING[model_type].from_dict(fields)
    except Exception as error:  # transformers' validators raise many unrelated types
        raise StartupError(f"the model's config is not valid: {error}; check config.json and --hf-overrides") from error


def choose_dtype(config: EngineConfig, model: ModelConfig, is_gpu: bool) -> torch.dtype:
    """`auto` is the checkpoint's own type, except that a GPU runs float32 checkpoints in bfloat16."""
    if config.dtype != "auto":
        return getattr(torch, config.dtype)
    if model.dtype in (torch.bfloat16, torch.float16):
        return model.dtype
    return torch.bfloat16 if is_gpu else torch.float32


def fp8_block(model: ModelConfig) -> tuple[int, int] | None:
    """The (rows, columns) that share a scale, if the checkpoint is in block FP8."""
    scheme = getattr(model, "quantization_config", None)
    if not scheme:
        return None
    method, block = scheme.get("quant_method"), scheme.get("weight_block_size")
    if method != "fp8" or not block or scheme.get("activation_scheme", "dynamic") != "dynamic":
        name = "fp8 without block scales and dynamic activations" if method == "fp8" else method
        raise StartupError(f"weights quantised as {name} are not supported; use a 16-bit or block-FP8 checkpoint")
    return block[0], block[1]


def open_tensors(config: EngineConfig) -> dict[str, Stored]:
    """Every stored tensor by name. Downloads the files if need be."""
    folder = model_folder(config.model, config.revision)
    if (folder / INDEX).exists():
        files = sorted(set(_read_json(folder / INDEX).get("weight_map", {}).values()))
    else:
        files = [SINGLE_FILE]
    folder = model_folder(config.model, config.revision, files)
    tensors: dict[str, Stored] = {}
    for name in files:
        if not (folder / name).exists():
            raise StartupError(
                f"{folder} lacks the weights file {name}; download it, or use --load-format dummy for random weights"
            )
        tensors |= tensors_in(folder / name)
    return tensors
