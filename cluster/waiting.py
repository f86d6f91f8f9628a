"""The queue of sequences that hold no pages."""

import heapq
import itertools

from moeray.cluster.sequence import Sequence

WAVE_STEPS = 64  # sequences that arrive within this many steps are a wave: about a second, which holds an HTTP burst


class WaitingQueue:
    """Ordered by turn. No operation's cost grows faster than the logarithm of its length."""

    def __init__(self) -> None:
        self._turns: list[tuple[int, ...]] = []  # a heap, in which removed sequences linger
        self._sequences: dict[tuple[int, ...], Sequence] = {}
        self._arrivals = itertools.count()
        self._wave = 0  # the step at which the latest wave began

    def __len__(self) -> int:
        return len(self._sequences)

    def arrive(self, sequence: Sequence, step: int, is_alone: bool) -> None:
        """Its turn is by priority, then by wave. In a wave the longest go first, or they end in near-empty steps."""
        if is_alone or step >= self._wave + WAVE_STEPS:
            self._wave = step
        sequence.turn = sequence.priority, self._wave, -sequence.sampling.max_tokens, next(self._arrivals)
        self.push(sequence)

    def push(self, sequence: Sequence) -> None:
        """For one that has its turn."""
        self._sequences[sequence.turn] = sequence
        heapq.heappush(self._turns, sequence.turn)

    @property
    def first(self) -> Sequence:
        while self._turns[0] not in self._sequences:
            heapq.heappop(self._turns)
        return self._sequences[self._turns[0]]

    def pop(self) -> Sequence:
        sequence = self._sequences.pop(self.first.turn)
        heapq.heappop(self._turns)
        return sequence

    def remove(self, sequence: Sequence) -> None:
        del self._sequences[sequence.turn]
        if len(self._turns) > 2 * len(self._sequences):
            self._turns = sorted(self._sequences)
