"""Attempt a route's models in order until one succeeds. Used for chats, completions and embeddings."""

import asyncio
import heapq
import math
import time
from collections.abc import AsyncIterator, Container
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Protocol

from moebus.config.tuning import Tuning
from moebus.core.caller import Caller, Priority
from moebus.core.chat import ChatRequest
from moebus.core.errors import ErrorCode, MoebusError
from moebus.core.no_store import redact_error_text
from moebus.core.response import Attempt, DeltaSink, Reply, Usage
from moebus.core.tasks import run_in_background, run_periodically
from moebus.providers import prices
from moebus.providers.call_log import CANCELLED, CallLog, CallLogEntry
from moebus.providers.failover.circuit_breaker import CircuitBreaker, CircuitState
from moebus.providers.failover.errors import UPSTREAM_ERRORS, classify_error, redact_request_content
from moebus.providers.failover.load_balancer import LoadBalancer
from moebus.providers.failure import AttemptError
from moebus.providers.limits.limiter import EndpointLimiter
from moebus.providers.limits.queue_time import QueueTime
from moebus.providers.limits.scheduler import PermitRequest
from moebus.providers.targets import Provider, Route, Target
from moebus.store.protocols import KeyValueStore, StoreUnavailableError

SYNC_INTERVAL_S = 1.0
BUSY_KEY = "providers:busy"
RATE_LIMIT_TIMEOUT_S = 30.0
QUEUE_TIMEOUT_S = 300.0
BACKGROUND_TIMEOUT_S = 3600.0  # no client is waiting for a job, and its deadline still applies
BACKGROUND_RETRIES = 3  # after a 429
MAX_INTERACTIVE_DELAY_S = 2.0  # an interactive call waits out a delay up to this long instead of failing
HOSTED_TIMEOUT_S = 180.0
CODE_BY_KIND: dict[str, ErrorCode] = {
    "barred": "forbidden",
    "unable": "invalid_request",
    "busy": "overloaded",
    "malformed": "upstream_failed",
}


class RetryPhase(IntEnum):
    """A model that cannot be called immediately is deferred until the others have been attempted."""

    FIRST = 0
    AFTER_WAIT = 1
    LAST_RESORT = 2


class Operation(Protocol):
    """A chat, a text completion or an embedding, which failover attempts on one model after another."""

    request: ChatRequest  # decides which models can take the operation

    async def attempt(self, permit: Permit) -> Reply: ...


@dataclass(slots=True)
class FailoverCall:
    """The state of one call across the models of its route."""

    route: Route
    caller: Caller
    operation: Operation
    sink: DeltaSink | None = None
    queue_time: QueueTime | None = None
    prompt_tokens: int = 0
    output_tokens: int = 0
    unloaded: Container[str] = ()  # the targets whose model the server must load first
    entries: list[CallLogEntry] = field(default_factory=list)  # one for each attempt that has begun
    failures: dict[str, AttemptError] = field(default_factory=dict)  # the last failure, by model
    queue: list[tuple[RetryPhase, float, int, Target]] = field(default_factory=list)
    started_at: float = field(default_factory=time.time)
    retries: int = 0

    @property
    def is_background(self) -> bool:
        return self.caller.priority != Priority.INTERACTIVE and self.route.waits

    @property
    def attempts(self) -> list[Attempt]:
        return [Attempt(name, failure.reason) for name, failure in self.failures.items()]


@dataclass(slots=True)
class Permit:
    """One admitted attempt on one model."""

    call: FailoverCall
    target: Target
    entry: CallLogEntry
    timeout_s: float | None
    limiter: EndpointLimiter | None  # None for the built-in embedder

    async def renew(self) -> None:
        """Wait until the limits allow one more request within the attempt, such as a repair. It keeps its slot."""
        call, target = self.call, self.target
        if self.limiter and target.counters:
            limit_wait_s, wait_s = _get_timeouts(call, target)
            request = PermitRequest(
                target, call.caller.priority, call.prompt_tokens, 0, False, time.time() + limit_wait_s
            )
            await self.limiter.acquire(request, wait_s)

    def record_usage(self, usage: Usage) -> None:
        """Reported usage is billed however the attempt ends."""
        entry = self.entry
        entry.input_tokens, entry.output_tokens = usage.input_tokens, usage.output_tokens
        entry.cache_read_tokens, entry.cache_create_tokens = usage.cache_read_tokens, usage.cache_write_tokens
        entry.cost = prices.compute_cost(self.target, usage)


class FailoverExecutor:
    def __init__(self, providers: dict[str, Provider], store: KeyValueStore, tuning: Tuning) -> None:
        self._tuning = tuning
        self._store = store
        self.limiters = {name: EndpointLimiter(provider, store) for name, provider in providers.items()}
        self.breaker = CircuitBreaker(store)
        self.log = CallLog(store)
        self.balancer = LoadBalancer()
        self._foreground_count = 0  # calls in flight that are not background work
        self._busy_here_at = self._busy_anywhere_at = 0.0

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        await self._sync()
        try:
            async with run_in_background(run_periodically(SYNC_INTERVAL_S, self._sync)):
                yield
        finally:
            for limiter in self.limiters.values():
                await limiter.close()
            with suppress(StoreUnavailableError):
                await self.log.sync()

    def is_idle(self) -> bool:
        busy_at = max(self._busy_here_at, self._busy_anywhere_at)
        return not self._foreground_count and time.time() > busy_at + self._tuning.learner_idle_s

    def filter_targets(self, call: FailoverCall) -> list[Target]:
        """Return the route's models that the caller may use, and record the others as failures."""
        for target in call.route.targets:
            if reason := target.get_denial(call.caller):
                call.failures[target.name] = AttemptError("barred", f"skipped: {reason}")
        return [target for target in call.route.targets if target.name not in call.failures]

    async def run(self, call: FailoverCall, targets: list[Target]) -> Reply:
        call.queue = [(RetryPhase.FIRST, 0.0, index, target) for index, target in enumerate(targets)]
        is_foreground = call.caller.priority != Priority.BACKGROUND
        self._foreground_count += is_foreground
        try:
            while call.queue:
                phase, _, index, target = heapq.heappop(call.queue)
                self.balancer.load[target.endpoint_name] += 1
                try:
                    return await self._attempt_target(call, target, phase)
                except AttemptError as failure:
                    _record_failure(call, target, failure.clear_traceback(), phase, index)
                finally:
                    self.balancer.load[target.endpoint_name] -= 1
        finally:
            if is_foreground:
                self._foreground_count -= 1
                self._busy_here_at = time.time()
        raise _build_final_error(call)

    async def _attempt_target(self, call: FailoverCall, target: Target, phase: RetryPhase) -> Reply:
        """If the circuit is open: wait, skip or probe. A failing model is still attempted as the last resort."""
        if circuit := self.breaker.get_state(target, call.route):
            remaining_s = circuit.until - time.time()
            if (
                remaining_s > 0
                and not circuit.failing
                and phase == RetryPhase.AFTER_WAIT
                and _should_wait(call, remaining_s)
            ):
                await asyncio.sleep(remaining_s)
            elif remaining_s > 0 and not (circuit.failing and phase != RetryPhase.FIRST):
                raise _build_backoff_error(circuit)
            elif circuit.failing and remaining_s <= 0:
                with self.breaker.probe_circuit(circuit):
                    return await self._call_within_limits(call, target, phase)
        return await self._call_within_limits(call, target, phase)

    async def _call_within_limits(self, call: FailoverCall, target: Target, phase: RetryPhase) -> Reply:
        takes_slot = call.route.role != "embed" and target.provider.max_concurrency is not None
        if not (target.counters or takes_slot):
            return await self._call_target(call, target)
        limiter, tokens_used = self.limiters[target.endpoint_name], None
        limit_wait_s, slot_wait_s = _get_timeouts(call, target)
        deadline = call.started_at + limit_wait_s if phase != RetryPhase.FIRST or len(call.route.targets) == 1 else 0.0
        tokens = call.prompt_tokens + call.output_tokens
        request = PermitRequest(target, call.caller.priority, call.prompt_tokens, tokens, takes_slot, deadline)
        request.loaded = target.name not in call.unloaded
        await limiter.acquire(request, slot_wait_s)
        try:
            circuit = self.breaker.get_state(target, call.route)
            # Another call may have opened the circuit while this one was queued.
            if circuit and circuit.until > time.time():
                newly_failing = circuit.at > request.since and phase != RetryPhase.LAST_RESORT and call.queue
                if newly_failing or not circuit.failing:
                    raise _build_backoff_error(circuit)
            reply = await self._call_target(call, target)
            tokens_used = reply.usage.total_tokens
            return reply
        except AttemptError as failure:
            tokens_used = 0 if failure.status or failure.kind in ("paused", "ailing") else None
            raise
        finally:
            limiter.release(request, tokens_used)

    async def _call_target(self, call: FailoverCall, target: Target) -> Reply:
        route = call.route
        call.failures.pop(target.name, None)
        attempts = call.attempts
        redact = redact_error_text if call.caller.no_store else redact_request_content
        attempted = "; ".join([f"{attempt.model}: {redact(attempt.reason)}" for attempt in attempts])
        entry = CallLogEntry(
            time.time(), target.endpoint_name, target.model, route.role, route.tier, route.override, attempted
        )
        started_at = entry.ts
        call.entries.append(entry)
        if call.queue_time:
            call.queue_time.track_call(id(call), served=True)
        # By default, a slow model times out only if a fallback remains.
        timeout_s = route.timeout_s or target.provider.settings.timeout_s
        if call.queue and not timeout_s:
            timeout_s = self._tuning.local_failover_timeout_s if target.local else HOSTED_TIMEOUT_S
        permit = Permit(call, target, entry, timeout_s, self.limiters.get(target.endpoint_name))
        try:
            try:
                reply = await call.operation.attempt(permit)
            except UPSTREAM_ERRORS as error:
                raise classify_error(error.with_traceback(None), target) from None  # aiohttp keeps its error in a cycle
            permit.record_usage(reply.usage)
            reply.cost, entry.response_chars, entry.tool_calls = entry.cost, len(reply.text), len(reply.tool_calls)
            if route.parse_decision:
                decision = route.parse_decision(reply.text)
                entry.router_decision = decision or "unparseable"
                if not decision:
                    raise AttemptError("unfit", "its reply names no tier")
        except AttemptError as failure:
            entry.error = redact_request_content(failure.reason)
            entry.router_decision = entry.router_decision or ("error" if route.parse_decision else None)
            no_store = call.caller.no_store
            stored_failure = replace(failure, reason=redact_error_text(failure.reason)) if no_store else failure
            self.breaker.record_failure(target, route, stored_failure, started_at)
            if call.sink and not call.sink.restart():
                message = f"The stream from {target.name} was interrupted: {failure.clear_traceback().reason}"
                raise MoebusError("interrupted", message) from None
            failure.reason = f"failed: {failure.reason}"
            raise
        except Exception as error:
            entry.error = str(error) if isinstance(error, MoebusError) else f"internal error ({type(error).__name__})"
            raise
        except BaseException:
            entry.error = CANCELLED
            raise
        finally:
            if call.caller.no_store and entry.error not in (None, CANCELLED):
                entry.error = redact_error_text(entry.error or "")
            self.log.add(call.caller, entry)
        self.breaker.record_success(target, route, started_at)
        reply.model, reply.attempts = target.name, attempts
        return reply

    async def _sync(self) -> None:
        await self.breaker.sync()
        await self.log.sync()
        now = time.time()
        if self._foreground_count or self._busy_here_at > now - SYNC_INTERVAL_S:
            await self._store.set(BUSY_KEY, b"%f" % now, 10 * self._tuning.learner_idle_s)
        self._busy_anywhere_at = float(await self._store.get(BUSY_KEY) or 0.0)


def _build_backoff_error(circuit: CircuitState) -> AttemptError:
    remaining_s = circuit.until - time.time()
    return AttemptError(
        "ailing" if circuit.failing else "paused",
        f"backoff: {circuit.cause} ({math.ceil(remaining_s)}s left)",
        remaining_s,
    )


def _should_wait(call: FailoverCall, delay_s: float) -> bool:
    """Whether to wait out an upstream's retry delay after every other model has failed."""
    if call.caller.priority == Priority.JOB and delay_s > QUEUE_TIMEOUT_S:
        return False  # the stage checks `delay_s` against the deadline, and can report the reason
    is_short = delay_s <= MAX_INTERACTIVE_DELAY_S and time.time() < call.started_at + RATE_LIMIT_TIMEOUT_S
    return call.is_background or (call.route.waits and is_short)


def _get_timeouts(call: FailoverCall, target: Target) -> tuple[float, float]:
    """Return the maximum wait for a rate limit, and the total queue timeout."""
    if not call.route.waits:
        return 0.0, call.route.timeout_s or QUEUE_TIMEOUT_S
    if call.is_background:
        return BACKGROUND_TIMEOUT_S, BACKGROUND_TIMEOUT_S
    wait_s = target.provider.settings.max_wait_s
    return (RATE_LIMIT_TIMEOUT_S, QUEUE_TIMEOUT_S) if wait_s is None else (wait_s, wait_s)


def _record_failure(call: FailoverCall, target: Target, failure: AttemptError, phase: RetryPhase, index: int) -> None:
    """Record `failure`, and requeue `target` if it is retryable."""
    call.failures[target.name] = failure
    if failure.kind == "invalid" and not call.route.parse_decision:
        message = f"{target.name} refused the request: {failure.reason.removeprefix('failed: ')}"
        raise MoebusError("invalid_request", message, **failure.details, upstream_status=failure.status)
    next_phase = None
    if failure.kind == "ailing" and not call.route.timeout_s:
        next_phase = RetryPhase.LAST_RESORT
    elif failure.kind == "gated" and phase == RetryPhase.FIRST and call.route.waits and len(call.route.targets) > 1:
        next_phase = RetryPhase.AFTER_WAIT
    elif failure.kind in ("limited", "paused") and _should_wait(call, failure.delay_s):
        call.retries += failure.kind == "limited"
        next_phase = (
            RetryPhase.AFTER_WAIT if call.retries <= (BACKGROUND_RETRIES if call.is_background else 1) else None
        )
    if next_phase:
        heapq.heappush(call.queue, (next_phase, failure.delay_s, index, target))


def _build_final_error(call: FailoverCall) -> MoebusError:
    """A context overflow takes precedence, since clients truncate the conversation when they receive one."""
    failures = list(call.failures.values())
    kinds = {failure.kind for failure in failures} - {"barred"} or ({"barred"} if failures else set())
    tried = "; ".join(f"{attempt.model}: {attempt.reason}" for attempt in call.attempts) or "none is configured"
    message = f"No model could answer for '{call.route.name}'. Tried {tried}"
    delays = [failure.delay_s for failure in failures if failure.kind in ("limited", "paused", "gated")]
    overflows = [failure for failure in failures if failure.kind == "overflow"] if not delays else []
    last = max(overflows or failures[-1:], key=lambda failure: failure.details.get("limit", 0), default=None)
    details = {**(last.details if last else {}), "kinds": sorted(kinds)}
    details["attempts"] = [{"model": attempt.model, "reason": attempt.reason} for attempt in call.attempts]
    code: ErrorCode = "unavailable"
    if delays:
        return MoebusError("rate_limited", message, retry_after_s=max(min(delays), 0.001), **details)
    if overflows:
        code, message = "context_overflow", f"The prompt is too long for '{call.route.name}'. Tried {tried}"
    elif list(call.failures) == [call.route.name] and failures[0].status == 404:
        code = "model_not_found"
    elif len(kinds) == 1:
        code = CODE_BY_KIND.get(kinds.pop(), code)
    return MoebusError(code, message, **details)
