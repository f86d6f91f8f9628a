"""Writes the answer to OpenAI's /v1/responses."""

import itertools
import time
from typing import Any

import pydantic_core

from moeray.serving.errors import RequestError
from moeray.serving.generation.run import Generation
from moeray.serving.parsing.parts import Part
from moeray.serving.protocols.blocks import BlockReply
from moeray.serving.protocols.openai_shapes import new_id, token_logprobs
from moeray.serving.protocols.responses_request import FREE_TEXT, ResponsesBody, full_name
from moeray.serving.protocols.wire import Json, named_event

_ID_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc", "arguments": "fc"}


class ResponsesReply(BlockReply):
    def __init__(self, body: ResponsesBody, generation: Generation) -> None:
        super().__init__(generation)
        self.id = new_id("resp_")
        self._numbers = itertools.count()
        self._logprobs_sent = 0  # tokens, with the deltas of the text
        self._completed_at: int | None = None
        functions = body.functions()
        self._namespaced = {
            full_name(space, tool.name): {"namespace": space, "name": tool.name}
            for space, tool, _ in functions
            if space
        }
        self._custom_names = {full_name(space, tool.name) for space, tool, is_custom in functions if is_custom}
        self._in_custom_call = False
        sampling = self._choice.prompt.sampling
        self._head = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": generation.model.name,
            "error": None,
            "incomplete_details": None,
            "instructions": body.instructions,
            "previous_response_id": body.previous_response_id,
            "store": body.store,
            "max_output_tokens": body.max_output_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "tools": [_described(tool) for tool in body.offered_tools().values()],
            "tool_choice": body.tool_choice,
            "parallel_tool_calls": body.parallel_tool_calls,
            "text": {"format": {"type": "text"}} | body.text,
            "reasoning": {"effort": body.reasoning.effort, "summary": None},
            "truncation": "disabled",
            "metadata": body.metadata,
        }
        if warnings := body.warnings():
            self._head["warnings"] = warnings

    def _event(self, kind: str, **members: Any) -> bytes:
        return named_event({"type": f"response.{kind}", "sequence_number": next(self._numbers), **members})

    def _item_event(self, kind: str, place: int, part: Part, /, **members: Any) -> bytes:
        if part.kind in ("text", "reasoning"):
            members["content_index"] = 0
        return self._event(kind, item_id=self._item_id(place, part), output_index=place, **members)

    def _item_id(self, place: int, part: Part) -> str:
        return f"{_ID_PREFIXES[part.kind]}_{self.id.removeprefix('resp_')}{place:02x}"

    def opening(self) -> bytes:
        response = self._head | {"status": "in_progress", "output": []}
        return self._event("created", response=response) + self._event("in_progress", response=response)

    def _open(self, place: int, block: Part) -> bytes:
        item = self._item(place, block, "in_progress")
        self._in_custom_call = item["type"] == "custom_tool_call"
        if block.kind == "call":
            return self._event("output_item.added", output_index=place, item=item)
        added = self._event("output_item.added", output_index=place, item=item | {"content": []})
        return added + self._item_event("content_part.added", place, block, part=self._content(block, []))

    def _grow(self, place: int, part: Part) -> bytes:
        if self._in_custom_call:  # its text comes whole, once it can be taken out of its JSON
            return b""
        if part.kind == "text":
            return self._item_event("output_text.delta", place, part, delta=part.text, logprobs=self._new_logprobs())
        kind = "reasoning_text.delta" if part.kind == "reasoning" else "function_call_arguments.delta"
        return self._item_event(kind, place, part, delta=part.text)

    def _close(self, place: int, block: Part) -> bytes:
        item = self._finished_item(place, block)
        if self._in_custom_call:
            done = self._item_event("custom_tool_call_input.delta", place, block, delta=item["input"])
            done += self._item_event("custom_tool_call_input.done", place, block, input=item["input"])
        elif block.kind == "call":
            done = self._item_event(
                "function_call_arguments.done", place, block, name=item["name"], arguments=block.text
            )
        else:
            content = item["content"][0]
            words = {name: content[name] for name in ("text", "logprobs") if name in content}
            done = self._item_event(f"{content['type']}.done", place, block, **words)
            done += self._item_event("content_part.done", place, block, part=content)
        return done + self._event("output_item.done", output_index=place, item=item)

    def closing(self) -> bytes:
        response = self.whole()
        return self._close_open_block() + self._event(response["status"], response=response)

    def failure(self, error: RequestError) -> bytes:
        cause = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        return self._event("failed", response=self._head | {"status": "failed", "output": [], "error": cause})

    def whole(self) -> Json:
        self._completed_at = self._completed_at or int(time.time())
        ending: Json = {"status": "completed", "completed_at": self._completed_at}
        if self._choice.finish == "length":
            ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        elif self._choice.is_cut_short:  # the protocol has no stop strings, and so no reason for this
            ending = {"status": "incomplete"}
        usage = self._generation.usage()
        counts = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.output,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.output,
        }
        output = [self._finished_item(place, block) for place, block in enumerate(self._choice.blocks())]
        return self._head | ending | {"output": output, "usage": counts}

    def _finished_item(self, place: int, block: Part) -> Json:
        cut_short = self._choice.is_cut_short and place == self._choice.block_count - 1
        return self._item(place, block, "incomplete" if cut_short else "completed")

    def _item(self, place: int, block: Part, status: str) -> Json:
        item = {"id": self._item_id(place, block), "status": status}
        if block.kind == "call":
            name = self._namespaced.get(block.name, {"name": block.name})
            if block.name in self._custom_names:
                return item | {"type": "custom_tool_call", "call_id": block.id, "input": _free_text(block.text)} | name
            return item | {"type": "function_call", "call_id": block.id, "arguments": block.text} | name
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [self._content(block, [])]}
        logprobs = self._logprobs(*self._choice.token_span(place))
        return item | {"type": "message", "role": "assistant", "content": [self._content(block, logprobs)]}

    def _content(self, block: Part, logprobs: list[Json]) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}

    def _new_logprobs(self) -> list[Json]:
        if not self._choice.logprobs:
            return []
        start, end = self._choice.token_span(self._place)
        start, self._logprobs_sent = max(start, self._logprobs_sent), end
        return self._logprobs(start, end)

    def _logprobs(self, start: int, end: int) -> list[Json]:
        choice = self._choice
        return token_logprobs(self._generation.model.tokenizer, choice.tokens[start:end], choice.logprobs[start:end])


def response_of(item_id: str) -> str:
    """The id of the response that made an item."""
    return "resp_" + item_id.partition("_")[2][:32]


def _free_text(arguments: str) -> str:
    """A custom tool's input. Arguments of another shape go as they are, for the tool to refuse."""
    try:
        text = pydantic_core.from_json(arguments, allow_partial="trailing-strings")[FREE_TEXT]
    except (ValueError, LookupError, TypeError):
        return arguments
    return text if isinstance(text, str) else arguments


def _described(tool: Json) -> Json:
    """A response must state a function's `parameters` and `strict`, which a request may leave out."""
    return {"parameters": None, "strict": None} | tool if tool.get("type") == "function" else tool
