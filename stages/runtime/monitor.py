"""The lag, throughput and latency of each stage, over all processes."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass

from prometheus_client import Gauge

from bus.protocols import BusUnavailableError, LogReader
from moebus.store.protocols import KeyValueStore, StoreUnavailableError
from stages.runtime.definition import StageRegistry
from stages.runtime.worker_registry import get_live_workers

LAG_GAUGE = Gauge("moebus_stage_lag", "Records that a stage has not finished, over all processes", ["stage"])
IN_FLIGHT_GAUGE = Gauge("moebus_stage_in_flight", "Records that a stage is working on, over all processes", ["stage"])
OLDEST_AGE_GAUGE = Gauge("moebus_stage_oldest_open_seconds", "The age of a stage's oldest unfinished record", ["stage"])
SCRAPE_TIMEOUT_S = 3.0


@dataclass(slots=True)
class StageStatus:
    stage: str
    topic: str
    workers: int
    in_flight: int
    lag: int
    finished: int
    oldest_open_s: float | None
    per_minute: float  # finished in the last minute
    p50_ms: float | None  # of the slowest worker's latest records
    p95_ms: float | None


class StageMonitor:
    def __init__(self, log: LogReader, store: KeyValueStore, registry: StageRegistry) -> None:
        self._groups = registry.consumer_groups
        self._log = log
        self._store = store

    async def get_statuses(self) -> list[StageStatus]:
        workers = (await get_live_workers(self._store)).values()
        stages = []
        for name, group_lag in (await self._log.get_group_lag(self._groups)).items():
            loads = [worker.in_flight[name] for worker in workers if name in worker.in_flight]
            age = group_lag.oldest_timestamp and round(max(0.0, time.time() - group_lag.oldest_timestamp), 3)
            all_stats = [worker.pace[name] for worker in workers if name in worker.pace]
            rate = sum(stats["per_minute"] for stats in all_stats)
            p50, p95 = (max((stats[rank] for stats in all_stats), default=None) for rank in ("p50_ms", "p95_ms"))
            counts = len(loads), sum(loads), group_lag.lag, group_lag.finished
            stages.append(StageStatus(name, self._groups[name], *counts, age, rate, p50, p95))
        return stages

    async def refresh_gauges(self) -> None:
        """In an outage the gauges are cleared, so that an autoscaler does not act on stale values."""
        stages = []
        with suppress(BusUnavailableError, StoreUnavailableError, TimeoutError):
            stages = await asyncio.wait_for(self.get_statuses(), SCRAPE_TIMEOUT_S)
        for gauge in (LAG_GAUGE, IN_FLIGHT_GAUGE, OLDEST_AGE_GAUGE):
            gauge.clear()
        for status in stages:
            LAG_GAUGE.labels(status.stage).set(status.lag)
            IN_FLIGHT_GAUGE.labels(status.stage).set(status.in_flight)
            OLDEST_AGE_GAUGE.labels(status.stage).set(status.oldest_open_s or 0)
