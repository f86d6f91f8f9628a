"""Collectives for `--deterministic`."""

from typing import Any

from torch import Tensor

from moeray.kernels.splits import add_splits
from moeray.workers.collectives.group import Group


class OrderedGroup:
    """Adds in order of rank. A ring's order depends on an element's place in the buffer, and so on the batch."""

    def __init__(self, group: Group) -> None:
        self._group = group

    def all_reduce(self, x: Tensor) -> Tensor:
        return add_splits(self._group.all_gather(x), x.dtype)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._group, name)
