"""Reads one `{"name": ..., "arguments": {...}}` a character at a time, so that arguments can stream."""

import msgspec

_ARGUMENT_KEYS = ("arguments", "parameters")


class CallObject:
    """Starts after the opening brace."""

    def __init__(self) -> None:
        self.name: str | None = None
        self.keys: list[str] = []
        self.closed = False
        self.has_arguments = False
        self._arguments: list[str] = []  # not yet taken
        self._key: str | None = None  # None while a key is being read
        self._token: list[str] = []
        self._sink = self._token
        self._depth = 0
        self._quoted = False
        self._escaped = False

    def feed(self, char: str) -> bool:
        """Whether `char` can belong to the object."""
        if self._quoted:
            self._quoted = self._escaped or char != '"'
            self._escaped = char == "\\" and not self._escaped
        elif char == '"':
            self._quoted = True
        elif self._depth:
            self._depth += (char in "{[") - (char in "}]")
        else:
            return self._feed_between_values(char)
        self._sink.append(char)
        if self._sink is self._arguments and not self._depth:
            self._sink = self._token
        return True

    def _feed_between_values(self, char: str) -> bool:
        if char.isspace():
            return True
        if self._key is None:
            self._key = self._take_string() if char == ":" else None
            if self._key is not None:
                self.keys.append(self._key)
            return self._key is not None
        if char in ",}":
            self._end_member()
            self.closed = char == "}"
            return True
        if char in "{[":
            self._depth = 1
            if char == "{" and self._key in _ARGUMENT_KEYS and not self.has_arguments:
                self.has_arguments, self._sink = True, self._arguments
        elif not (char.isalnum() or char in "+-."):
            return False
        self._sink.append(char)
        return True

    def _end_member(self) -> None:
        value = self._take_string()
        if self._key == "name" and self.name is None:
            self.name = value
        elif self._key in _ARGUMENT_KEYS and value and not self.has_arguments:  # JSON inside a string
            self.has_arguments = True
            self._arguments.append(value)
        self._key = None

    def _take_string(self) -> str | None:
        token = "".join(self._token)
        self._token.clear()
        try:
            return msgspec.json.decode(token, type=str)
        except msgspec.DecodeError:
            return None

    def take_arguments(self) -> str:
        text = "".join(self._arguments)
        self._arguments.clear()
        return text
