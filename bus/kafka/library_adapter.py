"""The only uses of aiokafka's and FastStream's internals. pyproject.toml caps the versions of both."""

import logging
import math
import time
from collections.abc import Iterator
from typing import Any

import structlog
from aiokafka.consumer import fetcher
from aiokafka.record.default_records import _DefaultRecordBatchPy
from aiokafka.record.memory_records import MemoryRecords

log = structlog.get_logger()

LENGTH_START, LENGTH_END = 8, 12  # a batch begins with its offset, then the length of the remainder


class PollErrorLogger:
    """Pass it as FastStream's logger, which is the only place where FastStream reports a failed poll."""

    def __init__(self) -> None:
        self.last_error = ""
        self.last_error_at = -math.inf

    def log(self, level: int, message: Any, /, *, exc_info: Any = None, extra: Any = None) -> None:
        if level >= logging.ERROR:
            self.last_error, self.last_error_at = type(exc_info).__name__, time.monotonic()
            log.error(str(message), error=repr(exc_info))


def has_poll_loop_ended(subscriber: Any) -> bool:
    """`subscriber.running` and `broker.ping()` both stay true after the poll loop has ended."""
    return all(task.done() for task in subscriber.tasks)


def accept_non_utf8_header_names() -> None:
    """Brokers store such a record, but aiokafka raises at it on every fetch, which blocks its partition permanently."""
    fetcher.MemoryRecords = _Batches


class _Batches:
    def __init__(self, fetched: bytes) -> None:
        self._batches = MemoryRecords(fetched)
        self._unread = memoryview(fetched)
        self.has_next, self.size_in_bytes = self._batches.has_next, self._batches.size_in_bytes

    def next_batch(self) -> _Batch:
        end = LENGTH_END + int.from_bytes(self._unread[LENGTH_START:LENGTH_END])
        raw, self._unread = self._unread[:end], self._unread[end:]
        return _Batch(self._batches.next_batch(), raw)


class _Batch:
    """Uses aiokafka's compiled reader, and falls back to its Python reader on a UnicodeDecodeError."""

    def __init__(self, compiled: Any, raw: memoryview) -> None:
        self._compiled = compiled
        self._raw = raw

    def __getattr__(self, name: str) -> Any:
        return getattr(self._compiled, name)

    def __next__(self) -> Any:
        return next(self._compiled)

    def __iter__(self) -> Iterator[Any]:
        try:
            yield from self._compiled
        except UnicodeDecodeError:  # aiokafka skips the offsets that it has already returned
            fallback_reader = iter(_DefaultRecordBatchPy(self._raw))
            fallback_reader._buffer = _LenientBytes(fallback_reader._buffer)  # noqa: SLF001 - aiokafka has no public equivalent
            yield from fallback_reader


class _LenientBytes(bytearray):
    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        return _LenientBytes(part) if isinstance(index, slice) else part

    def decode(self, encoding: str = "utf-8", errors: str = "replace") -> str:
        return super().decode(encoding, errors)
