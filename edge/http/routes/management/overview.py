"""Statistics over a recent time window: traffic, latency, spend and savings."""

import math
import sqlite3
import time
from collections.abc import Iterable
from functools import partial

from pydantic import Field

from edge.http.request import RequestContext
from edge.http.request_index.index import Row
from edge.http.request_index.search import OwnerQuery, build_where_clause
from edge.http.request_index.summary import TIMED_STAGES
from edge.http.routing import Routes, define_list, define_object
from moebus.dialects.protocols import Json

routes = Routes()

BUCKET_COUNT = 60
LATENCY_SAMPLE_SIZE = 2000  # percentiles are of this many newest requests
RANKING_SIZE = 10
# The SQL aggregates of each request group. There are few groups, so Python combines them quickly.
SUMS = {
    "requests": "count(*)",
    "errors": "sum(status = 'error')",
    "calls": "sum(calls)",
    "tokens": "total(input_tokens + output_tokens)",
    "usd": "total(known_cost)",
    "background_usd": "total(background_cost)",
    "unpriced": "sum(cost IS NULL)",
    "kept": "sum(kept)",
    "escalated": "sum(escalated)",
    "saved": "total(saved)",
    **{stage: f"count({stage}_ms)" for stage in TIMED_STAGES},
}
# The sums over usage records that match no finished request: those of documents, and of requests in progress.
UNATTRIBUTED_SUMS = dict.fromkeys(SUMS, "0") | {
    "calls": "count(*)",
    "tokens": "total(tokens)",
    "usd": "total(known_cost)",
    "background_usd": "total(known_cost * background)",
    "unpriced": "count(DISTINCT CASE WHEN unpriced THEN id END)",
}
SPEND_COLUMNS = ("requests", "errors", "calls", "tokens", "usd", "background_usd", "unpriced")
COUNTS = define_object("Counts", requests=int, errors=int, calls=int, unpriced=int)
TOTALS = define_object("Totals", COUNTS, tokens=float, usd=float, background_usd=float)
RANKING = define_list(define_object("NamedTotals", TOTALS, name=str))
TIMING = define_object("Timing", requests=int, per_minute=float, p50_ms=float | None, p95_ms=float | None)
OVERVIEW = define_object(
    "Overview",
    since=float,
    window_s=int,
    complete=bool,
    total=define_object("TimedTotals", TOTALS, TIMING),
    unattributed=TOTALS,
    stages=define_object("StageTimings", **dict.fromkeys(TIMED_STAGES, TIMING)),
    series=define_list(TOTALS),
    models=RANKING,
    owners=RANKING,
    cache=define_object("CacheSavings", hits=int, tokens=float, usd=float),
    escalation=define_object("EscalationSavings", kept=int, escalated=int, usd=float),
)


class WindowQuery(OwnerQuery):
    window_s: int = Field(3600, ge=60, le=366 * 86400, description="The length of the time window, in seconds.")


@routes("GET", "/v1/overview", query=WindowQuery, response=OVERVIEW)
async def get_overview(http_context: RequestContext) -> Json:
    """Get rate and latency per stage, spend, and the estimated savings of the cache and of escalation."""
    query = http_context.parse_query(WindowQuery)
    is_complete = await http_context.edge.request_index.sync_with_log()
    compute_overview = partial(_compute_overview, query.build_conditions(http_context.principal), query.window_s)
    return await http_context.edge.request_index.run_query(compute_overview) | {"complete": is_complete}


def _compute_overview(scope: dict[str, object], window_s: int, database: sqlite3.Connection) -> Json:
    since = time.time() - window_s
    conditions = scope | {"received_at >= ?": since}

    def select_rows(table: str, columns: str, suffix: str) -> list[Row]:
        sql = f"SELECT {columns} FROM {table} WHERE {build_where_clause(conditions)} {suffix}"
        return [dict(row) for row in database.execute(sql, list(conditions.values()))]

    bucket = f"min(CAST((received_at - {since}) / {window_s / BUCKET_COUNT} AS INTEGER), {BUCKET_COUNT - 1}) AS bucket"
    keys = "owner, model, template, path, status"
    groups = select_rows("requests", f"{bucket}, {keys}, {_format_columns(SUMS)}", f"GROUP BY bucket, {keys}")
    columns = _format_columns(UNATTRIBUTED_SUMS | dict.fromkeys(("template", "path", "status"), "NULL"))
    suffix = "AND attributed = 0 GROUP BY bucket, owner, model"
    unattributed = select_rows("usage", f"{bucket}, owner, model, {columns}", suffix)
    groups += unattributed
    duration_columns = ", ".join(f"{name}_ms" for name in ("duration", *TIMED_STAGES))
    newest_rows = select_rows("requests", duration_columns, f"ORDER BY received_at DESC LIMIT {LATENCY_SAMPLE_SIZE}")
    total, buckets = _sum_rows(groups, SUMS), _group_rows(groups, "bucket")

    def compute_timing(count: int, column: str) -> Json:
        values = sorted(row[column] for row in newest_rows if row[column] is not None)
        percentiles = {f"p{p}_ms": values[math.ceil(len(values) * p / 100) - 1] if values else None for p in (50, 95)}
        return {"requests": count, "per_minute": count * 60 / window_s, **percentiles}

    return {
        "since": since,
        "window_s": window_s,
        "total": _sum_rows(groups) | compute_timing(total["requests"], "duration_ms"),
        "unattributed": _sum_rows(unattributed),
        "stages": {stage: compute_timing(total[stage], f"{stage}_ms") for stage in TIMED_STAGES},
        "series": [_sum_rows(buckets.get(index, [])) for index in range(BUCKET_COUNT)],
        "models": _rank_by_spend(groups, "model"),
        "owners": _rank_by_spend(groups, "owner"),
        "cache": _compute_cache_savings(groups),
        "escalation": {"kept": total["kept"], "escalated": total["escalated"], "usd": total["saved"]},
    }


def _format_columns(expressions: dict[str, str]) -> str:
    return ", ".join(f'{sql} AS "{name}"' for name, sql in expressions.items())


def _compute_cache_savings(groups: list[Row]) -> Json:
    """A hit saves the mean cost of its template's cache misses, minus the cost of its verification."""
    savings = {"hits": 0, "tokens": 0.0, "usd": 0.0}
    for rows in _group_rows(groups, "template").values():
        hits = _sum_rows([group for group in rows if group["path"] == "cache"])
        misses = _sum_rows([group for group in rows if group["path"] == "pipeline" and group["status"] == "ok"])
        savings["hits"] += hits["requests"]
        if misses["requests"]:
            for unit in ("tokens", "usd"):
                savings[unit] += misses[unit] * hits["requests"] / misses["requests"] - hits[unit]
    return savings


def _rank_by_spend(groups: list[Row], key: str) -> list[Json]:
    spends = [{"name": name, **_sum_rows(rows)} for name, rows in _group_rows(groups, key).items()]
    return sorted(spends, key=lambda spend: (spend["usd"], spend["tokens"]), reverse=True)[:RANKING_SIZE]


def _group_rows(groups: list[Row], key: str) -> dict[object, list[Row]]:
    rows_by_key: dict[object, list[Row]] = {}
    for group in groups:
        rows_by_key.setdefault(group[key], []).append(group)
    return rows_by_key


def _sum_rows(groups: list[Row], columns: Iterable[str] = SPEND_COLUMNS) -> Row:
    return {name: sum(group[name] for group in groups) for name in columns}
