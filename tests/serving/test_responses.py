"""The Responses API through OpenAI's client, against a scripted engine."""

import asyncio
import re

import openai
import pytest

from moeray.serving.response_store import MemoryStore
from tests.serving.samples import CUSTOM_TOOL, RESPONSES_TOOL, calls_in, events_of

EVERYTHING = "<think>hmm</think>Looking.\n" + calls_in("qwen", "Paris", "Rome")


def create(server, **fields):
    return server.openai.responses.create(**{"model": "m", "input": "Hello"} | fields)


def test_the_stream_helper_builds_the_response_that_is_stored(server):
    server.engine.say(EVERYTHING)
    with server.openai.responses.stream(model="m", input="Hello", tools=[RESPONSES_TOOL]) as stream:
        final = stream.get_final_response()
    assert [item.type for item in final.output] == ["reasoning", "message", "function_call", "function_call"]
    assert (final.output[0].content[0].text, final.output_text) == ("hmm", "Looking.")
    assert final.output[3].arguments == '{"city": "Rome"}'
    stored = server.openai.responses.retrieve(final.id)
    assert [item.id for item in stored.output] == [item.id for item in final.output]


@pytest.mark.parametrize("per_step", [1, 7, 1000])
def test_ids_and_items_are_the_same_in_every_event_and_in_the_final_object(server, per_step):
    server.engine.say(EVERYTHING, per_step)
    body = {"input": "Hello", "tools": [RESPONSES_TOOL], "stream": True, "top_logprobs": 1}
    events = events_of(server.http.post("/v1/responses", json=body))
    output = events[-1]["response"]["output"]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert len({event["response"]["id"] for event in events if "response" in event}) == 1
    assert len({item["id"] for item in output}) == 4
    for place, item in enumerate(output):
        added, *middle, done = [event for event in events if event.get("output_index") == place]
        assert (added["type"], done["item"]) == ("response.output_item.added", item)
        assert (added["item"]["id"], added["item"].get("call_id")) == (item["id"], item.get("call_id"))
        assert {event["item_id"] for event in middle} == {item["id"]}
        text = item["arguments"] if item["type"] == "function_call" else item["content"][0]["text"]
        assert "".join(event.get("delta", "") for event in middle) == text
    streamed = [entry for event in events if event["type"].endswith("output_text.delta") for entry in event["logprobs"]]
    assert streamed == output[1]["content"][0]["logprobs"] != []


def test_a_previous_response_brings_its_conversation_but_not_its_instructions(server):
    server.engine.say(EVERYTHING)
    first = create(server, instructions="old rule", tools=[RESPONSES_TOOL])
    result = {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "sunny"}
    create(server, previous_response_id=first.id, input=[result], tools=[RESPONSES_TOOL])
    by_id = server.engine.prompt
    create(server, input=[{"role": "user", "content": "Hello"}, *first.output, result], tools=[RESPONSES_TOOL])
    assert by_id == server.engine.prompt
    assert "<think>hmm</think>Looking.<tool_call>" in by_id and "tool: sunny" in by_id and "old rule" not in by_id


def test_a_deleted_or_unstored_response_is_not_found(server):
    deleted, unstored = create(server), create(server, store=False)
    server.openai.responses.delete(deleted.id)
    for id in (deleted.id, unstored.id):
        for call in (server.openai.responses.retrieve, server.openai.responses.delete):
            with pytest.raises(openai.NotFoundError):
                call(id)
        with pytest.raises(openai.NotFoundError, match="previous_response_id"):
            create(server, previous_response_id=id)


def test_a_response_cut_short_is_incomplete(server):
    *_, last = create(server, max_output_tokens=1, stream=True)
    assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    assert last.response.output[0].status == "incomplete"


def test_a_function_in_a_namespace_is_called_by_both_names(server):
    server.engine.say(calls_in("qwen", "Paris").replace("get_weather", "sky__get_weather"))
    tools = [{"type": "namespace", "name": "sky", "description": "The sky.", "tools": [RESPONSES_TOOL]}]
    call = create(server, tools=tools).output[0]
    assert (call.namespace, call.name) == ("sky", "get_weather")
    assert "sky__get_weather" in server.engine.prompt


@pytest.mark.parametrize(
    ("choice", "named"),
    [
        ({"type": "custom", "name": "patch"}, "patch"),
        ({"type": "allowed_tools", "mode": "required", "tools": [{"type": "custom", "name": "patch"}]}, "patch"),
        ({"type": "function", "name": "now"}, "sky__now"),
        ({"type": "function", "name": "get_weather", "namespace": "sea"}, "sea__get_weather"),
        ({"type": "function", "name": "get_weather"}, None),
    ],
)
def test_tool_choice_names_a_custom_tool_or_one_in_a_namespace(server, choice, named):
    members = {"sky": [RESPONSES_TOOL, RESPONSES_TOOL | {"name": "now"}], "sea": [RESPONSES_TOOL]}
    tools = [CUSTOM_TOOL, *({"type": "namespace", "name": name, "tools": own} for name, own in members.items())]
    if named is None:
        with pytest.raises(openai.BadRequestError, match="give its namespace"):
            create(server, tools=tools, tool_choice=choice)
    else:
        create(server, tools=tools, tool_choice=choice)
        assert re.findall(r'name\\": \\"(\w+)', server.engine.sampling.grammar) == [named]


def test_web_search_beside_an_agents_own_tools_is_left_out_and_the_response_and_the_log_say_so(server, caplog):
    response = create(server, tools=[RESPONSES_TOOL, {"type": "web_search"}], truncation="auto")
    assert ([tool.type for tool in response.tools], response.truncation) == (["function"], "disabled")
    assert "web_search" not in server.engine.prompt
    assert response.warnings == ["the tool web_search is not supported, and the model was not offered it"]
    assert create(server, tools=[RESPONSES_TOOL, {"type": "web_search"}]).warnings == response.warnings
    assert caplog.text.count(response.warnings[0]) == 1
    assert not hasattr(create(server, tools=[RESPONSES_TOOL]), "warnings")


def test_a_custom_tool_is_called_with_free_text_that_can_be_sent_back(server):
    written = '{"name": "patch", "arguments": {"input": "a\\nb"}}'
    server.engine.say(f"<tool_call>{written}</tool_call>" + calls_in("qwen", "Paris"))
    with server.openai.responses.stream(model="m", input="Hello", tools=[CUSTOM_TOOL, RESPONSES_TOOL]) as stream:
        deltas = [(event.output_index, event.delta) for event in stream if event.type.endswith(".delta")]
        call, other = stream.get_final_response().output
    assert (call.type, call.input, other.type) == ("custom_tool_call", "a\nb", "function_call")
    assert deltas[0] == (0, "a\nb") and "".join(delta for _, delta in deltas[1:]) == other.arguments
    assert "a.b" in server.engine.prompt

    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "done"}
    create(server, input=[{"role": "user", "content": "Hello"}, call, result], tools=[CUSTOM_TOOL])
    assert written in server.engine.prompt and "tool: done" in server.engine.prompt


def test_a_reference_stands_for_a_stored_output_item(server):
    server.engine.say(EVERYTHING)
    output = create(server, tools=[RESPONSES_TOOL]).output
    references = [{"type": "item_reference", "id": item.id} for item in output]
    for items in (output, references):
        create(server, input=[*items, {"role": "user", "content": "Go on"}])
    assert server.engine.submits[-1].prompt == server.engine.submits[-2].prompt
    with pytest.raises(openai.BadRequestError, match="twice"):
        create(server, input=references * 2)
    with pytest.raises(openai.NotFoundError, match=r"input\[0\].id"):
        create(server, input=[{"type": "item_reference", "id": "msg_unknown"}])


def test_the_store_forgets_the_least_recently_used_by_count_and_by_size():
    async def kept(store):
        for id in "abc":
            await store.put(id, b"1234")
            await store.get("a")
        return [id for id in "abc" if await store.get(id)]

    assert asyncio.run(kept(MemoryStore(max_records=2))) == ["a", "c"]
    assert asyncio.run(kept(MemoryStore(max_bytes=9))) == ["a", "c"]
