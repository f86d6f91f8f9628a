"""How the ranks of an engine find each other."""

import socket
from datetime import timedelta

from torch.distributed import TCPStore

from moeray.config import EngineConfig
from moeray.kernels.platform import Platform
from moeray.workers.collectives.gloo import GlooGroup
from moeray.workers.collectives.group import Alone, Group
from moeray.workers.collectives.nccl import NcclGroup

TIMEOUT = timedelta(minutes=10)


def open_store(host: str) -> TCPStore:
    """Rank 0's meeting point. It is handed a socket, as by itself it would listen on every address."""
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    return TCPStore(
        host, port, is_master=True, timeout=TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def join(config: EngineConfig, rank: int, address: tuple[str, int] | None, host: str, platform: Platform) -> Group:
    if address is None:
        return Alone()
    store = TCPStore(*address, timeout=TIMEOUT)
    if platform.is_gpu:
        return NcclGroup(store, rank, config.ranks, host, shares_gpu=config.gpus_per_rank < 1)
    return GlooGroup(store, rank, config.ranks, host)
