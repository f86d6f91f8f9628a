"""Causal latent attention (MLA) over a paged cache.

A head's key is (W_k latent, rotary key) and its value W_v latent. These kernels *absorb* W_k into the query and apply
W_v to the result, so that all heads read the cache as it is.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeray.kernels.attention import merge_splits
from moeray.kernels.attention_plan import AttentionPlan
from moeray.kernels.by_head import by_head
from moeray.kernels.hopper_latent import attend_expanded
from moeray.kernels.hopper_latent_splits import attend_splits
from moeray.kernels.kv_quantize import widen
from moeray.kernels.latent_plan import TILE_TOKENS, Expansion
from moeray.kernels.latent_store import Latents
from moeray.kernels.launch import kernel, launch, release_next, wait_for_inputs
from moeray.kernels.platform import platform_of

QUERIES_AT_ONCE = 64  # bounds the reference's scores
ROWS = tl.constexpr(16)  # of a product: more would not leave their sums room in registers
FLOOR = tl.constexpr(-1e30)  # stands for the highest score of no keys


def attend_latents_reference(
    queries: Tensor, cache: Latents, up: Tensor, page_table: Tensor, rows: Tensor, positions: Tensor,
    plan: AttentionPlan, expansion: Expansion | None, scale: float,
) -> Tensor:  # fmt: skip
    (_, page_size, width), rank, first = cache.values.shape, up.shape[2], 0
    own = queries.shape[2] - (width - rank)
    absorbed = torch.cat([torch.einsum("thk,hkc->thc", queries[..., :own], up[:, :own]), queries[..., own:]], -1)
    mixed, places = queries.new_zeros(*queries.shape[:2], rank), positions.tolist()
    live_rows, counts = rows[positions >= 0].unique_consecutive(return_counts=True)
    for row, count in zip(live_rows.tolist(), counts.tolist(), strict=True):
        entries = cache.read(page_table[row, : places[first + count - 1] // page_size + 1], rank)
        for start in range(first, first + count, QUERIES_AT_ONCE):
            tokens = slice(start, min(start + QUERIES_AT_ONCE, first + count))
            keys = entries[: places[tokens.stop - 1] + 1]
            unseen = torch.arange(len(keys), device=rows.device) > positions[tokens, None, None]
            scores = (absorbed[tokens].float() @ keys.T).mul_(scale).masked_fill_(unseen, -torch.inf)
            mixed[tokens] = scores.softmax(-1) @ keys[:, :rank]
        first += count
    return torch.einsum("thc,hvc->thv", mixed, up[:, own:])


@kernel(attend_latents_reference, by_token=[0, 4, 5])
def attend_latents(
    queries: Tensor, cache: Latents, up: Tensor, page_table: Tensor, rows: Tensor, positions: Tensor,
    plan: AttentionPlan, expansion: Expansion | None, scale: float,
) -> Tensor:  # fmt: skip
    """As `attend`, from `queries` [tokens, heads, K + R] to [tokens, heads, V]. `up` [heads, K + V, C] is W_k, W_v.

    An `expansion` says that the Hopper kernels suit: they then take the splits, and the chunks that it names.
    """
    (tokens, heads, _), (_, page_size, width), rank = queries.shape, cache.values.shape, up.shape[2]
    platform, own = platform_of(queries.device), queries.shape[2] - (width - rank)
    out, scale = queries.new_empty(tokens, heads, up.shape[1] - own), scale * math.log2(math.e)
    keys, block_n = (*cache, page_table, page_table.stride(0), scale), min(page_size, 64 // queries.itemsize)
    sizes = {"QUERY_STRIDE": queries.stride(0), "HEADS": heads, "C": rank, "R": width - rank, "K": own}
    sizes |= {"PAGE": page_size, "BLOCK_N": block_n, "num_stages": 2}
    if len(plan.splits):
        absorbed = by_head(queries[..., :own], up[:, :own].mT, queries.new_empty(tokens, heads, rank), plan.merges)
        partials = queries.new_empty(len(plan.splits), heads, rank, dtype=torch.float32)
        log_sums = partials.new_empty(len(plan.splits), heads)
        if expansion:
            attend_splits(partials, log_sums, absorbed, queries, cache, page_table, plan.splits, scale)
        else:
            launch(
                _attend_latent_splits, (len(plan.splits), triton.cdiv(heads, ROWS.value)), partials, log_sums, absorbed,
                queries, plan.splits, *keys, **sizes,
            )  # fmt: skip
        merge_splits(absorbed, partials, log_sums, plan)
        by_head(absorbed, up[:, own:], out, plan.merges)
        del absorbed  # the expansion may need its room
    if len(plan.tiles):
        if expansion:
            attend_expanded(out, queries, cache, up, page_table, plan.tiles, expansion, scale)
        (starts, _, counts), parts = expansion or (None, None, None), TILE_TOKENS // ROWS.value
        jobs = len(plan.tiles) * parts * heads
        launch(
            _attend_latent_tiles, (min(jobs, 2 * platform.processors),), out, queries, up, plan.tiles, starts, counts,
            jobs, *keys, V=out.shape[2], PARTS=parts, **sizes,
        )  # fmt: skip
    return out


@triton.jit
def _mix_latents(
    query: tl.tensor, rotary: tl.tensor, last_key: tl.tensor, cache: tl.tensor, scales: tl.tensor,
    pages: tl.tensor, start: tl.tensor, stop: tl.tensor, scale: float, PAGE: tl.constexpr, BLOCK_N: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """For absorbed queries [M, C] and [M, R]: the mean latents [M, C] of keys [start, stop), and their log2 mass."""
    C: tl.constexpr = query.shape[1]
    R: tl.constexpr = rotary.shape[1]
    if scales is not None and query.dtype == tl.bfloat16:
        query, rotary = query.to(tl.float16), rotary.to(tl.float16)
    total, mass = tl.zeros(query.shape, tl.float32), tl.zeros((query.shape[0],), tl.float32)
    highest, key, page = mass + FLOOR, tl.arange(0, BLOCK_N), tl.load(pages + start // PAGE)
    for first in range(start, stop, BLOCK_N):
        slot = page.to(tl.int64) * PAGE + first % PAGE
        page = tl.load(pages + (first + BLOCK_N) // PAGE, first + BLOCK_N < stop, 0)
        entries = cache + slot * (C + R) + key[:, None] * (C + R)
        block, turned = tl.load(entries + tl.arange(0, C)[None, :]), tl.load(entries + C + tl.arange(0, R)[None, :])
        if scales is not None:
            own = scales + 2 * (slot + key[:, None])
            block = widen(block).to(query.dtype) * tl.load(own)
            turned = widen(turned).to(query.dtype) * tl.load(own + 1)
        scores = tl.dot(rotary, turned.T, tl.dot(query, block.T, input_precision="ieee"), input_precision="ieee")
        scores = tl.where(first + key[None, :] <= last_key, scores * scale, -float("inf"))
        raised = tl.maximum(highest, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - raised[:, None]), tl.exp2(highest - raised)
        total = tl.dot(weights.to(block.dtype), block, total * decay[:, None], input_precision="ieee")
        highest, mass = raised, mass * decay + tl.sum(weights, 1)
    mass = tl.maximum(mass, 1.0)  # it is less only with no keys
    return total * (1.0 / mass)[:, None], highest + tl.log2(mass)


@triton.jit(do_not_specialize=["table_stride"])
def _attend_latent_splits(
    partials: tl.tensor, log_sums: tl.tensor, absorbed: tl.tensor, queries: tl.tensor, splits: tl.tensor,
    cache: tl.tensor, scales: tl.tensor, page_table: tl.tensor, table_stride: int, scale: float,
    QUERY_STRIDE: tl.constexpr, HEADS: tl.constexpr, C: tl.constexpr, R: tl.constexpr, K: tl.constexpr,
    PAGE: tl.constexpr, BLOCK_N: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """One split, for `ROWS` heads."""
    release_next(OVERLAP)
    index, head = tl.program_id(0), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    piece = splits + 5 * index
    token, count, row = tl.load(piece).to(tl.int64), tl.load(piece + 1), tl.load(piece + 2)
    start, stop, pages = tl.load(piece + 3), tl.load(piece + 4), page_table + row * table_stride
    wait_for_inputs(OVERLAP)
    if count == 0:
        return

    inside, channel = head[:, None] < HEADS, tl.arange(0, C)[None, :]
    query = tl.load(absorbed + (token * HEADS + head[:, None]) * C + channel, inside, 0.0)
    rotary = tl.load(queries + token * QUERY_STRIDE + head[:, None] * (K + R) + K + tl.arange(0, R), inside, 0.0)
    mixed, mass = _mix_latents(query, rotary, stop - 1, cache, scales, pages, start, stop, scale, PAGE, BLOCK_N)
    tl.store(partials + (index * HEADS + head[:, None]) * C + channel, mixed, inside)
    tl.store(log_sums + index * HEADS + head, mass, head < HEADS)


@triton.jit(do_not_specialize=["jobs", "table_stride"])
def _attend_latent_tiles(
    out: tl.tensor, queries: tl.tensor, up: tl.tensor, tiles: tl.tensor, starts: tl.tensor, counts: tl.tensor,
    jobs: int, cache: tl.tensor, scales: tl.tensor, page_table: tl.tensor, table_stride: int,
    scale: float, V: tl.constexpr, PARTS: tl.constexpr, QUERY_STRIDE: tl.constexpr, HEADS: tl.constexpr,
    C: tl.constexpr, R: tl.constexpr, K: tl.constexpr, PAGE: tl.constexpr, BLOCK_N: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """The tiles that were not expanded. A job is `ROWS` tokens of one head, which it absorbs by itself."""
    STEP: tl.constexpr = 16  # rows of `up` at a time
    release_next(OVERLAP)
    if counts is not None:
        jobs = tl.where(tl.load(counts + 1) > 0, jobs, 0)
    wait_for_inputs(OVERLAP)
    for job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        head, tile, skipped = job % HEADS, tiles + 5 * (job // HEADS // PARTS), job // HEADS % PARTS * ROWS
        count, row, stop = tl.load(tile + 1) - skipped, tl.load(tile + 2), tl.load(tile + 4)
        if starts is not None:
            count = tl.where(tl.load(starts + row) < 0, count, 0)
        if count > 0:
            index, step, channel = tl.arange(0, ROWS)[:, None], tl.arange(0, STEP), tl.arange(0, C)
            token, inside = (tl.load(tile) + skipped + index).to(tl.int64), index < count
            own, weights = queries + token * QUERY_STRIDE + head * (K + R), up + head * (K + V) * C
            query = tl.zeros((ROWS, C), tl.float32)
            for k in tl.range(0, K, STEP, num_stages=1):
                right = tl.load(weights + (k + step[:, None]) * C + channel[None, :])
                query = tl.dot(tl.load(own + k + step[None, :], inside, 0.0), right, query, input_precision="ieee")
            rotary = tl.load(own + K + tl.arange(0, R)[None, :], inside, 0.0)
            mixed, _ = _mix_latents(
                query.to(rotary.dtype), rotary, stop - count + index, cache, scales,
                page_table + row * table_stride, 0, stop - tl.maximum(count - ROWS, 0), scale, PAGE, BLOCK_N,
            )  # fmt: skip
            for v in tl.range(0, V, STEP, num_stages=1):
                columns = tl.load(weights + (K + v + step[None, :]) * C + channel[:, None])
                result = tl.dot(mixed.to(columns.dtype), columns, input_precision="ieee")
                tl.store(out + (token * HEADS + head) * V + v + step[None, :], result, inside)
