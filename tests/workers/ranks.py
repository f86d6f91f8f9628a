"""Engines of several ranks without Ray: the real scheduler here, and real workers in a pool of processes.

Starting a process costs more than most cases do, so one pool serves them all.
"""

import contextlib
import faulthandler
import multiprocessing
import os
import signal
import time
import traceback
import warnings
from collections import defaultdict, deque
from multiprocessing.connection import wait

import numpy as np
import torch

from moeray.cluster.groups import Groups
from moeray.messages import ExpertLoad
from moeray.workers.collectives import rendezvous
from moeray.workers.graphs import Graphs, graph_sizes
from moeray.workers.transfer import upload
from moeray.workers.worker import Worker

ON_GPU = torch.cuda.is_available()
PATIENCE = 60 if ON_GPU else 300  # seconds
STARTING_PATIENCE = 300  # a GPU's kernels are compiled then
KEPT = []  # NCCL's communicators cannot be destroyed while a graph holds them


class Failure(str):
    """A rank's traceback."""


def _answer_calls(pipe):
    torch.set_num_threads(1)
    faulthandler.register(signal.SIGUSR1)
    while True:
        function, *arguments = pipe.recv()
        try:
            pipe.send(function(pipe, *arguments))
        except Exception:
            pipe.send(Failure(traceback.format_exc()))


class Pool:
    def __init__(self, size=0):
        self.context = multiprocessing.get_context("spawn" if ON_GPU else "forkserver")  # CUDA survives no fork
        self.context.set_forkserver_preload([__name__])
        self.processes, self.pipes = [], []
        self.stores = []  # a rank may drop its handle much later, and aborts if the path then leads to another file
        self.grow(size)

    def grow(self, size):
        while len(self.pipes) < size:
            ours, theirs = self.context.Pipe()
            self.processes.append(self.context.Process(target=_answer_calls, args=[theirs], daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def start(self, function, size, *arguments):
        """Calls `function(pipe, rank, address, *arguments)` on `size` ranks, which can meet at `address`."""
        self.grow(size)
        store, address = rendezvous.open_store("127.0.0.1")
        self.stores.append(store)
        for rank, pipe in enumerate(self.pipes[:size]):
            pipe.send((function, rank, address if size > 1 else None, *arguments))

    def receive(self, ranks, patience=PATIENCE):
        """The next (rank, message) from any of `ranks`. A failure ends all processes, as the others may be stuck."""
        ready = wait([self.pipes[rank] for rank in ranks], patience)
        if not ready:
            for process in self.processes:
                os.kill(process.pid, signal.SIGUSR1)
            time.sleep(1)
        try:
            message = ready[0].recv() if ready else Failure("the ranks are stuck; stderr has their stacks")
        except EOFError:
            message = Failure("a rank died")
        if isinstance(message, Failure):
            self.close()
            raise AssertionError(message)
        return self.pipes.index(ready[0]), message

    def gather(self, size):
        answers = {}
        while len(answers) < size:
            answers.update([self.receive(set(range(size)) - set(answers), STARTING_PATIENCE)])
        return [answers[rank] for rank in range(size)]

    def stop(self, size):
        """Ends the loops of ranks that serve, and gives the tuples that they return."""
        for pipe in self.pipes[:size]:
            pipe.send(None)
        ends = {}
        while len(ends) < size:
            rank, message = self.receive(set(range(size)) - set(ends))
            if isinstance(message, tuple):
                ends[rank] = message
        return [ends[rank] for rank in range(size)]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.pipes = [], []


class PretendGraphs(Graphs):
    """For a CPU: as in a graph, a step is padded, no size depends on its tokens, and it overwrites the last output."""

    def __init__(self, runner, sizes):
        self.runner, self.sizes = runner, sizes
        self.output = runner.model.embedding.new_empty(max(sizes).tokens, runner.model.embedding.shape[1])

    def replay(self, size, arrays):
        return self.output[: size.tokens].copy_(
            self.runner.run_model(self.runner.model, upload(torch.device("cpu"), *arrays))
        )


class PipeLink:
    def __init__(self, pipe):
        self.pipe, self.send, self.poll = pipe, pipe.send, pipe.poll

    def receive(self, wait):
        if not (wait or self.pipe.poll()):
            return None
        if (order := self.pipe.recv()) is None:
            raise EOFError
        return order


def _serve(pipe, rank, address, config):
    """Returns its load, how many steps it ran in graphs, and where it waited for the GPU."""
    KEPT.append(worker := Worker(config, rank))
    capacity = worker.load(address)
    runner, replays = worker.runner, []
    if not ON_GPU and not config.enforce_eager:
        runner.graphs = PretendGraphs(runner, graph_sizes(len(runner.table.tokens), capacity.max_num_batched_tokens))
    if runner.graphs:
        replay = runner.graphs.replay
        runner.graphs.replay = lambda size, arrays: replays.append(size) or replay(size, arrays)
    pipe.send(capacity)
    with host_waits() as waits, contextlib.suppress(EOFError):
        worker.run(lambda: PipeLink(pipe))
    return worker.expert_load.read(), len(replays), waits


@contextlib.contextmanager
def host_waits():
    """Afterwards the list has each line of code that waited for the GPU."""
    waits = []
    if not ON_GPU:
        yield waits
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        yield waits
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    waits += {f"{each.filename}:{each.lineno}" for each in caught if "called a synchronizing" in str(each.message)}


class Engine:
    """A context manager. Afterwards it has each rank's `loads`, `replays` and `waits`."""

    def __init__(self, pool, config):
        self.pool, self.config, self.ranks = pool, config, range(config.ranks)
        self.steps = []

    def __enter__(self):
        self.pool.start(_serve, self.config.ranks, self.config)
        capacity, *others = self.pool.gather(self.config.ranks)
        assert all(other == capacity for other in others)
        self.scheduler = Groups(capacity, self.config.data_parallel_size, self.config.enable_prefix_caching)
        return self

    def __exit__(self, error, *details):
        if error:
            return self.pool.close()
        self.loads, self.replays, self.waits = zip(*self.pool.stop(self.config.ranks), strict=True)

    def run(self, submits):
        """Each sequence's updates."""
        scheduler, updates = self.scheduler, defaultdict(list)
        results = [deque() for _ in scheduler.groups]
        scheduler.take(b"", submits)
        while not scheduler.idle:
            while steps := scheduler.schedule():
                self.steps.append(steps)
                for rank in self.ranks:
                    self.pool.pipes[rank].send(steps[self.config.place_of(rank).group])
            while not all(results):
                self._take(*self.pool.receive(self.ranks), results)
            scheduler.apply([own.popleft() for own in results])
            for report in scheduler.reports([b""]).values():
                for update in report.updates:
                    updates[update.id].append(update)
        return [updates[submit.id] for submit in submits]

    def rank_tokens(self, choices):
        """The first stage's, once its ranks have reported all tokens, each with this many `choices`."""
        tokens = sum(sum(step.counts) for steps in self.steps for step in steps)
        while sum(self.scheduler.stats.rank_tokens) < tokens * choices:
            self._take(*self.pool.receive(self.ranks), None)
        return np.array(self.scheduler.stats.rank_tokens)[: self.config.ranks // self.config.pipeline_parallel_size]

    def _take(self, rank, message, results):
        if isinstance(message, ExpertLoad):
            self.scheduler.outbox.note(message)
        else:
            results[self.config.place_of(rank).group].append(message)


def tokens_of(updates):
    return [[token for update in own for token in update.tokens] for own in updates]


def logprobs_of(updates):
    """Of every token that has one, the prompts' too, end to end."""
    entries = [entry for own in updates for u in own for entry in (u.prompt_logprobs or []) + (u.logprobs or [])]
    return torch.tensor([entry.logprob for entry in entries])
