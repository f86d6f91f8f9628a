"""Causal attention over a paged cache."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from moeray.kernels.attention_plan import AttentionPlan, Geometry
from moeray.kernels.hopper_attention import attend_tiles
from moeray.kernels.kv_quantize import widen_pairs, widen_reference
from moeray.kernels.launch import kernel, launch, prefetch, release_next, wait_for_inputs
from moeray.kernels.platform import platform_of
from moeray.kernels.tiles import Tiles, tile_table

QUERIES_AT_ONCE = 512  # bounds the reference's mask


def attend_reference(
    queries: Tensor,
    cache: Tensor,
    page_table: Tensor,
    rows: Tensor,
    positions: Tensor,
    plan: AttentionPlan,
    scale: float,
    scales: Tensor | None = None,
) -> Tensor:
    queries, gates = queries.tensor_split([cache.shape[4]], dim=-1)
    out, page_size, places, first = torch.zeros_like(queries), cache.shape[3], positions.tolist(), 0
    live_rows, counts = rows[positions >= 0].unique_consecutive(return_counts=True)
    for row, count in zip(live_rows.tolist(), counts.tolist(), strict=True):
        own = page_table[row, : places[first + count - 1] // page_size + 1]
        pages = cache.index_select(0, own)
        if scales is not None:
            pages = widen_reference(pages, scales.index_select(0, own), queries.dtype)
        keys, values = pages.permute(1, 2, 0, 3, 4).flatten(2, 3)[:, None]
        for start in range(first, first + count, QUERIES_AT_ONCE):
            tokens = slice(start, min(start + QUERIES_AT_ONCE, first + count))
            length = places[tokens.stop - 1] + 1
            visible = None if count == 1 else torch.arange(length, device=rows.device) <= positions[tokens, None]
            out[tokens] = torch.nn.functional.scaled_dot_product_attention(
                queries[None, tokens].transpose(1, 2), keys[:, :, :length], values[:, :, :length], visible,
                scale=scale, enable_gqa=True,
            )[0].transpose(0, 1)  # fmt: skip
        first += count
    return out * gates.sigmoid() if gates.shape[-1] else out


@kernel(attend_reference, by_token=[0, 3, 4])
def attend(
    queries: Tensor,
    cache: Tensor,
    page_table: Tensor,
    rows: Tensor,
    positions: Tensor,
    plan: AttentionPlan,
    scale: float,
    scales: Tensor | None = None,
) -> Tensor:
    """softmax(scale * q K^T) V for `queries` [tokens, heads, D], each over its row's keys up to its own position.

    `cache` is [pages, 2, kv_heads, page_size, D] and `page_table` [rows, pages of a sequence]. A sequence's tokens are
    adjacent, and padding comes last; what padding tokens get is undefined. The kernels read `plan`, and the reference
    the `rows` and `positions` that it was made from. Queries of 2 * D numbers end in a gate, whose sigmoid multiplies
    the result. An 8-bit cache has `scales` [pages, 2, kv_heads, page_size].
    """
    (tokens, heads, query_width), (_, _, kv_heads, page_size, width) = queries.shape, cache.shape
    narrow = None if scales is None else cache.dtype
    geometry = Geometry(heads, kv_heads, width, page_size, queries.dtype, narrow, plan.beside)
    platform, gated = platform_of(queries.device), query_width > width
    out, block_d = queries.new_empty(tokens, heads, width), triton.next_power_of_2(width)

    def run(pieces: Tensor, into: Tensor, log_sums: Tensor | None, tiles: Tiles) -> None:
        vectors = cache.view(-1, width) if scales is None else cache.view(-1, width).view(torch.int16)
        entries = TensorDescriptor.from_tensor(vectors, [tiles["BLOCK_N"], triton.next_power_of_2(vectors.shape[1])])
        launch(
            _attend, (len(pieces) * kv_heads,), into, log_sums, queries, cache, entries, scales, page_table, pieces,
            scale * math.log2(math.e), page_table.stride(0), QUERY_STRIDE=queries.stride(0), GATED=gated,
            KV_HEADS=kv_heads, GROUP=geometry.group, D=width, PAGE=page_size, BLOCK_D=block_d,
            ONE_LOOP=log_sums is not None or scales is not None or platform.deterministic,
            **{name: value for name, value in tiles.items() if name != "programs_each"},
        )  # fmt: skip

    if len(plan.tiles) and geometry.suits_hopper(platform):
        attend_tiles(out, queries, cache, page_table, plan.tiles, scale, scales)
    elif len(plan.tiles):
        run(plan.tiles, out, None, geometry.tiles(platform))
    if len(plan.splits):
        partials = queries.new_empty(len(plan.splits), heads, width, dtype=torch.float32)
        log_sums = partials.new_empty(len(plan.splits), heads)
        run(plan.splits, partials, log_sums, geometry.tiles(platform, len(plan.merges), plan.is_long))
        merge_splits(out, partials, log_sums, plan, queries if gated else None)
    return out


def merge_splits(
    out: Tensor, partials: Tensor, log_sums: Tensor, plan: AttentionPlan, gated_queries: Tensor | None = None
) -> None:
    """Joins `partials` [splits, heads, D] into `out` [tokens, heads, D], weighing each by 2 ** `log_sums`."""
    (_, heads, width), merges = out.shape, plan.merges
    block_d = triton.next_power_of_2(width)
    splits, columns, warps = (256, 16, 4) if len(merges) <= 2 else (4, block_d, 1)
    tiles = {"BLOCK_S": splits, "BLOCK_D": columns, "num_warps": warps}
    if not plan.is_long:
        tiles = tile_table(platform_of(out.device)).get("merge", heads, width, plan.beside, default=tiles)
    launch(
        _merge, (len(merges), heads, block_d // tiles["BLOCK_D"]), out, partials, log_sums, gated_queries, merges,
        QUERY_STRIDE=0 if gated_queries is None else gated_queries.stride(0), HEADS=heads, D=width, **tiles,
    )  # fmt: skip


@triton.jit
def _entry(
    pages: tl.tensor, kv_head: tl.tensor, key: tl.tensor, KV_HEADS: tl.constexpr, PAGE: tl.constexpr
) -> tl.tensor:
    return (tl.load(pages + key // PAGE) * 2 * KV_HEADS + kv_head) * PAGE + key % PAGE


@triton.jit
def _soften(
    scores: tl.tensor, sizes: tl.tensor, highest: tl.tensor, mass: tl.tensor, last_key: tl.tensor, first: tl.tensor,
    scale: float,
) -> tl.tuple:  # fmt: skip
    """(weights, the decay of what came before, highest, mass). The greatest weight times 2 ** `sizes` comes to 1."""
    if last_key is not None:
        scores = tl.where(first + tl.arange(0, scores.shape[1])[None, :] <= last_key[:, None], scores, -float("inf"))
    raised = tl.maximum(highest, tl.max(scores, 1) * scale if sizes is None else tl.max(scores * scale + sizes, 1))
    weights, decay = tl.exp2(scores * scale - raised[:, None]), tl.exp2(highest - raised)
    return weights, decay, raised, mass * decay + tl.sum(weights, 1)


@triton.jit
def _visit_keys(
    state: tl.tuple, query: tl.tensor, last_key: tl.tensor, entries: tl.tensor, pages: tl.tensor, kv_head: tl.tensor,
    start: tl.tensor, stop: tl.tensor, scale: float, KV_HEADS: tl.constexpr, PAGE: tl.constexpr, BLOCK_N: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Carries the running softmax over keys [start, stop). Without `last_key`, every query sees all of them."""
    total, highest, mass = state
    for first in range(start, stop, BLOCK_N):
        entry = _entry(pages, kv_head, first, KV_HEADS, PAGE)
        scores = tl.dot(query, entries.load([entry, 0]).T, input_precision="ieee")
        weights, decay, highest, mass = _soften(scores, None, highest, mass, last_key, first, scale)
        values = entries.load([entry + KV_HEADS * PAGE, 0])
        total = tl.dot(weights.to(values.dtype), values, total * decay[:, None], input_precision="ieee")
    return total, highest, mass


@triton.jit
def _visit_narrow_keys(
    state: tl.tuple, query: tl.tensor, last_key: tl.tensor, entries: tl.tensor, scales: tl.tensor, pages: tl.tensor,
    kv_head: tl.tensor, start: tl.tensor, stop: tl.tensor, scale: float, STORED: tl.constexpr, KV_HEADS: tl.constexpr,
    PAGE: tl.constexpr, BLOCK_N: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """For an 8-bit cache. Shared memory transposes only 16-bit numbers, so even and odd columns are taken apart."""
    HALVES: tl.constexpr = (query.shape[0], query.shape[1] // 2, 2)
    DTYPE: tl.constexpr = tl.float32 if query.dtype == tl.float32 else tl.float16
    even_query, odd_query = tl.split(query.to(DTYPE).reshape(HALVES))
    total, highest, mass = state
    even_total, odd_total = tl.split(total.reshape(HALVES))
    scales += tl.arange(0, BLOCK_N)[None, :]
    ahead = scales + _entry(pages, kv_head, start, KV_HEADS, PAGE)
    next_scales = tl.load(ahead), tl.load(ahead + KV_HEADS * PAGE)  # Triton fetches ahead only what a product takes
    for first in range(start, stop, BLOCK_N):
        entry = _entry(pages, kv_head, first, KV_HEADS, PAGE)
        key_scales, value_scales = next_scales[0].to(tl.float32), next_scales[1].to(tl.float32)
        ahead = scales + _entry(pages, kv_head, tl.where(first + BLOCK_N < stop, first + BLOCK_N, 0), KV_HEADS, PAGE)
        next_scales = tl.load(ahead), tl.load(ahead + KV_HEADS * PAGE)
        even, odd = widen_pairs(entries.load([entry, 0]), STORED)
        scores = tl.dot(even_query, even.to(DTYPE).T, input_precision="ieee")
        scores = tl.dot(odd_query, odd.to(DTYPE).T, scores, input_precision="ieee") * key_scales
        # Roughly their logarithms, which keep the scaled weights inside float16's range.
        sizes = tl.abs(value_scales).to(tl.int32, bitcast=True).to(tl.float32) * 2.0**-23 - 127.0
        weights, decay, highest, mass = _soften(scores, tl.maximum(sizes, -24.0), highest, mass, last_key, first, scale)
        weights = (weights * value_scales).to(DTYPE)
        even, odd = widen_pairs(entries.load([entry + KV_HEADS * PAGE, 0]), STORED)
        even_total = tl.dot(weights, even.to(DTYPE), even_total * decay[:, None], input_precision="ieee")
        odd_total = tl.dot(weights, odd.to(DTYPE), odd_total * decay[:, None], input_precision="ieee")
    return tl.join(even_total, odd_total).reshape(total.shape), highest, mass


@triton.jit(do_not_specialize=["table_stride"])
def _attend(
    out: tl.tensor, log_sums: tl.tensor, queries: tl.tensor, cache: tl.tensor, entries: tl.tensor, scales: tl.tensor,
    page_table: tl.tensor, pieces: tl.tensor, scale: float, table_stride: int, QUERY_STRIDE: tl.constexpr,
    GATED: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr,
    BLOCK_D: tl.constexpr, ONE_LOOP: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, OVERLAP: tl.constexpr,
    PAGES_AHEAD: tl.constexpr = 0,
) -> None:  # fmt: skip
    """One piece for one KV head. The tile's rows are the piece's tokens times the heads that share that KV head."""
    release_next(OVERLAP)
    index, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    piece = pieces + 5 * index
    first, count, row = tl.load(piece), tl.load(piece + 1), tl.load(piece + 2)
    start, stop = tl.load(piece + 3), tl.load(piece + 4)
    pages = page_table + row * table_stride
    if PAGES_AHEAD:  # the memory bus is idle while the small kernels ahead of this one run
        half = tl.arange(0, 128)  # of a page: its keys, or its values
        wanted = (half < 2 * PAGES_AHEAD) & ((start // PAGE + half // 2) * PAGE < stop)
        page = tl.load(pages + start // PAGE + half // 2, wanted, 0).to(tl.int64)
        size = PAGE * D * cache.dtype.element_ty.primitive_bitwidth // 8
        entry = ((2 * page + half % 2) * KV_HEADS + kv_head) * PAGE
        prefetch(cache + entry * D, tl.where(wanted, size, 0), OVERLAP)
        if scales is not None:
            prefetch(scales + entry, tl.where(wanted, 2 * PAGE, 0), OVERLAP)
    wait_for_inputs(OVERLAP)
    if count == 0:
        return

    token, head = tl.arange(0, BLOCK_M) // GROUP, kv_head * GROUP + tl.arange(0, BLOCK_M) % GROUP
    column = tl.arange(0, BLOCK_D)[None, :]
    inside = (token < count)[:, None] & (column < D)
    queries += ((first + token).to(tl.int64) * QUERY_STRIDE + head * (1 + GATED) * D)[:, None]
    query = tl.load(queries + column, inside, 0.0)
    mass = tl.zeros((BLOCK_M,), tl.float32)
    state = (tl.zeros((BLOCK_M, BLOCK_D), tl.float32), mass - float("inf"), mass)
    if not ONE_LOOP:  # splits are short, and a second loop would drain their pipeline; it may also round otherwise
        seen_by_all = (stop - count + 1) // BLOCK_N * BLOCK_N
        state = _visit_keys(state, query, None, entries, pages, kv_head, 0, seen_by_all, scale, KV_HEADS, PAGE, BLOCK_N)
        start = seen_by_all
    last_key = stop - count + token
    if scales is None:
        state = _visit_keys(
            state, query, last_key, entries, pages, kv_head, start, stop, scale, KV_HEADS, PAGE, BLOCK_N
        )
    else:
        state = _visit_narrow_keys(
            state, query, last_key, entries, scales, pages, kv_head, start, stop, scale, cache.dtype.element_ty,
            KV_HEADS, PAGE, BLOCK_N,
        )  # fmt: skip

    total, highest, mass = state
    target = ((first if log_sums is None else index) + token).to(tl.int64) * KV_HEADS * GROUP + head
    total *= (1.0 / mass)[:, None]
    if GATED and log_sums is None:
        total *= tl.sigmoid(tl.load(queries + D + column, inside, 0.0).to(tl.float32))
    tl.store(out + target[:, None] * D + column, total, inside)
    if log_sums is not None:
        tl.store(log_sums + target, highest + tl.log2(mass), token < count)


@triton.jit
def _merge(
    out: tl.tensor, partials: tl.tensor, log_sums: tl.tensor, queries: tl.tensor, merges: tl.tensor,
    QUERY_STRIDE: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    release_next(OVERLAP)
    merge, head = merges + 3 * tl.program_id(0), tl.program_id(1)
    token, first, count = tl.load(merge), tl.load(merge + 1), tl.load(merge + 2)
    column = tl.program_id(2) * BLOCK_D + tl.arange(0, BLOCK_D)
    wait_for_inputs(OVERLAP)
    if queries is not None:
        gate = tl.load(queries + token.to(tl.int64) * QUERY_STRIDE + (2 * head + 1) * D + column, column < D, 0.0)
    total, highest, mass = tl.zeros((BLOCK_D,), tl.float32), -float("inf"), 0.0
    for start in range(0, count, BLOCK_S):
        split = start + tl.arange(0, BLOCK_S)
        at = (first + split) * HEADS + head
        sums = tl.load(log_sums + at, split < count, -float("inf"))
        parts = tl.load(partials + at[:, None] * D + column, (split < count)[:, None] & (column < D), 0.0)
        raised = tl.maximum(highest, tl.max(sums))
        weights, decay = tl.exp2(sums - raised), tl.exp2(highest - raised)
        total = total * decay + tl.sum(parts * weights[:, None], 0)
        highest, mass = raised, mass * decay + tl.sum(weights)
    if queries is not None:
        total *= tl.sigmoid(gate.to(tl.float32))
    if count > 0:
        tl.store(out + (token * HEADS + head) * D + column, total / mass, column < D)
