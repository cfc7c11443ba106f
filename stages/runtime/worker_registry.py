"""The liveness and load of each worker."""

import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import orjson

from moebus.core.tasks import run_in_background, run_periodically
from moebus.store.heartbeat import HEARTBEAT_INTERVAL_S
from moebus.store.protocols import KeyValueStore

WORKER_INDEX_KEY = "workers"
SAMPLE_SIZE = 256  # a stage's statistics cover this many of its latest records


@dataclass(slots=True)
class WorkerStatus:
    in_flight: dict[str, int]  # by stage, for each that it runs
    pace: dict[str, dict[str, float]]  # by stage, for each that has finished a record


def _compute_statistics(samples: deque[tuple[float, float]]) -> dict[str, float]:
    now, times = time.monotonic(), sorted(seconds * 1000 for _, seconds in samples)
    count = sum(now - ended_at < 60 for ended_at, _ in samples)
    span_s = max(now - samples[0][0], 0.001) if count == SAMPLE_SIZE else 60
    return {"per_minute": count * 60 / span_s, "p50_ms": times[len(times) // 2], "p95_ms": times[len(times) * 19 // 20]}


async def get_live_workers(store: KeyValueStore) -> dict[str, WorkerStatus]:
    names = list(await store.get_fields(WORKER_INDEX_KEY))
    workers = {}
    for name, lease in zip(names, await store.heartbeat.get_payloads(names), strict=True):
        if lease:
            workers[name] = WorkerStatus(**orjson.loads(lease))
        else:
            await store.delete_field(WORKER_INDEX_KEY, name)
    return workers


class WorkerRegistry:
    """This process's entry, and its view of the other workers. With an embedded bus, `is_single_process` is true."""

    def __init__(self, store: KeyValueStore, *, is_single_process: bool) -> None:
        self.worker_id = store.heartbeat.process_id
        self.in_flight: dict[str, int] = {}
        self.peers: list[WorkerStatus] = []
        self._store = store
        self._is_single_process = is_single_process
        self._samples: dict[str, deque[tuple[float, float]]] = defaultdict(lambda: deque(maxlen=SAMPLE_SIZE))

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        self._store.heartbeat.build_payload = self._build_payload
        await self._store.heartbeat.renew_lease()
        await self._refresh_workers()
        async with run_in_background(run_periodically(HEARTBEAT_INTERVAL_S, self._refresh_workers)):
            yield

    def record_duration(self, stage: str, seconds: float) -> None:
        self._samples[stage].append((time.monotonic(), seconds))

    async def is_worker_dead(self, name: str) -> bool:
        """False while the worker's state is uncertain."""
        return self._is_single_process or bool(await self._store.heartbeat.find_dead_processes([name]))

    def _build_payload(self) -> bytes:
        return orjson.dumps(
            WorkerStatus(
                self.in_flight, {stage: _compute_statistics(samples) for stage, samples in self._samples.items()}
            )
        )

    async def _refresh_workers(self) -> None:
        workers = await get_live_workers(self._store)
        if workers.pop(self.worker_id, None) is None:
            await self._store.set_field(WORKER_INDEX_KEY, self.worker_id, b"")
        self.peers = list(workers.values())
