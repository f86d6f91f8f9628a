"""The gated activation of a feed-forward block."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeray.kernels.launch import kernel, launch, release_next, wait_for_inputs

BLOCK = 1024


def swiglu_reference(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


@kernel(swiglu_reference)
def swiglu(x: Tensor) -> Tensor:
    """silu(gate) * up, for x [tokens, 2 * width] with the gate first."""
    tokens, width = len(x), x.shape[1] // 2
    out = x.new_empty(tokens, width)
    launch(_swiglu, (tokens * triton.cdiv(width, BLOCK),), out, x, WIDTH=width, BLOCK=BLOCK)
    return out


@triton.jit
def _swiglu(out: tl.tensor, x: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr) -> None:
    release_next(OVERLAP)
    blocks = tl.cdiv(WIDTH, BLOCK)
    token = (tl.program_id(0) // blocks).to(tl.int64)
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    wait_for_inputs(OVERLAP)
    gate = tl.load(x + token * 2 * WIDTH + column, inside).to(tl.float32)
    up = tl.load(x + token * 2 * WIDTH + WIDTH + column, inside).to(tl.float32)
    tl.store(out + token * WIDTH + column, gated(gate, up), inside)


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return gate * tl.sigmoid(gate) * up
