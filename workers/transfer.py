"""Copies from the host that never make it wait for the GPU."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

ALIGNMENT = 16  # bytes; Triton compiles a kernel again for a pointer with less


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
