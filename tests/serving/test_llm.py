"""The Python API, against a scripted engine."""

import asyncio
import json

import numpy as np
import pytest

from moeray import LLM, GenerationError, RequestError, SamplingParams, StartupError, StructuredOutputsParams
from tests.serving.samples import CHAT_TOOL, HELLO, calls_in
from tests.serving.scripted import eventually


@pytest.fixture
def llm(engine):
    with LLM(engine.folder) as llm:
        yield llm


def test_each_prompt_gets_its_own_params_and_its_results_in_order(llm, engine):
    prompts = ["Hello", {"prompt_token_ids": np.array([5, 6])}, {"prompt": " there"}]
    params = [SamplingParams(n=2), SamplingParams(max_tokens=1), SamplingParams(stop=" th")]
    results = llm.generate(prompts, params)
    assert [[(output.text, output.finish_reason) for output in result.outputs] for result in results] == [
        [("Hello there", "stop")] * 2,
        [("Hello", "length")],
        [("Hello", "stop")],
    ]
    assert [result.prompt for result in results] == ["Hello", None, " there"]
    assert [type(token) for token in engine.submits[2].prompt] == [int, int]


def test_a_batch_reaches_the_engine_as_one_message(llm, engine, monkeypatch):
    batches, send = [], engine.send
    monkeypatch.setattr(engine, "send", lambda orders: (batches.append(len(orders)), send(orders)))
    llm.generate(["Hello"] * 300)
    assert batches == [300]


def test_logprobs_name_the_chosen_token_and_the_likeliest(llm):
    [result] = llm.generate("Hello there", SamplingParams(logprobs=2, prompt_logprobs=0))
    output = result.outputs[0]
    chosen = output.logprobs[0][output.token_ids[0]]
    assert (chosen.logprob, chosen.rank, chosen.decoded_token, len(output.logprobs[0])) == (-0.5, 1, "Hello", 2)
    assert output.cumulative_logprob == -1.5
    assert [at and list(at) for at in result.prompt_logprobs] == [None, result.prompt_token_ids[1:]]


def test_with_no_tokenizer_ids_go_in_and_come_out(engine, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": engine.script[1]}))
    with LLM(tmp_path, skip_tokenizer_init=True) as llm:
        output = llm.generate({"prompt_token_ids": [1]})[0].outputs[0]
        assert (output.token_ids, output.text, output.finish_reason) == (engine.script, "", "stop")
        with pytest.raises(RequestError, match="skip_tokenizer_init"):
            llm.generate("Hello")


def test_chat_sets_reasoning_and_calls_apart(llm, engine):
    engine.say("<think>hmm</think>" + calls_in("qwen", "Paris"))
    _, result = llm.chat([HELLO, HELLO], tools=[CHAT_TOOL])
    output = result.outputs[0]
    assert (output.reasoning, output.text, output.finish_reason) == ("hmm", "", "tool_calls")
    assert output.tool_calls[0]["function"] == {"name": "get_weather", "arguments": '{"city": "Paris"}'}


def test_a_stream_adds_up_to_its_last_output_and_closing_it_cancels(llm, engine):
    pieces = list(llm.stream(HELLO))
    assert "".join(piece.text for piece in pieces) == pieces[-1].output.text == "Hello there"
    engine.say("Hello", then="hang")
    stream = llm.stream("Hello")
    assert next(stream).text == "Hello" and engine.live
    stream.close()
    eventually(lambda: not engine.live)


def test_it_works_inside_a_running_event_loop(llm):
    async def both():
        return llm.generate("a")[0], await asyncio.wrap_future(llm.submit("a"))

    assert [result.outputs[0].text for result in asyncio.run(both())] == ["Hello there"] * 2


def test_one_bad_prompt_is_named_and_none_runs(llm, engine):
    with pytest.raises(RequestError, match="at index 1: prompt has no tokens"):
        llm.generate(["Hello", ""])
    assert not engine.submits


def test_an_engine_failure_is_raised_and_the_next_call_works(llm, engine):
    engine.say("Hello", then="error")
    for call in (lambda: llm.generate(["a", "b"]), lambda: list(llm.stream("a"))):
        with pytest.raises(GenerationError, match="a worker died"):
            call()
    engine.reset()
    assert llm.generate("a")[0].outputs[0].text == "Hello there"


def test_closing_fails_what_still_waits_and_what_comes_later(llm, engine):
    engine.say([], then="hang")
    waiting = llm.submit("a")
    eventually(lambda: engine.live)
    llm.close()
    with pytest.raises(GenerationError, match="closed"):
        waiting.result()
    with pytest.raises(RuntimeError, match="closed"):
        llm.generate("a")


@pytest.mark.parametrize("options", [{"max_len": 1}, {"dtype": "int3"}, {"tool_call_parser": "other"}])
def test_a_bad_option_is_refused_by_name(engine, options):
    with pytest.raises(StartupError, match=next(iter(options)).replace("_", ".")):
        LLM(engine.folder, **options)


@pytest.mark.parametrize(
    "fields",
    [
        *({"temperature": float("nan")}, {"n": 1.5}, {"top_p": "1"}, {"min_tokens": 17}, {"n": None}),
        *(
            {"stop": 2},
            {"stop_token_ids": 2},
            {"logit_bias": [1]},
            {"logit_bias": {5: None}},
            {"structured_outputs": {"choice": ["a"]}},
        ),
    ],
)
def test_sampling_params_refuse_a_bad_value_when_made(fields):
    with pytest.raises(RequestError, match=next(iter(fields))):
        SamplingParams(**fields)


def test_other_collections_serve_as_lists(llm, engine):
    params = {"a": SamplingParams(structured_outputs=StructuredOutputsParams(choice={"yes"}), stop_token_ids={7})}
    llm.generate(params.keys(), params.values())
    assert '"yes"' in engine.sampling.grammar and 7 in engine.sampling.stop_token_ids


def test_an_argument_of_the_wrong_kind_is_refused_by_name(llm):
    calls = {
        "choice": lambda: StructuredOutputsParams(choice="yes"),
        "sampling_params": lambda: llm.generate("a", {"max_tokens": 2}),
        "prompt": lambda: llm.generate(None),
        "messages": lambda: llm.chat(HELLO[0]),
        "text": lambda: llm.tokenize(["a"]),
        "token_ids": lambda: llm.detokenize([10**6]),
    }
    for name, call in calls.items():
        with pytest.raises(RequestError) as refusal:
            call()
        assert refusal.value.param == name
