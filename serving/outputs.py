"""What `LLM` returns. Names follow vLLM's."""

from dataclasses import dataclass
from typing import Any

from moeray.messages import Logprobs
from moeray.serving.generation.model import ServedModel
from moeray.serving.generation.reader import Choice, Delta
from moeray.serving.protocols.openai_chat import assistant_message


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int | None  # from 1; None for a chosen token that is not among the alternatives asked for
    decoded_token: str | None


@dataclass(frozen=True, kw_only=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]  # a stop token is included
    finish_reason: str | None  # "stop", "length" or "tool_calls"
    stop_reason: str | int | None
    logprobs: list[dict[int, Logprob]] | None  # at each position, the chosen token and the likeliest
    cumulative_logprob: float | None
    reasoning: str | None
    tool_calls: list[dict[str, Any]]  # in OpenAI's form


@dataclass(frozen=True, kw_only=True)
class RequestOutput:
    prompt: str | None  # None for token ids and for a chat
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # None for the first token
    num_cached_tokens: int
    outputs: list[CompletionOutput]


@dataclass(frozen=True, kw_only=True)
class StreamOutput:
    """What one of the `n` sequences has added."""

    index: int
    text: str
    reasoning: str
    token_ids: list[int]
    output: CompletionOutput | None  # the whole, with the sequence's last piece

    @property
    def finish_reason(self) -> str | None:
        return self.output.finish_reason if self.output else None


def request_output(model: ServedModel, choices: list[Choice]) -> RequestOutput:
    first = choices[0]
    prompt, scores = first.prompt.request.prompts[0], None
    if first.prompt.sampling.prompt_logprobs is not None:
        scores = [None, *_tables(model, first, first.prompt.tokens[1:], first.prompt_logprobs or [])]
    return RequestOutput(
        prompt=prompt if isinstance(prompt, str) else None,
        prompt_token_ids=first.prompt.tokens,
        prompt_logprobs=scores,
        num_cached_tokens=first.cached_tokens,
        outputs=[_completion_output(model, index, choice) for index, choice in enumerate(choices)],
    )


def stream_output(model: ServedModel, delta: Delta, choice: Choice) -> StreamOutput:
    return StreamOutput(
        index=delta.index,
        text="".join(part.text for part in delta.parts if part.kind == "text"),
        reasoning="".join(part.text for part in delta.parts if part.kind == "reasoning"),
        token_ids=delta.tokens,
        output=_completion_output(model, delta.index, choice) if delta.finish else None,
    )


def _completion_output(model: ServedModel, index: int, choice: Choice) -> CompletionOutput:
    message, scored = assistant_message(choice), choice.prompt.sampling.logprobs is not None
    return CompletionOutput(
        index=index,
        text=message["content"] or "",
        token_ids=choice.tokens,
        finish_reason=choice.finish,
        stop_reason=choice.stop_reason,
        logprobs=_tables(model, choice, choice.tokens, choice.logprobs) if scored else None,
        cumulative_logprob=sum(at.logprob for at in choice.logprobs) if scored else None,
        reasoning=message.get("reasoning"),
        tool_calls=message.get("tool_calls", []),
    )


def _tables(
    model: ServedModel, choice: Choice, tokens: list[int], positions: list[Logprobs]
) -> list[dict[int, Logprob]]:
    named = model.has_tokenizer and choice.prompt.request.params.detokenize

    def entry(token: int, logprob: float, rank: int | None) -> Logprob:
        return Logprob(logprob, rank, model.tokenizer.token_text(token) if named else None)

    return [
        {token: entry(token, at.logprob, None)}
        | {id: entry(id, at.top_logprobs[place], place + 1) for place, id in enumerate(at.top_ids)}
        for token, at in zip(tokens, positions, strict=True)
    ]
