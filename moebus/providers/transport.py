"""HTTP exchanges with upstreams."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache
from io import BytesIO
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import orjson

from moebus.dialects.protocols import UpstreamError, UpstreamRequest, convert_parse_errors
from moebus.providers.stream_batching import ChunkHandler, StreamBatcher
from moebus.providers.targets import Provider

CONNECT_TIMEOUT_S = 10.0
MAX_UNCHUNKED_BYTES = 1024 * 1024  # aiohttp writes `bytes` in one blocking call, and a BytesIO in chunks
# Below uvicorn's (and so vLLM's) 5 s idle timeout, so that the server never closes a connection being reused.
KEEP_ALIVE_S = 4.0
MAX_ERROR_BYTES = 65_536


class Transport:
    """Cancelling a method, or any other early exit, closes the connection and so stops generation."""

    def __init__(self, batch_interval_s: float) -> None:
        self._find_proxy = cache(_find_proxy)
        self._batcher = StreamBatcher(batch_interval_s)

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[Transport]:
        """No connection limit or total timeout: `max_concurrency` and request deadlines bound those."""
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_S),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_TIMEOUT_S),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"Content-Type": "application/json", "User-Agent": "moebus"},
        ) as self._session:
            yield self

    async def post(self, provider: Provider, request: UpstreamRequest) -> Any:
        """Return the parsed JSON body. A request with no body is sent as a GET."""
        async with self._send_request(provider, request) as response:
            await _check_status(response)
            data = await response.read()
        with convert_parse_errors():
            return orjson.loads(data)

    async def stream(self, provider: Provider, request: UpstreamRequest, on_chunk: ChunkHandler) -> None:
        async with self._send_request(provider, request) as response:
            await _check_status(response)
            first = await response.content.readany()
            if first.startswith((b"{", b"[")) and not request.is_json_lines:
                # A JSON body instead of events is an error, even with status 200.
                raise UpstreamError((first + await response.content.read(MAX_ERROR_BYTES)).decode(errors="replace"))
            await self._batcher.read(
                response.content, response.connection and response.connection.transport, first, on_chunk
            )

    def _send_request(self, provider: Provider, request: UpstreamRequest) -> Any:
        body = orjson.dumps(request.body) if request.body else None
        return self._session.request(
            "POST" if body else "GET",
            provider.url + request.path,
            data=BytesIO(body) if body and len(body) > MAX_UNCHUNKED_BYTES else body,
            headers=request.headers,
            allow_redirects=False,
            proxy=None if provider.local else self._find_proxy(provider.url),
        )


def _find_proxy(url: str) -> str | None:
    address = urlsplit(url)
    return None if address.scheme != "https" or proxy_bypass(address.hostname or "") else getproxies().get("https")


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        body = b""
        while len(body) < MAX_ERROR_BYTES and (data := await response.content.readany()):
            body += data
        raise UpstreamError(body.decode(errors="replace"), response.status, response.headers)
