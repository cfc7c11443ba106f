"""Job admission limits, and the capacity reserved for interactive requests."""

import asyncio
import threading
import time

import pytest

from bus import protocols as bus
from moebus.core.caller import Priority
from moebus.providers.limits.scheduler import PermitRequest
from stages.runtime.checkpoints import JOB_TTL_S
from stages.runtime.jobs.queue_quota import JobQueueQuota
from stages.runtime.publisher import EventPublisher
from tests.support import pipeline_config
from tests.support.pipeline_config import build_chat_body
from tests.support.running import wait_until
from tests.support.scripted import MockResponse

WAIT_PARAMS = {"wait": 30}


@pytest.fixture
def release(upstream):
    """The upstream blocks job calls until this event is set."""
    event = threading.Event()
    upstream.script = pipeline_config.build_script(
        general=lambda request: MockResponse("Done.", release_event=event if "job" in request.text else None)
    )
    yield event
    event.set()


async def send_jobs(gateway, count, padding=""):
    jobs = (build_chat_body(f"job {number} {padding}", "solo", id=number, stream=False) for number in range(count))
    return [(await gateway.http.post("/v1/jobs", json=job)).status_code for job in jobs]


async def send_chat(gateway):
    return await gateway.http.post("/v1/chat/completions", json=build_chat_body("Me first", "solo"))


async def cancel_jobs(gateway, count):
    """Return the number of jobs that were running."""
    states = [(await gateway.http.get(f"/v1/jobs/{number}")).json()["status"] for number in range(count)]
    for number in reversed(range(count)):
        await gateway.http.delete(f"/v1/jobs/{number}")
    return states.count("running")


async def test_jobs_leave_reserved_capacity_and_queue_without_deadline(start_gateway, upstream, release):
    gateway = await start_gateway(endpoints={"lab": upstream.endpoint(max_concurrency=4)})
    await send_jobs(gateway, 20)
    await wait_until(lambda: len(upstream.requests) == 3)
    assert (await send_chat(gateway)).is_success
    assert len(upstream.requests) == 4

    async def fetch_jobs_row():
        row = (await gateway.http.get("/v1/stages")).json()["stages"][0]
        return row["in_flight"] == 3 and row

    row = await wait_until(fetch_jobs_row)
    assert (row["stage"], row["workers"]) == ("jobs", 1) and row["lag"] >= 20 and row["oldest_open_s"] > 0
    assert 'moebus_stage_in_flight{stage="jobs"} 3.0' in (await gateway.http.get("/metrics")).text
    release.set()
    for number in range(20):
        assert (await gateway.http.get(f"/v1/jobs/{number}", params=WAIT_PARAMS)).json()["status"] == "ok"
    assert {
        event["request"]["deadline"] for event in await gateway.read_events("judge.done") if event["id"] == "19"
    } == {None}


@pytest.mark.parametrize(
    ("limits", "padding", "admitted"),
    [({"rpm": 4}, "", 3), ({"tpm": 16_000}, "", 3), ({"tpm": 16_000}, "word " * 5000, 2)],
    ids=["rpm", "tpm", "tpm and long prompts"],
)
async def test_job_admission_respects_rate_limits(start_gateway, upstream, release, limits, padding, admitted):
    gateway = await start_gateway(endpoints={"lab": upstream.endpoint(limits=limits)})
    await send_jobs(gateway, 6, padding)
    await wait_until(lambda: upstream.requests)
    assert (await send_chat(gateway)).is_success
    assert await cancel_jobs(gateway, 6) == admitted


async def test_jobs_leave_tpm_reserve_for_interactive_requests(start_gateway, upstream):
    upstream.script = pipeline_config.build_script(general=MockResponse("Done.", usage=(3000, 1000)))
    gateway = await start_gateway(endpoints={"lab": upstream.endpoint(limits={"tpm": 16_000})}, job_concurrency=1)
    await send_jobs(gateway, 6)

    async def is_job_waiting():
        limiter_state = await gateway.edge.services.pool.failover.limiters["lab"].read_state()
        return any(process.waiting for process in limiter_state.processes.values())

    await wait_until(is_job_waiting)
    assert (await send_chat(gateway)).is_success
    await cancel_jobs(gateway, 6)


async def test_large_jobs_do_not_block_interactive_requests(start_gateway, upstream, release, monkeypatch):
    monkeypatch.setattr(bus, "MAX_BYTES_IN_FLIGHT", 100_000)
    gateway = await start_gateway()
    await send_jobs(gateway, 8, "word " * 4000)
    await wait_until(lambda: len(upstream.requests) >= 3)
    assert (await asyncio.wait_for(send_chat(gateway), 30)).is_success
    assert await cancel_jobs(gateway, 8) == 3


async def test_owner_queue_quota_is_enforced_and_released_on_start(start_gateway, upstream, release):
    gateway = await start_gateway(max_queued_mb=1, job_concurrency=1)
    await JobQueueQuota(gateway.edge.jobs.store, "admin").add(2**30, time.time() - 2 * JOB_TTL_S)  # already expired
    await send_jobs(gateway, 1, padding := "word " * 80_000)
    await wait_until(lambda: upstream.requests)
    assert await send_jobs(gateway, 5, padding) == [202] * 4 + [429]
    assert await send_jobs(gateway, 5, padding) == [202] * 4 + [429]  # a duplicate uses no quota
    rejected = await gateway.http.post("/v1/jobs", json=build_chat_body("Hi", "solo", id="late"))
    assert ("max_queued_mb" in rejected.text, rejected.headers["retry-after"]) == (True, "10")
    assert (await gateway.http.get("/v1/jobs/late")).status_code == 404
    assert (await gateway.http.post("/v1/jobs", json=build_chat_body("Hi", "solo", owner="ann"))).status_code == 202
    release.set()
    await gateway.http.get("/v1/jobs/3", params=WAIT_PARAMS)
    assert set((await gateway.edge.jobs.store.get_fields("queued:admin")).values()) == {b"0"}
    assert await send_jobs(gateway, 5, padding) == [200] * 4 + [202]


async def test_waiting_job_clients_are_limited_separately_from_chats(start_gateway, upstream, release):
    gateway = await start_gateway(max_open_requests=1)
    waiting = asyncio.create_task(
        gateway.http.post("/v1/jobs", json=build_chat_body("A job", "solo", id="j"), params=WAIT_PARAMS)
    )
    await wait_until(lambda: upstream.requests and gateway.edge.jobs.waiting_client_count)
    assert gateway.edge.jobs.waiting_client_count == 1  # the job consumer also waits, but is not counted as a client
    rejected = await gateway.http.get("/v1/jobs/j/events")
    assert (rejected.status_code, rejected.headers["retry-after"]) == (429, "1")
    assert (await send_chat(gateway)).is_success
    release.set()
    assert (await waiting).json()["answer"] == "Done."


async def test_endpoint_queue_time_does_not_count_toward_job_deadline(start_gateway, upstream, tuning):
    tuning["job_check_interval_s"] = 0.05
    endpoints = {"lab": upstream.endpoint(max_concurrency=1), "roomy": upstream.endpoint()}
    gateway = await start_gateway(endpoints=endpoints, request_timeout_s=(deadline_s := 3))
    services, models = gateway.edge.services, ("solo", "general@lab", "team")
    limiter, (target,) = services.pool.failover.limiters["lab"], services.registry.resolve_route("general@lab").targets
    await limiter.acquire(only_slot := PermitRequest(target, Priority.INTERACTIVE, 0, 0, True, 0), 30)
    for number, model in enumerate(models):
        await gateway.http.post("/v1/jobs", json=build_chat_body(pipeline_config.TWO_PART_QUESTION, model, id=number))
    overdue_at = time.time() + deadline_s + 0.5
    await wait_until(lambda: time.time() > overdue_at)
    # No job is republished while queued at the endpoint. One may be later, between steps, which is harmless.
    sent = [
        sorted(event["id"] for event in await gateway.read_events(name)) for name in ("tier.classified", "plan.created")
    ]
    assert sent == [["0", "2"], ["0", "1"]]
    limiter.release(only_slot, 0)
    results = [
        (await gateway.http.get(f"/v1/jobs/{number}", params=WAIT_PARAMS)).json() for number in range(len(models))
    ]
    assert [(result["status"], result["partial"]) for result in results] == [("ok", False)] * len(models)
    assert "planner" in upstream.models_called


async def test_job_with_unresponsive_model_times_out(start_gateway, release):
    gateway = await start_gateway(request_timeout_s=0.3)
    await send_jobs(gateway, 1)
    assert (await gateway.http.get("/v1/jobs/0", params=WAIT_PARAMS)).json()["error"]["code"] == "deadline_exceeded"


async def test_job_with_lost_event_is_republished(start_gateway, tuning, monkeypatch):
    tuning["job_check_interval_s"] = 0.05
    publish, lost = EventPublisher.publish_event, []

    async def drop_first_event(publisher, stage, event):
        if lost:
            await publish(publisher, stage, event)
        lost.append(event)

    monkeypatch.setattr(EventPublisher, "publish_event", drop_first_event)
    gateway = await start_gateway(request_timeout_s=0.3)
    await send_jobs(gateway, 1)
    assert (await gateway.http.get("/v1/jobs/0", params=WAIT_PARAMS)).json()["status"] in ("ok", "error")
