"""Residual addition fused with RMS normalisation."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeray.kernels.launch import kernel, launch, release_next, wait_for_inputs


class Norm(NamedTuple):
    weight: Tensor
    eps: float
    branch_scale: float = 1.0  # multiplies a branch as it joins the residual stream


def rms_norm_reference(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch.rms_norm(x.float(), x.shape[-1:], None, eps).to(x.dtype) * weight


def add_norm_reference(branch: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    residual = torch.add(residual, branch, alpha=norm.branch_scale)
    return rms_norm_reference(residual, norm.weight, norm.eps), residual


@kernel(add_norm_reference, by_token=[0, 1])
def add_norm(branch: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    """For [tokens, width] inputs and r = residual + branch_scale * branch: (weight * r / rms(r), r)."""
    tokens, width = branch.shape
    normed, summed = torch.empty_like(branch), torch.empty_like(branch)
    block = triton.next_power_of_2(width)
    launch(
        _add_norm, (tokens,), normed, summed, branch, residual, *norm,
        WIDTH=width, BLOCK=block, num_warps=min(max(block // 512, 1), 16),
    )  # fmt: skip
    return normed, summed


@triton.jit
def _add_norm(
    normed: tl.tensor, summed: tl.tensor, branch: tl.tensor, residual: tl.tensor, weight: tl.tensor, eps: float,
    branch_scale: float, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    release_next(OVERLAP)
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    gain = tl.load(weight + column, inside)
    wait_for_inputs(OVERLAP)
    total = add_branch(branch + at, residual + at, inside, branch_scale)
    tl.store(summed + at, total, inside)
    tl.store(normed + at, total * tl.rsqrt(tl.sum(total * total) / WIDTH + eps) * gain, inside)


@triton.jit
def add_branch(branch: tl.tensor, residual: tl.tensor, inside: tl.tensor, branch_scale: float) -> tl.tensor:
    """The new residual in float32, rounded as it will be stored."""
    total = tl.load(residual, inside, 0.0).to(tl.float32) + branch_scale * tl.load(branch, inside, 0.0).to(tl.float32)
    return total.to(residual.dtype.element_ty).to(tl.float32)
