"""Keeps finished responses for `previous_response_id`, and for fetching by id."""

from collections import OrderedDict
from typing import Protocol

from moeray.serving import limits


class ResponseStore(Protocol):
    async def put(self, id: str, record: bytes) -> None: ...

    async def get(self, id: str) -> bytes | None: ...

    async def delete(self, id: str) -> bool: ...


class MemoryStore:
    """Forgets the least recently used first. Router replicas share one by running it as an actor."""

    def __init__(self, max_records: int = limits.STORED_RESPONSES, max_bytes: int = limits.STORED_RESPONSE_BYTES):
        self._max_records = max_records
        self._max_bytes = max_bytes
        self._records: OrderedDict[str, bytes] = OrderedDict()
        self._bytes = 0

    async def put(self, id: str, record: bytes) -> None:
        await self.delete(id)
        self._records[id] = record
        self._bytes += len(record)
        while len(self._records) > self._max_records or self._bytes > self._max_bytes:
            self._bytes -= len(self._records.popitem(last=False)[1])

    async def get(self, id: str) -> bytes | None:
        if id in self._records:
            self._records.move_to_end(id)
        return self._records.get(id)

    async def delete(self, id: str) -> bool:
        record = self._records.pop(id, None)
        self._bytes -= len(record or b"")
        return record is not None
