"""The settings of one engine. Fields keep vLLM's names where the meaning is the same."""

import os
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

SNAPSHOTS = 128  # slots beyond those of the rows
STATE_SHARE = 0.6  # of the cache's memory, at most: a state of Qwen3.6 weighs as much as 3,000 tokens of its KV

Positive = Annotated[int, msgspec.Meta(gt=0)]


class Balancing(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The fields of `eplb_config`."""

    num_redundant_experts: Annotated[int, msgspec.Meta(ge=0)] = 0  # in each layer, over all of its ranks
    step_interval: Positive = 3000  # from the end of one rebalance to the start of the next
    window_size: Positive = 1000  # the last of those steps, whose load is counted


class Speculation(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The fields of `speculative_config`. With no method, it is DFlash if there is a model, or the checkpoint's own."""

    method: Literal["none", "ngram", "mtp", "dflash", "dspark"] | None = None
    model: str | None = None  # DFlash's checkpoint
    revision: str | None = None
    num_speculative_tokens: Annotated[int, msgspec.Meta(gt=0, le=15)] | None = None  # the most in a step
    prompt_lookup_min: Annotated[int, msgspec.Meta(gt=0, le=16)] = 1  # tokens in an n-gram's match
    prompt_lookup_max: Annotated[int, msgspec.Meta(gt=0, le=16)] = 5

    def __post_init__(self) -> None:
        if self.method and (self.method == "dflash") != bool(self.model):
            raise ValueError('the method "dflash" needs a model, and no other takes one')
        if self.prompt_lookup_min > self.prompt_lookup_max:
            raise ValueError("prompt_lookup_min is above prompt_lookup_max")


class Place(NamedTuple):
    """Where a rank stands. Ranks are numbered in this order, so those of a group are adjacent."""

    stage: int
    group: int
    tensor_rank: int


class EngineConfig(msgspec.Struct, frozen=True, kw_only=True):
    """What to load and how to run it. A `None` is settled by the workers, and comes back in `Capacity`."""

    model: str  # a Hub id or a folder of safetensors
    revision: str | None = None
    tokenizer: str | None = None  # a Hub id or a folder, in place of the model's own
    hf_overrides: dict[str, Any] = {}
    load_format: Literal["auto", "safetensors", "dummy"] = "auto"
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    quantization: Literal["fp8", "int8", "int4"] | None = None
    kv_cache_dtype: Literal["auto", "fp8", "int8"] = "auto"
    device: Literal["auto", "cuda", "cpu"] = "auto"

    tensor_parallel_size: int = 1
    data_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    enable_expert_parallel: bool = False
    enable_context_parallel: bool = False
    enable_eplb: bool = False
    eplb_config: dict[str, Any] = {}
    gpus_per_rank: float = 1.0  # below 1, ranks share a GPU: slow, but it tests a sharding on one card

    max_model_len: int | None = None
    max_num_seqs: int = 256  # for each data-parallel group, as are the token budget and the pages
    max_num_batched_tokens: int | None = None
    max_image_tokens: int = 4096  # 0 leaves the vision tower out
    enable_prefix_caching: bool = True
    kv_offloading_size: float = 0.0  # GiB of host memory, for each rank
    speculative_config: dict[str, Any] = {}

    gpu_memory_utilization: float = 0.92
    block_size: int = 64  # tokens in a page
    num_gpu_blocks_override: int | None = None  # pages in the pool, in place of what memory allows
    enforce_eager: bool = False
    deterministic: bool = False

    watchdog_seconds: float = 300.0  # on Ray, an engine whose step takes longer is restarted

    def __post_init__(self) -> None:
        if min(self.tensor_parallel_size, self.data_parallel_size, self.pipeline_parallel_size) < 1:
            raise ValueError("the tensor, data and pipeline parallel sizes must be at least 1")
        if not 0 <= self.max_image_tokens <= 16384:
            raise ValueError("--max-image-tokens must be from 0 to 16384")
        if not 0 <= self.kv_offloading_size < float("inf"):
            raise ValueError(f"--kv-offloading-size is {self.kv_offloading_size}; give a number of GiB, or 0 for none")
        if self.kv_offloading_size and not self.enable_prefix_caching:
            raise ValueError("--kv-offloading-size extends the prefix cache; leave out --no-enable-prefix-caching")
        if self.speculation.method != "none" and self.pipeline_parallel_size > 1:
            raise ValueError("drafts do not pass through pipeline stages; leave out --speculative-config")
        if self.enable_context_parallel and self.data_parallel_size == 1:
            raise ValueError(
                "--enable-context-parallel shares a prompt among groups of ranks; add a --data-parallel-size above 1"
            )
        if self.eplb_config and not self.enable_eplb:
            raise ValueError("--eplb-config has no effect alone; add --enable-eplb")
        if self.balancing and not (self.enable_expert_parallel and self.ranks > self.pipeline_parallel_size):
            raise ValueError(
                "--enable-eplb moves whole experts between ranks; add --enable-expert-parallel, and a "
                "--data-parallel-size or --tensor-parallel-size above 1"
            )
        if self.balancing and self.deterministic:
            raise ValueError(
                "--enable-eplb changes the order in which experts' outputs are added, so it cannot keep the promise "
                "of --deterministic; leave one of them out"
            )

    @property
    def ranks(self) -> int:
        return self.pipeline_parallel_size * self.data_parallel_size * self.tensor_parallel_size

    @property
    def balancing(self) -> Balancing | None:
        try:
            return msgspec.convert(self.eplb_config, Balancing) if self.enable_eplb else None
        except msgspec.ValidationError as error:
            fields = ", ".join(Balancing.__struct_fields__)
            raise ValueError(f"--eplb-config is wrong: {error}; it takes whole numbers for {fields}") from None

    @property
    def speculation(self) -> Speculation:
        fields = self.speculative_config or ({"method": "none"} if self.pipeline_parallel_size > 1 else {})
        if str(fields.get("method")).endswith("_mtp"):  # vLLM has a name for each family's
            fields = fields | {"method": "mtp"}
        try:
            return msgspec.convert(fields, Speculation)
        except msgspec.ValidationError as error:
            raise ValueError(
                f"--speculative-config is wrong: {error}; it takes a method (none, ngram, mtp, dflash or dspark), and "
                f"{', '.join(Speculation.__struct_fields__[1:])}"
            ) from None

    def state_slots(self, room: float, state_bytes: int, page_bytes: int, page_size: int) -> int:
        """How many states a cache of `room` bytes gets. A `max_model_len` that was asked for keeps its pages."""
        context = -(-(self.max_model_len or 0) // page_size) * page_bytes
        fitting = int(min(room * STATE_SHARE, room - context)) // max(state_bytes, 1)
        return max(min(self.max_num_seqs + SNAPSHOTS, fitting), 1)

    def place_of(self, rank: int) -> Place:
        group, tensor_rank = divmod(rank, self.tensor_parallel_size)
        return Place(*divmod(group, self.data_parallel_size), tensor_rank)


def absolute(name_or_path: str) -> str:
    """A cluster's actors start in another directory. What names no file here, such as a Hub id, is left alone."""
    path = os.path.expanduser(name_or_path)
    return os.path.abspath(path) if os.path.exists(path) else name_or_path
