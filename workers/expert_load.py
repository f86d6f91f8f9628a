"""How much work reaches a rank's experts."""

from moeray.messages import ExpertLoad, Step
from moeray.workers.layers.decoder import Decoder
from moeray.workers.layers.moe import MoE


class KnownLoad:
    """Where a rank has a part of every expert, each of its tokens makes the same number of choices among them."""

    def __init__(self, rank: int, model: Decoder) -> None:
        self.rank, self.tokens = rank, 0
        self.choices = sum(layer.top_k for layer, _ in model.layers if isinstance(layer, MoE))

    def follow(self, step: Step) -> None:
        """Called once the step has been launched."""
        self.tokens += sum(step.counts)

    def read(self) -> ExpertLoad:
        return ExpertLoad(self.rank, self.tokens * self.choices)
