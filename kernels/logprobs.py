"""Logits to logprobs. Unlike torch's, the order of a row's sum does not depend on where the row lies in memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeray.kernels.launch import kernel, launch, wait_for_inputs


def log_softmax_reference(logits: Tensor) -> Tensor:
    return logits.log_softmax(-1)


@kernel(log_softmax_reference, by_token=[0])
def log_softmax(logits: Tensor) -> Tensor:
    """x - log(sum(exp(x))) for each row x of float32 `logits`."""
    (rows, vocab), out = logits.shape, torch.empty_like(logits)
    launch(
        _log_softmax, (rows,), out, logits, VOCAB=vocab, BLOCK=min(triton.next_power_of_2(vocab), 8192), num_warps=16
    )
    return out


@triton.jit
def _log_softmax(
    out: tl.tensor, logits: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    start, lane = tl.program_id(0).to(tl.int64) * VOCAB, tl.arange(0, BLOCK)
    wait_for_inputs(OVERLAP)
    best, mass = tl.full((BLOCK,), -float("inf"), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for first in range(0, VOCAB, BLOCK):
        best = tl.maximum(best, tl.load(logits + start + first + lane, first + lane < VOCAB, -float("inf")))
    highest = tl.max(best)
    for first in range(0, VOCAB, BLOCK):
        mass += tl.exp(tl.load(logits + start + first + lane, first + lane < VOCAB, -float("inf")) - highest)
    log_mass = tl.log(tl.sum(mass))
    for first in range(0, VOCAB, BLOCK):
        at, inside = start + first + lane, first + lane < VOCAB
        tl.store(out + at, tl.load(logits + at, inside) - highest - log_mass, inside)
