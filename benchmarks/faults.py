"""Usage: python -m benchmarks.faults [--faults N] [--kinds KIND...] [--engines N] [--seed N] [--batched]

Starts a Ray cluster with a network namespace for each node, and serves a tiny checkpoint with `--deterministic`: each
engine has its experts on two nodes. It runs rounds of 32 streams, each with one fault at a seeded moment. Every stream
must have the bits that it has in an undisturbed round, with no page or process left over.
A CPU computes that mode token by token, which lengthens a replay: `--batched` leaves it out, and ignores logprobs.
It prints a line of JSON for each fault and a table of the pauses, and exits with 1 if any has a problem.
"""

import argparse
import asyncio
import collections
import contextlib
import itertools
import json
import random
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from tests.nodes import Cluster, isolate
from tests.servers import Server, wait_for
from tests.system.calls import metric, metrics

STREAMS = 32
RANK, SCHEDULER = "ray::WorkerActor", "ray::SchedulerActor"
SIGNALS = {
    "kill a rank": (RANK, signal.SIGKILL),
    "freeze a rank": (RANK, signal.SIGSTOP),
    "kill the scheduler": (SCHEDULER, signal.SIGKILL),
    "freeze the scheduler": (SCHEDULER, signal.SIGSTOP),
}
FAULTS = ("kill a rank", "freeze a rank", "kill the scheduler", "kill a node", "cut a link")
# A CPU computes a deterministic step token by token, so steps are kept short for a short watchdog.
FLAGS = ("--device", "cpu", "--deterministic", "--max-num-batched-tokens", 64)
COUNTERS = ("vllm:generation_tokens_total", "vllm:prompt_tokens_total")
COMPARED = ("tokens", "text", "ending", "logprobs")
KINDS: list[dict[str, Any]] = [
    {"ignore_eos": True, "temperature": 0},
    {"ignore_eos": True, "top_k": 40, "prompt_logprobs": 0},
    {"ignore_eos": True, "presence_penalty": 0.8, "frequency_penalty": 0.5, "repetition_penalty": 1.3},
    {"guided_regex": r"([a-f]{3}-[0-9]{2};){2}"},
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


def make_requests(chance: random.Random) -> list[dict[str, Any]]:
    shared = {"stream": True, "stream_options": {"include_usage": True}, "return_token_ids": True, "logprobs": 0}
    return [
        {
            "prompt": [chance.randrange(3, 256) for _ in range(chance.randint(2, 8))],
            "max_tokens": chance.randint(12, 20),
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
        last = None
        async with session.post("/v1/completions", json=request) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    reply.add(json.loads(line[6:]))
                    now = time.monotonic()
                    reply.longest_gap, last = max(reply.longest_gap, now - (last or now)), now
                    on_tokens(sum(len(each.tokens) for each in replies))

    async with aiohttp.ClientSession(url, raise_for_status=True, timeout=aiohttp.ClientTimeout(900)) as session:
        await asyncio.gather(*map(stream, requests, replies))
    return replies


class Injector:
    """Its server has a short `--watchdog-seconds`, or a freeze takes long to be noticed. Nodes need a `cluster`."""

    def __init__(self, server: Server, seed: int, cluster: Cluster | None = None, cut_seconds: float = 0) -> None:
        self._server, self._cluster, self._chance = server, cluster, random.Random(seed)
        self._cut_seconds = cut_seconds
        self._process_count = len(self._processes())
        self._requests = make_requests(self._chance)
        self.expected = asyncio.run(run_round(server.url, self._requests, lambda tokens: None))

    def inject(self, fault: str, compared: tuple[str, ...] = COMPARED) -> dict[str, Any]:
        server = self._server
        self._wait_for_every_engine()
        moment = self._chance.randint(1, sum(len(reply.tokens) for reply in self.expected) // 2)
        counted = {name: metric(server, name) for name in COUNTERS}
        recoveries = metric(server, "moeray:recoveries_total")
        with self._aimed(fault) as strike:
            striking = threading.Thread(target=strike)

            def on_tokens(tokens: int) -> None:
                if tokens >= moment and striking.ident is None:
                    striking.start()

            replies = asyncio.run(run_round(server.url, self._requests, on_tokens))
            striking.join()
            wait_for(lambda: metric(server, "moeray:recoveries_total") > recoveries, 900, pause=0.5)
        self._wait_for_every_engine()
        problems = list(differences(replies, self.expected, compared))
        checks = {
            "a counter did not grow": lambda: all(metric(server, name) > before for name, before in counted.items()),
            "pages leaked": lambda: metric(server, "vllm:kv_cache_usage_perc") == 0,
            "sequences leaked": lambda: (
                not any(metric(server, f"vllm:num_requests_{s}") for s in ("running", "waiting"))
            ),
            "processes leaked": lambda: len(self._processes()) == self._process_count,
        }
        for problem, passes in checks.items():
            try:
                wait_for(passes, 30)
            except AssertionError:
                problems.append(problem)
        return {
            "fault": fault,
            "after_tokens": moment,
            "pause_seconds": round(max(reply.longest_gap for reply in replies), 2),
            "recoveries": int(metric(server, "moeray:recoveries_total") - recoveries),
            "problems": problems,
        }

    def _wait_for_every_engine(self) -> None:
        """Asks often enough to hear from each router."""
        wait_for(lambda: all(all(metrics(self._server, "moeray:engine_ready")) for _ in range(6)), 900, pause=0.5)

    def _processes(self) -> list[Any]:
        return [process for title in (RANK, SCHEDULER) for process in (self._cluster or self._server).processes(title)]

    @contextlib.contextmanager
    def _aimed(self, fault: str) -> Iterator[Callable[[], None]]:
        """Yields the blow. A node that is killed is replaced, and a link is mended after a while."""
        cluster = self._cluster
        if fault in SIGNALS:
            title, number = SIGNALS[fault]
            victim = self._chance.choice((cluster or self._server).processes(title))
            yield lambda: victim.send_signal(number)
            return
        assert cluster
        node = self._chance.choice([node for node in cluster.workers if node.processes(RANK)])

        def cut() -> None:
            node.link(up=False)
            time.sleep(self._cut_seconds)
            node.link(up=True)

        if fault == "kill a node":
            cluster.add()
        yield cut if fault == "cut a link" else lambda: cluster.remove(node)


def differences(replies: list[Reply], expected: list[Reply], compared: tuple[str, ...]) -> Iterator[str]:
    for index, (reply, other) in enumerate(zip(replies, expected, strict=True)):
        for name in compared:
            if (found := getattr(reply, name)) != (wanted := getattr(other, name)):
                yield f"stream {index} has {name} {found!r:.200}, not {wanted!r:.200}"


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--kinds", nargs="+", choices=[*SIGNALS, *FAULTS[3:]], default=FAULTS)
    parser.add_argument("--engines", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--watchdog-seconds", type=float, default=10)
    parser.add_argument("--batched", action="store_true")
    options = parser.parse_args()
    isolate()

    from tests.tiny_models import save_tiny

    layout = ("--data-parallel-size", 2, "--enable-expert-parallel", "--num-engines", options.engines)
    flags = ("--num-routers", 2, *(("--dtype", "float32") if options.batched else FLAGS))
    compared = COMPARED[:-1] if options.batched else COMPARED
    pauses, failed = collections.defaultdict(list), False
    with tempfile.TemporaryDirectory() as folder, Cluster(workers=2 * options.engines) as cluster:
        model = save_tiny("qwen3_moe", folder)
        with cluster.serve(model, *flags, *layout, "--watchdog-seconds", options.watchdog_seconds) as server:
            injector = Injector(server, options.seed, cluster, cut_seconds=options.watchdog_seconds + 2)
            for fault in itertools.islice(itertools.cycle(options.kinds), options.faults):
                outcome = injector.inject(fault, compared)
                print(json.dumps(outcome), flush=True)
                pauses[fault].append(outcome["pause_seconds"])
                failed |= bool(outcome["problems"])
        wait_for(lambda: not cluster.processes(RANK) + cluster.processes(SCHEDULER))
    print(f"undisturbed: the longest gap is {max(reply.longest_gap for reply in injector.expected):.2f} s")
    for fault, each in pauses.items():
        print(f"{fault}: {len(each)} pauses, median {statistics.median(each):.1f} s, longest {max(each):.1f} s")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
