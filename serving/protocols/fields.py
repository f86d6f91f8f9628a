"""Request fields that several protocols share: OpenAI's sampling values, and vLLM's additions to them."""

from typing import Annotated, Any, Literal

import msgspec

from moeray.serving import limits
from moeray.serving.errors import RequestError, unsupported
from moeray.serving.generation.request import Prompt, Request
from moeray.serving.protocols.wire import Json
from moeray.serving.sampling_params import SamplingParams, StructuredOutputsParams

TokenCount = Annotated[int, msgspec.Meta(ge=1, le=2**63 - 1)]
TopLogprobs = Annotated[int, msgspec.Meta(ge=0, le=limits.LOGPROBS)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

REFUSED_EVERYWHERE = (
    "allowed_token_ids",
    "bad_words",
    "chat_template",
    "guided_grammar",
    "logits_processors",
    "prompt_embeds",
    "truncate_prompt_tokens",
    "use_beam_search",
)


class StructuredOutputs(msgspec.Struct):
    json: Json | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: Any = None
    structural_tag: Any = None


class GenerationFields(msgspec.Struct, kw_only=True):
    """What all four protocols take."""

    model: str | None = None
    stream: bool = False
    seed: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] = {}
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    thinking_token_budget: int | None = None

    structured_outputs: StructuredOutputs | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    priority: int = 0
    cache_salt: str = ""

    def build(self, prompts: list[Prompt], shapes: dict[str, StructuredOutputsParams | None], **params: Any) -> Request:
        """`shapes` has the protocol's own field for the form of the reply, and `params` its other values."""
        given = {name: shape for name, shape in (shapes | self._shapes()).items() if shape is not None}
        if len(given) > 1:
            raise RequestError(f"{' and '.join(given)} cannot be used together", next(iter(given)))
        field, shape = next(iter(given.items()), ("structured_outputs", None))
        values: Json = {name: getattr(self, name) for name in _SAMPLING_FIELDS} | params | {"structured_outputs": shape}
        return Request(
            prompts=prompts,
            params=SamplingParams(**values),
            priority=self.priority,
            cache_salt=self.cache_salt,
            format_field=field,
        )

    def _shapes(self) -> dict[str, StructuredOutputsParams | None]:
        shapes: dict[str, StructuredOutputsParams | None] = {}
        if (given := self.structured_outputs) is not None:
            for name in ("grammar", "structural_tag"):
                if getattr(given, name):
                    raise unsupported(f"structured_outputs.{name}", "use json, json_object, regex or choice")
            shapes["structured_outputs"] = StructuredOutputsParams(
                json=given.json, json_object=bool(given.json_object), regex=given.regex, choice=given.choice
            )
        for name in ("json", "regex", "choice"):
            if (value := getattr(self, f"guided_{name}")) is not None:
                shapes[f"guided_{name}"] = StructuredOutputsParams(**{name: value})
        return shapes


_SAMPLING_FIELDS = [name for name in GenerationFields.__struct_fields__ if name in SamplingParams.__dataclass_fields__]


class SchemaHolder(msgspec.Struct):
    schema: Json | None = None


class ResponseFormat(msgspec.Struct):
    """Chat nests the schema in `json_schema`; Responses and Anthropic do not."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: SchemaHolder | None = None
    schema: Json | None = None


def shape_of(field: str, form: ResponseFormat | None) -> dict[str, StructuredOutputsParams | None]:
    if form is None or form.type == "text":
        return {}
    if form.type == "json_object":
        return {field: StructuredOutputsParams(json_object=True)}
    schema = form.json_schema.schema if form.json_schema else form.schema
    if schema is None:
        raise RequestError(f"{field} of type json_schema needs a schema", field)
    return {field: StructuredOutputsParams(json=schema)}


def effort_options(effort: Effort | None, template_kwargs: Json) -> Json:
    """A `Chat`'s fields for an effort. `none` turns thinking off; the level itself is for templates that read it."""
    if effort is None:
        return {"template_kwargs": template_kwargs}
    return {"thinking": effort != "none", "template_kwargs": {"reasoning_effort": effort} | template_kwargs}
