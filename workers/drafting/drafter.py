"""The interface of a drafter, and what it may use."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from moeray.kernels.drafts import move
from moeray.kernels.matrix import Matrix
from moeray.kernels.sampling import draw
from moeray.messages import Admission
from moeray.workers.batch import Batch
from moeray.workers.checkpoint import ModelConfig
from moeray.workers.feeds import Feed
from moeray.workers.layers.attention import Attention
from moeray.workers.layers.decoder import Decoder
from moeray.workers.layers.shard import Shard


class Picker(NamedTuple):
    """Draws drafts with the noise that the model's own draws will have, so that like logits give the same token."""

    temperatures: Tensor  # [drafts, streams]
    keys: Tensor

    def __call__(self, logits: Tensor, index: int | slice) -> Tensor:
        """Each stream's draft number `index`. For a slice, the rows of `logits` go by draft and then by stream."""
        tokens = draw(logits, self.temperatures[index].flatten(), self.keys[index].flatten(), None)
        return tokens.clamp_(0, logits.shape[1] - 1)  # while kernels only compile, these are whatever memory held


class Drafter:
    """Both passes are captured in graphs, and must take padding. A wrong draft costs time and changes no output."""

    feeds: Sequence[Feed] = ()  # that `propose` reads

    def admit(self, admission: Admission) -> None:
        pass

    def observe(self, hidden: Tensor, batch: Batch) -> None:
        """Follows every forward pass, with drafts or without, so it should cost little.

        The drafts that it sees may yet be rejected. The next step then has the same positions again.
        """

    def propose(self, batch: Batch, count: int, pick: Picker) -> Tensor:
        """[count, streams] tokens to follow each stream's *anchor*: its last known token, which is not yet computed.

        `batch` has one token for each stream: the one before the anchor. There are pages up to the last draft.
        """
        raise NotImplementedError


class OwnDrafter(NamedTuple):
    """A drafter that a family's checkpoints may hold. It is on by default where they do."""

    method: str
    drafts: int  # the most in a step, unless the user says otherwise
    prefix: Callable[[ModelConfig], str | None]  # of its tensors' names, which the model leaves `elsewhere`
    build: Callable[[Shard, ModelConfig, Decoder], Drafter]


def move_on(batch: Batch, page_size: int, by_token: Tensor, by_row: Tensor | None = None) -> None:
    """Moves tokens on along their rows, in place. One of torch's kernels must run before the next layer."""
    move(batch.places, batch.rows, batch.positions, batch.slots, batch.page_table, page_size, by_token, by_row)
    for feed, value in batch.fed.items():
        feed.correct(value, batch.positions)


def without_queries(layer: Any) -> Any:
    """A twin of an attention layer, for `store` alone. Where it can, it reads the weights of only one query head."""
    if not isinstance(layer, Attention) or layer.qkv.scales is not None or layer.qkv_bias is not None:
        return layer
    twin, (heads, _, width, *_) = copy.copy(layer), layer.geometry
    twin.qkv = Matrix(layer.qkv.values[(heads - 1) * width * (1 + layer.gated) :])
    return twin


class Tap:
    """Stands in for a block's first layer, and keeps the residual stream that enters the block until it is taken."""

    def __init__(self, model: Decoder, block: int) -> None:
        self.layer, norm = model.layers[2 * block]
        self.variant = block  # `one_of_each` must keep every tap
        self.seen: list[tuple[Tensor, Batch]] = []
        model.layers[2 * block] = self, norm

    def __call__(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        branch, residual = self.layer(*arguments)
        self.seen = [(residual, arguments[-1])]
        return branch, residual

    def take(self) -> tuple[Tensor, Batch]:
        """With the batch as the layers saw it."""
        return self.seen.pop()
