"""How the ranks of an engine find each other."""

import os
import socket
import tempfile
from datetime import timedelta

from torch.distributed import FileStore, TCPStore

from moeray.config import EngineConfig
from moeray.kernels.platform import Platform
from moeray.workers.collectives.gloo import GlooGroup
from moeray.workers.collectives.group import Alone, Group
from moeray.workers.collectives.nccl import NcclGroup, set_up_nccl
from moeray.workers.collectives.ordered import OrderedGroup

TIMEOUT = timedelta(minutes=10)


def open_store(host: str) -> tuple[object, tuple[str, int]]:
    """Rank 0's meeting point, which it must hold on to, and the address for `join`."""
    if host == "127.0.0.1":  # a file, as a TCPStore asks DNS for its peer's name; this one has no name to leave behind
        file = tempfile.TemporaryFile()  # noqa: SIM115
        return file, (f"/proc/{os.getpid()}/fd/{file.fileno()}", 0)
    # The store is handed a socket, as by itself it would listen on every address.
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    store = TCPStore(
        host, port, is_master=True, timeout=TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    return store, (host, port)


def join(config: EngineConfig, rank: int, address: tuple[str, int] | None, host: str, platform: Platform) -> Group:
    if address is None:
        return Alone()
    store = TCPStore(*address, timeout=TIMEOUT) if address[1] else FileStore(address[0])
    store.set_timeout(TIMEOUT)
    group: Group
    if platform.is_gpu:
        set_up_nccl(rank, host, shares_gpu=config.gpus_per_rank < 1)
        group = NcclGroup(store, rank, config.ranks)
    else:
        group = GlooGroup(store, rank, config.ranks, host)
    return OrderedGroup(group) if config.deterministic else group
