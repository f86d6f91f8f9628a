"""The ways in which model families write tool calls."""

import json
from dataclasses import dataclass
from typing import Any

from moeray.errors import StartupError


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """Calls are JSON objects with a name and arguments: `opener before CALL (between CALL)* after closer`."""

    openers: tuple[str, ...]  # the first is the one that the model was taught
    closer: str = ""
    before: str = ""
    after: str = ""
    between: str | None = None  # None gives each call an opener and a closer of its own
    bare: str = ""  # a reply that starts with this character may be calls with no opener
    opener_required: bool = True
    arguments_key: str = "arguments"
    one_call_per_turn: bool = False  # the template refuses a message with two calls

    def write(self, calls: list[tuple[str, Any]]) -> str:
        """(name, arguments) pairs, as the model would have written them."""
        objects = [json.dumps({"name": name, self.arguments_key: value}, ensure_ascii=False) for name, value in calls]
        groups = objects if self.between is None else [self.between.join(objects)]
        opener = self.openers[0] if self.opener_required else ""
        return "\n".join(opener + self.before + group + self.after + self.closer for group in groups)


HERMES = ToolFormat(openers=("<tool_call>",), before="\n", after="\n", closer="</tool_call>")
GRANITE = ToolFormat(openers=("<|tool_call|>", "<tool_call>"), before="[", between=", ", closer="]", bare="[")
LLAMA = ToolFormat(
    openers=("<|python_tag|>",),
    between="; ",
    bare="{",
    opener_required=False,
    arguments_key="parameters",
    one_call_per_turn=True,
)

_BY_PARSER_NAME = {"hermes": HERMES, "granite": GRANITE, "llama3_json": LLAMA}


def tool_format(template: str, parser_name: str | None) -> ToolFormat | None:
    """The format that is named, or else the one that the template teaches."""
    if parser_name is not None:
        if parser_name not in _BY_PARSER_NAME:
            raise StartupError(f"--tool-call-parser {parser_name} is unknown; use {', '.join(_BY_PARSER_NAME)}")
        return _BY_PARSER_NAME[parser_name]
    if "<|tool_call|>" in template:
        return GRANITE
    if "<tool_call>" in template and "<function=" not in template:
        return HERMES
    if "ipython" in template and "parameters" in template:
        return LLAMA
    return None
