import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from moeray.config import EngineConfig
from moeray.messages import Sampling, Submit
from moeray.workers.balancing.moves import list_moves
from moeray.workers.balancing.plan import improved, rank_loads
from moeray.workers.layers.slots import EMPTY, Slots
from tests.devices import ON_GPU
from tests.tiny_models import save_fp8_twin, save_tiny
from tests.workers.ranks import Engine, logprobs_of, tokens_of


def first_table(experts, redundant, ranks):
    return Slots(experts, redundant, 0, ranks, torch.device("cpu")).table


def imbalance(loads):
    return max(loads) / np.mean(loads)


@pytest.mark.parametrize(("experts", "redundant", "ranks"), [(256, 32, 32), (256, 64, 64), (128, 16, 8), (60, 4, 8)])
def test_plans_even_out_a_skewed_load_as_it_shifts(experts, redundant, ranks):
    rng, table = np.random.default_rng(0), first_table(experts, redundant, ranks)
    for _ in range(5):
        loads = rng.permutation((1e6 / np.arange(1, experts + 1)).astype(np.int64))  # Zipf's law
        assert imbalance(rank_loads(table, loads)) > 1.3
        plan = improved(table, loads)
        assert imbalance(rank_loads(plan, loads)) < 1.1
        assert set(plan.ravel()) == set(range(experts))
        moved = table.copy()
        for source, source_slot, rank, slot in list_moves(table, plan):
            moved[rank, slot] = table[source, source_slot]
        assert (moved == plan).all()
        assert improved(plan, loads) is None, "a steady load must not keep experts moving"
        table = plan


@pytest.mark.parametrize("load", [0, 100])
def test_no_load_or_an_even_one_moves_nothing(load):
    assert improved(first_table(8, 4, 4), np.full(8, load)) is None


def test_a_rank_that_started_with_no_expert_gets_copies():
    table = first_table(3, 0, 4)
    assert table.ravel().tolist() == [EMPTY, 0, 1, 2]
    assert improved(table, np.array([10, 20, 10])).ravel().tolist() == [1, 0, 1, 2]


def save_skewed(folder):
    """Its one layer of 16 experts sends most tokens to the first three, which start on one rank."""
    save_tiny("qwen3_moe", folder, num_experts=16, num_hidden_layers=2, mlp_only_layers=[1], norm_topk_prob=True)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"] += 0.2
    tensors["model.layers.0.self_attn.o_proj.weight"] *= 0.01
    tensors["model.layers.0.mlp.gate.weight"][:3] += torch.tensor([[0.06], [0.03], [0.02]])
    save_file(tensors, folder / "changed", {"format": "pt"})
    (folder / "changed").replace(folder / "model.safetensors")
    return folder


@pytest.mark.skipif(ON_GPU, reason="test_ranks_on_gpu.py is for GPUs")
@pytest.mark.parametrize(
    ("fp8", "dp", "tp", "pp"),
    [(False, 4, 1, 1), *(pytest.param(*case, marks=pytest.mark.slow) for case in [(True, 2, 2, 1), (False, 1, 2, 2)])],
)
def test_rebalancing_evens_out_skewed_routing_and_changes_no_output(pool, tmp_path, fp8, dp, tp, pp):
    folder, draw = save_skewed(tmp_path / "plain"), random.Random(0)
    config = EngineConfig(
        model=str(save_fp8_twin(folder, tmp_path / "fp8") if fp8 else folder), dtype="float32", data_parallel_size=dp,
        tensor_parallel_size=tp, pipeline_parallel_size=pp, enable_expert_parallel=True, enable_eplb=True,
        eplb_config={"num_redundant_experts": 8, "step_interval": 12}, max_num_seqs=8, num_gpu_blocks_override=32,
        enable_prefix_caching=False,
    )  # fmt: skip

    def traffic(max_tokens):
        sampling = Sampling(max_tokens=max_tokens, logprobs=0, prompt_logprobs=0)
        return [Submit(id=id, prompt=draw.choices(range(3, 259), k=50), sampling=sampling) for id in range(8)]

    with Engine(pool, config) as engine:
        before, skewed = engine.run(submits := traffic(2)), engine.rank_tokens(3)
        assert engine.scheduler.stats.rebalances == 0
        while len(engine.steps) < 20:
            engine.run(traffic(1))
        so_far = engine.rank_tokens(3)
        assert engine.scheduler.stats.rebalances == 1
        for _ in range(3):
            engine.run(traffic(1))
        even, after = engine.rank_tokens(3) - so_far, engine.run(submits)
    skewed, even = imbalance(skewed), imbalance(even)
    print(f"\nThe busiest rank had {skewed:.2f} times the mean, and then {even:.2f}")
    assert skewed > 1.5 and even < 1.1
    assert tokens_of(after) == tokens_of(before)
    torch.testing.assert_close(logprobs_of(after), logprobs_of(before), atol=1e-4, rtol=0)
