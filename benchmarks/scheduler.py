"""Measures the scheduler with no model: its time for a step, and what it makes of a KV pool that is too small.

python benchmarks/scheduler.py
"""

import random
import statistics
import time
from collections import deque

from moeray.cluster.channel import encode
from moeray.cluster.groups import Groups
from moeray.messages import Capacity, Sampling, Step, StepResult, Submit

ROUTER = b""

# A step of Qwen3-30B-A3B on an H100, roughly, in milliseconds.
STEP_MS, KV_TOKEN_MS, PROMPT_TOKEN_MS = 19, 0.033 / 1000, 0.017


class SimulatedWorkers:
    """Follows each row's position, to draw tokens at the right moments and to price the steps."""

    def __init__(self) -> None:
        self.known: dict[int, int] = {}
        self.computed: dict[int, int] = {}
        self.seconds = 0.0
        self.tokens = 0

    def run(self, steps: list[Step]) -> list[StepResult]:
        [step] = steps
        for admission in step.admissions:
            self.known[admission.row], self.computed[admission.row] = len(admission.tokens), admission.computed
        drawn, milliseconds = {}, float(STEP_MS)
        for row, count in zip(step.rows, step.counts, strict=True):
            self.computed[row] += count
            milliseconds += KV_TOKEN_MS * self.computed[row] + PROMPT_TOKEN_MS * (count - 1)
            if self.computed[row] == self.known[row]:
                self.known[row] += 1
                drawn[row] = random.randrange(30_000)
        self.seconds += milliseconds / 1000
        self.tokens += sum(step.counts)
        return [StepResult(drawn)]


def new_scheduler(kv_tokens: int, prefix_caching: bool) -> Groups:
    capacity = Capacity(
        pages=kv_tokens // 64,
        page_size=64,
        max_model_len=32_768,
        max_num_seqs=256,
        max_num_batched_tokens=8192,
        vocab_size=30_000,
        device="simulated",
    )
    return Groups(capacity, 1, prefix_caching)


def requests(shapes: list[tuple[int, int]]) -> list[Submit]:
    return [
        Submit(id=id, prompt=random.choices(range(30_000), k=prompt), sampling=Sampling(max_tokens=output))
        for id, (prompt, output) in enumerate(shapes)
    ]


def step_time(waiting: int, kv_tokens: int) -> None:
    """Times schedule, apply, reports and encoding, while sequences end and others take their rows."""
    scheduler, workers = new_scheduler(kv_tokens, prefix_caching=True), SimulatedWorkers()
    supply = iter(requests([(random.randint(100, 1024), random.randint(100, 1024)) for _ in range(waiting + 2000)]))
    results: deque[list[StepResult]] = deque()
    times, running, [group] = [], [], scheduler.groups
    for _ in range(2000):
        scheduler.take(ROUTER, [next(supply) for _ in range(256 + waiting - group.load)])
        began = time.thread_time()
        if results:
            scheduler.apply(results.popleft())
        steps = list(iter(scheduler.schedule, None))
        for message in [*steps, *scheduler.outbox.reports([ROUTER], scheduler.stats).values()]:
            encode(message)
        times.append(1000 * (time.thread_time() - began))
        running.append(len(group.running))
        results.extend(map(workers.run, steps))
    print(
        f"{statistics.mean(running):3.0f} running, {len(group.waiting):5} waiting: "
        f"mean {statistics.mean(times):.2f} ms, p99 {statistics.quantiles(times, n=100)[98]:.2f} ms"
    )


def mixed_256(kv_tokens: int, arrivals_per_step: int, in_arrival_order: bool = False) -> None:
    lengths = random.Random(0)
    shapes = [(lengths.randint(100, 1024), lengths.randint(100, 1024)) for _ in range(256)]
    scheduler, workers = new_scheduler(kv_tokens, prefix_caching=False), SimulatedWorkers()
    unsent = requests(shapes)
    for submit in unsent:
        submit.priority = submit.id if in_arrival_order else 0
    results: deque[list[StepResult]] = deque()
    ends = []
    while unsent or not scheduler.idle:
        scheduler.take(ROUTER, unsent[:arrivals_per_step])
        del unsent[:arrivals_per_step]
        results.extend(map(workers.run, iter(scheduler.schedule, None)))
        scheduler.apply(results.popleft())
        ends += [workers.seconds for update in scheduler.reports([ROUTER])[ROUTER].updates if update.finish_reason]
    stats = scheduler.stats
    recomputed = workers.tokens - sum(prompt + output - 1 for prompt, output in shapes)
    print(
        f"{kv_tokens:,} KV tokens, {arrivals_per_step:3} arrivals a step: "
        f"{stats.generated_tokens / workers.seconds:,.0f} tokens/s, {stats.steps} steps, "
        f"{stats.preemptions} preemptions, {recomputed:,} tokens computed again, "
        f"mean end at {statistics.mean(ends):.1f} s"
    )


if __name__ == "__main__":
    random.seed(0)
    print("The scheduler's time for a step")
    for waiting, kv_tokens in [(0, 450_000), (10_000, 450_000), (10_000, 150_000)]:
        step_time(waiting, kv_tokens)
    print("256 requests of mixed lengths, on simulated workers")
    for kv_tokens, arrivals_per_step in [(450_000, 256), (150_000, 256), (150_000, 32)]:
        mixed_256(kv_tokens, arrivals_per_step)
    print("The same, served strictly in order of arrival")
    mixed_256(150_000, 256, in_arrival_order=True)
