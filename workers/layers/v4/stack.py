"""The stack of V4 and V4.1, whose residual stream is several copies joined by hyper-connections."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moeray.errors import StartupError
from moeray.kernels.hyper import Mixer, connect, join
from moeray.kernels.norm import Norm
from moeray.kernels.routing import Scoring
from moeray.workers.batch import Batch
from moeray.workers.layers.decoder import Decoder, Names
from moeray.workers.layers.moe import MoE, separate_experts
from moeray.workers.layers.shard import Shard
from moeray.workers.layers.shared_expert import SharedExpert
from moeray.workers.layers.v4.config import Config

NAMES = Names("embed", "layers", "norm", "head", ("attn_norm", "ffn_norm"))


class Stream(NamedTuple):
    copies: Tensor  # [tokens, copies, hidden]
    mix: Tensor  # of the last layer
    branch: Tensor | None = None  # its output, which has yet to join the copies

    @classmethod
    def of(cls, embedded: Tensor, count: int) -> "Stream":
        """With a mix that reads the first copy."""
        mix = embedded.new_zeros(len(embedded), (2 + count) * count, dtype=torch.float32)
        mix[:, 0] = 1
        return cls(embedded[:, None].repeat(1, count, 1), mix)


def mixer_of(shard: Shard, name: str, config: Config, is_late: bool = False, only_reads: bool = False) -> Mixer:
    def whole(part: str, *shape: int) -> Tensor:
        return shard.weights.whole(f"{name}_{part}", *shape, dtype=torch.float32)

    copies = config.hc_mult
    outputs, parts = (copies, 1) if only_reads else ((2 + copies) * copies, 3)
    tensors = whole("fn", outputs, copies * config.hidden_size), whole("base", outputs), whole("scale", parts)
    return Mixer(*tensors, config.hc_eps, config.hc_sinkhorn_iters, is_late)


class Connected:
    """An `inner` layer in its hyper-connection. What comes `before` it sees the copies, and may change them."""

    def __init__(self, inner: Any, mixer: Mixer) -> None:
        self.inner, self.mixer = inner, mixer
        self.before: list[Callable[[Tensor, Batch], None]] = []

    @property
    def variant(self) -> object:
        inner = self.inner
        return type(inner), getattr(inner, "variant", None), getattr(inner, "given", None) is None, *self.before

    def __call__(self, stream: Stream, norm: Norm, batch: Batch) -> Stream:
        copies, mix, branch = stream
        for visit in self.before:
            copies, branch = copies if branch is None else join(copies, mix, branch), None
            visit(copies, batch)
        x, copies, mix = connect(copies, mix, branch, self.mixer, norm)
        return Stream(copies, mix, self.inner.forward(x, batch))


class HyperDecoder(Decoder):
    """Its layers are `Connected`. The last mix reads the copies for the head, unless there is a `last_mixer`."""

    layers: list[tuple[Any, Norm]]

    def __init__(
        self, shard: Shard, config: Config, block: Callable[[str, int, Tensor], Any], last_mixer: Mixer | None = None
    ) -> None:
        _refuse_unsupported(shard)
        self.copies, self.last_mixer = config.hc_mult, last_mixer
        shard.costs.residual_copies = self.copies
        self.window_angles, angles = (config.angles(far, shard.max_model_len, shard.weights.device) for far in (0, 1))

        def with_own_angles(name: str, index: int, angles: Tensor) -> Any:
            return block(name, index, angles if config.compress_ratios[index] else self.window_angles)

        super().__init__(shard, config, with_own_angles, names=NAMES, angles=angles)

    def __call__(self, inputs: Tensor, batch: Batch) -> Tensor:
        stream = Stream.of(self.embed(inputs), self.copies)
        for layer, norm in self.layers:
            stream = layer(stream, norm, batch)
        return connect(*stream, self.last_mixer, self.norm)[0]


def connected(shard: Shard, name: str, config: Config, attention: Any, experts: MoE, is_late: bool) -> list[Connected]:
    layers = {"attn": attention, "ffn": experts}
    return [Connected(layer, mixer_of(shard, f"{name}.hc_{part}", config, is_late)) for part, layer in layers.items()]


def experts_of(
    shard: Shard, name: str, config: Config, experts: int, top_k: int, given: Callable[[Batch], Tensor] | None = None
) -> MoE:
    """Where experts are `given`, the router only weighs them, and has no bias."""
    hidden, inner, limit = config.hidden_size, config.moe_intermediate_size, config.swiglu_limit
    bias = None if given else shard.weights.whole(f"{name}.gate.bias", experts, dtype=torch.float32)
    return MoE(
        shard, f"{name}.gate", separate_experts(f"{name}.experts", gate="w1", up="w3", down="w2"), hidden=hidden,
        inner=inner, experts=experts, top_k=top_k, renormalize=config.norm_topk_prob, given=given, limit=limit,
        scoring=Scoring(config.scoring_func, config.routed_scaling_factor, bias),
        shared=SharedExpert(shard, f"{name}.shared_experts", hidden, inner, parts=("w1", "w3", "w2")),
    )  # fmt: skip


def _refuse_unsupported(shard: Shard) -> None:
    config = shard.config
    reasons = {
        "--pipeline-parallel-size": (shard.mesh.stages > 1, "a stage would have to pass on several residual streams"),
        "--deterministic": (config.deterministic, "its kernels split their sums by the size of the step"),
        "--kv-cache-dtype": (config.kv_cache_dtype != "auto", "its caches are compressed already"),
    }
    for flag, (is_set, reason) in reasons.items():
        if is_set:
            raise StartupError(f"DeepSeek V4 and V4.1 do not support {flag}: {reason}; leave it out")
