"""Send past requests to an edge again, as live traffic."""

import asyncio
import sqlite3
import time
from collections import Counter, defaultdict
from contextlib import aclosing, closing

import aiohttp
import orjson

from bus.erasures import DataSubject
from bus.events.requests import Request
from moebus.core.chat import ChatRequest
from moebus.core.errors import MoebusError, SetupError
from moebus.core.tasks import gather_or_cancel
from moebus.dialects.openai_chat.render_request import ChatUpstream
from moebus.dialects.protocols import Json, UpstreamError
from replay.report.aggregation import LatencyHistogram
from replay.selection import RequestSource


class LoadGenerator:
    """`speed` multiplies the original request rate. With None, only the concurrency limits the rate."""

    def __init__(self, session: aiohttp.ClientSession, url: str, speed: float | None, model: str | None) -> None:
        self._session = session
        self._url = url.rstrip("/").removesuffix("/v1") + "/v1"
        self._speed = speed
        self._model = model
        self._latencies: defaultdict[str, LatencyHistogram] = defaultdict(LatencyHistogram)
        self.outcomes: Counter[str] = Counter()

    async def run(self, source: RequestSource, concurrency: int) -> Json:
        # The log is ordered by completion, and only within a partition. A temporary database sorts it by arrival.
        with closing(sqlite3.connect("")) as spool:
            spool.execute("CREATE TABLE requests (at REAL, stream INTEGER, body BLOB, owner TEXT, user TEXT)")
            is_local_only = await self._is_key_local_only()
            async with aclosing(source.read_events()) as events:
                async for event in events:
                    if event.request.caller.local_only and not is_local_only:
                        source.record_skip("local_only")
                    else:
                        self._spool_request(spool, event.request, source)
            first, last = spool.execute("SELECT min(at), max(at) FROM requests").fetchone()
            rows = spool.execute("SELECT at, stream, body, owner, user FROM requests ORDER BY at")
            started = time.perf_counter()

            async def run_worker() -> None:
                for received_at, stream, body, owner, user in rows:
                    if self._speed:
                        due = started + (received_at - first) / self._speed
                        await asyncio.sleep(due - time.perf_counter())
                        self._latencies["behind_schedule"].add((time.perf_counter() - due) * 1000)
                    if not await source.is_erased(DataSubject(owner, user, received_at)):
                        self.outcomes[await self._send_request(body, stream)] += 1

            await gather_or_cancel(*(run_worker() for _ in range(min(concurrency, source.selected_count))))
        seconds, sent = time.perf_counter() - started, self.outcomes.total()
        return {
            "sent": sent,
            "failed": sent - self.outcomes["ok"],
            "seconds": seconds,
            "recorded_seconds": last - first if sent else 0,
            "per_second": sent / seconds,
            "outcomes": dict(self.outcomes),
            "latency": {name: histogram.summarize() for name, histogram in self._latencies.items()},
            "skipped": dict(source.skipped),
            "notes": source.notes,
        }

    async def _is_key_local_only(self) -> bool:
        try:
            async with self._session.get(f"{self._url}/me", allow_redirects=False) as response:
                return (await response.json())["key"]["local_only"] is True
        except aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError:
            return False

    def _spool_request(self, spool: sqlite3.Connection, request: Request, source: RequestSource) -> None:
        chat = request.chat
        try:
            body = ChatUpstream().write_request(chat).body | {"model": self._model or chat.model}
        except MoebusError as error:
            source.record_skip("other_dialect", str(error))
        else:
            row = (request.received_at, chat.stream, orjson.dumps(body))
            spool.execute(
                "INSERT INTO requests VALUES (?, ?, ?, ?, ?)", (*row, request.caller.owner, request.caller.end_user)
            )

    async def _send_request(self, body: bytes, stream: bool) -> str:
        """Return the outcome. Latency is recorded only for a complete response."""
        started = time.perf_counter()
        url = f"{self._url}/chat/completions"
        try:
            async with self._session.post(url, data=body, allow_redirects=False) as response:
                if response.status != 200:
                    return f"HTTP {response.status}"
                if not stream:
                    await response.read()
                elif not await self._read_stream(response, started):
                    return "stream interrupted"
        except aiohttp.ClientConnectorError as error:
            if not self.outcomes:
                raise SetupError(f"Cannot reach {self._url}: {error.strerror}. Check --url.") from None
            return "connection failed"
        except aiohttp.ClientError, TimeoutError:
            return "connection failed"
        self._latencies["answer"].add((time.perf_counter() - started) * 1000)
        return "ok"

    async def _read_stream(self, response: aiohttp.ClientResponse, started: float) -> bool:
        reader = ChatUpstream().create_reader(ChatRequest([], stream=True))
        has_output = finished = False
        try:
            async for data in response.content.iter_any():
                for delta in reader.feed(data):
                    finished = finished or delta.finish is not None
                    if not has_output and (delta.text or delta.call):
                        has_output = True
                        self._latencies["first_token"].add((time.perf_counter() - started) * 1000)
        except UpstreamError, ValueError:
            return False
        return finished
