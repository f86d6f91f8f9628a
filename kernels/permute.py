"""Sorts tokens by expert, and mixes the experts' outputs back. A *slot* is one choice of one token."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeray.kernels.launch import kernel, launch, release_next, wait_for_inputs


class Permutation(NamedTuple):
    slots: Tensor  # [tokens * top_k] in order of expert, then of token; those with expert -1 are left out
    blocks: Tensor  # [room, 3]: (expert, start, stop), a run of `slots` that one tile multiplies
    block_count: Tensor  # [1]: how many of `blocks` are filled
    block_size: int
    top_k: int


def _allocate(experts: Tensor, count: int, block_size: int) -> Permutation:
    slots = experts.numel()
    room = min(slots, count + slots // block_size)
    return Permutation(
        experts.new_empty(slots), experts.new_empty(room, 3), experts.new_empty(1), block_size, experts.shape[1]
    )


def permute_reference(experts: Tensor, count: int, block_size: int) -> Permutation:
    out, blocks, start = _allocate(experts, count, block_size), [], 0
    for expert in range(count):
        slots = (experts.flatten() == expert).nonzero().flatten()
        stop = start + len(slots)
        out.slots[start:stop] = slots
        blocks += [(expert, first, min(first + block_size, stop)) for first in range(start, stop, block_size)]
        start = stop
    out.blocks[: len(blocks)] = torch.tensor(blocks).view(-1, 3)
    out.block_count[0] = len(blocks)
    return out


@kernel(permute_reference)
def permute(experts: Tensor, count: int, block_size: int) -> Permutation:
    """Groups the slots of `experts` [tokens, top_k] by expert, in blocks of at most `block_size`."""
    out, slots = _allocate(experts, count, block_size), experts.numel()
    chunk, warps = (512, 4) if slots <= 1024 else (4096, 16)
    launch(
        _permute, (count,), out.slots, out.blocks, out.block_count, experts, slots, block_size,
        BINS=max(triton.next_power_of_2(count), 32), CHUNK=chunk, num_warps=warps,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["slot_count", "block_size"])
def _permute(
    slots: tl.tensor, blocks: tl.tensor, block_count: tl.tensor, experts: tl.tensor, slot_count: int, block_size: int,
    BINS: tl.constexpr, CHUNK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each expert. It reads all slots twice, which needs no atomics and so keeps their order."""
    release_next(OVERLAP)
    expert = tl.program_id(0)
    wait_for_inputs(OVERLAP)
    loads = tl.zeros((BINS,), tl.int32)
    for first in range(0, slot_count, CHUNK):
        slot = first + tl.arange(0, CHUNK)
        chosen = tl.load(experts + slot, slot < slot_count, -1)
        loads += tl.histogram(chosen, BINS, chosen >= 0)
    earlier = tl.arange(0, BINS) < expert
    start = tl.sum(tl.where(earlier, loads, 0))
    first_block = tl.sum(tl.where(earlier, tl.cdiv(loads, block_size), 0))

    stop = start
    for first in range(0, slot_count, CHUNK):
        slot = first + tl.arange(0, CHUNK)
        mine = (tl.load(experts + slot, slot < slot_count, -1) == expert).to(tl.int32)
        tl.store(slots + stop + tl.cumsum(mine) - 1, slot, mine == 1)
        stop += tl.sum(mine)
    own_blocks = tl.cdiv(stop - start, block_size)
    for block in range(own_blocks):
        entry = blocks + 3 * (first_block + block)
        tl.store(entry, expert)
        tl.store(entry + 1, start + block * block_size)
        tl.store(entry + 2, tl.minimum(start + (block + 1) * block_size, stop))
    if expert == tl.num_programs(0) - 1:
        tl.store(block_count, first_block + own_blocks)


def mix_reference(outputs: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    weighted = outputs.unflatten(0, experts.shape).float() * weights[..., None]
    return weighted.where(experts[..., None] >= 0, 0).sum(1).to(outputs.dtype)


@kernel(mix_reference)
def mix(outputs: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    """Each token's weighted sum of `outputs` [tokens * top_k, width], over its slots that have an expert."""
    (tokens, top_k), width, block = experts.shape, outputs.shape[1], 1024
    out = outputs.new_empty(tokens, width)
    launch(
        _mix,
        (tokens * triton.cdiv(width, block),),
        out,
        outputs,
        experts,
        weights,
        WIDTH=width,
        TOP_K=top_k,
        BLOCK=block,
    )
    return out


@triton.jit
def _mix(
    out: tl.tensor, outputs: tl.tensor, experts: tl.tensor, weights: tl.tensor,
    WIDTH: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    release_next(OVERLAP)
    blocks = tl.cdiv(WIDTH, BLOCK)
    token = (tl.program_id(0) // blocks).to(tl.int64)
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    wait_for_inputs(OVERLAP)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(TOP_K):
        slot = token * TOP_K + choice
        output = tl.load(outputs + slot * WIDTH + column, column < WIDTH, eviction_policy="evict_first")
        total += tl.where(tl.load(experts + slot) >= 0, output * tl.load(weights + slot), 0.0)
    tl.store(out + token * WIDTH + column, total, column < WIDTH)
