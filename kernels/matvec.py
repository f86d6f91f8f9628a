"""Matrix-vector products, for steps of so few tokens that the time goes to reading weights.

A program loads all of its weights into registers before it waits for its input, so the memory bus stays busy
through the small kernels ahead of it. Activations stay in full precision, also against FP8 weights.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeray.kernels.activation import gated
from moeray.kernels.launch import launch, prefetch, release_next, wait_for_inputs
from moeray.kernels.matrix import Matrix
from moeray.kernels.norm import Norm, add_branch
from moeray.kernels.platform import platform_of
from moeray.kernels.tiles import Tiles, tile_table
from moeray.kernels.unpacking import (
    GROW,
    SHRINK,
    codes_in_word,
    dot_chunks,
    goes_in_pairs,
    midpoint,
    raw_codes,
    units,
    weight_pairs,
    widened,
)

# Columns that a thread holds together. Weights and inputs of any type then share a layout, and no barrier is needed.
RUN = tl.constexpr(8)
ASKERS = tl.constexpr(128)  # the programs that prefetch: few enough to be among those that start early, and wait


def matvec(
    x: Tensor,
    matrix: Matrix,
    *,
    is_gated: bool = False,
    limit: float = 0.0,
    dtype: torch.dtype | None = None,
    experts: Tensor | None = None,
    norming: tuple[Tensor, Norm, Tensor, Tensor] | None = None,
    ahead: Matrix | None = None,
) -> Tensor:
    """Each token of x [tokens, K] times `matrix`, or times each of its `experts` [tokens, top_k].

    With `norming` = (residual, norm, normed, summed), the one token first goes through `add_norm`, whose results are
    written to the last two. The memory bus is idle until `experts` are chosen, so meanwhile the start of `ahead` is
    brought to the L2 cache.
    """
    rows, columns = matrix.shape[-2:]
    outputs = rows // 2 if is_gated else rows
    top_k = 1 if experts is None else experts.shape[1]
    out = x.new_empty(len(x) * top_k, outputs, dtype=dtype)
    residual, norm, normed, summed = norming or (None, (None, 0.0, 0.0), None, None)
    tiles = _tiles("matvec", matrix, outputs, top_k, rows_each=2 if is_gated else 1)
    asked = 0 if ahead is None or len(x) > 1 else _bytes_asked(ahead)
    launch(
        _matvec, (triton.cdiv(outputs, tiles["BLOCK_N"]), len(out)), out, x, *matrix, experts, residual, *norm, normed,
        summed, ahead.values.view(torch.uint8) if ahead and asked else None, ASKED=asked, N=outputs, K=columns,
        SCALE_N=matrix.block[0], SCALE_K=matrix.block[1], TOP_K=top_k, GATED=is_gated, LIMIT=limit, **tiles,
    )  # fmt: skip
    return out


def mix_matvec(hidden: Tensor, matrix: Matrix, experts: Tensor, weights: Tensor) -> Tensor:
    """For each token, the sum over its `experts` of weight * (the expert's matrix times its row of `hidden`)."""
    (tokens, top_k), (outputs, columns) = experts.shape, matrix.shape[-2:]
    out = hidden.new_empty(tokens, outputs)
    block_e = triton.next_power_of_2(top_k)
    tiles = _tiles("mix_matvec", matrix, outputs, 1, rows_each=top_k, side_by_side=block_e)
    launch(
        _mix_matvec, (triton.cdiv(outputs, tiles["BLOCK_N"]), tokens), out, hidden, *matrix, experts, weights,
        N=outputs, K=columns, SCALE_N=matrix.block[0], SCALE_K=matrix.block[1], TOP_K=top_k,
        BLOCK_E=block_e, **tiles,
    )  # fmt: skip
    return out


def _bytes_asked(ahead: Matrix) -> int:
    """By each asker. Too many would delay the router."""
    table, shape = tile_table(platform_of(ahead.values.device)), "x".join(map(str, ahead.shape))
    eighths = table.get("ahead", ahead.kind, shape, default={"eighths": 0})["eighths"]
    return ahead.values.nbytes * eighths // 8 // ASKERS.value // 16 * 16


def _tiles(name: str, matrix: Matrix, outputs: int, copies: int, rows_each: int, side_by_side: int = 1) -> Tiles:
    """By default a program holds about 32 KiB of weights, 64 registers a thread. Warps take rows `side_by_side`."""
    values, platform, columns = matrix.values, platform_of(matrix.values.device), matrix.shape[-1]
    output_bytes = triton.next_power_of_2(rows_each * values.shape[-1] * values.itemsize)
    to_fill_the_gpu = triton.next_power_of_2(triton.cdiv(outputs * copies, platform.processors))
    block_n = min(max(32768 // output_bytes, 1), to_fill_the_gpu, 16)
    default = {"BLOCK_N": block_n, "num_warps": min(max(block_n * output_bytes // 8192, 4), 16)}
    run = _run(matrix.code)
    if matrix.code:  # a thread takes a chunk, and as many rows as it can: it prepares that chunk's inputs only once
        widths = [warps for warps in (16, 8, 4, 2, 1) if warps == 1 or warps * side_by_side <= 16]
        pieces = {warps: triton.cdiv(columns, 32 * run * warps) for warps in widths}
        across = min(widths, key=lambda warps: (max(pieces[warps], 3), pieces[warps] * warps))  # the least padding
        rows = triton.next_power_of_2(triton.cdiv(8, pieces[across]))
        block_n = min(max(rows // (rows_each if side_by_side == 1 else 2), 1), to_fill_the_gpu)
        default = {"BLOCK_N": block_n, "num_warps": across * side_by_side}
    tiles = tile_table(platform).get(name, matrix.kind, f"{copies}x{outputs}x{rows_each}x{columns}", default=default)
    on_tensor_cores = matrix.code in ("fp4", "fp8")  # integers unpack so cheaply that they gain nothing there
    return {"TENSOR": on_tensor_cores} | tiles | {"BLOCK_K": 32 * run * max(tiles["num_warps"] // side_by_side, 1)}


@triton.constexpr_function
def _run(code: str | None) -> int:
    """The columns that a thread holds together: a chunk, if they are packed."""
    return RUN.value if code is None else 4 * codes_in_word(code)


@triton.jit
def _columns(START: tl.constexpr, BLOCK_K: tl.constexpr, CODE: tl.constexpr) -> tl.tensor:
    """Where to load a piece of inputs. A thread loads 16 bytes at a time, so its chunk is spread over a third axis.

    Triton spreads threads over the contiguous axis, and then over the others from the first on.
    """
    if CODE is None:
        column = tl.arange(0, BLOCK_K)[None, :]
    else:
        chunk = _run(CODE) * tl.arange(0, BLOCK_K // _run(CODE))[:, None, None, None]
        column = RUN * tl.arange(0, _run(CODE) // RUN)[None, None, :, None] + chunk + tl.arange(0, RUN)
    return START + column


@triton.jit
def _in_order(piece: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    """From the shape of `_columns` to [rows, BLOCK_K]."""
    return piece if CODE is None else piece.permute(1, 0, 2, 3).reshape(piece.shape[1], piece.shape[0] * _run(CODE))


@triton.jit
def _load_inputs(
    rows: tl.tensor, wanted: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr, CODE: tl.constexpr
) -> tl.tuple:
    """As `_load_rows`, in the shape of `_columns`."""
    pieces = ()
    for start in tl.static_range(0, K, BLOCK_K):
        column = _columns(start, BLOCK_K, CODE)
        pieces += (tl.load(rows + column, wanted & (column < K), 0.0),)  # type: ignore[assignment]
    return pieces


@triton.jit
def _load_rows(rows: tl.tensor, wanted: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr) -> tl.tuple:
    """Whole rows, given pointers [rows, 1] to their starts, as a tuple of [rows, BLOCK_K] pieces."""
    pieces = ()
    for start in tl.static_range(0, K, BLOCK_K):
        column = start + tl.arange(0, BLOCK_K)[None, :]
        at = tl.max_contiguous(rows + column, (1, RUN))
        pieces += (tl.load(at, wanted & (column < K), 0.0, eviction_policy="evict_first"),)  # type: ignore[assignment]
    return pieces


@triton.jit
def _load_scales(
    scales: tl.tensor, row: tl.tensor, wanted: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr,
    SCALE_N: tl.constexpr, SCALE_K: tl.constexpr, CODE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """For each piece of the rows in `row`'s block, the scale of each run. Zeros are loaded in the same way."""
    CHUNK: tl.constexpr = _run(CODE)
    STEP: tl.constexpr = min(CHUNK, SCALE_K)
    pieces = ()
    for start in tl.static_range(0, K, BLOCK_K):
        if scales is None:
            piece = 1.0 if CODE is None else midpoint(CODE)
        elif CODE is None:
            column = start + STEP * tl.arange(0, BLOCK_K // STEP)[None, :]
            piece = tl.load(scales + row // SCALE_N * (K // SCALE_K) + column // SCALE_K, wanted & (column < K), 0.0)
        else:  # transposed, so that each comes to the thread that has its chunk
            column = start + STEP * tl.arange(0, BLOCK_K // STEP)[:, None]
            at = tl.max_contiguous(scales + row.T * (K // SCALE_K) + column // SCALE_K, (CHUNK // STEP, 1))
            piece = tl.load(at, wanted.T & (column < K), 0).T
        pieces += (piece,)  # type: ignore[assignment]
    return pieces


@triton.jit
def _sum_runs(terms: tl.tensor, RUNS: tl.constexpr) -> tl.tensor:
    """[rows, RUNS]: the sums that a thread can make by itself."""
    return tl.sum(tl.reshape(terms, (terms.shape[0], RUNS, terms.shape[1] // RUNS)), 2)


@triton.jit
def _dot_runs(
    weights: tl.tensor, scales: tl.tensor, zeros: tl.tensor, vector: tl.tensor, CODE: tl.constexpr, FORM: tl.constexpr
) -> tl.tensor:
    """A piece times `vector`, summed over each run. For a packed one, times `SHRINK` too."""
    IS_E4M3: tl.constexpr = FORM[0]
    HAS_ZEROS: tl.constexpr = FORM[1]
    dtype: tl.constexpr = FORM[2]
    if CODE is None:
        sums = _sum_runs(weights.to(tl.float32) * vector, weights.shape[1] // RUN) * scales
    elif FORM[3] and goes_in_pairs(CODE, scales.dtype, dtype):
        pairs = weight_pairs(weights, scales, zeros if HAS_ZEROS else None, CODE, IS_E4M3, dtype)
        sums = dot_chunks(pairs, vector.to(dtype), CODE)
        if dtype == tl.float16:
            sums *= SHRINK
    else:
        vector = vector.to(tl.float32)
        lifted = vector * units(tl.arange(0, vector.shape[1])[None, :], CODE)
        sums = _sum_runs(raw_codes(weights, CODE, True) * lifted, scales.shape[1])
        if midpoint(CODE) > 0:
            sums -= zeros * (_sum_runs(vector, scales.shape[1]) * SHRINK)
        sums *= widened(scales, IS_E4M3)
    return sums


@triton.jit
def _growth(factors: tl.tensor, row: tl.tensor, wanted: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    """What a row's sum is still to be multiplied by."""
    growth = 1.0 if CODE is None else GROW
    return growth if factors is None else growth * tl.load(factors + row, wanted, 0.0)


@triton.jit
def _matvec(
    out: tl.tensor, x: tl.tensor, values: tl.tensor, scales: tl.tensor, zeros: tl.tensor, factors: tl.tensor,
    CODE: tl.constexpr, experts: tl.tensor, residual: tl.tensor, gains: tl.tensor, eps: float, branch_scale: float,
    normed: tl.tensor, summed: tl.tensor, ahead: tl.tensor, ASKED: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    SCALE_N: tl.constexpr, SCALE_K: tl.constexpr, TOP_K: tl.constexpr, GATED: tl.constexpr, LIMIT: tl.constexpr,
    TENSOR: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    EACH: tl.constexpr = codes_in_word(CODE)
    FORM: tl.constexpr = factors is not None, zeros is not None, x.dtype.element_ty, TENSOR
    slot = tl.program_id(1)
    first = tl.program_id(0) * BLOCK_N
    output = first + tl.arange(0, BLOCK_N)
    wanted = (output < N)[:, None] | (N % BLOCK_N == 0)
    if ASKED:
        asker = slot * tl.num_programs(0) + tl.program_id(0)
        if asker < ASKERS:
            offset = 8192 * tl.arange(0, BLOCK_K // _run(CODE))  # one for each thread, or several would ask for it
            prefetch(ahead + asker * ASKED + offset, tl.minimum(ASKED - offset, 8192), OVERLAP)
    if experts is not None:
        wait_for_inputs(OVERLAP)
        release_next(OVERLAP)  # after the wait, so that `_mix_matvec` may read the routing at once
        expert = tl.load(experts + slot)
        if CODE is not None:  # first, or they would queue behind the weights, and so would all of the unpacking
            inputs = _load_inputs(x + slot // TOP_K * K, True, K, BLOCK_K, CODE)
        if expert < 0:
            return
        first += expert * (2 * N if GATED else N)
    else:
        release_next(OVERLAP)
    own = tl.arange(0, BLOCK_N)
    rows = values + first.to(tl.int64) * (K // EACH) + own[:, None] * (K // EACH)
    scaled, has_scale = (first, True) if CODE is None else (first + own[:, None], wanted)  # a block has all the rows
    halves = ()
    for half in tl.static_range(1 + GATED):
        halves += ((  # type: ignore[assignment]
            _load_rows(rows + half * N * (K // EACH), wanted, K // EACH, BLOCK_K // EACH),
            _load_scales(scales, scaled + half * N, has_scale, K, BLOCK_K, SCALE_N, SCALE_K, CODE),
            _load_scales(zeros, scaled + half * N, has_scale, K, BLOCK_K, SCALE_N, SCALE_K, CODE),
            _growth(factors, first + half * N + own, output < N, CODE),
        ),)  # fmt: skip
    weights, gate_scales, gate_zeros, growth = halves[0]  # type: ignore[misc]
    ups, up_scales, up_zeros, up_growth = halves[GATED]  # type: ignore[misc, var-annotated]
    if residual is not None:
        gain = _load_inputs(gains, True, K, BLOCK_K, CODE)
    if experts is None:
        wait_for_inputs(OVERLAP)
    elif OVERLAP and CODE is not None:
        # The assembler would put each load off until its use. No load passes a wait, and no sum passes this way out,
        # which is never taken.
        wait_for_inputs(OVERLAP)
        if tl.inline_asm_elementwise("mov.u64 $0, %clock64;", "=l", [], tl.int64, is_pure=False, pack=1) < 0:
            return

    total, up_total, squares = 0.0, 0.0, 0.0
    for piece in tl.static_range(len(weights)):
        column = _columns(piece * BLOCK_K, BLOCK_K, CODE)
        if experts is not None and CODE is not None:
            vector = inputs[piece]
        elif residual is None:
            vector = tl.load(x + slot // TOP_K * K + column, column < K, 0.0)
        else:
            vector = tl.load(x + column, column < K, 0.0).to(tl.float32) * branch_scale
            vector += tl.load(residual + column, column < K, 0.0)  # left unrounded: every program would pay for that
            squares += _in_order(vector * vector, CODE)
            vector *= gain[piece]
        vector = _in_order(vector, CODE)
        total += _dot_runs(weights[piece], gate_scales[piece], gate_zeros[piece], vector, CODE, FORM)
        if GATED:
            up_total += _dot_runs(ups[piece], up_scales[piece], up_zeros[piece], vector, CODE, FORM)

    inverse_rms = 1.0 if residual is None else tl.rsqrt(tl.sum(tl.sum(squares, 1)) / K + eps)
    result = tl.sum(total, 1) * growth * inverse_rms
    if GATED:
        result = gated(result, tl.sum(up_total, 1) * up_growth * inverse_rms, LIMIT)
    tl.store(out + slot * N + output, result, output < N)
    if residual is not None:  # noqa: SIM102, one test is made while compiling and the other while running
        if first == 0:
            for piece in tl.static_range(len(weights)):
                column = _columns(piece * BLOCK_K, BLOCK_K, CODE)
                stream = add_branch(x + column, residual + column, column < K, branch_scale)
                tl.store(summed + column, stream, column < K)
                tl.store(normed + column, stream * inverse_rms * gain[piece], column < K)


@triton.jit
def _mix_matvec(
    out: tl.tensor, hidden: tl.tensor, values: tl.tensor, scales: tl.tensor, zeros: tl.tensor, factors: tl.tensor,
    CODE: tl.constexpr, experts: tl.tensor, shares: tl.tensor, N: tl.constexpr, K: tl.constexpr, SCALE_N: tl.constexpr,
    SCALE_K: tl.constexpr, TOP_K: tl.constexpr, TENSOR: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Here a piece's rows are one row of each of the token's experts."""
    EACH: tl.constexpr = codes_in_word(CODE)
    FORM: tl.constexpr = factors is not None, zeros is not None, hidden.dtype.element_ty, TENSOR
    release_next(OVERLAP)
    token, first = tl.program_id(1), tl.program_id(0) * BLOCK_N
    choice = tl.arange(0, BLOCK_E)[:, None]
    slot = token * TOP_K + choice
    expert, share = tl.load(experts + slot, choice < TOP_K, -1), tl.load(shares + slot, choice < TOP_K, 0.0)
    output, rows = tl.arange(0, BLOCK_N), ()
    for row in tl.static_range(BLOCK_N):
        own, wanted = expert * N + first + row, (expert >= 0) & ((first + row < N) | (N % BLOCK_N == 0))
        if row == 0 or CODE is not None:  # a block has all the rows
            row_scales = _load_scales(scales, own, wanted, K, BLOCK_K, SCALE_N, SCALE_K, CODE)
        rows += ((  # type: ignore[assignment]
            _load_rows(values + own.to(tl.int64) * (K // EACH), wanted, K // EACH, BLOCK_K // EACH),
            row_scales,
            _load_scales(zeros, own, wanted, K, BLOCK_K, SCALE_N, SCALE_K, CODE),
        ),)  # fmt: skip
    share *= _growth(factors, expert * N + first + output, (expert >= 0) & (first + output < N), CODE)
    wait_for_inputs(OVERLAP)

    if CODE is not None:
        slot, expert = slot[None, :, :, None], expert[None, :, :, None]
    vectors = _load_inputs(hidden + slot * K, expert >= 0, K, BLOCK_K, CODE)
    totals = tl.zeros((BLOCK_E, BLOCK_N), tl.float32)
    for row in tl.static_range(BLOCK_N):
        weights, row_scales, row_zeros = rows[row]  # type: ignore[misc, var-annotated]
        total = 0.0
        for piece in tl.static_range(len(vectors)):
            vector = _in_order(vectors[piece], CODE)
            total += _dot_runs(weights[piece], row_scales[piece], row_zeros[piece], vector, CODE, FORM)
        totals = tl.where(output[None, :] == row, tl.sum(total, 1, keep_dims=True), totals)
    tl.store(out + token * N + first + output, tl.sum(totals * share, 0), first + output < N)
