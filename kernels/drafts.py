"""The bookkeeping of drafts that the host cannot do, as it has not yet seen how many were accepted.

A *place* is an index into the flattened row table. Overlapped kernels read a step's plan before they wait, so a launch
that is not overlapped, such as any of torch's, must come between `move` or `set_stops` and the layers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeray.kernels.attention_plan import AttentionPlan
from moeray.kernels.launch import kernel, launch, release_next, wait_for_inputs
from moeray.kernels.sampling import FIRST_MIX, SECOND_MIX, STRIDE, scramble

BLOCK = 128
MOST_DRAWS = 16  # of a row in a step
DROPPED = tl.constexpr(-1)


def move_reference(
    places: Tensor, rows: Tensor, positions: Tensor, slots: Tensor, page_table: Tensor, page_size: int,
    by_token: Tensor, by_row: Tensor | None = None,
) -> None:  # fmt: skip
    live = positions >= 0
    shifts = (by_token if by_row is None else by_token + by_row[rows]) * live
    places += shifts
    positions += shifts
    slots[live] = (page_table[rows, positions // page_size] * page_size + positions % page_size)[live]


@kernel(move_reference)
def move(
    places: Tensor, rows: Tensor, positions: Tensor, slots: Tensor, page_table: Tensor, page_size: int,
    by_token: Tensor, by_row: Tensor | None = None,
) -> None:  # fmt: skip
    """Moves each token along its row, in place, by the sum of its own shift and its row's. Padding stays."""
    launch(
        _move, (triton.cdiv(len(rows), BLOCK),), places, rows, positions, slots, page_table, by_token, by_row,
        len(rows), page_table.stride(0), PAGE=page_size, BLOCK=BLOCK,
    )  # fmt: skip


def set_stops_reference(positions: Tensor, plan: AttentionPlan) -> None:
    tokens, firsts, counts = plan.merges[plan.merges[:, 2] > 0].unbind(1)
    plan.splits[firsts + counts - 1, 4] = positions[tokens] + 1
    used = plan.tiles[:, 1] > 0
    plan.tiles[used, 4] = positions[plan.tiles[used, 0] + plan.tiles[used, 1] - 1] + 1


@kernel(set_stops_reference)
def set_stops(positions: Tensor, plan: AttentionPlan) -> None:
    """Makes a plan reach the keys up to `positions`, which are no lower than those that it was made for."""
    merges, tiles = len(plan.merges), len(plan.tiles)
    parts = (part if len(part) else None for part in (plan.tiles, plan.splits, plan.merges))
    launch(_set_stops, (triton.cdiv(max(merges, tiles), BLOCK),), positions, *parts, tiles, merges, BLOCK=BLOCK)


def locate_reference(places: Tensor, keys: Tensor, by_row: Tensor, width: int) -> None:
    places += by_row[places // width] * (places % width < width - 1)
    keys.copy_(torch.from_numpy(scramble(keys.cpu().numpy(), (places % width).cpu().numpy()).view("int64")))


@kernel(locate_reference)
def locate(places: Tensor, keys: Tensor, by_row: Tensor, width: int) -> None:
    """Moves the `places` of draws by their rows' shifts, and turns their sequences' `keys` into their own, in place.

    A place in the last of the table's `width` columns is padding, and stays.
    """
    launch(_locate, (triton.cdiv(places.numel(), BLOCK),), places, keys, by_row, places.numel(), width, BLOCK=BLOCK)


def accept_reference(drawn: Tensor, places: Tensor, spans: Tensor, table: Tensor, totals: Tensor) -> Tensor:
    kept, flat = torch.full_like(drawn, DROPPED.value), table.view(-1)
    for first, count in spans.tolist():
        last = first
        while last < first + count - 1 and drawn[last] == flat[places[last]]:
            last += 1
        kept[first : last + 1], flat[places[last]] = drawn[first : last + 1], drawn[last]
        totals[places[first] // table.shape[1]] += last - first
    return kept


@kernel(accept_reference)
def accept(drawn: Tensor, places: Tensor, spans: Tensor, table: Tensor, totals: Tensor) -> Tensor:
    """`drawn`, with `DROPPED` after the first of each row's draws that differs from the draft at its place.

    `spans` has each row's (first draw, draws); its last draw has no draft. The last draw that is kept goes into the row
    `table`, and the number of those before it is added to the row's entry of `totals`.
    """
    kept = torch.empty_like(drawn)
    launch(_accept, (len(spans),), kept, drawn, places, spans, table, totals, table.shape[1], BLOCK=MOST_DRAWS)
    return kept


@triton.jit(do_not_specialize=["tokens", "table_stride"])
def _move(
    places: tl.tensor, rows: tl.tensor, positions: tl.tensor, slots: tl.tensor, page_table: tl.tensor,
    by_token: tl.tensor, by_row: tl.tensor, tokens: int, table_stride: int, PAGE: tl.constexpr, BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    release_next(OVERLAP)
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    wait_for_inputs(OVERLAP)
    position = tl.load(positions + token, token < tokens, -1)
    live = position >= 0
    row, shift = tl.load(rows + token, live, 0), tl.load(by_token + token, live, 0)
    if by_row is not None:
        shift += tl.load(by_row + row)
    position += shift
    page = tl.load(page_table + row * table_stride + position // PAGE, live, 0)
    tl.store(places + token, tl.load(places + token, live, 0) + shift, live)
    tl.store(positions + token, position, live)
    tl.store(slots + token, page * PAGE + position % PAGE, live)


@triton.jit(do_not_specialize=["tile_count", "merge_count"])
def _set_stops(
    positions: tl.tensor, tiles: tl.tensor, splits: tl.tensor, merges: tl.tensor, tile_count: int, merge_count: int,
    BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    release_next(OVERLAP)
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    wait_for_inputs(OVERLAP)
    if merges is not None:
        count = tl.load(merges + 3 * index + 2, index < merge_count, 0)
        token, first = tl.load(merges + 3 * index, count > 0, 0), tl.load(merges + 3 * index + 1, count > 0, 0)
        tl.store(splits + 5 * (first + count - 1) + 4, tl.load(positions + token) + 1, count > 0)
    if tiles is not None:
        count = tl.load(tiles + 5 * index + 1, index < tile_count, 0)
        last = tl.load(tiles + 5 * index, count > 0, 1) + count - 1
        tl.store(tiles + 5 * index + 4, tl.load(positions + last) + 1, count > 0)


@triton.jit(do_not_specialize=["draws", "width"])
def _locate(
    places: tl.tensor, keys: tl.tensor, by_row: tl.tensor, draws: int, width: int, BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    release_next(OVERLAP)
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    wait_for_inputs(OVERLAP)
    place = tl.load(places + index, index < draws, 0)
    place += tl.load(by_row + place // width, place % width < width - 1, 0)
    key = tl.load(keys + index, index < draws, 0).to(tl.uint64, bitcast=True)
    bits = key + (place % width + 1).to(tl.uint64) * STRIDE
    bits = (bits ^ (bits >> 30)) * FIRST_MIX
    bits = (bits ^ (bits >> 27)) * SECOND_MIX
    tl.store(places + index, place, index < draws)
    tl.store(keys + index, (bits ^ (bits >> 31)).to(tl.int64, bitcast=True), index < draws)


@triton.jit(do_not_specialize=["width"])
def _accept(
    kept: tl.tensor, drawn: tl.tensor, places: tl.tensor, spans: tl.tensor, table: tl.tensor, totals: tl.tensor,
    width: int, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.arange(0, BLOCK)
    wait_for_inputs(OVERLAP)
    first, count = tl.load(spans + 2 * tl.program_id(0)), tl.load(spans + 2 * tl.program_id(0) + 1)
    place, token = tl.load(places + first), tl.load(drawn + first + index, index < count, 0)
    draft = tl.load(table + place + index, index < count - 1, DROPPED)
    accepted = tl.min(tl.where(token == draft, BLOCK, index))
    tl.store(kept + first + index, tl.where(index <= accepted, token, DROPPED), index < count)
    tl.store(table + place + index, token, index == accepted)
    tl.atomic_add(totals + place // width, accepted)
