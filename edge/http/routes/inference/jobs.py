"""Jobs over HTTP: the same ones that a Kafka producer can send."""

import re
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Literal

from pydantic import BaseModel, Field
from pydantic_core import to_json
from sse_starlette import EventSourceResponse, ServerSentEvent
from starlette.responses import Response

from bus.events.requests import Result
from edge.http.inference import read_request_options
from edge.http.request import RequestContext
from edge.http.routing import Routes, build_json_response, define_object
from moebus.core.digest import digest
from moebus.core.errors import ErrorInfo, MoebusError, build_field_error
from moebus.dialects.openai_chat.render_response import write_error
from stages.runtime.jobs.event_stream import RESULT, stream_job_events
from stages.runtime.jobs.schema import JobBody, compute_fingerprint, read_fields, read_job_chat
from stages.runtime.jobs.service import Job
from stages.runtime.no_store import JOB_RESULT_TTL_S
from stages.runtime.request_factory import build_request, check_request_size

routes = Routes()

EVENT_ID = re.compile(r"([0-9]{1,9})(?:\.([1-3]))?")
INVALID_JOB_ID = re.compile(r"^\.\.?$|/events$|\n")
SHUTDOWN_ERROR = ErrorInfo(
    "unavailable", "This edge is shutting down. The job continues: reconnect with Last-Event-ID."
)
JOB = define_object("PendingJob", id=str, owner=str, status=Literal["queued", "running"]) | Result


class OwnerQuery(BaseModel):
    owner: str | None = Field(None, description="An admin may name another owner. That of Kafka jobs is `kafka`.")


class WaitQuery(BaseModel):
    wait: float = Field(0, ge=0, le=60, description="Seconds to wait for the result.")


class PollQuery(OwnerQuery, WaitQuery):
    pass


@routes("POST", "/v1/jobs", body=JobBody, query=WaitQuery, response=JOB, statuses=(200, 202))
async def submit_job(http_context: RequestContext) -> Response:
    """Queue a job. A repeat, by `id` or `Idempotency-Key`, is the same job; with another body it is a 409."""
    wait_s, document = http_context.parse_query(WaitQuery).wait, await http_context.read_json()
    check_request_size(http_context.body_size)  # before the body is parsed as a chat
    fields, key = read_fields(document), http_context.headers.get("idempotency-key")
    job_id, body_hash = fields.id or (digest(key)[:24] if key else http_context.id), compute_fingerprint(document)
    if INVALID_JOB_ID.search(job_id):
        raise build_field_error("id", "over HTTP an id is part of a URL, so it is one line, not dots, and not */events")
    if fields.reply_to:
        raise build_field_error("reply_to", "only a job sent through Kafka can name a topic")
    if fields.key_id:
        raise build_field_error(
            "key_id", "only a job sent through Kafka can name a key. Over HTTP, send the key itself"
        )
    chat = read_job_chat(document)
    chat.stream = document.get("stream") is not False
    owner = http_context.principal.resolve_owner(fields.owner)
    options = read_request_options(
        http_context, id=job_id, owner=owner, local_only=fields.local_only, expected=fields.expected
    )
    event = build_request(http_context.services, chat, options, "job")
    if wait_s:
        _check_capacity(http_context)
    if (
        await http_context.edge.jobs.submit_job(event, body_hash, http_context.services.config.max_queued_mb)
        and not wait_s
    ):
        return _render_job(Job(job_id, event.owner, False, [], None), pending_status=202)
    return _render_job(await _find_job(http_context, event.owner, job_id, wait_s), pending_status=202)


@routes("GET", "/v1/jobs/{id:path}/events", query=OwnerQuery, media=("text/event-stream",))
async def stream_events(http_context: RequestContext) -> Response:
    """Stream a job's server-sent events: progress, reasoning, delta, reset and result. Takes `Last-Event-ID`."""
    _check_capacity(http_context)
    job = await _get_requested_job(http_context)
    if not (last_event_id := EVENT_ID.fullmatch(http_context.headers.get("last-event-id") or "0")):
        raise build_field_error("Last-Event-ID", "not the id of one of this job's events")
    event_index, final_phase = int(last_event_id[1]), int(last_event_id[2] or 0)
    if final_phase == RESULT:
        return Response(status_code=204)  # which tells a browser to stop reconnecting
    _check_result_retained(job)

    async def generate_events() -> AsyncIterator[ServerSentEvent]:
        async with aclosing(
            stream_job_events(http_context.edge.jobs, job.owner, job.id, event_index, final_phase)
        ) as job_events:
            async for event in job_events:
                yield ServerSentEvent(to_json(event.data).decode(), id=event.id, event=event.kind, sep="\n")
                if event.kind == "result":
                    return
        yield ServerSentEvent(to_json(write_error(SHUTDOWN_ERROR)).decode(), event="error", sep="\n")

    return EventSourceResponse(generate_events(), sep="\n")


@routes("GET", "/v1/jobs/{id:path}", query=PollQuery, response=JOB)
async def get_job(http_context: RequestContext) -> Response:
    """Get a job's result, or its status: `queued` or `running`."""
    query = http_context.parse_query(PollQuery)
    if query.wait:
        _check_capacity(http_context)
    return _render_job(
        await _find_job(
            http_context,
            http_context.principal.resolve_owner(query.owner),
            http_context.request.path_params["id"],
            query.wait,
        )
    )


@routes("DELETE", "/v1/jobs/{id:path}", query=OwnerQuery, response=JOB)
async def cancel_job(http_context: RequestContext) -> Response:
    """Cancel a job and its model calls, and return its result. A finished job's result is unchanged."""
    job = await _get_requested_job(http_context)
    if not job.result:
        await http_context.edge.jobs.cancel_job(job)
    return _render_job(await _get_requested_job(http_context))


def _check_capacity(http_context: RequestContext) -> None:
    """Clients that wait for jobs have their own counter, so they use no capacity of interactive requests."""
    if http_context.edge.jobs.waiting_client_count >= (limit := http_context.services.config.max_open_requests):
        raise MoebusError("rate_limited", f"Too many clients are waiting for jobs: max_open_requests={limit}.")


async def _get_requested_job(http_context: RequestContext) -> Job:
    return await _find_job(
        http_context,
        http_context.principal.resolve_owner(http_context.parse_query(OwnerQuery).owner),
        http_context.request.path_params["id"],
    )


async def _find_job(http_context: RequestContext, owner: str, job_id: str, wait_s: float = 0) -> Job:
    jobs = http_context.edge.jobs
    if not (job := await jobs.get_job(owner, job_id)):
        raise MoebusError("not_found", f"There is no job '{job_id[:200]}'.")
    if wait_s and not job.result:
        await jobs.wait_for_result(owner, job_id, wait_s, for_client=True)
        return await _find_job(http_context, owner, job_id)
    return job


def _check_result_retained(job: Job) -> None:
    if job.outcome and job.outcome.redacted and not job.outcome.error:
        message = f"The result of the no-store job '{job.id}' expired after {JOB_RESULT_TTL_S / 60:.0f} minutes."
        raise MoebusError("not_found", message)


def _render_job(job: Job, pending_status: int = 200) -> Response:
    if result := job.result:
        _check_result_retained(job)
        return build_json_response(result)
    return build_json_response(
        {"id": job.id, "owner": job.owner, "status": "running" if job.started else "queued"}, pending_status
    )
