"""Keeps what a router needs to send its live sequences again, and finds the one that crashes the engine. No I/O."""

import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from moeray.messages import Cancel, Capacity, Submit, Update

SUSPECT_CRASHES = 2  # a sequence that was present at this many goes on trial: it runs alone
TRIAL_TOKENS = 4  # which clear it: more than the steps in flight, so it has passed the place of the crash


@dataclass(slots=True, eq=False)
class Entry:
    """A live sequence."""

    submit: Submit  # as first made; its id is its order of arrival
    push: Callable[[Update], None]
    output: list[int] = field(default_factory=list)
    crashes: int = 0
    sent_as: int = -1  # each sending has an id of its own, so that a late update of an earlier one is not taken


@dataclass
class Trial:
    entry: Entry
    cleared_at: int  # a length of output
    alone: bool  # false while a step of a cancelled suspect may still be running


class Journal:
    """Each live sequence is either sent, or held: while the engine is away, or while another is on trial."""

    def __init__(self, post: Callable[[Submit | Cancel], None]) -> None:
        self._post = post
        self._capacity: Capacity | None = None  # None while the engine is away
        self._sent: dict[int, Entry] = {}
        self._held: set[Entry] = set()
        self._suspects: deque[Entry] = deque()
        self._trial: Trial | None = None
        self._ids = itertools.count()

    @property
    def held(self) -> int:
        return len(self._held)

    def add(self, entry: Entry) -> None:
        if self._capacity is None or self._trial:
            self._held.add(entry)
        else:
            self._send(entry, entry.submit)

    def cancel(self, entry: Entry) -> None:
        self._held.discard(entry)
        self._withdraw(entry)
        if self._trial and self._trial.entry is entry:
            self._send_held(alone=False)

    def record(self, updates: list[Update]) -> None:
        """Passes each update on to its stream."""
        sent = self._sent
        for update in updates:
            if entry := sent.get(update.id):  # or it was cancelled while the report travelled
                entry.output += update.tokens
                entry.push(update)
                if update.finish_reason is not None:
                    del sent[update.id]
                if self._trial:
                    self._judge(self._trial)

    def pause(self) -> None:
        """The connection is lost. Whether the engine crashed is not known yet."""
        self._capacity = None

    def blame(self, cause: str) -> None:
        """The engine crashed, with the sequences that were sent."""
        for entry in self._sent.values():
            entry.crashes += 1
        if self._trial and self._trial.alone:
            culprit = self._sent.pop(self._trial.entry.sent_as)
            fail(culprit, f"this request crashes the engine even when it runs alone, so do not send it again: {cause}")
        self._recall()

    def resume(self, capacity: Capacity) -> None:
        """There is a new connection, whose scheduler knows none of the sequences."""
        self._recall()
        self._capacity = capacity
        self._suspects = deque(entry for entry in self._held_in_order() if entry.crashes >= SUSPECT_CRASHES)
        self._send_held()

    def fail_all(self, cause: str) -> None:
        self._recall()
        while self._held:
            fail(self._held.pop(), cause)

    def _recall(self) -> None:
        self._held.update(self._sent.values())
        self._sent.clear()
        self._suspects.clear()
        self._capacity = self._trial = None

    def _judge(self, trial: Trial) -> None:
        """Follows each update of the sequence on trial."""
        entry, trial.alone = trial.entry, True
        if entry.sent_as not in self._sent:
            self._send_held()
        elif len(entry.output) >= trial.cleared_at:
            entry.crashes = 0
            if self._suspects:
                self._withdraw(entry)
                self._held.add(entry)
            self._send_held()

    def _send_held(self, alone: bool = True) -> None:
        """Starts the next trial or, when no suspect is left, sends everything."""
        self._trial = None
        if (capacity := self._capacity) is None:
            return
        while self._suspects:
            entry = self._suspects.popleft()
            if entry in self._held and self._resend(entry, capacity):
                self._trial = Trial(entry, len(entry.output) + TRIAL_TOKENS, alone)
                return
        for entry in self._held_in_order():
            self._resend(entry, capacity)

    def _held_in_order(self) -> list[Entry]:
        return sorted(self._held, key=lambda entry: entry.submit.id)

    def _resend(self, entry: Entry, capacity: Capacity) -> bool:
        """A restarted engine may have a shorter context. False if the sequence has outgrown it."""
        self._held.remove(entry)
        sampling, room = entry.submit.sampling, capacity.max_model_len - len(entry.submit.prompt)
        if room <= len(entry.output):
            limit = capacity.max_model_len
            fail(entry, f"the engine restarted with a context of only {limit} tokens; shorten the prompt")
            return False
        if room < sampling.max_tokens:
            sampling = replace(sampling, max_tokens=room, min_tokens=min(sampling.min_tokens, room))
        self._send(entry, replace(entry.submit, sampling=sampling, output=entry.output.copy()))
        return True

    def _send(self, entry: Entry, submit: Submit) -> None:
        entry.sent_as = next(self._ids)
        self._sent[entry.sent_as] = entry
        self._post(replace(submit, id=entry.sent_as))

    def _withdraw(self, entry: Entry) -> None:
        if self._sent.pop(entry.sent_as, None):
            self._post(Cancel(entry.sent_as))


def fail(entry: Entry, cause: str) -> None:
    entry.push(Update(entry.submit.id, [], "error", error=cause))
