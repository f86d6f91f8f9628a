"""The queue of sequences that hold no pages."""

import heapq

from moeray.cluster.sequence import Sequence


class WaitingQueue:
    """Ordered by turn. No operation's cost grows faster than the logarithm of its length."""

    def __init__(self) -> None:
        self._turns: list[tuple[int, ...]] = []  # a heap, in which removed sequences linger
        self._sequences: dict[tuple[int, ...], Sequence] = {}

    def __len__(self) -> int:
        return len(self._sequences)

    def push(self, sequence: Sequence) -> None:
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
