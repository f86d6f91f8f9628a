"""Absorbed latent attention for streams on Hopper. One block of keys arrives while eight warps work on the one before.

A product has 64 rows, one for each head; with 16 heads the rest are padding, and memory is still the limit.
"""

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from moeray.kernels.kv_quantize import widen
from moeray.kernels.latent_plan import HOPPER_WIDTHS
from moeray.kernels.latent_store import Latents
from moeray.kernels.launch import launch, release_next, wait_for_inputs
from moeray.kernels.ring import ROWS, copy_block, synchronize

C, R, D = map(gl.constexpr, HOPPER_WIDTHS[:3])
KEYS = gl.constexpr(64)
# Each group of four warps scores half of the keys, and sums half of the channels.
SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, KEYS.value // 2, 16]))
TOTAL = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, C.value // 2, 16]))
IN_MEMORY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0]))
OPERAND = gl.constexpr(gl.NVMMASharedLayout(128, 16))


def attend_splits(
    partials: Tensor, log_sums: Tensor, absorbed: Tensor, queries: Tensor, cache: Latents, page_table: Tensor,
    splits: Tensor, scale: float,
) -> None:  # fmt: skip
    """Each split's mean latents and their log2 mass. `queries` give their rotary part, and `absorbed` the rest."""
    entries, heads = cache.values.flatten(0, 1), queries.shape[1]

    def described(width: int) -> TensorDescriptor:
        layout = gl.NVMMASharedLayout(min(width * entries.itemsize, 128), 8 * entries.itemsize)
        return TensorDescriptor.from_tensor(entries, [KEYS.value, width], layout)

    launch(
        _attend_hopper_splits, (len(splits) * triton.cdiv(heads, ROWS.value),), partials, log_sums, absorbed, queries,
        described(C.value), described(R.value), cache.scales, page_table, splits, page_table.stride(0), scale,
        QUERY_STRIDE=queries.stride(0), HEADS=heads, PAGE=cache.values.shape[1], num_warps=8,
    )  # fmt: skip


@gluon.jit
def _slot(pages: gl.tensor, key: gl.tensor, stop: gl.tensor, PAGE: gl.constexpr) -> gl.tensor:
    return gl.load(pages + key // PAGE, key < stop, 0) * PAGE + key % PAGE


@gluon.jit
def _fetch(sources: gl.tuple, stages: gl.tuple, stage: gl.tensor, slot: gl.tensor, wanted: gl.tensor) -> None:
    full = stages[2].index(stage)
    mbarrier.expect(full, sources[0].block_type.nbytes + sources[1].block_type.nbytes, pred=wanted)
    copy_block(sources[0], [slot, 0], full, stages[0].index(stage), pred=wanted)
    copy_block(sources[1], [slot, C], full, stages[1].index(stage), pred=wanted)


@gluon.jit
def _share(rows: gl.tensor, inside: gl.tensor, WIDTH: gl.constexpr, dtype: gl.constexpr) -> gl.tensor:
    loaded = gl.load(rows + gl.arange(0, WIDTH, gl.SliceLayout(0, IN_MEMORY))[None, :], inside, 0.0)
    return gl.allocate_shared_memory(dtype, [ROWS, WIDTH], OPERAND, loaded.to(dtype))


@gluon.jit(do_not_specialize=["table_stride"])
def _attend_hopper_splits(
    partials: gl.tensor, log_sums: gl.tensor, absorbed: gl.tensor, queries: gl.tensor, latents: gl.tensor,
    keys: gl.tensor, scales: gl.tensor, page_table: gl.tensor, splits: gl.tensor, table_stride: int, scale: float,
    QUERY_STRIDE: gl.constexpr, HEADS: gl.constexpr, PAGE: gl.constexpr, OVERLAP: gl.constexpr,
) -> None:  # fmt: skip
    DTYPE: gl.constexpr = latents.dtype if scales is None else gl.float16
    PARTS: gl.constexpr = (HEADS + ROWS - 1) // ROWS
    release_next(OVERLAP)
    index, first_head = gl.program_id(0) // PARTS, gl.program_id(0) % PARTS * ROWS
    piece = splits + 5 * index
    token, count, row = gl.load(piece).to(gl.int64), gl.load(piece + 1), gl.load(piece + 2)
    start, stop, pages = gl.load(piece + 3), gl.load(piece + 4), page_table + row * table_stride
    slot, next_slot = _slot(pages, start, stop, PAGE), _slot(pages, start + KEYS, stop, PAGE)
    wait_for_inputs(OVERLAP)
    if count > 0:
        stages = (
            gl.allocate_shared_memory(latents.dtype, [2, KEYS, C], latents.layout),
            gl.allocate_shared_memory(keys.dtype, [2, KEYS, R], keys.layout),
            gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout()),
        )
        for stage in gl.static_range(2):
            mbarrier.init(stages[2].index(stage), 1)
        fence_async_shared()
        synchronize()
        _fetch((latents, keys), stages, 0, slot, start < stop)
        _fetch((latents, keys), stages, 1, next_slot, start + KEYS < stop)
        head = first_head + gl.arange(0, ROWS, gl.SliceLayout(1, IN_MEMORY))[:, None]
        query = _share(absorbed + (token * HEADS + head) * C, head < HEADS, C, DTYPE)
        rotary = _share(queries + token * QUERY_STRIDE + head * (D + R) + D, head < HEADS, R, DTYPE)
        shares = gl.allocate_shared_memory(DTYPE, [ROWS, KEYS], OPERAND)
        if scales is not None:
            block = gl.allocate_shared_memory(DTYPE, [KEYS, C], OPERAND)
            turned = gl.allocate_shared_memory(DTYPE, [KEYS, R], OPERAND)
            pairs = scales + 2 * gl.arange(0, KEYS, gl.SliceLayout(1, IN_MEMORY))[:, None]
            gain, key_gain = gl.load(pairs + 2 * slot.to(gl.int64)), gl.load(pairs + 2 * slot.to(gl.int64) + 1)
        fence_async_shared()
        synchronize()

        total, mass = gl.zeros([ROWS, C], gl.float32, TOTAL), gl.zeros([ROWS, KEYS], gl.float32, SCORES)
        highest = gl.full([ROWS], -1e30, gl.float32, gl.SliceLayout(1, SCORES))
        for turn in range(gl.cdiv(stop - start, KEYS)):
            first, own = start + turn * KEYS, turn % 2
            later_slot = _slot(pages, first + 2 * KEYS, stop, PAGE)
            mbarrier.wait(stages[2].index(own), turn // 2 & 1)
            if scales is None:
                latent, key = stages[0].index(own), stages[1].index(own)
            else:
                for part in gl.static_range(0, C, 128):
                    stored = stages[0].index(own).slice(part, 128, 1).load(IN_MEMORY)
                    block.slice(part, 128, 1).store(widen(stored) * gain)
                turned.store(widen(stages[1].index(own).load(IN_MEMORY)) * key_gain)
                ahead = pairs + 2 * next_slot.to(gl.int64)
                latent, key, gain, key_gain, next_slot = block, turned, gl.load(ahead), gl.load(ahead + 1), later_slot
                fence_async_shared()
                synchronize()
            scores = warpgroup_mma(query, latent.permute((1, 0)), gl.zeros_like(mass), use_acc=False, is_async=True)
            scores = warpgroup_mma_wait(0, deps=[warpgroup_mma(rotary, key.permute((1, 0)), scores, is_async=True)])
            exists = gl.arange(0, KEYS, gl.SliceLayout(0, SCORES))[None, :] < stop - first
            scores = gl.where(exists, scores * scale, -float("inf"))
            raised = gl.maximum(highest, gl.max(scores, 1))
            weights, decay = gl.exp2(scores - raised[:, None]), gl.exp2(highest - raised)
            highest, mass = raised, mass * decay[:, None] + weights
            shares.store(weights.to(DTYPE))
            total *= gl.convert_layout(decay, gl.SliceLayout(1, TOTAL))[:, None]
            fence_async_shared()
            synchronize()
            total = warpgroup_mma_wait(0, deps=[warpgroup_mma(shares, latent, total, is_async=True)])
            synchronize()
            _fetch((latents, keys), stages, own, later_slot, first + 2 * KEYS < stop)

        summed = gl.convert_layout(gl.maximum(gl.sum(mass, 1), 1.0), gl.SliceLayout(1, TOTAL))  # less only with no keys
        target = first_head + gl.arange(0, ROWS, gl.SliceLayout(1, TOTAL))
        at = (index * HEADS + target[:, None]) * C + gl.arange(0, C, gl.SliceLayout(0, TOTAL))[None, :]
        gl.store(partials + at, total * (1.0 / summed)[:, None], target[:, None] < HEADS)
        log_sum = gl.convert_layout(highest, gl.SliceLayout(1, TOTAL)) + gl.log2(summed)
        gl.store(log_sums + index * HEADS + target, log_sum, target < HEADS)
