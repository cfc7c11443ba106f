"""The adapters, transport and response handling that all operations share."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Iterable

from moebus.core.chat import ChatRequest
from moebus.core.response import Delta, DeltaSink
from moebus.dialects.protocols import ReplyReader, UpstreamRequest
from moebus.providers.adapters.base import Adapter
from moebus.providers.capabilities import CapabilityCache
from moebus.providers.failover.executor import Permit
from moebus.providers.transport import Transport
from moebus.store.protocols import KeyValueStore

LARGE_REQUEST_CHARS, LARGE_REQUEST_MESSAGES = 500_000, 1000
YIELD_S = 0.002  # several iterations of the event loop
MIN_SECRET_CHARS = 12  # a shorter key is a placeholder such as "ollama", which a reply may contain


class UpstreamClient:
    def __init__(self, adapters: dict[str, Adapter], store: KeyValueStore, batch_interval_s: float) -> None:
        self.adapters = adapters
        self.transport = Transport(batch_interval_s)
        self.capabilities = CapabilityCache(adapters, self.transport, store)
        self._large_request_lock = asyncio.Lock()

    async def yield_event_loop(self, request: ChatRequest) -> None:
        """Call before a pass over a large request. Such passes then run one at a time, and streams run between them."""
        if len(request.messages) > LARGE_REQUEST_MESSAGES or request.char_count > LARGE_REQUEST_CHARS:
            async with self._large_request_lock:
                await asyncio.sleep(YIELD_S)


class ResponseCollector(ABC):
    """Sends one HTTP request and reads its response under the attempt's idle timeout. It streams if it has a sink."""

    def __init__(self, permit: Permit, reader: ReplyReader, sink: DeltaSink | None) -> None:
        key = permit.target.provider.key or ""
        self._secret = key if len(key) >= MIN_SECRET_CHARS else None  # some proxies return their errors as a reply
        self._permit = permit
        self._reader = reader
        self._sink = sink
        self._idle_timeout = asyncio.timeout(permit.timeout_s)

    async def collect(self, transport: Transport, request: UpstreamRequest) -> None:
        provider = self._permit.target.provider
        async with self._idle_timeout:
            if self._sink:
                await transport.stream(provider, request, self._add_bytes)
            else:
                await self._add_deltas(self._reader.parse_body(await transport.post(provider, request)))

    @abstractmethod
    async def _add_deltas(self, deltas: Iterable[Delta]) -> bool:
        """Return whether the client is still waiting for its first token."""

    def _add_bytes(self, data: bytes) -> Awaitable[bool]:
        return self._add_deltas(self._reader.feed(data))

    def _reset_idle_timeout(self) -> None:
        """Rescheduling a timer is expensive, so this is skipped until 5% of the timeout has passed."""
        if (timeout_s := self._permit.timeout_s) and not self._idle_timeout.expired():
            deadline = asyncio.get_running_loop().time() + timeout_s
            if deadline > (self._idle_timeout.when() or 0.0) + timeout_s / 20:
                self._idle_timeout.reschedule(deadline)
