"""Admit jobs to the pipeline, with bounded concurrency.

A job's record on `job.queued` stays uncommitted, and counts against the limit, until the job has its result.
"""

import time
from dataclasses import dataclass, replace
from typing import Any

from pydantic import ValidationError

from bus.erasures import DEFAULT_OWNER, derive_job_id, read_end_user
from bus.events.requests import Event, Outcome, Request, RequestReceived, Result, build_final_event
from bus.job_queue import JOBS_GROUP
from bus.protocols import Record, Subscription
from bus.topics import QUEUED_JOBS, REQUESTS, load_topics
from moebus.auth.api_keys import ApiKey
from moebus.core.caller import Caller, Priority
from moebus.core.chat import ChatRequest
from moebus.core.digest import digest
from moebus.core.errors import ErrorInfo, MoebusError, build_body_error, build_field_error
from moebus.store.protocols import StoreUnavailableError
from stages.runtime.checkpoints import JOB_TTL_S, CheckpointStore
from stages.runtime.dead_letters import publish_dead_letter
from stages.runtime.delivery_locks import MAX_CRASH_COUNT, POISON_MESSAGE_ERROR
from stages.runtime.jobs.concurrency import JobConcurrencyLimit
from stages.runtime.jobs.schema import (
    MAX_ID_CHARS,
    TOPIC_NAME,
    JobFields,
    check_size,
    compute_fingerprint,
    parse_job,
    read_fields,
    read_job_chat,
)
from stages.runtime.jobs.service import ABANDON_STEP, FINGERPRINT_HEADER, Job, JobSubmission, build_conflict_error
from stages.runtime.no_store import CACHE_CONTROL, is_no_store, mark_no_store
from stages.runtime.request_factory import RequestOptions, build_request
from stages.runtime.worker import StageWorker

JOB_DRAIN_TIMEOUT_S = 0.5  # a handler mostly waits for the result, which the record's next owner can do too


@dataclass(slots=True)
class _ReceivedJob:
    record: Record
    event: RequestReceived  # of a malformed job, only the valid fields
    fingerprint: str
    problem: ErrorInfo | None = None
    is_first: bool = True  # False for a duplicate of the job in another record


class JobConsumer:
    def __init__(self, worker: StageWorker) -> None:
        self._worker = worker
        self._stage, self._steps, self._publisher = worker.registry.first, worker.steps, worker.publisher
        self._services = worker.services
        self._own_topics = set(load_topics(self._services.config.topics))
        limit = JobConcurrencyLimit(self._services, worker.workers)
        jobs = Subscription(
            QUEUED_JOBS,
            JOBS_GROUP,
            self._handle_record,
            limit.get_max_jobs,
            drain_timeout_s=JOB_DRAIN_TIMEOUT_S,
            max_bytes=limit.get_max_bytes,
        )
        worker.subscribe(jobs)

    async def _handle_record(self, record: Record) -> None:
        async with self._worker.locks.lock_record(record, record.record_id) as crash_count:
            if crash_count > MAX_CRASH_COUNT:
                if b'"key_id"' in record.value or record.get_header("key_id"):
                    mark_no_store(record)  # the key's `store_bodies` is unknown without parsing the record
                await publish_dead_letter(self._worker.bus, record, JOBS_GROUP, POISON_MESSAGE_ERROR)
                return
            received = await self._parse_record(record)
            if crash_count == MAX_CRASH_COUNT:
                received.problem = POISON_MESSAGE_ERROR
            if not (job := await self._register_job(received)):
                return
            next_event = await self._run_first_step(received) if received.is_first and not job.is_forwarded else None
        if next_event:
            await self._publisher.publish_event(self._stage, next_event)
        await self._wait_for_result(received, job)

    async def _register_job(self, received: _ReceivedJob) -> Job | None:
        """Returns None if a different job has the same id."""
        event, record = received.event, received.record
        checkpoints = CheckpointStore.from_event(self._services.store, event)
        user_digest = digest(event.request.caller.end_user)
        submission = await checkpoints.set_if_absent(
            "receipt", JobSubmission(received.fingerprint, event.request.received_at, 0, user_digest)
        )
        if submission.fingerprint != received.fingerprint:
            problem = build_conflict_error(event.id).info
            await publish_dead_letter(self._worker.bus, record, JOBS_GROUP, problem, event)
            if event.request.reply_to:
                rejection = Result.from_outcome(event.id, event.owner, Outcome(error=problem), cost=0.0)
                await self._publisher.publish_reply(self._stage, rejection, event.request.reply_to, no_store=False)
            return None
        event.request.received_at = submission.received_at
        received.is_first = await self._worker.jobs.mark_started(event, submission, record.record_id)
        return await self._worker.jobs.get_job(event.owner, event.id)

    async def _run_first_step(self, received: _ReceivedJob) -> Event:
        async with self._worker.locks.lock_locally(f"{JOBS_GROUP}:{received.event.key}"):
            if received.problem:
                return await self._steps.fail_request(self._stage, received.event, received.record, received.problem)
            return await self._steps.run_step(self._stage, received.event, received.record)

    async def _wait_for_result(self, received: _ReceivedJob, job: Job) -> None:
        """An overdue job with no running step is republished, since retention may have deleted its event."""
        jobs, event, timeout = self._worker.jobs, received.event, self._services.config.request_timeout_s
        deadline = time.monotonic() + (timeout if received.is_first else 0)
        check_interval_s = self._services.config.tuning.job_check_interval_s
        while not (result := job.result or await jobs.wait_for_result(event.owner, event.id, check_interval_s)):
            if not await CheckpointStore.from_event(self._services.store, event).has_entry("taken"):
                raise StoreUnavailableError("The store has lost the job.")  # the dispatcher redelivers it as a new job
            if time.monotonic() >= deadline and not (received.is_first and await self._worker.has_running_step(event)):
                if received.is_first or not (received.problem and job.steps):
                    await self._publisher.publish_event(self._stage, await self._run_first_step(received))
                deadline = time.monotonic() + timeout
        if not received.is_first or result.error:
            await self._republish_result(received)

    async def _republish_result(self, received: _ReceivedJob) -> None:
        """For a duplicate of a job, and for a job whose event no stage could parse."""
        jobs, event = self._worker.jobs, received.event
        job = await jobs.get_job(event.owner, event.id)
        if job and job.outcome and (not received.is_first or job.steps[-1].stage == ABANDON_STEP):
            previous = event.model_copy(update={"trace": job.steps[:-1]})
            await self._publisher.publish_event(self._stage, build_final_event(previous, job.steps[-1], job.outcome))

    async def _parse_record(self, record: Record) -> _ReceivedJob:
        document: dict[str, Any] = {}
        fingerprint, problem, key = digest(record.record_id), None, None
        try:
            document = parse_job(record.value)
            fingerprint = record.headers.get(FINGERPRINT_HEADER) or compute_fingerprint(document)
        except MoebusError as error:
            problem = error.info
        if key_id := record.get_header("key_id") or document.get("key_id"):
            key = await self._services.keys.get(str(key_id)[:MAX_ID_CHARS])
            if not (key and key.store_bodies):  # an unknown key's policy is unknown, so fail closed
                mark_no_store(record)
            if not key:
                message = "key_id: no such key, or it has been revoked. `moebus keys list` shows the ids."
                problem = problem or ErrorInfo("unauthorized", message, "key_id")
        job_id = _read_valid_field(document, "id").id or derive_job_id(record)
        owner = _read_valid_field(document, "owner").owner or (key.owner if key else DEFAULT_OWNER)
        if key and not key.admin and owner != key.owner:
            problem = problem or ErrorInfo("forbidden", "Only an admin key may name another owner.", "owner")
            owner = key.owner
        if key_id:  # the key may be edited or revoked before a redelivery, and the owner is part of the job's identity
            store = self._services.store
            owner = (
                await store.set_field_if_absent(f"job-owner:{record.record_id}", "owner", owner.encode(), JOB_TTL_S)
            ).decode()
        if not problem:
            try:
                return _ReceivedJob(record, self._build_event(record, document, job_id, owner, key), fingerprint)
            except MoebusError as error:
                problem = error.info
        caller = Caller(owner, read_end_user(document), Priority.JOB, key_id=key.id if key else None)
        request = Request(caller, ChatRequest([]), record.timestamp, direct=True, remember=not is_no_store(record))
        request.reply_to = topic if self._is_valid_reply_topic(topic := _get_reply_topic(record, document)) else None
        return _ReceivedJob(record, RequestReceived(id=job_id, owner=owner, request=request), fingerprint, problem)

    def _build_event(
        self, record: Record, document: dict[str, Any], job_id: str, owner: str, key: ApiKey | None
    ) -> RequestReceived:
        if document.get("type") == REQUESTS and "request" in document:  # an edge has parsed and resolved it
            try:
                event = RequestReceived.model_validate_json(record.value)
            except ValidationError as error:
                raise build_body_error(error) from None
            event.trace.clear()
            event.request.edge = None
            if is_no_store(record) or not event.request.remember:
                mark_no_store(record)
                event.request.remember = event.request.use_cache = False
                event.request.caller = replace(event.request.caller, no_store=True)
        else:
            check_size(record.value)  # before the body is parsed as a chat
            fields = read_fields(document)
            options = RequestOptions(
                id=job_id,
                owner=owner,
                key=key,
                cache_control=record.get_header(CACHE_CONTROL),
                local_only=_read_local_only_header(record) or fields.local_only,
                body_size=len(record.value),
                received_at=record.timestamp,
                expected=fields.expected,
                reply_to=_get_reply_topic(record, document),
            )
            event = build_request(self._services, read_job_chat(document), options, "job")
        if (topic := event.request.reply_to) and not self._is_valid_reply_topic(topic):
            raise build_field_error("reply_to", f"{topic[:250]!r} is one of moebus's own topics, or no topic's name")
        return event

    def _is_valid_reply_topic(self, topic: str | None) -> bool:
        return bool(topic and TOPIC_NAME.fullmatch(topic)) and topic not in self._own_topics


def _read_valid_field(document: dict[str, Any], name: str) -> JobFields:
    """Only the field `name`, if it is valid: the result of a malformed job should still have its id and owner."""
    try:
        return read_fields({name: document.get(name)})
    except MoebusError:
        return JobFields()


def _read_local_only_header(record: Record) -> bool:
    value = record.get_header("local_only").lower()
    if value not in ("", "true", "false"):
        raise build_field_error("local_only", "the header's value must be `true` or `false`")
    return value == "true"


def _get_reply_topic(record: Record, document: dict[str, Any]) -> str | None:
    topic = record.headers.get("reply_to") or document.get("reply_to")
    return topic if topic and isinstance(topic, str) else None
