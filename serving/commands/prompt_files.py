"""Reads the prompts of `moeray generate`: one to a line, as text or as JSON."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from moeray.serving.commands.text_files import read_lines


@dataclass(frozen=True)
class Entry:
    line: int  # from 1; in a JSON array, the item's number
    fields: dict[str, Any] = field(default_factory=dict)
    error: str | None = None


def read_entries(path: Path) -> list[Entry]:
    lines = [(number, line) for number, line in enumerate(read_lines(path), 1) if line is None or line.strip()]
    suffix, first = path.suffix.lower(), (lines[0][1] or "").lstrip() if lines else ""
    is_json = suffix in (".jsonl", ".ndjson", ".json") or (suffix != ".txt" and first.startswith('{"'))
    if is_json and (whole := _one_document([line or "\0" for _, line in lines])) is not None:
        return [_entry(number, value) for number, value in enumerate(whole, lines[0][0] if len(whole) == 1 else 1)]
    return [_line(number, line, is_json) for number, line in lines]


def _one_document(lines: list[str]) -> list[Any] | None:
    """The items of a file that is a single array or object, over any number of lines."""
    try:
        value = msgspec.json.decode("\n".join(lines))
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, list) else [value]


def _line(number: int, line: str | None, is_json: bool) -> Entry:
    if line is None:
        return Entry(number, error="it is not UTF-8; save the file as that")
    try:
        return _entry(number, msgspec.json.decode(line) if is_json else line.rstrip())
    except (ValueError, RecursionError) as error:
        return Entry(number, error=f"it is not JSON ({error})")


def _entry(number: int, value: Any) -> Entry:
    if isinstance(value, str):
        return Entry(number, {"prompt": value})
    if isinstance(value, dict):
        return Entry(number, {name: member for name, member in value.items() if member is not None})
    return Entry(number, error='it must be a string, or an object with "prompt" or "messages"')
