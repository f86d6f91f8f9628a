"""Checks a request against the loaded model, and turns it into what the engine runs. Whatever passes can run."""

import operator
import random
from collections.abc import Iterable
from dataclasses import dataclass

from moeray.config import EngineConfig
from moeray.hub import model_folder
from moeray.messages import Capacity, Media, Sampling, Thinking
from moeray.serving import limits
from moeray.serving.errors import RequestError
from moeray.serving.generation.conversation import ChatRenderer
from moeray.serving.generation.defaults import ModelDefaults
from moeray.serving.generation.grammar_trial import GrammarTrials
from moeray.serving.generation.grammars import Grammar, GrammarWriter
from moeray.serving.generation.request import Chat, Prompt, Request
from moeray.serving.media.vision import vision_of
from moeray.serving.parsing import reasoning
from moeray.serving.parsing.tool_formats import tool_format
from moeray.serving.sampling_params import SamplingParams, check_number
from moeray.serving.settings import ServerSettings
from moeray.serving.text.marks import Marks
from moeray.serving.text.template import load_template
from moeray.serving.text.tokenizer import Tokenizer
from moeray.vocabulary import tokenizer_file

_COLDEST = 1e-5  # a lower temperature is greedy in effect, and would overflow the logits
_SEEDS = random.SystemRandom()  # untouched by a program's own random.seed()


@dataclass(frozen=True)
class PreparedPrompt:
    request: Request
    tokens: list[int]
    sampling: Sampling
    chat: Chat | None
    reasoning_opened: bool | None  # None if the reply cannot have reasoning
    compile_seconds: float  # what its grammar took here
    media: list[Media]
    marks: list[int]

    @property
    def media_bytes(self) -> int:
        return sum(len(media.pixels) for media in self.media)


class ServedModel:
    """The router's view of a model: everything but the weights."""

    def __init__(self, config: EngineConfig, settings: ServerSettings, *, with_tokenizer: bool = True) -> None:
        folder = own_folder = model_folder(config.model, config.revision)
        self.name = settings.served_model_name or config.model
        self.defaults = ModelDefaults(folder, config.hf_overrides)
        self.end_tokens = set(self.defaults.end_tokens)
        self._tokenizer = template = None
        if with_tokenizer:
            folder = model_folder(config.tokenizer, None) if config.tokenizer else folder
            self._tokenizer = Tokenizer(folder)
            template = load_template(folder, self._tokenizer, settings.chat_template)
            if (end := self._tokenizer.token_id(self._tokenizer.named_tokens.get("eos_token", ""))) is not None:
                self.end_tokens.add(end)

        self.vision = vision_of(own_folder, config, self._tokenizer, settings.allowed_media_networks)
        self.grammar_trials = GrammarTrials(tokenizer_file(folder))
        source = template.source if template else ""
        self._reasons = reasoning.model_reasons(source, settings.reasoning_parser)
        form = tool_format(source, settings.tool_call_parser)
        self._renderer = ChatRenderer(template, form) if template else None
        self._marks = Marks(template, self.tokenizer) if template else None
        self.tool_format = self._renderer.tool_format if self._renderer else None

    @property
    def has_tokenizer(self) -> bool:
        return self._tokenizer is not None

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError("text needs a tokenizer; give prompt_token_ids, or leave out skip_tokenizer_init")
        return self._tokenizer

    def close(self) -> None:
        self.grammar_trials.close()
        self.vision.close()

    def render(self, chat: Chat) -> str:
        """Here and in `prepare`, a chat's attachments must have been through `vision.load`."""
        if self._renderer is None:
            raise RequestError(
                "this model has no chat template; send a plain prompt, or give one with --chat-template", "messages"
            )
        return self.vision.spell(self._renderer.render(chat), self._renderer.attachments(chat), "messages")

    def with_media(self, tokens: list[int], chat: Chat | None) -> tuple[list[int], list[Media]]:
        """From the tokens of `render`'s text, which has a single pad for each of the media."""
        return self.vision.expand(tokens, self._renderer.attachments(chat) if chat and self._renderer else [])

    def prepare(self, request: Request, capacity: Capacity) -> list[PreparedPrompt]:
        params = request.params
        if not request.prompts:
            raise RequestError("prompt is an empty list; give at least one", "prompt")
        if (count := len(request.prompts) * params.n) > limits.SEQUENCES:
            raise RequestError(f"prompts times n is {count}, and the limit is {limits.SEQUENCES}", "prompt")
        check_number("priority", request.priority, -(2**31), 2**31 - 1, whole=True)
        if len(request.cache_salt) > limits.CACHE_SALT_CHARS:
            raise RequestError(f"cache_salt is longer than {limits.CACHE_SALT_CHARS} characters", "cache_salt")
        if params.stop_strings and not self.has_tokenizer:
            raise RequestError("stop strings need a tokenizer; use stop_token_ids", "stop")
        prepared, tokens = [], 0
        for prompt in request.prompts:
            prepared.append(self._prepare(request, prompt, capacity))
            tokens += len(prepared[-1].tokens) * params.n
            _check_totals(prepared[-1], tokens, count)
        return prepared

    def _prepare(self, request: Request, prompt: Prompt, capacity: Capacity) -> PreparedPrompt:
        chat = prompt if isinstance(prompt, Chat) else None
        if isinstance(prompt, str):
            self.vision.spell(prompt, [], "prompt")  # which refuses pads
        text = self.render(prompt) if isinstance(prompt, Chat) else prompt
        tokens, media = self._tokens(text, chat, request.add_special_tokens and not chat, capacity)

        opened = None
        if chat and self._reasons and isinstance(text, str):
            opened = text.rstrip().endswith(reasoning.START)
            if not opened and (chat.continue_final_message or text.rstrip().endswith(reasoning.END)):
                opened = None
        grammar, seconds = self._grammar(request, chat) or (None, 0.0)
        thinking = self._thinking(request.params, opened, grammar, capacity)
        sampling = self._sampling(request.params, len(tokens), capacity, grammar, thinking)
        marks = self._marks(tokens) if chat and self._marks else []
        return PreparedPrompt(request, tokens, sampling, chat, opened, seconds, media, marks)

    def _tokens(
        self, prompt: str | list[int], chat: Chat | None, add_special_tokens: bool, capacity: Capacity
    ) -> tuple[list[int], list[Media]]:
        limit, whole, field = capacity.max_model_len, True, "messages" if chat else "prompt"
        if isinstance(prompt, str):
            if not prompt.isascii():
                _check_text(prompt, field)
            prompt, whole = self.tokenizer.encode_within(prompt, limit, add_special_tokens)
        prompt, media = self.with_media(prompt, chat)
        if not prompt:
            raise RequestError(f"{field} has no tokens; give at least one", field)
        if len(prompt) >= limit:
            raise RequestError(
                f"prompt is too long: {len(prompt)} tokens{'' if whole else ' and more'} > {limit - 1} maximum. "
                f"This model's maximum context length is {limit} tokens, the reply included; shorten the {field}",
                field,
                code="context_length_exceeded",
            )
        return check_token_ids(prompt, capacity.vocab_size, field), media

    def _grammar(self, request: Request, chat: Chat | None) -> Grammar | None:
        params = request.params
        if params.structured_outputs is None and not (chat and chat.enforces_calls):
            return None
        for name in ("ignore_eos", "min_tokens"):
            if getattr(params, name):
                raise RequestError(f"{name} cannot be used with a grammar, which decides where the reply ends", name)
        if chat and (shape := params.structured_outputs) and shape.is_json and _has_begun_json(chat):
            field = request.format_field
            raise RequestError(f"{field} starts the JSON anew; leave it out of the message that is continued", field)
        writer = GrammarWriter(self.grammar_trials, self.tokenizer, self.tool_format)
        return writer.write(params.structured_outputs, request.format_field, chat)

    def _thinking(
        self, params: SamplingParams, opened: bool | None, grammar: str | None, capacity: Capacity
    ) -> Thinking | None:
        budget = params.thinking_token_budget
        if opened is None or (grammar is None and budget is None):
            return None
        start, end = self.tokenizer.token_id(reasoning.START), self.tokenizer.token_id(reasoning.END)
        if start is not None and end is not None:
            gap = self.tokenizer.encode(reasoning.GAP, add_special_tokens=False)
            budget = None if budget is None else int(min(budget, capacity.max_model_len))
            return Thinking(start, end, opened, budget, gap[0] if len(gap) == 1 else None)
        if budget is not None or opened:
            raise RequestError(
                f"a thinking budget, or thinking before a grammar, needs {reasoning.END} to be one token, "
                "and here it is not; turn thinking off",
                "thinking_token_budget",
            )
        return None

    def _sampling(
        self, params: SamplingParams, length: int, capacity: Capacity, grammar: str | None, thinking: Thinking | None
    ) -> Sampling:
        vocabulary, room = capacity.vocab_size, capacity.max_model_len - length
        values = self.defaults.fill(params)
        wanted = (self.defaults.max_tokens or room) if params.max_tokens is None else params.max_tokens
        max_tokens = int(min(max(wanted, 1), room))  # a request for none still runs its prompt, for its logprobs
        stops = set(check_token_ids(params.stop_token_ids or (), vocabulary, "stop_token_ids"))
        if not params.ignore_eos:
            stops |= {token for token in self.end_tokens if token < vocabulary}
        biases = params.logit_bias or {}
        biased = check_token_ids(biases, vocabulary, "logit_bias")
        greedy = values["temperature"] < _COLDEST or values["top_p"] == 0
        return Sampling(
            max_tokens=max_tokens,
            min_tokens=int(min(params.min_tokens, max_tokens)),
            seed=_SEEDS.getrandbits(63) if params.seed is None else int(params.seed),
            temperature=0.0 if greedy else float(values["temperature"]),
            top_k=int(values["top_k"]) if not greedy and 0 < values["top_k"] < vocabulary else 0,
            top_p=1.0 if greedy else float(values["top_p"]),
            min_p=0.0 if greedy else float(values["min_p"]),
            presence_penalty=float(params.presence_penalty),
            frequency_penalty=float(params.frequency_penalty),
            repetition_penalty=float(values["repetition_penalty"]),
            logit_bias=dict(zip(biased, map(float, biases.values()), strict=True)),
            stop_token_ids=sorted(stops),
            logprobs=None if params.logprobs is None else int(min(params.logprobs, vocabulary)),
            prompt_logprobs=None if params.prompt_logprobs is None else int(min(params.prompt_logprobs, vocabulary)),
            grammar=grammar,
            thinking=thinking,
        )


def _has_begun_json(chat: Chat) -> bool:
    content = chat.messages[-1].content
    text = content if chat.continue_final_message and isinstance(content, str) else ""
    return text.count("{") > text.count("}") or text.count("[") > text.count("]")


def _check_totals(prompt: PreparedPrompt, tokens: int, sequences: int) -> None:
    sampling = prompt.sampling
    scores_each = 0 if sampling.prompt_logprobs is None else sampling.prompt_logprobs + 1
    for what, total, limit in (
        ("prompt tokens", tokens, limits.TOTAL_PROMPT_TOKENS),
        ("prompt logprobs", tokens * scores_each, limits.TOTAL_PROMPT_LOGPROBS),
        ("characters of grammar", len(sampling.grammar or "") * sequences, limits.TOTAL_GRAMMAR_CHARS),
        ("bytes of decoded media", prompt.media_bytes * sequences, limits.TOTAL_MEDIA_BYTES),
    ):
        if total > limit:
            raise RequestError(f"prompts times n come to more than {limit} {what}; split the request", "n")


def check_token_ids(tokens: Iterable[int], vocabulary: int, field: str) -> list[int]:
    """`tokens` as plain integers, each inside the vocabulary."""
    try:
        ids = list(map(operator.index, tokens))
    except TypeError as error:
        raise RequestError(f"{field} must hold token ids: {error}", field) from error
    if ids and (min(ids) < 0 or max(ids) >= vocabulary):
        stray = next(token for token in ids if not 0 <= token < vocabulary)
        raise RequestError(f"{field} has the token id {stray!r:.30}, outside 0 to {vocabulary - 1}", field)
    return ids


def _check_text(text: str, field: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"{field} is not valid Unicode at character {error.start}", field) from error
