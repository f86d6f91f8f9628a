"""Large tables in the host's memory, which kernels read and write directly."""

import socket
import weakref
import zlib

import psutil
import torch
from torch import Tensor

from moeray.errors import StartupError
from moeray.workers.collectives.group import Group
from moeray.workers.memory import GIB


def check_host_room(size: int, group: Group, device: torch.device, what: str, advice: str) -> None:
    """For the group's ranks on this host together. All call it, before any takes its `size` bytes."""
    free, host = psutil.virtual_memory().available, zlib.crc32(socket.gethostname().encode())
    hosts, sizes = group.all_gather(torch.tensor([host, size], device=device)).T
    if (needed := int(sizes[hosts == host].sum())) > free:
        raise StartupError(
            f"{what} {needed / GIB:.1f} GiB of this host's memory, and {free / GIB:.1f} GiB are free; {advice}"
        )


def host_rows(rows: int, size: int, device: torch.device, owner: object, advice: str) -> Tensor:
    """Bytes that `device` can reach while `owner` lives.

    Pinned by hand, as torch would round the size up to a power of two, and never give it back.
    """
    memory = torch.empty(rows, size, dtype=torch.uint8, device="meta" if device.type == "meta" else "cpu")
    if device.type == "cuda" and memory.numel():
        if error := int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)):
            raise StartupError(f"{memory.nbytes / GIB:.1f} GiB cannot be pinned (CUDA's error {error}); {advice}")
        weakref.finalize(owner, _unpin, memory).atexit = False
    return memory


def _unpin(memory: Tensor) -> None:
    torch.cuda.synchronize()
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())
