"""Requests that several tests send."""

import json

HELLO = [{"role": "user", "content": "Hello"}]
CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 30}}, "required": ["city"]}
CITY["additionalProperties"] = False
FUNCTION = {"name": "get_weather", "description": "Get the current weather in a city.", "parameters": CITY}
CHAT_TOOL = {"type": "function", "function": FUNCTION}
RESPONSES_TOOL = {"type": "function", **FUNCTION}
CUSTOM_TOOL = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": "a.b"}}
ANTHROPIC_TOOL = {"name": "get_weather", "description": FUNCTION["description"], "input_schema": CITY}

# The least that each generating route takes.
BODIES = {
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/completions": {"prompt": "Hello"},
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"messages": HELLO, "max_tokens": 64},
}


def calls_in(family, *cities):
    """Calls of the weather tool, as a model of `family` writes them."""
    key = "parameters" if family == "llama" else "arguments"
    calls = [json.dumps({"name": "get_weather", key: {"city": city}}, ensure_ascii=False) for city in cities]
    return {
        "qwen": "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls),
        "granite": f"<|tool_call|>[{', '.join(calls)}]",
        "llama": "; ".join(calls),
        "qwen3_xml": "\n".join(
            f"<tool_call>\n<function=get_weather>\n<parameter=city>\n{city}\n</parameter>\n</function>\n</tool_call>"
            for city in cities
        ),
    }[family]


def events_of(response):
    assert response.status_code == 200, response.text
    lines = response.content.split(b"\n")
    return [json.loads(line[6:]) for line in lines if line.startswith(b"data: ") and line != b"data: [DONE]"]
