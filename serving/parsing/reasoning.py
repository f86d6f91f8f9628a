"""Separates the reasoning that opens a reply from the answer."""

from typing import Literal

from moeray.errors import StartupError
from moeray.serving.parsing.markers import MarkerSearch, Trimmer

START, END = "<think>", "</think>"
GAP = "\n\n"  # what models write between the end and the answer
# vLLM's names for this one format.
_PARSER_NAMES = ("qwen3", "deepseek_r1", "deepseek_v3", "deepseek_v4", "deepseek_v41", "kimi_k2")


def model_reasons(template: str, parser_name: str | None) -> bool:
    if parser_name is None:
        return END in template
    if parser_name not in (*_PARSER_NAMES, "none"):
        raise StartupError(f"--reasoning-parser {parser_name} is unknown; use {', '.join(_PARSER_NAMES)} or none")
    return parser_name != "none"


class ReasoningParser:
    def __init__(self, opened: bool) -> None:
        """`opened` says that the prompt ends with the start marker."""
        self._place: Literal["before", "inside", "gap", "answer"] = "inside" if opened else "before"
        self._opening = ""
        self._search = MarkerSearch([END])
        self._trimmer = Trimmer(skip_leading=True)

    @property
    def inside(self) -> bool:
        return self._place == "inside"

    def feed(self, text: str, last: bool = False) -> tuple[str, str]:
        """The reasoning and the answer that `text` adds. After the `last` text, nothing is held back."""
        reasoning = ""
        if self._place == "before":
            self._opening += text
            head = self._opening.lstrip()
            if head.startswith(START):
                self._place, text = "inside", head[len(START) :]
            elif START.startswith(head) and not last:
                return "", ""
            else:
                self._place, text = "answer", self._opening
        if self._place == "inside":
            reasoning, end, text = self._search.feed(text)
            if end:  # a budget may have cut a character short
                reasoning = reasoning.rstrip("\N{REPLACEMENT CHARACTER}")
            reasoning = self._trimmer.feed(reasoning + self._search.flush() if last else reasoning)
            if end:
                self._place = "gap"
        if self._place == "gap" and (text := text.lstrip()):
            self._place = "answer"
        return reasoning, text
