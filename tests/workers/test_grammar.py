"""Grammars and thinking budgets, on the real engine with a tiny model whose own choices are noise."""

import json
import re
import threading
from concurrent.futures import wait

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

from moeray import LLM, SamplingParams, StructuredOutputsParams
from moeray.config import EngineConfig
from moeray.messages import GRAMMAR_COMPILED, GRAMMAR_FAILED, GRAMMAR_PENDING, Admission, Sampling, Thinking
from moeray.workers.sampling.grammar import Grammars
from moeray.workers.sampling.rules import Draws
from moeray.workers.sampling.thinking_budget import ThinkingBudget
from tests.serving.samples import CHAT_TOOL, CITY, HELLO
from tests.serving.scripted import END, VOCABULARY

DIGITS = StructuredOutputsParams(regex=r"\d{40}(é|🦜)")


@pytest.fixture(scope="module")
def token(chat_moe):
    return Tokenizer.from_file(str(chat_moe / "tokenizer.json")).token_to_id


@pytest.fixture(scope="module")
def llm(chat_moe):
    with LLM(chat_moe, dtype="float32", block_size=16, num_gpu_blocks_override=24, max_model_len=384) as llm:
        yield llm


def test_every_sampled_reply_fits_its_schema(llm):
    params = SamplingParams(n=4, seed=1, max_tokens=200, structured_outputs=StructuredOutputsParams(json=CITY))
    for output in llm.generate("a", params)[0].outputs:
        assert output.finish_reason == "stop" and list(json.loads(output.text)) == ["city"]


def test_constrained_and_free_sequences_keep_their_tokens_through_preemption(llm):
    each = [
        SamplingParams(seed=seed, max_tokens=48, structured_outputs=DIGITS if seed % 2 else None) for seed in range(12)
    ]
    before = llm._engine.stats.preemptions
    together = [result.outputs[0] for result in llm.generate(["Hello"] * 12, each)]
    assert llm._engine.stats.preemptions > before
    assert all(re.fullmatch(DIGITS.regex, output.text) for output in together[1::2])
    for params, output in list(zip(each, together, strict=True))[-2:]:
        assert llm.generate("Hello", params)[0].outputs[0].token_ids == output.token_ids


@pytest.mark.parametrize("opened", [False, True])
@pytest.mark.parametrize("budget", [0, 5])
def test_reasoning_is_free_until_its_budget_and_the_grammar_follows_it(llm, token, opened, budget):
    bias = {token("</think>"): -100, token(END): 50} | ({} if opened else {token("<think>"): 100})
    shape = StructuredOutputsParams(choice=["yes", "no"])
    params = SamplingParams(seed=2, logit_bias=bias, thinking_token_budget=budget, structured_outputs=shape)
    output = llm.chat(HELLO, params, chat_template_kwargs={"open_thinking": opened})[0].outputs[0]
    assert output.token_ids.index(token("</think>")) == budget + (not opened)
    assert output.text in ("yes", "no") and output.finish_reason == "stop"


def test_a_budget_leaves_alone_a_reply_that_does_not_think(llm, token):
    params = SamplingParams(max_tokens=6, logit_bias={token("a"): 100}, thinking_token_budget=2)
    assert llm.chat(HELLO, params)[0].outputs[0].text == "aaaaaa"


def test_a_sequence_that_resumes_past_its_budget_draws_as_if_it_had_not_stopped():
    tokens, sampling = [5, 5, 5, 1, 5], Sampling(max_tokens=9, thinking=Thinking(1, 2, opened=False, budget=1))

    def last_logits(known):
        (rule := ThinkingBudget()).admit(Admission(0, tokens[:known], 1, 0, sampling))
        for length in range(known, len(tokens) + 1):
            arrays = np.array([[0], [length], [1]])
            rule.apply(logits := torch.zeros(1, 8), Draws(*arrays, None, {0: tokens[:length]}.get, {}))
        return logits

    assert torch.equal(last_logits(1), last_logits(5))


def test_a_required_call_is_made_by_a_model_that_knows_no_tools(llm):
    tool = {"function": {"name": "f", "parameters": CHAT_TOOL["function"]["parameters"]}}
    fields = {"tools": [tool], "tool_choice": "required", "parallel_tool_calls": False, "reasoning_effort": "none"}
    output = llm.chat(HELLO, SamplingParams(seed=3, max_tokens=None), **fields)[0].outputs[0]
    [call] = output.tool_calls
    assert output.finish_reason == "tool_calls" and list(json.loads(call["function"]["arguments"])) == ["city"]


@pytest.mark.parametrize("text", ["a<think>b", f"a{END}b"])
def test_a_grammar_may_spell_an_added_token(llm, text):
    params = SamplingParams(max_tokens=30, structured_outputs=StructuredOutputsParams(choice=[text]))
    assert llm.generate("a", params)[0].outputs[0].text == text


def test_a_grammar_that_is_slow_to_compile_runs_too(llm):
    words = [f"word {number * 7919}" for number in range(3000)]
    params = SamplingParams(max_tokens=30, structured_outputs=StructuredOutputsParams(choice=words))
    assert llm.generate("a", params)[0].outputs[0].text in words


def step(rule, histories):
    """The tokens that each row may draw after its history, and the rows that failed."""
    logits, errors = torch.zeros(len(histories), VOCABULARY), {}
    rows = np.arange(len(histories))
    rule.apply(logits, Draws(rows, None, None, None, histories.__getitem__, errors))
    return [set(row.isfinite().nonzero().flatten().tolist()) for row in logits], errors


def admit(rule, row, grammar, **fields):
    rule.admit(Admission(row, [9], 1, 0, Sampling(max_tokens=9, grammar=grammar, stop_token_ids=[7], **fields)))


def test_a_grammar_fails_only_its_own_row_and_resumes_from_any_output(chat_moe, token):
    rule, (x, y, z) = Grammars(EngineConfig(model=str(chat_moe))), map(token, "xyz")
    thinking = Thinking(token("<think>"), token("</think>"), opened=False, gap=z)
    for row, grammar in enumerate(["start: (", 'start: "xy"', 'start: "xy"', 'start: "xy"', None]):
        admit(rule, row, grammar)
    for row in (5, 6, 7):
        admit(rule, row, 'start: "xy"', thinking=thinking)
    thought = [9, thinking.start, y, thinking.end]
    allowed, errors = step(rule, [[9], [9, z], [9, x], [9, x, y], [9], [9], thought, [*thought, z]])
    assert sorted(errors) == [0, 1] and all(error.startswith(GRAMMAR_FAILED) for error in errors.values())
    assert allowed[2:] == [{y}, {7}, set(range(VOCABULARY)), {x, thinking.start}, {x, z}, {x}]


def test_a_sequence_keeps_its_place_when_it_moves_to_its_own_copy_of_the_grammar(chat_moe, token):
    rule, letters = Grammars(EngineConfig(model=str(chat_moe))), [token(letter) for letter in "wxyz"]
    for row in range(2):
        admit(rule, row, 'start: "wxyz"')
    for length, expected in enumerate(letters):
        assert step(rule, [[9, *letters[:length]]] * 2) == ([{expected}] * 2, {})
        wait(rule.rows[1].lanes.values())
    assert rule.rows[0].compiled is not rule.rows[1].compiled


def test_a_probe_never_waits_for_its_grammar(chat_moe):
    rule, release = Grammars(EngineConfig(model=str(chat_moe))), threading.Event()
    compile = rule.compiler.compile
    rule.compiler.compile = lambda grammar: release.wait() and compile(grammar)
    admit(rule, 0, 'start: "x"', compile_only=True)
    pending = step(rule, [[9]])[1]
    release.set()
    rule.rows[0].compiled.result()
    admit(rule, 0, 'start: "x"', compile_only=True)
    assert (pending, step(rule, [[9]])[1]) == ({0: GRAMMAR_PENDING}, {0: GRAMMAR_COMPILED})
