"""From a checkpoint's `quantization_config`, or `--quantization`, to the format of each matrix."""

import fnmatch
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from moeray.errors import StartupError
from moeray.kernels.codes import Code
from moeray.workers.quantized.formats import AWQ, GPTQ, NVFP4, WHOLE, Bytes, Format, Rounded, Words
from moeray.workers.stored import Stored, trimmed

INTEGERS: dict[int, Code] = {4: "int4", 8: "int8"}
IGNORE_LISTS = ("ignore", "modules_to_not_convert", "ignored_layers", "exclude_modules")
EVERYTHING = ("Linear",)
ATTENTION = (r"re:.*self_attn\.\w*_proj\w*$",)

Settings = dict[str, Any]


class Rule(NamedTuple):
    format: Format
    targets: Sequence[str] = EVERYTHING


# A matrix takes the first rule that names it. In FP8, attention's 6% of Granite's weights caused 60% of the KL.
ROUNDINGS = {
    "fp8": [Rule(Rounded("int8", (1, WHOLE)), ATTENTION), Rule(Rounded("fp8", (1, WHOLE)))],
    "int8": [Rule(Rounded("int8", (1, WHOLE)))],
    "int4": [Rule(Rounded("int4", (1, 128)))],
}


class Scheme(NamedTuple):
    """What a checkpoint stores decides a matrix's format. Targets and `ignored` stand in while nothing is stored.

    A matrix that is rounded as it loads goes by the targets too.
    """

    rules: Sequence[Rule] = ()
    ignored: Sequence[str] = ()

    def format_of(self, name: str, shape: tuple[int, ...], stored: Mapping[str, Stored] | None) -> Format | None:
        *stack, rows, columns = shape
        if stored is None:
            rules = [] if _is_among(name, self.ignored) else self.rules
            fitting = (format for format, targets in rules if _is_among(name, targets) and format.suits(columns))
            return next(fitting, None)
        misshapen = None  # chosen if no other fits, so that loading names the tensor that is wrong
        for format, targets in sorted(self.rules, key=lambda rule: not rule.format.has_zeros):
            may_be = not isinstance(format, Rounded) or (format.suits(columns) and _is_among(name, targets))
            if may_be and f"{name}.{format.scales}" in stored:
                due = {f"{name}.{part}": (*stack, *size) for part, size in format.shapes(rows, columns).items()}
                fits = all(key in stored and trimmed(stored[key].shape) == trimmed(size) for key, size in due.items())
                if fits and stored[f"{name}.{format.codes}"].dtype in format.types:
                    return format
                misshapen = misshapen or format
        return misshapen


def _is_among(name: str, patterns: Sequence[str]) -> bool:
    """Exporters name modules by regular expression, by wildcard, or by some parts of the name."""
    return any(
        re.match(pattern[3:], name) if pattern.startswith("re:")
        else fnmatch.fnmatchcase(name, pattern) if "*" in pattern
        else pattern in EVERYTHING or f".{pattern}." in f".{name}."
        for pattern in patterns
    )  # fmt: skip


def scheme_of(fields: Mapping[str, Any], quantization: str | None) -> Scheme:
    """`fields` are those of config.json."""
    settings = fields.get("quantization_config") or (fields.get("text_config") or {}).get("quantization_config")
    if not settings:
        return Scheme(ROUNDINGS[quantization] if quantization else [])
    try:
        method = settings.get("quant_method")
        if quantization and quantization != method:
            raise StartupError(f"the checkpoint is already quantised, as {method}; leave out --quantization")
        if method not in METHODS:
            _refuse(method)
        rules = METHODS[method]({"expert_dtype": fields.get("expert_dtype")} | settings)
        return Scheme(rules, [pattern for key in IGNORE_LISTS for pattern in settings.get(key) or ()])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise StartupError(f"the model's quantization_config is not valid ({error!r}); check config.json") from error


def _refuse(what: object) -> NoReturn:
    raise StartupError(
        f"weights quantised as {what} are not supported; use a checkpoint in 16 bits, FP8, AWQ, GPTQ, NVFP4 or "
        "compressed-tensors, or a 16-bit one with --quantization"
    )


def _group(size: int, method: str) -> tuple[int, int]:
    if size != -1 and (size <= 0 or size % 32):
        _refuse(f"{method} in groups of {size}, which is no multiple of 32,")
    return 1, WHOLE if size == -1 else size


def _block(sides: Sequence[int], method: str) -> tuple[int, int]:
    rows, columns = sides
    if rows not in (1, 32, 64, 128) or columns not in (32, 64, 128):
        _refuse(f"{method} in blocks of {rows} x {columns}")
    return rows, columns


def _fp8(settings: Settings) -> list[Rule]:
    if not (sides := settings.get("weight_block_size")):
        return [Rule(Bytes("fp8", (rows, WHOLE))) for rows in (WHOLE, 1)]
    rules = [Rule(Bytes("fp8", _block(sides, "fp8"), scales=name)) for name in ("weight_scale_inv", "scale")]
    mxfp4 = Rule(Bytes("fp4", (1, 32), scales="scale"), ["experts"] if settings["expert_dtype"] == "fp4" else [])
    return [mxfp4, *rules]


def _awq(settings: Settings) -> list[Rule]:
    version = str(settings.get("format") or settings.get("version", "gemm")).lower()
    if settings.get("bits", 4) != 4 or version != "gemm" or not settings.get("zero_point", True):
        _refuse("awq other than its 4-bit gemm version with zero points")
    return [Rule(AWQ("int4", _group(settings.get("group_size", 128), "awq"), has_zeros=True))]


def _gptq(settings: Settings) -> list[Rule]:
    bits, version = settings["bits"], settings.get("checkpoint_format") or settings.get("format") or "gptq"
    block = _group(settings.get("group_size", 128), "gptq")
    if bits not in INTEGERS:
        _refuse(f"gptq in {bits} bits")
    if version not in ("gptq", "gptq_v2") or settings.get("is_marlin_format"):
        _refuse(f"gptq repacked for {'marlin' if settings.get('is_marlin_format') else version}")
    if settings.get("desc_act") and not settings.get("static_groups") and block[1] != WHOLE:
        _refuse("gptq with act-order (desc_act)")
    dynamic = settings.get("dynamic") or {}  # GPTQModel's exceptions: "-:" leaves modules out, and "+:" changes them
    if any(not pattern.startswith("-:") for pattern in dynamic):
        _refuse("gptq with settings that differ by module (dynamic)")
    return [Rule(GPTQ(INTEGERS[bits], block, not settings.get("sym", True), zeros_less=int(version == "gptq")))]


def _compressed_tensors(settings: Settings) -> list[Rule]:
    if settings.get("transform_config"):
        _refuse("compressed-tensors with transforms")
    if (layout := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        _refuse(f"compressed-tensors' {layout}")
    groups = [group for group in (settings.get("config_groups") or {}).values() if group.get("weights")]
    return [
        Rule(_compressed_format(group["weights"], group.get("format") or settings["format"]), group["targets"])
        for group in groups
    ]


def _compressed_format(weights: Settings, layout: str) -> Format:
    kind, symmetric = f"{weights.get('type', 'int')}{weights['num_bits']}", weights.get("symmetric", True)
    if weights.get("actorder") in (True, "group", "dynamic"):
        _refuse("compressed-tensors with act-order (actorder: group)")
    if layout == "nvfp4-pack-quantized":
        return NVFP4("fp4", (1, 16), codes="weight_packed", factor="weight_global_scale")
    if layout == "mxfp4-pack-quantized":
        return Bytes("fp4", (1, 32), codes="weight_packed")
    match weights["strategy"]:
        case "tensor" if symmetric:
            block = WHOLE, WHOLE
        case "channel":
            block = 1, WHOLE
        case "group":
            block = _group(weights["group_size"], "compressed-tensors")
        case "block" if kind == "float8":
            block = _block(weights["block_structure"], "compressed-tensors")
        case strategy:
            _refuse(f"compressed-tensors' {kind} by {strategy}")
    if layout == "pack-quantized" and kind in INTEGERS.values():
        return Words(INTEGERS[weights["num_bits"]], block, not symmetric)
    if layout in ("int-quantized", "float-quantized", "naive-quantized") and kind in ("int8", "float8") and symmetric:
        return Bytes("int8" if kind == "int8" else "fp8", block)
    _refuse(f"compressed-tensors' {'' if symmetric else 'asymmetric '}{kind} in the format {layout}")


def _modelopt(settings: Settings) -> list[Rule]:
    if (algorithm := settings["quant_algo"]) == "FP8":
        return _fp8({})
    if algorithm not in ("NVFP4", "W4A16_NVFP4"):
        _refuse(f"ModelOpt's {algorithm}")
    return [Rule(NVFP4("fp4", (1, 16)))]


METHODS: dict[str, Callable[[Settings], list[Rule]]] = {
    "fp8": _fp8, "awq": _awq, "gptq": _gptq, "compressed-tensors": _compressed_tensors, "modelopt": _modelopt,
}  # fmt: skip
