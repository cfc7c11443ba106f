"""The interfaces of a dialect: rendering replies for clients, and exchanging messages with upstreams."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from moebus.core.errors import ErrorInfo
from moebus.core.response import Delta, Reply

Json = dict[str, Any]

CACHE_MODEL_NAME = "cache"


def drop_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def generate_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


def get_reply_fields(reply: Reply, dialect: str) -> Json:
    """The top-level reply fields that an upstream of `dialect` sent."""
    bodies = [event.body for event in reply.asides if event.kind == "fields" and event.dialect == dialect]
    return dict(bodies[-1]) if bodies else {}


def write_provenance(reply: Reply) -> Json:
    """Which model answered, and which were tried before it. Every dialect shows this under the same key."""
    attempts = [{"model": attempt.model, "reason": attempt.reason} for attempt in reply.attempts]
    model = reply.model or (CACHE_MODEL_NAME if reply.cached else None)
    return {"moebus": {"model": model, "attempts": attempts, "cost": reply.cost}}


class StreamWriter(ABC):
    """Serialises one reply as an event stream."""

    def write_start(self) -> bytes:
        return b""

    @abstractmethod
    def write_delta(self, delta: Delta) -> bytes: ...

    def write_heartbeat(self) -> bytes:
        return b": waiting\n\n"

    @abstractmethod
    def write_end(self, reply: Reply) -> bytes: ...

    @abstractmethod
    def write_failure(self, error: ErrorInfo) -> bytes: ...

    def should_stream_error(self, error: ErrorInfo) -> bool:
        """Whether clients expect this error as a stream event, even if nothing has been sent yet."""
        return False


class UpstreamError(Exception):
    """An upstream's error: an HTTP error status, or (`status` None) an error inside a successful response."""

    def __init__(self, body: Any, status: int | None = None, headers: Mapping[str, str] | None = None) -> None:
        self.body = body
        self.status = status
        self.headers = headers or {}


class UnreadableReplyError(Exception):
    """An upstream's reply does not match its dialect's schema. The message is the parser's exception type."""


# What a parser raises for such a reply. Anywhere else these are defects in moebus.
PARSE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, OverflowError)


@contextmanager
def convert_parse_errors() -> Iterator[None]:
    try:
        yield
    except PARSE_ERRORS as error:
        # The parser's message can quote a part of the reply that ends inside a secret.
        raise UnreadableReplyError(type(error).__name__) from None


@dataclass(slots=True)
class UpstreamRequest:
    path: str  # relative to the endpoint's URL
    body: Json
    headers: dict[str, str] = field(default_factory=dict)
    is_json_lines: bool = False  # the stream is JSON lines, not server-sent events


class ReplyReader(Protocol):
    """Parses one upstream reply into deltas. Both methods raise UpstreamError."""

    def feed(self, data: bytes) -> Iterable[Delta]:
        """Parse the next bytes of a stream, split at any offset. Empty `data` marks the end of the stream."""

    def parse_body(self, body: Any) -> Iterable[Delta]:
        """Parse a non-streaming reply."""
