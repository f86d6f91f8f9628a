"""From a config to a runner that is ready to serve."""

from collections.abc import Callable
from dataclasses import replace

import torch

from moeray.config import EngineConfig
from moeray.errors import StartupError
from moeray.kernels.attention_plan import PlanSize
from moeray.kernels.cpu_products import keep_packed
from moeray.kernels.platform import Platform
from moeray.messages import Capacity, Progress
from moeray.workers import checkpoint, warmup
from moeray.workers.balancing.balancer import check_balancing
from moeray.workers.collectives.group import Group
from moeray.workers.collectives.mesh import Mesh
from moeray.workers.drafting.choice import choose_drafter
from moeray.workers.drafting.drafter import Drafter
from moeray.workers.drafting.runner import DraftingRunner
from moeray.workers.graphs import graph_sizes
from moeray.workers.kv import PagedKV
from moeray.workers.layers.context_parallel import check_context_parallel
from moeray.workers.layers.decoder import Decoder
from moeray.workers.layers.rotary import longest_context
from moeray.workers.layers.shard import Shard
from moeray.workers.loading import load
from moeray.workers.memory import MemoryBudget
from moeray.workers.models import family_of
from moeray.workers.pipeline import stage_runner
from moeray.workers.quantized.schemes import scheme_of
from moeray.workers.rows import RowTable
from moeray.workers.runner import Runner
from moeray.workers.sampling.sampler import Sampler
from moeray.workers.weights import Weights

# The default token budget. A CPU's is small so that a long prompt holds up running streams for a second at most.
GPU_STEP_TOKENS, CPU_STEP_TOKENS = 8192, 512
ALL_GROUPS_TOKENS = 32_768  # a rank must have room for every group's tokens, so wide engines get a smaller default
GRAPHS_FOR_EACH_MEASURED = 12  # capturing all of them twice added 3 s to the start of a 48-layer model


class Startup:
    def __init__(self, config: EngineConfig, platform: Platform, group: Group) -> None:
        self.config, self.platform, self.group = config, platform, group
        self.mesh, self.groups = Mesh.of(config, group), config.data_parallel_size
        fields = checkpoint.read_fields(config)
        self.family, self.model_config = family_of(fields)
        self.page_size = max(config.block_size, self.family.least_page_size(self.model_config))
        self.dtype = checkpoint.choose_dtype(config, self.model_config, platform.is_gpu)
        self.scheme = scheme_of(fields, config.quantization)
        default_tokens = GPU_STEP_TOKENS if platform.is_gpu else CPU_STEP_TOKENS
        self.max_tokens = config.max_num_batched_tokens or min(default_tokens, ALL_GROUPS_TOKENS // self.groups)
        self.max_sequences = min(config.max_num_seqs, self.max_tokens)
        longest = longest_context(self.model_config)
        self.max_model_len = config.max_model_len or longest
        if self.max_model_len > longest:
            raise StartupError(
                f"--max-model-len {self.max_model_len} is past the model's context of {longest} tokens; "
                "lower it, or set the model's RoPE scaling with --hf-overrides"
            )
        if config.block_size < 16 or config.block_size.bit_count() != 1:
            raise StartupError(f"--block-size {config.block_size} is not supported; use a power of two from 16 up")

    def run(self, report: Callable[[Progress], None]) -> tuple[Runner, Capacity]:
        budget = MemoryBudget(self.config, self.platform, self.group)
        _, shard = self.dry_build()
        budget.check_weights(shard.weights.size)
        check_balancing(shard, self.platform.device)
        check_context_parallel(shard)
        report(Progress("Fetching weights"))
        runner, weights = self.build(
            None if self.config.load_format == "dummy" else checkpoint.open_tensors(self.config)
        )
        report(Progress("Loading weights"))
        load(weights, report)
        if not (self.platform.is_gpu or self.config.enable_eplb) and budget.has_room_to_copy(weights.size):
            report(Progress("Packing weights"))
            keep_packed(tensor for name, tensor in weights.tensors.items() if name.endswith(".weight"))
        try:
            return runner, self._warm_up(runner, budget, report)
        except torch.OutOfMemoryError as error:
            raise budget.refusal(
                f"beside the weights there is no room for a step of {self.max_tokens} tokens (--max-num-batched-tokens)"
            ) from error

    def dry_build(self, stored: dict | None = None) -> tuple[Decoder, Shard]:
        """Shapes with no data. It refuses what cannot work before any weights are downloaded."""
        return self._build(replace(self.platform, device=torch.device("meta")), stored)[:2]

    def build(self, stored: dict | None) -> tuple[Runner, Weights]:
        """A runner whose weights are not yet filled and whose cache has one page."""
        model, shard, drafter = self._build(self.platform, stored)
        shard.kv.allocate(1)
        table = RowTable(self.platform.device, self.max_sequences, self.max_model_len)
        if drafter:
            return DraftingRunner(self.config, model, shard, table, drafter), shard.weights
        if self.mesh.stages > 1:
            return stage_runner(self.config, self.mesh, model, shard.kv, table, self.max_tokens), shard.weights
        return Runner(model, shard.kv, table, Sampler(self.config, model, table)), shard.weights

    def _build(self, platform: Platform, stored: dict | None) -> tuple[Decoder, Shard, Drafter | None]:
        weights = Weights(platform.device, self.dtype, self.scheme, stored, self.platform.supports_fp8)
        kv = PagedKV(platform, self.page_size, self.max_sequences, self.max_model_len)
        room = min(self.max_tokens // 2 - 1, self.max_model_len - 3)  # drafts leave half of a step to prompts
        choice = choose_drafter(self.config, self.model_config, self.family.drafter, stored, room)
        shard = Shard(weights, kv, self.mesh, self.config, self.max_model_len, self.max_tokens, choice.drafts)
        model = self.family.build(shard, self.model_config)
        return model, shard, choice.build(shard.beside_model(), self.model_config, model)

    def _warm_up(self, runner: Runner, budget: MemoryBudget, report: Callable[[Progress], None]) -> Capacity:
        if not self.platform.is_gpu:
            capacity = self._capacity(runner, budget)
            self._allocate(runner.kv, capacity)
            return capacity
        report(Progress("Compiling kernels"))
        warmup.load_kernels(warmup.compile_kernels(runner, runner.max_singles, self.max_tokens))
        report(Progress("Measuring memory"))
        sizes = graph_sizes(runner.max_singles, self.max_tokens)
        sample = sorted(sizes, reverse=True)[::GRAPHS_FOR_EACH_MEASURED]
        capacity = self._capacity(runner, budget, self._rehearse(runner, sample) * (len(sizes) - len(sample)))
        report(Progress("Capturing graphs"))
        runner.graphs = None  # they hold the address of the one-page cache
        torch.cuda.empty_cache()
        self._allocate(runner.kv, capacity)
        self._rehearse(runner, sizes)
        return capacity

    def _rehearse(self, runner: Runner, sizes: list[PlanSize]) -> int:
        """Returns the bytes that a graph takes."""
        graph_bytes = 0 if self.config.enforce_eager else warmup.capture_graphs(runner, sizes)
        warmup.run_largest_step(runner, self.max_sequences, self.max_tokens, self.max_model_len)
        return graph_bytes

    def _allocate(self, kv: PagedKV, capacity: Capacity) -> None:
        kv.allocate(capacity.pages // self.groups, capacity.slots // self.groups)

    def _capacity(self, runner: Runner, budget: MemoryBudget, set_aside: int = 0) -> Capacity:
        pages, slots = budget.pages_and_slots(runner.kv, set_aside)
        return Capacity(
            pages=pages * self.groups,
            page_size=self.page_size,
            max_model_len=min(self.max_model_len, pages * self.page_size),
            max_num_seqs=min(self.max_sequences, slots or self.max_sequences) * self.groups,
            slots=slots * self.groups,
            max_num_batched_tokens=self.max_tokens,
            vocab_size=runner.model.token_count,
            device=self.platform.name,
            stages=self.mesh.stages,
            max_drafts=runner.max_drafts,
            draft_step_tokens=runner.draft_step_tokens,
        )
