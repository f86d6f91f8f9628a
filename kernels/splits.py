"""Adds up the parts of a product that was split along its inner dimension, in a fixed order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeray.kernels.launch import kernel, launch, release_next, wait_for_inputs

BLOCK = 512


def add_splits_reference(parts: Tensor, dtype: torch.dtype) -> Tensor:
    return parts.sum(0).to(dtype)


@kernel(add_splits_reference)
def add_splits(parts: Tensor, dtype: torch.dtype) -> Tensor:
    """The sum of float32 `parts` [splits, rows, columns] over its splits."""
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
