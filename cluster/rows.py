"""The running sequences by row, with what a plain step needs of each laid out in columns.

Most steps only move a stream one token along its page. A wide engine has thousands of streams, whose objects do not
fit in the processor's cache, so such steps leave the objects alone. Counts stay small: Python keeps those at hand.
"""

import bisect
import math
from array import array
from collections.abc import Iterator, Mapping

from moeray.cluster.sequence import Run
from moeray.cluster.steps import StepBuilder
from moeray.messages import Capacity, Logprobs, Update

RECENT_TOKENS = 128  # of a row, that may wait to join its sequence


class Rows:
    def __init__(self, capacity: Capacity) -> None:
        count, self._page_size, self._stages = capacity.max_num_seqs, capacity.page_size, capacity.stages
        self.free = list(reversed(range(count)))
        self.running: list[int] = []  # by turn
        self.runs: dict[int, Run] = {}
        self._drew_at = [math.inf] * count  # the number of its last step, if that drew a token and more are to come
        self._plain_steps = [0] * count  # to come; the run's own counts include them already
        self._admitted_at = [math.inf] * count
        self._stop_tokens, self._routers = [frozenset[int]()] * count, [b""] * count
        self._ids = array("q", [0]) * count
        # A plain token needs only to be passed on. A row has `_held` of them in `_recent`, and may have up to `_room`.
        self._recent = memoryview(array("i", [0]) * (count * RECENT_TOKENS))
        self._held, self._room = [0] * count, [0] * count

    def occupy(self, run: Run, step: int) -> None:
        row, sequence = run.row, run.sequence
        self.runs[row], self._admitted_at[row], self._ids[row] = run, step, sequence.id
        self._stop_tokens[row], self._routers[row] = sequence.stop_tokens, sequence.router
        bisect.insort(self.running, row, key=lambda row: self.runs[row].sequence.turn)

    def vacate(self, row: int) -> None:
        self.catch_up(row)
        self._drop_plain_steps(self.runs.pop(row))
        self._drew_at[row] = self._admitted_at[row] = math.inf
        self._room[row] = 0
        self.running.remove(row)
        self.free.append(row)

    def continue_streams(self, step: StepBuilder, leave: int) -> Iterator[Run]:
        """Adds the streams whose step is plain, and yields the others that are due, for the caller to add.

        A step takes one stage's share of the streams, and none of the last `leave` tokens of its budget.
        """
        share, plain = min(-(-len(self.running) // self._stages), step.budget - leave), []
        drew_at, plain_steps, drawn_by, drafts = self._drew_at, self._plain_steps, step.drawn_by, step.step.drafts
        for row in self.running:  # preemption only shortens the list from its end
            if share and drew_at[row] <= drawn_by and row != step.resting:
                share -= 1
                if plain_steps[row] and not drafts:
                    plain_steps[row] -= 1
                    drew_at[row] = step.number
                    plain.append(row)
                else:
                    if plain_steps[row]:
                        self._drop_plain_steps(self.runs[row])
                    yield self.runs[row]
        step.add_plain(plain)

    def plan_stream(self, run: Run, step: int) -> None:
        """It draws a token. Its next steps are plain up to one that needs a page, has one to index, or is its last."""
        if not run.tentative:
            page_end = min(run.indexed + 1, len(run.pages)) * self._page_size
            self._plain_steps[run.row] = plain = max(min(page_end, run.sequence.max_length - 2) - run.computed, 0)
            run.computed += plain
        run.known = run.computed + 1
        self.note_draw(run, step)

    def note_draw(self, run: Run, step: int) -> None:
        """It goes on after that step only if another token is sure to be within `max_tokens`."""
        self._drew_at[run.row] = step if run.most_known < run.sequence.max_length else math.inf

    def _drop_plain_steps(self, run: Run) -> None:
        run.computed -= self._plain_steps[run.row]
        run.known -= self._plain_steps[run.row]
        self._plain_steps[run.row] = 0

    def catch_up(self, row: int) -> None:
        """Gives its sequence the plain tokens that it has drawn."""
        start, held = row * RECENT_TOKENS, self._held[row]
        self.runs[row].sequence.tokens.frombytes(self._recent[start : start + held].cast("B"))
        self._held[row], self._room[row] = 0, self._room[row] - held

    def run_in(self, step: int, row: int) -> Run | None:
        """The run that had `row` in that step, unless it has since ended or been preempted."""
        return self.runs[row] if self._admitted_at[row] <= step else None

    def pass_on(self, drawn: Mapping[int, int], plain: Mapping[bytes, list[int]]) -> list[int]:
        """Records a step's plain tokens, and adds them to their routers' `Report.plain`. Returns the other rows."""
        held, room, recent, others = self._held, self._room, self._recent, []
        stop_tokens, routers, ids = self._stop_tokens, self._routers, self._ids
        for row, token in drawn.items():
            if (count := held[row]) < room[row] and token not in stop_tokens[row]:
                recent[row * RECENT_TOKENS + count], held[row] = token, count + 1
                news = plain[routers[row]]
                news.append(ids[row])  # twice, as that is quicker than `extend`
                news.append(token)
            else:
                others.append(row)
        return others

    def append(self, row: int, token: int, logprobs: Logprobs | None) -> Update:
        """For a token that is not plain. A run's first never is, so no earlier run's token is taken for a plain one."""
        self.catch_up(row)
        sequence = self.runs[row].sequence
        update = sequence.append(token, logprobs)
        if logprobs is None:
            self._room[row] = min(sequence.max_length - len(sequence.tokens) - 1, RECENT_TOKENS)
        return update
