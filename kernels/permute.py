"""Sorts tokens by expert, and mixes the experts' outputs back. A *slot* is one choice of one token."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeray.kernels.launch import kernel, launch, release_next, wait_for_inputs

CHUNKS = {32: 4, 256: 8, 1024: 8}  # tokens that a program may take, and its warps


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

    It is a counting sort with no atomics: each program places one expert's slots from one chunk of tokens. A token's
    experts are distinct.
    """
    out, (tokens, top_k) = _allocate(experts, count, block_size), experts.shape
    chunk = next((size for size in CHUNKS if tokens <= size), max(CHUNKS))
    chunks, bins, loads = triton.cdiv(tokens, chunk), max(triton.next_power_of_2(count), 32), None
    sizes = {"TOP_K": top_k, "BLOCK_K": triton.next_power_of_2(top_k), "BINS": bins, "CHUNK": chunk}
    if tokens > 256:
        loads = experts.new_empty(chunks, bins)
        launch(_count, (chunks,), loads, experts, tokens, **sizes, num_warps=16)
    launch(_permute, (chunks, count), *out[:3], experts, loads, tokens, block_size, **sizes, num_warps=CHUNKS[chunk])
    return out


@triton.jit
def _choices(
    experts: tl.tensor, tokens: int, TOP_K: tl.constexpr, BLOCK_K: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tuple:
    """The slots of this program's chunk, and their experts, both [CHUNK, BLOCK_K]."""
    token, choice = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)[:, None], tl.arange(0, BLOCK_K)
    return token * TOP_K + choice, tl.load(experts + token * TOP_K + choice, (token < tokens) & (choice < TOP_K), -1)


@triton.jit
def _loads_of(chosen: tl.tensor, BINS: tl.constexpr) -> tl.tensor:
    flat = tl.ravel(chosen)
    return tl.histogram(flat, BINS, flat >= 0)


@triton.jit(do_not_specialize=["tokens"])
def _count(
    loads: tl.tensor, experts: tl.tensor, tokens: int,
    TOP_K: tl.constexpr, BLOCK_K: tl.constexpr, BINS: tl.constexpr, CHUNK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    release_next(OVERLAP)
    wait_for_inputs(OVERLAP)
    chosen = _choices(experts, tokens, TOP_K, BLOCK_K, CHUNK)[1]
    tl.store(loads + tl.program_id(0) * BINS + tl.arange(0, BINS), _loads_of(chosen, BINS))


@triton.jit(do_not_specialize=["tokens", "block_size"])
def _permute(
    slots: tl.tensor, blocks: tl.tensor, block_count: tl.tensor, experts: tl.tensor, loads: tl.tensor, tokens: int,
    block_size: int, TOP_K: tl.constexpr, BLOCK_K: tl.constexpr, BINS: tl.constexpr, CHUNK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    release_next(OVERLAP)
    chunk, expert, bins, lane = tl.program_id(0), tl.program_id(1), tl.arange(0, BINS), tl.arange(0, 32)
    wait_for_inputs(OVERLAP)
    slot, chosen = _choices(experts, tokens, TOP_K, BLOCK_K, CHUNK)
    earlier = 0
    if loads is None:
        totals = _loads_of(chosen, BINS)
    else:
        totals = tl.zeros((BINS,), tl.int32)
        for first in range(0, tl.num_programs(0), 8):
            other = first + tl.arange(0, 8)[:, None]
            load = tl.load(loads + other * BINS + bins[None, :], other < tl.num_programs(0), 0)
            totals += tl.sum(load, 0)
            earlier += tl.sum(tl.where((other < chunk) & (bins[None, :] == expert), load, 0))
    start, own = tl.sum(tl.where(bins < expert, totals, 0)), tl.max(tl.where(chosen == expert, slot, -1), 1)
    tl.store(slots + start + earlier + tl.cumsum((own >= 0).to(tl.int32)) - 1, own, own >= 0)

    if chunk == 0:
        total = tl.sum(tl.where(bins == expert, totals, 0))
        before, count = tl.sum(tl.where(bins < expert, tl.cdiv(totals, block_size), 0)), tl.cdiv(total, block_size)
        for first in range(0, count, 32):
            block = first + lane
            entries = blocks + 3 * (before + block)
            tl.store(entries, expert, block < count)
            tl.store(entries + 1, start + block * block_size, block < count)
            tl.store(entries + 2, start + tl.minimum((block + 1) * block_size, total), block < count)
        tl.store(block_count, before + count, expert == tl.num_programs(1) - 1)


def gather_reference(x: Tensor, scales: Tensor, order: Permutation) -> tuple[Tensor, Tensor]:
    tokens = (order.slots // order.top_k).clamp(0, len(x) - 1)
    return x[tokens], scales[tokens]


@kernel(gather_reference)
def gather(x: Tensor, scales: Tensor, order: Permutation) -> tuple[Tensor, Tensor]:
    """Each sorted slot's row of x [tokens, width], and of its `scales`. Rows past the last block are undefined."""
    count, width, groups = len(order.slots), x.shape[1], scales.shape[1]
    out, out_scales = x.new_empty(count, width), scales.new_empty(count, groups)
    block = triton.next_power_of_2(width)
    rows = max((16 << 10) // (block * x.itemsize), 1)
    launch(
        _gather, (triton.cdiv(count, rows),), out, out_scales, x, scales, *order[:3], count, TOP_K=order.top_k,
        WIDTH=width, GROUPS=groups, ROWS=rows, BLOCK=block, BLOCK_G=triton.next_power_of_2(groups), num_warps=8,
    )  # fmt: skip
    return out, out_scales


@triton.jit(do_not_specialize=["count"])
def _gather(
    out: tl.tensor, out_scales: tl.tensor, x: tl.tensor, scales: tl.tensor, slots: tl.tensor, blocks: tl.tensor,
    block_count: tl.tensor, count: int, TOP_K: tl.constexpr, WIDTH: tl.constexpr, GROUPS: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, BLOCK_G: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    release_next(OVERLAP)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column, group = tl.arange(0, BLOCK)[None, :], tl.arange(0, BLOCK_G)[None, :]
    wait_for_inputs(OVERLAP)
    token, filled = (tl.load(slots + row, row < count, 0) // TOP_K).to(tl.int64), tl.load(block_count)
    used = row < tl.load(blocks + 3 * filled - 1, filled > 0, 0)
    inside = used & (column < WIDTH)
    values = tl.load(x + token * WIDTH + column, inside, eviction_policy="evict_last")
    tl.store(out + row * WIDTH + column, values, inside, eviction_policy="evict_first")
    inside = used & (group < GROUPS)
    tl.store(out_scales + row * GROUPS + group, tl.load(scales + token * GROUPS + group, inside), inside)


def mix_reference(outputs: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    weighted = outputs.unflatten(0, experts.shape).float() * weights[..., None]
    return weighted.where(experts[..., None] >= 0, 0).sum(1).to(outputs.dtype)


@kernel(mix_reference)
def mix(outputs: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    """Each token's weighted sum of `outputs` [tokens * top_k, width], over its slots that have an expert."""
    (tokens, top_k), width = experts.shape, outputs.shape[1]
    out, block = outputs.new_empty(tokens, width), 1024
    launch(
        _mix, (tokens * triton.cdiv(width, block),), out, outputs, experts, weights, WIDTH=width, TOP_K=top_k,
        BLOCK_K=triton.next_power_of_2(top_k), BLOCK=block, maxnreg=80,  # left to 32 registers, it loads in four rounds
    )  # fmt: skip
    return out


@triton.jit
def _mix(
    out: tl.tensor, outputs: tl.tensor, experts: tl.tensor, weights: tl.tensor,
    WIDTH: tl.constexpr, TOP_K: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    release_next(OVERLAP)
    blocks = tl.cdiv(WIDTH, BLOCK)
    token, choice = (tl.program_id(0) // blocks).to(tl.int64), tl.arange(0, BLOCK_K)[:, None]
    slot, column = token * TOP_K + choice, tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    wait_for_inputs(OVERLAP)
    parts = tl.load(outputs + slot * WIDTH + column, (choice < TOP_K) & (column < WIDTH), eviction_policy="evict_first")
    used, weight = tl.load(experts + slot, choice < TOP_K, -1) >= 0, tl.load(weights + slot, choice < TOP_K)
    tl.store(out + token * WIDTH + column, tl.sum(tl.where(used, parts * weight, 0.0), 0), column < WIDTH)
