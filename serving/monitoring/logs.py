"""`--log-format json`: each line that the server writes is one object."""

import contextvars
import io
import json
import logging
import os
import re
import sys
import threading
from datetime import UTC, datetime
from typing import Any, TextIO

request_id: contextvars.ContextVar[str | None] = contextvars.ContextVar("request_id", default=None)

_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_RAY_PREFIX = re.compile(r"\(([^()]*\bpid=\d+[^()]*)\) ")  # before each line that Ray forwards from an actor
# As Ray forwards lines, it drops one with the first marker, and keeps only what follows the second.
_IN_RAY_MARKERS = re.compile("_(?=ray_tqdm_magic_token__)|(?<=:info)_(?=message:)")


def _line(fields: dict[str, Any]) -> str:
    line = json.dumps({"time": datetime.now(UTC).isoformat(timespec="milliseconds")} | fields)
    return _IN_RAY_MARKERS.sub(r"\\u005f", line)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {"level": record.levelname.lower(), "logger": record.name, "message": record.getMessage()}
        if id := request_id.get():
            fields["request_id"] = id
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        return _line(fields | getattr(record, "fields", {}))


def log_as_json() -> None:
    """For a router's process."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    for name in ("moeray", "uvicorn", "opentelemetry", "asyncio"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
    logging.getLogger("moeray").setLevel(logging.INFO)


def print_as_json() -> None:
    """For the command's process, which prints its own news and all that Ray forwards. Call it before importing Ray."""
    os.environ["RAY_DEDUP_LOGS"] = "0"  # or Ray takes two routers' lines for repeats, and drops most
    sys.stdout, sys.stderr = _JsonLines(sys.stdout), _JsonLines(sys.stderr)


class _JsonLines(io.TextIOBase):
    encoding = "utf-8"

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._unfinished: dict[int, str] = {}  # by thread, as `print` writes a line and its end apart

    def fileno(self) -> int:
        return self._stream.fileno()

    def write(self, text: str) -> int:
        thread = threading.get_ident()
        *lines, self._unfinished[thread] = (self._unfinished.get(thread, "") + text).split("\n")
        for line in filter(str.strip, lines):
            self._stream.write(_line(_fields_of(_COLOURS.sub("", line))) + "\n")
            self._stream.flush()
        return len(text)


def _fields_of(line: str) -> dict[str, Any]:
    source = {}
    if prefix := _RAY_PREFIX.match(line):
        source, line = {"source": prefix[1]}, line[prefix.end() :]
    try:
        fields = json.loads(line)
    except ValueError:
        fields = None
    return (fields if isinstance(fields, dict) else {"message": line}) | source
