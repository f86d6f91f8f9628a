"""Every family gives transformers' logits, under every sharding. With a GPU, on kernels, graphs and NCCL."""

import pytest
import torch

from moeray.config import EngineConfig
from tests.cases import slow_but
from tests.devices import ON_GPU, relative_error, use_triton
from tests.tiny_models import FAMILIES, VOCAB_SIZE, save_fp8_twin, save_tiny
from tests.workers.steps import logits_by_steps, logits_by_transformers, logits_on_ranks, random_sequences, start

# Whole and chunked prompts, mixed steps, decodes of three and of one, and fewer tokens than ranks.
SCHEDULE = [(37, 5, 0), (30, 1, 2), (1, 1, 1), (1, 0, 0), (0, 3, 0), (1, 0, 1)]
SEQUENCES = random_sequences(SCHEDULE, VOCAB_SIZE)
WITH_EXPERTS = ["qwen3_moe", "qwen2_moe", "mixtral", "granitemoe"]


def config_for(folder, **fields):
    small = {"block_size": 16, "max_num_seqs": 4, "max_num_batched_tokens": 64, "num_gpu_blocks_override": 32}
    return EngineConfig(model=str(folder), **{"dtype": "float32"} | small | fields)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """By name, a checkpoint and transformers' logits for it."""
    folders = {family: save_tiny(family, tmp_path_factory.mktemp(family)) for family in FAMILIES}
    fp8 = save_fp8_twin(folders["qwen3_moe"], tmp_path_factory.mktemp("fp8"))
    models = {name: (folder, logits_by_transformers(folder, SEQUENCES)) for name, folder in folders.items()}
    return models | {"fp8": (fp8, models["qwen3_moe"][1])}


def assert_matches(actual, expected, name, dispatched=False):
    if name == "fp8" and (ON_GPU or dispatched):  # activations are in FP8 too, which now and then changes an expert
        assert relative_error(actual, expected) < 0.2
    else:
        torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0, msg=lambda text: f"{name}: {text}")


@pytest.mark.parametrize("name", [*FAMILIES, "fp8"])
def test_one_rank_matches_transformers(models, name):
    folder, expected = models[name]
    assert_matches(logits_by_steps(start(config_for(folder)), SEQUENCES, SCHEDULE), expected, name)


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="the other tests run the kernels")
def test_a_whole_model_on_interpreted_kernels_matches_transformers(models, monkeypatch):
    use_triton(monkeypatch)
    folder, expected = models["granitemoe"]
    assert_matches(logits_by_steps(start(config_for(folder)), SEQUENCES, SCHEDULE), expected, "granitemoe")


@pytest.mark.parametrize("ranks", slow_but([2, 4], 2))
def test_ranks_match_transformers_and_each_other(models, ranks, pool):
    cases = [(name, False) for name in models] + [(name, True) for name in [*WITH_EXPERTS, "fp8"]]
    configs = [
        config_for(models[name][0], tensor_parallel_size=ranks, enable_expert_parallel=whole, gpus_per_rank=1 / ranks)
        for name, whole in cases
    ]
    first, *others = logits_on_ranks(pool, configs, SEQUENCES, SCHEDULE)
    for index, (name, whole) in enumerate(cases):
        assert_matches(first[index], models[name][1], name, dispatched=whole)
        assert all(torch.equal(other[index], first[index]) for other in others)
