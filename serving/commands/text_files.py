"""Reads a user's text file, however an editor saved it."""

import codecs
import sys
from pathlib import Path

import typer

_MARKS = [  # UTF-32 first, as its little-endian mark starts with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]


def read_lines(path: Path) -> list[str | None]:
    """The lines of a file, or of stdin for `-`, without their ends. One that is not UTF-8 is None."""
    try:
        data = sys.stdin.buffer.read() if str(path) == "-" else path.expanduser().read_bytes()
        if encoding := next((name for mark, name in _MARKS if data.startswith(mark)), None):
            data = data.decode(encoding).encode()
    except (OSError, UnicodeError) as error:
        raise typer.BadParameter(f"{path} cannot be read: {getattr(error, 'strerror', error)}") from None
    if b"\0" in data:
        raise typer.BadParameter(f"{path} is not text in UTF-8; save it as that")
    return [_decoded(line) for line in data.removesuffix(b"\x1a").replace(b"\r\r\n", b"\n").splitlines()]


def _decoded(line: bytes) -> str | None:
    try:
        return line.decode("utf-8-sig")  # files that were joined have a mark in the middle
    except UnicodeDecodeError:
        return None
