"""Select past requests from the log or an exported file. Unusable records are counted, with their location."""

import os
import sqlite3
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing, closing
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

import orjson
from pydantic import ValidationError

from bus.erasures import REFRESH_INTERVAL_S, DataSubject, ErasureRegistry
from bus.events.requests import VERSION, RequestCompleted
from bus.events.usage import BilledResult
from bus.protocols import LogReader
from bus.topics import DIRECT_LOG, FINISHED
from moebus.core.digest import digest
from moebus.core.errors import SetupError, format_field_path
from replay.usage import open_usage_lookup

MAX_NOTES_PER_REASON = 5

SkipReason = Literal[
    "damaged",
    "unknown_version",
    "removed",
    "not_found",
    "duplicate",
    "no_store",
    "no_body",
    "bad_job",
    "no_chat",
    "cut_short",
    "no_stage",
    "other_dialect",
    "local_only",
]
SKIP_REASONS: dict[SkipReason, str] = {
    "damaged": "damaged records",
    "unknown_version": "events of an unknown version",
    "removed": "ranges that retention has removed",
    "not_found": "ids that were not found",
    "duplicate": "second deliveries of one result",
    "no_store": "no-store requests, whose text is not kept",
    "no_body": "direct requests, whose text is logged only with `log_bodies: true`",
    "bad_job": "jobs that could not be read",
    "no_chat": "embeddings and text completions",
    "cut_short": "requests that were cancelled, interrupted, timed out or dead-lettered",
    "no_stage": "requests that never reached the stage",
    "other_dialect": "requests that Chat Completions cannot express",
    "local_only": "local-only requests, which are sent only with a local-only key",
}
UNREADABLE_REASONS: tuple[SkipReason, ...] = ("damaged", "unknown_version", "removed", "not_found")


@dataclass(frozen=True)
class OffsetRange:
    topic: str
    partition: int | None
    first: int
    last: int | None


@dataclass(frozen=True)
class RequestSelection:
    """A request must meet every condition that is set. `since` and `until` apply to its arrival time."""

    file: Path | None = None
    since: float | None = None
    until: float | None = None
    offsets: OffsetRange | None = None
    ids: frozenset[str] = frozenset()
    templates: frozenset[str] = frozenset()
    owners: frozenset[str] = frozenset()
    sample: float = 1.0
    limit: int | None = None

    def matches_event(self, event: RequestCompleted) -> bool:
        request = event.request
        return (
            (self.since is None or request.received_at >= self.since)
            and (self.until is None or request.received_at < self.until)
            and (not self.ids or event.id in self.ids)
            and (not self.owners or event.owner in self.owners)
            and (not self.templates or (request.template_name or request.chat.model) in self.templates)
            # Hashed by id, so that sampling is deterministic and a larger sample contains a smaller one.
            and (self.sample >= 1 or int(digest(event.key)[:8], 16) < self.sample * 2**32)
        )


def format_timestamp(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")


class RequestSource:
    """One pass over a selection. `position` runs up to `size`: in records for a log, in bytes for a file."""

    def __init__(
        self, selection: RequestSelection, log: LogReader | None, erasures: ErasureRegistry | None = None
    ) -> None:
        self._erasures = erasures
        self._selection = selection
        self._log = log
        self.size = self.position = self.selected_count = 0
        self.skipped: Counter[SkipReason] = Counter()
        self.notes: list[str] = []

    def record_skip(self, reason: SkipReason, note: str = "") -> None:
        self.skipped[reason] += 1
        if note and self.skipped[reason] <= MAX_NOTES_PER_REASON:
            self.notes.append(note)

    async def is_erased(self, subject: DataSubject) -> bool:
        """An exported file or a spooled request may predate an erasure."""
        if not self._erasures:
            return False
        await self._erasures.refresh_markers(REFRESH_INTERVAL_S)
        return self._erasures.is_erased(subject)

    async def remove_erased_examples(self, examples: list[dict[str, Any]], started_at: float) -> None:
        """Remove the examples of every owner with an erasure since `started_at`, the start of the run."""
        if self._erasures:
            await self._erasures.refresh_markers()
            owners = {marker.owner for marker in self._erasures.markers.values() if marker.at >= started_at}
            examples[:] = [example for example in examples if example["owner"] not in owners]

    async def read_events(self) -> AsyncGenerator[BilledResult]:
        selection = self._selection
        missing_ids = set(selection.ids)
        # Delivery is at least once. Seen keys go to a temporary database, so that memory does not grow with the log.
        with closing(sqlite3.connect("")) as seen_keys:
            seen_keys.execute("CREATE TABLE keys (key TEXT, at REAL, PRIMARY KEY (key, at)) WITHOUT ROWID")
            async with (
                open_usage_lookup(None if selection.file else self._log, selection.since or 0.0) as usage_lookup,
                aclosing(self._read_lines(selection.file) if selection.file else self._read_records()) as values,
            ):
                async for location, value in values:
                    event = self._parse_event(location, value)
                    if (
                        event is None
                        or not selection.matches_event(event)
                        or await self.is_erased(DataSubject.from_event(event))
                    ):
                        continue
                    missing_ids.discard(event.id)
                    row = (event.key, event.request.received_at)
                    if not seen_keys.execute("INSERT OR IGNORE INTO keys VALUES (?, ?)", row).rowcount:
                        self.record_skip("duplicate")
                    elif not event.request.remember:
                        self.record_skip("no_store")
                    elif event.request.chat.dialect in ("embeddings", "completions"):
                        self.record_skip("no_chat")
                    elif not event.request.chat.messages:
                        self.record_skip("no_body" if event.type == DIRECT_LOG else "bad_job")
                    else:
                        self.selected_count += 1
                        yield usage_lookup.merge_calls(event)
                        if self.selected_count == selection.limit:
                            return
        for request_id in sorted(missing_ids):
            self.record_skip("not_found", f"The selection holds no request {request_id}.")

    async def export(self, path: Path) -> None:
        """Replace `path` atomically, and only if the selection is not empty."""
        partial = path.with_name(f".{path.name}.partial")
        try:
            with partial.open("wb") as file:
                async for event in self.read_events():
                    file.write(event.encode() + b"\n")
            if self.selected_count:
                partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def _parse_event(self, location: str, value: bytes) -> BilledResult | None:
        try:
            event = BilledResult.model_validate_json(value)
        except ValidationError as error:
            errors = error.errors(include_url=False)
        else:
            if event.trace:
                return event
            self.record_skip("damaged", f"{location}: trace: it is empty")
            return None
        if version := next((detail for detail in errors if detail["loc"] == ("version",)), None):
            actual = orjson.dumps(version["input"]).decode()[:20]
            self.record_skip(
                "unknown_version", f"{location}: version {actual}, and this moebus reads version {VERSION}"
            )
        else:
            self.record_skip(
                "damaged",
                ": ".join(filter(None, [location, format_field_path(errors[0]["loc"]), errors[0]["msg"]]))[:300],
            )
        return None

    async def _read_lines(self, path: Path) -> AsyncGenerator[tuple[str, bytes]]:
        try:
            file = path.open("rb")
        except OSError as error:
            raise SetupError(f"{path}: {error.strerror}. Check the path.") from None
        with file:
            self.size = os.fstat(file.fileno()).st_size
            for line_number, line in enumerate(file, 1):
                self.position += len(line)
                if value := line.removeprefix(BOM_UTF8).strip():
                    yield f"{path}:{line_number}", value

    async def _read_records(self) -> AsyncGenerator[tuple[str, bytes]]:
        assert self._log is not None
        # A record is written after its request arrives, so no selected record precedes `since`.
        offsets, since = self._selection.offsets, self._selection.since or 0.0
        topics = [offsets.topic] if offsets else FINISHED
        for topic in topics:
            await self._inspect_topic(self._log, topic, since)
        for topic in topics:
            async with aclosing(self._log.read(topic, since, offsets.first if offsets else 0)) as records:
                async for record in records:
                    self.position += 1
                    if offsets and offsets.partition not in (None, record.partition):
                        continue
                    if not offsets or offsets.last is None or record.offset <= offsets.last:
                        yield f"{topic}:{record.partition}:{record.offset}", record.value

    async def _inspect_topic(self, log: LogReader, topic: str, since: float) -> None:
        """Add the topic's record count to `size`, and report what retention has removed from the requested range."""
        selection, offsets = self._selection, self._selection.offsets
        ranges = await log.get_ranges(topic, since)
        self.size += sum(span.count for span in ranges)
        if offsets:
            for span in ranges:
                if offsets.partition in (None, span.partition) and offsets.first < span.removed_below:
                    location = f"{topic}:{span.partition}"
                    self.record_skip(
                        "removed", f"{location}: retention has removed the offsets below {span.removed_below}."
                    )
        elif selection.since is not None or selection.until is not None:
            before = max((span.removed_before for span in ranges), default=0.0)
            if since < before:
                self.record_skip(
                    "removed", f"{topic}: retention has removed records from before {format_timestamp(before)}."
                )
