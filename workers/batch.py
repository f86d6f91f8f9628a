"""What the layers know about a step."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from moeray.kernels.attention_plan import AttentionPlan, PlanSize, enumerate_runs, plan_attention
from moeray.workers.kv import PagedKV
from moeray.workers.rows import RowTable, Work


class Batch(NamedTuple):
    """The first four have an entry for each token. Padding tokens come last, at position -1."""

    places: Tensor  # in the row table, which may have more than 2^31 entries
    rows: Tensor
    positions: Tensor
    slots: Tensor  # in the KV cache
    plan: AttentionPlan
    page_table: Tensor
    fixed_shape: bool  # no tensor's size may depend on the tokens

    @classmethod
    def of(cls, tensors: list[Tensor], kv: PagedKV, fixed_shape: bool) -> "Batch":
        """From the arrays of `lay_out`, on the device."""
        places, rows, positions, slots, *plan = tensors
        return cls(places, rows, positions, slots, AttentionPlan(*plan), kv.page_table, fixed_shape)


def size_of(work: Work) -> PlanSize:
    if work.padded:
        return work.padded
    singles = int((work.counts == 1).sum())
    return PlanSize(int(work.counts.sum()), singles, len(work.counts) - singles)


def lay_out(work: Work, size: PlanSize, table: RowTable, kv: PagedKV) -> list[np.ndarray]:
    """A step's arrays, padded so that their shapes depend on `size` alone."""
    owner, index = enumerate_runs(work.counts)
    rows, positions = work.rows[owner], (work.lengths - work.counts)[owner] + index
    places, columns = np.zeros(size.tokens, np.int64), np.zeros((3, size.tokens), np.int32)
    places[: len(rows)] = table.places(rows, positions)
    columns[1] = -1
    columns[:, : len(rows)] = rows, positions, kv.slots(rows, positions)
    plan = plan_attention(work.rows, work.counts, work.lengths, size, kv.layers[0].geometry, kv.platform)
    return [places, *columns, *plan]
