"""Runs a tiny model under each sharding, with the engine's scheduler and workers, and compares it with one rank."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from moeray.cluster.calls import EngineFailure
from moeray.cluster.doctor.finding import Finding
from moeray.cluster.doctor.probes import Probes
from moeray.cluster.groups import Groups
from moeray.config import EngineConfig
from moeray.messages import Capacity, Sampling, Submit

PROMPTS = [np.random.default_rng(length).integers(256, size=length).tolist() for length in (25, 10, 19, 12)]
OUTPUT = 8
# The bias and the penalty force tokens 8 to 1, so that rounding cannot change the text. Logprobs come before both.
FORCED = Sampling(
    max_tokens=OUTPUT, logit_bias={token: 100.0 * token for token in range(1, OUTPUT + 1)}, presence_penalty=1000,
    logprobs=0, prompt_logprobs=0,
)  # fmt: skip
DTYPES = {"cpu": "float32", "cuda": "bfloat16"}
TOLERANCES = {"float32": 1e-3, "bfloat16": 0.1}
SMALL: dict[str, Any] = {
    "max_num_seqs": 2, "max_num_batched_tokens": 16, "block_size": 16, "num_gpu_blocks_override": 16,
    "enable_prefix_caching": False,
}  # fmt: skip


def layouts(alone: EngineConfig, hosts: Sequence[str]) -> dict[str, EngineConfig]:
    """Each takes all ranks. Tensor groups stay within nodes if they can."""
    if (ranks := len(hosts)) == 1:
        return {}
    factor = next(size for size in range(2, ranks + 1) if ranks % size == 0)
    on_each = math.gcd(*Counter(hosts).values())

    def layout(tensor: int, stages: int) -> EngineConfig:
        groups = ranks // tensor // stages
        sizes = {"tensor_parallel_size": tensor, "data_parallel_size": groups, "pipeline_parallel_size": stages}
        return replace(alone, **sizes, enable_expert_parallel=groups > 1)

    tensor = layout(on_each if on_each > 1 else factor, 1)
    return {"tensor parallel": tensor, "expert parallel": layout(1, 1), "pipeline parallel": layout(1, factor)}


class Parity:
    def __init__(self, probes: Probes, config: EngineConfig) -> None:
        self.probes, self.alone = probes, replace(config, data_parallel_size=1, dtype=DTYPES[config.device], **SMALL)
        self.layouts = layouts(self.alone, probes.hosts)
        every = [self.alone, *self.layouts.values()]
        self._sizes = {
            "cuts": max(each.tensor_parallel_size for each in every),
            "layers": max(2, *(each.pipeline_parallel_size for each in every)),
            "experts": config.ranks + 3,  # uneven over the ranks
        }

    async def check_alone(self) -> Finding:
        """Each rank runs the whole model, and rank 0's logprobs become the reference."""
        capacities = await self.probes.ask_all("load", self.alone, None, self._sizes)
        runs = [await self._run(self.alone, capacity, [rank]) for rank, capacity in enumerate(capacities)]
        self._reference = runs[0]
        errors = dict(zip(self.probes.names, map(self._error, runs), strict=True))
        return self._judge("one rank", "each rank alone", errors)

    async def check(self, name: str) -> Finding:
        config = self.layouts[name]
        [address] = await self.probes.ask("open_rendezvous", {0: ()})
        capacity, *_ = await self.probes.ask_all("load", config, address, self._sizes)
        error = self._error(await self._run(config, capacity, range(config.ranks)))
        flags = f"-tp {config.tensor_parallel_size} -dp {config.data_parallel_size} -pp {config.pipeline_parallel_size}"
        return self._judge(name, flags, {", ".join(dict.fromkeys(self.probes.hosts)): error})

    async def _run(self, config: EngineConfig, capacity: Capacity, ranks: Sequence[int]) -> list[np.ndarray]:
        """For each sequence, the logprobs of its prompt and then of its output. Every group gets some."""
        scheduler = Groups(capacity, config.data_parallel_size, config.enable_prefix_caching)
        prompts = PROMPTS * math.ceil(config.data_parallel_size / 2)
        scheduler.take(b"", [Submit(id=id, prompt=prompt, sampling=FORCED) for id, prompt in enumerate(prompts)])
        logprobs: list[list[float]] = [[] for _ in prompts]
        places = dict(zip(ranks, map(config.place_of, range(config.ranks)), strict=True))
        while steps := scheduler.schedule():
            results = await self.probes.ask("step", {rank: (steps[place.group],) for rank, place in places.items()})
            scheduler.apply(results[:: config.tensor_parallel_size][-config.data_parallel_size :])  # the last stage's
            for update in (update for report in scheduler.reports([b""]).values() for update in report.updates):
                if update.error:
                    raise EngineFailure(f"{self.probes.names[ranks[-1]]} ended a sequence: {update.error}")
                logprobs[update.id] += [
                    each.logprob for each in (update.prompt_logprobs or []) + (update.logprobs or [])
                ]
        return list(map(np.array, logprobs))

    def _error(self, run: list[np.ndarray]) -> float:
        """The worst median of any prompt or output: rounding sends a few tokens to another expert."""
        errors = [abs(own - self._reference[id % len(PROMPTS)]) for id, own in enumerate(run)]
        return float(np.max([np.median(part) for own in errors for part in np.split(own, [-OUTPUT])]))

    def _judge(self, check: str, what: str, errors: dict[str, float]) -> Finding:
        limit, worst = TOLERANCES[self.alone.dtype], float(np.max([*errors.values()]))
        message = f"{what}: logprobs differ from rank 0's own by {worst:.2g} (limit {limit:g})"
        data = {"error": worst, "limit": limit}
        if wrong := [place for place, error in errors.items() if not error <= limit]:
            advice = "mend any failure above, check the GPUs with `dcgmi diag`, and else report this output as a bug"
            return Finding("fail", check, f"{message}, on {', '.join(wrong)}; {advice}", data)
        return Finding("ok", check, message, data)
