"""Publish without waiting, for the direct path, which must keep working while the broker is down."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import structlog

from bus.events.redaction import redact_completed
from bus.events.requests import RequestCompleted
from bus.protocols import Bus, BusUnavailableError, Record, RecordRejectedError
from bus.topics import DIRECT_LOG
from moebus.core.tasks import run_in_background, run_periodically
from moebus.providers.failover.errors import redact_request_content

log = structlog.get_logger()

MAX_BYTES = 64 * 1024 * 1024
LAST_FLUSH_TIMEOUT_S = 5.0


class PublishBuffer:
    def __init__(self, bus: Bus, flush_interval_s: float = 0.5) -> None:
        self._flush_interval_s = flush_interval_s
        self._bus = bus
        self._records: list[Record] = []
        self._bytes = 0
        self._flush_lock = asyncio.Lock()
        self.dropped_count = 0

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with run_in_background(run_periodically(self._flush_interval_s, self.flush)):
            yield
            # Wait for a running flush: if cancelled, its records might still be stored, and then be duplicated.
            with suppress(TimeoutError, BusUnavailableError):
                await asyncio.wait_for(self.flush(), LAST_FLUSH_TIMEOUT_S)

    def add(self, record: Record) -> None:
        if self._bytes + len(record.value) > MAX_BYTES:
            record = _remove_bodies(record) or record
        if self._bytes + len(record.value) <= MAX_BYTES:
            record.event = None  # only its bytes are counted
            self._records.append(record)
            self._bytes += len(record.value)
            return
        self.dropped_count += 1
        if self.dropped_count.bit_count() == 1:
            log.warning("the direct path's log buffer is full", dropped=self.dropped_count)

    async def flush(self) -> None:
        async with self._flush_lock:
            if batch := self._records.copy():
                try:
                    await self._bus.publish(batch)
                except RecordRejectedError:  # permanent, and the bus does not say for which record
                    for record in batch:
                        await self._publish_single(record)
                        self._remove_oldest(1)
                else:
                    self._remove_oldest(len(batch))

    async def _publish_single(self, record: Record) -> None:
        """A rejected request is logged without its bodies, so that it is still counted."""
        try:
            await self._bus.publish([record])
        except RecordRejectedError as error:
            redacted = _remove_bodies(record)
            action = "logged without its bodies" if redacted else "dropped"
            log.warning(f"a refused record is {action}", topic=record.topic, key=record.key, error=str(error))
            if redacted:
                await self._publish_single(redacted)
            else:
                self.dropped_count += 1

    def _remove_oldest(self, record_count: int) -> None:
        self._bytes -= sum(len(record.value) for record in self._records[:record_count])
        del self._records[:record_count]


def _remove_bodies(record: Record) -> Record | None:
    """None unless `record` is a finished request that has its bodies."""
    if record.topic != DIRECT_LOG:
        return None
    event = (
        record.event
        if isinstance(record.event, RequestCompleted)
        else RequestCompleted.model_validate_json(record.value)
    )
    return None if event.redacted else Record.from_event(redact_completed(event, redact_request_content))
