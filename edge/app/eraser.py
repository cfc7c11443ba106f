"""Apply erasure markers to every store. All steps are idempotent, and any process resumes an incomplete marker."""

import asyncio
import secrets
import sqlite3
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial

import orjson
import structlog

from bus.erasures import DataSubject, Erasure, FilteredLog, get_owning_key_id, parse_document, read_subject
from bus.events.requests import build_request_key
from bus.job_queue import is_interactive
from bus.protocols import BusUnavailableError, PurgeStatus, Record, publish_for_client
from bus.publish_buffer import PublishBuffer
from bus.topics import COPY_HEADER, FINISHED, QUEUED_JOBS, REQUESTS
from moebus.core.digest import digest
from moebus.core.scrubbing import vacuum_database
from moebus.core.tasks import run_in_background, run_periodically
from moebus.memory.errors import MemoryUnavailableError
from moebus.store.protocols import StoreUnavailableError
from replay.report.store import ReportStore
from stages.registry import REGISTRY
from stages.runtime.filtered_bus import WRITE_BEHIND_S, FilteredBus
from stages.runtime.jobs.service import JobService, erase_request
from stages.runtime.services import Services

log = structlog.get_logger()

LEASE_S = 10.0
LEASE_KEY, BACKOFF_KEY = "erasure:lease", "erasure:backoff"
CLEARED_TTL_S = 7 * 24 * 3600.0
CONTEXT_PREFIX = "memory:context:"
REMOTE_WRITE_BEHIND_S = 1.5  # other processes write their call logs once a second
APPLIED_FILE = "erasures.json"  # the ids of the markers already applied to this data directory


@dataclass
class Eraser:
    services: Services
    bus: FilteredBus
    log: FilteredLog
    jobs: JobService
    erase_index: Callable[[], Awaitable[None]]
    publish_buffer: PublishBuffer

    def __post_init__(self) -> None:
        self._erasures = self.log.erasures
        self._pass_lock = asyncio.Lock()
        self._local_lock = asyncio.Lock()
        self._applied_ids: set[str] = set()

    def lifespan(self) -> AbstractAsyncContextManager[None]:
        """Enter this while the bus runs."""
        return run_in_background(
            run_periodically(self.services.config.tuning.erasure_poll_interval_s, self._resume_erasures)
        )

    async def erase_data(self, marker: Erasure) -> PurgeStatus:
        """Publish `marker` and run one purge pass. On the embedded bus, one pass completes the erasure."""
        await self._publish_marker(marker)
        return await self._run_pass()

    async def clear_local_files(self) -> None:
        """Apply new markers to the request index and the replay reports, of which each data directory has its own."""
        async with self._local_lock:
            if self._erasures.markers.keys() <= self._applied_ids:
                return
            data_dir = self.services.data_dir
            with suppress(FileNotFoundError, orjson.JSONDecodeError):
                self._applied_ids |= set(orjson.loads((data_dir / APPLIED_FILE).read_bytes()))
            markers = [marker for marker in self._erasures.markers.values() if marker.id not in self._applied_ids]
            if not markers:
                return
            for marker in markers:
                await asyncio.to_thread(ReportStore(data_dir).erase_owner, marker.owner, marker.at)
            for path in data_dir.glob("state.db.corrupt-*"):  # rows cannot be deleted from a corrupt file
                path.unlink(missing_ok=True)
            await self.erase_index()
            self._applied_ids |= {marker.id for marker in markers}
            if data_dir.exists():
                (data_dir / APPLIED_FILE).write_bytes(orjson.dumps(sorted(self._applied_ids)))

    def get_incomplete_markers(self) -> list[Erasure]:
        return [marker for marker in self._erasures.markers.values() if not marker.complete]

    def describe_incomplete_markers(self) -> list[str]:
        return [
            f"The erasure for owner {marker.owner} that began {time.time() - marker.at:.0f} s ago is not complete"
            for marker in self.get_incomplete_markers()
        ]

    async def _resume_erasures(self) -> None:
        await self.clear_local_files()
        has_work = self.get_incomplete_markers() and not self._pass_lock.locked()
        if has_work and not any(await self.services.store.get_many([LEASE_KEY, BACKOFF_KEY])):
            await self._run_pass()

    async def _run_pass(self) -> PurgeStatus:
        async with self._pass_lock, self._hold_lease():
            await self._erasures.refresh_markers()
            if not (markers := self.get_incomplete_markers()):
                return PurgeStatus()
            started_at = time.monotonic()
            try:
                status = await self._purge_stores(markers)
            except (BusUnavailableError, StoreUnavailableError, sqlite3.Error, OSError) as error:
                status = PurgeStatus(errors=[str(error).rstrip(".")])
            if status.errors:
                log.error("an erasure is blocked", errors=status.errors)
            if status.pending or status.errors:
                backoff_s = max(self.services.config.tuning.erasure_pass_interval_s, time.monotonic() - started_at)
                await self.services.store.set(BACKOFF_KEY, b"1", backoff_s)
                return status
            for marker in markers:
                await self._publish_marker(marker.model_copy(update={"complete": True}))
                log.info("erasure complete", id=marker.id, owner=marker.owner)
            return status

    async def _purge_stores(self, markers: Sequence[Erasure]) -> PurgeStatus:
        config, store, data_dir = self.services.config, self.services.store, self.services.data_dir
        memory_pending = []
        cleared_flags = await store.get_many([f"erasure:cleared:{marker.id}" for marker in markers])
        # Only the log identifies the requests that have stored state, so delete that state before purging the log.
        if uncleared_markers := [marker for marker, flag in zip(markers, cleared_flags, strict=True) if not flag]:
            await self._publish_key_ids(uncleared_markers)
            await self._wait_for_cancelled_work()
            await self._clear_requests()
            try:
                await self._clear_memory(uncleared_markers)
            except MemoryUnavailableError:
                memory_pending = ["graph"]
            else:
                await store.erase_deleted()
                if not config.neo4j:
                    await asyncio.to_thread(vacuum_database, data_dir / "graph.db")
                for marker in uncleared_markers:
                    await store.set(f"erasure:cleared:{marker.id}", b"1", CLEARED_TTL_S)
        await self.clear_local_files()
        # A marker that arrived during this pass needs its records until its own pass has cleared their state.
        snapshot = self._erasures.select_markers({marker.id for marker in markers})
        status = await self.bus.purge(snapshot.redact_record, REGISTRY.consumer_groups)
        status.pending += memory_pending
        return status

    async def _publish_key_ids(self, markers: Sequence[Erasure]) -> None:
        """Add to each marker its owner's key ids, which identify the jobs that have no `owner` field."""
        key_owners: dict[str, str] = {}
        async with aclosing(self.log.unfiltered.read(REQUESTS)) as records:
            async for record in records:
                key_id = None if is_interactive(record) else get_owning_key_id(record, parse_document(record))
                if not key_id or key_id in key_owners:
                    continue
                record_id = record.headers.get(COPY_HEADER, record.record_id)
                if key := await self.services.keys.get(key_id):
                    key_owners[key_id] = key.owner
                elif owner := await self.services.store.get_field(f"job-owner:{record_id}", "owner"):  # since revoked
                    key_owners[key_id] = owner.decode()
        for marker in markers:
            if key_ids := [key_id for key_id, owner in key_owners.items() if owner == marker.owner]:
                await self._publish_marker(marker.model_copy(update={"key_ids": key_ids}))

    async def _publish_marker(self, marker: Erasure) -> None:
        await publish_for_client(self.bus, Record.from_event(marker))
        self._erasures.add_marker(marker)

    async def _wait_for_cancelled_work(self) -> None:
        await asyncio.sleep(REMOTE_WRITE_BEHIND_S if self.services.config.kafka else WRITE_BEHIND_S)
        while self.bus.cleanup_count:  # noqa: ASYNC110 - polls a counter, only during an erasure
            await asyncio.sleep(0.02)
        await self.publish_buffer.flush()  # the bus drops the erased records, and deletes their state

    async def _clear_requests(self) -> None:
        """Delete the checkpoints, results, event streams and provenance records of the erased requests."""
        for topic in (REQUESTS, QUEUED_JOBS, *FINISHED):
            async with aclosing(self.log.unfiltered.read(topic)) as records:
                async for record in records:
                    if self._erasures.redact_record(record) is not None:
                        continue
                    subject, _ = read_subject(record, self._erasures.key_owners)
                    if subject.request_id:
                        cutoff = self._erasures.get_cutoff(subject)
                        await erase_request(
                            self.services.store, subject.owner, subject.request_id, cutoff, digest(subject.user)
                        )
                        self.jobs.notify_watchers(build_request_key(subject.owner, subject.request_id))

    async def _clear_memory(self, markers: Sequence[Erasure]) -> None:
        services = self.services
        for marker in markers:
            await services.agents.stop_samples.erase_samples(marker.owner, partial(self._is_erased, marker.owner))
            await services.pool.failover.log.delete_entries(marker.owner, marker.user_namespace_id, marker.at)
        for key in await services.store.list_keys(CONTEXT_PREFIX):  # passages pinned to an agent's conversation
            context = orjson.loads(await services.store.get(key) or b"{}")
            origins, found_at = context.get("origins", ()), context.get("found_at", 0.0)
            if any(marker.origin in origins and found_at <= marker.at for marker in markers):
                await services.store.delete(key)
        for marker in markers:
            await services.memory.delete_origin(marker.owner, marker.origin, marker.at)

    def _is_erased(self, owner: str, user: str | None, timestamp: float) -> bool:
        return self._erasures.is_erased(DataSubject(owner, user, timestamp))

    @asynccontextmanager
    async def _hold_lease(self) -> AsyncIterator[None]:
        """Allow one purge pass at a time in the cluster. The embedded bus has only one process."""
        store, token = self.services.store, secrets.token_bytes(8)
        if not self.services.config.kafka:
            yield
            return

        async def renew_lease() -> None:
            await store.compare_and_swap(LEASE_KEY, token, token, LEASE_S)

        while not await store.compare_and_swap(LEASE_KEY, None, token, LEASE_S):  # noqa: ASYNC110 - another process holds the lease
            await asyncio.sleep(0.1)
        try:
            async with run_in_background(run_periodically(LEASE_S / 5, renew_lease)):
                yield
        finally:
            with suppress(StoreUnavailableError):
                await store.compare_and_swap(LEASE_KEY, token, token, 0.001)
