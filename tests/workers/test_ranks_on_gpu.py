"""Two ranks on one card match one rank: NCCL dispatch in CUDA graphs, rebalancing, and pipeline stages.

Run it with -s to see the errors. Without a GPU these are slow tests, over Gloo.
"""

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from moeray.config import EngineConfig
from moeray.messages import Sampling, Submit
from tests.devices import ON_GPU
from tests.tiny_models import save_fp8_twin, save_tiny
from tests.workers.ranks import Engine, Pool, logprobs_of, tokens_of

pytestmark = [] if ON_GPU else [pytest.mark.slow]

MODEL = {"num_hidden_layers": 3, "mlp_only_layers": [], "num_experts": 7, "norm_topk_prob": True}
GROUPS = {"data_parallel_size": 2, "enable_expert_parallel": True}
BALANCED = GROUPS | {"enable_eplb": True, "eplb_config": {"num_redundant_experts": 3, "step_interval": 2}}
CASES = {
    "bf16": {"balanced": BALANCED, "stages": {"pipeline_parallel_size": 2}},
    "fp8": {"balanced": BALANCED, "exact_sizes": GROUPS | {"enforce_eager": True}},
}
NAMES = [(kind, name) for kind in CASES for name in CASES[kind]]
# For the median error of a logprob: in any precision a few tokens take another expert, and differ by far more.
# Rounding all activations to FP8 gave 0.09, and swapping two experts' weights 0.32.
TOLERANCES = {"bf16": 0.05, "fp8": 0.17}
_draw = random.Random(0)
SUBMITS = [
    Submit(
        id=id,
        prompt=_draw.choices(range(3, 259), k=length),
        sampling=Sampling(max_tokens=count, temperature=1, seed=id, logprobs=0),
    )
    for id, (length, count) in enumerate([(45, 40), (1, 25), (14, 22), (30, 20), (5, 24)])
]


def config_for(folder, **fields):
    small = {"block_size": 16, "max_num_seqs": 4, "max_num_batched_tokens": 32, "num_gpu_blocks_override": 64}
    return EngineConfig(model=str(folder), dtype="bfloat16", gpus_per_rank=0.5, **small, **fields)


def run_cases(pool, folder, cases):
    """By name, the engine and its errors against one rank, which reads the same tokens as a prompt. Or the failure."""
    outcomes = {}
    for name, fields in cases.items():
        try:
            with Engine(pool, config_for(folder, **fields)) as engine:
                outcomes[name] = engine, engine.run(SUBMITS)
        except AssertionError as failure:
            outcomes[name] = failure
    with Engine(pool, config_for(folder, enforce_eager=True)) as alone:
        for name, outcome in outcomes.items():
            if isinstance(outcome, tuple):
                outcomes[name] = outcome[0], (logprobs_of(outcome[1]) - score(alone, tokens_of(outcome[1]))).abs()
    return outcomes


def score(engine, outputs):
    scoring = Sampling(max_tokens=1, prompt_logprobs=0)
    submits = [
        Submit(id=s.id, prompt=s.prompt + own, sampling=scoring) for s, own in zip(SUBMITS, outputs, strict=True)
    ]
    return torch.cat([logprobs_of([own])[-len(out) :] for own, out in zip(engine.run(submits), outputs, strict=True)])


@pytest.fixture(scope="module")
def outcome_of(tmp_path_factory):
    """The two precisions run side by side, as most of the time goes to starting."""
    with contextlib.closing(Pool(2)) as first, contextlib.closing(Pool(2)) as second, ThreadPoolExecutor() as threads:
        plain = save_tiny("qwen2_moe", tmp_path_factory.mktemp("plain"), **MODEL)
        fp8 = save_fp8_twin(plain, tmp_path_factory.mktemp("fp8"))
        runs = {
            "bf16": threads.submit(run_cases, first, plain, CASES["bf16"]),
            "fp8": threads.submit(run_cases, second, fp8, CASES["fp8"]),
        }

        def outcome_of(kind, name):
            if isinstance(outcome := runs[kind].result()[name], Exception):
                raise outcome
            return outcome

        yield outcome_of


@pytest.mark.parametrize(("kind", "name"), NAMES)
def test_two_ranks_match_one(outcome_of, kind, name):
    engine, errors = outcome_of(kind, name)
    print(
        f"\n{kind} {name}: {len(errors)} logprobs, median error {errors.median():.4f}, mean {errors.mean():.4f}; "
        f"{engine.replays} of {len(engine.steps)} steps in graphs; {engine.loads}"
    )
    assert len(errors) == sum(submit.sampling.max_tokens for submit in SUBMITS)
    assert errors.median() < TOLERANCES[kind] and errors.mean() < 2 * TOLERANCES[kind]
    assert engine.replays == (0 if name == "exact_sizes" else len(engine.steps),) * 2
    tokens = sum(sum(step.counts) for steps in engine.steps for step in steps)
    assert sum(load.tokens for load in engine.loads) == tokens * 3 * 2, "a token was dropped"
    assert all((load.rebalances > 0) == (name == "balanced") for load in engine.loads)


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_no_step_in_a_graph_makes_the_host_wait(outcome_of):
    assert [outcome_of(kind, name)[0].waits for kind, name in NAMES if name != "exact_sizes"] == [([], [])] * 3
