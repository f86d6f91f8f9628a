"""Turns one sequence's tokens into text as they come, in whole characters."""

from tokenizers.decoders import DecodeStream

from moeray.serving.text.tokenizer import Tokenizer

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_MOST_PENDING = 64  # DecodeStream decodes all that is pending at each step, so endless bad bytes would cost n²


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, hidden: frozenset[int], after: int | None = None) -> None:
        """Leaves out the `hidden` tokens. `after` is the token that the text continues, which keeps a leading space."""
        self._backend = tokenizer.backend
        self._size = tokenizer.size
        self._hidden = hidden
        self._restart()
        if after is not None and not self._stream.step(self._backend, after):
            self._restart()

    def _restart(self) -> None:
        self._stream = DecodeStream(skip_special_tokens=False)
        self._pending: list[int] = []

    def step(self, token: int) -> str:
        if token >= self._size or token in self._hidden:
            return ""
        try:
            text = self._stream.step(self._backend, token)
        except Exception:  # with byte fallback, a bad byte spoils text that was sent already, and DecodeStream raises
            self._pending.append(token)
            return self.flush()
        if text is None:
            self._pending.append(token)
            return self.flush() if len(self._pending) > _MOST_PENDING else ""
        if self._pending:
            self._pending.clear()
        return text

    def flush(self) -> str:
        """The whole characters among what is pending. One that was cut short is dropped."""
        text = self._backend.decode(self._pending, skip_special_tokens=False) if self._pending else ""
        self._restart()
        return text.rstrip(_REPLACEMENT)
