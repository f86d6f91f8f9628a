"""Objects that OpenAI's three protocols have in common: errors, tools, logprobs, and the chunks of a stream."""

import secrets
import time
from collections.abc import Callable
from typing import Any, Literal

import msgspec

from moeray.messages import Logprobs
from moeray.serving.errors import RequestError
from moeray.serving.generation.reader import Choice, Delta
from moeray.serving.generation.run import Generation
from moeray.serving.protocols.fields import GenerationFields, ResponseFormat
from moeray.serving.protocols.wire import Json, convert, data_event, kind_of
from moeray.serving.text.tokenizer import Tokenizer

_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def error_body(error: RequestError) -> Json:
    kind = "server_error" if error.status >= 500 else _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(16)


def finite(logprob: float) -> float:
    return logprob if logprob > _LEAST_LOGPROB else _LEAST_LOGPROB


def token_logprobs(tokenizer: Tokenizer, tokens: list[int], logprobs: list[Logprobs]) -> list[Json]:
    def entry(token: int, logprob: float) -> Json:
        raw = tokenizer.token_bytes(token)
        return {"token": tokenizer.token_text(token), "logprob": finite(logprob), "bytes": list(raw)}

    return [
        entry(token, at.logprob) | {"top_logprobs": list(map(entry, at.top_ids, at.top_logprobs))}
        for token, at in zip(tokens, logprobs, strict=False)
    ]


def function_of(tool: Any, at: str) -> Any:
    """The function in a tool or in a choice of one. Chat nests it, and Responses does not."""
    if (kind := kind_of(tool, at, "function")) != "function":
        raise RequestError(f"{at}: tools of type {kind!r:.40} are not supported; send only function tools", at)
    return tool.get("function", tool)


class _Named(msgspec.Struct):
    name: str


class _AllowedTools(msgspec.Struct):
    tools: list[Json]
    mode: Literal["auto", "required"] = "auto"


def _function_name(tool: Json, at: str) -> str:
    return convert(function_of(tool, at), _Named, at).name


def tool_choice_options(
    choice: Literal["auto", "none", "required"] | Json, name_of: Callable[[Json, str], str] = _function_name
) -> Json:
    """A `Chat`'s fields for `tool_choice`."""
    if isinstance(choice, str):
        return {"tool_choice": choice}
    at = "tool_choice"
    if kind_of(choice, at, "function") == "allowed_tools":
        allowed = convert(choice.get("allowed_tools", choice), _AllowedTools, at)
    else:
        allowed = _AllowedTools([choice], "required")
    return {"tool_choice": allowed.mode, "allowed_tools": [name_of(tool, at) for tool in allowed.tools]}


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class ChoicesBody(GenerationFields, kw_only=True):
    """What chat and completions both take."""

    n: int = 1
    best_of: int | None = None
    response_format: ResponseFormat | None = None
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    prompt_logprobs: int | None = None
    return_token_ids: bool = False

    def __post_init__(self) -> None:
        if self.best_of not in (None, 1, self.n):
            raise RequestError("best_of is not supported; use n, and choose among the replies", "best_of")


class ChoicesReply:
    """The envelope of chat and completions. A subclass says what a choice looks like."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: ChoicesBody, generation: Generation) -> None:
        self.id = new_id(self.id_prefix)
        self._generation = generation
        self._tokenizer = generation.model.tokenizer
        self._options = body.stream_options
        self._with_ids = body.return_token_ids
        self._reports_prompt_logprobs = body.prompt_logprobs is not None
        self._envelope = {
            "id": self.id,
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": generation.model.name,
        }

    def _chunks(self, delta: Delta, choice: Choice) -> list[Json]:
        raise NotImplementedError

    def _whole_choice(self, choice: Choice) -> Json:
        raise NotImplementedError

    def opening(self) -> bytes:
        return b""

    def events(self, deltas: list[Delta]) -> bytes:
        events = []
        envelope = self._envelope
        if self._options.continuous_usage_stats:
            envelope = envelope | {"usage": self._usage()}
        for delta in deltas:
            choice = self._generation.choices[delta.index]
            chunks = self._chunks(delta, choice)
            if delta.first:
                chunks[0] |= self._about_prompt(choice)
            if delta.finish:
                chunks[-1] |= {"finish_reason": delta.finish, "stop_reason": choice.stop_reason}
            events += [data_event({**envelope, "choices": [chunk]}) for chunk in chunks]
        return b"".join(events)

    def closing(self) -> bytes:
        usage = self._envelope | {"choices": [], "usage": self._usage()}
        return (data_event(usage) if self._options.include_usage else b"") + b"data: [DONE]\n\n"

    def failure(self, error: RequestError) -> bytes:
        return data_event(error_body(error)) + b"data: [DONE]\n\n"

    def whole(self) -> Json:
        choices = [
            {"index": choice.index, "finish_reason": choice.finish, "stop_reason": choice.stop_reason}
            | self._whole_choice(choice)
            | self._about_prompt(choice)
            | ({"token_ids": choice.tokens} if self._with_ids else {})
            for choice in self._generation.choices
        ]
        return self._envelope | {"object": self.whole_object, "choices": choices, "usage": self._usage()}

    def _about_prompt(self, choice: Choice) -> Json:
        """vLLM's additions: the prompt's ids and logprobs, when they are asked for."""
        about: Json = {"prompt_token_ids": choice.prompt.tokens} if self._with_ids else {}
        if self._reports_prompt_logprobs:
            positions = zip(choice.prompt.tokens[1:], choice.prompt_logprobs or (), strict=False)
            about["prompt_logprobs"] = [None, *(self._by_id(token, at) for token, at in positions)]
        return about

    def _by_id(self, token: int, at: Logprobs) -> Json:
        logprobs = {token: at.logprob} | dict(zip(at.top_ids, at.top_logprobs, strict=True))
        return {
            str(id): {"logprob": finite(logprob), "decoded_token": self._tokenizer.token_text(id)}
            for id, logprob in logprobs.items()
        }

    def _usage(self) -> Json:
        usage = self._generation.usage()
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.output,
            "total_tokens": usage.prompt + usage.output,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }
