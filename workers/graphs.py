"""CUDA graphs of the forward pass, one for each padded size of step."""

import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moeray.kernels.attention_plan import PlanSize
from moeray.workers.transfer import stage, unpack

# Past this, a step's kernels take longer than Python needs to launch them.
MOST_TOKENS = 2048
MOST_CHUNKS = 32


def ladder(limit: int, stride: int) -> list[int]:
    return sorted({min(size, limit) for size in (1, 2, 4, 8, 16, 32, 48, 64, *range(stride, limit + stride, stride))})


def graph_sizes(max_singles: int, max_tokens: int) -> list[PlanSize]:
    """In order of preference: steps of streams' tokens alone, then mixed ones."""
    singles = [PlanSize(1, 1, 0, is_long=False), *(PlanSize(size, size, 0) for size in ladder(max_singles, 32))]
    mixed = [size for size in ladder(min(max_tokens, MOST_TOKENS), 128) if size >= 16]
    return singles + [PlanSize(size, min(size, max_singles), min(size // 2, MOST_CHUNKS)) for size in mixed]


class Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Tensor
    output: Tensor


class Graphs:
    """The graphs share one pool of memory and one output, so each replay overwrites the last."""

    def __init__(self, sizes: list[PlanSize], output: Tensor) -> None:
        self.sizes, self.output, self.pool = sizes, output, torch.cuda.graph_pool_handle()
        self.graphs: dict[PlanSize, Graph] = {}

    def fitting(self, step: PlanSize) -> PlanSize | None:
        return next((size for size in self.sizes if all(map(operator.le, step, size))), None)

    def capture(self, size: PlanSize, arrays: list[np.ndarray], forward: Callable[[list[Tensor]], Tensor]) -> None:
        """Records `forward` for inputs shaped like `arrays`. The current stream must not be the default one."""
        inputs, output = stage(arrays, self.output.device).to(self.output.device), self.output[: size.tokens]
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self.pool, capture_error_mode="thread_local")
        output.copy_(forward(unpack(inputs, arrays)))
        graph.capture_end()
        self.graphs[size] = Graph(graph, inputs, output)

    def replay(self, size: PlanSize, arrays: list[np.ndarray]) -> Tensor:
        graph, inputs, output = self.graphs[size]
        inputs.copy_(stage(arrays, inputs.device), non_blocking=True)
        graph.replay()
        return output
