"""Draws a token from filtered logits, without sorting the vocabulary.

The draw is the largest of logit / temperature + Gumbel noise over the tokens that the filters keep. The noise is a hash
of (key, token), so a draw depends on its key and its logits alone, and small errors in the logits seldom change it.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from moeray.kernels.launch import kernel, launch, release_next, wait_for_inputs

BLOCK = 2048
# SplitMix64's increment and multipliers.
STRIDE = tl.constexpr(0x9E3779B97F4A7C15)
FIRST_MIX = tl.constexpr(0xBF58476D1CE4E5B9)
SECOND_MIX = tl.constexpr(0x94D049BB133111EB)


def scramble(keys: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """A new uint64 key for each (key, offset), unrelated to its neighbours'."""
    bits = keys.astype(np.uint64) + (offsets.astype(np.uint64) + 1) * np.uint64(STRIDE.value)
    bits = (bits ^ (bits >> 30)) * np.uint64(FIRST_MIX.value)
    bits = (bits ^ (bits >> 27)) * np.uint64(SECOND_MIX.value)
    return bits ^ (bits >> 31)


def draw_reference(logits: Tensor, temperatures: Tensor, keys: Tensor, cutoffs: Tensor | None) -> Tensor:
    tokens = logits.argmax(-1).int()
    for row in temperatures.nonzero().flatten().tolist():
        bits = scramble(keys[row, None].cpu().numpy(), np.arange(logits.shape[1])) >> 32
        noise = torch.from_numpy(-np.log(-np.log1p(-(bits + 0.5) / 2**32))).to(logits.device)
        scores = (logits[row] - logits[row].max()) / temperatures[row] + noise
        tokens[row] = (scores if cutoffs is None else scores.where(logits[row] >= cutoffs[row], -torch.inf)).argmax()
    return tokens


@kernel(draw_reference)
def draw(logits: Tensor, temperatures: Tensor, keys: Tensor, cutoffs: Tensor | None) -> Tensor:
    """One token for each row of float32 `logits`, among those at or above its cutoff. Temperature 0 takes the best."""
    rows, vocab = logits.shape
    blocks = triton.cdiv(vocab, BLOCK)
    winners, scores = logits.new_empty(rows, blocks, dtype=torch.int32), logits.new_empty(rows, blocks, 2)
    tokens = winners.new_empty(rows)
    launch(_draw_blocks, (blocks, rows), winners, scores, logits, temperatures, keys, cutoffs, VOCAB=vocab, BLOCK=BLOCK)
    launch(
        _draw_rows, (rows,), tokens, winners, scores, temperatures, BLOCKS=blocks, BLOCK=triton.next_power_of_2(blocks)
    )
    return tokens


@triton.jit
def _noise(key: tl.tensor, token: tl.tensor) -> tl.tensor:
    bits = key.to(tl.uint64, bitcast=True) + (token + 1).to(tl.uint64) * STRIDE
    bits = (bits ^ (bits >> 30)) * FIRST_MIX
    bits = (bits ^ (bits >> 27)) * SECOND_MIX
    uniform = tl.minimum((((bits ^ (bits >> 31)) >> 32).to(tl.uint32).to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # Winners come from tiny values, where 1 - uniform would round: there, -log(1 - u) is taken from its series.
    return -tl.log(tl.where(uniform < 0.01, uniform * (1 + uniform * (0.5 + uniform / 3)), -tl.log(1 - uniform)))


@triton.jit
def _draw_blocks(
    winners: tl.tensor, scores: tl.tensor, logits: tl.tensor, temperatures: tl.tensor, keys: tl.tensor,
    cutoffs: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Each block's winner, with the block's highest logit and the winner's score measured from that logit."""
    release_next(OVERLAP)
    block, row = tl.program_id(0), tl.program_id(1).to(tl.int64)
    token = block * BLOCK + tl.arange(0, BLOCK)
    wait_for_inputs(OVERLAP)
    values = tl.load(logits + row * VOCAB + token, token < VOCAB, -float("inf"))
    kept = values > -float("inf") if cutoffs is None else (values >= tl.load(cutoffs + row)) & (values > -float("inf"))
    highest, temperature = tl.max(tl.where(kept, values, -float("inf"))), tl.load(temperatures + row)
    values -= highest
    if temperature > 0:
        values = values / temperature + _noise(tl.load(keys + row), token)
    score, winner = tl.max(tl.where(kept, values, -float("inf")), 0, return_indices=True)
    at = row * tl.num_programs(0) + block
    tl.store(winners + at, tl.minimum(block * BLOCK + winner, VOCAB - 1))
    tl.store(scores + 2 * at, highest)
    tl.store(scores + 2 * at + 1, score)


@triton.jit
def _draw_rows(
    tokens: tl.tensor, winners: tl.tensor, scores: tl.tensor, temperatures: tl.tensor,
    BLOCKS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    row, block = tl.program_id(0), tl.arange(0, BLOCK)
    wait_for_inputs(OVERLAP)
    at = scores + 2 * (row * BLOCKS + block)
    highest, score = tl.load(at, block < BLOCKS, -float("inf")), tl.load(at + 1, block < BLOCKS, -float("inf"))
    temperature = tl.load(temperatures + row)
    score += (highest - tl.max(highest)) / tl.where(temperature > 0, temperature, 1.0)
    best = tl.argmax(tl.where(score == score, score, -float("inf")), 0)  # NaN logits still give a token that exists
    tl.store(tokens + row, tl.load(winners + row * BLOCKS + tl.minimum(best, BLOCKS - 1)))
