"""Accept, look up, wait for and cancel jobs, from any process."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count

from bus.events.requests import Outcome, RequestReceived, Result, Step, build_request_key, sum_trace_usage
from bus.protocols import Bus, Record, publish_for_client
from bus.pubsub.protocols import CANCEL_CHANNEL, JOBS_CHANNEL, PubSub, PubSubMessage
from bus.topics import PIPELINE_LOG
from moebus.core.digest import digest
from moebus.core.errors import ErrorInfo, MoebusError
from moebus.memory.provenance import delete_provenance
from moebus.store.protocols import KeyValueStore, StoreUnavailableError
from stages.runtime.cancellation import CANCELLED_ERROR
from stages.runtime.checkpoints import JOB_TTL_S, CheckpointStore
from stages.runtime.jobs.queue_quota import MIN_JOB_BYTES, JobQueueQuota
from stages.runtime.no_store import RequestBodies

FINGERPRINT_HEADER = "moebus.fingerprint"
POLL_INTERVAL_S = 2.0  # the pub/sub notification may be lost
CANCEL_TIMEOUT_S = 2.0
CANCEL_STEP = "cancel"
ABANDON_STEP = "abandon"


@dataclass(slots=True)
class JobSubmission:
    fingerprint: str
    received_at: float
    size: int = 0  # the bytes charged to the owner's queue quota; 0 unless submitted over HTTP
    user_digest: str | None = None  # of its end user; None if that was not recorded


@dataclass(slots=True)
class Job:
    id: str
    owner: str
    started: bool
    steps: list[Step]
    outcome: Outcome | None

    @property
    def result(self) -> Result | None:
        """Identical to the result that the pipeline publishes."""
        if not (self.outcome and self.steps and self.steps[-1].next == PIPELINE_LOG):
            return None
        return Result.from_outcome(self.id, self.owner, self.outcome, **sum_trace_usage(self.steps))

    @property
    def is_forwarded(self) -> bool:
        """True once a second stage has run, which proves that the job's first event is in the log."""
        return len(self.steps) > 1 and self.steps[1].stage != CANCEL_STEP


def build_conflict_error(job_id: str) -> MoebusError:
    return MoebusError("conflict", f"The job '{job_id}' exists with another body. Use a new id.", param="id")


class JobService:
    def __init__(self, store: KeyValueStore, bus: Bus, pubsub: PubSub) -> None:
        self.store = store
        self.is_closing = False
        self.waiting_client_count = 0  # clients
        self._bus = bus
        self._pubsub = pubsub
        self._watchers: dict[str, set[asyncio.Event]] = {}
        pubsub.listen(JOBS_CHANNEL, self._on_message)

    async def submit_job(self, event: RequestReceived, fingerprint: str, max_queued_mb: int) -> bool:
        """Return once the job is in the log. Returns False for a duplicate."""
        checkpoints, quota = CheckpointStore(self.store, event.key), JobQueueQuota(self.store, event.owner)
        has_run = await checkpoints.has_entry("step:0")
        if not await checkpoints.has_entry("receipt"):
            if has_run:
                raise build_conflict_error(
                    event.id
                )  # the id is a chat's `x-request-id`, whose answer the job would get
            await quota.check_quota(max_queued_mb)
        record = Record.from_event(event, None, **{FINGERPRINT_HEADER: fingerprint})
        size, user_digest = max(len(record.value), MIN_JOB_BYTES), digest(event.request.caller.end_user)
        proposed = JobSubmission(fingerprint, event.request.received_at, size, user_digest)
        submission = await checkpoints.set_if_absent("receipt", proposed)
        if submission.fingerprint != fingerprint:
            raise build_conflict_error(event.id)
        if is_new := submission is proposed:
            await quota.add(submission.size, submission.received_at)
        # A stored submission is not proof of publication: its edge may have crashed before publishing.
        if is_new or not await checkpoints.has_entry("published"):
            try:
                await publish_for_client(self._bus, record)
            except MoebusError:
                if is_new and not await checkpoints.has_entry("taken"):  # or else only the confirmation was lost
                    await checkpoints.delete_entry("receipt")
                    await quota.add(-submission.size, submission.received_at)
                raise
            with suppress(StoreUnavailableError):
                await checkpoints.set_if_absent("published", True)
        return is_new

    async def mark_started(self, event: RequestReceived, submission: JobSubmission, record_id: str) -> bool:
        """Record that a job has left the queue. False if a record other than `record_id` delivered it first."""
        checkpoints = CheckpointStore(self.store, event.key)
        if submission.size and await checkpoints.is_first_caller("unqueued"):
            await JobQueueQuota(self.store, event.owner).add(-submission.size, submission.received_at)
        return await checkpoints.set_if_absent("taken", record_id) == record_id

    async def get_job(self, owner: str, job_id: str) -> Job | None:
        checkpoints = CheckpointStore(self.store, build_request_key(owner, job_id))
        await checkpoints.load()
        started = checkpoints.get(str, "taken") is not None
        if not started and checkpoints.get(JobSubmission, "receipt") is None:
            return None
        return Job(job_id, owner, started, checkpoints.steps, checkpoints.outcome)

    async def is_known(self, key: str) -> bool:
        """False once a job has been erased or has expired. True while the store is down."""
        with suppress(StoreUnavailableError):
            return await self.store.exists(f"request:{key}")
        return True

    async def get_result(self, owner: str, job_id: str) -> Result | None:
        """Cheap while the job runs, and None while the store is down."""
        with suppress(StoreUnavailableError):
            if await CheckpointStore(self.store, build_request_key(owner, job_id)).has_entry("outcome"):
                job = await self.get_job(owner, job_id)
                return job.result if job else None
        return None

    async def wait_for_result(
        self, owner: str, job_id: str, timeout_s: float, *, for_client: bool = False
    ) -> Result | None:
        """Returns None after `timeout_s`. With `for_client`, also when this edge shuts down."""
        deadline = time.monotonic() + timeout_s
        with self.watch_keys(build_request_key(owner, job_id), for_client=for_client) as updated:
            while not (result := await self.get_result(owner, job_id)):
                if time.monotonic() >= deadline or (for_client and self.is_closing):
                    break
                await wait_for_update(updated, deadline - time.monotonic())
        return result

    async def cancel_job(self, job: Job) -> None:
        """A completed job keeps its result. Afterwards the job has a result, even if no stage is running."""
        key = build_request_key(job.owner, job.id)
        await CheckpointStore(self.store, key).commit_outcome(Outcome(error=CANCELLED_ERROR))
        self._pubsub.send(CANCEL_CHANNEL, PubSubMessage(key, "cancel"))
        if job.started:
            await self.wait_for_result(
                job.owner, job.id, CANCEL_TIMEOUT_S
            )  # its worker records the cancelled call's cost
        await self._add_last_step(key, CANCEL_STEP)

    async def fail_request(self, key: str, problem: ErrorInfo) -> Outcome:
        """Fail a request that no stage can complete, since its event cannot be parsed."""
        outcome = await CheckpointStore(self.store, key).commit_outcome(Outcome(error=problem))
        await self._add_last_step(key, ABANDON_STEP)
        return outcome

    async def _add_last_step(self, key: str, name: str) -> None:
        checkpoints = CheckpointStore(self.store, key)
        await checkpoints.load()
        for index in count():
            checkpoints.step_index = index
            step = await checkpoints.store_step(Step(name, time.time(), 0.0, PIPELINE_LOG, None, checkpoints.calls))
            if step.next == PIPELINE_LOG:
                break
        self.notify_watchers(key)

    def notify_watchers(self, key: str) -> None:
        self._pubsub.send(JOBS_CHANNEL, PubSubMessage(key, "news"))

    @contextmanager
    def watch_keys(self, *keys: str, for_client: bool) -> Iterator[asyncio.Event]:
        updated = asyncio.Event()
        for key in keys:
            self._watchers.setdefault(key, set()).add(updated)
        self.waiting_client_count += for_client
        try:
            yield updated
        finally:
            self.waiting_client_count -= for_client
            for key in keys:
                self._watchers[key].remove(updated)
                if not self._watchers[key]:
                    del self._watchers[key]

    def close(self) -> None:
        """End the clients' waits. Their jobs continue, and any edge can serve the results."""
        self.is_closing = True
        for key in self._watchers:
            self._on_message(PubSubMessage(key, "news"))

    def _on_message(self, message: PubSubMessage) -> None:
        for updated in self._watchers.get(message.key, ()):
            updated.set()


async def erase_request(store: KeyValueStore, owner: str, request_id: str, before: float, user_digest: str) -> bool:
    """Delete a request's checkpoints, stream events and provenance.

    A job with the same id is kept if it was received after `before`, or if it does not match `user_digest`.
    Returns True if it is a job that had its result, also in later calls.
    """
    key = build_request_key(owner, request_id)
    checkpoints, finished_key = CheckpointStore(store, key), f"erased-result:{key}"
    await checkpoints.load()
    submission = checkpoints.get(JobSubmission, "receipt")
    is_other_user = submission and submission.user_digest not in (None, user_digest)
    if not submission or (submission.received_at <= before and not is_other_user):
        if submission and await checkpoints.has_entry("outcome"):
            await store.set(finished_key, b"", JOB_TTL_S)
        if submission and submission.size and await checkpoints.is_first_caller("unqueued"):
            await JobQueueQuota(store, owner).add(-submission.size, submission.received_at)
        for is_job in (True, False):
            await RequestBodies(store, key, is_job=is_job).delete_all()
        await delete_provenance(store, owner, request_id)
        await store.delete(f"feed:{key}")
        await store.delete(f"request:{key}")
    return await store.exists(finished_key)


async def wait_for_update(updated: asyncio.Event, timeout_s: float = POLL_INTERVAL_S) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(min(timeout_s, POLL_INTERVAL_S)):
            await updated.wait()
    updated.clear()
