"""Every mix of data, tensor, expert and pipeline parallelism serves what transformers and one rank compute."""

import functools
import itertools
import random
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers
from llguidance import LLMatcher
from msgspec.structs import replace

from moeray.config import EngineConfig
from moeray.kernels import experts
from moeray.kernels.attention_plan import PlanSize
from moeray.kernels.quantize import quantize_reference
from moeray.messages import Sampling, Submit, Thinking
from moeray.workers.warmup import NO_WORK
from tests.devices import ON_GPU, relative_error, use_triton
from tests.tiny_models import save_fp8_twin, save_tiny
from tests.workers.ranks import Engine, logprobs_of, tokens_of
from tests.workers.steps import start

pytestmark = pytest.mark.skipif(ON_GPU, reason="test_ranks_on_gpu.py is for GPUs")

# Five layers are uneven over 2, 3 and 4 stages, and leave one of 4 with no experts. Six experts are uneven over 4
# ranks, and three leave one of them with none.
MODELS = {
    "shared": ("qwen2_moe", {}),
    "three_experts": ("mixtral", {"num_local_experts": 3, "num_hidden_layers": 4}),
    "tied": ("granitemoe", {"num_hidden_layers": 4}),
    "dense": ("llama", {"num_hidden_layers": 4}),
}
SAMPLINGS = [
    {"max_tokens": 12, "prompt_logprobs": 0},
    {"max_tokens": 3, "temperature": 1, "seed": 1, "top_p": 0.9},
    {"max_tokens": 9, "frequency_penalty": 1, "repetition_penalty": 1.5},
    {"max_tokens": 8, "logit_bias": {7: 100}, "stop_token_ids": [7], "min_tokens": 2},
    {"max_tokens": 7, "temperature": 1, "seed": 2, "grammar": LLMatcher.grammar_from_regex("[a-f]{30}")},
    {"max_tokens": 6, "thinking": Thinking(start=1, end=2, opened=True, budget=3)},
    {"max_tokens": 2, "prompt_logprobs": 0},
]
_draw = random.Random(0)
SUBMITS = [
    Submit(id=id, prompt=_draw.choices(range(3, 259), k=length), sampling=Sampling(logprobs=0, **fields))
    for id, (length, fields) in enumerate(zip([45, 1, 14, 30, 5, 2, 9], SAMPLINGS, strict=True))
]


def layout(pp=1, dp=1, tp=1, whole=False, **fields):
    sizes = {"pipeline_parallel_size": pp, "data_parallel_size": dp, "tensor_parallel_size": tp}
    return sizes | {"enable_expert_parallel": whole} | fields


def config_for(folder, **fields):
    small = {"block_size": 16, "max_num_seqs": 3, "max_num_batched_tokens": 24, "num_gpu_blocks_override": 6}
    return EngineConfig(model=str(folder), **{"dtype": "float32"} | small | fields)


@pytest.fixture(scope="module")
def folder_of(tiny):
    return lambda name: tiny(MODELS[name][0], **MODELS[name][1])


@functools.cache
def on_one_rank(pool, folder):
    with Engine(pool, config_for(folder, enforce_eager=True)) as engine:
        return tokens_of(engine.run(SUBMITS))


def by_transformers(model, outputs):
    logprobs = []
    for submit, output in zip(SUBMITS, outputs, strict=True):
        tokens = torch.tensor(submit.prompt + output)
        with torch.inference_mode():
            own = model(tokens[None, :-1]).logits[0].log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
        logprobs.append(own[-len(output) :] if submit.sampling.prompt_logprobs is None else own)
    return torch.cat(logprobs)


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


QUICK = {
    ("shared", 1, 4, 1, True, True),
    ("shared", 1, 2, 2, False, False),
    ("shared", 2, 1, 2, True, False),
    ("shared", 4, 1, 1, False, True),
    ("three_experts", 1, 2, 2, True, True),
    ("tied", 2, 2, 1, True, False),
}


def cases():
    for name, pp, dp, tp, whole, eager in itertools.product(MODELS, *[range(1, 5)] * 3, *[(False, True)] * 2):
        has_choice = name != "dense" and dp * tp > 1
        if 1 < pp * dp * tp <= 4 and tp != 3 and (has_choice or not whole) and (whole or dp != 3 or name == "dense"):
            id = f"{name}-pp{pp}-dp{dp}-tp{tp}-{'whole' if whole else 'cut'}-{'eager' if eager else 'padded'}"
            marks = [] if (name, pp, dp, tp, whole, eager) in QUICK else [pytest.mark.slow]
            yield pytest.param(name, layout(pp, dp, tp, whole, enforce_eager=eager), id=id, marks=marks)


@pytest.mark.parametrize(("name", "fields"), list(cases()))
def test_a_layout_matches_transformers_and_one_rank(pool, folder_of, name, fields):
    folder = folder_of(name)
    with Engine(pool, config := config_for(folder, **fields)) as engine:
        updates = engine.run(SUBMITS)
    assert tokens_of(updates) == on_one_rank(pool, folder)
    assert [own[-1].error for own in updates] == [None] * len(SUBMITS)
    torch.testing.assert_close(
        logprobs_of(updates), by_transformers(load(folder), tokens_of(updates)), atol=3e-4, rtol=0
    )
    assert config.data_parallel_size == 1 or any(not step.rows for steps in engine.steps for step in steps)
    if config.enable_expert_parallel and name == "shared":
        tokens, layers, top_k = sum(sum(step.counts) for steps in engine.steps for step in steps), 4, 2
        assert sum(own.tokens for own in engine.loads) == tokens * layers * top_k


@pytest.mark.parametrize("whole", [False, True])
def test_tiles_are_as_tall_as_an_experts_own_tokens(folder_of, monkeypatch, whole):
    """Two groups of 6 tokens choose 2 of 6 experts, so an expert gets 4, wherever it is."""
    twins = SimpleNamespace(rank=0, size=2, all_gather=lambda x: torch.stack([x, x]), all_to_all=lambda x, *_: x)
    runner = start(config_for(folder_of("shared"), **layout(dp=2, whole=whole)), twins)
    use_triton(monkeypatch)
    with mock.patch.object(experts, "rows_in_tile", return_value=16) as asked:
        runner.run_eagerly(runner.model.one_of_each(), NO_WORK, PlanSize(6, 6, 0), fixed_shape=True)
    assert {call.args[0] for call in asked.call_args_list} == {4 * experts.UNEVENNESS}


def test_an_fp8_model_dispatches_in_fp8(pool, tmp_path):
    plain = save_tiny("qwen3_moe", tmp_path / "plain")
    config = config_for(save_fp8_twin(plain, tmp_path / "fp8"), tokenizer=str(plain), **layout(dp=3, whole=True))
    with Engine(pool, config) as engine:
        updates = engine.run(SUBMITS)

    def rounded(module, arguments):
        values, scales = quantize_reference(arguments[0], 128)
        return values.float() * scales, *arguments[1:]

    model = load(plain)
    unrounded = by_transformers(model, tokens_of(updates))
    for index in 0, 2:
        model.model.layers[index].mlp.experts.register_forward_pre_hook(rounded)
    error = relative_error(logprobs_of(updates), by_transformers(model, tokens_of(updates)))
    assert error < relative_error(logprobs_of(updates), unrounded) / 10


@pytest.mark.parametrize(
    "fields",
    [
        layout(dp=2, tp=2, whole=True),
        *(pytest.param(own, marks=pytest.mark.slow) for own in (layout(tp=4), layout(dp=4), layout(pp=2, tp=2))),
    ],
    ids=["dp2-tp2-whole", "tp4", "dp4", "pp2-tp2"],
)
def test_deterministic_bits_depend_on_neither_the_schedule_nor_the_group(pool, folder_of, fields):
    watched = replace(SUBMITS[0], prompt=SUBMITS[0].prompt[:20], sampling=replace(SUBMITS[0].sampling, max_tokens=4))
    outcomes, groups = [], []
    for submits, budget, eager in ([watched], 24, True), ([SUBMITS[1], watched, SUBMITS[6]], 7, False):
        options = {"deterministic": True, "max_num_batched_tokens": budget, "enforce_eager": eager}
        with Engine(pool, config_for(folder_of("shared"), **fields, **options)) as engine:
            updates = engine.run(submits)[submits.index(watched)]
        outcomes.append((tokens_of([updates]), logprobs_of([updates]).tolist()))
        admitted = [(group, a.tokens) for steps in engine.steps for group, s in enumerate(steps) for a in s.admissions]
        groups += [group for group, tokens in admitted if tokens == watched.prompt]
    assert outcomes[0] == outcomes[1]
    assert len(set(groups)) == min(fields["data_parallel_size"], 2)
