"""The context of one HTTP request: its principal, headers, query and body."""

import asyncio
import gzip
import io
import secrets
import time
import zlib
from collections.abc import Sequence
from compression import zstd
from contextlib import suppress
from typing import Any

import orjson
from pydantic import BaseModel, ValidationError
from starlette.requests import Request
from starlette.types import Message, Receive, Scope, Send

from edge.http.auth import Principal
from edge.http.state import AppState
from moebus.core.caller import Caller, Priority
from moebus.core.errors import MoebusError, build_body_error, build_field_error
from moebus.store.versions import Precondition
from stages.runtime.services import Services

MAX_BODY_BYTES = 32 * 2**20
CONTEXT_KEY = "moebus.request"  # the RequestContext's key in the ASGI scope
ANONYMOUS = Principal("")
# These select an identity or a resource. With two different values, a proxy and moebus could each act on another one.
IDENTITY_HEADERS = {"authorization", "host", "origin", "x-api-key", "x-openwebui-user-id"}
RESOURCE_HEADERS = {"anthropic-version", "idempotency-key", "last-event-id", "x-claude-code-request-class"}
SINGLE_VALUE_HEADERS = IDENTITY_HEADERS | RESOURCE_HEADERS | {"content-length"}


class RequestContext:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.started_at = time.perf_counter()
        self.route = ""  # the path pattern, once a route that needs a key has matched
        self.edge: AppState = scope["app"].state.edge
        self.services: Services = self.edge.services
        self.request = Request(scope, receive)
        self.headers, self.conflicting_header = read_headers(scope["headers"])
        self.id = secrets.token_hex(12)
        self.principal = ANONYMOUS
        self.body_size = 0
        self.status = 0  # the response status, or 0 before the response starts
        self.client_disconnected = False
        self._send = send

    async def send(self, message: Message) -> None:
        if not self.status:
            self.status = message["status"]
            message["headers"] = [*message["headers"], (b"x-request-id", self.id.encode())]
        await self._send(message)

    def get_caller(self, body_user: str | None = None) -> Caller:
        """`body_user` is the end user in the request body. A front end's header takes precedence."""
        key, end_user = self.principal.key, self.headers.get("x-openwebui-user-id") or body_user
        key_id, local_only = (key.id, key.local_only) if key else (None, False)
        return Caller(self.principal.owner, end_user, Priority.INTERACTIVE, key_id, local_only)

    def read_precondition(self, body_version: str | None = None) -> Precondition:
        """A proxy that compresses responses turns an ETag into a weak one, so `W/` is ignored."""
        tags = self.headers["if-match"].split(",") if "if-match" in self.headers else []
        if_match = tuple(tag.strip().removeprefix("W/").strip('"') for tag in tags)
        return Precondition(body_version, if_match, must_be_absent=self.headers.get("if-none-match") == "*")

    @property
    def elapsed_s(self) -> float:
        return time.perf_counter() - self.started_at

    async def read_body(self) -> bytes:
        _check_body_size(int(self.headers.get("content-length", 0)))
        chunks = []
        async for chunk in self.request.stream():
            self.body_size += len(chunk)
            _check_body_size(self.body_size)
            chunks.append(chunk)
        body = b"".join(chunks)
        if (encoding := self.headers.get("content-encoding", "identity").lower()) != "identity":
            body = await asyncio.to_thread(_decompress_body, body, encoding)
            self.body_size = len(body)
        return body

    async def read_json(self) -> Any:
        try:
            return orjson.loads((await self.read_body()).removeprefix(b"\xef\xbb\xbf"))
        except orjson.JSONDecodeError as error:
            raise build_field_error("body", f"not valid JSON: {error}") from None

    async def parse_body[M: BaseModel](self, model: type[M]) -> M:
        return _validate_document(model, await self.read_json())

    def parse_query[M: BaseModel](self, model: type[M]) -> M:
        return _validate_document(model, dict(self.request.query_params))

    def cancel_on_disconnect(self) -> asyncio.Task[None]:
        """Cancel the calling task on client disconnect. Read the body first, and cancel the returned task after."""
        handler_task = asyncio.current_task()
        assert handler_task is not None

        async def wait_for_disconnect() -> None:
            while (await self.request.receive())["type"] != "http.disconnect":
                pass
            self.client_disconnected = True
            handler_task.cancel()

        return asyncio.create_task(wait_for_disconnect())


def _check_body_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise MoebusError("too_large", f"The request body is over the limit of {MAX_BODY_BYTES // 2**20} MiB.")


def _decompress_body(body: bytes, encoding: str) -> bytes:
    if encoding not in ("gzip", "zstd"):
        raise build_field_error("Content-Encoding", "use gzip, zstd or none")
    compressed = io.BytesIO(body)
    # The readers take several members or frames, and pass the size to their decompressor as `max_length`.
    reader = gzip.GzipFile(fileobj=compressed) if encoding == "gzip" else zstd.ZstdFile(compressed)
    with suppress(gzip.BadGzipFile, EOFError, zlib.error, zstd.ZstdError), reader:
        if len(body := reader.read(MAX_BODY_BYTES + 1)) <= MAX_BODY_BYTES:
            return body
    raise build_field_error("body", f"not valid {encoding}, or over {MAX_BODY_BYTES // 2**20} MiB once decoded")


def _validate_document[M: BaseModel](model: type[M], document: Any) -> M:
    try:
        return model.model_validate(document)
    except ValidationError as error:
        raise build_body_error(error) from None


def read_headers(lines: Sequence[tuple[bytes, bytes]]) -> tuple[dict[str, str], str | None]:
    """Return the headers, with repeated values joined by commas, and any conflicting single-value header's name."""
    headers: dict[str, str] = {}
    conflicting_header = None
    for raw_name, raw_value in lines:
        name, value = raw_name.decode("latin-1"), raw_value.decode("latin-1")
        if name not in headers:
            headers[name] = value
        elif name not in SINGLE_VALUE_HEADERS:
            headers[name] += f",{value}"
        elif headers[name] != value:
            conflicting_header = name
    return headers, conflicting_header
