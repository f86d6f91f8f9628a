"""Decides what each step computes on one group of ranks. It holds no tensor and does no I/O."""

from moeray.cluster.cache import Cache, Hit
from moeray.cluster.drafts import Drafts
from moeray.cluster.outbox import Outbox
from moeray.cluster.rows import Rows
from moeray.cluster.sequence import Run, Sequence
from moeray.cluster.steps import StepBuilder, StepsInFlight
from moeray.cluster.waiting import WaitingQueue
from moeray.messages import Capacity, Logprobs, Stats, Step, StepResult

LOOK_AHEAD = 32  # long prompts that a short one may overtake; it bounds the cost of a step


class Scheduler:
    def __init__(self, capacity: Capacity, prefix_caching: bool, outbox: Outbox) -> None:
        self.capacity, self._outbox, self._stats = capacity, outbox, Stats()
        self.cache = Cache(capacity, prefix_caching, self._stats)
        self.waiting = WaitingQueue()
        self.rows = Rows(capacity)
        self.running = self.rows.running
        self.in_flight = StepsInFlight(capacity, self._stats)
        self._drafts = Drafts(self.rows, self.cache, self._stats)
        self._unfinished: dict[int, Run] = {}  # by row, those whose prompts are spread over steps
        self._sequences: dict[tuple[bytes, int], Sequence] = {}

    def schedule(self, drafts: int) -> Step | None:
        """Spends one token budget: running streams first, then prompts. None if there is nothing to compute.

        The budget must have room for every stream's `drafts`.
        """
        step = self._new_step(drafts)
        for run in self.rows.continue_streams(step, leave=int(bool(self._unfinished))):
            granted = self._drafts.grant(run, step)
            if self._grow_or_preempt(run, step):
                self._compute(run, step, granted)
        unfinished = list(self._unfinished.values())
        if sum(run.known - run.computed for run in unfinished) > step.budget:
            self._admit(step, leave=(step.budget + 1) // 2)  # short prompts may pass a long one, with half the budget
        for run in unfinished:
            if step.budget and run.row != step.resting:
                self._compute(run, step)
        self._admit(step, leave=0)
        return self.in_flight.launch(step) if step.step.rows else None

    def apply(self, result: StepResult) -> None:
        """Takes the result of the oldest step in flight."""
        step = self.in_flight.end_oldest()
        plain = self._outbox.open_step(step.number)
        for run, token, logprobs in self._drafts.accepted(step, result):
            self._deliver(run, token, logprobs)
        for row, cause in result.errors.items():
            if failed := self.rows.run_in(step.number, row):
                self._fail(failed, cause)
        for row, prompt_logprobs in result.prompt_logprobs.items():
            if scored := self.rows.run_in(step.number, row):
                scored.sequence.gather(step.starts[row], prompt_logprobs)
        others = self.rows.pass_on(result.tokens, plain)
        self._stats.generated_tokens += len(result.tokens) - len(others)
        for row in others:
            if drew := self.rows.run_in(step.number, row):
                self._deliver(drew, result.tokens[row], result.logprobs.get(row))

    def sit_out(self, drafts: int) -> Step:
        """An empty step, which keeps it in line with the groups that have work."""
        return self.in_flight.launch(self._new_step(drafts))

    def enqueue(self, sequence: Sequence) -> None:
        self.waiting.arrive(sequence, self._stats.steps, is_alone=not self._sequences)
        self._sequences[sequence.router, sequence.id] = sequence

    def cancel(self, router: bytes, id: int) -> None:
        if sequence := self._sequences.get((router, id)):
            self._remove(sequence)

    def drop(self, router: bytes) -> None:
        """Cancels all of a router's sequences."""
        for sequence in [each for each in self._sequences.values() if each.router == router]:
            self._remove(sequence)

    def has_room_for(self, sequence: Sequence) -> bool:
        return bool(self.rows.free) and self.cache.has_room(sequence, self.cache.find(sequence), len(self.running))

    @property
    def idle(self) -> bool:
        return not self._sequences and not self.in_flight

    @property
    def load(self) -> int:
        return len(self._sequences)

    @property
    def stats(self) -> Stats:
        """Its own figures, without the ranks'. They are not a copy."""
        stats = self._stats
        stats.running, stats.waiting = len(self.running), len(self.waiting)
        stats.kv_usage = 1 - self.cache.ledger.free / self.capacity.pages
        return stats

    def check(self) -> None:
        """Asserts that no page, row or sequence has been lost."""
        self.cache.check(list(self.rows.runs.values()))
        assert sorted(self.rows.free + self.running) == list(range(self.capacity.max_num_seqs))
        assert len(self.running) + len(self.waiting) == len(self._sequences)

    def _new_step(self, drafts: int) -> StepBuilder:
        self.cache.open_step()
        return self.in_flight.next_step(drafts)

    def _admit(self, step: StepBuilder, leave: int) -> None:
        """Admits from the queue in turn, until rows or pages run out or the budget is down to `leave`."""
        unadmitted: list[Sequence] = []
        while self.waiting and self.rows.free and step.budget > leave and len(unadmitted) < LOOK_AHEAD:
            if self.cache.awaits(sequence := self.waiting.pop(), len(self.running)):
                unadmitted.append(sequence)
                continue
            hit = self.cache.find(sequence)
            if leave and len(sequence.tokens) - hit.tokens > step.budget - leave:
                unadmitted.append(sequence)
            elif self.cache.has_room(sequence, hit, len(self.running)):
                self._compute(self._start(sequence, hit, step), step)
            else:
                unadmitted.append(sequence)
                break
        for sequence in unadmitted:
            self.waiting.push(sequence)

    def _start(self, sequence: Sequence, hit: Hit, step: StepBuilder) -> Run:
        run = sequence.run = self.cache.start(sequence, hit, self.rows.free.pop(), step.step)
        self.rows.occupy(run, step.number)
        self._unfinished[run.row] = run
        return run

    def _grow_or_preempt(self, run: Run, step: StepBuilder) -> bool:
        """Finds room for one more token, at the cost of the runs last in turn. False if `run` must go without."""
        while not self.cache.grow(run, run.most_known, step.step):
            victim = self.rows.runs[self.running[-1]]
            if not self.cache.can_preempt(victim, self.in_flight):
                step.resting = victim.row
                return False
            self._stop(victim)
            self.cache.park(victim)
            self.waiting.push(victim.sequence)
            self._stats.preemptions += 1
            if victim is run:
                return False
        return True

    def _compute(self, run: Run, step: StepBuilder, drafts: int = 0) -> None:
        """Puts the run in the step. One that catches up with what it knows draws a token, and is a stream."""
        step.add(run, drafts)
        if run.computed >= (run.indexed + 1) * self.capacity.page_size:
            self.rows.catch_up(run.row)
            self.cache.offer(run, step.step)
        if run.computed == run.known:
            self._unfinished.pop(run.row, None)
            self.rows.plan_stream(run, step.number)

    def _deliver(self, run: Run, token: int, logprobs: Logprobs | None) -> None:
        self._stats.generated_tokens += 1
        update = self.rows.append(run.row, token, logprobs)
        self._outbox.updates[run.sequence.router].append(update)
        if update.finish_reason:
            self._remove(run.sequence)

    def _fail(self, run: Run, cause: str) -> None:
        self._outbox.fail(run.sequence.router, run.sequence.id, cause)
        self._remove(run.sequence)
        self.cache.forget(run)

    def _remove(self, sequence: Sequence) -> None:
        del self._sequences[sequence.router, sequence.id]
        if sequence.run:
            self._stop(sequence.run)
        else:
            self.waiting.remove(sequence)
            self.cache.leave(sequence)

    def _stop(self, run: Run) -> None:
        self.rows.vacate(run.row)
        self.cache.release(run)
        run.sequence.run = None
        self._unfinished.pop(run.row, None)
