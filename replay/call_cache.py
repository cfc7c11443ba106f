"""Serve a request's calls from its recorded trace, and handle the calls that have no record."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Literal

from bus.events.requests import Step
from moebus.core.calls import Call
from moebus.core.errors import ErrorInfo
from moebus.core.response import Reply, Usage
from moebus.core.tokens import estimate_request_tokens
from moebus.providers.gateway import ModelGateway
from moebus.providers.recorder import CallRequest
from replay.cost_limit import CostLimiter
from stages.common.revision import CALL_NAME as REVISION_CALL
from stages.common.revision import Revision

ReplayMode = Literal["reuse", "offline", "dry-run"]
CallSource = Literal["reused", "live", "resumed", "estimated", "missed"]

MISS_ERROR = ErrorInfo("unavailable", "This call has no record, and the replay may not make it.")
TYPICAL_OUTPUT_TOKENS = 400
# Appended to every estimated reply, so that a prompt which quotes one counts as changed.
ESTIMATE_MARKER = "\n(estimated)"
# The cache and the graph have changed since, so these calls return their recorded result regardless of their key.
CACHE_CALLS = ("cache", "cache.similar")
LOOKUP_CALLS = (*CACHE_CALLS, "graph")
# Recorded like calls, but computed in-process. Every mode may execute them, and reports do not count them.
LOCAL_CALLS = ("clock", "classifier", "patterns")
# Enough event loop iterations for the failure of a reused call to cancel its concurrent calls.
YIELD_ITERATIONS = 20


@dataclass(frozen=True)
class ReplayPolicy:
    mode: ReplayMode
    live: bool  # no model call is answered from the record
    allowed_tools: frozenset[str]
    limiter: CostLimiter
    gateway: ModelGateway


class RecordedCallCache:
    """The call cache for one request's rerun."""

    def __init__(self, key: str, recorded: Sequence[Step], policy: ReplayPolicy) -> None:
        self._key = key
        self._policy = policy
        self._recorded: dict[str, list[Call]] = {}
        for step in recorded:
            for call in _drop_retried_failures(step.calls):
                self._recorded.setdefault(_get_lookup_key(call), []).append(call)
        self._occurrences: dict[str, int] = {}
        self._is_estimating = False
        self.calls: list[tuple[CallSource, Call]] = []
        self.has_missed = False

    def take_calls(self) -> list[tuple[CallSource, Call]]:
        """Return and clear the calls so far. After an estimate, a dry run must treat every later call as changed."""
        calls, self.calls = self.calls, []
        self._is_estimating = self._is_estimating or any(source == "estimated" for source, _ in calls)
        return calls

    async def get_or_execute_call(self, call_request: CallRequest, execute: Callable[[], Awaitable[Call]]) -> Call:
        if (call_request.kind, call_request.name) == ("memory", REVISION_CALL):  # a replay invalidates no stored answer
            return Call(
                call_request.id,
                call_request.kind,
                call_request.purpose,
                call_request.name,
                time.time(),
                value=asdict(Revision()),
            )
        lookup_key = _get_lookup_key(call_request)
        occurrence = self._occurrences[lookup_key] = self._occurrences.get(lookup_key, -1) + 1
        call = self._find_record(call_request, self._recorded.get(lookup_key, []), occurrence)
        if call_request.kind == "memory" and call_request.name in LOCAL_CALLS:
            return call or await execute()
        if call is None:
            return await self._handle_unrecorded(call_request, execute, f"{self._key}:{call_request.id}:{occurrence}")
        self.calls.append(("reused", call))
        if is_cancelled_call(call):
            await (
                _yield_event_loop()
            )  # if another call's failure cancelled it, that recurs here; otherwise it timed out
            raise TimeoutError
        return call

    def _find_record(self, call_request: CallRequest, records: list[Call], occurrence: int) -> Call | None:
        if call_request.kind == "model" and (self._policy.live or self._is_estimating):
            return None
        if occurrence < len(records):
            return records[occurrence]
        return (
            records[-1] if records and call_request.kind != "mcp" else None
        )  # a repeated MCP call has its own side effects

    async def _handle_unrecorded(
        self, call_request: CallRequest, execute: Callable[[], Awaitable[Call]], key: str
    ) -> Call:
        policy, empty_call = (
            self._policy,
            Call(call_request.id, call_request.kind, call_request.purpose, call_request.name, time.time()),
        )
        if call_request.kind == "memory" and call_request.name in CACHE_CALLS:
            return empty_call  # the live cache may contain the baseline answer
        await _yield_event_loop()  # if another call's failure prevented this one originally, that recurs here
        if saved := policy.limiter.get_saved_call(key):
            return self._record_call("resumed", saved)
        if policy.mode == "offline" or (call_request.kind == "mcp" and call_request.name not in policy.allowed_tools):
            return self._record_miss(empty_call)
        if self.has_missed:  # the request cannot be compared, so nothing more is spent on it
            return replace(empty_call, error=MISS_ERROR)
        if policy.mode == "dry-run" and call_request.kind != "memory":
            return self._record_call("estimated", self._estimate_call(call_request, empty_call))
        call = await policy.limiter.execute_call(key, call_request, execute)
        return self._record_call("live", call) if call else self._record_miss(empty_call)

    def _record_call(self, source: CallSource, call: Call) -> Call:
        self.calls.append((source, call))
        return call

    def _record_miss(self, empty_call: Call) -> Call:
        self.has_missed = True
        return self._record_call("missed", replace(empty_call, error=MISS_ERROR))

    def _estimate_call(self, call_request: CallRequest, empty_call: Call) -> Call:
        """Assume that the reply resembles the one recorded for the same purpose."""
        if call_request.route is None or call_request.request is None or not call_request.route.targets:
            return replace(empty_call, error=MISS_ERROR)
        similar = (
            call.reply
            for records in self._recorded.values()
            for call in records
            if call.purpose == call_request.purpose
        )
        example = next(
            filter(None, similar), Reply("word" * TYPICAL_OUTPUT_TOKENS, usage=Usage(0, TYPICAL_OUTPUT_TOKENS))
        )
        target, output_tokens = call_request.route.targets[0], example.usage.output_tokens
        usage = Usage(
            estimate_request_tokens(call_request.request),
            min(output_tokens, call_request.request.max_tokens or output_tokens),
        )
        cost = self._policy.gateway.compute_cost(target, usage)
        reply = Reply(example.text + ESTIMATE_MARKER, usage=usage, model=target.name, cost=cost)
        return replace(empty_call, usage=usage, cost=cost, reply=reply)


def is_cancelled_call(call: Call) -> bool:
    return call.error is not None and call.error.code == "cancelled" and call.kind in ("model", "tool", "mcp")


def _get_lookup_key(call: CallRequest | Call) -> str:
    return call.name if call.kind == "memory" and call.name in LOOKUP_CALLS else call.id


def _drop_retried_failures(calls: list[Call]) -> list[Call]:
    """A job's step is retried after a model failure, and its trace retains the failed attempts."""
    last = {call.id: call for call in calls}
    return [call for call in calls if not call.error or call.kind != "model" or last[call.id] is call]


async def _yield_event_loop() -> None:
    for _ in range(YIELD_ITERATIONS):
        await asyncio.sleep(0)
