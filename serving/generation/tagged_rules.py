"""The grammar of one call, in a format that marks its parts with tags."""

from collections.abc import Callable
from typing import Any

from moeray.serving import limits
from moeray.serving.generation.grammar_trial import GrammarRefusedError
from moeray.serving.generation.json_rules import LOOK_AROUND, json_rule, literal
from moeray.serving.parsing import schemas
from moeray.serving.parsing.schemas import Schema
from moeray.serving.parsing.tool_formats import Parameters, Tags, numbered

# JSON's own grammar enforces these inside a value, but not on raw text or on the arguments as a whole.
_BEYOND_TAGS = (
    *("$ref", "allOf", "anyOf", "oneOf", "not", "if", "dependentRequired", "dependentSchemas", "dependencies"),
    *("minProperties", "maxProperties", "patternProperties", "propertyNames", "unevaluatedProperties"),
)


class TaggedRules:
    """`spell` gives a string as literals and the ids of marker tokens. What calls share gathers in `rules`."""

    def __init__(self, tags: Tags, spell: Callable[[str], list[str]]) -> None:
        self.rules: dict[str, str] = {}
        self._names: dict[str, str] = {}
        self._tags, self._pieces, self._size = tags, spell, 0

    def call(self, name: str, schema: Schema, strict: bool) -> str:
        tags = self._tags
        head = self._spell(tags.start + name + tags.name_end)
        if tags.numbered:
            head = f"{self._spell(tags.start + numbered(name, ''))} /[0-9]{{1,6}}/ {self._spell(tags.name_end)}"
        if tags.parameters is None:
            body = json_rule({"type": "object"} | schema, lenient=not strict)
        else:
            objects = schemas.alternatives(schema, schema, exact=strict)
            body = _either([self._arguments(tags.parameters, own, schema, strict) for own in objects])
        return f"{head} {body} {self._spell(tags.end)}"

    def _spell(self, text: str) -> str:
        return " ".join(self._pieces(text))

    def _named(self, kind: str, rule: str, options: str = "") -> str:
        """Each parameter repeats what it refers to, so a small schema can make a vast grammar."""
        if rule not in self._names:
            self._names[rule] = name = f"{kind}_{len(self.rules)}"
            self.rules[name + options] = rule
            self._size += len(rule)
        if self._size > limits.GRAMMAR_BYTES:
            raise GrammarRefusedError(f"it has more than {limits.GRAMMAR_BYTES} bytes, which is the limit")
        return self._names[rule]

    def _terminal(self, pattern: str) -> str:
        return self._named("PIECE", pattern)

    def _arguments(self, form: Parameters, schema: Schema, root: Schema, strict: bool) -> str:
        """The declared ones in their order, and then others if the schema invites them."""
        _check_enforceable(schema, strict)
        needed = schemas.required(schema)
        declared = schemas.properties(schema)
        declared = declared | {name: True for name in needed if name not in declared}
        *start, before_key = self._pieces(form.start)
        lines = []
        for key, own in declared.items():
            if own is not False:
                line = self._parameter(form, start, f"{before_key} {literal(key)}", own, root, strict)
                lines.append(line if key in needed else f"{line}?")
        if (extra := schema.get("additionalProperties", not declared)) is not False:
            others = f" & ~({' | '.join(map(literal, declared))})" if declared else ""
            key = rf'{before_key} (/[^\s"<>]{{1,64}}/{others})'
            lines.append(self._parameter(form, start, key, extra, root, strict) + "*")
        return f"{' '.join(lines)} {literal(form.none)}?" if form.none else " ".join(lines) or '""'

    def _parameter(self, form: Parameters, start: list[str], key: str, schema: Any, root: Schema, strict: bool) -> str:
        as_text, as_json = (self._terminal(f"{key} {literal(ending)}") for ending in (form.as_text, form.as_json))
        choices = []
        for own in schemas.alternatives(schema, root, exact=strict):
            if "string" in (types := schemas.types(own)):
                choices.append(f"{as_text} {self._text_and_end(form.end, own, strict)}")
            if types - {"string"}:
                others = {"type": sorted(types - {"string"})} if "string" in types else {}
                value = self._named("value", json_rule(_standing_alone(own | others, root), lenient=not strict))
                choices.append(f"{as_json} {value} {self._spell(form.end)}")
        return rf'({" ".join(start)} {_either(choices)} "\n")'

    def _text_and_end(self, end: str, schema: Schema, strict: bool) -> str:
        """The lexer would take the start of `end` for more text, so the two are one terminal."""
        text, (closing, *rest) = _raw_text(schema, strict), self._pieces(end)
        if rest:  # a marker token comes next, which no text matches
            return " ".join([self._terminal(f"{text} {closing}"), *rest])
        if not schema.keys() & {"minLength", "pattern"}:  # as the parser does, take a tag that lacks its newline
            closing = f"({closing} | {literal(end.strip())})"
        return self._named("text", self._terminal(f"{text} {closing}"), "[lazy]")


def _either(choices: list[str]) -> str:
    if not choices:
        raise GrammarRefusedError("a parameter allows no value, or has too many alternatives")
    return f"({' | '.join(choices)})"


def _check_enforceable(schema: Schema, strict: bool) -> None:
    if strict and (keyword := next((keyword for keyword in _BEYOND_TAGS if keyword in schema), None)):
        raise GrammarRefusedError(f"this model's form of a call cannot express {keyword} there")


def _raw_text(schema: Schema, strict: bool) -> str:
    _check_enforceable(schema, strict)
    if (values := schemas.listed_values(schema)) is not None:
        return _either([literal(value) or '""' for value in values if isinstance(value, str)])
    least, most = (own if type(own := schema.get(key)) is int else "" for key in ("minLength", "maxLength"))
    text, pattern = f"/(?s:.{{{least or 0},{most}}})/", schema.get("pattern")
    if not isinstance(pattern, str) or (LOOK_AROUND.search(pattern) and not strict):
        return text
    from llguidance import regex_to_lark

    before, after = ("" if anchored else "(?s:.*)" for anchored in (pattern.startswith("^"), pattern.endswith("$")))
    return f"({text} & /{before}(?:{regex_to_lark(pattern, 'dw')}){after}/)"


def _standing_alone(schema: Schema, root: Schema) -> Schema:
    """A part of `root`, with all that it refers to."""
    numbers: dict[str, int] = {}
    definitions = {}

    def moved(own: Schema) -> Schema:
        own = {key: member for key, member in own.items() if key != "$defs"}
        if isinstance(reference := own.get("$ref"), str) and (target := schemas.follow(reference, root)) is not None:
            if reference not in numbers:
                numbers[reference] = len(numbers)
                definitions[str(numbers[reference])] = schemas.rewritten(target, moved)
            own["$ref"] = f"#/$defs/{numbers[reference]}"
        return own

    return schemas.rewritten(schema, moved) | ({"$defs": definitions} if definitions else {})
