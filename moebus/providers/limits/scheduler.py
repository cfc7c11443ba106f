"""Decide which queued calls to one endpoint are admitted, from the state that all processes share."""

import asyncio
import heapq
import math
import time
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile

import orjson

from moebus.core.caller import Priority
from moebus.providers.failure import AttemptError
from moebus.providers.limits.counters import DAY_S, UsageCounter
from moebus.providers.targets import Provider, Target

SLOT = ""  # the resource name of a concurrency slot; every other resource is a counter
POLL_INTERVAL_S = 0.025
HANDOVER_S = 1.0  # a handover to another process costs a poll, so its call of equal priority must be this much older
GROUPING_S = 10.0  # how long calls to a loaded model may overtake one to another model
# The fractions of the minute and day limits that each priority may use. The rest is reserved for interactive calls.
SHARES = {Priority.INTERACTIVE: (1.0, 1.0), Priority.JOB: (0.75, 1.0), Priority.BACKGROUND: (0.7, 0.7)}


@dataclass(slots=True, eq=False)
class PermitRequest:
    target: Target
    priority: Priority
    prompt_tokens: int
    tokens: int  # prompt plus maximum output
    takes_slot: bool
    deadline: float  # for waiting on a rate limit
    loaded: bool = True  # the model can run beside the running ones, without a swap
    is_scheduled: bool = False  # admission is expected before `deadline`
    since: float = field(default_factory=time.time)
    admitted_at: float = 0.0
    future: asyncio.Future[None] = field(default_factory=lambda: asyncio.get_running_loop().create_future())

    @property
    def queue_key(self) -> tuple[int, str, bool]:
        return self.priority, self.target.model, self.takes_slot


@dataclass(slots=True)
class ProcessLease:
    """One process's running and queued calls at the endpoint."""

    until: float  # after this time, only the process's heartbeat shows that it is alive
    running: dict[str, int]  # calls by model
    waiting: list[tuple[str, int, float, int]]  # (resource, priority, oldest enqueue time, count)


@dataclass(slots=True)
class LimiterState:
    tallies: dict[str, UsageCounter] = field(default_factory=dict)
    processes: dict[str, ProcessLease] = field(default_factory=dict)
    model: str = ""  # the last one called

    @classmethod
    def from_json(cls, stored: bytes | None, now: float) -> LimiterState:
        if stored is None:
            return cls()
        data = orjson.loads(stored)
        tallies = {
            name: UsageCounter(**counter)
            for name, counter in data["tallies"].items()
            if counter["last_call"] + DAY_S > now
        }
        for counter in tallies.values():
            counter.expire(now)
        processes = {name: ProcessLease(**lease) for name, lease in data["processes"].items()}
        return cls(tallies, processes, data["model"])


# A FIFO queue of calls with one priority and one model. The head blocks the rest.
WaitQueue = OrderedDict[PermitRequest, None]


class SchedulingPass:
    """One pass over a process's queues. It mutates only `state`, so it can be discarded."""

    def __init__(self, provider: Provider, state: LimiterState, running: Counter[str]) -> None:
        self.now = time.time()
        self.admitted: list[PermitRequest] = []
        self.rejected: list[tuple[PermitRequest, AttemptError]] = []
        self.scheduled: list[PermitRequest] = []
        self.waiting: dict[tuple[str, int], tuple[float, int]] = {}  # (since, count) by (resource, priority)
        self.running = {model: calls for model, calls in running.items() if calls}  # in this process
        self.next_at = math.inf
        self._state = state
        self._slots = provider.max_concurrency or math.inf
        self._loaded_model = state.model if provider.preset.swaps_models else None
        all_running = [self.running, *(other.running for other in state.processes.values())]
        self._used_slots = sum([sum(calls.values()) for calls in all_running])
        self._models = {model for calls in all_running for model in calls}
        self._remote_waiting = [entry for other in state.processes.values() for entry in other.waiting]
        self._queue_tails: dict[str, tuple[float, str]] = {}  # by counter: (ready_at, reason) of the last queued call

    def schedule_queues(self, queues: Iterable[WaitQueue]) -> None:
        """Merge the queues in scheduling order, each up to its first blocked call, so queue length adds no cost."""
        heads: list[tuple[tuple[int, bool, float], int, PermitRequest, Iterator[PermitRequest], WaitQueue, int]] = []

        def push_head(rest: Iterator[PermitRequest], queue: WaitQueue, remaining: int) -> None:
            if request := next(rest, None):
                heapq.heappush(heads, (self._get_sort_key(request), id(queue), request, rest, queue, remaining))

        for queue in queues:
            push_head(iter(queue), queue, len(queue))
        while heads:
            _, _, request, rest, queue, remaining = heapq.heappop(heads)
            if self._try_decide(request, remaining):
                push_head(rest, queue, remaining - 1)
            else:
                self._schedule_new_requests(request, queue, remaining - 1)

    def _get_sort_key(self, request: PermitRequest) -> tuple[int, bool, float]:
        """By priority, then the model that Ollama has loaded, then age."""
        swaps = self._loaded_model not in (None, request.target.model)
        return request.priority, swaps and self.now < request.since + GROUPING_S, request.since

    def _try_decide(self, request: PermitRequest, queue_length: int) -> bool:
        """Admit or reject a call. Return False if it must wait, along with its queue of `queue_length` calls."""
        ready_at, reason, name = self._find_binding_limit(request)
        if ready_at > self.now:
            if ready_at > request.deadline:
                self._reject_request(request, ready_at, reason)
                return True
            self._queue_tails[name] = ready_at, reason
            self.next_at = min(self.next_at, ready_at)
            self._record_waiting(request, name, queue_length)
            return False
        if request.takes_slot:
            model = request.target.model
            reserved = request.priority == Priority.BACKGROUND and self._slots > 1  # keeps one slot free
            if self._used_slots + self._count_ahead(request, SLOT) + reserved >= self._slots:
                self._record_waiting(request, SLOT, queue_length)
                return False
            if (
                not request.loaded
                and self._used_slots
                and model not in self._models
                and self.now < request.since + GROUPING_S
            ):
                self.next_at = min(self.next_at, request.since + GROUPING_S)
                return False
            self._used_slots += 1
            self._models.add(model)
            self.running[model] = self.running.get(model, 0) + 1
            self._state.model = model
        for name, _ in request.target.counters:
            self._state.tallies[name].add(self.now, request.tokens)
        self.admitted.append(request)
        return True

    def _schedule_new_requests(self, head: PermitRequest, queue: WaitQueue, behind_count: int) -> None:
        """Immediately reject the new requests whose admission would come after their deadline."""
        new_requests = list(
            takewhile(lambda request: request is not head and not request.is_scheduled, reversed(queue))
        )
        ahead_count = behind_count - len(new_requests)
        for request in reversed(new_requests):
            ready_at, reason, _ = self._find_binding_limit(request, ahead_count)
            if ready_at > max(self.now, request.deadline):
                self._reject_request(request, ready_at, reason)
            else:
                self.scheduled.append(request)
                ahead_count += 1

    def _reject_request(self, request: PermitRequest, ready_at: float, reason: str) -> None:
        message = f"cooldown ({ready_at - self.now:.1f}s)" if reason == "cooldown" else reason
        # With `ready_at` infinite, the prompt alone exceeds a limit.
        failure = (
            AttemptError("unfit", message)
            if ready_at == math.inf
            else AttemptError("gated", message, ready_at - self.now)
        )
        self.rejected.append((request, failure))

    def _find_binding_limit(self, request: PermitRequest, ahead_count: int = 0) -> tuple[float, str, str]:
        """Return (ready_at, reason, counter name) of the binding limit. `ahead_count` calls in the queue go first."""
        shares, binding = SHARES[request.priority], (0.0, "", "")
        for name, limits in request.target.counters:
            if name not in self._state.tallies:
                self._state.tallies[name] = UsageCounter(day=int(self.now // DAY_S))
            ready_at, reason = self._state.tallies[name].get_ready_time(
                limits, request.prompt_tokens, request.tokens, shares
            )
            if name in self._queue_tails:
                due, tail_reason = self._queue_tails[name]
                ready_at, reason = max((ready_at, reason), (due + limits.cooldown_s * (ahead_count + 1), tail_reason))
            if self._count_ahead(request, name):
                ready_at, reason = max((ready_at, reason), (self.now + POLL_INTERVAL_S, "other calls come first"))
            binding = max(binding, (ready_at, reason, name))
        return binding

    def _count_ahead(self, request: PermitRequest, resource: str) -> int:
        """Count the calls in other processes that have precedence for `resource`."""
        rank = request.priority, request.since - HANDOVER_S
        return sum(
            [
                n
                for awaited, priority, since, n in self._remote_waiting
                if awaited == resource and (priority, since) < rank
            ]
        )

    def _record_waiting(self, request: PermitRequest, resource: str, queue_length: int) -> None:
        since, count = self.waiting.get((resource, request.priority), (request.since, 0))
        self.waiting[resource, request.priority] = min(since, request.since), count + queue_length
