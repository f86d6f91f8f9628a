"""Collectives between GPU ranks. They run on torch's current stream, so CUDA graphs capture them."""

import os
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed
from torch import Tensor

from moeray.errors import StartupError

# ncclDataType_t
BYTES, NUMBERS = 1, {torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}
POLL_SECONDS = 1e-4
PRETENDED_HOST = f"moeray-{secrets.token_hex(8)}"


def set_up_nccl(host: str, shares_gpu: bool) -> None:
    if host == "127.0.0.1":
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if shares_gpu:  # NCCL refuses two ranks on one device, unless each claims another host
        os.environ["NCCL_HOSTID"] = PRETENDED_HOST


def load_nccl() -> Any:
    major = str(torch.version.cuda).partition(".")[0]
    try:
        from cupy.cuda import nccl
    except ImportError as error:
        raise StartupError(f"several GPUs need CuPy ({error}); run: pip install cupy-cuda{major}x") from error
    if not nccl.available:  # the import succeeds even so
        raise StartupError(f"CuPy cannot load NCCL's library; run: pip install nvidia-nccl-cu{major}")
    return nccl


class NcclGroup:
    def __init__(self, store: torch.distributed.Store, rank: int, size: int) -> None:
        self.rank, self.size, self._store = rank, size, store
        nccl = load_nccl()
        if rank == 0:
            store.set("nccl", bytes(nccl.get_unique_id()).hex())
        self._nccl = nccl
        self._communicator = nccl.NcclCommunicator(size, bytes.fromhex(store.get("nccl").decode()), rank)
        self._subgroups: dict[tuple[int, ...], NcclGroup] = {}
        self._beside = torch.cuda.Stream(priority=-1)  # for `send` and `receive`, which may wait long for the peer

    def subgroup(self, members: tuple[int, ...]) -> "NcclGroup":
        if members not in self._subgroups:
            store = torch.distributed.PrefixStore(str(members), self._store)
            self._subgroups[members] = NcclGroup(store, members.index(self.rank), len(members))
        return self._subgroups[members]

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
            if len(leaving):
                self._communicator.send(leaving.data_ptr(), leaving.nbytes, BYTES, peer, stream)
            if len(arriving):
                self._communicator.recv(arriving.data_ptr(), arriving.nbytes, BYTES, peer, stream)
        self._nccl.groupEnd()
        return out

    def send(self, x: Tensor) -> None:
        self._beside.wait_stream(torch.cuda.current_stream())
        self._communicator.send(x.data_ptr(), x.nbytes, BYTES, 1, self._beside.cuda_stream)
        x.record_stream(self._beside)

    def receive(self, count: int, dtype: torch.dtype) -> Callable[[], Tensor]:
        with torch.cuda.stream(self._beside):  # memory of the current stream's might still be in use
            x = torch.empty(count, dtype=dtype, device="cuda")
        self._communicator.recv(x.data_ptr(), x.nbytes, BYTES, 0, self._beside.cuda_stream)
        arrived = self._beside.record_event()

        def take() -> Tensor:
            torch.cuda.current_stream().wait_event(arrived)
            x.record_stream(torch.cuda.current_stream())
            return x

        return take

    def carry(self, x: Tensor, check: Callable[[], None]) -> None:
        call = self._communicator.recv if self.rank else self._communicator.send
        call(x.data_ptr(), x.nbytes, BYTES, 1 - self.rank, _stream())
        ended = torch.cuda.current_stream().record_event()
        try:
            while not ended.query():
                check()
                self._communicator.check_async_error()
                time.sleep(POLL_SECONDS)
        except Exception:
            self.abort()  # or the kernel would wait for ever
            ended.synchronize()
            raise

    def abort(self) -> None:
        self._communicator.abort()


def _stream() -> int:
    return torch.cuda.current_stream().cuda_stream
