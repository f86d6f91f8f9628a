"""A rank's host memory for evicted pages and state. Which place holds what is the scheduler's business.

A kernel reads and writes that memory itself. The copy engines need a call for each page, and on an H100 that doubles
both the fetch's time and the steps' beside it.
"""

from typing import Any, NamedTuple

from torch import Tensor

from moeray.errors import StartupError
from moeray.kernels.swap import Scattered, swap
from moeray.messages import Spill
from moeray.workers.collectives.group import Group, smallest
from moeray.workers.host_memory import check_host_room, host_rows
from moeray.workers.memory import GIB
from moeray.workers.moving.export import Export

STATE_SHARE = 0.5  # of the memory, at most
MOST_PLACES = 1 << 20  # the scheduler keeps books on each
# On an H100, 8 programs in one launch slowed the steps beside them by 3%. A launch for each 128 MB slowed them by 15%.
PROGRAMS = 8

Work = list[tuple[Tensor, Scattered, Tensor]]


class Running(NamedTuple):
    ended: Any  # an event
    work: Work  # its tables must outlive it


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
        self._stream = export.module.Stream()

    def evict(self, spill: Spill) -> None:
        """Before the next step."""
        for swaps, scattered, rows in self._work(spill):
            swap(swaps, scattered, rows, self.export.processors)

    def start(self, spill: Spill) -> Running:
        work = self._work(spill)
        self._stream.wait_stream(self.export.module.current_stream())
        with self.export.module.stream(self._stream):
            for swaps, scattered, rows in work:
                swap(swaps, scattered, rows, PROGRAMS)
            return Running(self.export.mark(), work)

    def _work(self, spill: Spill) -> Work:
        kinds = (spill.pages, self.export.pages, self._pages), (spill.slots, self.export.slots, self._slots)
        return [(self.export.table(swaps), own, rows) for swaps, own, rows in kinds if swaps and own.size]
