"""However the model's text is cut into tokens, and the tokens into steps, the reply is the same."""

import random
import time

import pytest

from moeray.serving.parsing.markers import MarkerSearch
from tests.cases import slow_but
from tests.serving.samples import ANTHROPIC_TOOL, CHAT_TOOL, HELLO, RESPONSES_TOOL, calls_in, events_of

FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call|>", "<|python_tag|>", "<tool", "</t", "<"),
    *('{"name": "get_weather", ', '"arguments": ', '"parameters": ', '{"city": "Paris"}', '"{\\"a\\": 1}"', '"name"'),
    *("{", "}", "[", "]", ",", ";", ":", '"', "\\", " ", "\n", "\n\n", "Hello there", "🦜", "龘", "3, ", "4", "the"),
]
STOPS = ["3, 4", "there the", "ere t"]


def some_text(draws, family):
    pool = [*FRAGMENTS, *[calls_in(family, "Paris"), calls_in(family, "Oslo", "a}b")] * 4]
    opening = draws.choice(["", "", "<think>", "<think>\nthe\n</think>\n\n", calls_in(family, "Rome")])
    return opening + "".join(draws.choices(pool, k=draws.randrange(10)))


def recut(draws, tokenizer, text):
    """Another tokenisation of `text`. Special tokens stay whole, as their spelling is not the same thing."""
    tokens = []
    for token in tokenizer.encode(text).ids:
        piece = tokenizer.id_to_token(token)
        whole = piece.startswith("<|") or draws.random() < 0.4
        tokens += [token] if whole else [tokenizer.token_to_id(char) for char in piece]
    return tokens


def chat_whole(reply):
    choice = reply["choices"][0]
    message = choice["message"]
    calls = [[call["function"]["name"], call["function"]["arguments"]] for call in message.get("tool_calls", [])]
    return message.get("reasoning", ""), message["content"] or "", calls, choice["finish_reason"]


def chat_folded(events):
    deltas, calls = [event["choices"][0]["delta"] for event in events], {}
    for call in (call for delta in deltas for call in delta.get("tool_calls", [])):
        calls.setdefault(call["index"], [call["function"].get("name"), ""])[1] += call["function"]["arguments"]
    reasoning, text = ("".join(delta.get(key, "") for delta in deltas) for key in ("reasoning", "content"))
    return reasoning, text, list(calls.values()), events[-1]["choices"][0]["finish_reason"]


def responses_whole(reply):
    return [item["arguments"] if "arguments" in item else item["content"][0]["text"] for item in reply["output"]]


def responses_folded(events):
    count = sum(event["type"] == "response.output_item.added" for event in events)
    return ["".join(e.get("delta", "") for e in events if e.get("output_index") == place) for place in range(count)]


def messages_whole(reply):
    return [block.get("text") or block.get("thinking") or block["name"] for block in reply["content"]]


def messages_folded(events):
    blocks = {}
    for event in (event for event in events if "index" in event):
        piece = event.get("content_block") or event.get("delta", {})
        blocks[event["index"]] = blocks.get(event["index"], "") + "".join(
            piece.get(key, "") for key in ("text", "thinking", "name")
        )
    return list(blocks.values())


PROTOCOLS = [
    ("/v1/chat/completions", {"messages": HELLO, "tools": [CHAT_TOOL]}, chat_whole, chat_folded),
    ("/v1/responses", {"input": "a", "tools": [RESPONSES_TOOL]}, responses_whole, responses_folded),
    (
        "/v1/messages",
        {"messages": HELLO, "tools": [ANTHROPIC_TOOL], "max_tokens": 3000, "thinking": {"type": "adaptive"}},
        messages_whole,
        messages_folded,
    ),
    (
        "/v1/completions",
        {"prompt": "a", "max_tokens": 3000},
        lambda reply: reply["choices"][0]["text"],
        lambda events: "".join(event["choices"][0]["text"] for event in events),
    ),
]


@pytest.mark.parametrize("family", slow_but(["qwen", "granite", "llama"], "qwen"))
def test_streamed_and_whole_replies_agree_however_the_text_is_cut(server_of, family):
    server, draws = server_of(family), random.Random(family)
    for _ in range(200):
        text = some_text(draws, family)
        route, body, whole, folded = draws.choice(PROTOCOLS)
        body = body | {"stop": draws.choice([[], STOPS]), "parallel_tool_calls": draws.random() < 0.8}
        server.engine.say(text, per_step=10_000)
        expected = whole(server.http.post(route, json=body).json())
        server.engine.say(recut(draws, server.engine.tokenizer, text), per_step=draws.choice([1, 1, 2, 5]))
        response = server.http.post(route, json=body | {"stream": True})
        assert folded(events_of(response)) == expected, text
        assert "\N{REPLACEMENT CHARACTER}" not in response.text


def test_long_stop_strings_that_nearly_match_cost_little_for_each_token():
    search = MarkerSearch(["a" + chr(200 + number) * 1023 for number in range(63)] + ["a" * 1023 + "b"])
    assert search.feed("a" * 1023)[0] == ""
    began = time.thread_time()
    assert [search.feed("a")[0] for _ in range(100)] == ["a"] * 100
    assert time.thread_time() - began < 0.3  # a search of all that is held, for each string, takes ten times this
