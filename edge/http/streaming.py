"""Stream a reply to the client during generation."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from urllib.parse import quote

from edge.http.request import RequestContext
from edge.http.routing import describe_error
from moebus.core.errors import MoebusError
from moebus.core.response import Delta, DeltaSink, Reply
from moebus.core.tasks import run_in_background
from moebus.dialects.protocols import StreamWriter
from moebus.telemetry.metrics import FIRST_TOKEN_LATENCY

MAX_REASON_CHARS = 120
MAX_ATTEMPTS_CHARS = 300  # percent-encoding multiplies the length, and proxies limit headers to 4 KB
STREAM_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}


def build_reply_headers(reply: Reply) -> dict[str, str]:
    headers = {"x-moebus-cache": "hit"} if reply.cached else {}
    if reply.attempts:
        attempts = "; ".join(f"{attempt.model}: {attempt.reason[:MAX_REASON_CHARS]}" for attempt in reply.attempts)
        headers["x-moebus-attempts"] = quote(attempts[:MAX_ATTEMPTS_CHARS], safe="@:/; ()").strip()
    return headers | {"x-moebus-model": quote(reply.model, safe="@:/")} if reply.model else headers


class EventStream:
    """The response begins with the first content, so an error before that still gets its own HTTP status."""

    def __init__(
        self, http_context: RequestContext, writer: StreamWriter, media_type: str = "text/event-stream"
    ) -> None:
        self._http_context = http_context
        self._writer = writer
        self._headers = STREAM_HEADERS | {"content-type": media_type}
        self._has_content = False
        self._has_answer = False
        self._early_events: list[Delta] = []  # events before the first content, which `restart` discards
        self._pending_bytes = b""  # the opening events, which are sent with the next chunk
        self._written_at = time.monotonic()

    async def stream_reply(self, produce_reply: Callable[[DeltaSink], Awaitable[Reply]]) -> None:
        try:
            async with run_in_background(self._send_heartbeats()):
                reply = await produce_reply(self)
        except Exception as error:
            if not self._http_context.status and not (
                isinstance(error, MoebusError) and self._writer.should_stream_error(error.info)
            ):
                raise
            await self._start_response()
            error_info = describe_error(error, self._http_context.id)
            await self._write_body(self._writer.write_failure(error_info), more_body=False)
            self._http_context.status = (
                error_info.status
            )  # the client got a 200, but the log and the metrics must show a failure
            return
        self._headers |= build_reply_headers(reply)
        await self._start_response()
        if self.restart():
            for delta in reply.as_deltas():
                await self._write_delta(delta)
        await self._write_body(self._writer.write_end(reply), more_body=False)

    async def send(self, delta: Delta) -> None:
        if not self._has_content:
            if delta.aside and delta.aside.kind == "event":
                self._early_events.append(delta)
                return
            self._has_content = True
            await self._start_response()
            for event in self._early_events:
                await self._write_delta(event)
        await self._write_delta(delta)

    def restart(self) -> bool:
        self._early_events = []
        return not self._has_content

    async def _write_delta(self, delta: Delta) -> None:
        if not self._has_answer and (delta.text or delta.call):
            self._has_answer = True
            FIRST_TOKEN_LATENCY.labels(self._http_context.route).observe(self._http_context.elapsed_s)
        await self._write_body(self._writer.write_delta(delta))

    async def _send_heartbeats(self) -> None:
        interval_s = self._http_context.services.config.tuning.stream_heartbeat_interval_s
        while True:
            await asyncio.sleep(self._written_at + interval_s - time.monotonic())
            if time.monotonic() - self._written_at >= interval_s:
                await self._start_response()
                await self._write_body(self._writer.write_heartbeat())

    async def _start_response(self) -> None:
        if not self._http_context.status:
            headers = [(name.encode(), value.encode()) for name, value in self._headers.items()]
            self._pending_bytes = self._writer.write_start()
            await self._http_context.send({"type": "http.response.start", "status": 200, "headers": headers})

    async def _write_body(self, data: bytes, more_body: bool = True) -> None:
        data, self._pending_bytes = self._pending_bytes + data, b""
        if data or not more_body:
            self._written_at = time.monotonic()
            await self._http_context.send({"type": "http.response.body", "body": data, "more_body": more_body})
