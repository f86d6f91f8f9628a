"""Context parallelism for window attention: with a slice of a chunk, a group is lent the window that precedes it."""

import itertools

import torch
from torch import Tensor

from moeray.kernels.recent import Recent, remember
from moeray.kernels.sparse_attention import Window
from moeray.workers.batch import Batch
from moeray.workers.layers.context_parallel import Loan, broadcast, loans_of
from moeray.workers.layers.shard import Shard
from moeray.workers.layers.v4.attention import WindowAttention
from moeray.workers.layers.v4.compressed import NOTES


class LendingAttention:
    def __init__(self, shard: Shard, own: WindowAttention) -> None:
        self.own, self.peers, self.variant = own, shard.mesh.peers, own.variant
        self.loans = loans_of(shard, [own.ring.spans, NOTES])

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        own, loan = self.own, None if batch.fixed_shape else batch.fed[self.loans](batch)
        if loan is None:
            return own.forward(x, batch)
        (latent, recent), out = own.project(x, batch), torch.zeros_like(x)
        written = own.reach.write(x, batch) if own.reach else []
        copies = {part: broadcast(self.peers, part.cache.data.index_select(0, loan.pages), loan) for part in written}
        asks = x, latent, recent.fresh
        x, latent, keys = (self.peers.all_to_all(ask[loan.tokens], loan.sent, loan.received) for ask in asks)
        ring, answers = self._windows(recent, loan), out[:0]
        if guest := loan.guest:
            notes, spans = guest.fed[NOTES], guest.fed[own.ring.spans]
            notes.lent, spans[:, 0] = copies or notes.lent, 0  # a layer that writes nothing reads the last copies
            answers = own.attend(x, latent, Window(Recent(keys, ring, spans, guest.positions), own.size), guest)
        if loan.home:
            x, latent, keys = (ask[loan.kept] for ask in asks)
            out[loan.kept] = own.attend(x, latent, Window(own.ring.behind(keys, loan.home), own.size), loan.home)
        out[loan.tokens] = self.peers.all_to_all(answers, loan.received, loan.sent)
        remember(*recent)
        return out

    def _windows(self, recent: Recent, loan: Loan) -> Tensor:
        """Sends each slice the rows before it, as a ring. Returns the one that came to this group, if any."""
        size, starts = self.own.size, itertools.accumulate(loan.sent, initial=loan.tokens.start)
        firsts = recent.positions.new_tensor([start for start, count in zip(starts, loan.sent, strict=False) if count])
        back = (recent.positions[firsts, None] - torch.arange(size, device=firsts.device) - 1) % size + 1
        counts = ([min(count, 1) for count in own] for own in (loan.sent, loan.received))
        return self.peers.all_to_all(recent.look_back(back, firsts)[0], *counts)


def lendable(shard: Shard, attention: WindowAttention) -> WindowAttention | LendingAttention:
    return LendingAttention(shard, attention) if shard.config.enable_context_parallel else attention
