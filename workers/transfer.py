"""Copies to and from the GPU, which the host starts without waiting."""

import itertools
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

ALIGNMENT = 16  # bytes; Triton compiles a kernel again for a pointer with less

Value = TypeVar("Value")


def _offsets(arrays: Sequence[np.ndarray]) -> list[int]:
    return [0, *itertools.accumulate(-(-array.nbytes // ALIGNMENT) * ALIGNMENT for array in arrays)]


def stage(arrays: Sequence[np.ndarray], device: torch.device) -> Tensor:
    """The arrays as one run of bytes on the host, pinned if they go to a GPU."""
    offsets = _offsets(arrays)
    staged = torch.empty(offsets[-1], dtype=torch.uint8, pin_memory=device.type == "cuda")
    view = staged.numpy()
    for array, offset in zip(arrays, offsets, strict=False):
        view[offset : offset + array.nbytes] = array.ravel().view(np.uint8)
    return staged


def unpack(packed: Tensor, arrays: Sequence[np.ndarray]) -> list[Tensor]:
    """Views of what `stage` made, with the arrays' types and shapes."""
    return [
        packed[offset : offset + array.nbytes].view(getattr(torch, array.dtype.name)).view(array.shape)
        for array, offset in zip(arrays, _offsets(arrays), strict=False)
    ]


def upload(device: torch.device, *arrays: np.ndarray) -> list[Tensor]:
    """The arrays on `device`, by one copy."""
    return unpack(stage(arrays, device).to(device, non_blocking=True), arrays)


class Pending(Generic[Value]):
    """What the GPU may still be working out, such as a step's result."""

    def __init__(self, device: torch.device, read: Callable[[], Value]) -> None:
        """Made after the last copy to the host was queued; `read` runs once, after that copy has ended."""
        self._read = read
        self._result: Value | None = None
        self._done = torch.cuda.current_stream().record_event() if device.type == "cuda" else None

    def ready(self) -> bool:
        return self._done is None or self._done.query()

    def result(self) -> Value:
        if self._result is None:
            if self._done is not None:
                self._done.synchronize()
            self._result = self._read()
        return self._result
