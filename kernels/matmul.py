"""The tiled matrix product: grouped over experts, or dense where cuBLAS cannot do it or is slower."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from moeray.kernels import hopper_matmul
from moeray.kernels.activation import gated
from moeray.kernels.codes import BITS
from moeray.kernels.launch import launch, prefetch, release_next, wait_for_inputs
from moeray.kernels.matrix import Matrix
from moeray.kernels.permute import Permutation
from moeray.kernels.platform import platform_of
from moeray.kernels.quantize import Quantized, quantize
from moeray.kernels.splits import add_splits
from moeray.kernels.tiles import Tiles, tile_table
from moeray.kernels.unpacking import GROW, codes_in_word, shrunk_weights

PREFETCHED_WEIGHTS = tl.constexpr(12 << 20)  # a larger matrix would push itself out of the L2 cache


def rows_in_tile(rows: float, matrix: Matrix) -> int:
    """The tile height for a matrix that meets up to about this many rows: tall enough to read its weights only once."""
    platform = platform_of(matrix.values.device)
    if platform.deterministic:  # the height picks the tiles, and they fix the order of the sums
        return 64
    case = min(max(triton.next_power_of_2(int(rows)), 16), 256)
    if case >= 128 and matrix.values.dim() == 3 and hopper_matmul.suits(matrix):
        return 128
    default = {"BLOCK_M": min(case, 128 if matrix.code or matrix.values.itemsize == 2 else 64)}
    shape = "x".join(map(str, matrix.shape))
    return tile_table(platform).get("height", matrix.kind, shape, case, default=default)["BLOCK_M"]


def matmul(
    x: Tensor | Quantized,
    matrix: Matrix,
    *,
    is_gated: bool = False,
    limit: float = 0.0,
    dtype: torch.dtype | None = None,
    order: Permutation | None = None,
) -> Tensor:
    """x [rows, K] times `matrix` transposed; if `is_gated`, `swiglu` of that. A `Quantized` x needs a `dtype`.

    With an `order`, it takes the slots that `gated_experts` gave, and puts each back in its place.
    """
    out = _multiply(x, matrix, is_gated, limit, dtype or (x[0] if isinstance(x, tuple) else x).dtype, order)
    assert isinstance(out, Tensor)
    return out


def gated_experts(x: Tensor, matrix: Matrix, limit: float, order: Permutation) -> Tensor | Quantized:
    """The gated product of each slot's token and expert, sorted by expert."""
    return _multiply(x, matrix, True, limit, x.dtype, order)


def _multiply(
    x: Tensor | Quantized, matrix: Matrix, is_gated: bool, limit: float, dtype: torch.dtype, order: Permutation | None
) -> Tensor | Quantized:
    x, x_scales = x if isinstance(x, tuple) else quantize(x, matrix.fp8_group) if matrix.fp8_group else (x, None)
    if dtype.itemsize == 2 and _fills_hopper(len(x), matrix, is_gated, order):
        return hopper_matmul.multiply(x, x_scales, matrix, is_gated, limit, dtype, order)

    (weight_rows, columns), gathers = matrix.shape[-2:], order is not None and is_gated
    outputs = weight_rows // 2 if is_gated else weight_rows
    shape = len(x) if order is None else len(order.slots), outputs
    block_m = rows_in_tile(len(x), matrix) if order is None else order.block_size
    tiles = dict(_tiles(matrix, block_m, is_gated))
    if matrix.code and x.itemsize == 4:  # packed tiles are sized for inputs of 16 bits
        tiles["num_stages"] = 2
    block_n, block_k, programs_each = tiles["BLOCK_N"], tiles["BLOCK_K"], tiles.pop("programs_each")
    splits = tiles.setdefault("SPLITS", 1)
    out = x.new_empty(splits, *shape, dtype=dtype if splits == 1 else torch.float32)
    blocks = triton.cdiv(len(x), block_m) if order is None else len(order.blocks)
    programs = blocks * triton.cdiv(outputs, block_n)
    if programs_each:
        programs = min(programs, programs_each * platform_of(x.device).processors)
    # A gated tile takes the same rows of the gate and up matrices.
    halves = matrix.values.view(-1, outputs, matrix.values.shape[-1])
    tile = [2 if is_gated else 1, block_n, block_k // codes_in_word(matrix.code)]
    launch(
        _matmul, (programs, splits), out, x if gathers else TensorDescriptor.from_tensor(x, [block_m, block_k]),
        x_scales, TensorDescriptor.from_tensor(halves, tile), *matrix, *(order[:3] if order else [None] * 3), len(x),
        N=outputs, K=columns, SCALE_N=matrix.block[0], SCALE_K=matrix.block[1], PART=math.gcd(matrix.block[1], block_k),
        TOP_K=order.top_k if order else 1, HALVES=2 if is_gated else 1, GATHER=gathers, PERSISTENT=programs_each > 0,
        LIMIT=limit, BLOCK_M=block_m, STAGES=tiles["num_stages"], **tiles,
    )  # fmt: skip
    return out[0] if splits == 1 else add_splits(out, dtype)


def _fills_hopper(rows: int, matrix: Matrix, is_gated: bool, order: Permutation | None) -> bool:
    """Whether the product has enough rows for the Hopper kernel's large tiles."""
    platform = platform_of(matrix.values.device)
    if platform.deterministic or not hopper_matmul.suits(matrix):
        return False
    if order:  # it needs gathered tokens, and in 16 bits that took 1,030 us for 8,192 of them against our 860
        return order.block_size == 128 and not (is_gated and matrix.scales is None)
    return triton.next_power_of_2(rows) // 128 * len(matrix.values) // 256 >= 0.9 * platform.processors


def _tiles(matrix: Matrix, block_m: int, is_gated: bool) -> Tiles:
    values, platform = matrix.values, platform_of(matrix.values.device)
    block_n = 64 if is_gated or block_m <= 32 else 128
    block_k = (256 if block_m <= 32 else 128) // values.itemsize
    if matrix.fp8_group:  # a tile lies inside one block
        block_n, block_k = min(block_n, matrix.block[0]), matrix.block[1]
    stage_bytes = (block_m + block_n * (2 if is_gated else 1)) * block_k * values.itemsize
    stages = max(2, min(4, platform.shared_memory // 2 // stage_bytes))
    warps = 8 if block_m >= 128 else 4
    if matrix.code:  # measured on INT4 and MXFP4
        width = 64 if block_m <= 32 and values.dim() == 2 else 128
        block_n, stages, warps = width // (2 if is_gated else 1), 4, 4
        block_k = 64 if block_m >= 128 else 256 if width == 64 and BITS[matrix.code] == 4 else 128
    default = {"BLOCK_N": block_n, "BLOCK_K": block_k, "num_warps": warps, "num_stages": stages, "programs_each": 0}
    shape, block = "x".join(map(str, matrix.shape)), "x".join(map(str, matrix.block))
    name = "gated_matmul" if is_gated else "matmul"
    return tile_table(platform).get(name, matrix.kind, shape, block, block_m, default=default)


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    out: tl.tensor, x: tl.tensor, x_scales: tl.tensor, weights: tl.tensor, values: tl.tensor, scales: tl.tensor,
    zeros: tl.tensor, factors: tl.tensor, CODE: tl.constexpr, slots: tl.tensor, blocks: tl.tensor,
    block_count: tl.tensor, rows: int, N: tl.constexpr, K: tl.constexpr, SCALE_N: tl.constexpr, SCALE_K: tl.constexpr,
    PART: tl.constexpr, TOP_K: tl.constexpr, HALVES: tl.constexpr, GATHER: tl.constexpr,
    PERSISTENT: tl.constexpr, SPLITS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    LIMIT: tl.constexpr, STAGES: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """`weights` describes `values` to the copy engine. With `SPLITS`, each sums a part of K into its own `out`.

    A packed tile has a scale for each `PART` columns.
    """
    # Hopper's tensor cores want 64 rows on the left, and take only that side from registers, so the weights go there.
    SWAP: tl.constexpr = BLOCK_M < 64 or CODE is not None
    EACH: tl.constexpr = codes_in_word(CODE)
    WIDTH: tl.constexpr = HALVES * BLOCK_N
    STEPS: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    OWN_STEPS: tl.constexpr = STEPS // SPLITS
    ACROSS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    first_step = tl.program_id(1) * OWN_STEPS
    if (
        blocks is None and BLOCK_M < 64 and HALVES == 1 and K % BLOCK_K == 0
    ):  # few rows: the time goes to reading weights
        release_next(OVERLAP)
        own = tl.program_id(0) * BLOCK_N + tl.arange(0, 128)
        size = OWN_STEPS * BLOCK_K // EACH * values.dtype.element_ty.primitive_bitwidth // 8
        fetched = (tl.arange(0, 128) < BLOCK_N) & (own < N) & (N * K <= PREFETCHED_WEIGHTS)
        prefetch(
            values + own.to(tl.int64) * (K // EACH) + first_step * (BLOCK_K // EACH),
            tl.where(fetched, size, 0),
            OVERLAP,
        )
    wait_for_inputs(OVERLAP)
    release_next(OVERLAP)
    down = tl.cdiv(rows, BLOCK_M) if blocks is None else tl.load(block_count)
    for tile in tl.range(tl.program_id(0), down * ACROSS, tl.num_programs(0), flatten=PERSISTENT):
        if blocks is None:
            block, across = tl.swizzle2d(tile // ACROSS, tile % ACROSS, down, ACROSS, 16)
            expert, start, stop = 0, block * BLOCK_M, rows
        else:
            entry, across = blocks + 3 * (tile // ACROSS), tile % ACROSS
            expert, start, stop = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
        source = tl.minimum(start + tl.arange(0, BLOCK_M), stop - 1)
        if GATHER:
            source = tl.load(slots + source) // TOP_K
        lane = tl.expand_dims(tl.arange(0, WIDTH), 1 if SWAP else 0)
        weight_row = (expert * HALVES + lane // BLOCK_N) * N + tl.minimum(across * BLOCK_N + lane % BLOCK_N, N - 1)

        total = tl.zeros((WIDTH, BLOCK_M) if SWAP else (BLOCK_M, WIDTH), tl.float32)
        for own_step in tl.range(OWN_STEPS, num_stages=STAGES):
            step = first_step + own_step
            if GATHER:
                column = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
                wanted = (column < K) | (K % BLOCK_K == 0)
                if CODE is not None:  # copies of the last row would weigh as much as the weights
                    wanted &= (start + tl.arange(0, BLOCK_M) < stop)[:, None]
                piece = tl.load(x + source[:, None] * K + column, wanted, 0.0)
            else:
                piece = x.load([start, step * BLOCK_K])
            weight = weights.load([expert * HALVES, across * BLOCK_N, step * (BLOCK_K // EACH)])
            weight = weight.reshape(WIDTH, BLOCK_K // EACH)
            if CODE is not None:
                part = step * (BLOCK_K // PART) + tl.arange(0, BLOCK_K // PART)[None, :]
                at = weight_row * (K // SCALE_K) + part // (SCALE_K // PART)
                inside = (part < K // PART) | (K % BLOCK_K == 0)
                scale, zero = tl.load(scales + at, inside, 0), None if zeros is None else tl.load(zeros + at, inside, 0)
                weight = shrunk_weights(weight, scale, zero, CODE, factors is not None, piece.dtype)
            left, right = (weight, piece.T) if SWAP else (piece, weight.T)
            if scales is None or CODE is not None:
                total = tl.dot(left, right, total, input_precision="ieee")
                if OVERLAP and (CODE is not None or (SWAP and HALVES == 2)):  # the weights pass through registers
                    # A use that costs nothing, so that the product ends here. Triton 3.6 would leave it running on
                    # Hopper, and put the next step's weights into the registers that it still reads.
                    total = tl.inline_asm_elementwise("mov.f32 $0, $1;", "=f,f", [total], tl.float32, True, 1)
            else:  # each block is summed apart: tensor cores add FP8 products in low precision
                at = scales + (expert * HALVES * N + across * BLOCK_N) // SCALE_N * STEPS + step
                x_scale = tl.expand_dims(tl.load(x_scales + source * STEPS + step), 0 if SWAP else 1)
                scale = x_scale * tl.load(at)
                if HALVES == 2:
                    is_gate = tl.expand_dims(tl.arange(0, WIDTH) < BLOCK_N, 1 if SWAP else 0)
                    scale = tl.where(is_gate, scale, x_scale * tl.load(at + N // SCALE_N * STEPS))
                total += tl.dot(left, right) * scale

        if CODE is not None and (x.dtype.element_ty if GATHER else x.dtype) != tl.float16:
            total *= GROW
        if factors is not None:
            total *= tl.load(factors + weight_row)
        result = total.T if SWAP else total
        if HALVES == 2:
            gate, up = result.reshape(BLOCK_M, 2, BLOCK_N).permute(0, 2, 1).split()
            result = gated(gate, up, LIMIT)
        row, output = start + tl.arange(0, BLOCK_M), across * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        target = row + tl.program_id(1) * rows if blocks is None or GATHER else tl.load(slots + row, row < stop, 0)
        tl.store(out + target.to(tl.int64)[:, None] * N + output, result, (row < stop)[:, None] & (output < N))
