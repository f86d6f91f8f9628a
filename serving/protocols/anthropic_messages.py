"""Anthropic's /v1/messages and /v1/messages/count_tokens."""

import re
from typing import Any, Literal

import msgspec
import pydantic_core

from moeray.serving.errors import RequestError
from moeray.serving.generation.reader import Delta
from moeray.serving.generation.request import Chat, Message, Request, Tool, ToolCall
from moeray.serving.generation.run import Generation
from moeray.serving.media.attachment import joined
from moeray.serving.parsing.parts import Part
from moeray.serving.protocols import fields, wire
from moeray.serving.protocols.blocks import BlockReply
from moeray.serving.protocols.content import content_of, read_part
from moeray.serving.protocols.openai_shapes import new_id
from moeray.serving.protocols.wire import Json, named_event
from moeray.serving.sampling_params import check_stop_strings

_REFUSED = (*fields.REFUSED_EVERYWHERE, "container", "mcp_servers")
# Claude Code changes this line with each request, which would defeat the prefix cache.
_BILLING_LINE = re.compile(r"\A\s*x-anthropic-billing-header:[^\n]*\n*")
_SIGNATURE = "unsigned"  # clients drop a thinking block whose signature is empty
_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def error_body(error: RequestError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


class _Turn(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Any]


class _ThinkingBlock(msgspec.Struct):
    thinking: str


class _ToolUse(msgspec.Struct):
    id: str
    name: str
    input: Json = {}


class _ToolResult(msgspec.Struct):
    tool_use_id: str
    content: str | list[Any] = ""
    is_error: bool = False


class _Tool(msgspec.Struct):
    name: str
    input_schema: Json
    description: str | None = None
    strict: bool | None = None


class _ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(msgspec.Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    budget_tokens: fields.TokenCount | None = None


class _OutputConfig(msgspec.Struct):
    format: fields.ResponseFormat | None = None


class _Conversation(msgspec.Struct, kw_only=True):
    messages: list[_Turn]
    system: str | list[Any] = ""
    tools: list[Any] = []
    tool_choice: _ToolChoice = msgspec.field(default_factory=_ToolChoice)
    thinking: _Thinking = msgspec.field(default_factory=_Thinking)
    chat_template_kwargs: Json = {}


class MessagesBody(fields.GenerationFields, kw_only=True):
    max_tokens: fields.TokenCount
    stop_sequences: list[str] = []
    thinking: _Thinking = msgspec.field(default_factory=_Thinking)
    output_config: _OutputConfig = msgspec.field(default_factory=_OutputConfig)
    output_format: fields.ResponseFormat | None = None


def read(json: Json) -> tuple[MessagesBody, Request]:
    wire.refuse_fields(json, _REFUSED)
    body = wire.convert(json, MessagesBody)
    check_stop_strings("stop_sequences", body.stop_sequences)
    return body, body.build(
        [read_chat(json)],
        fields.shape_of("output_config.format", body.output_config.format or body.output_format),
        max_tokens=body.max_tokens,
        stop=body.stop_sequences + ([body.stop] if isinstance(body.stop, str) else body.stop or []),
        thinking_token_budget=body.thinking.budget_tokens or body.thinking_token_budget,
    )


def read_chat(json: Json) -> Chat:
    given = wire.convert(json, _Conversation)
    if not given.messages:
        raise RequestError("messages is empty; give at least one", "messages")
    if isinstance(system := content_of(given.system, "system"), str):
        system = _BILLING_LINE.sub("", system)
    messages = [Message("system", system)] if system else []
    for place, turn in enumerate(given.messages):
        messages += _messages(turn, f"messages[{place}].content")
    choice, last = given.tool_choice, messages[-1]
    if choice.type == "tool" and choice.name is None:
        raise RequestError("tool_choice of type tool needs a name", "tool_choice.name")
    prefilled = last.role == "assistant" and not last.tool_calls
    if prefilled and not last.content:
        messages.pop()
    return Chat(
        messages=messages,
        tools=[_tool(tool, f"tools[{place}]") for place, tool in enumerate(given.tools)],
        tool_choice="required" if choice.type == "any" or choice.type == "tool" else choice.type,
        allowed_tools=[choice.name or ""] if choice.type == "tool" else None,
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        thinking=given.thinking.type != "disabled",
        template_kwargs=given.chat_template_kwargs,
        continue_final_message=prefilled and bool(last.content),
    )


def _tool(item: Any, at: str) -> Tool:
    if (kind := wire.kind_of(item, at, "custom")) != "custom":
        raise RequestError(f"{at}: tools of type {kind!r:.40} are not supported; send tools with an input_schema", at)
    tool = wire.convert(item, _Tool, at)
    return Tool(tool.name, tool.description, tool.input_schema, tool.strict)


def _messages(turn: _Turn, at: str) -> list[Message]:
    """A turn's tool results become messages of their own, ahead of its text."""
    if isinstance(turn.content, str):
        return [Message(turn.role, turn.content)]
    parts, thoughts, calls, results = [], [], [], []
    for place, block in enumerate(turn.content):
        here = f"{at}[{place}]"
        match wire.kind_of(block, here, "text"):
            case "thinking":
                thoughts.append(wire.convert(block, _ThinkingBlock, here).thinking)
            case "redacted_thinking":  # only Anthropic's own models can read it
                pass
            case "tool_use":
                use = wire.convert(block, _ToolUse, here)
                calls.append(ToolCall(use.id, use.name, wire.encode(use.input).decode()))
            case "tool_result":
                result = wire.convert(block, _ToolResult, here)
                content = joined(["Error: " * result.is_error, content_of(result.content, f"{here}.content")], "")
                results.append(Message("tool", content, tool_call_id=result.tool_use_id))
            case _:
                parts.append(read_part(block, here))
    if results and not (parts or thoughts or calls):
        return results
    return [*results, Message(turn.role, joined(parts, "\n"), "\n".join(thoughts) or None, calls)]


class MessagesReply(BlockReply):
    def __init__(self, body: MessagesBody, generation: Generation) -> None:
        super().__init__(generation)
        self.id = new_id("msg_")

    def opening(self) -> bytes:
        return b""

    def events(self, deltas: list[Delta]) -> bytes:
        if not deltas[0].first:
            return super().events(deltas)
        # The start waits for the first token, which brings the count of cached tokens.
        message = self._message([]) | {"stop_reason": None, "stop_sequence": None}
        return named_event({"type": "message_start", "message": message}) + super().events(deltas)

    def _open(self, place: int, block: Part) -> bytes:
        return named_event({"type": "content_block_start", "index": place, "content_block": _block(block, "")})

    def _grow(self, place: int, part: Part) -> bytes:
        if part.kind == "text":
            return _block_delta(place, {"type": "text_delta", "text": part.text})
        if part.kind == "reasoning":
            return _block_delta(place, {"type": "thinking_delta", "thinking": part.text})
        return _block_delta(place, {"type": "input_json_delta", "partial_json": part.text})

    def _close(self, place: int, block: Part) -> bytes:
        signature = _block_delta(place, {"type": "signature_delta", "signature": _SIGNATURE})
        stop = named_event({"type": "content_block_stop", "index": place})
        return signature + stop if block.kind == "reasoning" else stop

    def closing(self) -> bytes:
        ending = named_event({"type": "message_delta", "delta": self._ending(), "usage": self._usage()})
        return self._close_open_block() + ending + named_event({"type": "message_stop"})

    def failure(self, error: RequestError) -> bytes:
        return named_event(error_body(error))

    def whole(self) -> Json:
        return self._message([_block(block, _SIGNATURE) for block in self._choice.blocks()]) | self._ending()

    def _message(self, content: list[Json]) -> Json:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self._generation.model.name}
        return head | {"content": content, "usage": self._usage()}

    def _ending(self) -> Json:
        finish, stop = self._choice.finish, self._choice.stop_reason
        if finish == "stop" and isinstance(stop, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": stop}
        reason = {"length": "max_tokens", "tool_calls": "tool_use"}.get(finish or "", "end_turn")
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> Json:
        """Unlike OpenAI's, these input tokens leave out the cached ones."""
        usage = self._generation.usage()
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.output,
            "output_tokens_details": {"thinking_tokens": usage.reasoning},
        }


def _block(block: Part, signature: str) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    return {"type": "tool_use", "id": block.id, "name": block.name, "input": _input(block.text)}


def _block_delta(place: int, change: Json) -> bytes:
    return named_event({"type": "content_block_delta", "index": place, "delta": change})


def _input(arguments: str) -> Json:
    """Of a call that was cut short, the members that are complete, as Anthropic's client makes of the stream."""
    try:
        value = pydantic_core.from_json(arguments, allow_partial=True, allow_inf_nan=False)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
