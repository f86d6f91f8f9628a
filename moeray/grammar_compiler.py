"""Compiles grammars for one tokenizer. Routers and workers use the same code, so what a router passes can run."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

CACHED = 64  # grammars; an agent sends the same one with every turn


class Compiled(NamedTuple):
    start: "LLMatcher | None"  # copy it before feeding it
    error: str = ""
    seconds: float = 0.0  # of processor time


class GrammarCompiler:
    """Making one holds the GIL for up to a second. `compile` lets go of it, and any thread may call that."""

    def __init__(self, tokenizer_file: Path) -> None:
        self.size = 0  # tokens; a mask has one more bit, which is for no token
        self._vocabulary: LLTokenizer | None = None
        self._failure = ""
        try:
            self._load(tokenizer_file)
        except (OSError, ValueError) as error:  # the model can still serve everything else
            self._failure = f"llguidance cannot use {tokenizer_file.name} ({error})"

    def _load(self, tokenizer_file: Path) -> None:
        tokenizer = msgspec.json.decode(tokenizer_file.read_text("utf-8-sig"))
        from llguidance import LLTokenizer

        # Each sequence has stop tokens of its own, so the end token that llguidance demands is a made-up one.
        added = tokenizer.setdefault("added_tokens", [])
        self.size = max([len(tokenizer["model"]["vocab"]), *(token["id"] + 1 for token in added)])
        _rename_markers(added, tokenizer["model"]["vocab"])
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        added.append({"id": self.size, "content": "<|end of grammar|>", "special": True} | flags)
        self._vocabulary = LLTokenizer(msgspec.json.encode(tokenizer).decode(), eos_token=self.size)

    def compile(self, grammar: str) -> Compiled:
        if self._vocabulary is None:
            return Compiled(None, self._failure)
        from llguidance import LLMatcher, LLParserLimits

        began = time.thread_time()
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()  # finds a grammar that no text can start
        if matcher.is_error():
            return Compiled(None, cause(matcher))
        return Compiled(matcher, seconds=time.thread_time() - began)


def _rename_markers(added: list[dict[str, Any]], vocabulary: dict[str, int] | list[Any]) -> None:
    """llguidance would tokenise a grammar's own `<think>` into the marker, and refuse that. Grammars use ids."""
    for token in added:
        name, unspellable = token["content"], f"<\0{token['id']}\0>"
        if token["special"] or (name.startswith("<") and name.endswith(">")):
            token.update(content=unspellable, special=True)
            if isinstance(vocabulary, dict) and name in vocabulary:
                vocabulary[unspellable] = vocabulary.pop(name)
            elif isinstance(vocabulary, list) and token["id"] < len(vocabulary):  # Unigram's (piece, score) pairs
                vocabulary[token["id"]][0] = unspellable


def cause(matcher: "LLMatcher") -> str:
    line, _, rest = matcher.get_error().strip().partition("\n")
    if line.endswith(":"):  # a bad regex is drawn next, and its fault comes after that
        line += rest.partition("\nerror:")[2].partition("\n")[0]
    line = line[:300]
    return "no text fits it" if line.startswith("NoExtension") else line
