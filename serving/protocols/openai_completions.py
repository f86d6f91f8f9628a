"""OpenAI's /v1/completions."""

from typing import Any

from moeray.messages import Logprobs
from moeray.serving.generation.reader import Choice, Delta
from moeray.serving.generation.request import Prompt, Request
from moeray.serving.generation.run import Generation
from moeray.serving.protocols import fields, wire
from moeray.serving.protocols.openai_shapes import ChoicesBody, ChoicesReply, finite
from moeray.serving.protocols.wire import Json
from moeray.serving.text.detokenizer import Detokenizer

_REFUSED = (*fields.REFUSED_EVERYWHERE, "suffix")


class CompletionBody(ChoicesBody, kw_only=True):
    prompt: str | list[Any]
    max_tokens: int | None = 16
    logprobs: int | None = None
    echo: bool = False
    add_special_tokens: bool = True
    return_tokens_as_token_ids: bool = False


def read(json: Json) -> tuple[CompletionBody, Request]:
    wire.refuse_fields(json, _REFUSED)
    body = wire.convert(json, CompletionBody)
    prompts: list[Prompt]
    if isinstance(body.prompt, str):
        prompts = [body.prompt]
    elif body.prompt and isinstance(body.prompt[0], int):
        prompts = [wire.convert(body.prompt, list[int], "prompt")]
    else:
        prompts = [*wire.convert(body.prompt, list[str | list[int]], "prompt")]
    echoed = body.logprobs if body.echo else None
    request = body.build(
        prompts,
        fields.shape_of("response_format", body.response_format),
        n=body.n,
        max_tokens=None if json.get("max_tokens", 0) is None else body.max_tokens,
        logprobs=body.logprobs,
        prompt_logprobs=echoed if body.prompt_logprobs is None else body.prompt_logprobs,
    )
    request.add_special_tokens = body.add_special_tokens
    return body, request


class CompletionReply(ChoicesReply):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, body: CompletionBody, generation: Generation) -> None:
        super().__init__(body, generation)
        self._body = body
        self._offsets: dict[int, tuple[Detokenizer, int]] = {}

    def _chunks(self, delta: Delta, choice: Choice) -> list[Json]:
        text = delta.parts[0].text if delta.parts else ""
        if not (text or delta.first or delta.finish or delta.logprobs or self._with_ids):
            return []
        chunk = self._choice(choice, delta.first, text, delta.tokens, delta.logprobs)
        chunk["finish_reason"] = None
        if self._with_ids:
            chunk["token_ids"] = delta.tokens
        return [chunk]

    def _whole_choice(self, choice: Choice) -> Json:
        return self._choice(choice, True, choice.joined("text"), choice.tokens, choice.logprobs)

    def _choice(self, choice: Choice, first: bool, text: str, tokens: list[int], logprobs: list[Logprobs]) -> Json:
        positions: list[Logprobs | None] = [*logprobs]
        if first and self._body.echo:
            prompt = choice.prompt.request.prompts[choice.index // self._body.n]
            if not isinstance(prompt, str):
                prompt = self._tokenizer.decode(choice.prompt.tokens, self._body.skip_special_tokens)
            text, tokens = prompt + text, choice.prompt.tokens + tokens
            positions = [None, *(choice.prompt_logprobs or ()), *positions]
        table = None if self._body.logprobs is None else self._table(choice, tokens, positions)
        return {"index": choice.index, "text": text, "logprobs": table}

    def _table(self, choice: Choice, tokens: list[int], positions: list[Logprobs | None]) -> Json:
        return {
            "tokens": [self._name(token) for token in tokens],
            "token_logprobs": [at and finite(at.logprob) for at in positions],
            "top_logprobs": [at and self._top(token, at) for token, at in zip(tokens, positions, strict=True)],
            "text_offset": self._text_offsets(choice, tokens),
        }

    def _name(self, token: int) -> str:
        return f"token_id:{token}" if self._body.return_tokens_as_token_ids else self._tokenizer.token_text(token)

    def _top(self, token: int, at: Logprobs) -> dict[str, float]:
        """The likeliest tokens and the chosen one. Of two with one spelling, the likelier stays."""
        top: dict[str, float] = {}
        for id, logprob in zip([*at.top_ids, token], [*at.top_logprobs, at.logprob], strict=True):
            top.setdefault(self._name(id), finite(logprob))
        return top

    def _text_offsets(self, choice: Choice, tokens: list[int]) -> list[int]:
        """Where each token starts in the choice's text."""
        if choice.index not in self._offsets:
            hidden = self._tokenizer.special_ids if self._body.skip_special_tokens else frozenset()
            after = None if self._body.echo else choice.prompt.tokens[-1]
            self._offsets[choice.index] = Detokenizer(self._tokenizer, hidden, after), 0
        detokenizer, offset = self._offsets[choice.index]
        offsets = []
        for token in tokens:
            offsets.append(offset)
            offset += len(detokenizer.step(token))
        self._offsets[choice.index] = detokenizer, offset
        return offsets
