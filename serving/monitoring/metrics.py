"""Counts what one router does for one model, and trades that with the supervisor for the whole deployment's totals."""

import asyncio
import logging
import secrets
from bisect import bisect_left

from prometheus_client import Metric

from moeray.cluster.client import EngineClient
from moeray.cluster.totals import Counts, Sums, Tally, Totals
from moeray.serving.generation.run import Generation
from moeray.serving.monitoring import figures

logger = logging.getLogger(__name__)

TALLY_SECONDS = 1.0  # a router that is killed takes at most this much of its counts with it
ANSWER_SECONDS = 2.0
# Each is reported from the start, as 0: Prometheus sees no increase in a series that begins at 1.
FINISH_REASONS = ("stop", "length")
ERROR_KINDS = ("400", "401", "404", "405", "413", "429", "500", "503", "failed", "cancelled")


class Histogram:
    """Plain counts, which can be added to other routers', and need no lock on a token's path."""

    def __init__(self, bounds: list[float]) -> None:
        self._bounds = bounds
        self.buckets = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, total: float, count: int = 1) -> None:
        """`count` equal values that come to `total`."""
        self.buckets[bisect_left(self._bounds, total / count)] += count
        self.sum += total


class Metrics:
    def __init__(self, engine: EngineClient, model_name: str) -> None:
        self._engine = engine
        self._model_name = model_name
        self._name = secrets.token_hex(8)
        self._alone = Totals()  # for an engine with no supervisor
        self._epoch: str | None = None
        self._cut_off = False
        self._histograms = {name: Histogram(bounds) for name, (_, bounds) in figures.HISTOGRAMS.items()}
        self._counts: Counts = {("vllm:prompt_tokens",): 0}
        self._counts |= {("vllm:request_success", reason): 0 for reason in FINISH_REASONS}
        self._counts |= {("moeray:request_errors", kind): 0 for kind in ERROR_KINDS}
        # These two grow with each token.
        self.output_tokens = 0
        self.inter_token = self._histograms["vllm:inter_token_latency_seconds"]

    def count_start(self, generation: Generation, first_token_seconds: float, queue_seconds: float) -> None:
        self._count(generation.usage().prompt, "vllm:prompt_tokens")
        self._observe("vllm:time_to_first_token_seconds", first_token_seconds)
        self._observe("vllm:request_queue_time_seconds", queue_seconds)
        self._observe("vllm:request_prefill_time_seconds", max(first_token_seconds - queue_seconds, 0))

    def count_end(self, generation: Generation, seconds: float, decode_seconds: float, queue_seconds: float) -> None:
        usage, longest = generation.usage(), max(len(choice.tokens) for choice in generation.choices)
        self._observe("vllm:e2e_request_latency_seconds", seconds)
        self._observe("vllm:request_inference_time_seconds", max(seconds - queue_seconds, 0))
        self._observe("vllm:request_decode_time_seconds", decode_seconds)
        if longest > 1:
            self._observe("vllm:request_time_per_output_token_seconds", decode_seconds / (longest - 1))
        self._observe("vllm:request_prompt_tokens", usage.prompt)
        self._observe("vllm:request_generation_tokens", usage.output)
        self._observe("vllm:request_max_num_generation_tokens", longest)
        for choice in generation.choices:
            self._count(1, "vllm:request_success", "length" if choice.finish == "length" else "stop")

    def count_error(self, kind: str) -> None:
        self._count(1, "moeray:request_errors", kind)

    def _count(self, amount: int, *key: str) -> None:
        self._counts[key] = self._counts.get(key, 0) + amount

    def _observe(self, name: str, value: float) -> None:
        self._histograms[name].observe(value)

    async def scrape(self, turn_for: str | None) -> list[Metric]:
        """Nothing if that address asks for the turn and another has it.

        Cut off from the supervisor, it gives gauges alone: an older total than another router gave would be a reset.
        """
        sums = None if self._cut_off else await self.tally(turn_for)
        if sums is None:
            return [*figures.gauges(self._model_name, self._engine.views(), self._engine.held)]
        if turn_for and not sums.has_turn:
            return []
        gauges = figures.gauges(self._model_name, self._engine.views(), sums.held)
        return [*gauges, *figures.totals(self._model_name, sums)]

    async def keep_tallying(self) -> None:
        while True:
            await self.tally()
            await asyncio.sleep(TALLY_SECONDS)

    async def tally(self, scraped_at: str | None = None) -> Sums | None:
        engine = self._engine
        counts = {view.run: figures.engine_counts(view) for view in engine.views()}
        counts |= {self._name: self._own_counts(), "supervisor": {("moeray:recoveries",): engine.recoveries}}
        tally = Tally(router=self._name, counts=counts, held=engine.held, epoch=self._epoch, scraped_at=scraped_at)
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                sums = await engine.tally(tally) if engine.tally else self._alone.add(tally)
        except Exception as error:  # Ray's errors share no narrower class with the timeout
            if not self._cut_off:
                logger.warning("/metrics has only gauges until the supervisor answers: %s", type(error).__name__)
            self._cut_off = True
            return None
        self._epoch, self._cut_off = sums.epoch, False
        return sums

    def _own_counts(self) -> Counts:
        counts = self._counts | {("vllm:generation_tokens",): self.output_tokens}
        for name, histogram in self._histograms.items():
            counts |= {(name, str(place)): count for place, count in enumerate(histogram.buckets) if count}
            counts[name, "sum"] = histogram.sum
        return counts
