"""A bus that neither publishes nor delivers erased records, and cancels the handlers of those in flight."""

import asyncio
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial

from bus.erasures import ERASED_ERROR, DataErasedError, ErasureRegistry, is_control_record, parse_document, read_subject
from bus.events.requests import IN_FLIGHT, Outcome, Result
from bus.job_queue import is_interactive, restore_origin
from bus.protocols import Bus, Handler, Record, RecordRejectedError, Subscription
from bus.topics import COPY_HEADER, ERASURES, FINISHED, REPLIES, REQUESTS
from moebus.core.digest import digest
from moebus.store.protocols import KeyValueStore
from stages.runtime.jobs.event_stream import WRITE_INTERVAL_S
from stages.runtime.jobs.schema import TOPIC_NAME
from stages.runtime.jobs.service import erase_request

WRITE_BEHIND_S = 1.5 * WRITE_INTERVAL_S  # a cancelled step's buffered writes reach the state store within this


class FilteredBus:
    def __init__(self, bus: Bus, erasures: ErasureRegistry, store: KeyValueStore, topics: Collection[str]) -> None:
        self.unfiltered = bus
        self.listen, self.drain, self.purge = bus.listen, bus.drain, bus.purge
        self.check_readiness, self.get_topic_drift = bus.check_readiness, bus.get_topic_drift
        self.cleanup_count = 0  # cancelled handlers whose state has not been deleted yet
        self._erasures = erasures
        self._store = store
        self._topics = topics
        self._markers_loaded = asyncio.Event()
        bus.listen(ERASURES, erasures.add_record)

    def subscribe(self, subscription: Subscription) -> None:
        self.unfiltered.subscribe(replace(subscription, handler=partial(self._deliver_record, subscription.handler)))

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with self.unfiltered.lifespan():
            await self._erasures.refresh_markers()  # after the listener has started, so that no marker is missed
            self._markers_loaded.set()
            yield

    async def publish(self, records: Sequence[Record]) -> None:
        if self._erasures.markers:
            records = [retained for record in records if (retained := await self._filter_outgoing(record))]
        await self.unfiltered.publish(records)

    async def _filter_outgoing(self, record: Record) -> Record | None:
        if record.topic == REPLIES or record.topic not in self._topics:
            return record
        if not (retained := self._erasures.redact_record(record)) and record.topic in (*IN_FLIGHT, *FINISHED):
            await self._erase_state(record)
        return retained

    async def _deliver_record(self, handler: Handler, record: Record) -> None:
        if COPY_HEADER in record.headers or is_control_record(record):
            return
        record = restore_origin(record)
        await self._markers_loaded.wait()
        if redacted := self._erasures.redact_record(record):
            with suppress(DataErasedError):
                async with self._erasures.cancel_on_erasure(lambda: self._erasures.redact_record(record) is None):
                    await handler(redacted)
                return
        if record.topic in IN_FLIGHT:
            self.cleanup_count += 1
            try:
                await asyncio.sleep(WRITE_BEHIND_S if redacted else 0)
                had_result = await self._erase_state(record)
            finally:
                self.cleanup_count -= 1
            if record.topic == REQUESTS and not is_interactive(record) and not had_result:
                await self._reply_erased(record)

    async def _erase_state(self, record: Record) -> bool:
        subject, _ = read_subject(record, self._erasures.key_owners)
        cutoff = self._erasures.get_cutoff(subject)
        return await erase_request(self._store, subject.owner, subject.request_id or "", cutoff, digest(subject.user))

    async def _reply_erased(self, record: Record) -> None:
        """A job's producer waits on its `reply_to` topic for one result."""
        subject, document = read_subject(record, self._erasures.key_owners)[0], parse_document(record)
        fields = request if isinstance(request := document.get("request"), dict) else document
        topic = record.headers.get("reply_to") or fields.get("reply_to")
        if subject.request_id and isinstance(topic, str) and TOPIC_NAME.fullmatch(topic) and topic not in self._topics:
            result = Result.from_outcome(subject.request_id, subject.owner, Outcome(error=ERASED_ERROR))
            with suppress(RecordRejectedError):
                await self.unfiltered.publish([Record.from_event(result, topic)])
