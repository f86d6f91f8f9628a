"""Loads a model for a command, showing how far it is."""

from typing import TYPE_CHECKING, Any

from moeray.errors import StartupError
from moeray.serving.commands.load_progress import load_progress

if TYPE_CHECKING:
    from moeray.serving.llm import LLM


def load(model: str, options: dict[str, Any]) -> "LLM":
    from moeray.serving.llm import LLM

    if model.startswith(("http://", "https://")):
        raise StartupError(f"{model} is a URL; give a Hub id or a folder, or use `moeray chat`, `eval` or `bench`")
    with load_progress() as show:
        return LLM(model, on_progress=show, **options)
