"""The base class and helpers for parsers of an upstream's reply."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import orjson

from moebus.core.chat import ChatRequest
from moebus.core.response import Delta, PassthroughEvent
from moebus.dialects.common.sse import SseDecoder
from moebus.dialects.protocols import PARSE_ERRORS, Json, UpstreamError, generate_call_id


class EventReader(ABC):
    """A malformed reply raises UpstreamError like any other upstream failure, so the call can fail over."""

    dialect = ""

    def __init__(self, request: ChatRequest) -> None:
        self._request = request
        self._same_dialect = request.dialect == self.dialect  # if so, unmodelled fields are forwarded to the client
        self._events = SseDecoder()

    @abstractmethod
    def read_event(self, event: Json) -> Iterator[Delta]: ...

    def read_body(self, body: Json) -> Iterator[Delta]:
        return self.read_event(body)

    def get_plain_text(self, event: Any) -> Any:
        """Fast path: return the text of an event that contains only text, as nearly all events do."""
        return None

    def feed(self, data: bytes) -> Iterator[Delta]:
        for event in self._events.feed(data):
            try:
                body = orjson.loads(event)
                text = self.get_plain_text(body)
            except orjson.JSONDecodeError:
                body, text = "the stream contains a malformed or truncated event", None
            except AttributeError, LookupError, TypeError:
                text = None
            if text and type(text) is str:
                yield Delta(text)
            elif event != b"[DONE]":
                yield from _read_checked(self.read_event, body)

    def parse_body(self, body: Any) -> Iterator[Delta]:
        return _read_checked(self.read_body, body)

    def allocate_call_id(self, upstream_id: Any) -> str:
        """Some servers restart call ids on every turn, and Claude Code drops a call with a duplicate id."""
        call_id = str(upstream_id) if upstream_id and str(upstream_id) not in self._used_ids else generate_call_id()
        self._used_ids.add(call_id)
        return call_id

    def _forward_event(self, event: Json, is_output: bool = False) -> Iterator[Delta]:
        if self._same_dialect:
            yield Delta(aside=PassthroughEvent(self.dialect, "event", event, is_output=is_output))

    @cached_property
    def _used_ids(self) -> set[str]:
        return {call.id for message in self._request.messages for call in message.tool_calls}


def _read_checked(read: Callable[[Json], Iterator[Delta]], body: Any) -> Iterator[Delta]:
    if not isinstance(body, dict) or body.get("error"):
        raise UpstreamError(body)
    try:
        for delta in read(body):
            if type(delta.text) is not str or type(delta.reasoning) is not str:
                raise TypeError("text or reasoning is not a string")
            if delta.call and type(delta.call.arguments) is not str:
                raise TypeError("tool call arguments are not a string")
            yield delta
    except PARSE_ERRORS as error:
        raise UpstreamError(f"the reply has an unexpected structure ({error!r})") from None


def get_count(fields: Json | None, name: str) -> int:
    value = (fields or {}).get(name)
    return int(value) if isinstance(value, int | float) else 0


def is_complete_object(fragments: list[str]) -> bool:
    try:
        return isinstance(orjson.loads("".join(fragments)), dict)
    except orjson.JSONDecodeError:
        return False


def to_json_text(arguments: Any) -> str:
    """Some servers send a call's arguments as an object."""
    return arguments if isinstance(arguments, str) else "" if arguments is None else orjson.dumps(arguments).decode()
