"""A step while it is filled, and the steps whose results have yet to come."""

import time
from collections import deque

from moeray.cluster.sequence import Run
from moeray.messages import Capacity, Stats, Step


class StepBuilder:
    """A step being filled from one token budget. It is kept until the result comes."""

    def __init__(self, number: int, budget: int, drafts: int, drawn_by: int) -> None:
        self.number, self.budget = number, budget
        self.drawn_by = drawn_by  # a stream may be in it if it last drew in that step or before
        self.step = Step([], [], [], [], drafts=drafts)
        self.resting = -1  # a row that is to be preempted once its steps have ended
        self.starts: dict[int, int] = {}  # by row, for those that may be in their prompts

    @property
    def tokens(self) -> int:
        """Those of the largest group."""
        return self.step.padded[0] if self.step.padded else sum(self.step.counts)

    def add(self, run: Run, drafts: int) -> None:
        """Gives the run its tokens up to its next stop, or what is left of the budget."""
        start = self.starts[run.row] = run.computed
        count = min(run.next_stop - start, self.budget)
        self.step.rows.append(run.row)
        self.step.counts.append(count + drafts)
        self.step.drafted += drafts > 0
        self.budget = max(self.budget - run.sequence.cost(start, start + count) - drafts, 0)
        run.computed += count
        run.tentative += drafts

    def add_plain(self, rows: list[int]) -> None:
        self.step.rows += rows
        self.step.counts += [1] * len(rows)
        self.budget -= len(rows)


class StepsInFlight:
    """The oldest first. It counts the steps that have ended, and their time."""

    def __init__(self, capacity: Capacity, stats: Stats) -> None:
        self._capacity, self._stats = capacity, stats
        self._steps: deque[StepBuilder] = deque()
        self._busy_since = 0.0

    def __len__(self) -> int:
        return len(self._steps)

    @property
    def are_enough(self) -> bool:
        """One step for each stage, one to run while the oldest's result travels, and another if they are short."""
        spare = len(self._steps) - self._capacity.stages
        if spare == 1:
            return any(step.tokens > self._capacity.short_step_tokens for step in self._steps)
        return spare > 1

    def have(self, row: int) -> bool:
        return any(row in each.step.rows for each in self._steps)

    def next_step(self, drafts: int) -> StepBuilder:
        """A token must pass all stages before the next can start.

        The streams of the oldest step go on in any case: it is the GPU that waits for them, and not for Python.
        """
        oldest = self._stats.steps
        number = oldest + len(self._steps)
        drawn_by = max(number - self._capacity.stages, oldest)
        return StepBuilder(number, self._capacity.max_num_batched_tokens, drafts, drawn_by)

    def launch(self, step: StepBuilder) -> Step:
        if not self._steps:
            self._busy_since = time.perf_counter()
        self._steps.append(step)
        return step.step

    def end_oldest(self) -> StepBuilder:
        now = time.perf_counter()
        self._stats.steps += 1
        self._stats.step_seconds += now - self._busy_since
        self._busy_since = now
        return self._steps.popleft()
