"""One line of JSON for each request that ran or was refused."""

import logging
import os
import time
from datetime import UTC, datetime

from moeray.errors import StartupError
from moeray.serving.errors import RequestError
from moeray.serving.http.delivery import Delivery
from moeray.serving.protocols import wire
from moeray.serving.protocols.wire import Json

logger = logging.getLogger(__name__)


class RequestLog:
    def __init__(self, path: str, with_text: bool) -> None:
        self._path = os.path.expanduser(path)
        self._with_text = with_text
        try:
            self._append(b"")
        except OSError as error:
            raise StartupError(f"--request-log {path} cannot be written: {error.strerror}") from error

    def refused(self, route: str, error: RequestError) -> None:
        # A message can quote the request.
        text = {"message": str(error)} if self._with_text else {}
        self._write({"route": route, "outcome": "refused", "status": error.status, "param": error.param} | text)

    def ran(self, route: str, delivery: Delivery) -> None:
        choices, usage = delivery.generation.choices, delivery.generation.usage()
        record: Json = {
            "id": delivery.reply.id,
            "route": route,
            "outcome": delivery.outcome,
            "finish_reasons": [choice.finish for choice in choices],
            **{f"{name}_tokens": count for name, count in usage._asdict().items()},
            "first_token_seconds": delivery.first_token_seconds,
            "seconds": time.monotonic() - delivery.arrived_at,
        }
        if self._with_text:
            record["prompts"] = choices[0].prompt.request.prompts
            record["replies"] = [
                [{"kind": b.kind, "name": b.name, "text": b.text} for b in c.blocks()] for c in choices
            ]
        self._write(record)

    def _write(self, record: Json) -> None:
        try:
            self._append(wire.encode({"time": datetime.now(UTC)} | record) + b"\n")
        except OSError as error:
            logger.error("The request log %s cannot be written: %s", self._path, error.strerror)

    def _append(self, line: bytes) -> None:
        """One write to a file opened anew: replicas' lines do not mix, and rotation needs no signal."""
        with open(self._path, "ab", buffering=0, opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(line)
