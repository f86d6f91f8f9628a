"""The gate on a shared expert's output."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeray.kernels.launch import kernel, launch, wait_for_inputs


def gate_reference(y: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    return torch.sigmoid(x @ weight.T) * y


@kernel(gate_reference, by_token=[0, 1])
def gate(y: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """sigmoid(weight . x) * y, for y and x [tokens, width] and `weight` [1, width]."""
    (tokens, width), out = x.shape, torch.empty_like(y)
    launch(_gate, (tokens,), out, y, x, weight, WIDTH=width, BLOCK=triton.next_power_of_2(width))
    return out


@triton.jit
def _gate(
    out: tl.tensor, y: tl.tensor, x: tl.tensor, weight: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    gains = tl.load(weight + column, inside, 0.0).to(tl.float32)
    wait_for_inputs(OVERLAP)
    opening = tl.sigmoid(tl.sum(tl.load(x + at, inside, 0.0).to(tl.float32) * gains))
    tl.store(out + at, opening * tl.load(y + at, inside).to(tl.float32), inside)
