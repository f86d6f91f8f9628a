"""Decides whether the weights fit, and how many pages fit beside them."""

import psutil
import torch

from moeray.config import EngineConfig
from moeray.errors import StartupError
from moeray.kernels.platform import Platform
from moeray.workers.collectives.group import Group, smallest
from moeray.workers.kv import PagedKV

GIB = 1 << 30
CPU_CACHE_BYTES = 4 * GIB


class MemoryBudget:
    """Made before anything is loaded. What other processes held by then does not count against it."""

    def __init__(self, config: EngineConfig, platform: Platform, group: Group) -> None:
        self.config, self.platform, self.group = config, platform, group
        self.free_at_start = self._free()
        if platform.is_gpu:
            self.allowed = min(torch.cuda.mem_get_info()[1] * config.gpu_memory_utilization, self.free_at_start - GIB)
            self.share = min(config.gpus_per_rank, 1)
        else:
            self.allowed, self.share = self.free_at_start * config.gpu_memory_utilization, 1 / config.ranks

    def _free(self) -> int:
        """The least that any rank has free, once all have got this far."""
        device = self.platform.device
        smallest(self.group, 0, device)
        return smallest(
            self.group,
            torch.cuda.mem_get_info()[0] if self.platform.is_gpu else psutil.virtual_memory().available,
            device,
        )

    def check_weights(self, size: int) -> None:
        if size > self.allowed * self.share:
            raise self.refusal(f"the weights need {size / GIB:.1f} GiB on each rank")

    def has_room_to_copy(self, size: int) -> bool:
        """Whether two copies of the weights would leave half of the rank's memory."""
        return 4 * size < self.allowed * self.share

    def pages_and_slots(self, kv: PagedKV, set_aside: int) -> tuple[int, int]:
        """What fits in every rank's cache. On a GPU, call it while the largest step's memory is still held."""
        config, room = self.config, self._cache_bytes() - set_aside
        slots = self._state_slots(kv, room)
        pages = config.num_gpu_blocks_override or max(room - slots * kv.state_bytes, 0) // max(kv.page_bytes, 1)
        pages = smallest(self.group, pages, self.platform.device)  # stages may differ in their layers
        if pages == 0:
            raise self.refusal("the weights and one step leave no room for the KV cache")
        if (tokens := pages * kv.page_size) < (config.max_model_len or 0):
            raise StartupError(
                f"the KV cache holds {tokens} tokens, fewer than --max-model-len {config.max_model_len}; lower it, "
                "leave it out to get the longest that fits, or raise --gpu-memory-utilization or --tensor-parallel-size"
            )
        return pages, slots

    def _state_slots(self, kv: PagedKV, room: int) -> int:
        """0 if no stage keeps state."""
        if smallest(self.group, not kv.states, self.platform.device):
            return 0
        slots = self.config.state_slots(room, kv.state_bytes, kv.page_bytes, kv.page_size)
        return smallest(self.group, slots, self.platform.device)

    def _cache_bytes(self) -> int:
        free = self._free()
        if not self.platform.is_gpu:
            return int(min(CPU_CACHE_BYTES, free / 2) * self.share)
        return max(int((self.allowed - (self.free_at_start - free)) * self.share), 0)

    def refusal(self, need: str) -> StartupError:
        way_out = (
            "raise --tensor-parallel-size or --gpu-memory-utilization" if self.platform.is_gpu else "free some memory"
        )
        return StartupError(
            f"the model does not fit: {need}, and a rank may use {self.allowed * self.share / GIB:.1f} GiB of the "
            f"{self.platform.name}'s memory; {way_out}, or choose a smaller or quantised model"
        )
