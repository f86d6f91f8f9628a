"""Takes tokens to the ranks that hold their experts, and brings the results back."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from moeray.kernels.splits import add_splits
from moeray.workers.collectives.group import Group


class Dispatch:
    """One layer's exchange. Each rank sends its own slice of the tokens, and a token goes to a rank at most once.

    With `fixed_shape`, every rank gets room for the whole slice, so that no size depends on the routing and a CUDA
    graph can hold the exchange. Otherwise a rank is sent only the tokens it needs, at the cost of reading the counts.
    """

    def __init__(self, group: Group, experts_each: int, fixed_shape: bool) -> None:
        self.group, self.experts_each, self.fixed_shape = group, experts_each, fixed_shape

    def send(self, x: Tensor, experts: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The tokens that came to this rank, with its own numbers for their experts, and -1 for those of others."""
        group = self.group
        self.tokens, self.slice_size = len(x), -(-len(x) // group.size)
        x, experts, weights = self._own_slice(x, 0), self._own_slice(experts, -1), self._own_slice(weights, 0)
        firsts = torch.arange(group.size, device=x.device, dtype=torch.int32) * self.experts_each
        local = experts - firsts[:, None, None]  # [rank, token, choice]
        local = local.where((local >= 0) & (local < self.experts_each), -1)
        parts = [x.expand(group.size, -1, -1), local, weights.expand(group.size, -1, -1)]

        if self.fixed_shape:
            self.sent = self.received = [self.slice_size] * group.size
            self.places, parts = None, [part.flatten(0, 1) for part in parts]
        else:
            needed = (local >= 0).any(-1)
            needed[:, 0] = True  # no message is empty
            counts = group.all_gather(needed.sum(1)).cpu()
            self.sent, self.received = counts[group.rank].tolist(), counts[:, group.rank].tolist()
            self.places = needed.nonzero_static(size=sum(self.sent)).unbind(1)
            parts = [part[self.places] for part in parts]

        as_bytes = [part.view(torch.uint8) for part in parts]
        arrived = group.all_to_all(torch.cat(as_bytes, dim=1), self.sent, self.received)
        fields = arrived.split([part.shape[1] for part in as_bytes], dim=1)
        x, experts, weights = (field.contiguous().view(part.dtype) for field, part in zip(fields, parts, strict=True))
        return x, experts, weights

    def combine(self, outputs: Tensor) -> Tensor:
        """From this rank's outputs for the tokens that came to it, every token's sum over all ranks."""
        returned = self.group.all_to_all(outputs, self.received, self.sent)
        shape = (self.group.size, self.slice_size, outputs.shape[1])
        by_rank = (
            returned.view(shape) if self.places is None else returned.new_zeros(shape).index_put_(self.places, returned)
        )
        return self.group.all_gather(add_splits(by_rank, by_rank.dtype)).flatten(0, 1)[: self.tokens]

    def _own_slice(self, rows: Tensor, filler: int) -> Tensor:
        own = rows[self.group.rank * self.slice_size :][: self.slice_size]
        return own if len(own) == self.slice_size else pad(own, (0, 0, 0, self.slice_size - len(own)), value=filler)
