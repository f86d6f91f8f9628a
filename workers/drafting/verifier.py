"""Draws after each of a stream's tokens, and keeps its drafts for as long as they equal those draws.

A draw depends on its position and its logits alone, so the output is that of plain steps.
"""

import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from moeray.config import EngineConfig
from moeray.kernels.attention_plan import PlanSize, enumerate_runs
from moeray.kernels.drafts import DROPPED, accept, locate
from moeray.messages import Admission, Logprobs, StepResult
from moeray.workers.feeds import Feed
from moeray.workers.layers.decoder import Decoder
from moeray.workers.rows import RowTable, Work
from moeray.workers.sampling.rules import Draws
from moeray.workers.sampling.sampler import Sampler
from moeray.workers.transfer import Pending, upload


class Accepted(Feed):
    """How many drafts each row has had accepted. A row is ahead of the host's count by `on_device - learnt`."""

    def __init__(self, table: RowTable) -> None:
        self.table, self.on_device = table, table.tokens.new_zeros(len(table.tokens))
        self.learnt, self.in_flight = np.zeros((2, len(table.tokens)), np.int32)

    def admit(self, admission: Admission) -> None:
        if self.learnt[row := admission.row] or self.in_flight[row]:
            self.on_device[row].zero_()
            self.learnt[row] = self.in_flight[row] = 0

    def arrays(self, work: Work, size: PlanSize) -> Sequence[np.ndarray]:
        shifts = np.zeros(size.tokens, np.int32)
        shifts[: work.counts.sum()] = -self.learnt[work.rows].repeat(work.counts)
        return [shifts]

    def read(self, tensors: Iterator[Tensor]) -> Tensor:
        return next(tensors)

    def learn(self, row: int, drafts: int, accepted: int) -> None:
        self.in_flight[row] -= drafts
        for counts in self.learnt, self.table.computed, self.table.known:
            counts[row] += accepted


class Moment:
    """When the device gets this far. Results reach the scheduler in bursts, so its own clock cannot time a step."""

    def __init__(self, device: torch.device) -> None:
        self.event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        self.time = time.perf_counter()
        if self.event is not None:
            self.event.record()

    def since(self, earlier: "Moment") -> float:
        """Seconds, once both have passed."""
        if self.event is None or earlier.event is None:
            return self.time - earlier.time
        return earlier.event.elapsed_time(self.event) / 1000


class Verifier(Sampler):
    def __init__(self, config: EngineConfig, model: Decoder, table: RowTable) -> None:
        super().__init__(config, model, table)
        self.accepted = Accepted(table)
        self.ended: Moment | None = None  # the last step
        self.read_drafts: Callable[[], dict[int, list[int]]] = dict  # this step's, by row; it waits for the drafter

    def unlocated(self, rows: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The places and keys of draws, for `locate`."""
        return self.table.places(rows, lengths - self.accepted.learnt[rows]), self.keys[rows].view(np.int64)

    def locate(self, places: Tensor, keys: Tensor) -> None:
        locate(places, keys, self.accepted.on_device, self.table.tokens.shape[1])

    def _draw(self, hidden: Tensor, work: Work) -> Callable[[], StepResult]:
        read, before = self._verify(hidden, work), self.ended
        self.ended = ended = Moment(hidden.device)
        return lambda: replace(read(), seconds=ended.since(before or ended))

    def _verify(self, hidden: Tensor, work: Work) -> Callable[[], StepResult]:
        own_rows, counts = work.rows[work.draws], (1 + work.drafts * work.draws)[work.draws]
        in_flight = self.accepted.in_flight[own_rows]
        if counts.max(initial=1) == 1 and not in_flight.any():
            return super()._draw(hidden, work)
        owner, index = enumerate_runs(counts)
        rows, behind, firsts = own_rows[owner], counts[owner] - 1 - index, np.cumsum(counts) - counts
        lengths, tokens = (ends[work.draws][owner] - behind for ends in (work.lengths, np.cumsum(work.counts) - 1))
        chosen, spans, places, keys, *settings = upload(
            hidden.device, tokens, np.stack([firsts, counts], 1), *self.unlocated(rows, lengths), *self._settings(rows)
        )
        self.locate(places, keys)
        draws = Draws(
            rows, lengths, self.table.prompt_lengths[rows], self.table.tokens, self._host_tokens, {}, places,
            dict(zip(own_rows.tolist(), in_flight.tolist(), strict=True)), lambda row: self.read_drafts().get(row, []),
        )  # fmt: skip
        self.accepted.in_flight[own_rows] += counts - 1
        drawn, read_logprobs = self._pick(hidden.index_select(0, chosen), draws, keys, *settings)
        kept = accept(drawn, places, spans, self.table.tokens, self.accepted.on_device).to("cpu", non_blocking=True)
        rounds = [
            (row, range(first, first + count), self.histories[row])
            for row, first, count in np.stack([own_rows, firsts, counts], 1).tolist()
        ]
        return lambda: self._read(rounds, kept.tolist(), read_logprobs(), draws.errors)

    def _read(
        self, rounds: list[tuple[int, range, list[int]]], tokens: list[int], logprobs: dict[int, Logprobs],
        errors: dict[int, str],
    ) -> StepResult:  # fmt: skip
        """All but `rounds` are by draw. An error counts only at a draw that was kept, and drops those after it."""
        result, dropped = StepResult({}), DROPPED.value
        for row, draws, history in rounds:
            kept = [draw for draw in draws if tokens[draw] != dropped]
            history += [tokens[draw] for draw in kept]
            if history is self.histories[row]:  # or the row has a new sequence
                self.accepted.learn(row, len(draws) - 1, len(kept) - 1)
            last = next((draw for draw in kept if draw in errors), kept[-1])
            result.tokens[row] = tokens[last]
            if last in errors:
                result.errors[row] = errors[last]
            if last in logprobs:
                result.logprobs[row] = logprobs[last]
                result.accepted_logprobs[row] = [logprobs[draw] for draw in range(draws.start, last)]
            if len(draws) > 1:
                result.accepted[row] = tokens[draws.start : last]
        return result


def read_later(rows: np.ndarray, drafts: Tensor) -> Callable[[], dict[int, list[int]]]:
    """Starts the copy of `drafts` [count, streams] to the host, for rules that need them during the forward pass."""
    on_host = drafts.to("cpu", non_blocking=True, copy=True)
    return Pending(drafts.device, lambda: dict(zip(rows.tolist(), on_host.T.tolist(), strict=False))).result
