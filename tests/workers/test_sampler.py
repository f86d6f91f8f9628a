import pytest
import torch
import transformers

from moeray.config import EngineConfig
from moeray.messages import Admission, PageGrant, Sampling, Step
from tests.workers.steps import logits_by_transformers, start

PROMPT = [5, 9, 9, 40, 41, 5, 77]


@pytest.fixture(scope="module")
def runner(tiny_moe):
    return start(EngineConfig(model=str(tiny_moe), dtype="float32", max_num_seqs=4, num_gpu_blocks_override=8))


def generate(runner, count=12, **fields):
    """Beside a plain sequence, with every step launched before any is read."""
    admissions = [
        Admission(3, [1, 2], 2, 0, Sampling(max_tokens=count)),
        Admission(1, PROMPT, len(PROMPT), 0, Sampling(max_tokens=count, **fields)),
    ]
    steps = [Step([3, 1], [2, 3], admissions, [PageGrant(3, 0, [0]), PageGrant(1, 0, [1])]), Step([3, 1], [1, 4])]
    results = [
        pending.result() for pending in [runner.launch(step) for step in steps + [Step([3, 1], [1, 1])] * (count - 1)]
    ]
    return [result.tokens[1] for result in results[1:]], results


def test_penalties_and_bias_follow_their_definitions(runner, tiny_moe):
    bias = {9: 6.0, 100: 5.5, 101: 5.0}
    output, _ = generate(
        runner, 24, presence_penalty=0.5, frequency_penalty=0.4, repetition_penalty=1.3, logit_bias=bias
    )
    logits = logits_by_transformers(tiny_moe, [PROMPT + output])[len(PROMPT) - 1 :]
    assert len(set(output)) < len(output), "no token was repeated, so the counts were never used"
    for index, token in enumerate(output):
        scores = transformers.RepetitionPenaltyLogitsProcessor(1.3)(
            torch.tensor([PROMPT + output[:index]]), logits[None, index]
        )[0]
        for seen in set(output[:index]):
            scores[seen] -= 0.5 + 0.4 * output[:index].count(seen)
        scores[list(bias)] += torch.tensor(list(bias.values()))
        assert token == scores.argmax()


def test_a_stop_token_is_banned_until_min_tokens(runner):
    output, _ = generate(runner, 5, logit_bias={7: 100}, stop_token_ids=[7], min_tokens=3)
    assert [token == 7 for token in output] == [False, False, False, True, True]


def test_logprobs_are_the_models_own(runner, tiny_moe):
    output, results = generate(runner, 3, temperature=0.5, logit_bias={7: 3}, logprobs=2, prompt_logprobs=1)
    expected = logits_by_transformers(tiny_moe, [PROMPT + output]).log_softmax(-1)
    entries = [entry for result in results for entry in result.prompt_logprobs.get(1, [])]
    entries += [result.logprobs[1] for result in results[1:]]
    for index, (entry, token) in enumerate(zip(entries, PROMPT[1:] + output, strict=True)):
        top = expected[index].topk(1 if index < len(PROMPT) - 1 else 2)
        assert entry.top_ids == top.indices.tolist()
        assert [entry.logprob, *entry.top_logprobs] == pytest.approx(
            [expected[index, token].item(), *top.values.tolist()], abs=1e-3
        )
    assert not any(3 in result.logprobs for result in results)


def test_a_draw_depends_on_the_seed_and_the_index(runner):
    keys = [(1, 0), (1, 0), (1, 1), (2, 0), (-(2**63), 0)]
    outputs = [tuple(generate(runner, temperature=1, seed=seed, index=index)[0]) for seed, index in keys]
    assert outputs[0] == outputs[1]
    assert len(set(outputs)) == 4


@pytest.mark.parametrize("fields", [{"temperature": 1e-40}, {"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1.0}])
def test_the_narrowest_settings_are_greedy(runner, fields):
    assert generate(runner, **{"temperature": 1.0} | fields)[0] == generate(runner)[0]
