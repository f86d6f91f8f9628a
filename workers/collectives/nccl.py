"""Collectives between GPU ranks. They run on torch's current stream, so CUDA graphs capture them."""

import os
from collections.abc import Sequence

import torch
import torch.distributed
from torch import Tensor

from moeray.errors import StartupError

# ncclDataType_t
BYTES, NUMBERS = 1, {torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}


class NcclGroup:
    def __init__(self, store: torch.distributed.Store, rank: int, size: int, host: str, shares_gpu: bool) -> None:
        self.rank, self.size = rank, size
        if host == "127.0.0.1":
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        if shares_gpu:  # NCCL refuses two ranks on one device, unless each claims another host
            os.environ["NCCL_HOSTID"] = f"moeray-rank-{rank}"
        try:
            from cupy.cuda import nccl
        except ImportError as error:
            major = str(torch.version.cuda).partition(".")[0]
            raise StartupError(f"several GPUs need CuPy ({error}); run: pip install cupy-cuda{major}x") from error
        if rank == 0:
            store.set("nccl", bytes(nccl.get_unique_id()).hex())
        self._nccl = nccl
        self._communicator = nccl.NcclCommunicator(size, bytes.fromhex(store.get("nccl").decode()), rank)

    def all_reduce(self, x: Tensor) -> Tensor:
        self._communicator.allReduce(
            x.data_ptr(), x.data_ptr(), x.numel(), NUMBERS[x.dtype], self._nccl.NCCL_SUM, _stream()
        )
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        out = x.new_empty(self.size, *x.shape)
        self._communicator.allGather(x.data_ptr(), out.data_ptr(), x.nbytes, BYTES, _stream())
        return out

    def all_to_all(self, x: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        out, stream = x.new_empty(sum(received), *x.shape[1:]), _stream()
        self._nccl.groupStart()
        for peer, (leaving, arriving) in enumerate(zip(x.split(list(sent)), out.split(list(received)), strict=True)):
            self._communicator.send(leaving.data_ptr(), leaving.nbytes, BYTES, peer, stream)
            self._communicator.recv(arriving.data_ptr(), arriving.nbytes, BYTES, peer, stream)
        self._nccl.groupEnd()
        return out


def _stream() -> int:
    return torch.cuda.current_stream().cuda_stream
