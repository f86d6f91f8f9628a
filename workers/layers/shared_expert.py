"""An expert that every token takes, beside those that the router chooses."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from moeray.kernels.gate import gate
from moeray.kernels.linear import linear
from moeray.workers.layers.mlp import feed_forward_pieces
from moeray.workers.layers.shard import Shard
from moeray.workers.weights import Piece


@functools.cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()  # one for the process: cuBLAS keeps a workspace for each stream


class SharedExpert:
    """It is cut like the others, unless tokens are dispatched: then each rank has all of it, for its own tokens."""

    def __init__(self, shard: Shard, name: str, hidden: int, inner: int, gate_name: str | None = None) -> None:
        channels = range(inner) if shard.dispatches else shard.share(inner, "shared expert channels")
        names = (f"{name}.gate_proj", f"{name}.up_proj", f"{name}.down_proj")
        self.gate_up, self.down = map(shard.weights.matrix, feed_forward_pieces(names, hidden, inner, channels))
        self.gate = shard.weights.matrix([Piece.of(gate_name, (1, hidden))], quantizable=False) if gate_name else None

    def __call__(self, x: Tensor) -> Tensor:
        y = linear(linear(x, self.gate_up, is_gated=True), self.down)
        return y if self.gate is None else gate(y, x, self.gate.values)

    def start(self, x: Tensor) -> Callable[[], Tensor]:
        """On a GPU it runs on a second stream until its output is asked for. The caller keeps `x` until then."""
        if not x.is_cuda:
            return lambda: self(x)
        main, side = torch.cuda.current_stream(), _side_stream()
        side.wait_stream(main)  # which also keeps it from reusing its last output's memory too soon
        with torch.cuda.stream(side):
            y = self(x)

        def finish() -> Tensor:
            main.wait_stream(side)
            return y

        return finish
