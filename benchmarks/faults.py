"""Usage: python -m benchmarks.faults [--faults N] [--seed N] [--ranks N] [--watchdog-seconds S]

Starts a server on a tiny float32 checkpoint, and runs rounds of 32 streams. In each, at a seeded moment, it kills a
rank or the scheduler, or freezes one. Every stream must end as in an undisturbed round, with no page or process
left over. It prints a line of JSON for each fault, and exits with 1 if any has a problem.
"""

import argparse
import asyncio
import itertools
import json
import math
import random
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from tests.servers import Server, wait_for
from tests.system.calls import metric

STREAMS = 32
RANK, SCHEDULER = "ray::WorkerActor", "ray::SchedulerActor"
FAULTS = {
    "kill a rank": (RANK, signal.SIGKILL),
    "freeze a rank": (RANK, signal.SIGSTOP),
    "kill the scheduler": (SCHEDULER, signal.SIGKILL),
    "freeze the scheduler": (SCHEDULER, signal.SIGSTOP),
}
COUNTERS = ("vllm:generation_tokens_total", "vllm:prompt_tokens_total", "moeray:steps_total")
ROUNDING = 1e-3  # in a logprob: a replay computes in one chunk what was computed token by token
KINDS: list[dict[str, Any]] = [
    {"ignore_eos": True, "temperature": 0},
    {"ignore_eos": True, "top_k": 40, "prompt_logprobs": 0},
    {"ignore_eos": True, "presence_penalty": 0.8, "frequency_penalty": 0.5, "repetition_penalty": 1.3},
    {"guided_regex": r"([a-f]{3}-[0-9]{2};){7}"},
]


@dataclass
class Reply:
    tokens: list[int] = field(default_factory=list)
    text: str = ""
    logprobs: list[float] = field(default_factory=list)  # the prompt's, if asked for, then the output's
    ending: list[Any] = field(default_factory=list)  # the finish reason and the usage, or an error
    longest_gap: float = 0.0

    def add(self, event: dict[str, Any]) -> None:
        for choice in event.get("choices", ()):
            self.tokens += choice.get("token_ids") or ()
            self.text += choice["text"]
            for position in choice.get("prompt_logprobs") or ():
                self.logprobs += [entry["logprob"] for entry in (position or {}).values()]
            self.logprobs += (choice.get("logprobs") or {}).get("token_logprobs", ())
            self.ending += filter(None, [choice.get("finish_reason")])
        if usage := event.get("usage"):
            self.ending.append((usage["prompt_tokens"], usage["completion_tokens"]))
        if "error" in event:
            self.ending.append(event["error"])

    def differences(self, other: "Reply") -> Iterator[str]:
        for name in ("tokens", "text", "ending"):
            if getattr(self, name) != getattr(other, name):
                yield f"{name} {getattr(self, name)!r}, not {getattr(other, name)!r}"
        pairs = itertools.zip_longest(self.logprobs, other.logprobs, fillvalue=math.nan)
        if not all(abs(ours - theirs) <= ROUNDING for ours, theirs in pairs):
            yield "other logprobs"


def make_requests(chance: random.Random) -> list[dict[str, Any]]:
    shared = {"stream": True, "stream_options": {"include_usage": True}, "return_token_ids": True, "logprobs": 0}
    return [
        {
            "prompt": [chance.randrange(3, 256) for _ in range(chance.randint(2, 100))],
            "max_tokens": chance.randint(48, 64),
            "seed": chance.getrandbits(32),
            "temperature": 1,
            **shared,
            **KINDS[number % len(KINDS)],
        }
        for number in range(STREAMS)
    ]


async def run_round(url: str, requests: list[dict[str, Any]], on_tokens: Callable[[int], None]) -> list[Reply]:
    """Calls `on_tokens` after each event, with the number of tokens that all streams have had."""
    replies = [Reply() for _ in requests]

    async def stream(request: dict[str, Any], reply: Reply) -> None:
        last = time.monotonic()
        async with session.post("/v1/completions", json=request) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    reply.add(json.loads(line[6:]))
                    now = time.monotonic()
                    reply.longest_gap, last = max(reply.longest_gap, now - last), now
                    on_tokens(sum(len(each.tokens) for each in replies))

    async with aiohttp.ClientSession(url, raise_for_status=True) as session:
        await asyncio.gather(*map(stream, requests, replies))
    return replies


class Injector:
    """Its server has a short `--watchdog-seconds`, or a freeze takes long to be noticed."""

    def __init__(self, server: Server, seed: int) -> None:
        self._server, self._chance = server, random.Random(seed)
        self._requests = make_requests(self._chance)
        self.expected = asyncio.run(run_round(server.url, self._requests, lambda tokens: None))

    def inject(self, fault: str) -> dict[str, Any]:
        server, (title, number) = self._server, FAULTS[fault]
        old = server.processes(RANK) + server.processes(SCHEDULER)
        victims = [self._chance.choice(server.processes(title))]
        moment = self._chance.randint(1, sum(len(reply.tokens) for reply in self.expected) // 2)
        counted = {name: metric(server, name) for name in COUNTERS}
        recoveries = metric(server, "moeray:recoveries_total")

        def strike(tokens: int) -> None:
            if victims and tokens >= moment:
                victims.pop().send_signal(number)

        replies = asyncio.run(run_round(server.url, self._requests, strike))
        problems = [
            f"stream {index} has {difference}"
            for index, (reply, expected) in enumerate(zip(replies, self.expected, strict=True))
            for difference in reply.differences(expected)
        ]
        new = server.processes(RANK) + server.processes(SCHEDULER)
        checks = {
            "there was not exactly one recovery": metric(server, "moeray:recoveries_total") == recoveries + 1,
            "a counter did not grow": all(metric(server, name) > before for name, before in counted.items()),
            "pages leaked": metric(server, "vllm:kv_cache_usage_perc") == 0,
            "sequences leaked": not any(metric(server, f"vllm:num_requests_{kind}") for kind in ("running", "waiting")),
            "processes leaked": len(new) == len(old) and not set(new) & set(old),
        }
        problems += [problem for problem, passed in checks.items() if not passed]
        pause = max(reply.longest_gap for reply in replies)
        return {"fault": fault, "after_tokens": moment, "pause_seconds": round(pause, 1), "problems": problems}


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--faults", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--watchdog-seconds", type=float, default=5)
    options = parser.parse_args()

    from tests.tiny_models import save_tiny

    flags = ("-tp", options.ranks, "--enable-expert-parallel", "--watchdog-seconds", options.watchdog_seconds)
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        with Server(save_tiny("qwen3_moe", folder), "--device", "cpu", "--dtype", "float32", *flags) as server:
            injector = Injector(server, options.seed)
            for fault in itertools.islice(itertools.cycle(FAULTS), options.faults):
                outcome = injector.inject(fault)
                print(json.dumps(outcome), flush=True)
                failed |= bool(outcome["problems"])
        wait_for(lambda: not server.processes())
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
