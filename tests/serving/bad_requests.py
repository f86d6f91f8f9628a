"""Generates requests that are nearly right: a full one, with a few values anywhere in it replaced by odd ones."""

import copy

from hypothesis import strategies

from tests.serving.samples import ANTHROPIC_TOOL, CHAT_TOOL, CITY, CUSTOM_TOOL, RESPONSES_TOOL

SAMPLING = {
    "stream": True,
    "seed": 1,
    "temperature": 0.7,
    "top_k": 5,
    "top_p": 0.9,
    "min_p": 0.1,
    "presence_penalty": 0.1,
    "frequency_penalty": 0.1,
    "repetition_penalty": 1.1,
    "logit_bias": {"5": 1},
    "min_tokens": 0,
    "stop": ["x"],
    "stop_token_ids": [7],
    "thinking_token_budget": 2,
    "priority": 0,
    "cache_salt": "a",
}
TEXT = [{"type": "text", "text": "Hi"}]
CALL = {"id": "c", "type": "function", "function": {"name": "get_weather", "arguments": "{}"}}
CHAT = {
    "messages": [
        {"role": "user", "content": TEXT},
        {"role": "assistant", "content": "a", "reasoning_content": "b", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c", "content": "d"},
    ],
    "tools": [CHAT_TOOL],
    "tool_choice": {"type": "function", "function": {"name": "get_weather"}},
    "chat_template_kwargs": {"enable_thinking": True},
    "continue_final_message": False,
}
MESSAGES = {
    "system": TEXT,
    "messages": [
        {"role": "user", "content": "Hi"},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "a"},
                {"type": "tool_use", "id": "c", "name": "f", "input": {}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": TEXT}]},
    ],
    "tools": [ANTHROPIC_TOOL],
    "tool_choice": {"type": "tool", "name": "get_weather"},
    "thinking": {"type": "enabled", "budget_tokens": 2},
}
RESPONSES = {
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "reasoning", "summary": [{"text": "a"}]},
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "d"},
        {"type": "custom_tool_call", "call_id": "e", "name": "g", "input": "h"},
    ],
    "tools": [RESPONSES_TOOL, {"type": "namespace", "name": "n", "tools": [RESPONSES_TOOL, CUSTOM_TOOL]}],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "get_weather"}]},
    "text": {"format": {"type": "json_schema", "schema": CITY}},
    "previous_response_id": None,
    "top_logprobs": 1,
}
COMPLETION = {"prompt": [[1, 2], "a"], "echo": True, "logprobs": 1, "prompt_logprobs": 1, "max_tokens": 2}
REQUESTS = [
    ("/v1/chat/completions", SAMPLING | CHAT | {"max_tokens": 2, "logprobs": True, "top_logprobs": 2}),
    ("/v1/completions", SAMPLING | COMPLETION | {"n": 2, "stream_options": {"include_usage": True}}),
    ("/v1/completions", SAMPLING | COMPLETION | {"structured_outputs": {"regex": "a+"}}),
    ("/v1/completions", {"model": None, "prompt": "a", "max_tokens": 2, "guided_choice": ["a", "b"]}),
    ("/v1/responses", SAMPLING | RESPONSES | {"max_output_tokens": 2}),
    ("/v1/messages", SAMPLING | MESSAGES | {"max_tokens": 2}),
    ("/v1/messages/count_tokens", MESSAGES),
    ("/tokenize", CHAT | {"return_token_strs": True}),
    ("/detokenize", {"tokens": [1, 2]}),
]
ODD = [None, True, 0, 1, -1, 2, 20, 2**31, 2**63 - 1, 2**64, -(2**63), 1e-40, 1e-4, 0.5, 100, 1e308, "", " ", "\0"]
ODD += ["a/b\n\\", "\ud800", "🦜", "function", "system", "<think>", [], [[]], [None], [{}], [""], {}, {"type": []}]
ODD += ["nan", "null", "5"]


def places(value, path=()):
    members = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [place for key, member in members for place in [(*path, key), *places(member, (*path, key))]]


@strategies.composite
def bad_requests(draw, keep=()):
    """(route, body). The fields in `keep` are left as they are."""
    random = draw(strategies.randoms(use_true_random=True))
    route, body = copy.deepcopy(random.choice(REQUESTS))
    for _ in range(random.choice([1, 1, 2, 3])):
        *path, last = random.choice([place for place in places(body) if place[0] not in keep])
        parent = body
        for key in path:
            parent = parent[key]
        parent[last] = copy.deepcopy(random.choice(ODD))
    return route, body
