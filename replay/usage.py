"""Look up a request's usage records, in memory that does not grow with the log."""

import sqlite3
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, closing

from bus.events.requests import build_request_key, get_adapter
from bus.events.usage import USAGE_TOPIC, BilledResult, parse_usage_record
from bus.protocols import LogReader
from moebus.core.calls import Call


class UsageLookup:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def merge_calls(self, result: BilledResult) -> BilledResult:
        identity = result.key, result.request.received_at
        rows = self._database.execute("SELECT call FROM calls WHERE key = ? AND at = ?", identity)
        calls = [get_adapter(Call).validate_json(call) for (call,) in rows]
        return BilledResult.merge_calls(result, calls) if calls else result


@asynccontextmanager
async def open_usage_lookup(log: LogReader | None, since: float) -> AsyncIterator[UsageLookup]:
    """Copy the usage records from `since` on to a temporary file. `log` is None for an export, which includes them."""
    with closing(sqlite3.connect("")) as database:
        database.executescript("CREATE TABLE calls (key TEXT, at REAL, call BLOB); CREATE INDEX keys ON calls (key)")
        if log:
            async with aclosing(log.read(USAGE_TOPIC, since)) as records:
                async for record in records:
                    if usage := parse_usage_record(record.value):
                        row = (
                            build_request_key(usage.owner, usage.id),
                            usage.at,
                            get_adapter(Call).dump_json(usage.call),
                        )
                        database.execute("INSERT INTO calls VALUES (?, ?, ?)", row)
        yield UsageLookup(database)
