"""Usage: python -m benchmarks.loading MODEL

How fast MODEL's weights reach the device, beside how fast its files can be read at all: from the disk, and from the
page cache.
"""

import json
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from moeray.config import EngineConfig
from moeray.workers.checkpoint import open_tensors
from moeray.workers.collectives.group import Alone
from moeray.workers.hardware import choose_platform
from moeray.workers.loading import READERS, load
from moeray.workers.startup import Startup

PIECE = 32 << 20


def read_files(paths: set[Path]) -> None:
    own = threading.local()

    def read(path: Path, start: int) -> None:
        with open(path, "rb", buffering=0) as file:
            os.preadv(file.fileno(), [own.buffer], start)

    pieces = [(path, start) for path in paths for start in range(0, path.stat().st_size, PIECE)]
    with ThreadPoolExecutor(READERS, initializer=lambda: setattr(own, "buffer", bytearray(PIECE))) as pool:
        list(pool.map(read, *zip(*pieces, strict=True)))


def rate(action: Callable[[], None], paths: set[Path], cached: bool) -> float:
    """In GB/s."""
    for path in () if cached else paths:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    began = time.perf_counter()
    action()
    return round(sum(path.stat().st_size for path in paths) / (time.perf_counter() - began) / 1e9, 2)


def main(model: str) -> None:
    config = EngineConfig(model=model)
    stored = open_tensors(config)
    paths, weights = (
        {tensor.path for tensor in stored.values()},
        Startup(config, choose_platform(config), Alone()).build(stored)[1],
    )
    actions = {"read_GB/s": lambda: read_files(paths), "load_GB/s": lambda: load(weights, lambda progress: None)}
    for cached in False, True:
        rates = {name: rate(action, paths, cached) for name, action in actions.items()}
        print(json.dumps({"GB": round(weights.size / 1e9, 1), "cached": cached, **rates}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
