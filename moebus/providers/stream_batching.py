"""Read streams in batches. An event loop wake-up per token costs far more than translating the token."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator

from aiohttp import StreamReader

from moebus.core.response import Delta
from moebus.core.tasks import get_next_tick

FULL_BATCH_BYTES = 16 * 1024
MAX_UNPAUSED_STREAMS = 8
BUSY_INTERVAL_S = 0.1

# Receives a stream's chunks, then b"" at EOF. Returns whether the client is still waiting for its first token.
ChunkHandler = Callable[[bytes], Awaitable[bool]]


class StreamBatcher:
    """The start of a stream is never delayed. Up to MAX_UNPAUSED_STREAMS streams, neither is its end.

    With more, the interval is longer and sockets are paused between batches, so EOF also waits for the next batch.
    """

    def __init__(self, interval_s: float) -> None:
        self._interval_s = interval_s
        self._stream_count = 0

    async def read(
        self, content: StreamReader, socket: asyncio.Transport | None, first: bytes, on_chunk: ChunkHandler
    ) -> None:
        self._stream_count += 1
        try:
            # A separate task avoids resuming the whole coroutine stack for each batch.
            await asyncio.create_task(self._read_batches(content, socket, first, on_chunk))
        finally:
            self._stream_count -= 1

    async def _read_batches(
        self, content: StreamReader, socket: asyncio.Transport | None, data: bytes, on_chunk: ChunkHandler
    ) -> None:
        loop = asyncio.get_running_loop()
        timer: asyncio.Future[None] = loop.create_future()

        def resume() -> None:
            if not timer.done():
                timer.set_result(None)

        content.on_eof(resume)
        while data:
            skip_delay = await on_chunk(data) or len(data) >= FULL_BATCH_BYTES
            # After EOF, the socket may already serve another call.
            if not (skip_delay or content.is_eof() or content.exception()):
                if socket and self._stream_count > MAX_UNPAUSED_STREAMS:
                    socket.pause_reading()
                    loop.call_at(get_next_tick(loop, BUSY_INTERVAL_S), socket.resume_reading)
                else:
                    timer = loop.create_future()
                    loop.call_at(get_next_tick(loop, self._interval_s), resume)
                    await timer
            data = await content.readany()
        await on_chunk(b"")


def merge_deltas(deltas: Iterable[Delta]) -> Iterator[Delta]:
    """Merge consecutive deltas of one text, reasoning or tool call, so that they take one write to the client."""
    last = None
    try:
        for delta in deltas:
            if not (last and _try_merge(last, delta)):
                if last:
                    yield last
                last = delta
    except Exception:
        if last:  # deltas before an error must be delivered regardless of chunk boundaries
            yield last
        raise
    if last:
        yield last


def _try_merge(last: Delta, delta: Delta) -> bool:
    """Append `delta` to `last` if they are of one kind. A reader's delta has only one kind of content."""
    if last.text and delta.text:
        last.text += delta.text
    elif last.reasoning and delta.reasoning:
        last.reasoning += delta.reasoning
    elif last.call and delta.call and last.call.index == delta.call.index and not delta.call.extra:
        last.call.arguments += delta.call.arguments
    else:
        return False
    return True
