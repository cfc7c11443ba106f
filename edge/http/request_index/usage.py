"""The index's `usage` table, which adds each usage record to its request's row exactly once."""

import sqlite3
from collections.abc import Iterable
from typing import Any

import orjson

from bus.events.requests import get_adapter
from bus.events.usage import UsageRecord
from edge.http.request_index.summary import compute_spend_fields
from moebus.core.calls import Call, Spend

RequestIdentity = tuple[str, str, float]  # id, owner and received_at

REQUEST_CONDITION = "id = ? AND owner = ? AND received_at = ?"


def build_usage_row(record: UsageRecord) -> dict[str, Any]:
    call, spend = record.call, Spend.from_calls([record.call])
    return {
        "id": record.id,
        "owner": record.owner,
        "received_at": record.at,
        "call_key": call.compute_key(),
        "end_user": record.user,
        "model": call.reply.model if call.reply else call.name,
        "background": record.background,
        "tokens": spend.tokens,
        "known_cost": spend.known_cost,
        "unpriced": spend.cost is None,
        "call": get_adapter(Call).dump_json(call, exclude_defaults=True),
    }


def load_calls(database: sqlite3.Connection, identity: RequestIdentity) -> list[Call]:
    rows = database.execute(f"SELECT call FROM usage WHERE {REQUEST_CONDITION}", identity)
    return [get_adapter(Call).validate_json(row["call"]) for row in rows]


def update_request_spend(database: sqlite3.Connection, identities: Iterable[RequestIdentity]) -> None:
    """Recompute each request's totals. It is idempotent, so the order and repetition of records have no effect."""
    select_request = f"SELECT traced_spend, traced_keys FROM requests WHERE {REQUEST_CONDITION}"
    select_usage = f"SELECT call_key, call FROM usage WHERE {REQUEST_CONDITION}"
    for identity in identities:
        usage_rows = database.execute(select_usage, identity).fetchall()
        if not (usage_rows and (request := database.execute(select_request, identity).fetchone())):
            continue
        database.execute(f"UPDATE usage SET attributed = 1 WHERE {REQUEST_CONDITION}", identity)
        traced_keys = set(request["traced_keys"].split())
        if untraced_calls := [row["call"] for row in usage_rows if row["call_key"] not in traced_keys]:
            background = Spend.from_calls(map(get_adapter(Call).validate_json, untraced_calls))
            columns = compute_spend_fields(Spend(**orjson.loads(request["traced_spend"])), background)
            assignments = ", ".join(f"{name} = ?" for name in columns)
            database.execute(
                f"UPDATE requests SET {assignments} WHERE {REQUEST_CONDITION}", (*columns.values(), *identity)
            )
