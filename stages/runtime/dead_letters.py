"""The dead-letter queue. A dead letter is the original record, with headers that describe the failure."""

import time
from contextlib import aclosing
from dataclasses import dataclass, replace
from hashlib import sha256

import orjson
import structlog
from prometheus_client import Counter
from pydantic import ValidationError

from bus.events.requests import IN_FLIGHT, VERSION, Envelope, RequestReceived, build_request_key
from bus.protocols import DEAD_PREFIX, Bus, LogReader, Record, RecordRejectedError, publish_for_client
from bus.topics import COPY_HEADER, DEAD_LETTERS, REQUESTS, Topic
from moebus.core.caller import Priority
from moebus.core.errors import ErrorInfo, MoebusError
from moebus.core.no_store import redact_error_text
from moebus.store.protocols import KeyValueStore
from stages.runtime.checkpoints import CheckpointStore
from stages.runtime.jobs.schema import MAX_ID_CHARS, parse_job
from stages.runtime.jobs.service import FINGERPRINT_HEADER, JobSubmission
from stages.runtime.no_store import CACHE_CONTROL, is_no_store

log = structlog.get_logger()

DEAD_LETTER_COUNTER = Counter("moebus_dead_letters", "Records that a stage sent to the dead-letter queue", ["stage"])
PREVIEW_CHARS = 300
TRUNCATED_BYTES = 4096
NO_STORE_VALUE = b"no-store"  # an empty value would be a tombstone


@dataclass(slots=True)
class DeadLetter:
    id: str
    at: float
    stage: str
    topic: str
    request_id: str | None
    owner: str | None
    code: str
    message: str
    bytes: int
    preview: str


async def publish_dead_letter(
    bus: Bus, record: Record, stage: str, problem: ErrorInfo, event: Envelope | None = None
) -> None:
    letter_id = sha256(record.record_id.encode() + record.value).hexdigest()[:16]
    fields = {"version": str(VERSION), "id": letter_id, "stage": stage, "topic": record.topic}
    fields |= {"code": problem.code, "message": problem.message[:1000]}
    fields |= {"request_id": event.id, "owner": event.owner} if event else {}
    headers = {DEAD_PREFIX + name: value for name, value in fields.items()}
    if is_no_store(record):
        record = Record(record.topic, NO_STORE_VALUE, record.key, {CACHE_CONTROL: "no-store"})
        headers |= {DEAD_PREFIX + "message": redact_error_text(problem.message), DEAD_PREFIX + "cut": "yes"}
    try:
        await bus.publish([Record(DEAD_LETTERS, record.value, record.key, record.headers | headers)])
    except RecordRejectedError:
        truncated = Record(DEAD_LETTERS, record.value[:TRUNCATED_BYTES], None, headers | {DEAD_PREFIX + "cut": "yes"})
        try:
            await bus.publish([truncated])
        except RecordRejectedError as error:  # permanent, such as a missing ACL; the request must still get its outcome
            log.error("dead letter refused", record=record.record_id, stage=stage, code=problem.code, error=str(error))
            return
    DEAD_LETTER_COUNTER.labels(stage).inc()
    log.warning("dead letter", id=letter_id, stage=stage, request_id=event and event.id, code=problem.code)


async def publish_or_dead_letter(bus: Bus, record: Record, stage: str, event: Envelope) -> None:
    try:
        await bus.publish([record])
    except RecordRejectedError as error:
        await publish_dead_letter(bus, record, stage, ErrorInfo("invalid_request", str(error)), event)


class DeadLetterQueue:
    def __init__(self, bus: Bus, log: LogReader, store: KeyValueStore, topics: dict[str, Topic]) -> None:
        self._bus = bus
        self._log = log
        self._store = store
        self._retention_s = topics[DEAD_LETTERS].retention_hours * 3600
        self._positions: dict[str, tuple[int, int]] = {}  # partition and offset by id, so that a redrive needs no scan

    async def list_unresolved(self) -> list[DeadLetter]:
        """The dead letters that are neither redriven nor dismissed, newest first."""
        letters, positions = {}, {}
        async with aclosing(self._log.read(DEAD_LETTERS)) as records:
            async for record in records:
                if DEAD_PREFIX + "topic" in record.headers and (letter_id := record.headers.get(DEAD_PREFIX + "id")):
                    letters[letter_id] = _build_dead_letter(letter_id, record)
                    positions[letter_id] = record.partition, record.offset
        self._positions = positions
        markers = await self._store.get_many([f"dead-letter:{letter_id}" for letter_id in letters])
        unresolved = (letter for letter, marker in zip(letters.values(), markers, strict=True) if marker is None)
        return sorted(unresolved, key=lambda letter: -letter.at)

    async def redrive(self, letter_id: str) -> tuple[str, str | None]:
        """Republish the record. Returns the topic, and for a request a new id, since its first result is final."""
        letter = await self._find_record(letter_id)
        if is_no_store(letter):
            raise MoebusError("conflict", "This request was no-store, so its dead letter can only be dismissed.")
        if DEAD_PREFIX + "cut" in letter.headers:
            raise MoebusError("conflict", "This record was too large to keep whole, so it can only be dismissed.")
        headers = {name: value for name, value in letter.headers.items() if not name.startswith(DEAD_PREFIX)}
        headers.pop(COPY_HEADER, None)  # consumers skip a record that has it
        record, job_id = Record(letter.headers[DEAD_PREFIX + "topic"], letter.value, letter.key, headers), None
        if record.topic in IN_FLIGHT and (old_id := letter.headers.get(DEAD_PREFIX + "request_id")):
            suffix = f".retry-{letter_id[:8]}"
            job_id = old_id[: MAX_ID_CHARS - len(suffix)] + suffix
            record = _build_retry_job(record, job_id)
            record.headers[FINGERPRINT_HEADER] = letter_id
            checkpoints = CheckpointStore(self._store, build_request_key(letter.headers[DEAD_PREFIX + "owner"], job_id))
            await checkpoints.set_if_absent(
                "receipt", JobSubmission(letter_id, time.time())
            )  # so that it can be polled at once
        await publish_for_client(self._bus, record)
        await self._mark_resolved(letter_id)
        return record.topic, job_id

    async def dismiss(self, letter_id: str) -> None:
        await self._find_record(letter_id)
        await self._mark_resolved(letter_id)

    async def _mark_resolved(self, letter_id: str) -> None:
        await self._store.set(f"dead-letter:{letter_id}", b"", 2 * self._retention_s)  # Kafka's retention deletes late

    async def _find_record(self, letter_id: str) -> Record:
        if not (record := await self._get_listed_record(letter_id)):  # not listed yet, or moved by an erasure
            await self.list_unresolved()
            record = await self._get_listed_record(letter_id)
        if record and await self._store.get(f"dead-letter:{letter_id}") is None:
            return record
        raise MoebusError("not_found", f"There is no open dead letter '{letter_id[:100]}'.")

    async def _get_listed_record(self, letter_id: str) -> Record | None:
        return await self._log.get(DEAD_LETTERS, *self._positions[letter_id]) if letter_id in self._positions else None


def _build_dead_letter(letter_id: str, record: Record) -> DeadLetter:
    stage, topic, request_id, owner, code, message = (
        record.headers.get(DEAD_PREFIX + name, "")
        for name in ("stage", "topic", "request_id", "owner", "code", "message")
    )
    preview = record.value[: 4 * PREVIEW_CHARS].decode(errors="replace")[:PREVIEW_CHARS]
    if is_no_store(record):  # older releases stored its text
        preview, message = "", redact_error_text(message)
    size = len(record.value)
    return DeadLetter(
        letter_id, record.timestamp, stage, topic, request_id or None, owner or None, code, message, size, preview
    )


def _build_retry_job(record: Record, job_id: str) -> Record:
    try:
        event = IN_FLIGHT[record.topic].model_validate_json(record.value)
    except ValidationError:
        try:
            return Record(REQUESTS, orjson.dumps(parse_job(record.value) | {"id": job_id}), None, record.headers)
        except MoebusError, orjson.JSONEncodeError:
            raise MoebusError("conflict", "This record cannot be read as a job, so it can only be dismissed.") from None
    original = event.request
    caller, reply_to = replace(original.caller, priority=Priority.JOB), original.reply_to if original.is_job else None
    request = replace(original, caller=caller, received_at=time.time(), deadline=None, edge=None, reply_to=reply_to)
    return Record.from_event(RequestReceived(id=job_id, owner=event.owner, request=request))
