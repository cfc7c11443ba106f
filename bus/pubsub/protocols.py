"""Pub/sub for tokens, progress and cancellations, which bypass the log and may be lost."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Literal, NamedTuple, Protocol

CANCEL_CHANNEL = "cancels"  # every stage process subscribes to this channel; each edge has its own
JOBS_CHANNEL = "jobs"  # notifies every process that a job has a new event or result


class PubSubMessage(NamedTuple):
    key: str  # the request key
    kind: Literal["begin", "delta", "reasoning", "progress", "cancel", "news"]
    text: str = ""
    attempt: str = ""  # identifies one generation attempt of the answer
    start: int = 0  # the length of the attempt's answer before `text`


Listener = Callable[[PubSubMessage], None]


class PubSub(Protocol):
    def listen(self, channel: str, listener: Listener) -> None:
        """Call this before `lifespan`."""

    def lifespan(self) -> AbstractAsyncContextManager[None]: ...

    def send(self, channel: str, message: PubSubMessage) -> None: ...


class LocalPubSub:
    def __init__(self) -> None:
        self._listeners: dict[str, Listener] = {}

    def listen(self, channel: str, listener: Listener) -> None:
        self._listeners[channel] = listener

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        yield

    def send(self, channel: str, message: PubSubMessage) -> None:
        if listener := self._listeners.get(channel):
            listener(message)
