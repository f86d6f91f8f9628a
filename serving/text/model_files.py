"""Reads the small JSON files that come with a model."""

import json
from pathlib import Path
from typing import Any

from moeray.errors import StartupError


def read_json(path: Path) -> dict[str, Any]:
    """The object in `path`, or an empty one if the model has no such file."""
    if not path.is_file():
        return {}
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"{path} cannot be read as JSON ({error}); repair it or download it again") from error
    if not isinstance(value, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return value
