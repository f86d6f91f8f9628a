"""The multi-token prediction head of Qwen3.6 and DeepSeek V3: one more block, which drafts a token with each pass.

Its input at position t joins the embedding of token t + 1 with the model's last hidden state at t. For each further
draft, its own output stands in for that state.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moeray.kernels.linear import linear
from moeray.kernels.look_back import Latest, join, look_back
from moeray.kernels.norm import add_norm
from moeray.messages import Admission
from moeray.workers.batch import Batch
from moeray.workers.checkpoint import ModelConfig
from moeray.workers.drafting.drafter import Drafter, Picker, Tap, move_on, without_queries
from moeray.workers.layers.decoder import Decoder, Layer, Names
from moeray.workers.layers.shard import Shard
from moeray.workers.weights import Piece


class MTPNames(NamedTuple):
    embedding_norm: str
    hidden_norm: str
    projection: str
    block: str
    norm: str
    centred_norms: bool = False


class MTP(Drafter):
    def __init__(
        self, shard: Shard, config: ModelConfig, model: Decoder, names: MTPNames, block: tuple[Any, Layer]
    ) -> None:
        """The `block`'s attention must have `store`, which writes its cache and no more."""
        weights, width, self.eps = shard.weights, config.hidden_size, config.rms_norm_eps
        self.model, self.feeds, self.block, self.page_size = model, model.feeds, block, shard.kv.page_size
        self.context = without_queries(block[0])
        self.embeddings = Tap(model, 0)  # with those of media
        inputs = [f"{names.embedding_norm}.weight", f"{names.hidden_norm}.weight"]
        self.gains = weights.gains(inputs, width, names.centred_norms)
        self.projection = weights.matrix([Piece.of(names.projection, (width, 2 * width))], quantizable=False)
        *self.norms, self.norm = (
            shard.norm(name, width, self.eps, centred=names.centred_norms)
            for name in (*(f"{names.block}.{part}" for part in Names().block_norms), names.norm)
        )
        ring = len(shard.kv.host_table), 1 + shard.max_drafts
        self.latest = Latest(
            model.embedding.new_zeros(*ring, width), model.embedding.new_full((*ring, 3), -1, dtype=torch.int32)
        )

    def admit(self, admission: Admission) -> None:
        self.latest.marks[admission.row].fill_(-1)

    def observe(self, hidden: Tensor, batch: Batch) -> None:
        """Each token completes the input of the position before it, unless that lies in a prefix hit.

        Where a step's edge cuts an image, that one position gets another's angles, which can only cost a draft.
        """
        embedded, batch = self.embeddings.take()
        angles, turns = batch.rotary or (None, batch.positions)
        earlier, (positions, slots, turns) = look_back(
            hidden, batch.rows, batch.positions, batch.slots, turns, self.latest
        )
        batch = batch._replace(positions=positions, slots=slots, rotary=None if angles is None else (angles, turns))
        self.context.store(*self._inputs(embedded, earlier), self.norms[0], batch)

    def propose(self, batch: Batch, count: int, pick: Picker) -> Tensor:
        hidden = self.latest.hidden[batch.rows, batch.positions % self.latest.hidden.shape[1]]
        tokens, onward = [batch.tokens.index_select(0, batch.places + 1)], torch.ones_like(batch.rows)
        for index in range(count):
            if index:
                move_on(batch, self.page_size, onward)
            embedded, turned = self.model.intake(self.model.embed(tokens[-1]), batch)
            branch, residual = self._inputs(embedded, hidden)
            for layer, norm in zip(self.block, self.norms, strict=True):
                branch, residual = layer(branch, residual, norm, turned)
            hidden = add_norm(branch, residual, self.norm)[0]
            tokens.append(pick(self.model.logits(hidden), index))
        return torch.stack(tokens[1:])

    def _inputs(self, embedded: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The block's branch and residual. The zeros also part `look_back` from the kernels that read ahead."""
        return torch.zeros_like(hidden), linear(join(embedded, hidden, self.gains, self.eps), self.projection)
