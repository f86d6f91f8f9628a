"""Finds the tool calls in an answer, for the formats that mark a call's parts with tags."""

import re
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import TypeVar

from moeray.serving.parsing.argument_value import ArgumentValue
from moeray.serving.parsing.markers import MarkerSearch, Trimmer
from moeray.serving.parsing.parts import Part, append, new_call
from moeray.serving.parsing.schemas import TYPES, Schema, argument_types
from moeray.serving.parsing.tool_formats import Parameters, Tags, ToolFormat, dump

Result = TypeVar("Result")
Reading = Generator[None, None, Result]  # yields whenever it needs more text

_LONGEST_NAME = 256
_NUMBERED = re.compile(r"^functions\.|:\d+$")


class TaggedCallParser:
    """As `ToolCallParser`. The arguments come out as JSON, however the model wrote them."""

    def __init__(self, form: ToolFormat, tags: Tags, schemas: Mapping[str, Schema], parallel: bool) -> None:
        self.calls = 0
        self.done = self.is_inside_call = False
        self._form, self._tags, self._schemas, self._parallel = form, tags, schemas, parallel
        self._text = ""  # not yet read
        self._ended = self._in_calls = False
        self._parts: list[Part] = []
        self._trimmer = Trimmer(skip_leading=False)
        self._reading = self._answer()

    def feed(self, text: str, parts: list[Part]) -> None:
        self._text += text
        self._parts = parts
        next(self._reading, None)

    def flush(self, parts: list[Part], cut_short: bool) -> None:
        if not (cut_short and self._in_calls):  # the fragment of a call is no answer, and must not look whole
            self._ended = True
            self.feed("", parts)
            if self._trimmer.held and not self.calls:
                append(parts, Part("text", self._trimmer.held))

    def _answer(self) -> Reading[None]:
        while not self.done and (opener := (yield from self._until(self._form.openers, self._say))):
            self._in_calls, before = True, self.calls
            while not self.done and (name := (yield from self._name())):
                yield from self._call(name)
            if self.calls == before:
                self._say("" if opener.startswith(("<|", "<\uff5c")) else opener)  # a special token is never shown
            elif not self.done:
                yield from self._take(self._form.closer)
            self._in_calls = False

    def _name(self) -> Reading[str | None]:
        head = yield from self._head(self._tags.start, [self._tags.name_end])
        return head and (_NUMBERED.sub("", head[0]) if self._tags.numbered else head[0])

    def _call(self, name: str) -> Reading[None]:
        self._parts.append(new_call(name))
        self.calls, self.is_inside_call = self.calls + 1, True
        self._trimmer = Trimmer(skip_leading=True)
        if self._tags.parameters:
            yield from self._parameters(self._tags.parameters, self._schemas.get(name, {}))
        else:
            yield from self._object()
        self.done, self.is_inside_call = not self._parallel, False

    def _object(self) -> Reading[None]:
        trimmer, is_empty, end = Trimmer(skip_leading=True), True, self._tags.end.strip()

        def send(text: str) -> None:
            nonlocal is_empty
            self._send(text := trimmer.feed(text))
            is_empty &= not text

        yield from self._until([end, end.lstrip("`")], send)
        self._send("{}" if is_empty else "")

    def _parameters(self, form: Parameters, schema: Schema) -> Reading[None]:
        separator = "{"
        while head := (yield from self._head(form.start, [form.as_text, form.as_json])):
            key, ending = head
            if form.as_text == form.as_json:
                value = ArgumentValue(argument_types(schema, key))
            else:
                value = ArgumentValue(frozenset({"string"}) if ending == form.as_text else TYPES - {"string"})
            self._send(f"{separator}{dump(key)}: ")
            yield from self._value(form, value)
            separator = ", "
        self._send("{}" if separator == "{" else "}")
        yield from self._take(self._tags.end)

    def _value(self, form: Parameters, value: ArgumentValue) -> Reading[None]:
        """One newline at each end may be layout. A closing tag counts only if what follows could follow it."""
        if form.as_text.endswith("\n"):
            while not (self._text or self._ended):
                yield
            self._text = self._text.removeprefix("\n")
        followers = form.start, self._tags.end, self._form.closer
        while end := (yield from self._until([form.end, form.end.strip()], lambda text: self._send(value.feed(text)))):
            if (yield from self._comes(followers)) or not self._text.strip():
                break
            self._send(value.feed(end))
        self._send(value.close())

    def _head(self, start: str, endings: Sequence[str]) -> Reading[tuple[str, str] | None]:
        """Takes `start NAME ending`, for the name and the ending. If something else comes, it takes nothing."""
        if not (yield from self._comes([start])):
            return None
        while True:
            rest = self._text.lstrip()[len(start) :]
            found = [(place, own) for own in endings if 0 <= (place := rest.find(own.strip())) <= _LONGEST_NAME]
            if found:
                place, ending = min(found)
                if not (name := rest[:place].strip()) or "\n" in name:
                    return None
                self._text = rest[place + len(ending.strip()) :]
                return name, ending
            if self._ended or len(rest) > 2 * _LONGEST_NAME:
                return None
            yield

    def _comes(self, markers: Sequence[str]) -> Reading[bool]:
        """Whether one of `markers` is next, after any white space."""
        while not (text := self._text.lstrip()).startswith(tuple(markers)):
            if self._ended or not any(marker.startswith(text) for marker in markers):
                return False
            yield
        return True

    def _take(self, marker: str) -> Reading[None]:
        if (yield from self._comes([marker])):
            self._text = self._text.lstrip()[len(marker) :]

    def _until(self, markers: Sequence[str], sink: Callable[[str], None]) -> Reading[str | None]:
        """Passes text to `sink` up to the first marker, which it takes. None if the answer ends first."""
        search = MarkerSearch(markers)
        while True:
            safe, marker, self._text = search.feed(self._text)
            sink(safe + search.flush() if self._ended else safe)
            if marker or self._ended:
                return marker
            yield

    def _say(self, text: str) -> None:
        if text := self._trimmer.feed(text):
            append(self._parts, Part("text", text))

    def _send(self, arguments: str) -> None:
        if arguments:
            append(self._parts, Part("arguments", arguments))
