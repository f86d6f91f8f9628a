"""What `moeray doctor` runs on a rank. The process goes through every check, as starting one takes longest."""

import ctypes
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace
from safetensors.numpy import save_file

from moeray.config import EngineConfig
from moeray.errors import StartupError
from moeray.messages import Capacity, Step, StepResult
from moeray.workers.collectives import rendezvous
from moeray.workers.collectives.group import smallest
from moeray.workers.hardware import choose_platform
from moeray.workers.worker import Worker

WIDTH = 4096  # of a timed token, in bfloat16
TIMING_SECONDS, MOST_CALLS = 0.2, 100
EXACT = 251  # bfloat16 holds every whole number below it


class Probe:
    def __init__(self, config: EngineConfig, rank: int, host: str) -> None:
        self.config, self.rank, self.host = config, rank, host
        self._workers: list[Worker] = []  # all are kept: NCCL cannot destroy a communicator that a graph holds
        self._stores: list[object] = []

    def describe(self) -> dict[str, str]:
        """Raises `StartupError` if the device, the driver, the C compiler or Python's headers will not do."""
        found = _cuda_versions(self.config.ranks > 1) if self.config.device == "cuda" else {}
        self._platform = choose_platform(self.config)
        return {"device": self._platform.name} | found

    def open_rendezvous(self) -> tuple[str, int]:
        store, address = rendezvous.open_store(self.host)
        self._stores.append(store)
        return address

    def join(self, address: tuple[str, int]) -> None:
        self._world = rendezvous.join(self.config, self.rank, address, self.host, self._platform)

    def measure(self, collective: str, tokens: int, size: int) -> tuple[float, int, bool]:
        """Among `size` neighbours: the seconds of a call, a rank's bytes, and whether the result was right."""
        first, device = self.rank // size * size, self._platform.device
        group = self._world if size == self._world.size else self._world.subgroup(tuple(range(first, first + size)))
        rows = [max(tokens // size, 1)] * size
        columns, peers = torch.arange(WIDTH, device=device), torch.arange(size, device=device)[:, None]

        def blocks(values: torch.Tensor) -> torch.Tensor:
            return (values % EXACT).bfloat16().expand(size, -1).repeat_interleave(rows[0], 0)

        if collective == "all-reduce":
            x, due = blocks(columns * (columns % size == group.rank)), blocks(columns)
        else:
            x, due = blocks(columns + 7 * group.rank + 13 * peers), blocks(columns + 7 * peers + 13 * group.rank)

        def call() -> torch.Tensor:
            return group.all_reduce(x) if collective == "all-reduce" else group.all_to_all(x, rows, rows)

        right = torch.equal(call(), due)  # the first call also connects the ranks
        calls = smallest(self._world, min(int(TIMING_SECONDS / 3 / self._seconds(call, 1)) + 1, MOST_CALLS), device)
        return statistics.median(self._seconds(call, calls) for _ in range(3)), x.nbytes, right

    def _seconds(self, call: Callable[[], object], calls: int) -> float:
        began = time.perf_counter()
        for _ in range(calls):
            call()
        if self._platform.is_gpu:
            torch.cuda.synchronize()
        return (time.perf_counter() - began) / calls

    def load(self, config: EngineConfig, address: tuple[str, int] | None, sizes: dict[str, int]) -> Capacity:
        with tempfile.TemporaryDirectory(prefix="moeray-doctor-") as folder:
            write_model(Path(folder), **sizes)
            self._workers.append(Worker(replace(config, model=folder), self.rank % config.ranks))
            return self._workers[-1].load(address, self.host)

    def step(self, step: Step) -> StepResult:
        return self._workers[-1].launch(step).result()


def _cuda_versions(with_nccl: bool) -> dict[str, str]:
    if not (built := torch.version.cuda):
        raise StartupError(f"torch {torch.__version__} has no CUDA; install a CUDA build, or use --device cpu")
    major, driver = int(built.partition(".")[0]), ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(driver))
    except OSError as error:
        raise StartupError(f"NVIDIA's driver is missing ({error}); install it, or give the container GPUs") from None
    found = {"CUDA": built, "driver for CUDA": f"{driver.value // 1000}.{driver.value % 1000 // 10}"}
    if driver.value // 1000 < major:
        raise StartupError(f"torch needs CUDA {major}, and the driver has {found['driver for CUDA']}; upgrade it")
    if not with_nccl:
        return found
    try:
        import cupy
        from cupy.cuda import nccl

        code = nccl.get_version()
    except (ImportError, AttributeError, RuntimeError) as error:
        raise StartupError(f"CuPy cannot reach NCCL ({error}); run: pip install cupy-cuda{major}x") from None
    return found | {"CuPy": cupy.__version__, "NCCL": f"{code // 10000}.{code % 10000 // 100}.{code % 100}"}


def write_model(folder: Path, cuts: int, layers: int, experts: int) -> None:
    """A tiny Mixtral that divides over `cuts` ranks, and is the same wherever it is written."""
    vocabulary, hidden, head, inner = 256, 128, 32, 64 * cuts
    fields = {
        "model_type": "mixtral", "vocab_size": vocabulary, "hidden_size": hidden, "intermediate_size": inner,
        "num_hidden_layers": layers, "num_attention_heads": 2 * cuts, "num_key_value_heads": cuts, "head_dim": head,
        "num_local_experts": experts, "num_experts_per_tok": 2, "max_position_embeddings": 128,
    }  # fmt: skip
    block = {"input_layernorm": [hidden], "post_attention_layernorm": [hidden]}
    block |= {f"self_attn.{name}_proj": [cuts * head * (2 if name == "q" else 1), hidden] for name in "qkv"}
    block |= {"self_attn.o_proj": [hidden, 2 * cuts * head], "block_sparse_moe.gate": [experts, hidden]}
    for name, shape in ("w1", [inner, hidden]), ("w2", [hidden, inner]), ("w3", [inner, hidden]):
        block |= {f"block_sparse_moe.experts.{expert}.{name}": shape for expert in range(experts)}
    shapes = {"model.embed_tokens": [vocabulary, hidden], "model.norm": [hidden], "lm_head": [vocabulary, hidden]}
    shapes |= {f"model.layers.{layer}.{name}": shape for layer in range(layers) for name, shape in block.items()}
    rng = np.random.default_rng(0)
    tensors = {name: rng.normal(len(shape) == 1, shape[-1] ** -0.5, shape) for name, shape in shapes.items()}
    save_file({f"{name}.weight": x.astype(np.float16) for name, x in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(fields))
