"""Adds up the parts of a product that was split along its inner dimension or over ranks, in a fixed order."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeray.kernels.launch import kernel, launch, release_next, wait_for_inputs

BLOCK = 512


def add_splits_reference(parts: Tensor, dtype: torch.dtype) -> Tensor:
    return functools.reduce(torch.add, parts.float()).to(dtype)


@kernel(add_splits_reference)
def add_splits(parts: Tensor, dtype: torch.dtype) -> Tensor:
    """The sum of `parts` [splits, rows, columns] over its splits, taken in float32."""
    out = torch.empty_like(parts[0], dtype=dtype)
    launch(_add_splits, (triton.cdiv(out.numel(), BLOCK),), out, parts, out.numel(), SPLITS=len(parts), BLOCK=BLOCK)
    return out


@triton.jit(do_not_specialize=["size"])
def _add_splits(
    out: tl.tensor, parts: tl.tensor, size: int, SPLITS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    release_next(OVERLAP)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    wait_for_inputs(OVERLAP)
    total = tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(parts + split * size + at, at < size)
    tl.store(out + at, total, at < size)
