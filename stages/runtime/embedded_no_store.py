"""Keep the text of no-store requests out of the embedded log."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bus.embedded import EmbeddedBus
from bus.events.redaction import redact_event
from bus.events.requests import IN_FLIGHT, Event, RequestReceived
from bus.protocols import BODY_SIZE_HEADER, Record, Subscription
from bus.topics import QUEUED_JOBS, Topic
from moebus.config.tuning import Tuning
from moebus.store.protocols import KeyValueStore
from stages.runtime.checkpoints import INTERACTIVE_TTL_S, JOB_TTL_S
from stages.runtime.no_store import RequestBodies

JOB_BODY_HEADER = "moebus.job_body"
INTERACTIVE_BODY_HEADER = "moebus.interactive_body"


class RedactingEmbeddedBus(EmbeddedBus):
    """Logs a redacted event with the id of its body (claim check pattern), and restores it for the subscriber."""

    def __init__(self, path: Path, topics: dict[str, Topic], tuning: Tuning, store: KeyValueStore) -> None:
        super().__init__(path, topics, tuning)
        self._store = store

    async def publish(self, records: Sequence[Record]) -> None:
        await super().publish([await self._redact_record(record) for record in records])

    def subscribe(self, subscription: Subscription) -> None:
        async def handle_restored(record: Record) -> None:
            await subscription.handler(await self._restore_record(record))

        super().subscribe(replace(subscription, handler=handle_restored))

    async def _redact_record(self, record: Record) -> Record:
        if record.topic == QUEUED_JOBS and JOB_BODY_HEADER in record.headers:  # the copy shares its original's body
            return replace(record, value=redact_event(RequestReceived.model_validate_json(record.value)).encode())
        event = record.event
        if not (record.topic in IN_FLIGHT and isinstance(event, Event)) or event.request.remember:
            return record
        if len(record.value) > self._topics[record.topic].max_message_bytes:
            return record  # the base class rejects it
        is_job = event.request.is_job
        header, ttl = (JOB_BODY_HEADER, JOB_TTL_S) if is_job else (INTERACTIVE_BODY_HEADER, INTERACTIVE_TTL_S)
        body_id = await RequestBodies(self._store, event.key, is_job=is_job).add_body(record.value, ttl)
        headers = record.headers | {header: body_id, BODY_SIZE_HEADER: str(len(record.value))}
        return Record(record.topic, redact_event(event).encode(), record.key, headers)

    async def _restore_record(self, record: Record) -> Record:
        """The record stays redacted if its body is missing: the request has completed, or its process has crashed."""
        is_job = JOB_BODY_HEADER in record.headers
        if not (record.key and (body_id := record.headers.get(JOB_BODY_HEADER if is_job else INTERACTIVE_BODY_HEADER))):
            return record
        body = await RequestBodies(self._store, record.key.decode(), is_job=is_job).get_body(body_id)
        return record if body is None else replace(record, value=body)
