"""What the scheduler remembers about a sequence."""

import functools
import itertools
import time
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field

from moeray.cluster.prefix_index import page_key, root_key
from moeray.messages import FinishReason, Logprobs, Submit, Update


@functools.lru_cache(64)
def _shared(tokens: frozenset[int]) -> frozenset[int]:
    """The first equal set that was seen lately: most sequences have the same stop tokens."""
    return tokens


class Sequence:
    """All that survives a preemption: the tokens, and what is still to be reported.

    While it runs, its latest tokens may still be in `Rows`.
    """

    def __init__(self, router: bytes, submit: Submit, page_size: int) -> None:
        self.router = router
        self.id = submit.id
        self.sampling = submit.sampling
        self.priority, self.media, self.marks = submit.priority, submit.media, submit.marks
        self.cache_salt = submit.cache_salt
        self.asks = self.prefilled = 0  # times that it went to a prefill engine, and the tokens computed for it there
        self.turn: tuple[int, ...] = ()  # the lowest is admitted first and preempted last
        self.tokens = array("i", submit.prompt + submit.output)
        self.prompt_length = len(submit.prompt)
        self.max_length = self.prompt_length + submit.sampling.max_tokens
        self.run: Run | None = None
        self.arrived, self.queue_seconds = time.perf_counter(), 0.0
        # Settled, and the prompt counted, when it is first admitted: for one with output, by an earlier engine. A
        # probe's prompt is not counted.
        self.cached_tokens: int | None = 0 if submit.output or submit.sampling.compile_only else None
        # Gathered chunk by chunk, and None unless they are owed.
        wanted = submit.sampling.prompt_logprobs is not None and not submit.output
        self.prompt_logprobs: list[Logprobs] | None = [] if wanted else None
        self.stop_tokens = _shared(frozenset(submit.sampling.stop_token_ids))
        self._page_size = page_size
        self._keys = [root_key(submit.cache_salt)]

    def key(self, page: int) -> bytes:
        """The prefix index's key for its page number `page`, which is full. Hashed when first asked for."""
        while len(self._keys) <= page + 1:
            start = (len(self._keys) - 1) * self._page_size
            stop = start + self._page_size
            # All media have the same token. One's digest enters the chain in the page where it starts.
            media = b"".join(own.digest for own in self.media if start <= own.start < stop) if self.media else b""
            self._keys.append(page_key(self._keys[-1], self.tokens[start:stop], media))
        return self._keys[page + 1]

    def reusable_keys(self) -> Iterator[bytes]:
        """Keys of the pages that it need not compute: none with a token whose logits it still needs."""
        skippable = len(self.tokens) - 1 if self.prompt_logprobs is None else len(self.prompt_logprobs)
        pages = skippable // self._page_size
        hashed = self._keys[1 : pages + 1]
        return itertools.chain(hashed, map(self.key, range(len(hashed), pages)))

    def cost(self, start: int, stop: int) -> int:
        """Of computing those tokens, in a step's budget. Media count whole: a vision tower cannot encode a part."""
        tokens = stop - start
        for own in self.media:
            if own.start < stop and own.start + own.length > start:
                tokens += max(start - own.start, 0) + max(own.start + own.length - stop, 0)
        return tokens

    def gather(self, start: int, prompt_logprobs: list[Logprobs]) -> None:
        """Keeps those of the chunk that began at token `start`. After a preemption, chunks overlap."""
        if self.prompt_logprobs is not None:
            self.prompt_logprobs += prompt_logprobs[len(self.prompt_logprobs) - start :]

    def append(self, token: int, logprobs: Logprobs | None) -> Update:
        self.tokens.append(token)
        reason: FinishReason | None = None
        if token in self.stop_tokens:
            reason = "stop"
        elif len(self.tokens) == self.max_length:
            reason = "length"
        update = Update(self.id, [token], reason, None if logprobs is None else [logprobs])
        if len(self.tokens) == self.prompt_length + 1:
            update.cached_tokens, update.queue_seconds = self.cached_tokens or 0, self.queue_seconds
            update.prompt_logprobs, self.prompt_logprobs = self.prompt_logprobs, None
        return update


@dataclass(slots=True, eq=False)
class Run:
    """One stay of a sequence on the workers, from its admission until it ends or is preempted.

    The counts include steps in flight or planned, so `known` may be ahead of the tokens that the scheduler has seen.
    They leave out drafts until it has seen them accepted.
    """

    sequence: Sequence
    row: int
    pages: list[int]
    known: int
    computed: int
    indexed: int  # leading pages that were offered to the prefix index
    slot: int = 0  # of its state
    stops: list[int] = field(default_factory=list)  # places in its prompt where it has yet to leave a snapshot
    tentative: int = 0  # drafts in flight

    @property
    def most_known(self) -> int:
        return self.known + self.tentative

    @property
    def next_stop(self) -> int:
        """No step takes it past this place."""
        return self.stops[0] if self.stops else self.known
