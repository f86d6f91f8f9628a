"""An engine of one rank in a thread of this process: the same scheduler and worker, with no Ray and no channel."""

import asyncio
import atexit
import contextlib
import gc
import logging
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from moeray.cluster.client import EngineClient
from moeray.cluster.groups import Groups
from moeray.cluster.moves import next_orders
from moeray.cluster.worker_class import create_worker
from moeray.config import EngineConfig
from moeray.messages import Cancel, Capacity, Progress, Step, Submit

logger = logging.getLogger(__name__)

ROUTER = b""  # the scheduler's name for its only client
MOVE_SECONDS = 1e-3  # between looks at a move that every sequence waits for


class EngineThread(threading.Thread):
    """Loads the worker and then steps it: one thread for both, as CUDA's streams and torch's modes are per thread."""

    def __init__(self, config: EngineConfig) -> None:
        super().__init__(name="moeray-engine", daemon=True)
        self.config = config
        self.worker: Any = None
        self.loaded: Future[Capacity] = Future()
        self.client: Future[EngineClient] = Future()
        self._inbox: queue.SimpleQueue[list[Submit | Cancel] | None] = queue.SimpleQueue()
        self._loop = asyncio.get_running_loop()

    def send(self, orders: list[Submit | Cancel]) -> None:
        self._inbox.put(orders)

    def stop(self) -> None:
        atexit.unregister(self.stop)
        self._inbox.put(None)
        if self.loaded.done():  # a load cannot be interrupted; the thread ends after it
            self.join()

    def run(self) -> None:
        try:
            self.worker = create_worker(self.config, rank=0)
            capacity = self.worker.load()
        except Exception as error:
            self.loaded.set_exception(error)
            return
        gc.collect()
        gc.freeze()  # until it stops, or a full collection would stall every stream for a tenth of a second or more
        self.loaded.set_result(capacity)
        try:
            self._step_until_stopped(Groups(capacity, 1, self.config.enable_prefix_caching))
        except Exception as error:
            logger.exception("The engine failed")
            self._on_loop(self.client.result().disconnect, f"the engine failed: {error}")
        self._free_memory()

    def _step_until_stopped(self, scheduler: Groups) -> None:
        launched: deque[Any] = deque()
        moves = scheduler.groups[0].cache.moves
        while True:
            while (scheduler.idle and not moves) or not self._inbox.empty():
                self._report(scheduler)
                if (orders := self._inbox.get()) is None:
                    return
                scheduler.take(ROUTER, orders)
            for moved in self.worker.mover.ended() if moves else ():
                moves.note(moved, ranks=1)
            # A result that is there already goes out first. On a CPU that is always so, as `launch` does the work.
            while not (launched and launched[0].ready()) and (due := next_orders(scheduler)):
                for _, order in due:
                    if isinstance(order, Step):
                        launched.append(self.worker.launch(order))
                    else:
                        self.worker.mover.start(order)
            if launched:
                scheduler.apply([launched.popleft().result()])
            else:
                time.sleep(MOVE_SECONDS)
            scheduler.outbox.note(self.worker.expert_load.read())
            self._report(scheduler)

    def _report(self, scheduler: Groups) -> None:
        for report in scheduler.reports([ROUTER]).values():
            self._on_loop(self.client.result().deliver, report)

    def _on_loop(self, function: Callable[[Any], None], argument: Any) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is listening
            self._loop.call_soon_threadsafe(function, argument)

    def _free_memory(self) -> None:
        self.worker = None
        gc.unfreeze()
        gc.collect()
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()


async def start_in_process(config: EngineConfig, on_progress: Callable[[Progress], None]) -> EngineClient:
    thread = EngineThread(config)
    thread.start()
    atexit.register(thread.stop)  # a thread that is inside torch when the interpreter ends aborts the process
    loaded = asyncio.wrap_future(thread.loaded)
    try:
        while not loaded.done():
            on_progress(thread.worker.progress() if thread.worker else Progress("Importing PyTorch"))
            await asyncio.wait([loaded], timeout=0.1)
        client = EngineClient(loaded.result(), on_close=thread.stop)
    except BaseException:
        thread.stop()
        raise
    client.connect(thread)
    thread.client.set_result(client)
    return client
