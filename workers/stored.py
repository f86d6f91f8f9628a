"""Where tensors lie in a safetensors file, so that they can be read straight into pinned memory."""

import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from moeray.errors import StartupError

DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E8M0": torch.uint8,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8,
}  # fmt: skip


class Stored(NamedTuple):
    path: Path
    start: int  # in bytes
    shape: tuple[int, ...]
    dtype: str  # in safetensors' words

    def read(self, stack_index: tuple[int, ...], rows: slice, buffer: Tensor, device: torch.device) -> Tensor:
        """As `read_rows`, in one tensor. A scalar is one row."""
        shape = self.shape[len(stack_index) :] or (1,)
        start, stop, _ = rows.indices(shape[0])
        out, done = torch.empty(stop - start, *shape[1:], dtype=DTYPES[self.dtype], device=device), 0
        for part in self.read_rows(stack_index, slice(start, stop), buffer):
            out[done : done + len(part)] = part
            done += len(part)
        return out

    def read_rows(self, stack_index: tuple[int, ...], rows: slice, buffer: Tensor) -> Iterator[Tensor]:
        """Whole rows of the vector or matrix at `stack_index`, as many at a time as fit the bytes of `buffer`."""
        dtype, row_shape = DTYPES[self.dtype], self.shape[len(stack_index) + 1 :]
        row_bytes, first = math.prod(row_shape) * dtype.itemsize, 0
        for index, size in zip((*stack_index, rows.start), self.shape, strict=False):
            first = first * size + index
        stop, at_once = first + rows.stop - rows.start, len(buffer) // row_bytes
        with open(self.path, "rb", buffering=0) as file:
            for row in range(first, stop, at_once):
                part = buffer[: min(at_once, stop - row) * row_bytes]
                unread, at = part.numpy().data, self.start + row * row_bytes
                while unread and (count := os.preadv(file.fileno(), [unread], at)):
                    unread, at = unread[count:], at + count
                if unread:
                    raise StartupError(f"{self.path} was cut short while it was being read; download it again")
                yield part.view(dtype).view(-1, *row_shape)


def trimmed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Without the 1s at its end, on which exporters differ."""
    return trimmed(shape[:-1]) if shape and shape[-1] == 1 else shape


def tensors_in(path: Path) -> dict[str, Stored]:
    try:
        # The library checks the header for us. By default it would map the file, which fails if memory is smaller.
        with safe_open(path, framework="pt", backend="pread"), open(path, "rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
    except (SafetensorError, OSError) as error:
        raise StartupError(f"{path} is damaged or cut short ({error}); download it again") from error
    header.pop("__metadata__", None)
    return {
        name: Stored(path, start + entry["data_offsets"][0], tuple(entry["shape"]), entry["dtype"])
        for name, entry in header.items()
    }
