"""What the layers know about a step."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from moeray.kernels.attention_plan import PlanSize, enumerate_runs
from moeray.workers.feeds import Feed
from moeray.workers.kv import PagedKV
from moeray.workers.rows import RowTable, Work


class Batch(NamedTuple):
    """The first four have an entry for each token. Padding tokens come last, at position -1."""

    places: Tensor  # in the row table, which may have more than 2^31 entries
    rows: Tensor
    positions: Tensor
    slots: Tensor  # in the KV cache
    tokens: Tensor  # the row table, flattened
    page_table: Tensor
    fed: dict[Feed, Any]
    fixed_shape: bool  # no tensor's size may depend on the tokens
    rotary: tuple[Tensor, Tensor] | None = None  # angles and each token's row of them, where a position is not that row

    @classmethod
    def of(
        cls, tensors: list[Tensor], table: RowTable, kv: PagedKV, feeds: Iterable[Feed], fixed_shape: bool
    ) -> "Batch":
        """From the arrays of `lay_out`, on the device."""
        (places, rows, positions, slots), others = tensors[:4], iter(tensors[4:])
        fed = {feed: feed.read(others) for feed in feeds}
        return cls(places, rows, positions, slots, table.tokens.view(-1), kv.page_table, fed, fixed_shape)

    def token_ids(self) -> Tensor:
        return self.tokens.index_select(0, self.places)


def size_of(work: Work) -> PlanSize:
    if work.padded:
        return work.padded
    is_stream = work.is_stream
    sizes = work.counts.sum(), work.counts[is_stream].sum(), (~is_stream).sum(), work.lengths.max(initial=0)
    return PlanSize.of(*map(int, sizes))


def lay_out(work: Work, size: PlanSize, table: RowTable, kv: PagedKV, feeds: Iterable[Feed]) -> list[np.ndarray]:
    """A step's arrays, padded so that their shapes depend on `size` alone."""
    owner, index = enumerate_runs(work.counts)
    rows, positions = work.rows[owner], (work.lengths - work.counts)[owner] + index
    places, columns = np.zeros(size.tokens, np.int64), np.zeros((3, size.tokens), np.int32)
    places[: len(rows)] = table.places(rows, positions)
    columns[1] = -1
    columns[:, : len(rows)] = rows, positions, kv.slots(rows, positions)
    return [places, *columns, *(array for feed in feeds for array in feed.arrays(work, size))]
