"""Collectives between CPU ranks."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed
from torch import Tensor


class GlooGroup:
    def __init__(self, store: torch.distributed.Store, rank: int, size: int, host: str) -> None:
        self.rank, self.size = rank, size
        # Made by hand: left alone, Gloo looks up the machine's name and listens on whatever address that has.
        gloo: Any = torch.distributed.ProcessGroupGloo
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname=host)], timedelta(hours=1)
        self._gloo = gloo(store, rank, size, options)

    def all_reduce(self, x: Tensor) -> Tensor:
        self._gloo.allreduce([x]).wait()
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        out = x.new_empty(self.size, *x.shape)
        self._gloo.allgather([list(out)], [x]).wait()
        return out

    def all_to_all(self, x: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        out = x.new_empty(sum(received), *x.shape[1:])
        self._gloo.alltoall_base(out, x, list(received), list(sent)).wait()
        return out
