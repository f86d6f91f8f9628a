"""With `deterministic`, a request's tokens and logprobs are the same bits however it was scheduled."""

import random

import pytest

from moeray import LLM, SamplingParams
from tests.devices import ON_GPU

# On a GPU: two layers of Qwen3-30B-A3B, whose tuned tiles differ from one batch size to the next.
REAL_SHAPES = {
    "hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "num_experts": 128,
    "num_experts_per_tok": 8, "moe_intermediate_size": 768, "num_hidden_layers": 2, "mlp_only_layers": [],
    "vocab_size": 49_155,
}  # fmt: skip
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
MODELS = (
    {"bf16": REAL_SHAPES, "fp8": REAL_SHAPES | FP8} if ON_GPU else {"float32": {}, "bfloat16": {"dtype": "bfloat16"}}
)
BATCHES, MOST_OTHERS, LONGEST, BUDGETS = (50, 100, 700, [8192, 333]) if ON_GPU else (2, 3, 40, [512, 7])
PARAMS = [
    SamplingParams(max_tokens=6, ignore_eos=True, logprobs=3, **fields)
    for fields in (
        {"temperature": 0},
        {"seed": 1, "top_p": 0.9, "frequency_penalty": 0.5},
        {"seed": 2, "prompt_logprobs": 1},
    )
]


def prompt(draw, length):
    return {"prompt_token_ids": draw.choices(range(3, 259), k=length)}


WATCHED = [prompt(random.Random(length), length) for length in (LONGEST, LONGEST // 2 + 1, LONGEST // 4)]


def engine(folder, model, budget, **options):
    if ON_GPU:
        options |= {"load_format": "dummy", "dtype": "bfloat16", "hf_overrides": MODELS[model]}
    else:
        options |= {"dtype": "float32", "block_size": 16} | MODELS[model]
    return LLM(str(folder), max_num_batched_tokens=budget, num_gpu_blocks_override=512, **options)


def bits(result):
    return repr((result.outputs[0].token_ids, result.outputs[0].logprobs, result.prompt_logprobs))


def outcomes(llm, batches):
    """The distinct outcomes of each watched request: alone, then at random places among random others."""
    draw, watched = random.Random(0), list(zip(WATCHED, PARAMS, strict=True))
    seen = [{bits(llm.generate([asked], params)[0])} for asked, params in watched]
    for _ in range(batches):
        others = [
            (prompt(draw, draw.randint(1, LONGEST // 4)), SamplingParams(max_tokens=draw.randint(1, 9), logprobs=1))
            for _ in range(draw.randint(1, MOST_OTHERS))
        ]
        batch = draw.sample(watched + others, len(watched) + len(others))
        results = llm.generate(*map(list, zip(*batch, strict=True)))
        for own, request in zip(seen, watched, strict=True):
            own.add(bits(results[batch.index(request)]))
    return seen


@pytest.mark.parametrize("model", MODELS)
def test_a_request_has_one_outcome_in_any_batch_at_any_chunk_size_with_or_without_a_prefix_hit(tiny_moe, model):
    seen = []
    for budget, prefix_caching in zip(BUDGETS, (True, False), strict=True):
        with engine(tiny_moe, model, budget, deterministic=True, enable_prefix_caching=prefix_caching) as llm:
            seen.append(outcomes(llm, BATCHES))
            assert (llm._engine.stats.prefix_hit_tokens > 0) == prefix_caching
    assert [len(set.union(*own)) for own in zip(*seen, strict=True)] == [1, 1, 1]


def test_without_the_flag_the_same_batches_change_the_bits(tiny_moe):
    with engine(tiny_moe, next(iter(MODELS)), BUDGETS[0]) as llm:
        assert max(map(len, outcomes(llm, 2))) > 1


def test_alternatives_that_tie_do_not_depend_on_how_many_another_request_wants(tiny_moe):
    own, other = (SamplingParams(max_tokens=20, temperature=0, ignore_eos=True, logprobs=count) for count in (4, 20))
    with LLM(str(tiny_moe), dtype="bfloat16", device="cpu", deterministic=True) as llm:  # its logits have 8 bits
        alone = llm.generate(WATCHED[-1:], own)[0]
        beside = llm.generate(WATCHED[-1:] * 2, [own, other])[0]
    assert bits(alone) == bits(beside)
