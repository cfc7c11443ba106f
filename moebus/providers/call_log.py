"""Recent upstream calls and today's totals, per owner. Buffered, and written to the store once a second."""

import asyncio
import secrets
import time
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field

import orjson

from moebus.core.caller import Caller
from moebus.core.digest import digest
from moebus.dialects.protocols import Json
from moebus.providers.limits.counters import DAY_S, UsageCounter
from moebus.store.protocols import KeyValueStore, StoreUnavailableError

PREFIX = "providers:calls"
MAX_ENTRIES = 1000  # the maximum that one query returns, and therefore the size of the write buffer
PAGE_SIZE = 20
PAGE_COUNT = 250  # of an owner's ring buffer. Each second with calls fills at least one page.
PAGES_PER_READ = 25  # small enough that parsing them does not delay requests
LOG_TTL_S = 7 * DAY_S
# `avg_latency` is a sum until it is read.
COUNT_NAMES = (
    "calls",
    "ok_calls",
    "errors",
    "in_tok",
    "out_tok",
    "cache_reads",
    "cache_creates",
    "tool_calls",
    "avg_latency",
)
CANCELLED = "cancelled"  # an entry's `error` when moebus cancelled the call


@dataclass(slots=True)
class CallLogEntry:
    ts: float  # the start time; after `CallLog.add`, the end time
    provider: str
    model: str
    call_role: str
    router_decision: str | None
    override: str | None
    attempted: str
    latency_ms: int = 0
    status: str = "ok"
    error: str | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    cache_create_tokens: int = 0
    cache_read_tokens: int = 0
    prompt_chars: int = 0
    response_chars: int = 0
    tool_calls: int = 0
    reasoning_applied: int = 0
    tool_dialect: str = "none"
    embed_dim: int | None = None
    cost: float | None = None  # USD; None when the price is unknown
    user_tag: str | None = None  # a digest of the owner and the end user, for erasure; never shown


@dataclass(slots=True)
class DailyTotals:
    counts: list[int] = field(default_factory=lambda: [0] * len(COUNT_NAMES))
    tally: UsageCounter = field(default_factory=UsageCounter)


class CallLog:
    def __init__(self, store: KeyValueStore) -> None:
        self._store = store
        self._process_id = secrets.token_hex(6)
        self._unsent = defaultdict[str, deque[CallLogEntry]](lambda: deque(maxlen=MAX_ENTRIES))
        self._totals: dict[str, dict[str, DailyTotals]] = {}  # by owner, then by pool:endpoint
        self._day = 0
        self._write_lock = asyncio.Lock()

    def add(self, caller: Caller, row: CallLogEntry) -> None:
        owner, row.user_tag = caller.owner, caller.end_user and digest(caller.owner, caller.end_user)[:20]
        now, ok = time.time(), row.error is None
        row.ts, row.latency_ms, row.status = now, round((now - row.ts) * 1000), "ok" if ok else "error"
        if now // DAY_S != self._day:
            self._day, self._totals = int(now // DAY_S), {}
        self._unsent[owner].append(row)
        owner_totals, name = self._totals.setdefault(owner, {}), f"{row.call_role.partition('_')[0]}:{row.provider}"
        totals = owner_totals.get(name) or owner_totals.setdefault(name, DailyTotals())
        tokens = row.input_tokens, row.output_tokens, row.cache_read_tokens, row.cache_create_tokens
        increments = 1, ok, not ok, *tokens, row.tool_calls, row.latency_ms
        totals.counts = [count + added for count, added in zip(totals.counts, increments, strict=True)]
        totals.tally.add(now, row.input_tokens + row.output_tokens)

    async def sync(self) -> None:
        async with self._write_lock:
            for owner in list(self._unsent):
                rows = list(self._unsent.pop(owner))
                try:
                    await self._write_entries(owner, rows)
                except StoreUnavailableError:
                    self._unsent[owner] = deque([*rows, *self._unsent.get(owner, ())], MAX_ENTRIES)
                    raise

    async def list_entries(self, owner: str | None, limit: int, provider: str | None, status: str | None) -> list[Json]:
        """Return entries newest first. With `owner` None, include all owners."""
        matches: list[Json] = []
        for name, page_count in (await self._get_page_counts(owner)).items() if limit else ():
            newest_first = range(page_count - 1, -1, -1)[:PAGE_COUNT]
            for start in range(0, len(newest_first), PAGES_PER_READ):
                keys = [_build_page_key(name, number) for number in newest_first[start : start + PAGES_PER_READ]]
                pages = list(filter(None, await self._store.get_many(keys)))
                rows = [row for page in pages for row in orjson.loads(page)]
                matches += [r for r in rows if provider in (None, r["provider"]) and status in (None, r["status"])]
                matches = sorted(matches, key=lambda row: (row["ts"], row["id"]), reverse=True)[:limit]
                await asyncio.sleep(0)
                if not pages or (
                    rows and len(matches) == limit and matches[-1]["ts"] >= min(row["ts"] for row in rows)
                ):
                    break  # earlier pages contain only older entries
        return [{name: value for name, value in row.items() if name != "user_tag"} for row in matches]

    async def delete_entries(self, owner: str, user_tag: str | None, before: float) -> None:
        """Delete the calls that began up to `before`: of one end user, or with `user_tag` None of the whole owner."""
        await self.sync()
        keys = [_build_page_key(owner, number) for number in range(PAGE_COUNT)]
        for key, page in zip(keys, await self._store.get_many(keys), strict=True):
            rows = orjson.loads(page or b"[]")
            retained = [
                row
                for row in rows
                if user_tag not in (None, row.get("user_tag")) or row["ts"] - row["latency_ms"] / 1000 > before
            ]
            if len(retained) < len(rows):
                await self._store.compare_and_swap(key, page, orjson.dumps(retained), LOG_TTL_S)

    async def get_daily_totals(self, owner: str | None, pool: str) -> dict[str, Json]:
        """Return the UTC day's totals by endpoint. `pool` is "worker", "router" or "embed"."""
        now, sums, last_call_at = time.time(), dict[str, Counter[str]](), dict[str, float]()
        for name in await self._get_page_counts(owner):
            for stored in (await self._store.get_fields(f"{PREFIX}:day:{int(now // DAY_S)}:{name}")).values():
                for key, totals in orjson.loads(stored).items():
                    if key.startswith(f"{pool}:"):
                        endpoint, counter = key.removeprefix(f"{pool}:"), UsageCounter(**totals["tally"])
                        counter.expire(now)
                        names = *COUNT_NAMES, "last_minute_calls", "last_minute_tokens"
                        counts = dict(zip(names, (*totals["counts"], *counter.sum_last_minute()), strict=True))
                        sums.setdefault(endpoint, Counter()).update(counts)
                        last_call_at[endpoint] = max(last_call_at.get(endpoint, 0.0), counter.last_call)
        return {
            name: {"provider": name, **s, "avg_latency": s["avg_latency"] / s["calls"], "last_ts": last_call_at[name]}
            for name, s in sums.items()
        }

    async def _get_page_counts(self, owner: str | None) -> dict[str, int]:
        """Return the number of pages written, by owner."""
        await self.sync()
        owners = await self._store.get_fields(f"{PREFIX}:owners")
        return {name: int(page_count) for name, page_count in owners.items() if owner in (None, name)}

    async def _write_entries(self, owner: str, rows: list[CallLogEntry]) -> None:
        store, pages = self._store, [rows[start : start + PAGE_SIZE] for start in range(0, len(rows), PAGE_SIZE)]
        row_id = await store.increment_field(f"{PREFIX}:ids", "last", len(rows), LOG_TTL_S) - len(rows)
        first_page = await store.increment_field(f"{PREFIX}:owners", owner, len(pages), LOG_TTL_S) - len(pages)
        for number, page in enumerate(pages, first_page):
            numbered = [b'{"id":%d,%b' % (row_id + n, orjson.dumps(row)[1:]) for n, row in enumerate(page, 1)]
            row_id += len(page)
            await store.set(_build_page_key(owner, number), b"[%b]" % b",".join(numbered), LOG_TTL_S)
        totals = orjson.dumps(self._totals.get(owner, {}))
        await store.set_field(f"{PREFIX}:day:{self._day}:{owner}", self._process_id, totals, 2 * DAY_S)


def _build_page_key(owner: str, number: int) -> str:
    return f"{PREFIX}:page:{number % PAGE_COUNT}:{owner}"
