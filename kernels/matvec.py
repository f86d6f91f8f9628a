"""Matrix-vector products, for steps of so few tokens that the time goes to reading weights.

A program loads all of its weights into registers before it waits for its input, so the memory bus stays busy
through the small kernels ahead of it. Activations stay in full precision, also against FP8 weights.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeray.kernels.activation import gated
from moeray.kernels.launch import launch, release_next, wait_for_inputs
from moeray.kernels.matrix import Matrix
from moeray.kernels.norm import Norm, add_branch
from moeray.kernels.platform import platform_of
from moeray.kernels.tiles import Tiles, tile_table


def matvec(
    x: Tensor,
    matrix: Matrix,
    *,
    is_gated: bool = False,
    dtype: torch.dtype | None = None,
    experts: Tensor | None = None,
    norming: tuple[Tensor, Norm, Tensor, Tensor] | None = None,
) -> Tensor:
    """Each token of x [tokens, K] times `matrix`, or times each of its `experts` [tokens, top_k].

    With `norming` = (residual, norm, normed, summed), the one token first goes through `add_norm`, whose results are
    written to the last two.
    """
    rows, columns = matrix.values.shape[-2:]
    outputs = rows // 2 if is_gated else rows
    top_k = 1 if experts is None else experts.shape[1]
    out = x.new_empty(len(x) * top_k, outputs, dtype=dtype)
    residual, norm, normed, summed = norming or (None, (None, 0.0, 0.0), None, None)
    tiles = _tiles("matvec", matrix, outputs, top_k, rows_each=2 if is_gated else 1)
    launch(
        _matvec, (triton.cdiv(outputs, tiles["BLOCK_N"]), len(out)), out, x, *matrix, experts, residual, *norm, normed,
        summed, N=outputs, K=columns, SCALE_N=matrix.block[0], SCALE_K=matrix.block[1], TOP_K=top_k, GATED=is_gated,
        **tiles,
    )  # fmt: skip
    return out


def mix_matvec(hidden: Tensor, matrix: Matrix, experts: Tensor, weights: Tensor) -> Tensor:
    """For each token, the sum over its `experts` of weight * (the expert's matrix times its row of `hidden`)."""
    (tokens, top_k), (outputs, columns) = experts.shape, matrix.values.shape[-2:]
    out = hidden.new_empty(tokens, outputs)
    tiles = _tiles("mix_matvec", matrix, outputs, 1, rows_each=top_k)
    launch(
        _mix_matvec, (triton.cdiv(outputs, tiles["BLOCK_N"]), tokens), out, hidden, *matrix, experts, weights,
        N=outputs, K=columns, SCALE_N=matrix.block[0], SCALE_K=matrix.block[1], TOP_K=top_k,
        BLOCK_E=triton.next_power_of_2(top_k), **tiles,
    )  # fmt: skip
    return out


def _tiles(name: str, matrix: Matrix, outputs: int, copies: int, rows_each: int) -> Tiles:
    """By default a program holds about 32 KiB of weights, 64 registers a thread."""
    values, platform = matrix.values, platform_of(matrix.values.device)
    columns = values.shape[-1]
    output_bytes = triton.next_power_of_2(rows_each * columns * values.itemsize)
    to_fill_the_gpu = triton.next_power_of_2(triton.cdiv(outputs * copies, platform.processors))
    block_n = min(max(32768 // output_bytes, 1), to_fill_the_gpu, 32)
    warps = min(max(block_n * output_bytes // 8192, 4), 16)
    block_k = min(max(columns & -columns, 256), 512 * warps // values.itemsize, triton.next_power_of_2(columns))
    default = {"BLOCK_N": block_n, "BLOCK_K": block_k, "num_warps": warps}
    return tile_table(platform).get(name, values.dtype, f"{copies}x{outputs}x{rows_each}x{columns}", default=default)


@triton.jit
def _load_rows(rows: tl.tensor, wanted: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr) -> tl.tuple:
    """Whole rows, given pointers [..., 1] to their starts, as a tuple of [..., BLOCK_K] pieces."""
    pieces = ()
    for start in tl.static_range(0, K, BLOCK_K):
        column = start + tl.arange(0, BLOCK_K)
        piece = tl.load(rows + column, wanted & (column < K), 0.0, eviction_policy="evict_first")
        pieces += (piece,)  # type: ignore[assignment]
    return pieces


@triton.jit
def _scaled(x: tl.tensor, scales: tl.tensor, wanted: tl.tensor, column: tl.tensor, SCALE_K: tl.constexpr) -> tl.tensor:
    """Moves the weights' block scales onto the input, which all rows of a program share."""
    return x * tl.load(scales + column // SCALE_K, wanted, 0.0)


@triton.jit
def _matvec(
    out: tl.tensor, x: tl.tensor, values: tl.tensor, scales: tl.tensor, experts: tl.tensor, residual: tl.tensor,
    gains: tl.tensor, eps: float, branch_scale: float, normed: tl.tensor, summed: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, SCALE_N: tl.constexpr, SCALE_K: tl.constexpr, TOP_K: tl.constexpr,
    GATED: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    slot = tl.program_id(1)
    first = tl.program_id(0) * BLOCK_N
    output = first + tl.arange(0, BLOCK_N)
    wanted = (output < N)[:, None]
    if experts is not None:
        wait_for_inputs(OVERLAP)
        release_next(OVERLAP)  # after the wait, so that `_mix_matvec` may read the routing at once
        expert = tl.load(experts + slot)
        if expert < 0:
            return
        first += expert * (2 * N if GATED else N)
    else:
        release_next(OVERLAP)
    rows = values + first.to(tl.int64) * K + tl.arange(0, BLOCK_N)[:, None] * K
    weights = _load_rows(rows, wanted, K, BLOCK_K)
    if GATED:
        ups = _load_rows(rows + N * K, wanted, K, BLOCK_K)
    if experts is None:
        wait_for_inputs(OVERLAP)

    total = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    up_total = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    squares = tl.zeros((1, BLOCK_K), tl.float32)
    for piece in tl.static_range(len(weights)):
        column = piece * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        inside = column < K
        if residual is None:
            vector = tl.load(x + slot // TOP_K * K + column, inside, 0.0).to(tl.float32)
        else:
            vector = add_branch(x + column, residual + column, inside, branch_scale)
            squares += vector * vector
            vector *= tl.load(gains + column, inside, 0.0)
        up_vector = vector
        if scales is not None:
            if GATED:
                up_vector = _scaled(vector, scales + (first + N) // SCALE_N * (K // SCALE_K), inside, column, SCALE_K)
            vector = _scaled(vector, scales + first // SCALE_N * (K // SCALE_K), inside, column, SCALE_K)
        total += weights[piece].to(tl.float32) * vector
        if GATED:
            up_total += ups[piece].to(tl.float32) * up_vector

    inverse_rms = 1.0 if residual is None else tl.rsqrt(tl.sum(squares) / K + eps)
    result = tl.sum(total, 1) * inverse_rms
    if GATED:
        result = gated(result, tl.sum(up_total, 1) * inverse_rms)
    tl.store(out + slot * N + output, result, output < N)
    if residual is not None:  # noqa: SIM102, one test is made while compiling and the other while running
        if first == 0:
            _store_norm(normed, summed, x, residual, gains, branch_scale, inverse_rms, K, triton.next_power_of_2(K))


@triton.jit
def _store_norm(
    normed: tl.tensor, summed: tl.tensor, branch: tl.tensor, residual: tl.tensor, gains: tl.tensor,
    branch_scale: float, inverse_rms: float, K: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, BLOCK)
    total = add_branch(branch + column, residual + column, column < K, branch_scale)
    tl.store(normed + column, total * inverse_rms * tl.load(gains + column, column < K), column < K)
    tl.store(summed + column, total, column < K)


@triton.jit
def _mix_matvec(
    out: tl.tensor, hidden: tl.tensor, values: tl.tensor, scales: tl.tensor, experts: tl.tensor, shares: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, SCALE_N: tl.constexpr, SCALE_K: tl.constexpr, TOP_K: tl.constexpr,
    BLOCK_E: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    release_next(OVERLAP)
    token = tl.program_id(1)
    first = tl.program_id(0) * BLOCK_N
    choice = tl.arange(0, BLOCK_E)[None, :, None]
    slot = token * TOP_K + choice
    expert = tl.load(experts + slot, choice < TOP_K, -1).to(tl.int64)
    share = tl.load(shares + slot, choice < TOP_K, 0.0)
    row = first + tl.arange(0, BLOCK_N)[:, None, None]
    weights = _load_rows(values + (expert * N + row) * K, (expert >= 0) & (row < N), K, BLOCK_K)
    wait_for_inputs(OVERLAP)

    total = tl.zeros((BLOCK_N, BLOCK_E, BLOCK_K), tl.float32)
    for piece in tl.static_range(len(weights)):
        column = piece * BLOCK_K + tl.arange(0, BLOCK_K)[None, None, :]
        inside = (expert >= 0) & (column < K)
        vector = tl.load(hidden + slot * K + column, inside, 0.0).to(tl.float32) * share
        if scales is not None:
            vector = _scaled(vector, scales + (expert * N + first) // SCALE_N * (K // SCALE_K), inside, column, SCALE_K)
        total += weights[piece].to(tl.float32) * vector
    output = first + tl.arange(0, BLOCK_N)
    tl.store(out + token * N + output, tl.sum(tl.sum(total, 2), 1), output < N)
