"""A client of any OpenAI-compatible server, for the commands that take a URL."""

import asyncio
import contextlib
import os
import re
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from typing import Any, TypeVar

import aiohttp
import msgspec

from moeray.config import EngineConfig
from moeray.serving.errors import GenerationError, RequestError

_URL = re.compile(r"https?://|[\w.-]+:\d+(/|$)")
_JSON = {"Content-Type": "application/json"}

Reply = TypeVar("Reply")


class Remote:
    """Made and used on one asyncio loop. Raises `RequestError` when refused, and `GenerationError` on a failure."""

    def __init__(self, url: str, api_key: str | None) -> None:
        self._url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1") + "/v1"
        if not (api_key := (api_key or "").strip()).isprintable():
            raise RequestError("--api-key has a line end or another control character inside it")
        self._session = aiohttp.ClientSession(
            headers=_JSON | ({"Authorization": f"Bearer {api_key}"} if api_key else {}),
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=30),
            read_bufsize=1 << 20,
        )

    async def close(self) -> None:
        await self._session.close()

    async def model_card(self, name: str | None) -> dict[str, Any]:
        """The server's description of the model `name`, or of its first model."""
        async with self._request("GET", "models", None) as response:
            cards = [card for card in msgspec.json.decode(await response.read())["data"] if name in (None, card["id"])]
            return cards[0] if cards or name is None else {"id": name}

    async def post(self, route: str, body: dict[str, Any], reply: type[Reply]) -> Reply:
        async with self._request("POST", route, _encoded(body)) as response:
            return msgspec.json.decode(await response.read(), type=reply)

    async def chunks(self, route: str, body: dict[str, Any]) -> AsyncGenerator[dict[str, Any]]:
        async with self._request("POST", route, _encoded(body | {"stream": True})) as response:
            async for line in response.content:
                if not line.startswith(b"data:"):
                    continue
                if line[5:].strip() == b"[DONE]":
                    return
                chunk = msgspec.json.decode(line[5:])
                if "error" in chunk:
                    raise GenerationError(_cause(line[5:]))
                yield chunk
        raise GenerationError("the server's stream ended early")

    @contextlib.asynccontextmanager
    async def _request(self, method: str, route: str, body: bytes | None) -> AsyncIterator[aiohttp.ClientResponse]:
        url = f"{self._url}/{route}"
        try:
            async with self._session.request(method, url, data=body) as response:
                if response.status != 200:
                    raise RequestError(f"{url} answered {response.status}: {_cause(await response.read())}")
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            raise GenerationError(f"{url} did not answer ({error}); is a server running there?") from None
        except (msgspec.DecodeError, LookupError, TypeError):
            raise GenerationError(f"{url} does not answer as an OpenAI-compatible server does") from None


def is_url(model: str) -> bool:
    """A folder such as `step:100` reads as a host and a port too, and goes first."""
    return bool(_URL.match(model)) and not os.path.exists(model)


def refuse_engine_flags(options: dict[str, Any]) -> None:
    """For a command that loads no model."""
    defaults = msgspec.structs.asdict(EngineConfig(model=""))
    if given := [name for name, value in options.items() if value not in (None, defaults.get(name))]:
        raise RequestError(f"a server has its own --{given[0].replace('_', '-')}; give that to `moeray serve`")


@contextlib.contextmanager
def connected(url: str, api_key: str | None) -> Iterator[tuple[Remote, asyncio.Runner]]:
    """For a command that blocks: with the runner on which to call it."""

    async def connect() -> Remote:
        return Remote(url, api_key)

    with asyncio.Runner() as runner:
        remote = runner.run(connect())
        try:
            yield remote, runner
        finally:
            runner.run(remote.close())


def _encoded(body: dict[str, Any]) -> bytes:
    try:
        return msgspec.json.encode(body)
    except UnicodeEncodeError:
        raise RequestError("the text is not UTF-8; save it as that") from None


def _cause(body: bytes) -> str:
    try:
        return str(msgspec.json.decode(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return body[:200].decode(errors="replace")
