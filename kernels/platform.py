"""What the rest of the code may know about the hardware."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Platform:
    device: torch.device
    name: str
    uses_triton: bool  # else every kernel runs its reference
    processors: int = 1  # streaming multiprocessors
    capability: int = 0  # 90 for sm_90
    shared_memory: int = 0  # bytes that one program may use
    deterministic: bool = False  # a token's result must not depend on the rest of its step

    @contextmanager
    def active(self) -> Iterator[None]:
        """Inside, this thread's kernels take this platform: engines in one process may differ in `deterministic`."""
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel can start before the one ahead of it ends (programmatic dependent launch)."""
        return self.capability >= 90

    @property
    def supports_fp8(self) -> bool:
        return not self.is_gpu or self.capability >= 89


# By device type: a process drives one device.
PLATFORMS = {"cpu": Platform(torch.device("cpu"), "CPU", uses_triton=False)}
_active: ContextVar[Platform | None] = ContextVar("platform", default=None)


def platform_of(device: torch.device) -> Platform:
    if (active := _active.get()) and active.device.type == device.type:
        return active
    if device.type not in PLATFORMS:
        gpu: Any = torch.cuda.get_device_properties(device)
        PLATFORMS[device.type] = Platform(
            device,
            gpu.name,
            uses_triton=True,
            processors=gpu.multi_processor_count,
            capability=10 * gpu.major + gpu.minor,
            shared_memory=gpu.shared_memory_per_block_optin,
        )
    return PLATFORMS[device.type]
