"""Reads one sequence's tokens into the deltas of a reply."""

from typing import Literal

import msgspec

from moeray.messages import Logprobs, Update
from moeray.serving.errors import GenerationError
from moeray.serving.generation.model import PreparedPrompt, ServedModel
from moeray.serving.parsing import reasoning
from moeray.serving.parsing.markers import MarkerSearch
from moeray.serving.parsing.parts import Part, append
from moeray.serving.parsing.tagged_calls import TaggedCallParser
from moeray.serving.parsing.tool_calls import ToolCallParser
from moeray.serving.text.detokenizer import Detokenizer

Finish = Literal["stop", "length", "tool_calls"]


class Delta(msgspec.Struct):
    """What a sequence has added since it was last read."""

    index: int
    tokens: list[int]
    parts: list[Part]
    logprobs: list[Logprobs]  # one for each token, if they were asked for
    first: bool = False
    finish: Finish | None = None


class Choice:
    """One sequence's reply so far: the fold of its deltas."""

    def __init__(self, index: int, prompt: PreparedPrompt) -> None:
        self.index = index
        self.prompt = prompt
        self.tokens: list[int] = []
        self.logprobs: list[Logprobs] = []
        self.prompt_logprobs: list[Logprobs] | None = None
        self.cached_tokens = 0
        self.queue_seconds = 0.0
        self.reasoning_tokens = 0
        self.finish: Finish | None = None
        self.stop_reason: str | int | None = None  # the stop string, or the token among the request's own
        self._blocks: list[list[Part]] = []

    def add(self, delta: Delta) -> None:
        self.tokens += delta.tokens
        self.logprobs += delta.logprobs
        self.finish = delta.finish
        blocks = self._blocks
        for part in delta.parts:
            if part.kind == "call" or not blocks or part.kind not in ("arguments", blocks[-1][0].kind):
                blocks.append([])
            blocks[-1].append(part)

    @property
    def is_cut_short(self) -> bool:
        """By the length, or by a stop in the middle of a call: a whole call finishes with `tool_calls`."""
        ends_in_call = bool(self._blocks) and self._blocks[-1][0].kind == "call"
        return self.finish == "length" or (self.finish == "stop" and ends_in_call)

    @property
    def block_count(self) -> int:
        return len(self._blocks)

    def blocks(self) -> list[Part]:
        """The runs of text and of reasoning, and the calls, each with its arguments as its text."""
        return [self.block(place) for place in range(self.block_count)]

    def block(self, place: int) -> Part:
        parts = self._blocks[place]
        return Part(parts[0].kind, "".join(part.text for part in parts), parts[0].name, parts[0].id)

    def token_span(self, place: int) -> tuple[int, int]:
        """The tokens that made a block, with any marker ahead of it."""
        return self._blocks[place - 1][-1].end if place else 0, self._blocks[place][-1].end

    def joined(self, kind: Literal["text", "reasoning"]) -> str:
        return "".join(block.text for block in self.blocks() if block.kind == kind)


class SequenceReader:
    """tokens → text → reasoning set apart → stop strings → tool calls. A stage that is not needed is None."""

    def __init__(self, model: ServedModel, prompt: PreparedPrompt, index: int) -> None:
        self.choice = Choice(index, prompt)
        self._params = params = prompt.request.params
        self._model, self._started = model, False
        chat, opened = prompt.chat, prompt.reasoning_opened
        markers = []

        self._reasoning = self._detokenizer = None
        self._tools: ToolCallParser | TaggedCallParser | None = None
        if opened is not None:
            self._reasoning = reasoning.ReasoningParser(opened)
            markers += [reasoning.START, reasoning.END]
        self._stops = MarkerSearch(params.stop_strings) if params.stop_strings else None
        if chat and chat.offers_tools and (form := model.tool_format):
            schemas, parallel = {tool.name: tool.parameters or {} for tool in chat.tools}, chat.parallel_tool_calls
            if form.tags:
                self._tools = TaggedCallParser(form, form.tags, schemas, parallel)
            else:
                self._tools = ToolCallParser(form, schemas, parallel)
            markers += form.markers
        if params.detokenize and model.has_tokenizer:
            tokenizer = model.tokenizer
            hidden = tokenizer.special_ids if params.skip_special_tokens else frozenset()
            if markers:
                hidden = hidden.difference(tokenizer.split_markers(" ".join(markers)))
            continues = not chat or chat.continue_final_message
            self._detokenizer = Detokenizer(tokenizer, hidden, prompt.tokens[-1] if continues else None)

    @property
    def may_end_early(self) -> bool:
        """Whether the text can end the sequence before the engine does."""
        return self._stops is not None or self._tools is not None

    def read(self, updates: list[Update]) -> Delta:
        choice = self.choice
        delta = Delta(choice.index, [], [], [], not self._started)
        if not self._started:
            self._started = True
            choice.cached_tokens, choice.prompt_logprobs = updates[0].cached_tokens, updates[0].prompt_logprobs
            choice.queue_seconds = updates[0].queue_seconds or 0.0
        for update in updates:
            delta.tokens += update.tokens
            if update.logprobs:
                delta.logprobs += update.logprobs

        ending = updates[-1].finish_reason
        if self._params.max_tokens == 0 and ending != "error":
            delta.tokens, delta.logprobs, delta.finish = [], [], "length"
        elif self._detokenizer is not None:
            self._read_text(self._detokenizer, delta, len(delta.tokens) - (ending == "stop"))
        if ending is not None and delta.finish is None:
            if ending == "error":
                raise GenerationError(updates[-1].error or "the engine gave no cause")
            self._end(delta, ending)
        if delta.finish == "stop" and self._tools is not None and self._tools.calls and not self._tools.is_inside_call:
            delta.finish = "tool_calls"
        choice.add(delta)
        return delta

    def _read_text(self, detokenizer: Detokenizer, delta: Delta, count: int) -> None:
        """Reads the first `count` tokens; one after them is the stop token, which has no text."""
        before = len(self.choice.tokens)
        for place in range(count):
            text = detokenizer.step(delta.tokens[place])
            if self._reasoning is not None or self.may_end_early:
                self._parse(text, delta, before + place + 1)
            elif text:
                append(delta.parts, Part("text", text, end=before + place + 1))
            if delta.finish:
                del delta.tokens[place + 1 :], delta.logprobs[place + 1 :]
                return

    def _end(self, delta: Delta, ending: Finish) -> None:
        delta.finish = ending
        if ending == "stop" and delta.tokens[-1] in (self._params.stop_token_ids or ()):
            self.choice.stop_reason = delta.tokens[-1]
        if self._detokenizer is not None:
            length = len(self.choice.tokens) + len(delta.tokens) - (ending == "stop")
            self._parse(self._detokenizer.flush(), delta, length, last=True)

    def _is_interrupted(self) -> bool:
        """Whether one of the request's stops ended it, and not one that the model ends a reply or a call with."""
        stop, model = self.choice.stop_reason, self._model
        if stop is None or stop in model.end_tokens or model.tool_format is None:
            return False
        return not model.tool_format.is_closing(stop if isinstance(stop, str) else model.tokenizer.token_text(stop))

    def _parse(self, text: str, delta: Delta, length: int, last: bool = False) -> None:
        """Takes the text that brought the output to `length` tokens. At the `last`, stages give up what they hold."""
        parts: list[Part] = []
        if self._reasoning is not None:
            was_inside = self._reasoning.inside
            thought, text = self._reasoning.feed(text, last)
            parts += [Part("reasoning", thought)] if thought else []
            self.choice.reasoning_tokens += not last and (was_inside or self._reasoning.inside)
        if self._stops is not None and length >= self._params.min_tokens:
            text, stop, _ = self._stops.feed(text)
            if stop is not None:
                delta.finish, self.choice.stop_reason, last = "stop", stop, True
                text += stop if self._params.include_stop_str_in_output else ""
            elif last:
                text += self._stops.flush()
        if self._tools is not None:
            self._tools.feed(text, parts)
            if self._tools.done:
                delta.finish = "stop"
            elif last:
                self._tools.flush(parts, cut_short=delta.finish == "length" or self._is_interrupted())
        elif text:
            parts.append(Part("text", text))
        for part in parts:
            part.end = length
            append(delta.parts, part)
