"""Whether one scheduler keeps a wide engine fed: the real actor and channel, between simulated ranks and a router.

python -m benchmarks.wide_scheduler [RANKS [SEQUENCES_EACH [STEP_MS]]]

Each rank is a data-parallel group. A step starts once every rank has it, and takes STEP_MS; give 0 to find the limit.
"""

import asyncio
import gc
import itertools
import multiprocessing
import os
import random
import sys
import time
from multiprocessing.connection import Connection

import numpy as np
import psutil

from moeray.cluster.channel import Endpoint, RankLink, RouterLink
from moeray.cluster.scheduler_actor import SchedulerActor
from moeray.config import EngineConfig
from moeray.messages import Capacity, Sampling, Step, StepResult, Submit

WARM_STEPS, STEPS = 400, 400  # by then, sequences end and start at about their steady rate


def run_scheduler(pipe: Connection, ranks: int, each: int) -> None:
    actor = SchedulerActor(EngineConfig(model="simulated", data_parallel_size=ranks), host="127.0.0.1")
    pipe.send(actor.endpoints())
    actor.meet_ranks()
    sizes = {"pages": ranks * each * 32, "page_size": 64, "max_model_len": 2048, "max_num_seqs": ranks * each}
    actor.run(Capacity(**sizes, max_num_batched_tokens=2048, vocab_size=30_000, device="simulated"))


def run_router(endpoint: Endpoint, sequences: int) -> None:
    """Replaces each sequence that ends. Prompts and replies have 100 to 1,024 tokens."""
    gc.disable()  # it shares the cores with what is measured
    text, ids = random.choices(range(30_000), k=1_000_000), itertools.count()

    def submit() -> Submit:
        prompt = text[(start := random.randrange(len(text) - 1024)) : start + random.randint(100, 1024)]
        return Submit(id=next(ids), prompt=prompt, sampling=Sampling(max_tokens=random.randint(100, 1024)))

    async def main() -> None:
        link = RouterLink(endpoint)
        link.send([submit() for _ in range(sequences)])
        async for report in link.reports():
            if submits := [submit() for update in report.updates if update.finish_reason]:
                link.send(submits)

    asyncio.run(main())


class SimulatedRank:
    def __init__(self, endpoint: Endpoint, rank: int, rows: int) -> None:
        self.link, self.owed = RankLink(endpoint, rank), np.zeros(rows, int)  # tokens known and not computed

    def run(self, step: Step) -> StepResult:
        for admission in step.admissions:
            self.owed[admission.row] = len(admission.tokens) - admission.computed
        rows = np.array(step.rows, int)
        self.owed[rows] -= np.array(step.counts, int)
        drawing = rows[self.owed[rows] == 0]
        self.owed[drawing] = 1
        return StepResult(dict.fromkeys(drawing.tolist(), random.randrange(30_000)))


def simulate(ranks: list[SimulatedRank], seconds: float, count: int) -> int:
    """Runs `count` steps, and returns the tokens drawn. A step that came in time starts as the one before it ends."""
    drawn, ends = 0, time.perf_counter()
    for _ in range(count):
        in_time = all(rank.link.poll(0) for rank in ranks)
        steps = [rank.link.receive(wait=True) for rank in ranks]
        ends = (ends if in_time else time.perf_counter()) + seconds
        results = list(map(SimulatedRank.run, ranks, steps))
        time.sleep(max(ends - time.perf_counter(), 0))
        for rank, result in zip(ranks, results, strict=True):
            rank.link.send(result)
            drawn += len(result.tokens)
    return drawn


def main(count: int = 64, each: int = 128, step_ms: int = 25) -> None:
    processes = multiprocessing.get_context("spawn")
    ours, theirs = processes.Pipe()
    scheduler = processes.Process(target=run_scheduler, args=(theirs, count, each), daemon=True)
    scheduler.start()
    for_routers, for_ranks = ours.recv()
    processes.Process(target=run_router, args=(for_routers, count * each), daemon=True).start()
    gc.disable()
    ranks = [SimulatedRank(for_ranks, rank, each) for rank in range(count)]

    def clocks() -> np.ndarray:
        threads = {own.id: own.user_time + own.system_time for own in psutil.Process(scheduler.pid).threads()}
        return np.array([time.perf_counter(), threads[scheduler.pid], sum(threads.values())])

    simulate(ranks, 0, WARM_STEPS)
    began = clocks()
    drawn = simulate(ranks, step_ms / 1000, STEPS)
    wall, loop, whole = 1000 * (clocks() - began) / STEPS
    print(f"{count} ranks x {each} sequences, at {step_ms} ms; load average {os.getloadavg()[0]:.1f}")
    print(f"A step every {wall:.1f} ms, with {drawn / STEPS:,.0f} tokens; ranks busy {step_ms / wall:.1%}")
    print(f"Processor time for a step: {loop:.1f} ms in the scheduler's loop, {whole - loop:.1f} ms in its sockets")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
