"""Puts a server under load, and sums up what its clients saw."""

import asyncio
import itertools
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from moeray.serving.commands.remote import Remote
from moeray.serving.errors import GenerationError, RequestError

PERCENTILES = (50, 90, 99)


@dataclass
class Timing:
    sent: float
    arrivals: list[float] = field(default_factory=list)  # of the chunks that carry a choice
    prompt_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None


async def measure(remote: Remote, body: dict[str, Any]) -> Timing:
    timing = Timing(time.perf_counter())
    try:
        async for chunk in remote.chunks("completions", body):
            if chunk.get("choices"):
                timing.arrivals.append(time.perf_counter())
            if usage := chunk.get("usage"):
                timing.prompt_tokens, timing.output_tokens = usage["prompt_tokens"], usage["completion_tokens"]
        if not (timing.arrivals and timing.output_tokens):
            timing.error = "the stream had no tokens, or no usage to count them by"
    except (RequestError, GenerationError) as error:
        timing.error = str(error)
    return timing


async def run_level(
    remote: Remote,
    bodies: list[dict[str, Any]],
    concurrency: int,
    rate: float | None,
    draws: random.Random,
    advance: Callable[[], None],
) -> list[Timing]:
    """Sends `bodies`, `concurrency` at a time, and with `rate` as a Poisson process of that many a second."""
    slots = asyncio.Semaphore(concurrency)

    async def send(body: dict[str, Any], delay: float) -> Timing:
        await asyncio.sleep(delay)
        async with slots:
            timing = await measure(remote, body)
        advance()
        return timing

    delays = itertools.accumulate((draws.expovariate(rate) if rate else 0.0 for _ in bodies), initial=0.0)
    return await asyncio.gather(*map(send, bodies, delays))


def summarise(timings: list[Timing]) -> dict[str, Any]:
    good = [timing for timing in timings if timing.error is None]
    errors = [timing.error for timing in timings if timing.error is not None]
    if not good:
        raise GenerationError(f"every request failed: {errors[0]}")
    seconds = max(timing.arrivals[-1] for timing in good) - min(timing.sent for timing in timings)
    longer = [timing for timing in good if timing.output_tokens > 1]
    return {
        "completed": len(good),
        "failed": len(errors),
        "first_error": errors[0] if errors else None,
        "seconds": seconds,
        "prompt_tokens": sum(timing.prompt_tokens for timing in good),
        "output_tokens": (output := sum(timing.output_tokens for timing in good)),
        "requests_per_second": len(good) / seconds,
        "output_tokens_per_second": output / seconds,
        "first_token_ms": _percentiles([timing.arrivals[0] - timing.sent for timing in good]),
        "inter_token_ms": _percentiles([b - a for timing in good for a, b in itertools.pairwise(timing.arrivals)]),
        "per_token_ms": _percentiles([(t.arrivals[-1] - t.arrivals[0]) / (t.output_tokens - 1) for t in longer]),
        "request_ms": _percentiles([timing.arrivals[-1] - timing.sent for timing in good]),
    }


def _percentiles(seconds: list[float]) -> dict[str, float | None]:
    return {f"p{rank}": 1000 * float(np.percentile(seconds, rank)) if seconds else None for rank in PERCENTILES}
