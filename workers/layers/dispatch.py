"""Takes tokens to the ranks that hold their experts, and brings the results back."""

import torch
from torch import Tensor

from moeray.kernels.dispatch import Format, pack, unpack
from moeray.kernels.splits import add_splits
from moeray.workers.collectives.group import Group
from moeray.workers.layers.slots import Slots


class Dispatch:
    """One layer's exchange. Each rank sends as many tokens, its `own`, and a token goes to a rank at most once.

    With `fixed_shape`, every rank gets all of them, so that no size depends on the routing, no token can be dropped,
    and a CUDA graph can hold the exchange. Otherwise a rank is sent only the tokens it needs, at the cost of reading
    the counts on the host.
    """

    def __init__(self, group: Group, slots: Slots, format: Format, own: range, fixed_shape: bool) -> None:
        self.group, self.slots, self.format, self.own, self.fixed_shape = group, slots, format, own, fixed_shape

    def send(self, x: Tensor, experts: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The tokens that came to this rank, with its own numbers for their experts, and -1 for those of others."""
        group, slots = self.group, self.slots
        messages = pack(x, experts, weights, slots.copies, self.own, group.rank * len(self.own), self.format)
        if self.fixed_shape:
            self.sent = self.received = [len(messages)] * group.size
            return unpack(group.all_gather(messages).flatten(0, 1), slots.first, slots.loads, self.format)

        holders = self.format.views(messages)[2] // slots.each
        needed = (holders == torch.arange(group.size, device=x.device)[:, None, None]).any(-1)  # [rank, token]
        needed[:, 0] = True  # no rank's experts are left with no rows
        counts = group.all_gather(needed.sum(1)).cpu()
        self.sent, self.received = counts[group.rank].tolist(), counts[:, group.rank].tolist()
        self.places = needed.nonzero_static(size=sum(self.sent)).unbind(1)
        arrived = group.all_to_all(messages[self.places[1]], self.sent, self.received)
        return unpack(arrived, slots.first, slots.loads, self.format)

    def combine(self, outputs: Tensor) -> Tensor:
        """From this rank's outputs for the tokens that came to it, the sum over all ranks for each of its own."""
        returned = self.group.all_to_all(outputs, self.received, self.sent)
        shape = (self.group.size, len(self.own), outputs.shape[1])
        by_rank = (
            returned.view(shape) if self.fixed_shape else returned.new_zeros(shape).index_put_(self.places, returned)
        )
        return add_splits(by_rank, by_rank.dtype)
