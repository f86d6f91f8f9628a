"""Finds strings in text that arrives in pieces."""

from collections.abc import Sequence


class MarkerSearch:
    """Passes text on up to the first marker, holding back whatever may yet become one."""

    def __init__(self, markers: Sequence[str]) -> None:
        self._markers = markers
        self._initials = {marker[0] for marker in markers}
        self._held = ""

    def feed(self, text: str) -> tuple[str, str | None, str]:
        """The text that is now safe, the marker that follows it if one does, and the text after that marker."""
        text = self._held + text
        # The marker that ends first wins, since that is the one seen when text comes a character at a time.
        found = [(start + len(marker), start) for marker in self._markers if (start := text.find(marker)) >= 0]
        if found:
            end, start = min(found)
            self._held = ""
            return text[:start], text[start:end], text[end:]
        safe = self._partial_start(text)
        self._held = text[safe:]
        return text[:safe], None, ""

    def _partial_start(self, text: str) -> int:
        """Where the longest end of `text` that begins a marker starts. A place that fails is never tried again."""
        for start, char in enumerate(text):
            if char in self._initials and any(marker.startswith(text[start:]) for marker in self._markers):
                return start
        return len(text)

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


class Trimmer:
    """Holds back trailing white space, which is only layout if a marker comes next."""

    def __init__(self, skip_leading: bool) -> None:
        self._skipping = skip_leading
        self.held = ""

    def feed(self, text: str) -> str:
        if self._skipping:
            text = text.lstrip()
            self._skipping = not text
        body = text.rstrip()
        if not body:
            self.held += text
            return ""
        safe, self.held = self.held + body, text[len(body) :]
        return safe
