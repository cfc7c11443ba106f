"""Circuit breakers for models and endpoints. Each process caches their state, so a check needs no round trip."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import orjson
import structlog

from moebus.providers.failover.errors import format_public_cause
from moebus.providers.failure import AttemptError
from moebus.providers.targets import Route, Target
from moebus.store.protocols import KeyValueStore

log = structlog.get_logger()

STORE_KEY = "providers:holds"
PROBE_TIMEOUT_S = 300.0  # while one call probes a half-open circuit, it stays open to other calls for at most this long
MAX_BACKOFF_S = 300.0
STATE_TTL_S = 3600.0
MAX_CIRCUITS = 256  # bounded, since clients can request arbitrarily many nonexistent models
EMBED_BACKOFF_S = (5.0, 10.0, 15.0)


@dataclass(slots=True)
class CircuitState:
    """`step` 0 means that the circuit has closed."""

    at: float
    until: float = 0.0
    step: int = 0  # consecutive failures
    failing: bool = False  # False: the model is healthy but rate limited
    reason: str = ""  # the upstream's message, for admins only
    cause: str = ""  # safe to show to any caller


class CircuitBreaker:
    def __init__(self, store: KeyValueStore) -> None:
        self._store = store
        self._circuits: dict[str, CircuitState] = {}
        self._unsent: set[str] = set()

    def get_state(self, target: Target, route: Route) -> CircuitState | None:
        """Return the most restrictive state. A failing model's outlasts `until`, and is cleared by a success."""
        if not self._circuits:
            return None
        now = time.time()
        states = [state for key in _build_keys(target, route) if (state := self._circuits.get(key)) and state.step]
        return max(states, key=lambda state: (not state.failing and state.until > now, state.until), default=None)

    @contextmanager
    def probe_circuit(self, state: CircuitState) -> Iterator[None]:
        """After an inconclusive probe, such as a cancelled one, the next call probes again."""
        previous, state.until = state.until, time.time() + PROBE_TIMEOUT_S
        try:
            yield
        finally:
            state.until = previous

    def record_failure(self, target: Target, route: Route, failure: AttemptError, started_at: float) -> None:
        if failure.kind not in ("limited", "failing") or (
            failure.status == 404 and len(self._circuits) >= MAX_CIRCUITS
        ):
            return
        now, key = time.time(), _build_keys(target, route)[failure.whole_endpoint]
        previous = self._circuits.get(key) or CircuitState(0.0)
        # Concurrent calls that fail together count as one failure.
        step = max(1, previous.step + (previous.at < started_at))
        failing, delay_s = failure.kind == "failing", failure.delay_s
        if route.role == "embed" and not target.local:
            backoff_s = EMBED_BACKOFF_S[min(step, len(EMBED_BACKOFF_S)) - 1]
            failing, delay_s = False, max(backoff_s, failure.retry_after_s or 0.0)
        elif failing:
            delay_s = max(delay_s, min(delay_s * 2 ** min(step - 1, 8), MAX_BACKOFF_S))
        if not previous.failing and previous.until > now + (0.0 if failing else delay_s):
            return  # keep the longer delay that the upstream requested earlier
        state = CircuitState(now, now + delay_s, step, failing, failure.reason, format_public_cause(failure, target))
        if failure.kind == "failing" and not previous.step:
            log.warning("circuit breaker opened", model=target.name, backoff_s=delay_s, cause=state.cause)
        self._set_state(key, state)

    def record_success(self, target: Target, route: Route, started_at: float) -> None:
        for key in _build_keys(target, route) if self._circuits else ():
            if (state := self._circuits.get(key)) and state.step and state.at <= started_at:
                self._set_state(key, CircuitState(time.time()))

    async def sync(self) -> None:
        for key in list(self._unsent):
            state = self._circuits[key]
            await self._store.set_field(STORE_KEY, key, orjson.dumps(state), 2 * STATE_TTL_S)
            if self._circuits[key] is state:
                self._unsent.discard(key)
        for key, stored in (await self._store.get_fields(STORE_KEY)).items():
            state = CircuitState(**orjson.loads(stored))
            if key not in self._circuits or state.at > self._circuits[key].at:
                self._circuits[key] = state
        for key, state in list(self._circuits.items()):
            if max(state.at, state.until) + STATE_TTL_S < time.time() and key not in self._unsent:
                del self._circuits[key]
                await self._store.delete_field(STORE_KEY, key)

    def _set_state(self, key: str, state: CircuitState) -> None:
        self._circuits[key] = state
        self._unsent.add(key)


def _build_keys(target: Target, route: Route) -> tuple[str, str]:
    """Return the model's key and its endpoint's. Routers and embedders fail sooner, so keys are per pool."""
    pool = route.pool
    return f"{pool}:{target.name}", f"{pool}:@{target.endpoint_name}"
