"""A job's progress and answer as a stream of events. They are stored, so any edge can resume the stream."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any, NamedTuple

import orjson

from bus.erasures import ERASED_ERROR
from bus.events.requests import Outcome, Result, build_request_key
from bus.pubsub.protocols import PubSubMessage
from moebus.core.tasks import TaskSet
from moebus.store.protocols import StoreUnavailableError
from stages.runtime.answer_stream import AnswerReader
from stages.runtime.jobs.service import JobService, wait_for_update

EVENT_TTL_S = 3600.0  # after that only the result remains, which has the whole answer
WRITE_INTERVAL_S = 0.2
STORED_FIELDS = ("kind", "attempt", "start", "text")  # of a PubSubMessage
RESET, REMAINDER, RESULT = 1, 2, 3  # the events that follow the last stored entry


class JobEvent(NamedTuple):
    id: str
    kind: str
    data: Any


class JobEventWriter:
    """Stores an AnswerWriter's messages in the background. The result covers those that an outage loses."""

    def __init__(self, jobs: JobService, key: str, tasks: TaskSet) -> None:
        self._jobs = jobs
        self._key = f"feed:{key}"
        self._tasks = tasks
        self._task: asyncio.Task[None] | None = None
        self._pending: deque[dict[str, Any]] = deque()
        self._next_index: int | None = None

    def add_message(self, message: PubSubMessage) -> None:
        last = self._pending[-1] if self._pending else None
        if last and message.kind != "progress" and (last["kind"], last["attempt"]) == (message.kind, message.attempt):
            last["text"] += message.text
        else:
            self._pending.append({name: getattr(message, name) for name in STORED_FIELDS})
        if not self._task or self._task.done():
            self._task = self._tasks.start_task(self._write_pending())

    async def _write_pending(self) -> None:
        while self._pending:
            with suppress(StoreUnavailableError):
                for _ in range(len(self._pending)):
                    await self._append_entry(orjson.dumps(self._pending.popleft()))
                self._jobs.notify_watchers(self._key)
            await asyncio.sleep(WRITE_INTERVAL_S)

    async def _append_entry(self, entry: bytes) -> None:
        store = self._jobs.store
        if self._next_index is None:
            self._next_index = len(await store.get_fields(self._key))
        while await store.set_field_if_absent(self._key, str(self._next_index), entry, EVENT_TTL_S) != entry:
            self._next_index += 1
        self._next_index += 1


async def stream_job_events(
    jobs: JobService, owner: str, job_id: str, last_index: int, last_suffix: int
) -> AsyncGenerator[JobEvent]:
    """Yield the events after the id `last_index.last_suffix`, up to the result, unless this edge shuts down first.

    The deltas since the last reset always concatenate to the answer.
    """
    key = build_request_key(owner, job_id)
    reader, count = AnswerReader(), 0
    with jobs.watch_keys(key, f"feed:{key}", for_client=True) as updated:
        while True:
            result = await jobs.get_result(owner, job_id)
            with suppress(StoreUnavailableError):
                while not (last_suffix and count >= last_index):
                    if not (stored := await jobs.store.get_field(f"feed:{key}", str(count))):
                        break
                    count += 1
                    message = PubSubMessage(key, **orjson.loads(stored))
                    if (kind := reader.read_message(message)) and count > last_index:
                        yield JobEvent(str(count), kind, {} if kind == "reset" else {"text": message.text})
            if not (result or await jobs.is_known(key)):
                result = Result.from_outcome(job_id, owner, Outcome(error=ERASED_ERROR))
            if result:
                break
            if jobs.is_closing:
                return
            await wait_for_update(updated)
    answer, index = result.answer or "", max(count, last_index)
    if count < last_index or (remainder := reader.get_remainder(answer)) is None:
        remainder = answer
        if last_suffix < RESET:
            yield JobEvent(f"{index}.{RESET}", "reset", {})
    if remainder and last_suffix < REMAINDER:
        yield JobEvent(f"{index}.{REMAINDER}", "delta", {"text": remainder})
    yield JobEvent(f"{index}.{RESULT}", "result", result)
