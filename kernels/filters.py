"""Turns top-k, top-p and min-p into one lowest logit for each row, without sorting the vocabulary."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeray.kernels.launch import kernel, launch, wait_for_inputs
from moeray.kernels.ordering import from_ordered, to_ordered


def find_cutoffs_reference(logits: Tensor, settings: Tensor) -> Tensor:
    cutoffs = logits.new_full((len(logits),), -torch.inf)
    for row, (temperature, top_k, top_p, min_p) in enumerate(settings.tolist()):
        if temperature == 0 or (top_k == 0 and top_p == 1 and min_p == 0):
            continue
        values = logits[row][logits[row] >= logits[row].topk(int(top_k)).values[-1]] if top_k else logits[row]
        if not len(values):  # NaN
            continue
        values = values.sort(descending=True).values
        odds = ((values.double() - values[0]) / temperature).exp()
        kept = (odds.cumsum(0) - odds < top_p * odds.sum()) & (odds >= min_p)
        cutoffs[row] = values[max(int(kept.sum()) - 1, 0)]
    return cutoffs


@kernel(find_cutoffs_reference)
def find_cutoffs(logits: Tensor, settings: Tensor) -> Tensor:
    """For each row of float32 `logits`, a value that exactly the kept tokens reach.

    `settings` is [rows, 4]: temperature, top-k (0 for all), top-p and min-p. As in transformers, top-p is a share of
    what top-k left. Tokens that tie with the last one kept are kept too.
    """
    rows, vocab = logits.shape
    cutoffs, block = logits.new_empty(rows), min(triton.next_power_of_2(vocab), 8192)
    launch(
        _find_cutoffs, (rows,), cutoffs, torch.empty_like(logits), logits, settings,
        VOCAB=vocab, BLOCK=block, SEARCH_BLOCK=min(block, 2048), num_warps=16,
    )  # fmt: skip
    return cutoffs


@triton.jit
def _weight_above(
    values: tl.tensor, count: tl.tensor, floor: tl.tensor, highest: tl.tensor, sharpness: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """The sum of exp(sharpness * (value - highest)) over values at or above `floor`: with sharpness 0, their number."""
    total = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, count, BLOCK):
        at = first + tl.arange(0, BLOCK)
        value = tl.load(values + at, at < count, -float("inf"))
        total += tl.where((value >= floor) & (value > -float("inf")), tl.exp((value - highest) * sharpness), 0.0)
    return tl.sum(total)


@triton.jit
def _search(
    values: tl.tensor, count: tl.tensor, floor: tl.tensor, highest: tl.tensor, sharpness: tl.tensor, wanted: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The highest floor that leaves a weight of `wanted` above it, by bisection over the floats from `floor` up."""
    low, high = to_ordered(floor).to(tl.int64), to_ordered(highest).to(tl.int64)
    while low < high:
        middle = (low + high + 1) >> 1
        enough = _weight_above(values, count, from_ordered(middle.to(tl.int32)), highest, sharpness, BLOCK) >= wanted
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle - 1)
    return from_ordered(low.to(tl.int32))


@triton.jit
def _find_cutoffs(
    cutoffs: tl.tensor, scratch: tl.tensor, logits: tl.tensor, settings: tl.tensor,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr, SEARCH_BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Finds a floor that is surely low enough, gathers the few logits above it, and searches among those."""
    row = tl.program_id(0).to(tl.int64)
    wait_for_inputs(OVERLAP)
    temperature, top_k = tl.load(settings + 4 * row), tl.load(settings + 4 * row + 1)
    top_p, min_p = tl.load(settings + 4 * row + 2), tl.load(settings + 4 * row + 3)
    floor = tl.full((), -float("inf"), tl.float32)
    if (temperature == 0) | ((top_k == 0) & (top_p == 1) & (min_p == 0)):
        tl.store(cutoffs + row, floor)
        return

    logits, scratch, lane = logits + row * VOCAB, scratch + row * VOCAB, tl.arange(0, BLOCK)
    lane_best = tl.full((BLOCK,), -float("inf"), tl.float32)
    for first in range(0, VOCAB, BLOCK):
        lane_best = tl.maximum(lane_best, tl.load(logits + first + lane, first + lane < VOCAB, -float("inf")))
    highest = tl.max(lane_best)
    if top_k > 0:  # k lanes reach this floor, so at least k tokens do
        for halving in range(8):
            lower = highest - 0.25 * (1 << halving)
            floor = tl.where(tl.sum((lane_best >= lower).to(tl.float32)) >= top_k, tl.maximum(floor, lower), floor)
    elif top_p < 1:  # all tokens below this floor together weigh less than 1 - top_p
        floor = highest + temperature * tl.log((1 - top_p) / VOCAB)

    if (top_k > 0) | (top_p < 1):
        count, sharpness, left_out = 0, 1 / temperature, tl.zeros((BLOCK,), tl.float32)
        for first in range(0, VOCAB, BLOCK):
            value = tl.load(logits + first + lane, first + lane < VOCAB, -float("inf"))
            kept = ((value >= floor) & (value > -float("inf"))).to(tl.int32)
            tl.store(scratch + count + tl.cumsum(kept) - 1, value, kept == 1)
            count += tl.sum(kept)
            left_out += tl.where(kept == 1, 0.0, tl.exp((value - highest) * sharpness))
        tl.debug_barrier()
        if top_k > 0:
            floor = _search(scratch, count, floor, highest, 0.0, top_k, SEARCH_BLOCK)
        if top_p < 1:
            mass = _weight_above(scratch, count, floor, highest, sharpness, SEARCH_BLOCK)
            mass += tl.where(top_k > 0, 0.0, tl.sum(left_out))
            floor = _search(scratch, count, floor, highest, sharpness, top_p * mass, SEARCH_BLOCK)
    tl.store(cutoffs + row, tl.maximum(floor, highest + temperature * tl.log(min_p)))
