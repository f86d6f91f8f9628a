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

MOST_ROUTED = 2  # a wider one has enough work for launches of its own, and dense products are faster on long prompts
WIDEST_BLOCK = 128  # of weights that share a scale

Pieces = tuple[list[Piece], list[Piece]]  # of an expert's gate and up matrices, and of its down matrix


@functools.cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()  # one for the process: cuBLAS keeps a workspace for each stream


class SharedExpert:
    """It holds nothing until its layer takes it `as_routed`, or else has it `stand_alone`."""

    def __init__(
        self, shard: Shard, name: str, hidden: int, inner: int, gate_name: str | None = None,
        parts: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    ) -> None:  # fmt: skip
        names = (f"{name}.{parts[0]}", f"{name}.{parts[1]}", f"{name}.{parts[2]}")
        self.shard, self.inner = shard, inner
        self.pieces = functools.partial(feed_forward_pieces, names, hidden, inner)
        self.gate_rows = [Piece.of(gate_name, (1, hidden))] if gate_name else []

    def as_routed(self, inner: int, own: range, routed: Pieces) -> list[Pieces]:
        """Itself as more experts like `routed`, so that it takes no launches of its own; none if it cannot be that."""
        weights, (count, left) = self.shard.weights, divmod(self.inner, inner)
        parts = [self.pieces(range(n * inner + own.start, n * inner + own.stop)) for n in range(count)]
        pieces = (piece for gate_up, down in (routed, *parts) for piece in gate_up + down)
        formats = {weights.scheme.format_of(piece.name, piece.shape, weights.stored) for piece in pieces}
        fits = count == 1 or inner % WIDEST_BLOCK == 0
        return parts if not left and count <= MOST_ROUTED and fits and len(formats) == 1 else []

    def stand_alone(self, limit: float = 0.0) -> "SharedExpert":
        """It is cut like the others, unless tokens are dispatched: then each rank has all of it, for its own tokens."""
        shard, self.limit = self.shard, limit
        channels = range(self.inner) if shard.dispatches else shard.share(self.inner, "shared expert channels")
        self.gate_up, self.down = map(shard.weights.matrix, self.pieces(channels))
        self.gate = shard.weights.matrix(self.gate_rows, quantizable=False) if self.gate_rows else None
        del self.shard  # it lists this expert's layer, and the cycle would keep a dropped model's memory
        return self

    def __call__(self, x: Tensor) -> Tensor:
        y = linear(linear(x, self.gate_up, is_gated=True, limit=self.limit), self.down)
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
