"""The outcome of one check."""

from typing import Any, Literal

import msgspec


class Finding(msgspec.Struct):
    status: Literal["ok", "warn", "fail"]
    check: str
    message: str  # unless all is well: the node, the cause and the way out
    data: dict[str, Any] = {}
