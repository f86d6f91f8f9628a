"""The settings of one engine. Fields keep vLLM's names where the meaning is the same."""

from typing import Any, Literal

import msgspec


class EngineConfig(msgspec.Struct, frozen=True, kw_only=True):
    """What to load and how to run it. A `None` is settled by the workers, and comes back in `Capacity`."""

    model: str  # a Hub id or a folder of safetensors
    revision: str | None = None
    tokenizer: str | None = None  # a Hub id or a folder, in place of the model's own
    hf_overrides: dict[str, Any] = {}
    load_format: Literal["auto", "safetensors", "dummy"] = "auto"
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    device: Literal["auto", "cuda", "cpu"] = "auto"

    tensor_parallel_size: int = 1
    enable_expert_parallel: bool = False
    gpus_per_rank: float = 1.0  # below 1, ranks share a GPU: slow, but it tests a sharding on one card

    max_model_len: int | None = None
    max_num_seqs: int = 256
    max_num_batched_tokens: int | None = None
    enable_prefix_caching: bool = True

    gpu_memory_utilization: float = 0.92
    block_size: int = 64  # tokens in a page
    num_gpu_blocks_override: int | None = None  # pages in the pool, in place of what memory allows
    enforce_eager: bool = False
    deterministic: bool = False

    watchdog_seconds: float = 300.0  # on Ray, an engine whose step takes longer is restarted

    @property
    def ranks(self) -> int:
        return self.tensor_parallel_size
