"""The checkpoints of one request: its finished calls and steps, and its single outcome.

Every entry is written with set-if-absent, so workers that race over a redelivery all continue from the same value.
The entries of a no-store request are redacted, and each has the id of its full value in RequestBodies.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from itertools import count, takewhile
from typing import Any

from bus.events.redaction import redact_call, redact_outcome, redact_step
from bus.events.requests import (
    Event,
    Outcome,
    RequestCompleted,
    Step,
    build_final_event,
    build_next_event,
    get_adapter,
    get_outcome,
)
from bus.topics import PIPELINE_LOG
from moebus.core.calls import Call
from moebus.core.tasks import TaskSet
from moebus.providers.recorder import CallRequest
from moebus.store.protocols import KeyValueStore, retry_until_available
from stages.runtime.no_store import RequestBodies

# Longer than any redelivery. A job's checkpoints also serve polls and duplicate submissions of its id.
INTERACTIVE_TTL_S = 3600.0
JOB_TTL_S = 7 * 24 * 3600.0

_REDACTORS: dict[type, Callable[[Any], Any]] = {Outcome: redact_outcome, Step: redact_step, Call: redact_call}
_BODY_REFERENCE = re.compile(rb'\{"body_id":"([0-9a-f]+)",')


@dataclass
class CheckpointStore:
    """The checkpoints of the request `request_key`, accessed by the step `step_index`."""

    _store: KeyValueStore
    _request_key: str
    step_index: int = 0
    _ttl: float = JOB_TTL_S
    _no_store: bool = False
    _tasks: TaskSet = field(default_factory=TaskSet)  # for the write-behind of finished calls
    _call_delay_s: float = 0  # before those writes start

    def __post_init__(self) -> None:
        self._key = f"request:{self._request_key}"
        self._entries: dict[str, bytes] = {}
        self._timers: list[asyncio.TimerHandle] = []
        self._pending_writes: list[asyncio.Task[None]] = []

    @classmethod
    def from_event(
        cls, store: KeyValueStore, event: Event, tasks: TaskSet | None = None, call_delay_s: float = 0
    ) -> CheckpointStore:
        ttl = JOB_TTL_S if event.request.is_job else INTERACTIVE_TTL_S
        return cls(
            store, event.key, len(event.trace), ttl, not event.request.remember, tasks or TaskSet(), call_delay_s
        )

    @property
    def _bodies(self) -> RequestBodies:
        return RequestBodies(self._store, self._request_key, is_job=self._ttl == JOB_TTL_S)

    async def load(self) -> None:
        for name, entry in (await self._store.get_fields(self._key)).items():
            self._entries[name] = await self._restore_entry(entry)

    async def delete_checkpoint_text(self) -> None:
        """For a no-store request whose result has been published. The redacted outcome remains, and is final."""
        reference = _BODY_REFERENCE.match(await self._store.get_field(self._key, "outcome") or b"")
        await self._bodies.delete_checkpoints(reference[1].decode() if reference else None)

    async def has_entry(self, name: str) -> bool:
        return await self._store.get_field(self._key, name) is not None

    @property
    def outcome(self) -> Outcome | None:
        return self.get(Outcome, "outcome")

    @property
    def step(self) -> Step | None:
        return self.get(Step, f"step:{self.step_index}")

    @property
    def steps(self) -> list[Step]:
        names = takewhile(self._entries.__contains__, (f"step:{index}" for index in count()))
        return [get_adapter(Step).validate_json(self._entries[name]) for name in names]

    @property
    def calls(self) -> list[Call]:
        """The calls that earlier deliveries of this step finished."""
        prefix = f"call:{self.step_index}:"
        return [get_adapter(Call).validate_json(self._entries[n]) for n in self._entries if n.startswith(prefix)]

    async def commit_outcome(self, outcome: Outcome) -> Outcome:
        """Store `outcome` if there is none, and return the one that was stored first."""
        return await self.set_if_absent("outcome", outcome)

    async def store_step(self, step: Step) -> Step:
        for timer in self._timers:
            timer.cancel()
        if self._no_store:  # a late write would outlive `delete_checkpoint_text`
            await asyncio.gather(*self._pending_writes)
        return await self.set_if_absent(f"step:{self.step_index}", step)

    async def commit_step(self, event: Event, proposed: Event) -> Event:
        """Store the step from `event` to `proposed` and any outcome, and continue from those that were stored first."""
        if isinstance(proposed, RequestCompleted):
            await self.commit_outcome(get_outcome(proposed))
        return await self.resume_from_step(event, await self.store_step(proposed.trace[-1]))

    async def resume_from_step(self, event: Event, step: Step) -> Event:
        if step.next != PIPELINE_LOG:
            return build_next_event(event, step)
        if "outcome" not in self._entries:  # another worker completed the request at this step
            await self.load()
        outcome = self.outcome
        assert outcome is not None, "the outcome is stored before the last step"
        return build_final_event(event, step, outcome)

    async def get_or_execute_call(self, call_request: CallRequest, execute: Callable[[], Awaitable[Call]]) -> Call:
        if call_request.kind == "memory":
            return await execute()  # cheaper to repeat than to store
        name = f"call:{self.step_index}:{call_request.id}"
        if (recorded := self.get(Call, name)) and not _BODY_REFERENCE.match(self._entries[name]):
            return recorded
        call = await execute()
        if call.error is None:
            self._entries[name] = get_adapter(Call).dump_json(call)
            if call_request.kind == "mcp":  # it may have had side effects
                await self._store_call(name)
            else:
                self._timers.append(
                    asyncio.get_running_loop().call_later(self._call_delay_s, self._start_write_behind, name)
                )
        return call

    async def _store_call(self, name: str) -> None:
        await retry_until_available(lambda: self._claim_entry(name, Call, self._entries[name]))

    def _start_write_behind(self, name: str) -> None:
        self._pending_writes.append(self._tasks.start_task(self._store_call(name)))

    async def _claim_entry(self, name: str, value_type: type, entry: bytes) -> bytes:
        """Return the entry that was stored first."""
        stored = entry
        if self._no_store and (redact := _REDACTORS.get(value_type)):
            redacted = get_adapter(value_type).dump_json(redact(get_adapter(value_type).validate_json(entry)))
            body_id = await self._bodies.add_body(entry, self._ttl)
            stored = b'{"body_id":"%b",%b' % (body_id.encode(), redacted[1:])
        winner = await self._store.set_field_if_absent(self._key, name, stored, self._ttl)
        return entry if winner == stored else await self._restore_entry(winner)

    async def _restore_entry(self, entry: bytes) -> bytes:
        """A redacted entry stays redacted if its body has been deleted."""
        if not (reference := _BODY_REFERENCE.match(entry)):
            return entry
        self._no_store = True
        return await self._bodies.get_body(reference[1].decode()) or entry

    def get[T](self, value_type: type[T], name: str) -> T | None:
        return get_adapter(value_type).validate_json(self._entries[name]) if name in self._entries else None

    async def set_if_absent[T](self, name: str, value: T) -> T:
        adapter = get_adapter(type(value))
        proposed = adapter.dump_json(value)
        winner = self._entries[name] = await self._claim_entry(name, type(value), proposed)
        return value if winner == proposed else adapter.validate_json(winner)

    async def is_first_caller(self, name: str) -> bool:
        """True for exactly one caller."""
        return await self._store.increment_field(self._key, name, 1, self._ttl) == 1

    async def delete_entry(self, name: str) -> None:
        await self._store.delete_field(self._key, name)
