"""Limit the cluster capacity that running jobs may use. The remainder is reserved for interactive requests."""

from bus import protocols as bus
from bus.job_queue import JOBS_GROUP
from moebus.providers.targets import get_minute_limit
from stages.runtime.services import Services
from stages.runtime.worker_registry import WorkerRegistry

DEFAULT_MAX_JOBS = 256  # concurrent jobs, when an endpoint has no concurrency limit
CAPACITY_FRACTION = 0.75  # of the endpoints' capacity, and of the expert processes' `stage_concurrency`
BYTES_FRACTION = 0.5  # of the in-flight byte limit of a stage process, since the trace enlarges a job
BYTES_PER_TOKEN = 4


class JobConcurrencyLimit:
    """This process's share of each limit. The limits are divided among the processes that have running jobs."""

    def __init__(self, services: Services, workers: WorkerRegistry) -> None:
        self._services = services
        self._workers = workers
        self._max_bytes = bus.MAX_BYTES_IN_FLIGHT * BYTES_FRACTION
        registry = services.registry
        limits = [
            get_minute_limit(provider, registry.listed.values(), "tpm") for provider in registry.providers.values()
        ]
        if limits and all(limits):  # prompts beyond the `tpm` limits would only be queued
            self._max_bytes = min(self._max_bytes, sum(filter(None, limits)) * BYTES_PER_TOKEN * CAPACITY_FRACTION)

    def get_max_jobs(self) -> int:
        config, workers = self._services.config, self._workers
        if config.job_concurrency:
            return self._divide_limit(config.job_concurrency)
        expert_count = ("expert" in workers.in_flight) + sum("expert" in worker.in_flight for worker in workers.peers)
        stage_limit = config.stage_concurrency * CAPACITY_FRACTION * max(1, expert_count)
        call_limit = self._services.pool.get_concurrency()
        return self._divide_limit(min(stage_limit, call_limit * CAPACITY_FRACTION if call_limit else DEFAULT_MAX_JOBS))

    def get_max_bytes(self) -> int:
        return self._divide_limit(self._max_bytes)

    def _divide_limit(self, limit: float) -> int:
        process_count = 1 + sum(bool(worker.in_flight.get(JOBS_GROUP)) for worker in self._workers.peers)
        return max(1, int(limit / process_count))
