"""The stack that every model shares: embedding, pre-norm blocks, final norm and output head."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from moeray.errors import StartupError
from moeray.kernels.linear import linear
from moeray.kernels.matrix import Matrix
from moeray.kernels.norm import Norm, add_norm
from moeray.workers.batch import Batch
from moeray.workers.checkpoint import ModelConfig
from moeray.workers.layers.rotary import rotary_angles
from moeray.workers.layers.shard import Shard
from moeray.workers.weights import Piece

# From (the last branch, the residual stream, its norm, the batch) to (its own branch, the stream with the last added).
# A layer is handed its norm so that it can fuse the addition and the norm into its first product.
Layer = Callable[[Tensor, Tensor, Norm, Batch], tuple[Tensor, Tensor]]
# From (the block's name, its index, the rotary angles) to its attention and its feed-forward layer.
BlockMaker = Callable[[str, int, Tensor], tuple[Layer, Layer]]


class Multipliers(NamedTuple):
    embedding: float = 1.0
    branch: float = 1.0
    logits: float = 1.0


class Names(NamedTuple):
    """What a checkpoint calls the stack's own tensors."""

    embedding: str = "model.embed_tokens"
    layers: str = "model.layers"
    norm: str = "model.norm"
    head: str = "lm_head"
    block_norms: tuple[str, str] = ("input_layernorm", "post_attention_layernorm")
    centred_norms: bool = False  # their weights are stored less 1


class Decoder:
    """One stage of the stack. What belongs to other stages has no rows."""

    def __init__(
        self, shard: Shard, config: ModelConfig, block: BlockMaker, scale: Multipliers | None = None,
        names: Names | None = None, angles: Tensor | None = None,
    ) -> None:  # fmt: skip
        _refuse_unsupported(config)
        self.group, self.vocab_size, self.scale = shard.group, config.vocab_size, scale or Multipliers()
        self.token_count = self.vocab_size  # a model lowers it if the head's rows past the last token could be drawn
        self.is_first, self.is_last = shard.mesh.is_first, shard.mesh.is_last
        self.feeds, self.mixtures = shard.feeds, shard.mixtures
        weights, shape, names = shard.weights, (config.vocab_size, config.hidden_size), names or Names()
        self.angles = rotary_angles(config, shard.max_model_len, weights.device) if angles is None else angles
        # Sees a stage's input before the first layer does: it is how images get in.
        self.intake: Callable[[Tensor, Batch], tuple[Tensor, Batch]] = lambda residual, batch: (residual, batch)

        def norm(name: str) -> Norm:
            return shard.norm(name, config.hidden_size, config.rms_norm_eps, self.scale.branch, names.centred_norms)

        def by_token(name: str, rows: range) -> Matrix:
            return weights.matrix([Piece.of(name, shape, rows)], quantizable=False)

        self.embedding = by_token(names.embedding, range(self.vocab_size if self.is_first else 0)).values
        self.layers: list[tuple[Layer, Norm]] = []
        own_layers = shard.stage_layers(config.num_hidden_layers)
        for index in range(config.num_hidden_layers):
            name = f"{names.layers}.{index}"
            if index in own_layers:
                norms = [norm(f"{name}.{part}") for part in names.block_norms]
                self.layers += zip(block(name, index, self.angles), norms, strict=True)
            else:
                weights.elsewhere += (f"{name}.",)
        self.norm = norm(names.norm)
        shard.costs.weight_bytes = weights.size - self.embedding.nbytes
        shard.costs.weights = weights.count - self.embedding.numel()

        self.head_share = -(-self.vocab_size // self.group.size)
        own = range(self.vocab_size if self.is_last else 0)[self.group.rank * self.head_share :][: self.head_share]
        if config.tie_word_embeddings and self.is_first:
            self.head = Matrix(self.embedding[own.start : own.stop])
        else:
            self.head = by_token(names.embedding if config.tie_word_embeddings else names.head, own)

    def __call__(self, inputs: Tensor, batch: Batch) -> Tensor:
        """From token ids, or the residual stream of the stage before, to this stage's: the last one's is normed."""
        residual, batch = self.intake(self.embed(inputs) if self.is_first else inputs, batch)
        branch = torch.zeros_like(residual)
        for layer, norm in self.layers:
            branch, residual = layer(branch, residual, norm, batch)
        normed, residual = add_norm(branch, residual, self.norm)
        return normed if self.is_last else residual

    def embed(self, token_ids: Tensor) -> Tensor:
        rows = torch.embedding(self.embedding, token_ids)
        return rows if self.scale.embedding == 1 else rows.mul_(self.scale.embedding)

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, vocabulary] in float32, bit-identical on every rank."""
        logits = linear(hidden, self.head, dtype=torch.float32)
        if self.group.size > 1:
            shares = self.group.all_gather(pad(logits, (0, self.head_share - logits.shape[1])))
            logits = shares.transpose(0, 1).flatten(1)[:, : self.vocab_size].contiguous()
        if self.token_count < self.vocab_size:
            logits[:, self.token_count :].fill_(-torch.inf)
        return logits if self.scale.logits == 1 else logits.mul_(self.scale.logits)

    def one_of_each(self) -> "Decoder":
        """This model with one layer of each kind: it launches the same kernels, in a fraction of the time."""
        short = copy.copy(self)
        short.layers = list({_kind(layer): (layer, norm) for layer, norm in self.layers}.values())
        return short


def _kind(layer: Layer) -> object:
    """Layers of one class that launch different kernels tell themselves apart by a `variant`."""
    return type(layer), getattr(layer, "variant", None)


def _refuse_unsupported(config: ModelConfig) -> None:
    if config.hidden_act != "silu":
        raise StartupError(
            f"the activation {config.hidden_act!r} is not supported; use a model whose hidden_act is silu"
        )
