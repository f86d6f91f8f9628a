"""A rank's host memory for evicted pages and state. Which place holds what is the scheduler's business."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from moeray.errors import StartupError
from moeray.kernels.swap import Scattered, swap
from moeray.messages import Spill, Swap
from moeray.workers.collectives.group import Group, smallest
from moeray.workers.host_memory import check_host_room, host_rows
from moeray.workers.memory import GIB
from moeray.workers.moving.export import Export

STATE_SHARE = 0.5  # of the memory, at most
MOST_PLACES = 1 << 20  # the scheduler keeps books on each
BUFFER_BYTES = 16 << 20  # each way, unless a page or a slot is larger
PROGRAMS = 8  # that gather and scatter beside the steps


class HostMemory:
    def __init__(self, export: Export, gib: float, has_state: bool, world: Group) -> None:
        """All ranks make theirs together, and get the same numbers of `pages` and `slots`."""
        self.export, size, page, state = export, int(gib * GIB), export.pages.size, export.slots.size

        def fitting(room: float, each: int) -> int:
            return smallest(world, min(int(room) // max(each, 1), MOST_PLACES), export.device)

        self.slots = min(fitting(size * STATE_SHARE, state), fitting(size, page + state)) if has_state else 0
        self.pages = fitting(size - self.slots * state, page)
        if not self.pages or (has_state and not self.slots):
            least = max(page + state, state / STATE_SHARE) / GIB
            raise StartupError(f"--kv-offloading-size {gib:g} holds nothing of this model; give well over {least:.2g}")
        taken, advice = self.pages * page + self.slots * state, "lower --kv-offloading-size"
        check_host_room(taken, world, export.device, "--kv-offloading-size takes", "lower it")
        self._pages = host_rows(self.pages, page, export.device, self, advice)
        self._slots = host_rows(self.slots, state, export.device, self, advice)
        self._thread, self._stream = ThreadPoolExecutor(1, "moeray-spill"), export.module.Stream()

    def evict(self, spill: Spill) -> None:
        """Before the next step, which waits for it. So the kernel writes to the host itself, with every processor."""
        for swaps, scattered, rows in self._work(spill):
            swap(self.export.table(swaps), scattered, rows, self.export.processors)

    def start(self, spill: Spill) -> Future[None]:
        """Beside the steps."""
        return self._thread.submit(self._run, spill, self.export.mark())

    @torch.inference_mode()
    def _run(self, spill: Spill, after: Any) -> None:
        after.synchronize()
        with self.export.module.stream(self._stream):
            for swaps, scattered, rows in self._work(spill):
                most = max(BUFFER_BYTES // scattered.size, 1)
                for first in range(0, len(swaps), most):
                    self._exchange(swaps[first : first + most], scattered, rows)
            self.export.mark().synchronize()

    def _exchange(self, swaps: list[Swap], scattered: Scattered, rows: Tensor) -> None:
        """Copy engines cross the bus: a kernel that waits for the host holds up the steps' own loads."""
        buffer, staged = torch.empty(2 * len(swaps), scattered.size, dtype=rows.dtype, device=self.export.device), []
        for number, (place, target, source) in enumerate(swaps):
            staged.append((place, None if target is None else 2 * number, None if source is None else 2 * number + 1))
            if source is not None:
                buffer[2 * number + 1].copy_(rows[source], non_blocking=True)
        swap(self.export.table(staged), scattered, buffer, PROGRAMS)
        for number, (_, target, _) in enumerate(swaps):
            if target is not None:
                rows[target].copy_(buffer[2 * number], non_blocking=True)

    def _work(self, spill: Spill) -> list[tuple[list[Swap], Scattered, Tensor]]:
        kinds = (spill.pages, self.export.pages, self._pages), (spill.slots, self.export.slots, self._slots)
        return [(swaps, own, rows) for swaps, own, rows in kinds if swaps and own.size]
