"""Admit calls to one endpoint, within limits that all processes share.

An endpoint has one LimiterState in the store. Each process updates it by compare-and-swap from a single task, which
admits all eligible calls in one batch. While the store is down, a process continues from its last known state.
"""

import asyncio
import math
import time
from collections import Counter
from contextlib import suppress
from enum import Enum, auto

import orjson

from moebus.core.tasks import cancel_tasks
from moebus.providers.failure import AttemptError
from moebus.providers.limits.counters import DAY_S, UsageCounter
from moebus.providers.limits.scheduler import (
    POLL_INTERVAL_S,
    LimiterState,
    PermitRequest,
    ProcessLease,
    SchedulingPass,
    WaitQueue,
)
from moebus.providers.targets import Provider
from moebus.store.heartbeat import LEASE_S
from moebus.store.protocols import KeyValueStore, StoreUnavailableError

STORE_TIMEOUT_S = 3.0
STORE_RETRY_S = 5.0
MIN_TIMEOUT_S = 0.25  # even a call that may not wait needs time to read the state


class StateSource(Enum):
    """The source of a process's copy of the LimiterState."""

    READ = auto()
    CACHED = auto()  # the process's last write. Saves a read; only a successful swap confirms it.
    LOCAL = auto()  # the store is down


class EndpointLimiter:
    def __init__(self, provider: Provider, store: KeyValueStore) -> None:
        self._provider = provider
        self._store = store
        self._key = f"providers:ledger:{provider.name}"
        self._process_id = store.heartbeat.process_id
        self._queues: dict[tuple[int, str, bool], WaitQueue] = {}
        self._running: Counter[str] = Counter()
        self._corrections: list[tuple[PermitRequest, int]] = []
        self._stored: bytes | None = None
        self._sole_writer = False  # the last read matched this process's last write
        self._store_down_until = 0.0
        self._changed = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    async def acquire(self, request: PermitRequest, timeout_s: float) -> None:
        """Raises AttemptError. After a successful return, the caller must call `release`."""
        self._queues.setdefault(request.queue_key, WaitQueue())[request] = None
        self._wake_scheduler()
        try:
            async with asyncio.timeout(max(timeout_s, MIN_TIMEOUT_S)):
                await request.future
        except BaseException as error:
            self._dequeue_request(request)
            self.release(request, 0)
            if isinstance(error, TimeoutError):
                raise AttemptError("busy", f"queue timeout after {timeout_s:g} s") from None
            raise

    def release(self, request: PermitRequest, tokens_used: int | None) -> None:
        counts_tokens = any(limits.tpm or limits.tpd for _, limits in request.target.counters)
        if request.admitted_at:
            self._running[request.target.model] -= request.takes_slot
            if tokens_used is not None and counts_tokens:
                self._corrections.append((request, tokens_used - request.tokens))
        if request.takes_slot or counts_tokens or not request.admitted_at:  # otherwise the state is unchanged
            self._wake_scheduler()

    async def read_state(self) -> LimiterState:
        with suppress(StoreUnavailableError):
            return await self._parse_state(await self._store.get(self._key), StateSource.READ)
        return await self._parse_state(self._stored, StateSource.LOCAL)

    async def _parse_state(self, stored: bytes | None, source: StateSource) -> LimiterState:
        """Omit the dead processes. While the store is down, every process with no recent write counts as dead."""
        state = LimiterState.from_json(stored, now := time.time())
        idle = {name for name, lease in state.processes.items() if lease.until <= now} - {self._process_id}
        for name in idle if source is StateSource.LOCAL else await self._store.heartbeat.find_dead_processes(idle):
            del state.processes[name]
        return state

    async def close(self) -> None:
        """Release the slots immediately, instead of at lease expiry."""
        if self._task:
            await cancel_tasks([self._task])
            self._queues.clear()
            self._running.clear()
            await self._run_pass()

    def _wake_scheduler(self) -> None:
        self._changed.set()
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._run_scheduler())

    async def _run_scheduler(self) -> None:
        while True:
            self._changed.clear()
            next_at = await self._run_pass()
            with suppress(TimeoutError):
                async with asyncio.timeout(None if next_at == math.inf else next_at - time.time()):
                    await self._changed.wait()

    async def _run_pass(self) -> float:
        """Update the state, admit or reject queued requests, and return the time of the next pass."""
        if time.monotonic() >= self._store_down_until:
            try:
                async with asyncio.timeout(STORE_TIMEOUT_S):
                    next_at = await self._try_pass(StateSource.CACHED) if self._sole_writer else None
                    while next_at is None:
                        stored = await self._store.get(self._key)
                        self._stored, self._sole_writer = stored, stored == self._stored
                        next_at = await self._try_pass(StateSource.READ)
                    return next_at
            except StoreUnavailableError, TimeoutError:
                self._store_down_until = time.monotonic() + STORE_RETRY_S
        # The stored state lists this process's slots for as long as it lives, so the write must be retried.
        return min(await self._try_pass(StateSource.LOCAL) or 0.0, time.time() + STORE_RETRY_S)

    async def _try_pass(self, source: StateSource) -> float | None:
        """Return the time of the next pass, or None if this process's copy of the state may be stale."""
        state = await self._parse_state(self._stored, source)
        previous = state.processes.pop(self._process_id, None)
        corrections = list(self._corrections)
        for request, tokens in corrections:
            for name, _ in request.target.counters:
                state.tallies.get(name, UsageCounter()).adjust_tokens(request.admitted_at, tokens)
        scheduling = SchedulingPass(self._provider, state, self._running)
        scheduling.schedule_queues(self._queues.values())
        alone = not state.processes
        if scheduling.running or scheduling.waiting:
            until = previous.until if previous and previous.until > scheduling.now else scheduling.now + LEASE_S
            waiting = [(resource, int(priority), *rest) for (resource, priority), rest in scheduling.waiting.items()]
            state.processes[self._process_id] = ProcessLease(until, scheduling.running, waiting)
        serialized = orjson.dumps(state, option=orjson.OPT_SORT_KEYS)
        if serialized == self._stored:
            if source is StateSource.CACHED:
                return None
        elif source is not StateSource.LOCAL and not await self._store.compare_and_swap(
            self._key, self._stored, serialized, DAY_S
        ):
            return None
        self._stored = serialized
        del self._corrections[: len(corrections)]
        self._apply_decisions(scheduling)
        return (
            min(scheduling.next_at, scheduling.now + POLL_INTERVAL_S)
            if self._queues and not alone
            else scheduling.next_at
        )

    def _dequeue_request(self, request: PermitRequest) -> None:
        if queue := self._queues.get(request.queue_key):
            queue.pop(request, None)
            if not queue:
                del self._queues[request.queue_key]

    def _apply_decisions(self, scheduling: SchedulingPass) -> None:
        for request in scheduling.scheduled:
            request.is_scheduled = True
        for request in scheduling.admitted:
            self._dequeue_request(request)
            if request.future.done():  # the caller was cancelled during the write
                self._changed.set()
                continue
            request.admitted_at = scheduling.now
            self._running[request.target.model] += request.takes_slot
            request.future.set_result(None)
        for request, failure in scheduling.rejected:
            self._dequeue_request(request)
            if not request.future.done():
                request.future.set_exception(failure)
