"""Messages through Anthropic's client, against a scripted engine."""

import anthropic
import pytest

from tests.serving.samples import ANTHROPIC_TOOL, HELLO, calls_in, events_of

THINKING = {"type": "enabled", "budget_tokens": 1024}
EVERYTHING = "<think>hmm</think>Looking.\n" + calls_in("qwen", "Paris", "Rome")


def create(server, **fields):
    return server.anthropic.messages.create(**{"model": "m", "messages": HELLO, "max_tokens": 200} | fields)


def streamed(server, **fields):
    with server.anthropic.messages.stream(**{"model": "m", "messages": HELLO, "max_tokens": 200} | fields) as stream:
        return stream.get_final_message()


@pytest.mark.parametrize("ask", [create, streamed])
def test_thinking_text_and_calls_are_blocks_that_can_be_sent_back(server, ask):
    server.engine.say(EVERYTHING, cached=8)
    message = ask(server, tools=[ANTHROPIC_TOOL], thinking=THINKING)
    thinking, text, first, second = message.content
    assert (thinking.thinking, text.text, second.input) == ("hmm", "Looking.", {"city": "Rome"})
    assert thinking.signature and message.stop_reason == "tool_use"
    assert server.engine.sampling.thinking.budget == 1024
    assert message.usage.cache_read_input_tokens == 8
    assert message.usage.input_tokens == len(server.engine.submits[0].prompt) - 8

    results = [
        {"type": "tool_result", "tool_use_id": first.id, "content": [{"type": "text", "text": "sunny"}]},
        {"type": "tool_result", "tool_use_id": second.id, "content": "no such city", "is_error": True},
        {"type": "text", "text": "Thanks"},
    ]
    history = [*HELLO, {"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    create(server, messages=history, tools=[ANTHROPIC_TOOL])
    assert "<think>hmm</think>Looking.<tool_call>" in server.engine.prompt
    assert "tool: sunny<|end|><|role|>tool: Error: no such city<|end|><|role|>user: Thanks" in server.engine.prompt


def test_events_come_in_anthropics_order_each_under_its_name(server):
    server.engine.say(EVERYTHING, per_step=1000)
    body = {"messages": HELLO, "max_tokens": 200, "stream": True, "tools": [ANTHROPIC_TOOL], "thinking": THINKING}
    response = server.http.post("/v1/messages", json=body)
    kinds = [event["type"] for event in events_of(response)]
    start, delta, stop = (f"content_block_{name}" for name in ("start", "delta", "stop"))
    assert kinds == [
        "message_start",
        start,
        delta,
        delta,
        stop,
        *[start, delta, stop] * 3,
        "message_delta",
        "message_stop",
    ]
    assert [line[7:] for line in response.text.splitlines() if line.startswith("event: ")] == kinds


@pytest.mark.parametrize("ask", [create, streamed])
def test_a_stop_sequence_is_named(server, ask):
    message = ask(server, stop_sequences=["there"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("Hello ", "stop_sequence", "there")


@pytest.mark.parametrize("ask", [create, streamed])
def test_a_call_cut_short_keeps_its_complete_members(server, ask):
    script = server.engine.tokenizer.encode('<tool_call>{"name": "get_weather", "arguments": {"a": 1, "city": "Pa').ids
    server.engine.say(script)
    message = ask(server, tools=[ANTHROPIC_TOOL], max_tokens=len(script))
    assert (message.stop_reason, message.content[0].input) == ("max_tokens", {"a": 1})


def test_claude_codes_billing_line_is_left_out_and_its_system_turns_are_taken(server):
    for stamp in ("a1", "b2"):
        billing = {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2; cch={stamp};"}
        rule = {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}
        create(server, system=[billing, rule], messages=[*HELLO, {"role": "system", "content": "A reminder."}])
    first, second = server.engine.submits
    assert first.prompt == second.prompt
    assert server.engine.prompt.startswith("<|role|>system: Be brief.") and "A reminder." in server.engine.prompt


def test_thinking_is_off_unless_asked_for(server):
    create(server)
    assert server.engine.prompt.endswith("<think></think>")


def test_a_last_assistant_turn_is_continued(server):
    create(server, messages=[*HELLO, {"role": "assistant", "content": "The answer is"}])
    assert server.engine.prompt.endswith("assistant: The answer is")


def test_count_tokens_is_the_length_of_the_prompt(server):
    fields = {"model": "m", "messages": HELLO, "system": "Be brief.", "tools": [ANTHROPIC_TOOL]}
    assert server.anthropic.messages.count_tokens(**fields).input_tokens == create(server, **fields).usage.input_tokens


def test_errors_have_anthropics_shape(server):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        create(server, messages=[{"role": "user", "content": "x" * 5000}])
    assert refusal.value.body["type"] == "error"
    assert refusal.value.body["error"]["type"] == "invalid_request_error"
    assert refusal.value.body["error"]["message"].startswith("prompt is too long")


def test_both_lists_of_stop_strings_apply_and_the_client_finds_the_requests_id(server):
    fields = {"model": "m", "messages": HELLO, "max_tokens": 9, "stop_sequences": ["x"]}
    message = server.anthropic.messages.create(**fields, extra_body={"stop": " th"})
    assert (message.stop_sequence, message._request_id) == (" th", message.id)
