"""The ways in which model families write tool calls."""
# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)

import json
from dataclasses import dataclass, replace
from typing import Any

from moeray.errors import StartupError


@dataclass(frozen=True, kw_only=True)
class Parameters:
    """Arguments as `start KEY as_text VALUE end`, one to a line: strings raw, and all else in JSON after `as_json`."""

    start: str
    as_text: str
    as_json: str  # if it equals `as_text`, only the tool's schema tells a value's type
    end: str
    none: str = ""  # stands in a call that has no arguments

    def write(self, arguments: dict[str, Any]) -> str:
        values = (
            self.as_text + own if isinstance(own, str) else self.as_json + dump(own) for own in arguments.values()
        )
        lines = (f"{self.start}{key}{value}{self.end}\n" for key, value in zip(arguments, values, strict=True))
        return "".join(lines) or self.none


@dataclass(frozen=True, kw_only=True)
class Tags:
    """A call as `start NAME name_end ARGUMENTS end`."""

    start: str
    name_end: str
    end: str
    parameters: Parameters | None = None  # without them, the arguments are a JSON object
    numbered: bool = False  # NAME is `functions.NAME:NUMBER`, which is also the call's id


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """`opener before CALL (between CALL)* after closer`. Without `tags`, a call is a JSON object."""

    openers: tuple[str, ...]  # the first is the one that the model was taught
    closer: str = ""
    before: str = ""
    after: str = ""
    between: str | None = None  # None gives each call an opener and a closer of its own
    lead: str = ""  # comes before the first opener even when there is no text
    tags: Tags | None = None
    bare: str = ""  # a reply that starts with one of these characters may be calls with no opener
    opener_required: bool = True
    arguments_key: str = "arguments"
    one_call_per_turn: bool = False  # the template refuses a message with two calls
    needs_listing: bool = False  # the family's own templates tell the model of no tools

    @property
    def markers(self) -> list[str]:
        """The strings that a parser looks for."""
        own = [self.tags.start, self.tags.name_end, self.tags.end] if self.tags else []
        return [*self.openers, self.closer, *own]

    def is_closing(self, text: str) -> bool:
        """Whether `text` is the tag that ends a call, or a group of them."""
        ends = self.closer, self.tags.end if self.tags else ""
        return (tag := text.strip()).startswith("<") and any(end.rstrip().endswith(tag) for end in ends)

    def write(self, calls: list[tuple[str, Any]]) -> str:
        """(name, arguments) pairs, as the model would have written them."""
        written = [self._write_call(name, arguments, number) for number, (name, arguments) in enumerate(calls)]
        groups = written if self.between is None else [self.between.join(written)]
        opener = self.openers[0] if self.opener_required else ""
        return self.lead + "\n".join(opener + self.before + group + self.after + self.closer for group in groups)

    def _write_call(self, name: str, arguments: Any, number: int) -> str:
        if (tags := self.tags) is None:
            return dump({"name": name, self.arguments_key: arguments})
        body = tags.parameters.write(as_mapping(arguments)) if tags.parameters else dump(arguments)
        return tags.start + (numbered(name, number) if tags.numbered else name) + tags.name_end + body + tags.end


def dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def numbered(name: str, number: int | str) -> str:
    return f"functions.{name}:{number}"


def as_mapping(arguments: Any) -> dict[str, Any]:
    """Parameters need names. Those of a past call may have none, if it was cut short."""
    return arguments if isinstance(arguments, dict) else {"arguments": arguments}


def _dsml(block: str, space: str = "") -> ToolFormat:
    tag = "｜DSML｜" + space
    parameters = Parameters(
        start=f'<{tag}parameter name="', as_text='" string="true">', as_json='" string="false">',
        end=f"</{tag}parameter>", none="\n",
    )  # fmt: skip
    return ToolFormat(
        openers=(f"<{tag}{block}>",), closer=f"</{tag}{block}>", before="\n", between="\n", after="\n", lead="\n\n",
        tags=Tags(start=f'<{tag}invoke name="', name_end='">\n', end=f"</{tag}invoke>", parameters=parameters),
    )  # fmt: skip


HERMES = ToolFormat(openers=("<tool_call>",), before="\n", after="\n", closer="</tool_call>")
GRANITE = ToolFormat(openers=("<|tool_call|>", "<tool_call>"), before="[", between=", ", closer="]", bare="[{")
LLAMA = ToolFormat(
    openers=("<|python_tag|>",),
    between="; ",
    bare="{",
    opener_required=False,
    arguments_key="parameters",
    one_call_per_turn=True,
)
QWEN_XML = replace(
    HERMES,
    tags=Tags(
        start="<function=",
        name_end=">\n",
        end="</function>",
        parameters=Parameters(start="<parameter=", as_text=">\n", as_json=">\n", end="\n</parameter>"),
    ),
)
DEEPSEEK_V31 = ToolFormat(
    openers=("<｜tool▁calls▁begin｜>",),
    closer="<｜tool▁calls▁end｜>",
    between="",
    tags=Tags(start="<｜tool▁call▁begin｜>", name_end="<｜tool▁sep｜>", end="<｜tool▁call▁end｜>"),
    needs_listing=True,
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V31,
    between="\n",
    tags=Tags(
        start="<｜tool▁call▁begin｜>function<｜tool▁sep｜>", name_end="\n```json\n", end="\n```<｜tool▁call▁end｜>"
    ),
)
DEEPSEEK_V32, DEEPSEEK_V4, DEEPSEEK_V41 = _dsml("function_calls"), _dsml("tool_calls"), _dsml("calls", " ")
KIMI_K2 = ToolFormat(
    openers=("<|tool_calls_section_begin|>",),
    closer="<|tool_calls_section_end|>",
    between="",
    tags=Tags(
        start="<|tool_call_begin|>", name_end="<|tool_call_argument_begin|>", end="<|tool_call_end|>", numbered=True
    ),
)

BY_PARSER_NAME = {
    "hermes": HERMES,
    "qwen3_xml": QWEN_XML,
    "qwen3_coder": QWEN_XML,
    "granite": GRANITE,
    "llama3_json": LLAMA,
    "deepseek_v3": DEEPSEEK_V3,
    "deepseek_v31": DEEPSEEK_V31,
    "deepseek_v32": DEEPSEEK_V32,
    "deepseek_v4": DEEPSEEK_V4,
    "deepseek_v41": DEEPSEEK_V41,
    "kimi_k2": KIMI_K2,
}
# The first format whose strings are all in a template is the one that it teaches.
_SIGNS = [
    (DEEPSEEK_V32, ["｜DSML｜", "function_calls>"]),
    (DEEPSEEK_V41, ["｜DSML｜", " calls>"]),
    (DEEPSEEK_V4, ["｜DSML｜"]),
    (DEEPSEEK_V3, ["<｜tool▁calls▁begin｜>", "```json"]),
    (DEEPSEEK_V31, ["<｜tool▁calls▁begin｜>"]),
    (KIMI_K2, ["<|tool_calls_section_begin|>"]),
    (GRANITE, ["<|tool_call|>"]),
    (QWEN_XML, ["<tool_call>", "<function="]),
    (HERMES, ["<tool_call>"]),
    (LLAMA, ["ipython", "parameters"]),
]


def tool_format(template: str, parser_name: str | None) -> ToolFormat | None:
    """The format that is named, or else the one that the template teaches."""
    if parser_name is None:
        return next((form for form, signs in _SIGNS if all(sign in template for sign in signs)), None)
    if parser_name not in BY_PARSER_NAME:
        raise StartupError(f"--tool-call-parser {parser_name} is unknown; use {', '.join(BY_PARSER_NAME)}")
    return BY_PARSER_NAME[parser_name]
