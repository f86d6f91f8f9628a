"""The GPUs that a plan can be made for."""

import re
from typing import NamedTuple

from moeray.config import EngineConfig
from moeray.errors import StartupError

GIB = 1 << 30
# Of the data sheet's rates, what an H100 reached in a large copy and a large product. We assume the same of the others.
BANDWIDTH_SHARE, OPERATIONS_SHARE = 0.895, 0.807


class Gpu(NamedTuple):
    """From the data sheets, but for the memory, which is what CUDA reports. Rates of 0 are unknown."""

    name: str
    gibibytes: float
    capability: int = 90
    terabytes: float = 0  # a second, from its memory
    teraflops: float = 0  # dense bf16
    link_gigabytes: float = 0  # a second in one direction, to a GPU of its node

    @property
    def bandwidth(self) -> float:
        return self.terabytes * 1e12 * BANDWIDTH_SHARE

    @property
    def operations(self) -> float:
        return self.teraflops * 1e12 * OPERATIONS_SHARE


GPUS = [
    Gpu("H100", 79.18, 90, 3.35, 989, 450),
    Gpu("H200", 139.8, 90, 4.8, 989, 450),
    Gpu("A100", 79.25, 80, 2.04, 312, 300),
    Gpu("A100-40GB", 39.5, 80, 1.56, 312, 300),
    Gpu("L40S", 44.4, 89, 0.86, 362, 25),
    Gpu("L4", 22.0, 89, 0.3, 121, 25),
    Gpu("RTX4090", 23.5, 89, 1.01, 165, 25),
]


class Cluster(NamedTuple):
    gpu: Gpu
    gpus: int
    each_node: int = 8
    network_gigabits: float = 400  # a second, for each GPU

    def engines(self, config: EngineConfig) -> int:
        """How many it holds, as no tensor-parallel group may cross nodes."""
        size, (nodes, rest) = config.tensor_parallel_size, divmod(self.gpus, self.each_node)
        return (nodes * (self.each_node // size) + rest // size) * size // config.ranks


def read_gpus(text: str) -> tuple[Gpu, int]:
    """From `16xH100`, `H100`, or for any other kind its memory, as in `2x48GiB`."""
    count, kind = re.fullmatch(r"(?:([1-9]\d{0,3})X)?(.*)", text.upper().replace(" ", ""), re.DOTALL).groups("1")  # type: ignore[union-attr]
    if size := re.fullmatch(r"([1-9]\d{0,3}(?:\.\d+)?)GI?B", kind):
        return Gpu(f"{size[1]}GiB", float(size[1])), int(count)
    for gpu in GPUS:
        if kind in (gpu.name.upper(), f"{gpu.name}-{round(gpu.gibibytes, -1):.0f}GB"):
            return gpu, int(count)
    names = ", ".join(gpu.name for gpu in GPUS)
    raise StartupError(f"--gpus {text} is not known; give a count and one of {names}, as in 8xH100, or a size: 2x48GiB")
