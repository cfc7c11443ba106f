"""An index of the finished requests: summaries and log offsets. Its file can be deleted at any time."""

import asyncio
import sqlite3
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Any

from pydantic import ValidationError

from bus.erasures import DataSubject, FilteredLog
from bus.events.requests import RequestCompleted
from bus.events.usage import USAGE_TOPIC, BilledResult, parse_usage_record
from bus.protocols import Record
from bus.topics import FINISHED, load_topics
from edge.http.request_index.summary import TIMED_STAGES, build_request_row
from edge.http.request_index.usage import build_usage_row, load_calls, update_request_spend
from moebus.core.errors import MoebusError
from moebus.core.scrubbing import vacuum_database
from moebus.core.sqlite import open_database, transaction
from moebus.core.tasks import cancel_tasks, run_in_background, run_periodically
from stages.runtime.services import Services

Row = dict[str, Any]

MIGRATIONS = [
    """
    CREATE TABLE requests (
        number INTEGER PRIMARY KEY, topic TEXT, part INTEGER, position INTEGER, logged_at REAL,
        id TEXT, owner TEXT, received_at REAL, duration_ms REAL, path TEXT, status TEXT, error TEXT,
        model TEXT, template TEXT, models TEXT, calls INTEGER, input_tokens INTEGER, output_tokens INTEGER,
        cost REAL, known_cost REAL, kept INTEGER, escalated INTEGER, saved REAL,
        classify_ms REAL, plan_ms REAL, expert_ms REAL, judge_ms REAL, direct_ms REAL, question TEXT, searched TEXT,
        UNIQUE (id, owner, received_at)
    );
    CREATE INDEX requests_by_time ON requests (received_at);
    CREATE INDEX requests_by_owner ON requests (owner, received_at);
    CREATE INDEX requests_by_topic ON requests (topic, logged_at);
    CREATE INDEX requests_by_status ON requests (status, received_at);
    CREATE TABLE positions (topic TEXT, part INTEGER, position INTEGER, PRIMARY KEY (topic, part))
    """,
    # The new columns come from the log, so the index is rebuilt.
    """
    DELETE FROM requests;
    DELETE FROM positions;
    ALTER TABLE requests ADD COLUMN end_user TEXT;
    ALTER TABLE requests ADD COLUMN background_cost REAL;
    ALTER TABLE requests ADD COLUMN unpriced_models TEXT;
    ALTER TABLE requests ADD COLUMN traced_spend BLOB;
    ALTER TABLE requests ADD COLUMN traced_keys TEXT;
    CREATE TABLE usage (
        topic TEXT, part INTEGER, position INTEGER, logged_at REAL,
        id TEXT, owner TEXT, received_at REAL, call_key TEXT, end_user TEXT, model TEXT, background INTEGER,
        tokens INTEGER, known_cost REAL, unpriced INTEGER, call BLOB, attributed INTEGER NOT NULL DEFAULT 0,
        UNIQUE (id, owner, received_at, call_key)
    );
    CREATE INDEX usage_by_log_time ON usage (logged_at);
    CREATE INDEX unattributed_usage ON usage (received_at) WHERE attributed = 0
    """,
]
TABLES = {**dict.fromkeys(FINISHED, "requests"), USAGE_TOPIC: "usage"}  # by topic
SYNC_INTERVAL_S = 30.0
SYNC_TIMEOUT_S = 1.0  # after this timeout, a reader gets partial results
BATCH_SIZE = 500


class RequestIndex:
    """Created on the first read. It then syncs with the log, and its rows expire with the log's retention."""

    def __init__(self, log: FilteredLog, services: Services) -> None:
        self._log = log
        self._path = services.data_dir / "requests.db"
        self._topics_file = services.config.topics
        self._database: sqlite3.Connection | None = None
        self._lock = threading.Lock()
        self._is_closed = False
        self._applied_marker_count = 0
        self._retention_s: dict[str, float] = {}
        self._sync_task: asyncio.Task[None] | None = None

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        try:
            async with run_in_background(run_periodically(SYNC_INTERVAL_S, self._sync_if_exists)):
                yield
        finally:
            await cancel_tasks([self._sync_task])
            await asyncio.to_thread(self._close_database)

    def _close_database(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._database:
                self._database.close()

    async def sync_with_log(self, timeout_s: float = SYNC_TIMEOUT_S) -> bool:
        """Index new log records. Return False after `timeout_s`; the sync then continues in the background."""
        if self._sync_task is None or self._sync_task.done():
            self._sync_task = asyncio.create_task(self._sync_topics())
            self._sync_task.add_done_callback(lambda task: task.cancelled() or task.exception())  # readers raise it
        finished, _ = await asyncio.wait([self._sync_task], timeout=timeout_s)
        for task in finished:
            task.result()
        return bool(finished)

    async def run_query[T](self, action: Callable[[sqlite3.Connection], T]) -> T:
        """Run `action` in a thread, since a query may scan a month of requests."""

        def run_with_lock() -> T:
            with self._lock:
                if self._is_closed:  # the thread of a cancelled caller can start after the shutdown
                    raise MoebusError("unavailable", "The request index is closed, because moebus is shutting down.")
                if self._database is None:
                    self._database = open_database(self._path, MIGRATIONS)
                    self._database.row_factory = sqlite3.Row
                    _add_stage_columns(self._database)
                if self._applied_marker_count != (marker_count := len(self._log.erasures.markers)):
                    self._delete_erased_rows(self._database)
                    self._applied_marker_count = marker_count
                return action(self._database)

        return await asyncio.to_thread(run_with_lock)

    def _is_erased(self, owner: str, end_user: str | None, received_at: float) -> bool:
        return self._log.erasures.is_erased(DataSubject(owner, end_user, received_at))

    def _delete_erased_rows(self, database: sqlite3.Connection) -> None:
        database.create_function("is_erased", 3, self._is_erased)
        owners = {(marker.owner,) for marker in list(self._log.erasures.markers.values())}
        for table in set(TABLES.values()):
            sql = f"DELETE FROM {table} WHERE owner = ? AND is_erased(owner, end_user, received_at)"
            database.executemany(sql, owners)

    async def delete_erased(self) -> None:
        """Remove erased requests from the file's bytes. `run_query` deletes their rows before any action."""
        if self._path.exists():
            await self.run_query(lambda _: vacuum_database(self._path))

    async def fetch_rows(self, sql: str, *values: object) -> list[Row]:
        return await self.run_query(lambda database: [dict(row) for row in database.execute(sql, values)])

    async def load_billed_result(self, row: Row) -> BilledResult | None:
        """The indexed request with the calls of its usage records, or None if it is no longer in the log."""
        record = await self._log.get(row["topic"], row["part"], row["position"])
        event = _parse_event(record) if record else None
        if not event or (event.owner, event.id) != (row["owner"], row["id"]):
            return None
        identity = row["id"], row["owner"], row["received_at"]
        return BilledResult.merge_calls(event, await self.run_query(lambda database: load_calls(database, identity)))

    async def _sync_if_exists(self) -> None:
        if self._path.exists():
            await self.sync_with_log()

    async def _sync_topics(self) -> None:
        if not self._retention_s:
            for topic in TABLES:
                await self._drop_if_stale(topic)
            self._retention_s = {
                name: settings.retention_hours * 3600 for name, settings in load_topics(self._topics_file).items()
            }
        for topic, table in TABLES.items():
            cutoff = time.time() - self._retention_s[topic]
            await self.fetch_rows(f"DELETE FROM {table} WHERE topic = ? AND logged_at < ?", topic, cutoff)
            await self._index_topic(topic, cutoff)

    async def _drop_if_stale(self, topic: str) -> None:
        """The data directory may have been used with another log, whose offsets are invalid in this one."""
        table = TABLES[topic]
        newest_rows = await self.fetch_rows(
            f"SELECT * FROM {table} WHERE topic = ? ORDER BY logged_at DESC LIMIT 1", topic
        )
        if not (newest_rows and await self._is_in_log(newest_rows[0])):
            await self.fetch_rows("DELETE FROM positions WHERE topic = ?", topic)
            await self.fetch_rows(f"DELETE FROM {table} WHERE topic = ?", topic)

    async def _is_in_log(self, row: Row) -> bool:
        record = await self._log.get(row["topic"], row["part"], row["position"])
        logged_row = _build_row(record) if record else None
        return logged_row is not None and (logged_row["owner"], logged_row["id"]) == (row["owner"], row["id"])

    async def _index_topic(self, topic: str, cutoff: float) -> None:
        stored_offsets = await self.fetch_rows("SELECT part, position FROM positions WHERE topic = ?", topic)
        rows: list[Row] = []
        next_offsets: dict[int, int] = {}

        def write_batch(database: sqlite3.Connection) -> None:
            # An erasure marker may have arrived after the records were read.
            rows[:] = [row for row in rows if not self._is_erased(row["owner"], row["end_user"], row["received_at"])]
            with transaction(database):
                if rows:  # a redelivered or copied record is in the log twice, and compaction keeps the last
                    target = f"{TABLES[topic]} ({', '.join(rows[0])}) VALUES ({', '.join('?' * len(rows[0]))})"
                    upsert = f"INSERT INTO {target} ON CONFLICT DO UPDATE SET position = excluded.position"
                    database.executemany(upsert, (tuple(row.values()) for row in rows))
                    update_request_spend(database, {(row["id"], row["owner"], row["received_at"]) for row in rows})
                positions = [(topic, *position) for position in next_offsets.items()]
                database.executemany("INSERT OR REPLACE INTO positions VALUES (?, ?, ?)", positions)

        async with aclosing(
            self._log.read_from(topic, {row["part"]: row["position"] for row in stored_offsets})
        ) as records:
            async for record in records:
                next_offsets[record.partition] = record.offset + 1
                if record.timestamp >= cutoff and (new_row := _build_row(record)):
                    rows.append(new_row)
                    await asyncio.sleep(0)
                if len(rows) == BATCH_SIZE:
                    await self.run_query(write_batch)
                    rows.clear()
        if next_offsets:
            await self.run_query(write_batch)


def _parse_event(record: Record) -> RequestCompleted | None:
    try:
        return RequestCompleted.model_validate_json(record.value)
    except ValidationError:  # any producer can write to the topic
        return None


def _build_row(record: Record) -> Row | None:
    """None for a record that cannot be parsed."""
    location = {
        "topic": record.topic,
        "part": record.partition,
        "position": record.offset,
        "logged_at": record.timestamp,
    }
    if record.topic == USAGE_TOPIC:
        usage_record = parse_usage_record(record.value)
        return location | build_usage_row(usage_record) if usage_record else None
    event = _parse_event(record)
    return location | build_request_row(event) if event else None


def _add_stage_columns(database: sqlite3.Connection) -> None:
    """Add a duration column for each registered stage, so that a new stage needs no migration."""
    with transaction(database):
        columns = {row["name"] for row in database.execute("PRAGMA table_info(requests)")}
        for column in {f"{stage}_ms" for stage in TIMED_STAGES} - columns:
            database.execute(f"ALTER TABLE requests ADD COLUMN {column} REAL")
