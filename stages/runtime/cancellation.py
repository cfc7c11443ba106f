"""Cancel a request's step, in whichever process it runs, when its client disconnects or its edge dies."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass

from bus.pubsub.protocols import CANCEL_CHANNEL, PubSub, PubSubMessage
from moebus.core.errors import ErrorInfo
from moebus.core.tasks import run_in_background, run_periodically
from moebus.store.heartbeat import HEARTBEAT_INTERVAL_S
from moebus.store.protocols import KeyValueStore

MAX_MISSED_CHECKS = 3  # a store that restarts without its data has no leases until the edges renew them

CANCELLED_ERROR = ErrorInfo("cancelled", "The request was cancelled.")
EDGE_STOPPED_ERROR = ErrorInfo(
    "cancelled", "The request was cancelled, because the edge process of its client has stopped."
)
DEADLINE_ERROR = ErrorInfo(
    "deadline_exceeded", "The request timed out: it exceeded the deadline set by `request_timeout_s`."
)


@dataclass(eq=False, slots=True)
class _CancelScope:
    timeout: asyncio.Timeout
    edge: str | None
    reason: ErrorInfo = CANCELLED_ERROR

    def cancel(self, reason: ErrorInfo) -> None:
        if not self.timeout.expired():
            self.reason = reason
            self.timeout.reschedule(0)


class CancellationRegistry:
    def __init__(self, store: KeyValueStore, pubsub: PubSub) -> None:
        self._heartbeat = store.heartbeat
        self._scopes: dict[str, set[_CancelScope]] = {}
        self._miss_counts: dict[str, int] = {}
        pubsub.listen(CANCEL_CHANNEL, self._on_message)

    def lifespan(self) -> AbstractAsyncContextManager[None]:
        return run_in_background(run_periodically(HEARTBEAT_INTERVAL_S, self._check_edges))

    @asynccontextmanager
    async def open_scope(self, key: str, edge_id: str | None) -> AsyncIterator[None]:
        """Cancel the block when the request `key` is cancelled, and raise MoebusError with the reason."""
        try:
            async with asyncio.timeout(None) as scope:
                self._scopes.setdefault(key, set()).add(entry := _CancelScope(scope, edge_id))
                yield
        except TimeoutError:
            if entry.timeout.expired():
                raise entry.reason.to_exception() from None
            raise
        finally:
            self._scopes[key].remove(entry)
            if not self._scopes[key]:
                del self._scopes[key]

    def _on_message(self, message: PubSubMessage) -> None:
        for entry in self._scopes.get(message.key, ()):
            entry.cancel(CANCELLED_ERROR)

    async def _check_edges(self) -> None:
        edge_ids = {entry.edge for group in self._scopes.values() for entry in group if entry.edge}
        previous, self._miss_counts = self._miss_counts, {}
        self._miss_counts = {
            edge_id: previous.get(edge_id, 0) + 1 for edge_id in await self._heartbeat.find_dead_processes(edge_ids)
        }
        for group in self._scopes.values():
            for entry in group:
                if self._miss_counts.get(entry.edge or "", 0) >= MAX_MISSED_CHECKS:
                    entry.cancel(EDGE_STOPPED_ERROR)
