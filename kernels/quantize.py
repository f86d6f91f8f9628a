"""Activations to FP8, for products with block-FP8 weights."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeray.kernels.launch import kernel, launch, release_next, wait_for_inputs

FP8_MAX = tl.constexpr(448.0)
SMALLEST_RANGE = tl.constexpr(1e-10)  # keeps the scale of an all-zero group positive

Quantized = tuple[Tensor, Tensor]  # values and scales


def quantize_reference(x: Tensor, group: int) -> Quantized:
    groups = x.float().unflatten(1, (-1, group))
    scales = groups.abs().amax(-1).clamp(min=SMALLEST_RANGE.value) / FP8_MAX.value
    return (groups / scales[..., None]).flatten(1).to(torch.float8_e4m3fn), scales


@kernel(quantize_reference)
def quantize(x: Tensor, group: int) -> Quantized:
    """x [rows, width] as e4m3 values and float32 scales [rows, width / group], each group's largest value being 448."""
    values = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(len(x), x.shape[1] // group, dtype=torch.float32)
    block = 2048 // group
    launch(
        _quantize, (triton.cdiv(scales.numel(), block),), values, scales, x, scales.numel(), GROUP=group, BLOCK=block
    )
    return values, scales


@triton.jit(do_not_specialize=["groups"])
def _quantize(
    values: tl.tensor, scales: tl.tensor, x: tl.tensor, groups: int,
    GROUP: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    release_next(OVERLAP)
    group = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    at = group[:, None] * GROUP + tl.arange(0, GROUP)
    inside = group < groups
    wait_for_inputs(OVERLAP)
    scaled, scale = fit_fp8(tl.load(x + at, inside[:, None], 0.0).to(tl.float32))
    tl.store(values + at, scaled, inside[:, None])
    tl.store(scales + group, scale, inside)


@triton.jit
def fit_fp8(rows: tl.tensor) -> tl.tuple:
    """Each row divided by the scale that fits it to e4m3's range, and those scales."""
    scale = tl.maximum(tl.max(tl.abs(rows), 1), SMALLEST_RANGE) / FP8_MAX
    return rows * (1.0 / scale)[:, None], scale
