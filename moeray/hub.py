"""Finds a model's files, in a folder or on the Hugging Face Hub."""

import functools
from pathlib import Path

from moeray.errors import StartupError

# Configs, tokenizers and templates: everything but weights.
SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]


def model_folder(model: str, revision: str | None, files: list[str] = SMALL_FILES) -> Path:
    """The folder that holds `model`, after downloading those of `files` (glob patterns) that it lacks."""
    path = Path(model).expanduser()
    if path.is_dir():
        return path
    if path.exists() or model.startswith(("/", ".", "~")):
        raise StartupError(f"{model} is not a folder; give a folder with config.json and safetensors, or a Hub id")
    return _download(model, revision, tuple(files))


@functools.cache  # a start asks several times, and each would be a round trip to the Hub
def _download(model: str, revision: str | None, files: tuple[str, ...]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(model, revision=revision, allow_patterns=list(files), ignore_patterns="*/*"))
    except Exception as error:  # the Hub's client raises OS, value and HTTP errors with no common base
        cause = str(error).strip().partition("\n")[0]
        raise StartupError(
            f"{model} is not a folder, and could not be fetched from the Hub ({cause}); "
            "check the name and --revision, and set HF_TOKEN for a gated model"
        ) from error
