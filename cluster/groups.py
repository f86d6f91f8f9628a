"""Schedules an engine's data-parallel groups in lock step. Each has its own rows, pages and token budget."""

import itertools
from collections.abc import Iterable

from msgspec.structs import replace

from moeray.cluster.draft_lengths import DraftLengths
from moeray.cluster.outbox import Outbox
from moeray.cluster.scheduler import Scheduler
from moeray.cluster.sequence import Sequence
from moeray.messages import Cancel, Capacity, Report, Stats, Step, StepResult, Submit

SEQUENCE_TOKENS = 64  # a group with one more sequence than another must have this many more tokens of a prompt cached
NOBODY = b"nobody"  # the router of sequences whose updates are not wanted


class Groups:
    """An engine's scheduler: it takes the routers' orders, and makes a step for each group."""

    def __init__(self, capacity: Capacity, count: int, prefix_caching: bool = True) -> None:
        shares = {name: getattr(capacity, name) // count for name in ("pages", "slots", "max_num_seqs")}
        each = replace(capacity, **shares)
        self.outbox = Outbox()
        self.groups = [Scheduler(each, prefix_caching, self.outbox) for _ in range(count)]
        self.lengths = DraftLengths(capacity)
        self._capacity = capacity
        self._probes = itertools.count()

    @property
    def idle(self) -> bool:
        return all(group.idle for group in self.groups)

    @property
    def stats(self) -> Stats:
        each = [group.stats for group in self.groups]
        stats = Stats.added_up(each)
        stats.steps, stats.step_seconds = each[0].steps, each[0].step_seconds
        return self.outbox.with_load(stats)

    def schedule(self) -> list[Step] | None:
        """None until there is a new result or order.

        A group with nothing to compute gets an empty step: its ranks' experts still serve the others.
        """
        if self.groups[0].in_flight.are_enough:
            return None
        self._share_queues()
        streams = max(len(group.running) for group in self.groups)
        drafts = self.lengths.choose(streams)
        planned = [group.schedule(drafts) for group in self.groups]
        if not any(planned):
            return None
        steps = [step or group.sit_out(drafts) for step, group in zip(planned, self.groups, strict=True)]
        tokens, singles, chunks, drafted = map(max, zip(*map(_size, steps), strict=True))
        longest = max(map(_longest, self.groups, steps)) if tokens == 1 else 0
        for step in steps:
            step.padded, step.drafted, step.longest = (tokens, singles, chunks), drafted, longest
        self.lengths.launched(steps, streams)
        return steps

    def apply(self, results: Iterable[StepResult]) -> None:
        results = list(results)
        self.lengths.learn(results)
        for group, result in zip(self.groups, results, strict=True):
            group.apply(result)

    def take(self, router: bytes, orders: Iterable[Submit | Cancel]) -> None:
        for order in orders:
            if isinstance(order, Cancel):
                for group in self.groups:
                    group.cancel(router, order.id)
            elif problem := _refusal(order, self._capacity):
                self.outbox.fail(router, order.id, problem)
            else:
                self._enqueue(router, order)

    def drop(self, router: bytes) -> None:
        for group in self.groups:
            group.drop(router)

    def reports(self, routers: Iterable[bytes]) -> dict[bytes, Report]:
        """For routers in this process: each token is in an `Update`."""
        return {router: report.unpacked() for router, report in self.outbox.reports(routers, self.stats).items()}

    def check(self) -> None:
        for group in self.groups:
            group.check()

    def _enqueue(self, router: bytes, submit: Submit) -> None:
        sequence = Sequence(router, submit, self._capacity.page_size)
        (chosen := self._choose(sequence)).enqueue(sequence)
        if submit.sampling.compile_only:  # the request that follows a probe may go to any group
            for group in set(self.groups) - {chosen}:
                group.enqueue(Sequence(NOBODY, replace(submit, id=next(self._probes)), self._capacity.page_size))

    def _choose(self, sequence: Sequence) -> Scheduler:
        if len(self.groups) == 1:
            return self.groups[0]
        first = next(sequence.reusable_keys(), b"")  # few groups have even this page, and that is quick to see

        def cost(group: Scheduler) -> int:
            cached = group.cache.within_reach(sequence) if group.cache.fetches.pages.has(first) else 0
            return SEQUENCE_TOKENS * group.load - cached

        return min(self.groups, key=cost)

    def _share_queues(self) -> None:
        """A group with no queue takes a sequence for which another has no row or no pages."""
        takers = [group for group in self.groups if not group.waiting]
        for giver in self.groups:
            while takers and giver.waiting and not giver.has_room_for(sequence := giver.waiting.first):
                if (taker := takers.pop()).has_room_for(sequence):
                    giver.cancel(sequence.router, sequence.id)
                    taker.enqueue(sequence)


def _refusal(submit: Submit, capacity: Capacity) -> str | None:
    """Routers check requests; this is only what would stop the engine for everyone."""
    if not submit.prompt or submit.sampling.max_tokens <= len(submit.output):
        return "a sequence needs at least one prompt token and one token to generate"
    if (length := len(submit.prompt) + submit.sampling.max_tokens) > capacity.max_model_len:
        return f"the prompt and max_tokens come to {length} tokens; the context holds {capacity.max_model_len}"
    return None


def _size(step: Step) -> tuple[int, int, int, int]:
    """Its tokens, those of its streams, its other sequences, and its streams with drafts."""
    streams = step.counts.count(1) + step.drafted
    return sum(step.counts), streams + step.drafted * step.drafts, len(step.counts) - streams, step.drafted


def _longest(group: Scheduler, step: Step) -> int:
    return max((group.rows.runs[row].computed for row in step.rows), default=0)
