"""Which of a layer's experts each rank holds. A *slot* is a rank's room for one expert."""

import numpy as np
import torch

from moeray.workers.transfer import upload

EMPTY = -1


def own_experts(experts: int, rank: int, ranks: int) -> range:
    """Those that a rank loads. Ranks differ by at most one, and may have none."""
    return range(rank * experts // ranks, (rank + 1) * experts // ranks)


class Slots:
    """Every rank has as many, so that all run the same shapes. Those to spare start empty."""

    def __init__(self, experts: int, redundant: int, rank: int, ranks: int, device: torch.device) -> None:
        self.experts, self.each = experts, -(-(experts + redundant) // ranks)
        self.own, self.first = own_experts(experts, rank, ranks), rank * self.each
        self.loads = torch.zeros(self.each, dtype=torch.int64, device=device)  # tokens that each of this rank's took
        # See `kernels.dispatch.pack`. Graphs hold its address, so it changes only in place.
        self.copies = torch.zeros(experts, 2 + ranks * self.each - experts, dtype=torch.int32, device=device)
        table = np.full((ranks, self.each), EMPTY)
        for holder, row in enumerate(table):
            own = own_experts(experts, holder, ranks)
            row[: len(own)] = own
        self.assign(table)

    def assign(self, table: np.ndarray) -> None:
        """Sends the tokens of later steps by `table` [ranks, slots], which names the expert in each slot."""
        self.table, copies = table, np.zeros(self.copies.shape, np.int32)
        for slot, expert in enumerate(table.ravel().tolist()):
            if expert != EMPTY:
                copies[expert, 0] += 1
                copies[expert, copies[expert, 0]] = slot
        self.copies.copy_(upload(self.copies.device, copies)[0])
