"""Reads a request to OpenAI's /v1/responses."""

import functools
from collections import defaultdict
from typing import Any, Literal, NamedTuple

import msgspec

from moeray.serving.errors import RequestError
from moeray.serving.generation.request import Chat, Message, Request, Tool, ToolCall
from moeray.serving.media.attachment import joined
from moeray.serving.protocols import fields, wire
from moeray.serving.protocols.content import content_of
from moeray.serving.protocols.openai_shapes import function_of, tool_choice_options
from moeray.serving.protocols.wire import Json

_REFUSED = (*fields.REFUSED_EVERYWHERE, "background", "context_management", "conversation", "moderation", "prompt")
NAMESPACE_JOIN = "__"  # the model knows a function of a namespace by both names, joined
FREE_TEXT = "input"  # the model knows a custom tool as a function with this one argument
_WEB_SEARCH = ("web_search", "web_search_preview")


class _MessageItem(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Any]


class _Words(msgspec.Struct):
    text: str


class _ReasoningItem(msgspec.Struct):
    content: list[_Words] = []
    summary: list[_Words] = []


class _CallItem(msgspec.Struct):
    call_id: str
    name: str
    arguments: str = ""
    input: str = ""  # in their place, for a custom tool
    namespace: str | None = None


class _CustomFormat(msgspec.Struct):
    definition: str = ""


class _CustomTool(msgspec.Struct):
    name: str
    description: str | None = None
    format: _CustomFormat = msgspec.field(default_factory=_CustomFormat)


class Function(NamedTuple):
    namespace: str | None
    tool: Tool
    is_custom: bool


class _Chosen(msgspec.Struct):
    name: str
    namespace: str | None = None


class _OutputItem(msgspec.Struct):
    call_id: str
    output: str | list[Any]


class _Namespace(msgspec.Struct):
    name: str
    tools: list[Json]


class _Text(msgspec.Struct):
    format: fields.ResponseFormat | None = None


class _Reasoning(msgspec.Struct):
    effort: fields.Effort | None = None


class ResponsesBody(fields.GenerationFields, kw_only=True):
    input: str | list[Any] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: fields.TokenCount | None = None
    tools: list[Json] = []
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    text: Json = {}
    reasoning: _Reasoning = msgspec.field(default_factory=_Reasoning)
    include: list[str] = []
    top_logprobs: fields.TopLogprobs = 0
    truncation: Literal["disabled", "auto"] = "disabled"  # either way, what does not fit is refused
    metadata: dict[str, str] = {}
    chat_template_kwargs: Json = {}

    @property
    def items(self) -> list[Any]:
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input

    def offered_tools(self) -> dict[int, Json]:
        """By place. Codex lists web search beside its own tools, and a reply that never searches is a right one."""
        own = {place: tool for place, tool in enumerate(self.tools) if tool.get("type") not in _WEB_SEARCH}
        return own or dict(enumerate(self.tools))

    def warnings(self) -> list[str]:
        offered = self.offered_tools()
        left_out = sorted({tool["type"] for place, tool in enumerate(self.tools) if place not in offered})
        return [f"the tool {kind} is not supported, and the model was not offered it" for kind in left_out]

    def functions(self) -> list[Function]:
        found: list[Function] = []
        for place, tool in self.offered_tools().items():
            at, space, members = f"tools[{place}]", None, [tool]
            if tool.get("type") == "namespace":
                space, members = msgspec.structs.astuple(wire.convert(tool, _Namespace, at))
            found += [_function(space, member, at) for member in members]
        return found


def _function(namespace: str | None, member: Json, at: str) -> Function:
    if member.get("type") != "custom":
        return Function(namespace, wire.convert(function_of(member, at), Tool, at), False)
    custom = wire.convert(member, _CustomTool, at)
    text: Json = {"type": "string"}
    if custom.format.definition:
        text["description"] = f"Text in this grammar:\n{custom.format.definition}"
    schema = {"type": "object", "properties": {FREE_TEXT: text}, "required": [FREE_TEXT], "additionalProperties": False}
    return Function(namespace, Tool(custom.name, custom.description, schema), True)


def full_name(namespace: str | None, name: str) -> str:
    return namespace + NAMESPACE_JOIN + name if namespace else name


def _chosen_name(spaces_of: dict[str, list[str | None]], tool: Json, at: str) -> str:
    """The model's name for a tool in `tool_choice`, which need not give a namespace if only one has that name."""
    chosen = wire.convert(tool if tool.get("type") == "custom" else function_of(tool, at), _Chosen, at)
    spaces = spaces_of.get(chosen.name, [None])
    if chosen.namespace is None and None not in spaces and len(spaces) > 1:
        raise RequestError(f"{at}: several namespaces have a tool {chosen.name!r:.80}; give its namespace", at)
    return full_name(chosen.namespace or (None if None in spaces else spaces[0]), chosen.name)


def read(json: Json, history: list[Any]) -> tuple[ResponsesBody, Request]:
    """`history` is the items of the conversation that `previous_response_id` names."""
    wire.refuse_fields(json, _REFUSED)
    body = wire.convert(json, ResponsesBody)
    messages = [Message("system", body.instructions)] if body.instructions else []
    for place, item in enumerate([*history, *body.items], -len(history)):
        _add_item(messages, item, f"input[{place}]")
    if not (history or body.items):
        raise RequestError("input is empty; give at least one item", "input")
    functions, spaces_of = body.functions(), defaultdict(list)
    for space, tool, _ in functions:
        spaces_of[tool.name].append(space)
    chat = Chat(
        messages=messages,
        tools=[msgspec.structs.replace(tool, name=full_name(space, tool.name)) for space, tool, _ in functions],
        parallel_tool_calls=body.parallel_tool_calls,
        **tool_choice_options(body.tool_choice, functools.partial(_chosen_name, spaces_of)),
        **fields.effort_options(body.reasoning.effort, body.chat_template_kwargs),
    )
    with_logprobs = body.top_logprobs or "message.output_text.logprobs" in body.include
    return body, body.build(
        [chat],
        fields.shape_of("text.format", wire.convert(body.text, _Text, "text").format),
        max_tokens=body.max_output_tokens,
        logprobs=body.top_logprobs if with_logprobs else None,
    )


def _add_item(messages: list[Message], item: Any, at: str) -> None:
    """Reasoning, text and calls that follow each other are one turn of the assistant."""
    match kind := wire.kind_of(item, at, "message"):
        case "message":
            message = wire.convert(item, _MessageItem, at)
            content = content_of(message.content, f"{at}.content")
            if message.role == "assistant":
                turn = _assistant_turn(messages)
                turn.content = joined([turn.content, content], "\n") if turn.content else content
            else:
                messages.append(Message(message.role, content))
        case "reasoning":
            reasoning = wire.convert(item, _ReasoningItem, at)
            if thought := "\n".join(words.text for words in reasoning.content or reasoning.summary):
                messages.append(Message("assistant", reasoning=thought))
        case "function_call" | "custom_tool_call":
            call = wire.convert(item, _CallItem, at)
            name = full_name(call.namespace, call.name)
            arguments = call.arguments if kind == "function_call" else wire.encode({FREE_TEXT: call.input}).decode()
            _assistant_turn(messages).tool_calls.append(ToolCall(call.call_id, name, arguments))
        case "function_call_output" | "custom_tool_call_output":
            output = wire.convert(item, _OutputItem, at)
            messages.append(Message("tool", content_of(output.output, f"{at}.output"), tool_call_id=output.call_id))
        case _:
            raise RequestError(
                f"{at}: items of type {kind!r:.40} are not supported; "
                "send messages, reasoning, and calls of functions or custom tools with their outputs",
                at,
            )


def _assistant_turn(messages: list[Message]) -> Message:
    if not messages or messages[-1].role != "assistant":
        messages.append(Message("assistant"))
    return messages[-1]
