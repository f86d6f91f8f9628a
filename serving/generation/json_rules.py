"""JSON Schemas and strings, in the syntax of llguidance's grammars."""

import json
import re

from moeray.serving.parsing.schemas import Schema, rewritten

# Free white space lets a weak model pad for ever; these are the separators that `json.dumps` writes.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}
LOOK_AROUND = re.compile(r"\(\?<?[=!]")  # Rust's regexes have none, and Zod writes one for every email address


def json_rule(schema: Schema, lenient: bool = False) -> str:
    """`lenient` passes over keywords that a grammar cannot express, such as `uniqueItems`."""
    schema = rewritten(schema, _without_look_around) if lenient else schema
    return "%json " + json.dumps(schema | {"x-guidance": _JSON_OPTIONS | {"lenient": lenient}}, ensure_ascii=False)


def _without_look_around(schema: Schema) -> Schema:
    if isinstance(pattern := schema.get("pattern"), str) and LOOK_AROUND.search(pattern):
        return {key: member for key, member in schema.items() if key != "pattern"}
    return schema


def literal(text: str) -> str:
    """A JSON string, but for DEL, which the grammar's syntax takes only as an escape."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f") if text else ""
