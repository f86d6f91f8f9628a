"""Writes structured outputs and enforced tool calls as one llguidance grammar, and refuses one that cannot compile."""

import json
import re
from typing import Any, NamedTuple

import msgspec

from moeray.serving import limits
from moeray.serving.errors import RequestError
from moeray.serving.generation.grammar_trial import GrammarRefusedError, GrammarTrials
from moeray.serving.generation.json_rules import json_rule, literal
from moeray.serving.generation.request import Chat, Tool
from moeray.serving.generation.tagged_rules import TaggedRules
from moeray.serving.parsing.tool_formats import ToolFormat
from moeray.serving.sampling_params import StructuredOutputsParams
from moeray.serving.text.tokenizer import Tokenizer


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
                try:
                    rules |= self._calls(self._form, tools, chat)
                except (GrammarRefusedError, RecursionError) as cause:
                    raise RequestError(f"the grammar of tools cannot be enforced: {cause}", "tools") from None
                may_speak_first = bool(choices) and shape is None and self._form.opener_required
                rules |= self._opening(self._form, may_speak_first)
                choices.append("opening calls")
                if may_speak_first and self._form.bare:  # the model may leave out the opener, and the list too
                    choices += ["calls", "call"]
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
        text = rf"/\s*[^\s{re.escape(form.bare)}](?s:.*)/" if form.bare else "/(?s:.+)/"
        return f"{text} & ~(/(?s:.*)/ ({' | '.join(map(literal, form.openers))}) /(?s:.*)/)"

    def _calls(self, form: ToolFormat, tools: list[Tool], chat: Chat) -> dict[str, str]:
        """The rule `calls`, which starts after the first opener."""
        rules, tagged = {}, form.tags and TaggedRules(form.tags, self._pieces)
        for place, tool in enumerate(tools):
            schema: dict[str, Any] = {}
            if tool.strict or chat.tool_choice == "required":
                schema = tool.parameters or {"additionalProperties": False}
            if tagged:
                rules[f"call_{place}"] = tagged.call(tool.name, schema, bool(tool.strict))
            else:
                head = f'{{"name": {json.dumps(tool.name, ensure_ascii=False)}, "{form.arguments_key}": '
                arguments = json_rule({"type": "object"} | schema, lenient=not tool.strict)
                rules[f"call_{place}"] = f'{literal(head)} {arguments} "}}"'
        rules |= {"call": " | ".join(rules)} | (tagged.rules if tagged else {})

        several = chat.parallel_tool_calls and not (
            chat.tool_choice == "required" and chat.allowed_tools == [tool.name]
        )
        inner = f"call ({literal(form.between)} call)*" if several and form.between is not None else "call"
        opener, closer = (" ".join(self._pieces(text)) for text in (form.openers[0], form.closer))
        rules["group"] = f"{literal(form.before)} {inner} {literal(form.after)} {closer}"
        rules["calls"] = rf'group ("\n" {opener} group)*' if several and form.between is None else "group"
        return rules

    def _opening(self, form: ToolFormat, may_speak_first: bool) -> dict[str, str]:
        """The rule `opening`: what may come before the first opener, and that opener in any of its spellings."""
        if not form.opener_required:
            return {"opening": '""'}
        lead = "TEXT?" if may_speak_first else f"{literal(form.lead)}?" if form.lead else ""
        rules, spellings = {}, []
        for place, (first, *rest) in enumerate(map(self._pieces, form.openers)):
            start = f"{lead} {first}"
            if not first.startswith("<["):  # one lexeme, as TEXT alone would swallow `first`
                rules[f"LEAD_{place}"], start = start, f"LEAD_{place}"
            spellings.append(" ".join([start, *rest]))
        return rules | {"opening": " | ".join(spellings)}

    def _pieces(self, text: str) -> list[str]:
        """`text` as literals, and as ids where it has a marker token, which no literal matches."""
        return [literal(own) if isinstance(own, str) else f"<[{own}]>" for own in self._tokenizer.split_markers(text)]


def _shape(shape: StructuredOutputsParams, field: str) -> dict[str, str]:
    """The rule `answer`, and any that it needs."""
    if shape.regex is not None:
        from llguidance import regex_to_lark

        return {"answer": f"/{regex_to_lark(shape.regex, 'd')}/" if shape.regex else '""'}  # \d is 0 to 9
    if shape.choice is not None:
        if not shape.choice:
            raise RequestError(f"{field} has no choices; give at least one", field)
        choices = [literal(choice) or '""' for choice in shape.choice]
        return {"answer": "CHOICE", "CHOICE": " | ".join(choices)}  # as one lexeme, for which there is no limit of 2000
    if shape.json is None:
        return {"answer": json_rule({"type": "object"})}
    try:
        schema = msgspec.json.decode(shape.json, type=dict) if isinstance(shape.json, str) else shape.json
        return {"answer": json_rule(schema)}
    except (ValueError, TypeError, RecursionError) as error:
        raise RequestError(f"the schema in {field} is not a JSON object: {error}", field) from error
