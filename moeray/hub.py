"""Finds a model's files, in a folder or on the Hugging Face Hub."""

import functools
import re
from pathlib import Path
from typing import NamedTuple

import msgspec

from moeray.config import EngineConfig
from moeray.errors import StartupError

# Configs, tokenizers and templates: everything but weights.
SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]


class Commit(NamedTuple):
    hash: str
    is_confirmed: bool  # by the Hub; if not, the cache named it


_commits: dict[tuple[str, str | None], Commit] = {}


def model_folder(model: str, revision: str | None, files: list[str] = SMALL_FILES) -> Path:
    """The folder that holds `model`, after downloading those of `files` (glob patterns) that it lacks."""
    path = Path(model).expanduser()
    if path.is_dir():
        return path
    if _is_path(model):
        raise StartupError(f"{model} is not a folder; give a folder with config.json and safetensors, or a Hub id")
    return _download(model, revision, tuple(files))


def pinned(config: EngineConfig) -> EngineConfig:
    """For processes that must all load the same files, though a branch may move between their starts."""
    drafter = config.speculation
    pin = {"revision": _pinned_revision(drafter.model, drafter.revision)} if drafter.model else {}
    revision = _pinned_revision(config.model, config.revision)
    return msgspec.structs.replace(config, revision=revision, speculative_config=config.speculative_config | pin)


def _pinned_revision(model: str, revision: str | None) -> str | None:
    if _is_path(model) or re.fullmatch("[0-9a-f]{40}", revision or ""):
        return revision
    try:
        return _commit(model, revision).hash
    except Exception:  # they may have a folder, a token or a cache that this one lacks, and will say if they do not
        return revision


def _is_path(model: str) -> bool:
    return model.startswith(("/", ".", "~")) or Path(model).exists()


def _commit(model: str, revision: str | None) -> Commit:
    if (model, revision) not in _commits:
        commit = _look_up(model, revision)
        _commits[model, revision] = _commits[model, commit.hash] = commit  # once pinned, it is asked for by its hash
    return _commits[model, revision]


def _look_up(model: str, revision: str | None) -> Commit:
    from huggingface_hub import HfApi
    from huggingface_hub.errors import RevisionNotFoundError, RevisionResolutionError

    hub = HfApi()
    try:
        _ping(model, revision)
        return Commit(hub.resolve_revision(model, revision=revision).resolved, True)  # which the cache notes
    except RevisionNotFoundError:
        raise
    except Exception as error:
        try:
            return Commit(hub.resolve_revision(model, revision=revision, local_files_only=True).resolved, False)
        except RevisionResolutionError:
            raise error from None


@functools.cache  # a start asks several times
def _download(model: str, revision: str | None, files: tuple[str, ...]) -> Path:
    try:
        return _snapshot(model, _commit(model, revision), files)
    except Exception as error:  # the Hub's client raises OS, value and HTTP errors with no common base
        _commits.clear()  # the Hub may be back for the next try
        cause = str(error).strip().partition("\n")[0]
        raise StartupError(
            f"{model} is not a folder, and could not be fetched from the Hub ({cause}); "
            "check the name and --revision, and set HF_TOKEN for a gated model"
        ) from error


def _snapshot(model: str, commit: Commit, files: tuple[str, ...]) -> Path:
    from huggingface_hub import snapshot_download

    fetch = functools.partial(
        snapshot_download, model, revision=commit.hash, allow_patterns=list(files), ignore_patterns="*/*"
    )
    if commit.is_confirmed:
        return Path(fetch())
    try:
        return Path(fetch(local_files_only=True))
    except OSError:  # the cache lacks some, and the Hub may be back
        _ping(model, commit.hash)
        return Path(fetch())


def _ping(model: str, revision: str | None) -> None:
    """The client's other look-ups take no timeout: on a silent Hub they wait for ever, even with a full cache."""
    from huggingface_hub import HfApi, constants

    HfApi().repo_info(model, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
