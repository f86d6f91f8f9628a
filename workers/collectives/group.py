"""The collectives that layers use."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor


class Group(Protocol):
    """Tensors are contiguous, and every rank makes the same calls in the same order."""

    rank: int
    size: int

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum over ranks, identical on each. It may overwrite `x`."""

    def all_gather(self, x: Tensor) -> Tensor:
        """[size, *x.shape]"""

    def all_to_all(self, x: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Sends the next `sent[r]` rows of `x` to each rank r, and returns the `received[r]` rows from each."""

    def subgroup(self, members: tuple[int, ...]) -> "Group":
        """A group of these ranks, in this order. They alone call it, together."""

    def send(self, x: Tensor) -> None:
        """In a pair, starts sending from rank 0 to rank 1. Nothing may write to `x` afterwards."""

    def receive(self, count: int, dtype: torch.dtype) -> Callable[[], Tensor]:
        """In a pair, starts receiving. What follows the call of the result waits for the vector that it returns."""


class Alone:
    rank, size = 0, 1

    def all_reduce(self, x: Tensor) -> Tensor:
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        return x[None]

    def all_to_all(self, x: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        return x

    def subgroup(self, members: tuple[int, ...]) -> Group:
        return self

    def send(self, x: Tensor) -> None:
        raise RuntimeError("one rank has no peer")

    def receive(self, count: int, dtype: torch.dtype) -> Callable[[], Tensor]:
        raise RuntimeError("one rank has no peer")


def smallest(group: Group, value: int, device: torch.device) -> int:
    """The lowest of the ranks' values. No rank returns before all have called it."""
    return int(group.all_gather(torch.tensor([int(value)], device=device)).min())
