"""Every model, search and tool call of a request goes through its CallRecorder, which records and charges it."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from moebus.core.caller import Caller
from moebus.core.calls import Call, CallKind, Charge
from moebus.core.chat import ChatRequest
from moebus.core.digest import digest
from moebus.core.errors import ErrorInfo, MoebusError
from moebus.core.response import Delta, DeltaSink, Reply, Usage
from moebus.providers.call_log import CANCELLED, CallLogEntry
from moebus.providers.failover.executor import FailoverCall
from moebus.providers.gateway import ModelGateway
from moebus.providers.limits.queue_time import QueueTime
from moebus.providers.prices import compute_cost, estimate_partial_usage
from moebus.providers.targets import Route
from moebus.providers.upstream.call import ChatOperation
from moebus.providers.usage_meter import UsageMeter


@dataclass(slots=True, frozen=True)
class CallRequest:
    """A pending call. `route` and `request` are set only for a model call."""

    id: str
    kind: CallKind
    purpose: str
    name: str
    route: Route | None = None
    request: ChatRequest | None = None


def compute_fetch_id(kind: CallKind, name: str, arguments: Any) -> str:
    return digest(kind, name, arguments)


class CallCache(Protocol):
    """Stores completed calls, so that a redelivery or a replay reuses them."""

    async def get_or_execute_call(self, call_request: CallRequest, execute: Callable[[], Awaitable[Call]]) -> Call:
        """Return the recorded call, or else execute it. A failed call is a Call with an error."""


@dataclass(slots=True, repr=False)
class _CountingSink:
    """Forwards deltas, and counts each attempt's output in case it never reports its usage."""

    _sink: DeltaSink
    _call: Call
    _entries: list[CallLogEntry]
    output_chars: dict[int, int] = field(default_factory=lambda: defaultdict(int))  # by attempt number, from 1

    async def send(self, delta: Delta) -> bool | None:
        if self._call.first_token_ms is None:
            self._call.first_token_ms = (time.time() - self._call.started_at) * 1000
        argument_chars = len(delta.call.arguments) if delta.call else 0
        self.output_chars[len(self._entries)] += len(delta.text) + len(delta.reasoning) + argument_chars
        return await self._sink.send(delta)

    def restart(self) -> bool:
        return self._sink.restart()


@dataclass(eq=False, repr=False)
class CallRecorder:
    """Request cancellation and the deadline both take effect by cancelling the calling task."""

    _gateway: ModelGateway
    _meter: UsageMeter
    caller: Caller
    _deadline: float
    _call_cache: CallCache | None = None
    _queue_time: QueueTime | None = None
    calls: list[Call] = field(default_factory=list)
    _entries_by_route: dict[str, list[CallLogEntry]] = field(default_factory=dict)

    @property
    def queued_s(self) -> float:
        """The time by which queueing has extended a job's deadline."""
        return self._queue_time.seconds if self._queue_time else 0.0

    @property
    def remaining_s(self) -> float:
        return self._deadline + self.queued_s - time.time()

    def timeout(self, margin_s: float = 0.0) -> AbstractAsyncContextManager[asyncio.Timeout]:
        """Expires `margin_s` before the deadline."""
        ends_at = self._deadline - margin_s
        return self._queue_time.timeout(ends_at) if self._queue_time else asyncio.timeout(ends_at - time.time())

    def get_last_attempt(self, route_name: str) -> CallLogEntry | None:
        """Return the log entry of the latest attempt on a route, which may still be running."""
        return entries[-1] if (entries := self._entries_by_route.get(route_name)) else None

    async def chat(
        self, purpose: str, route: Route, request: ChatRequest, *, sink: DeltaSink | None = None, sample: int = 0
    ) -> Reply:
        """Call a model. A reused reply never reaches the sink, so decide everything from what this returns."""
        call_id = ""
        if self._call_cache:
            await self._gateway.client.yield_event_loop(request)
            call_id = digest([target.name for target in route.targets], request, sample)
        call_request = CallRequest(call_id, "model", purpose, route.name, route, request)
        return await self._call_model(
            call_request, FailoverCall(route, self.caller, ChatOperation(self._gateway.client, request), sink)
        )

    async def run_metered(self, purpose: str, request: ChatRequest, failover: FailoverCall) -> Reply:
        """Charge a model call that is not a chat, such as an embedding. `request` is used to estimate its tokens."""
        route = failover.route
        call_id = digest(purpose, route.name, request) if self._call_cache else ""
        return await self._call_model(CallRequest(call_id, "model", purpose, route.name, route, request), failover)

    async def fetch(self, kind: CallKind, name: str, arguments: Any, execute: Callable[[], Awaitable[Any]]) -> Any:
        """Make a non-model call, identified by `arguments`. `execute` returns JSON data or raises MoebusError."""
        return (
            await self._record_call(CallRequest(compute_fetch_id(kind, name, arguments), kind, kind, name), execute)
        ).value

    async def _call_model(self, call_request: CallRequest, failover: FailoverCall) -> Reply:
        reply = (await self._record_call(call_request, failover)).reply
        assert reply is not None
        return reply

    async def _record_call(
        self, call_request: CallRequest, action: FailoverCall | Callable[[], Awaitable[Any]]
    ) -> Call:
        execute = partial(self._execute_call, call_request, action)
        call = await (self._call_cache.get_or_execute_call(call_request, execute) if self._call_cache else execute())
        if not (call.charges and call in self.calls):  # the cache returns a call each time it is requested
            self.calls.append(call)
        if call.error:
            raise call.error.to_exception()
        return call

    async def _execute_call(
        self, call_request: CallRequest, action: FailoverCall | Callable[[], Awaitable[Any]]
    ) -> Call:
        call = Call(call_request.id, call_request.kind, call_request.purpose, call_request.name, time.time())
        try:
            if isinstance(action, FailoverCall):
                assert call_request.request is not None
                await self._send_within_budget(call, call_request.request, action)
            else:
                call.value = await action()
        except MoebusError as error:
            call.error = error.info
        except asyncio.CancelledError:
            call.error = ErrorInfo("cancelled", "The call was cancelled.")
            self.calls.append(call)
            raise
        except Exception:
            if call.charges:
                call.error = ErrorInfo("internal", "The call raised an unexpected exception.")
                self.calls.append(call)
            raise
        finally:
            call.duration_ms = (time.time() - call.started_at) * 1000
            if call_request.route and call_request.route.targets:
                self._meter.report_call(call, call.reply.model if call.reply else call_request.route.targets[0].name)
        return call

    async def _send_within_budget(self, call: Call, request: ChatRequest, failover: FailoverCall) -> None:
        failover.route, reservation = await self._meter.reserve_budget(self.caller, failover.route, request)
        sink = failover.sink = _CountingSink(failover.sink, call, failover.entries) if failover.sink else None
        queue_time = failover.queue_time = self._queue_time
        if queue_time:
            queue_time.track_call(id(failover), served=False)
        self._entries_by_route[failover.route.name] = failover.entries
        try:
            call.reply = await self._gateway.send(failover)
        finally:
            if queue_time:
                queue_time.end_call(id(failover))
            call.set_charges(_compute_charges(failover, request, sink.output_chars if sink else {}, call.reply))
            if call.reply:
                call.reply.cost = call.cost
            self._meter.settle_call(self.caller, call, reservation)


def _compute_charges(
    failover: FailoverCall, request: ChatRequest, output_chars: dict[int, int], reply: Reply | None
) -> list[Charge]:
    """The only source of a call's cost. A failed attempt is billed too, such as a reply in the wrong format."""
    route, charges = failover.route, []
    for number, entry in enumerate(failover.entries, 1):
        if entry.error is None:
            continue
        usage = Usage(entry.input_tokens, entry.output_tokens, entry.cache_read_tokens, entry.cache_create_tokens)
        if not usage.total_tokens and (output_chars.get(number) or entry.error == CANCELLED):
            # An interrupted attempt reports no usage. An embedding has no output tokens.
            seconds = 0.0 if route.role == "embed" else entry.latency_ms / 1000
            usage = estimate_partial_usage(request, output_chars.get(number, 0), seconds)
        if usage.total_tokens:
            target = next(t for t in route.targets if (t.endpoint_name, t.model) == (entry.provider, entry.model))
            charges.append(Charge(target.name, usage, compute_cost(target, usage)))
    return [*charges, Charge(reply.model, reply.usage, reply.cost)] if reply else charges
