"""Finds the tool calls in an answer, for the formats where a call is a JSON object."""

from collections.abc import Collection

from moeray.serving.parsing.call_object import CallObject
from moeray.serving.parsing.markers import MarkerSearch, Trimmer
from moeray.serving.parsing.parts import Part, append, new_call
from moeray.serving.parsing.tool_formats import ToolFormat

_CALL_KEYS = ("name", "arguments", "parameters", "type", "id")


class ToolCallParser:
    """Text that looked like the start of a call, and was none, comes out as text."""

    def __init__(self, form: ToolFormat, names: Collection[str], parallel: bool) -> None:
        self.calls = 0
        self.done = False  # the one call that is allowed has ended
        self._form = form
        self._names = names
        self._parallel = parallel
        self._search = MarkerSearch(form.openers)
        self._trimmer = Trimmer(skip_leading=False)
        self._may_be_bare = bool(form.bare)
        self._in_calls = False
        self._marked = False  # an opener or an earlier call vouches for the call being read
        self._unclaimed = ""  # read since the opener or the last call, and not yet known to be a call
        self._closing = ""
        self._object: CallObject | None = None
        self._announced = False

    @property
    def is_inside_call(self) -> bool:
        return self._object is not None and self._announced

    def feed(self, text: str, parts: list[Part]) -> None:
        while text and not self.done:
            text = self._feed_calls(text, parts) if self._in_calls else self._feed_text(text, parts)

    def flush(self, parts: list[Part], cut_short: bool) -> None:
        if self._in_calls:
            if cut_short and self._marked:
                return  # the fragment of a call is no answer
            self._leave_calls(parts)
        self._say(self._search.flush(), parts)
        if self._trimmer.held and not self.calls:
            append(parts, Part("text", self._trimmer.held))

    def _say(self, text: str, parts: list[Part]) -> None:
        if text := self._trimmer.feed(text):
            append(parts, Part("text", text))

    def _feed_text(self, text: str, parts: list[Part]) -> str:
        if self._may_be_bare and (head := text.lstrip()):
            self._may_be_bare = False
            if head[0] in self._form.bare:
                self._say(text[: -len(head)], parts)
                self._in_calls = True
                return head
        before, opener, rest = self._search.feed(text)
        self._say(before, parts)
        if opener:
            self._in_calls = self._marked = True
            self._unclaimed = "" if opener.startswith("<|") else opener  # a special token is never shown
        return rest

    def _feed_calls(self, text: str, parts: list[Part]) -> str:
        for place, char in enumerate(text):
            if not (self._feed_gap(char) if self._object is None else self._feed_object(self._object, char, parts)):
                self._leave_calls(parts)
                return text[place:]
            if self.done or not self._in_calls:
                return text[place + 1 :]
        if self._object is not None and self._announced:
            self._send_arguments(self._object, parts)
        return ""

    def _feed_gap(self, char: str) -> bool:
        """Takes what may stand before and between calls, and the closer after them."""
        if self._announced and self._form.closer.startswith(self._closing + char):
            self._closing += char
            if self._closing == self._form.closer:
                self._in_calls = self._announced = False
                self._closing = self._unclaimed = ""
            return True
        if self._closing or not (char.isspace() or char in "{[,;" or (self._announced and char in "}]")):
            return False
        if char == "{":
            self._object, self._announced = CallObject(), False
        if not self._announced:
            self._unclaimed += char
        return True

    def _feed_object(self, call: CallObject, char: str, parts: list[Part]) -> bool:
        if not call.feed(char):
            return False
        if not self._announced:
            if not self._marked and call.keys and call.keys[-1] not in _CALL_KEYS:
                return False
            if call.name and (self._marked or call.name in self._names):
                self._announce(call.name, parts)
            elif call.closed or call.name is not None:
                return False
            else:
                self._unclaimed += char
        if call.closed:
            self._end_call(call, parts)
        return True

    def _announce(self, name: str, parts: list[Part]) -> None:
        parts.append(new_call(name))
        self.calls += 1
        self._announced = self._marked = True
        self._unclaimed = ""
        self._trimmer = Trimmer(skip_leading=True)

    def _send_arguments(self, call: CallObject, parts: list[Part]) -> None:
        if arguments := call.take_arguments():
            append(parts, Part("arguments", arguments))

    def _end_call(self, call: CallObject, parts: list[Part]) -> None:
        self._send_arguments(call, parts)
        if not call.has_arguments:
            parts.append(Part("arguments", "{}"))
        self._object = None
        self.done = not self._parallel

    def _leave_calls(self, parts: list[Part]) -> None:
        if self._object is not None and self._announced:
            self._end_call(self._object, parts)
        self._say(self._unclaimed, parts)
        closing = self._closing
        self._object = None
        self._in_calls = self._announced = self._marked = False
        self._unclaimed = self._closing = ""
        self._say(self._search.feed(closing)[0], parts)  # what began like the closer may be the next opener
