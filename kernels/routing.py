"""The router's choice of experts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeray.kernels.launch import kernel, launch, release_next, wait_for_inputs
from moeray.kernels.ordering import LOWEST, from_ordered, to_ordered


def route_reference(logits: Tensor, positions: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    weights, experts = logits.softmax(-1).topk(top_k)
    if renormalize:
        weights /= weights.sum(-1, keepdim=True)
    padding = (positions < 0)[:, None]
    return experts.int().masked_fill_(padding, -1), weights.masked_fill_(padding, 0)


@kernel(route_reference, by_token=[0, 1])
def route(logits: Tensor, positions: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    """The `top_k` experts of softmax(logits [tokens, experts]) and their weights, both [tokens, top_k].

    A padding token, which has a negative position, gets expert -1 and so costs no expert's weights.
    """
    tokens, count = logits.shape
    experts, weights = logits.new_empty(tokens, top_k, dtype=torch.int32), logits.new_empty(tokens, top_k)
    launch(
        _route, (tokens,), experts, weights, logits, positions, EXPERTS=count, TOP_K=top_k, RENORMALIZE=renormalize,
        BLOCK=triton.next_power_of_2(count), BLOCK_K=triton.next_power_of_2(top_k), num_warps=1,
    )  # fmt: skip
    return experts, weights


@triton.jit
def _route(
    experts: tl.tensor, weights: tl.tensor, logits: tl.tensor, positions: tl.tensor, EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr, BLOCK: tl.constexpr, BLOCK_K: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    release_next(OVERLAP)
    token = tl.program_id(0)
    expert, choice = tl.arange(0, BLOCK), tl.arange(0, BLOCK_K)
    live = tl.load(positions + token) >= 0
    wait_for_inputs(OVERLAP)
    scores = tl.load(logits + token * EXPERTS + expert, expert < EXPERTS, -float("inf"))
    keys = tl.where(expert < EXPERTS, to_ordered(scores), LOWEST)  # a warp reduces integers in one instruction
    highest = from_ordered(tl.max(keys))
    chosen = tl.zeros((BLOCK_K,), tl.int32)
    chosen_scores = tl.full((BLOCK_K,), -float("inf"), tl.float32)
    for rank in tl.static_range(TOP_K):
        best = tl.max(keys)
        winner = tl.min(tl.where(keys == best, expert, BLOCK))
        keys = tl.where(expert == winner, LOWEST, keys)
        chosen = tl.where(choice == rank, winner, chosen)
        chosen_scores = tl.where(choice == rank, from_ordered(best), chosen_scores)
    shares = tl.exp(chosen_scores - highest)
    shares /= tl.sum(shares) if RENORMALIZE else tl.sum(tl.exp(scores - highest))
    tl.store(experts + token * TOP_K + choice, tl.where(live, chosen, -1), choice < TOP_K)
    tl.store(weights + token * TOP_K + choice, tl.where(live, shares, 0.0), choice < TOP_K)
