"""The stream that Responses and Anthropic Messages share: blocks that open, grow and close, one at a time."""

from moeray.serving.generation.reader import Delta
from moeray.serving.generation.run import Generation
from moeray.serving.parsing.parts import Part


class BlockReply:
    """A block's place is its place in `Choice.blocks`. A subclass writes the three kinds of event."""

    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self._choice = generation.choices[0]
        self._place = -1
        self._kind: str | None = None

    def _open(self, place: int, block: Part) -> bytes:
        raise NotImplementedError

    def _grow(self, place: int, part: Part) -> bytes:
        raise NotImplementedError

    def _close(self, place: int, block: Part) -> bytes:
        raise NotImplementedError

    def events(self, deltas: list[Delta]) -> bytes:
        events = []
        for part in deltas[0].parts:
            if part.kind == "call" or part.kind not in ("arguments", self._kind):
                events.append(self._close_open_block())
                self._place, self._kind = self._place + 1, part.kind
                events.append(self._open(self._place, Part(part.kind, "", part.name, part.id)))
            if part.text:
                events.append(self._grow(self._place, part))
        return b"".join(events)

    def _close_open_block(self) -> bytes:
        return b"" if self._kind is None else self._close(self._place, self._choice.block(self._place))
