"""Saves a 16-bit checkpoint as `--quantization` would round it, in compressed-tensors' layout, a tensor at a time."""

import itertools
import json
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from moeray.config import EngineConfig
from moeray.errors import StartupError
from moeray.hub import SMALL_FILES, model_folder
from moeray.kernels.codes import BITS
from moeray.kernels.platform import platform_of
from moeray.messages import Progress
from moeray.workers import checkpoint, loading
from moeray.workers.collectives.group import Alone
from moeray.workers.quantized.formats import WHOLE, Format, Rounded
from moeray.workers.quantized.repacking import bands
from moeray.workers.quantized.schemes import Rule
from moeray.workers.startup import Startup
from moeray.workers.stored import DTYPES, Stored

FILE_BYTES = 2 << 30  # a file is gathered in memory
FUSED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")
CPU = torch.device("cpu")


def export(config: EngineConfig, folder: Path, report: Callable[[Progress], None]) -> list[str]:
    """Fills the empty `folder`. Returns the names of the rounded tensors that remain stacks of matrices."""
    startup = Startup(config, platform_of(CPU), Alone())
    if not any(isinstance(format, Rounded) for format in startup.dry_build()[1].weights.formats.values()):
        raise StartupError(f"{config.model} has no 16-bit matrix that {config.quantization} suits; serve it as it is")
    report(Progress("Fetching weights"))
    stored = checkpoint.open_tensors(config)
    weights = startup.dry_build(stored)[1].weights
    loading.check(weights, stored)
    formats = weights.formats
    written = _write_files(_tensors(stored, formats, report), folder)

    source = model_folder(config.model, config.revision)
    for path in itertools.chain.from_iterable(map(source.glob, SMALL_FILES)):
        if path.is_file() and not path.name.endswith(".index.json"):
            shutil.copyfile(path, folder / path.name)
    matrices = [key for key in written if key.endswith(".weight") and (key not in stored or stored[key].shape[1:])]
    ignored = {key.removesuffix(".weight") for key in matrices if f"{key}_scale" not in written} | {"lm_head"}
    settings = _settings([rule for rule in weights.scheme.rules if rule.format in formats.values()], sorted(ignored))
    fields = json.loads((source / "config.json").read_bytes()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(fields, indent=2) + "\n")
    return [name for name in formats if len(stored[f"{name}.weight"].shape) > 2 and not FUSED.fullmatch(name)]


def _tensors(
    stored: dict[str, Stored], formats: dict[str, Format], report: Callable[[Progress], None]
) -> Iterator[dict[str, Tensor]]:
    """What each stored tensor becomes."""
    buffer = torch.empty(loading.BUFFER_BYTES, dtype=torch.uint8)
    for done, (key, tensor) in enumerate(stored.items(), 1):
        name, _, suffix = key.rpartition(".")
        if suffix == "weight" and name in formats:
            for module, parts in _modules(name, _rounded(stored, name, formats[name], buffer)):
                yield {f"{module}.{part}": value for part, value in _packed(formats[name], *parts).items()}
        elif tensor.dtype in DTYPES:
            whole = tensor.read((), slice(None), buffer, CPU).view(tensor.shape)
            yield {f"{module}.{suffix}" if module else key: part for module, (part,) in _modules(name, [whole])}
        else:
            raise StartupError(f"{key} is stored as {tensor.dtype}, which is not supported; use {', '.join(DTYPES)}")
        report(Progress("Converting weights", done, len(stored)))


def _rounded(stored: dict[str, Stored], name: str, format: Format, buffer: Tensor) -> list[Tensor]:
    """Codes and scales."""
    *stack, rows, _ = shape = stored[f"{name}.weight"].shape
    parts = [
        band
        for index in itertools.product(*map(range, stack))
        for _, band in bands(format, loading.fetcher(stored, name, index, buffer, CPU), shape, range(rows))
    ]
    return [torch.cat(column).view(*stack, rows, -1) for column in zip(*(p[:2] for p in parts), strict=True)]


def _modules(name: str, tensors: list[Tensor]) -> Iterator[tuple[str, list[Tensor]]]:
    """transformers' own stacks of experts become a module for each matrix, the only way that it loads them packed."""
    if not (match := FUSED.fullmatch(name)):
        yield name, tensors
        return
    kinds = match[2].split("_")
    for expert, (index, kind) in itertools.product(range(len(tensors[0])), enumerate(kinds)):
        yield f"{match[1]}.{expert}.{kind}_proj", [part[expert].chunk(len(kinds))[index].clone() for part in tensors]


def _packed(format: Format, codes: Tensor, scales: Tensor) -> dict[str, Tensor]:
    if format.code == "fp8":
        return {"weight": codes.view(torch.float8_e4m3fn), "weight_scale": scales}
    words = (codes if BITS[format.code] == 8 else codes[..., 0::2] | codes[..., 1::2] << 4).view(torch.int32)
    return {"weight_packed": words, "weight_scale": scales, "weight_shape": torch.tensor(codes.shape)}


def _write_files(groups: Iterator[dict[str, Tensor]], folder: Path) -> set[str]:
    """Returns the tensors' names."""
    places: dict[str, str] = {}
    total = 0
    for number in itertools.count(1):
        held: dict[str, Tensor] = {}
        size, file = 0, f"model-{number:05}.safetensors"
        while size < FILE_BYTES and (group := next(groups, None)):
            held |= group
            size += sum(tensor.nbytes for tensor in group.values())
        if not held:
            break
        save_file(held, folder / file, {"format": "pt"})
        places |= dict.fromkeys(held, file)
        total += size
    (folder / checkpoint.INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": places}))
    for file in set(places.values()):  # safetensors lets only their owner read them
        shutil.copymode(folder / checkpoint.INDEX, folder / file)
    return set(places)


def _settings(rules: list[Rule], ignored: list[str]) -> dict[str, Any]:
    groups = [_group(*rule) for rule in rules]
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": groups[0]["format"] if len(groups) == 1 else "mixed-precision",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": ignored,
    }


def _group(format: Format, targets: Sequence[str]) -> dict[str, Any]:
    is_float, width = format.code == "fp8", format.block[1]
    kind = {"num_bits": BITS[format.code], "type": "float" if is_float else "int", "symmetric": True}
    return {
        "targets": list(targets),
        "format": "float-quantized" if is_float else "pack-quantized",
        "weights": kind | ({"strategy": "channel"} if width == WHOLE else {"strategy": "group", "group_size": width}),
        "input_activations": kind | {"strategy": "token", "dynamic": True} if is_float else None,
    }
