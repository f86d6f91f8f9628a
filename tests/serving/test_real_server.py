"""The official clients against `moeray serve` with Granite. What needs exact tokens is tested on a scripted engine."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from pydantic import BaseModel, Field

from tests.servers import GRANITE, Server
from tests.serving.samples import ANTHROPIC_TOOL, CHAT_TOOL, FUNCTION, RESPONSES_TOOL
from tests.serving.scripted import Clients

WEATHER = [{"role": "user", "content": "What is the weather in Paris?"}]
REPORT = '{"city": "Paris", "celsius": 23}'
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def granite():
    flags = ("--served-model-name", "m", "--max-model-len", "1024", "--max-num-batched-tokens", "256")
    with Server(GRANITE, *flags) as server:
        yield Clients(server.url)


def complete(granite, prompt="The capital of France is", **fields):
    body = {"prompt": prompt, "max_tokens": 4, "temperature": 0, "return_token_ids": True} | fields
    return granite.http.post("/v1/completions", json=body).raise_for_status().json()


def test_a_two_turn_tool_call_on_chat(granite):
    fields = {"model": "m", "tools": [CHAT_TOOL], "temperature": 0, "max_tokens": 40}
    asking = granite.openai.chat.completions.create(messages=WEATHER, **fields).choices[0]
    [call] = asking.message.tool_calls
    assert (asking.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Paris"}
    messages = [*WEATHER, asking.message, {"role": "tool", "tool_call_id": call.id, "content": REPORT}]
    chunks = granite.openai.chat.completions.create(messages=messages, stream=True, **fields)
    assert "23" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


@pytest.mark.slow
def test_a_two_turn_tool_call_on_responses(granite):
    fields = {"model": "m", "tools": [RESPONSES_TOOL | {"strict": True}], "temperature": 0, "max_output_tokens": 40}
    with granite.openai.responses.stream(input=WEATHER, tool_choice="required", **fields) as stream:
        asking = stream.get_final_response()
    [call] = asking.output
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Paris"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": REPORT}
    answer = granite.openai.responses.create(previous_response_id=asking.id, input=[result], **fields)
    assert "23" in answer.output_text and answer.usage.input_tokens_details.cached_tokens > 0
    assert granite.openai.responses.retrieve(answer.id).output_text == answer.output_text


@pytest.mark.slow
def test_a_two_turn_tool_call_on_messages(granite):
    fields = {"model": "m", "tools": [ANTHROPIC_TOOL], "max_tokens": 40, "extra_body": {"temperature": 0}}
    named = {"type": "tool", "name": "get_weather"}
    with granite.anthropic.messages.stream(messages=WEATHER, tool_choice=named, **fields) as stream:
        asking = stream.get_final_message()
    [call] = asking.content
    assert (asking.stop_reason, call.name, call.input) == ("tool_use", "get_weather", {"city": "Paris"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": REPORT}
    messages = [*WEATHER, {"role": "assistant", "content": asking.content}, {"role": "user", "content": [result]}]
    assert "23" in granite.anthropic.messages.create(messages=messages, **fields).content[0].text


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
def test_a_model_that_may_choose_calls_a_tool_in_two_turns(granite, strict):
    def ask(messages):
        fields = {"model": "m", "messages": messages, "temperature": 0, "max_tokens": 40}
        tools = [{"type": "function", "function": FUNCTION | {"strict": strict}}]
        return granite.openai.chat.completions.create(tools=tools, **fields).choices[0].message

    first = ask(WEATHER)
    result = {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": REPORT}
    answer = {"role": "assistant", "content": "It is 23 degrees in Paris."}
    second = ask([*WEATHER, first, result, answer, {"role": "user", "content": "Now get the weather in Rome."}])
    arguments = [call.function.arguments for call in first.tool_calls + second.tool_calls]
    assert arguments == ['{"city": "Paris"}', '{"city": "Rome"}']


def test_each_clients_parse_helper_gets_its_model(granite):
    class Person(BaseModel):
        name: str
        age: int = Field(ge=0, le=150)

    fields = {"model": "m", "extra_body": {"temperature": 0}}
    messages = [{"role": "user", "content": "Ada is 36. Give her name and age as JSON."}]
    with ThreadPoolExecutor() as pool:
        chat = pool.submit(granite.openai.chat.completions.parse, messages=messages, response_format=Person, **fields)
        response = pool.submit(granite.openai.responses.parse, input=messages, text_format=Person, **fields)
        message = granite.anthropic.messages.parse(messages=messages, output_format=Person, max_tokens=40, **fields)
    parsed = [chat.result().choices[0].message.parsed, response.result().output_parsed, message.parsed_output]
    assert parsed == [Person(name="Ada", age=36)] * 3


@pytest.mark.slow
def test_a_regex_and_choices_hold_for_every_sampled_choice(granite):
    for shape, pattern in (({"regex": r"\d{2}-[a-c]"}, r"\d{2}-[a-c]"), ({"choice": ["Rome", "Oslo"]}, "Rome|Oslo")):
        choices = complete(granite, structured_outputs=shape, temperature=2, n=4, max_tokens=9)["choices"]
        assert all(re.fullmatch(pattern, choice["text"]) and choice["finish_reason"] == "stop" for choice in choices)


def test_the_stream_helper_adds_up_to_the_whole_reply(granite):
    fields = {"model": "m", "messages": WEATHER, "n": 2, "seed": 5, "max_tokens": 5, "logprobs": True}
    whole = granite.openai.chat.completions.create(**fields)
    uncached = {"cache_salt": "another"}  # a prefix hit changes the rounding, which can tip a draw
    with granite.openai.chat.completions.stream(**fields, extra_body=uncached) as stream:
        snapshot = stream.until_done().current_completion_snapshot
    for ours, theirs in zip(whole.choices, snapshot.choices, strict=True):
        assert ours.message.content == theirs.message.content == "".join(at.token for at in theirs.logprobs.content)


def test_a_stop_string_of_several_tokens_ends_the_count(granite):
    choice = complete(granite, "Count: 0, 1,", stop=["3, 4"], max_tokens=20)["choices"][0]
    assert (choice["text"], choice["finish_reason"]) == (" 2, ", "stop")


def test_echo_scores_a_prompt_as_generation_did(granite):
    made = complete(granite, logprobs=0)["choices"][0]
    scored = complete(granite, made["prompt_token_ids"] + made["token_ids"], echo=True, logprobs=1, max_tokens=0)
    echoed = scored["choices"][0]["logprobs"]["token_logprobs"][-4:]
    assert "Paris" in made["text"] and echoed == pytest.approx(made["logprobs"]["token_logprobs"], abs=0.15)


def test_bias_min_tokens_and_ignore_eos_decide_the_end(granite):
    def length(**fields):
        return complete(granite, logit_bias={"0": 100}, **fields)["usage"]["completion_tokens"]

    assert (length(), length(min_tokens=2), length(ignore_eos=True)) == (1, 3, 4)


def test_a_temperature_near_zero_is_nearly_greedy(granite):
    assert "Paris" in complete(granite, temperature=0.0001, logprobs=1)["choices"][0]["text"]


@pytest.mark.parametrize(("name", "words"), [("openai_tools.py", "23"), ("anthropic_stream.py", "Paris")])
@pytest.mark.slow
def test_the_client_examples_run(granite, name, words):
    assert words in subprocess.check_output([sys.executable, EXAMPLES / name, granite.url], text=True)
