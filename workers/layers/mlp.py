"""The dense feed-forward block, cut across ranks by inner channel."""

from torch import Tensor

from moeray.kernels.linear import linear, norm_linear
from moeray.kernels.norm import Norm
from moeray.workers.batch import Batch
from moeray.workers.layers.shard import Shard
from moeray.workers.weights import Piece


def feed_forward_pieces(
    names: tuple[str, str, str], hidden: int, inner: int, own: range
) -> tuple[list[Piece], list[Piece]]:
    """The channels `own` of the gate and up matrices, and of the down matrix."""
    gate, up, down = names
    gate_up = [Piece.of(gate, (inner, hidden), own), Piece.of(up, (inner, hidden), own)]
    return gate_up, [Piece.of(down, (hidden, inner), columns=own)]


class MLP:
    def __init__(self, shard: Shard, name: str, hidden: int, inner: int) -> None:
        names = (f"{name}.gate_proj", f"{name}.up_proj", f"{name}.down_proj")
        pieces = feed_forward_pieces(names, hidden, inner, shard.share(inner, "feed-forward channels"))
        self.gate_up, self.down = map(shard.weights.matrix, pieces)
        self.group = shard.group
        shard.costs.dense_inner = max(shard.costs.dense_inner, self.down.shape[1])

    def __call__(self, branch: Tensor, residual: Tensor, norm: Norm, batch: Batch) -> tuple[Tensor, Tensor]:
        inner, _, residual = norm_linear(branch, residual, norm, self.gate_up, is_gated=True)
        return self.group.all_reduce(linear(inner, self.down)), residual
