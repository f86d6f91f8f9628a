"""Sorts tokens by expert, and mixes the experts' outputs back. A *slot* is one choice of one token."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeray.kernels.launch import kernel, launch, release_next, wait_for_inputs

CHUNK = 32  # tokens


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
    """Groups the slots of `experts` [tokens, top_k] by expert, in blocks of at most `block_size`.

    It is a counting sort over chunks of tokens, with no atomics. A token's experts are distinct.
    """
    out, (tokens, top_k) = _allocate(experts, count, block_size), experts.shape
    bins, chunks, loads = triton.next_power_of_2(count), triton.cdiv(tokens, CHUNK), None
    sizes = {"TOP_K": top_k, "BINS": bins, "CHUNK": CHUNK, "num_warps": 8}
    if chunks > 1:
        loads = experts.new_empty(chunks, bins)
        launch(_count, (chunks,), loads, experts, tokens, **sizes)
    launch(_permute, (chunks,), out.slots, out.blocks, out.block_count, experts, loads, tokens, block_size, **sizes)
    return out


@triton.jit
def _slot_table(
    experts: tl.tensor, tokens: int, TOP_K: tl.constexpr, BINS: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tensor:
    """[CHUNK, BINS]: the slot by which each token of this program's chunk chose each expert, or -1."""
    token = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)[:, None]
    table = tl.full((CHUNK, BINS), -1, tl.int32)
    for choice in tl.static_range(TOP_K):
        slot = token * TOP_K + choice
        table = tl.where(tl.load(experts + slot, token < tokens, -1) == tl.arange(0, BINS)[None, :], slot, table)
    return table


@triton.jit(do_not_specialize=["tokens"])
def _count(
    loads: tl.tensor, experts: tl.tensor, tokens: int,
    TOP_K: tl.constexpr, BINS: tl.constexpr, CHUNK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    release_next(OVERLAP)
    wait_for_inputs(OVERLAP)
    chosen = (_slot_table(experts, tokens, TOP_K, BINS, CHUNK) >= 0).to(tl.int32)
    tl.store(loads + tl.program_id(0) * BINS + tl.arange(0, BINS), tl.sum(chosen, 0))


@triton.jit(do_not_specialize=["tokens", "block_size"])
def _permute(
    slots: tl.tensor, blocks: tl.tensor, block_count: tl.tensor, experts: tl.tensor, loads: tl.tensor, tokens: int,
    block_size: int, TOP_K: tl.constexpr, BINS: tl.constexpr, CHUNK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    release_next(OVERLAP)
    expert = tl.arange(0, BINS)
    wait_for_inputs(OVERLAP)
    table = _slot_table(experts, tokens, TOP_K, BINS, CHUNK)
    chosen = (table >= 0).to(tl.int32)
    if loads is None:
        totals, earlier = tl.sum(chosen, 0), tl.zeros((BINS,), tl.int32)
    else:
        in_all, in_earlier = tl.zeros((CHUNK, BINS), tl.int32), tl.zeros((CHUNK, BINS), tl.int32)
        for first in range(0, tl.num_programs(0), CHUNK):
            chunk = first + tl.arange(0, CHUNK)[:, None]
            load = tl.load(loads + chunk * BINS + expert[None, :], chunk < tl.num_programs(0), 0)
            in_all, in_earlier = in_all + load, in_earlier + tl.where(chunk < tl.program_id(0), load, 0)
        totals, earlier = tl.sum(in_all, 0), tl.sum(in_earlier, 0)
    stops = tl.cumsum(totals)
    starts = stops - totals
    tl.store(slots + (starts + earlier)[None, :] + tl.cumsum(chosen, 0) - 1, table, table >= 0)

    if tl.program_id(0) == 0:
        counts = tl.cdiv(totals, block_size)
        entries = blocks + 3 * (tl.cumsum(counts) - counts)
        for block in range(tl.max(counts)):
            start = starts + block * block_size
            tl.store(entries + 3 * block, expert, block < counts)
            tl.store(entries + 3 * block + 1, start, block < counts)
            tl.store(entries + 3 * block + 2, tl.minimum(start + block_size, stops), block < counts)
        tl.store(block_count, tl.sum(counts))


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
