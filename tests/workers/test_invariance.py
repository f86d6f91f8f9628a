"""How a request was scheduled does not show in its output."""

import random

import pytest

from moeray import LLM, SamplingParams
from tests.cases import slow_but

_tokens = random.Random(0)
PREFIX = _tokens.choices(range(3, 259), k=40)
PROMPTS = [{"prompt_token_ids": PREFIX + _tokens.choices(range(3, 259), k=length)} for length in (1, 8, 30, 55)]
PARAMS = [
    SamplingParams(max_tokens=30, ignore_eos=True, logprobs=0, **fields)
    for fields in (
        {"temperature": 0},
        {"seed": 1},
        {"seed": 2, "top_p": 0.8},
        {"temperature": 0, "frequency_penalty": 1},
    )
]


def engine(folder, **options):
    return LLM(
        str(folder),
        **{"dtype": "float32", "block_size": 16, "num_gpu_blocks_override": 64, "max_num_seqs": 4} | options,
    )


def tokens_of(results):
    return [result.outputs[0].token_ids for result in results]


@pytest.fixture(scope="module")
def alone(tiny_moe):
    with engine(tiny_moe, enable_prefix_caching=False) as llm:
        return [tokens_of(llm.generate([prompt], params))[0] for prompt, params in zip(PROMPTS, PARAMS, strict=True)]


@pytest.mark.parametrize("budget", slow_but([1, 7, 16, 50, 512], 7, 16, 512))
def test_any_chunk_size_in_a_mixed_batch_gives_the_same_tokens(tiny_moe, alone, budget):
    with engine(tiny_moe, max_num_batched_tokens=budget, enable_prefix_caching=False) as llm:
        assert tokens_of(llm.generate(PROMPTS, PARAMS)) == alone


def test_a_prefix_hit_gives_the_same_tokens(tiny_moe, alone):
    with engine(tiny_moe) as llm:
        assert tokens_of(llm.generate(PROMPTS, PARAMS)) == alone, "sharing pages that the same step fills"
        assert tokens_of(llm.generate(PROMPTS, PARAMS)) == alone
        assert llm._engine.stats.prefix_hit_tokens >= 7 * 32


def test_one_rank_reports_its_experts_load(tiny_moe):
    with engine(tiny_moe) as llm:
        llm.generate(PROMPTS[0], PARAMS[0])
        tokens, layers, top_k = 41 + 29, 2, 3
        assert llm._engine.stats.rank_tokens == [tokens * layers * top_k]


@pytest.mark.parametrize("prefix_caching", [False, True])
def test_a_preempted_sequence_resumes_with_the_same_tokens(tiny_moe, alone, prefix_caching):
    with engine(tiny_moe, num_gpu_blocks_override=9, enable_prefix_caching=prefix_caching) as llm:
        assert tokens_of(llm.generate(PROMPTS, PARAMS)) == alone
        assert llm._engine.stats.preemptions > 0
