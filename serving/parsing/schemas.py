"""What a tool's JSON Schema says of its arguments' types. A client's schema may be anything, so nothing here fails."""

from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

TYPES = frozenset({"string", "number", "boolean", "null", "array", "object"})
_TYPE_NAMES = {str: "string", int: "number", float: "number", bool: "boolean", list: "array", dict: "object"}
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")  # a name there may be a keyword's
_MOST_WORK = 50_000  # about a millisecond: references may loop, or double at each link


def alternatives(schema: Any, root: Schema, exact: bool = False) -> list[Schema]:
    """Schemas of which a value must fit one, through references, unions and lists of types. Empty if too many.

    Merging the members of an `allOf` keeps only the last of two rules for one thing, so it is not done if `exact`.
    """
    found, pending, work = [], [schema if isinstance(schema, dict) else {}], 0
    while pending:
        key, members = _union(own := pending.pop(), root)
        kept = {name: own[name] for name in own if name != key}
        if not members and not exact and isinstance(parts := own.get("allOf"), list) and parts:
            members = [parts[0] if isinstance(parts[0], dict) else {}]  # one at a time, so that each is followed
            kept, work = kept | {"allOf": parts[1:]}, work + len(parts)
        if not members:
            found.append(own)
        for member in reversed(members):
            pending.append(merged := _merged(kept, member))
            work += 100 + len(merged) + len(properties(merged)) + len(required(merged))
            work += len(listed_values(merged) or ()) // 4
            if work > _MOST_WORK:
                return []
    return found


def _union(schema: Schema, root: Schema) -> tuple[str, list[Schema]]:
    """The first keyword that stands for other schemas, and those."""
    for key in ("$ref", "anyOf", "oneOf", "allOf", "type"):
        members = schema.get(key)
        if key == "$ref":
            members = [follow(members, root)] if isinstance(members, str) else None
        if isinstance(members, list) and (key != "allOf" or len(members) == 1):
            members = [{"type": member} for member in members] if key == "type" else members
            if members := [member for member in members if isinstance(member, dict)]:
                return key, members
    return "", []


def _merged(outer: Schema, inner: Schema) -> Schema:
    merged = outer | inner
    if "properties" in merged:
        merged["properties"] = properties(outer) | properties(inner)
    if isinstance(outer.get("allOf"), list) and isinstance(inner.get("allOf"), list):
        merged["allOf"] = inner["allOf"] + outer["allOf"]
    if "required" in merged:
        merged["required"] = required(outer) + required(inner)
    return merged


def follow(reference: str, root: Schema) -> Any:
    target: Any = root if reference.partition("/")[0] == "#" else None
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, list) and step.isdecimal() and len(step) < 9 and int(step) < len(target):
            target = target[int(step)]
        else:
            target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target


def rewritten(value: Any, change: Callable[[Schema], Schema], is_by_name: bool = False) -> Any:
    """A copy in which `change` has been applied to each schema, the outer ones first."""
    if isinstance(value, list):
        return [rewritten(member, change) for member in value]
    if not isinstance(value, dict):
        return value
    if is_by_name:
        return {name: rewritten(member, change) for name, member in value.items()}
    return {
        key: member if key in ("const", "enum") else rewritten(member, change, key in _BY_NAME)
        for key, member in change(value).items()
    }


def properties(schema: Schema) -> dict[str, Any]:
    return own if isinstance(own := schema.get("properties"), dict) else {}


def required(schema: Schema) -> list[str]:
    return [name for name in own if isinstance(name, str)] if isinstance(own := schema.get("required"), list) else []


def type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def listed_values(schema: Schema) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def types(alternative: Schema) -> frozenset[str]:
    kind = "number" if (declared := alternative.get("type")) == "integer" else declared
    allowed = frozenset([kind]) if isinstance(kind, str) and kind in TYPES else TYPES
    values = listed_values(alternative)
    return allowed if values is None else allowed & set(map(type_of, values))


def argument_types(parameters: Schema, name: str) -> frozenset[str]:
    """The types that the argument `name` may have. One that is not declared is a string."""
    objects = alternatives(parameters, parameters)
    declared = [properties(own)[name] for own in objects if name in properties(own)]
    declared = declared or [extra for own in objects if isinstance(extra := own.get("additionalProperties"), dict)]
    allowed = map(types, alternatives({"anyOf": declared}, parameters)) if declared else ()
    return frozenset().union(*allowed) or frozenset({"string"})
