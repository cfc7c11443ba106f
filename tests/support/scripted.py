"""A mock model server that returns scripted responses over real HTTP. For tests and benchmarks only."""

import asyncio
import re
import secrets
import threading
import time
from dataclasses import dataclass, field

import orjson
import uvloop
from aiohttp import web

from tests.support.scripted_dialects import DIALECTS


@dataclass
class RecordedRequest:
    """One request that the server received."""

    method: str
    path: str
    headers: dict
    body: dict
    received_at: float = field(default_factory=time.time)
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    finished: bool = False
    disconnected: bool = False  # the client disconnected before the response was complete

    @property
    def model(self):
        return self.body.get("model")

    @property
    def is_review(self):
        return "Classify the conversation below" in self.text

    @property
    def text(self):
        """Every string in the request's messages."""
        return "\n".join(
            _iterate_strings([self.body.get(name) for name in ("system", "instructions", "messages", "input")])
        )


@dataclass
class MockResponse:
    """One response. `raw` replaces the dialect's encoding with JSON data or a list of byte chunks."""

    text: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)  # of (name, arguments as a dict, or as raw text)
    finish: str = "stop"
    usage: tuple = (10, 5)
    delay: float = 0.0  # seconds before the first byte
    chunk_delay: float = 0.0  # seconds between chunks
    release_event: threading.Event | None = None  # blocks a stream after its first chunk, or a whole response
    disconnect_after: int | None = None  # drop the connection after this many chunks
    status: int = 200
    headers: dict = field(default_factory=dict)
    raw: object = None
    split: object = None  # a function that splits text into stream chunks

    @property
    def text_chunks(self):
        return self.split(self.text) if self.split else re.findall(r"\s*\S+|\s+", self.text)

    @property
    def reasoning_chunks(self):
        return self.split(self.reasoning) if self.split else [self.reasoning] if self.reasoning else []

    def split_arguments(self, arguments):
        return self.split(arguments) if self.split else [arguments[:5], arguments[5:]]


def _iterate_strings(value):
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_strings(item)


class MockModelServer:
    """`script` maps a RecordedRequest to a MockResponse or a string. `pages` maps other paths, also to JSON."""

    def __init__(self, script=lambda request: "Hello there.", record_requests=True):
        self.script = script
        self.pages = {}
        self.requests = []  # the chat requests
        self.records_reviews = True
        self._record_requests = record_requests

    def __enter__(self):
        self._loop = uvloop.new_event_loop()
        self._runner = web.ServerRunner(
            web.Server(self._handle_request, **self._build_server_options()), shutdown_timeout=0.1
        )
        self._loop.run_until_complete(self._runner.setup())
        self._loop.run_until_complete(web.TCPSite(self._runner, "127.0.0.1", 0, backlog=4096).start())
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def endpoint(self, kind="openai", **settings):
        return {"kind": kind, "url": self.url if kind == "ollama" else f"{self.url}/v1", **settings}

    @property
    def models_called(self):
        return [request.model for request in self.requests]

    @property
    def foreground_models(self):
        """`models_called` without memory's reviewer, which runs in the background after a request has finished."""
        return [request.model for request in self.requests if not request.is_review]

    def _build_server_options(self):
        return {"handler_cancellation": True, "access_log": None, "loop": self._loop}

    async def _handle_request(self, http_request):
        body = orjson.loads(await http_request.content.read() or b"{}")
        request = RecordedRequest(
            http_request.method, http_request.path, {k.lower(): v for k, v in http_request.headers.items()}, body
        )
        dialect = next((d for suffix, d in DIALECTS.items() if http_request.path.endswith(suffix)), None)
        if http_request.path in self.pages:
            page = self.pages[http_request.path]
            mock_response = page(request) if callable(page) else page
            mock_response = (
                mock_response if isinstance(mock_response, MockResponse) else MockResponse(raw=mock_response)
            )
        elif dialect:
            if self._record_requests and (self.records_reviews or not request.is_review):
                self.requests.append(request)
            mock_response = self.script(request)
            mock_response = mock_response if isinstance(mock_response, MockResponse) else MockResponse(mock_response)
        else:
            return web.Response(status=404)
        try:
            response = await self._send_response(http_request, request, mock_response, dialect)
        except asyncio.CancelledError, ConnectionError:
            request.disconnected = not request.finished
            raise asyncio.CancelledError from None
        request.finished = True
        return response

    async def _send_response(self, http_request, request, mock_response, dialect):
        if mock_response.delay:
            await asyncio.sleep(mock_response.delay)
        if isinstance(mock_response.raw, list) and all(isinstance(chunk, bytes) for chunk in mock_response.raw):
            chunks = mock_response.raw
        elif mock_response.raw is None and mock_response.status == 200 and request.body.get("stream"):
            chunks = list(dialect.build_chunks(mock_response, request))
        else:
            await _wait_for_event(mock_response.release_event)
            if mock_response.disconnect_after is not None:
                http_request.transport.abort()
            body = mock_response.raw
            if body is None:
                body = (
                    dialect.build_body(mock_response, request)
                    if mock_response.status == 200
                    else dialect.build_error(mock_response)
                )
            headers = {"content-type": "application/json", **mock_response.headers}
            return web.Response(body=orjson.dumps(body), status=mock_response.status, headers=headers)
        response = web.StreamResponse(
            status=mock_response.status, headers={"content-type": "text/event-stream", **mock_response.headers}
        )
        await response.prepare(http_request)
        for index, chunk in enumerate(chunks):
            if index == mock_response.disconnect_after:
                await asyncio.sleep(0.1)  # otherwise the TCP reset would discard the chunks already written
                http_request.transport.abort()
                return response
            if index == 1:
                await _wait_for_event(mock_response.release_event)
            if index and mock_response.chunk_delay:
                await asyncio.sleep(mock_response.chunk_delay)
            await response.write(chunk)
        request.finished = True
        await response.write_eof()
        return response


async def _wait_for_event(event):
    while event and not event.is_set():  # noqa: ASYNC110 - a threading.Event, set from another thread
        await asyncio.sleep(0.02)
