"""`--request-log`: a file with one line of JSON for each request."""

import logging
import os
from datetime import UTC, datetime

from moeray.errors import StartupError
from moeray.serving.protocols import wire
from moeray.serving.protocols.wire import Json

logger = logging.getLogger(__name__)


class RequestLog:
    def __init__(self, path: str) -> None:
        self._path = os.path.expanduser(path)
        try:
            self._append(b"")
        except OSError as error:
            raise StartupError(f"--request-log {path} cannot be written: {error.strerror}") from error

    def write(self, record: Json) -> None:
        try:
            self._append(wire.encode({"time": datetime.now(UTC)} | record) + b"\n")
        except OSError as error:
            logger.error("The request log %s cannot be written: %s", self._path, error.strerror)

    def _append(self, line: bytes) -> None:
        """One write to a file opened anew: replicas' lines do not mix, and rotation needs no signal."""
        with open(self._path, "ab", buffering=0, opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(line)
