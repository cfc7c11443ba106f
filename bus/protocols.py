"""The interface of the two buses."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Protocol

from bus.events.requests import Envelope
from moebus.core.errors import MoebusError

GROUP_PREFIX = "moebus."  # of the Kafka consumer group ids
DRAIN_TIMEOUT_S = 25.0  # under the 30 s that Kubernetes allows after SIGTERM
MAX_BYTES_IN_FLIGHT = 256 * 1024 * 1024  # of one subscription's records
PUBLISH_TIMEOUT_S = 10.0  # the Kafka client blocks indefinitely while the broker is down
DEAD_PREFIX = "dead."  # of the headers that a dead letter adds to its record
BODY_SIZE_HEADER = "moebus.body_size"  # of a redacted no-store record: the size of its restored value


@dataclass(slots=True)
class Record:
    topic: str
    value: bytes
    key: bytes | None = None
    headers: dict[str, str] = field(default_factory=dict)
    partition: int = 0
    offset: int = -1
    timestamp: float = 0.0
    may_be_redelivered: bool = True  # possibly also to another worker. Only the embedded bus can rule that out.
    event: Envelope | None = field(
        default=None, compare=False
    )  # the decoded `value`, if it was published in this process

    @classmethod
    def from_event(cls, event: Envelope, topic: str | None = None, **headers: str) -> Record:
        """Keyed by request, so that all of a request's events on a topic reach one worker."""
        return cls(topic or event.type, event.encode(), event.key.encode(), headers, event=event)

    @property
    def record_id(self) -> str:
        """Stable across deliveries. The timestamp distinguishes the same offset in a recreated topic."""
        return f"{self.topic}:{self.partition}:{self.offset}:{self.timestamp:.3f}"

    @property
    def restored_size(self) -> int:
        size = self.headers.get(BODY_SIZE_HEADER, "")
        return int(size) if size.isdecimal() and len(size) < 10 else len(self.value)

    def get_header(self, name: str) -> str:
        """Kafka preserves the case of header names. `name` is in lower case."""
        return ", ".join(value for header, value in self.headers.items() if header.lower() == name)


Handler = Callable[[Record], Awaitable[None]]
Redactor = Callable[[Record], Record | None]  # returns the record itself, a redacted copy, or None if it is erased


@dataclass
class Subscription:
    """Membership of a consumer group. A record is redelivered until `handler` has returned."""

    topic: str
    group: str
    handler: Handler
    concurrency: Callable[[], int]
    reads_batches: bool = False  # faster on Kafka, but may exceed `concurrency` by one batch
    allows_batch_delay: bool = (
        False  # while the topic is busy, records may wait for BATCH_DELAY_S and are read in batches
    )
    drain_timeout_s: float = DRAIN_TIMEOUT_S
    max_bytes: Callable[[], int] = lambda: MAX_BYTES_IN_FLIGHT


@dataclass(slots=True)
class PartitionRange:
    """The offset range of one partition."""

    partition: int
    count: int  # of the records at or after `since`
    end: int  # the next offset
    removed_below: int = 0  # retention has removed the offsets below this
    removed_before: float = 0.0  # records older than this may be gone


@dataclass(slots=True)
class ConsumerGroupLag:
    """The lag of a consumer group."""

    lag: int
    finished: int
    oldest_timestamp: float | None  # of the oldest uncommitted record


@dataclass(slots=True)
class PurgeStatus:
    """The purge is complete when both lists are empty."""

    pending: list[str] = field(default_factory=list)  # topics and stores that need another pass
    errors: list[str] = field(default_factory=list)


class BusUnavailableError(Exception):
    """The broker cannot be reached, or did not confirm a record."""


class RecordRejectedError(Exception):
    """A permanent failure: the record is too large, or its topic is not writable."""


class LogReader(Protocol):
    """Reads records without moving a consumer group. A missing topic is empty. Raises BusUnavailableError."""

    def read(self, topic: str, since: float = 0.0, start: int = 0) -> AsyncGenerator[Record]:
        """From time `since` and offset `start` to the topic's current end. Ordered within a partition."""

    def read_from(self, topic: str, positions: Mapping[int, int]) -> AsyncGenerator[Record]:
        """From each partition's offset in `positions`, or else its beginning, to the topic's current end."""

    async def get(self, topic: str, partition: int, offset: int) -> Record | None: ...

    async def get_ranges(self, topic: str, since: float = 0.0) -> list[PartitionRange]: ...

    async def get_group_lag(self, groups: Mapping[str, str]) -> dict[str, ConsumerGroupLag]:
        """`groups` maps each group to its topic."""


class Bus(Protocol):
    def subscribe(self, subscription: Subscription) -> None: ...

    def listen(self, topic: str, listener: Callable[[Record], None]) -> None:
        """Pass every new record to `listener`, at most once."""

    def lifespan(self) -> AbstractAsyncContextManager[None]:
        """Create missing topics and start consuming. Subscribe and listen before this."""

    async def drain(self) -> None:
        """Stop consuming, and finish or cancel the handlers. `publish` works until `lifespan` exits."""

    async def publish(self, records: Sequence[Record]) -> None:
        """Return once all `records` are stored. Raises BusUnavailableError or RecordRejectedError."""

    async def check_readiness(self) -> list[str]:
        """The reasons why this process is not ready. Empty if it is ready."""

    async def get_topic_drift(self) -> list[str]:
        """How the topics differ from topics.yaml."""

    async def purge(self, redact: Redactor, groups: Mapping[str, str]) -> PurgeStatus:
        """Run one pass that applies `redact` to the stored records. `groups` maps each group to its topic."""


async def publish_for_client(bus: Bus, record: Record) -> None:
    """Publish with a timeout, and convert a failure to a MoebusError for the waiting client."""
    try:
        async with asyncio.timeout(PUBLISH_TIMEOUT_S):
            await bus.publish([record])
    except TimeoutError, BusUnavailableError:
        message = "The request could not be queued, because Kafka cannot be reached."
        raise MoebusError("unavailable", message, retry_after_s=5) from None
    except RecordRejectedError as error:
        raise MoebusError("too_large", f"The request could not be queued. {error}.") from None
