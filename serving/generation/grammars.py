"""Writes structured outputs and enforced tool calls as one llguidance grammar, and refuses one that cannot compile."""

import json
import re
from typing import Any, NamedTuple

import msgspec

from moeray.serving import limits
from moeray.serving.errors import RequestError
from moeray.serving.generation.grammar_trial import GrammarRefusedError, GrammarTrials
from moeray.serving.generation.request import Chat, Tool
from moeray.serving.parsing.tool_formats import ToolFormat
from moeray.serving.sampling_params import StructuredOutputsParams
from moeray.serving.text.tokenizer import Tokenizer

# Free white space lets a weak model pad for ever; these are the separators that `json.dumps` writes.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}
_LOOK_AROUND = re.compile(r"\(\?<?[=!]")  # Rust's regexes have none, and Zod writes one for every email address


class Grammar(NamedTuple):
    source: str  # in Lark's syntax
    compile_seconds: float


class GrammarWriter:
    def __init__(self, trials: GrammarTrials, tokenizer: Tokenizer, tool_format: ToolFormat | None) -> None:
        self._tokenizer = tokenizer
        self._form = tool_format
        self._trials = trials

    def write(self, shape: StructuredOutputsParams | None, field: str, chat: Chat | None) -> Grammar:
        """The grammar of an answer that has `shape` (which the client calls `field`), or is calls to `chat`'s tools."""
        rules: dict[str, str] = {}
        choices = []
        if shape is not None:
            rules |= _shape(shape, field)
            choices = ["answer"]
        if chat is not None and chat.offers_tools and self._form is not None:
            if shape is None:
                rules |= {"answer": "TEXT", "TEXT": self._free_text(self._form)}
            choices = [] if chat.tool_choice == "required" else ["answer"]
            if tools := [tool for tool in chat.tools if chat.allowed_tools is None or tool.name in chat.allowed_tools]:
                rules |= self._calls(self._form, tools, chat)
                may_speak_first = choices and shape is None and self._form.opener_required
                choices.append("answer? calls" if may_speak_first else "calls")
        lark = "\n".join([f"start: {' | '.join(choices)}", *(f"{name}: {rule}" for name, rule in rules.items())])
        return self._checked(lark, [field] * (shape is not None) + ["tools"] * ("calls" in rules or shape is None))

    def _checked(self, lark: str, fields: list[str]) -> Grammar:
        try:
            if (size := len(lark.encode())) > limits.GRAMMAR_BYTES:
                raise GrammarRefusedError(f"it has {size} bytes, and the limit is {limits.GRAMMAR_BYTES}")
            return Grammar(lark, self._trials.seconds(lark))
        except GrammarRefusedError as cause:
            raise RequestError(
                f"the grammar of {' and '.join(fields)} cannot be enforced: {cause}", fields[0]
            ) from None

    def _free_text(self, form: ToolFormat) -> str:
        """Any text that the parser would not take for a call."""
        text = rf"/\s*[^\s\{form.bare}](?s:.*)/" if form.bare else "/(?s:.+)/"
        return f"{text} & ~(/(?s:.*)/ ({' | '.join(map(_literal, form.openers))}) /(?s:.*)/)"

    def _calls(self, form: ToolFormat, tools: list[Tool], chat: Chat) -> dict[str, str]:
        rules = {}
        for place, tool in enumerate(tools):
            head = f'{{"name": {json.dumps(tool.name, ensure_ascii=False)}, "{form.arguments_key}": '
            schema: dict[str, Any] = {}
            if tool.strict or chat.tool_choice == "required":
                schema = tool.parameters or {"additionalProperties": False}
            arguments = _json({"type": "object"} | schema, lenient=not tool.strict)
            rules[f"call_{place}"] = f'{_literal(head)} {arguments} "}}"'
        rules["call"] = " | ".join(rules)

        several = chat.parallel_tool_calls and not (
            chat.tool_choice == "required" and chat.allowed_tools == [tool.name]
        )
        inner = f"call ({_literal(form.between)} call)*" if several and form.between else "call"
        opener = self._marker(form.openers[0]) if form.opener_required else ""
        rules["group"] = f"{opener} {_literal(form.before)} {inner} {_literal(form.after)} {self._marker(form.closer)}"
        rules["calls"] = r'group ("\n" group)*' if several and form.between is None else "group"
        return rules

    def _marker(self, text: str) -> str:
        token = self._tokenizer.token_id(text) if text.startswith("<") else None
        return _literal(text) if token is None else f"<[{token}]>"


def _shape(shape: StructuredOutputsParams, field: str) -> dict[str, str]:
    """The rule `answer`, and any that it needs."""
    if shape.regex is not None:
        from llguidance import regex_to_lark

        return {"answer": f"/{regex_to_lark(shape.regex, 'd')}/" if shape.regex else '""'}  # \d is 0 to 9
    if shape.choice is not None:
        if not shape.choice:
            raise RequestError(f"{field} has no choices; give at least one", field)
        choices = [json.dumps(choice, ensure_ascii=False) for choice in shape.choice]
        return {"answer": "CHOICE", "CHOICE": " | ".join(choices)}  # as one lexeme, for which there is no limit of 2000
    if shape.json is None:
        return {"answer": _json({"type": "object"})}
    try:
        schema = msgspec.json.decode(shape.json, type=dict) if isinstance(shape.json, str) else shape.json
        return {"answer": _json(schema)}
    except (ValueError, TypeError, RecursionError) as error:
        raise RequestError(f"the schema in {field} is not a JSON object: {error}", field) from error


def _json(schema: dict[str, Any], lenient: bool = False) -> str:
    """`lenient` passes over keywords that a grammar cannot express, such as `uniqueItems`."""
    schema = _without_look_arounds(schema) if lenient else schema
    return "%json " + json.dumps(schema | {"x-guidance": _JSON_OPTIONS | {"lenient": lenient}}, ensure_ascii=False)


def _without_look_arounds(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_look_arounds(member) for member in value]
    if not isinstance(value, dict):
        return value
    return {
        key: member if key in ("const", "enum") else _without_look_arounds(member)
        for key, member in value.items()
        if not (key == "pattern" and isinstance(member, str) and _LOOK_AROUND.search(member))
    }


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""
