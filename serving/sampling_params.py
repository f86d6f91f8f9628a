"""How a request picks its tokens and when it ends, as callers of the Python API and the protocols state it."""

from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

from moeray.serving import limits
from moeray.serving.errors import RequestError

_INT_MAX = 2**63 - 1
_WHOLE_RANGES = {
    "n": (1, limits.CHOICES),
    "max_tokens": (0, _INT_MAX),
    "min_tokens": (0, _INT_MAX),
    "seed": (-_INT_MAX - 1, _INT_MAX),
    "top_k": (-1, _INT_MAX),
    "logprobs": (0, limits.LOGPROBS),
    "prompt_logprobs": (0, limits.LOGPROBS),
    "thinking_token_budget": (0, _INT_MAX),
}
_REAL_RANGES = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
}
_NEVER_NONE = {"n", "min_tokens", "presence_penalty", "frequency_penalty"}


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """The form that a reply must take. Give exactly one field."""

    json: dict[str, Any] | str | None = None  # a JSON Schema
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = None

    def __post_init__(self) -> None:
        given = [self.json is not None, bool(self.json_object), self.regex is not None, self.choice is not None]
        if sum(given) != 1:
            raise RequestError(
                "structured_outputs takes exactly one of json, json_object, regex and choice", "structured_outputs"
            )
        check_kind("json", self.json, dict | str | None, "a dict or a string")
        check_kind("regex", self.regex, str | None, "a string")
        check_kind("choice", self.choice, Collection | None, "a list of strings")
        if isinstance(self.choice, str) or not all(isinstance(choice, str) for choice in self.choice or ()):
            raise RequestError(f"choice must be a list of strings, not {self.choice!r:.40}", "choice")

    @property
    def is_json(self) -> bool:
        return self.json is not None or self.json_object


_KINDS: dict[str, tuple[Any, str]] = {
    "logit_bias": (Mapping | None, "a dict"),
    "stop": (Collection | None, "a string or a list of them"),
    "stop_token_ids": (Sequence | Set | None, "a list"),
    "structured_outputs": (StructuredOutputsParams | None, "a StructuredOutputsParams"),
}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Fields keep vLLM's names. A `None` among the sampling values takes the model's generation_config.json."""

    n: int = 1
    max_tokens: int | None = 16  # cut to what the context leaves; None takes all of that
    min_tokens: int = 0
    seed: int | None = None

    temperature: float | None = None
    top_k: int | None = None  # 0 and -1 keep all
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)

    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False

    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True

    structured_outputs: StructuredOutputsParams | None = None
    thinking_token_budget: int | None = None

    def __post_init__(self) -> None:
        for name, (kind, in_words) in _KINDS.items():
            check_kind(name, getattr(self, name), kind, in_words)
        for name, (low, high) in _WHOLE_RANGES.items():
            self._check_range(name, low, high, whole=True)
        for name, (least, most) in _REAL_RANGES.items():
            self._check_range(name, least, most, whole=False)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(f"min_tokens {self.min_tokens} is above max_tokens {self.max_tokens}", "min_tokens")
        check_count("logit_bias", len(self.logit_bias or {}), limits.LOGIT_BIASES)
        for bias in (self.logit_bias or {}).values():
            check_number("logit_bias", bias, -100, 100)
        check_count("stop_token_ids", len(self.stop_token_ids or ()), limits.STOP_TOKENS)
        check_stop_strings("stop", self.stop_strings)
        if self.stop_strings and not self.detokenize:
            raise RequestError("stop strings need detokenize=True; use stop_token_ids", "stop")

    def _check_range(self, name: str, low: float, high: float, *, whole: bool) -> None:
        if (value := getattr(self, name)) is not None or name in _NEVER_NONE:
            check_number(name, value, low, high, whole=whole)

    @property
    def stop_strings(self) -> list[str]:
        return [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop or ()) if stop]


def check_kind(name: str, value: Any, kind: Any, in_words: str) -> None:
    if not isinstance(value, kind):
        raise RequestError(f"{name} must be {in_words}, not {value!r:.40}", name)


def check_number(name: str, value: Any, low: float, high: float, *, whole: bool = False) -> None:
    if not (hasattr(value, "__index__" if whole else "__float__") and low <= value <= high):
        kind = "a whole number" if whole else "a number"
        raise RequestError(f"{name} must be {kind} from {low} to {high}, not {value!r:.40}", name)


def check_count(name: str, count: int, limit: int) -> None:
    if count > limit:
        raise RequestError(f"{name} has {count} entries, and the limit is {limit}", name)


def check_stop_strings(name: str, stops: list[str]) -> None:
    check_count(name, len(stops), limits.STOP_STRINGS)
    if not all(isinstance(stop, str) and len(stop) <= limits.STOP_STRING_CHARS for stop in stops):
        raise RequestError(f"each of {name} must be a string of at most {limits.STOP_STRING_CHARS} characters", name)
