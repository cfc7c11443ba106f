"""Erasure markers, and the test of whether one covers a record.

The markers have a topic of their own, so they survive a loss of the state store. They hold no text and no user name.
"""

import asyncio
import math
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Container, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import orjson
from pydantic import FiniteFloat, ValidationError

from bus.events.requests import IN_FLIGHT, Envelope, Event, parse_request_key
from bus.job_queue import restore_origin
from bus.protocols import DEAD_PREFIX, LogReader, Record
from bus.topics import COMPACTABLE, COPY_HEADER, DEAD_LETTERS, ERASURES, QUEUED_JOBS, REQUESTS, ROLL_HEADER
from moebus.core.chat import ChatRequest
from moebus.core.digest import digest
from moebus.core.errors import ErrorInfo
from moebus.memory.graph.passage import Namespace

REFRESH_INTERVAL_S = 1.0  # during one long read of the log
ERASED_ERROR = ErrorInfo(
    "cancelled", "The request was cancelled, because the data of its owner or end user was erased."
)
DEFAULT_OWNER = "kafka"  # of a record that names no owner and no key
EXTERNAL_TOPICS = (REQUESTS, QUEUED_JOBS, "ingest")  # their records may be from outside producers, with any key
_OWNER_FIELD = re.compile(rb'"owner"\s*:\s*("(?:[^"\\]|\\.)*")')
_USER_FIELD = re.compile(rb'"(?:end_user|safety_identifier|user|user_id)"\s*:\s*("(?:[^"\\]|\\.)*")')


class Erasure(Envelope):
    """Covers what `origin`, a digest of an owner or of one end user, sent up to the time `at`."""

    type: Literal["erasures"] = "erasures"
    origin: str
    at: FiniteFloat
    key_ids: list[str] = []  # keys of `owner` that Kafka jobs have named in place of an owner
    complete: bool = False  # a second record with the same id says that every store has been purged

    @classmethod
    def create(cls, owner: str, user: str | None, at: float) -> Self:
        origin = Namespace(owner, user).origins[user is not None]
        return cls(id=digest(origin, at), owner=owner, origin=origin, at=at)

    @property
    def user_namespace_id(self) -> str | None:
        """The namespace id of the end user, or None if the marker covers the whole owner."""
        return None if self.origin == digest(self.owner) else self.origin


@dataclass(slots=True)
class DataSubject:
    """The owner and end user of a record's data, and its arrival time."""

    owner: str
    user: str | None
    at: float
    request_id: str | None = None
    user_unknown: bool = False  # then every marker of `owner` covers it

    @classmethod
    def from_event(cls, event: Event) -> Self:
        return cls(event.owner, event.request.caller.end_user, event.request.received_at, event.id)


class DataErasedError(Exception):
    """A marker covers the work of a guarded block."""


class ErasureRegistry:
    """The markers loaded in this process. `log` must be unfiltered."""

    def __init__(self, log: LogReader) -> None:
        self.markers: dict[str, Erasure] = {}
        self.key_owners: dict[str, str] = {}
        self._log = log
        self._positions: dict[int, int] = {}
        self._refreshed_at = -math.inf
        self._cutoffs: dict[str, dict[str, float]] = {}  # by owner, then by origin
        self._guards: dict[asyncio.Timeout, Callable[[], bool]] = {}

    async def refresh_markers(self, max_age_s: float = 0.0) -> None:
        """Read new markers from the log, unless the last read began less than `max_age_s` ago."""
        if (started := time.monotonic()) - self._refreshed_at < max_age_s:
            return
        async with aclosing(self._log.read_from(ERASURES, dict(self._positions))) as records:
            async for record in records:
                self.add_record(record)
                self._positions[record.partition] = record.offset + 1
        self._refreshed_at = started

    def add_record(self, record: Record) -> None:
        with suppress(ValidationError):  # any producer can write to the topic
            self.add_marker(Erasure.model_validate_json(record.value))

    def add_marker(self, marker: Erasure) -> None:
        if marker.complete or marker.id not in self.markers:
            self.markers[marker.id] = marker
        self.key_owners |= dict.fromkeys(marker.key_ids, marker.owner)
        cutoffs = self._cutoffs.setdefault(marker.owner, {})
        cutoffs[marker.origin] = max(marker.at, cutoffs.get(marker.origin, -math.inf))
        for scope, is_erased in self._guards.items():
            if not scope.expired() and is_erased():
                scope.reschedule(0)

    def select_markers(self, marker_ids: Container[str]) -> ErasureRegistry:
        """A snapshot with the complete markers and those of `marker_ids`."""
        snapshot = ErasureRegistry(self._log)
        snapshot.key_owners = dict(self.key_owners)
        for marker in self.markers.values():
            if marker.complete or marker.id in marker_ids:
                snapshot.add_marker(marker)
        return snapshot

    def get_cutoff(self, subject: DataSubject) -> float:
        """The time of the latest marker for the owner or end user of `subject`, or minus infinity."""
        if not (cutoffs := self._cutoffs.get(subject.owner)):
            return -math.inf
        origins = cutoffs if subject.user_unknown else Namespace(subject.owner, subject.user).origins
        return max(cutoffs.get(origin, -math.inf) for origin in origins)

    def is_erased(self, subject: DataSubject) -> bool:
        return subject.at <= self.get_cutoff(subject)

    def redact_record(self, record: Record) -> Record | None:
        """Return None if `record` is erased, a copy if it is an import with some erased notes, or else `record`."""
        if not self._cutoffs or not record.value or record.topic == ERASURES:
            return record
        if _get_source_topic(record) not in EXTERNAL_TOPICS:
            parts = parse_request_key((record.key or b"").decode(errors="replace"))
            if parts and parts[0] not in self._cutoffs:
                return record
        subject, document = read_subject(record, self.key_owners)
        if self.is_erased(subject):
            return None
        if subject.owner not in self._cutoffs or subject.user or not isinstance(notes := document.get("notes"), list):
            return record
        retained = [note for note in notes if not self.is_erased(replace(subject, user=_get_text(note, "user")))]
        if len(retained) == len(notes):
            return record
        return replace(record, value=orjson.dumps(document | {"notes": retained}), event=None) if retained else None

    @asynccontextmanager
    async def cancel_on_erasure(self, is_erased: Callable[[], bool]) -> AsyncIterator[None]:
        """Call `is_erased` at each new marker. If it is true, cancel the block and raise DataErasedError."""
        scope = asyncio.timeout(None)
        try:
            async with scope:
                self._guards[scope] = is_erased
                yield
        except TimeoutError:
            if scope.expired():
                raise DataErasedError from None
            raise
        finally:
            del self._guards[scope]

    @asynccontextmanager
    async def guard_request(self, event: Event) -> AsyncIterator[None]:
        """Cancel the block and raise MoebusError when a marker covers `event`."""
        subject = DataSubject.from_event(event)
        with suppress(DataErasedError):
            if not self.is_erased(subject):
                async with self.cancel_on_erasure(lambda: self.is_erased(subject)):
                    yield
                return
        raise ERASED_ERROR.to_exception()


class FilteredLog:
    """A log without erased records, tombstones and roll records. Every read first loads the latest markers."""

    def __init__(self, log: LogReader) -> None:
        self.unfiltered = log
        self.get_ranges, self.get_group_lag = log.get_ranges, log.get_group_lag
        self.erasures = ErasureRegistry(log)

    def read(self, topic: str, since: float = 0.0, start: int = 0) -> AsyncGenerator[Record]:
        return self._filter_records(self.unfiltered.read(topic, since, start))

    def read_from(self, topic: str, positions: Mapping[int, int]) -> AsyncGenerator[Record]:
        return self._filter_records(self.unfiltered.read_from(topic, positions))

    async def get(self, topic: str, partition: int, offset: int) -> Record | None:
        await self.erasures.refresh_markers()
        record = await self.unfiltered.get(topic, partition, offset)
        return self.erasures.redact_record(record) if record and not is_control_record(record) else None

    async def _filter_records(self, records: AsyncGenerator[Record]) -> AsyncGenerator[Record]:
        await self.erasures.refresh_markers()
        async with aclosing(records):
            async for record in records:
                await self.erasures.refresh_markers(REFRESH_INTERVAL_S)
                if not is_control_record(record) and (visible := self.erasures.redact_record(record)):
                    yield visible


def is_control_record(record: Record) -> bool:
    """True for the tombstones and roll records that a purge writes."""
    return not record.value and (record.topic in COMPACTABLE or ROLL_HEADER in record.headers)


def read_subject(record: Record, key_owners: Mapping[str, str]) -> tuple[DataSubject, dict[str, Any]]:
    """Return the subject of any record, however malformed, and its JSON object if it had to be parsed."""
    if isinstance(record.event, Event):
        return DataSubject.from_event(record.event), {}
    record = restore_origin(record)
    topic, written_at = _get_source_topic(record), record.timestamp or time.time()
    document = parse_document(record)
    if not document:
        return _scan_subject(record, written_at), {}
    owner = _get_text(document, "owner") or record.headers.get(DEAD_PREFIX + "owner")
    owner = owner or key_owners.get(get_owning_key_id(record, document) or "", DEFAULT_OWNER)
    request_id = _get_text(document, "id")
    if isinstance(request := document.get("request"), dict) and "caller" in request:
        at = _get_time(request, "received_at", written_at)
        return DataSubject(owner, _get_text(request["caller"], "end_user"), at, request_id), document
    if topic == REQUESTS:  # a job as its producer wrote it
        return DataSubject(owner, read_end_user(document), written_at, request_id or derive_job_id(record)), document
    if document.get("type") == "result":
        return DataSubject(owner, None, written_at, user_unknown=True), document
    # `at` is capped, so that a timestamp in the future cannot exempt a record.
    return DataSubject(
        owner, _get_text(document, "user"), min(_get_time(document, "at", written_at), written_at)
    ), document


def derive_job_id(record: Record) -> str:
    """The id of a job that has none of its own."""
    return digest(record.headers.get(COPY_HEADER, record.record_id))[:24]


def read_end_user(job: dict[str, Any]) -> str | None:
    """The end user of a job as its producer wrote it, even if the rest is invalid."""
    return ChatRequest([], user=_get_text(job, "user"), extra=job).end_user


def get_owning_key_id(record: Record, job: dict[str, Any]) -> str | None:
    """A job that names a key and no owner belongs to the key's owner."""
    if record.topic != REQUESTS or _get_text(job, "owner"):
        return None
    return record.get_header("key_id") or _get_text(job, "key_id")


def parse_document(record: Record) -> dict[str, Any]:
    """Return the record's JSON object, or an empty one if it has none."""
    try:
        document = orjson.loads(record.value.removeprefix(b"\xef\xbb\xbf"))
    except orjson.JSONDecodeError:
        return {}
    return document if isinstance(document, dict) else {}


def _scan_subject(record: Record, written_at: float) -> DataSubject:
    """For a record that is not valid JSON. A truncated dead letter may have lost its end user."""
    owner, user = (_search_field(pattern, record.value) for pattern in (_OWNER_FIELD, _USER_FIELD))
    parts = (
        parse_request_key((record.key or b"").decode(errors="replace"))
        if _get_source_topic(record) in IN_FLIGHT
        else None
    )
    owner = owner or record.headers.get(DEAD_PREFIX + "owner") or (parts[0] if parts else DEFAULT_OWNER)
    return DataSubject(owner, user, written_at, user_unknown=not user and DEAD_PREFIX + "cut" in record.headers)


def _search_field(pattern: re.Pattern[bytes], value: bytes) -> str | None:
    with suppress(orjson.JSONDecodeError):
        if match := pattern.search(value):
            return str(orjson.loads(match[1]))
    return None


def _get_source_topic(record: Record) -> str:
    return record.headers.get(DEAD_PREFIX + "topic", "") if record.topic == DEAD_LETTERS else record.topic


def _get_text(document: object, name: str) -> str | None:
    value = document.get(name) if isinstance(document, dict) else None
    return str(value) or None if type(value) in (str, int, float) else None


def _get_time(document: dict[str, Any], name: str, default: float) -> float:
    return value if isinstance(value := document.get(name), int | float) else default
