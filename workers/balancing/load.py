"""How much work reaches a rank's experts."""

import torch

from moeray.messages import ExpertLoad, Step
from moeray.workers.layers.moe import MoE


class KnownLoad:
    """Where no token is dispatched, each makes the same number of choices among this rank's experts."""

    def __init__(self, rank: int, layers: list[MoE]) -> None:
        self.rank, self.tokens, self.choices = rank, 0, sum(layer.top_k for layer in layers)

    def follow(self, step: Step) -> None:
        """Called once the step has been launched."""
        self.tokens += sum(step.counts)

    def read(self) -> ExpertLoad:
        return ExpertLoad(self.rank, self.tokens * self.choices)


class CountedLoad:
    """Dispatched tokens are counted on the device as they arrive. The host reads whatever total last reached it."""

    def __init__(self, rank: int, layers: list[MoE]) -> None:
        self.rank, self.rebalances = rank, 0
        self.loads = [layer.slots.loads.zero_() for layer in layers]  # warming up has added to them
        self.total = torch.zeros((), dtype=torch.int64, pin_memory=self.loads[0].is_cuda)

    def follow(self, step: Step) -> None:
        self.total.copy_(torch.stack(self.loads).sum(), non_blocking=True)

    def read(self) -> ExpertLoad:
        return ExpertLoad(self.rank, int(self.total), self.rebalances)
