"""Makes room for a stream's drafts, and learns which of them stood. `draft_lengths` chooses how many a step has."""

from collections.abc import Iterator

from moeray.cluster.cache import Cache
from moeray.cluster.rows import Rows
from moeray.cluster.sequence import Run
from moeray.cluster.steps import StepBuilder
from moeray.messages import Logprobs, Stats, StepResult


class Drafts:
    def __init__(self, rows: Rows, cache: Cache, stats: Stats) -> None:
        self._rows, self._cache, self._stats = rows, cache, stats

    def grant(self, run: Run, step: StepBuilder) -> int:
        """The step's number, with pages for them. 0 if they might pass `max_tokens`, or would need another's pages."""
        drafts = step.step.drafts
        if drafts and (tokens := run.most_known + drafts) < run.sequence.max_length:
            return drafts if self._cache.grow(run, tokens, step.step) else 0
        return 0

    def accepted(self, step: StepBuilder, result: StepResult) -> Iterator[tuple[Run, int, Logprobs | None]]:
        """Each draft that stood, in order. Delivering one may end its run, and the rest of those are then left out."""
        for row, tokens in result.accepted.items():
            if run := self._rows.run_in(step.number, row):
                self._settle(run, step, len(tokens))
                logprobs = result.accepted_logprobs.get(row)
                for index, token in enumerate(tokens):
                    if run.sequence.run:
                        yield run, token, logprobs[index] if logprobs else None

    def _settle(self, run: Run, step: StepBuilder, accepted: int) -> None:
        run.tentative -= step.step.drafts
        run.computed += accepted
        run.known += accepted
        self._rows.note_draw(run, step.number)
        self._stats.draft_rounds += 1
        self._stats.draft_tokens += step.step.drafts
        self._stats.accepted_tokens += accepted
