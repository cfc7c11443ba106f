"""Erasure with the embedded back ends."""

import asyncio
import json
import threading
import time
from contextlib import closing

from bus.embedded import INSERT, MIGRATIONS
from bus.erasures import Erasure
from bus.protocols import Record
from moebus.core.sqlite import open_database
from replay.report.store import REPORT_VERSION, ReportStore
from stages.runtime.jobs.queue_quota import JobQueueQuota
from tests.e2e.erasure import support
from tests.e2e.erasure.support import ERASED_TEXT, ERASED_USER, OTHER_TEXT, OTHER_USER, erase_user, find_files
from tests.support import pipeline_config, running
from tests.support.running import run_command, wait_until
from tests.support.scripted import MockResponse


async def test_forget_hides_a_user_from_every_route_and_removes_the_bytes(start_gateway):
    gateway = await start_gateway(**support.create_settings())
    data_dir, reports = gateway.options.data_dir, ReportStore(gateway.options.data_dir)
    await support.send_traffic(gateway, OTHER_USER)
    other_calls = (await gateway.http.get("/v1/calls")).json()
    await support.send_traffic(gateway, ERASED_USER)
    examples = [{"owner": "admin", "question": ERASED_TEXT}]
    reports.save({"id": reports.generate_id(), "version": REPORT_VERSION, "examples": examples}, ERASED_TEXT)
    before = await support.read_routes(gateway)
    assert ERASED_TEXT in before["/v1/requests"] and ERASED_TEXT in before["/v1/dead-letters"]
    letters = json.loads(before["/v1/dead-letters"])["dead_letters"]
    stores = {name.partition(".")[0].partition("/")[0] for name in find_files(data_dir, ERASED_TEXT)}
    assert stores == {"log", "state", "graph", "requests", "replays"}

    assert (await erase_user(gateway)).json()["pending"] == []

    assert find_files(data_dir, ERASED_TEXT, ERASED_USER) == []
    after = await support.read_routes(gateway)
    assert [path for path, text in after.items() if ERASED_TEXT in text] == []
    assert {path for path in after if OTHER_TEXT in after[path]} == {p for p in before if OTHER_TEXT in before[p]}
    assert (await gateway.http.get("/v1/jobs/job-a")).status_code == 404
    assert (await gateway.http.get("/v1/calls")).json() == other_calls != []
    letter_id = next(letter["id"] for letter in letters if ERASED_TEXT in letter["preview"])
    assert (
        (await gateway.http.post(f"/v1/dead-letters/{letter_id}/redrive"))
        .json()["error"]["message"]
        .startswith("There is no open")
    )
    assert (await gateway.http.post("/v1/memory/rebuild")).is_success
    assert find_files(data_dir, ERASED_TEXT, ERASED_USER) == []

    await support.send_traffic(gateway, ERASED_USER)  # reuses the job's id
    later = await support.read_routes(gateway)
    assert ERASED_TEXT in later["/v1/requests"] and ERASED_TEXT in later["/v1/jobs/job-a"]


async def test_forget_command_erases_owner_without_server(tmp_path, upstream):
    export = tmp_path / "export.jsonl"
    async with running.run_gateway(
        tmp_path, pipeline_config.build_config(upstream, **support.create_settings())
    ) as gateway:
        await support.send_traffic(gateway, ERASED_USER)
        await support.read_routes(gateway)
        await gateway.http.post(
            "/v1/jobs?wait=30", json=pipeline_config.build_chat_body(OTHER_TEXT, "both", owner="other")
        )
    assert run_command(tmp_path, "replay", "--export", export).returncode == 0
    assert ERASED_TEXT in export.read_text()

    result = run_command(tmp_path, "forget", "--owner", "admin")

    assert result.stdout.endswith("Their requests are erased from the log.\n"), result.stderr
    assert find_files(tmp_path / "data", ERASED_TEXT, ERASED_USER) == []
    for source in ([], ["--file", export]):
        assert run_command(tmp_path, "replay", *source, "--export", tmp_path / "new.jsonl").returncode == 0
        assert [json.loads(line)["owner"] for line in (tmp_path / "new.jsonl").read_text().splitlines()] == ["other"]


async def test_requests_in_flight_and_queued_jobs_are_cancelled_and_leave_no_text(start_gateway, upstream):
    release, script = threading.Event(), upstream.script
    upstream.script = lambda request: MockResponse(script(request), release_event=release)
    gateway = await start_gateway(**support.create_settings(job_concurrency=1))
    http = gateway.http
    bodies = [
        pipeline_config.build_chat_body(ERASED_TEXT, model, user=ERASED_USER) for model in ("neither", "general@lab")
    ]
    bodies.append(pipeline_config.build_chat_body(OTHER_TEXT, "neither", user=OTHER_USER))
    chats = [asyncio.create_task(http.post("/v1/chat/completions", json=body)) for body in bodies]
    for job_id, user in (("running", ERASED_USER), ("queued", ERASED_USER), ("other", OTHER_USER)):
        await http.post(
            "/v1/jobs", json=pipeline_config.build_chat_body(support.SECRETS[user], "neither", user=user, id=job_id)
        )
    events = asyncio.create_task(http.get("/v1/jobs/queued/events"))
    await wait_until(lambda: len(upstream.requests) >= 4 and gateway.edge.jobs.waiting_client_count)

    assert (await erase_user(gateway)).status_code == 200

    assert find_files(gateway.options.data_dir, ERASED_TEXT, ERASED_USER) == []
    release.set()
    *erased, other = await asyncio.gather(*chats)
    assert all("was erased" in reply.text for reply in [*erased, await events])
    assert OTHER_TEXT in other.text and OTHER_TEXT in (await http.get("/v1/jobs/other?wait=30")).text
    assert [(await http.get(f"/v1/jobs/{job_id}")).status_code for job_id in ("running", "queued")] == [404, 404]
    assert sum(ERASED_TEXT in request.text for request in upstream.requests) == 3
    quota_key = JobQueueQuota(None, "admin")._key  # noqa: SLF001 - reads the quota's stored counters
    assert sum(map(int, (await gateway.edge.services.store.get_fields(quota_key)).values())) == 0
    await support.wait_until_consumed(gateway)
    assert find_files(gateway.options.data_dir, ERASED_TEXT, ERASED_USER) == []


async def test_forget_event_erases_one_users_notes_from_shared_import(start_gateway):
    gateway = await start_gateway(**support.create_settings())
    notes = [{"source": "notes", "text": f"On {text}.", "user": user} for user, text in support.SECRETS.items()]
    await gateway.http.post("/v1/memory/import", content="\n".join(map(json.dumps, notes)))
    await support.wait_until_consumed(gateway)
    forget = {"owner": "admin", "user": ERASED_USER, "forget": {}}

    await gateway.edge.bus.publish([Record("ingest", json.dumps(forget).encode())])

    await wait_until(lambda: any(marker.complete for marker in gateway.edge.log.erasures.markers.values()))
    assert find_files(gateway.options.data_dir, ERASED_TEXT, ERASED_USER) == []
    assert [note["user"] for event in await gateway.read_events("ingest") for note in event["notes"]] == [OTHER_USER]


async def test_erasure_with_only_marker_completes_after_restart(start_gateway, tmp_path, upstream):
    async with running.run_gateway(
        tmp_path, pipeline_config.build_config(upstream, **support.create_settings())
    ) as gateway:
        await support.send_traffic(gateway, ERASED_USER)
        await support.read_routes(gateway)
    with closing(open_database(tmp_path / "data" / "log.db", MIGRATIONS)) as database:
        marker = Erasure.create("admin", ERASED_USER, time.time())
        database.execute(INSERT, ("erasures", marker.at, None, b"{}", marker.encode()))

    gateway = await start_gateway(**support.create_settings())

    assert (await gateway.http.get("/v1/requests")).json()["data"] == []
    await wait_until(lambda: gateway.edge.log.erasures.markers[marker.id].complete)
    assert find_files(tmp_path / "data", ERASED_TEXT, ERASED_USER) == []


async def test_job_with_revoked_key_is_erased_with_key_owner(start_gateway):
    gateway = await start_gateway(**support.create_settings())
    gateway.http.headers["authorization"] = f"Bearer {gateway.edge.authenticator.local_token}"
    for owner, text in (("app", ERASED_TEXT), ("other", OTHER_TEXT)):
        key_id = (await gateway.http.post("/v1/keys", json={"owner": owner})).json()["id"]
        job = pipeline_config.build_chat_body(text, "neither", id=owner, key_id=key_id)
        await gateway.edge.bus.publish([Record("request.received", json.dumps(job).encode())])
        await wait_until(lambda: gateway.edge.jobs.get_result(owner, owner))  # noqa: B023
        assert (await gateway.http.delete(f"/v1/keys/{key_id}")).is_success

    await gateway.http.delete("/v1/memory", params={"everything": "true", "owner": "app"})

    assert find_files(gateway.options.data_dir, ERASED_TEXT) == []
    assert [job["id"] for job in await gateway.read_events("request.received")] == ["other"]


def test_replay_report_started_after_erasure_is_kept(tmp_path):
    reports = ReportStore(tmp_path)
    reports.save({"id": reports.generate_id(), "version": REPORT_VERSION, "examples": [{"owner": "app"}]}, "")
    reports.erase_owner("app", time.time() - 60)
    assert len(list(reports.list_reports())) == 1
    reports.erase_owner("app", time.time())
    assert list(reports.list_reports()) == []


async def test_passages_pinned_to_an_agents_conversation_are_erased(start_gateway):
    profile = {"tool_model": "general@lab", "agent_graphrag": True}
    gateway = await start_gateway(**support.create_settings(profiles={"coder": profile}))
    document = {"source": "port.md", "text": f"Quillon Harbour is guarded by {ERASED_TEXT}."}
    await gateway.http.post("/v1/memory", params={"user": ERASED_USER}, json=document)
    await support.wait_until_consumed(gateway)
    body = pipeline_config.build_chat_body(
        "Who guards Quillon Harbour?", "coder", user=ERASED_USER, tools=support.TOOLS
    )
    assert (await gateway.http.post("/v1/chat/completions", json=body)).is_success
    store = gateway.edge.services.store
    assert ERASED_TEXT in str(await store.get_many(await store.list_keys("memory:context:")))

    assert (await erase_user(gateway)).status_code == 200

    assert find_files(gateway.options.data_dir, ERASED_TEXT, ERASED_USER) == []


async def test_concurrent_erasure_deletes_its_job_results(start_gateway, monkeypatch):
    gateway = await start_gateway(**support.create_settings())
    for user, text in support.SECRETS.items():
        await gateway.http.post(
            "/v1/jobs?wait=30", json=pipeline_config.build_chat_body(text, "neither", user=user, id=user[0])
        )
    purge, erasure_tasks = gateway.edge.bus.purge, []

    async def purge_after_second_marker(*arguments):
        if not erasure_tasks:
            erasure_tasks.append(asyncio.create_task(erase_user(gateway, OTHER_USER)))
            await wait_until(lambda: len(gateway.edge.log.erasures.markers) == 2)
        return await purge(*arguments)

    monkeypatch.setattr(gateway.edge.bus, "purge", purge_after_second_marker)
    assert (await erase_user(gateway)).is_success and (await erasure_tasks[0]).is_success
    assert [(await gateway.http.get(f"/v1/jobs/{job_id}")).status_code for job_id in "ab"] == [404, 404]
    assert find_files(gateway.options.data_dir, ERASED_TEXT, OTHER_TEXT) == []


async def test_erasure_keeps_job_of_another_user_with_same_id(start_gateway):
    gateway = await start_gateway(**support.create_settings())
    jobs = {
        user: pipeline_config.build_chat_body(text, "neither", user=user, owner="admin", id="1")
        for user, text in support.SECRETS.items()
    }
    await gateway.http.post("/v1/jobs?wait=30", json=jobs[OTHER_USER])
    await gateway.edge.bus.publish([Record("request.received", json.dumps(jobs[ERASED_USER]).encode())])
    await wait_until(lambda: gateway.read_events("dead.letters"))
    await erase_user(gateway)
    assert OTHER_TEXT in (await gateway.http.get("/v1/jobs/1")).text
    assert find_files(gateway.options.data_dir, ERASED_TEXT) == []


async def test_erasure_deletes_a_quarantined_state_file(gateway):
    (gateway.options.data_dir / "state.db.corrupt-1-wal").write_text(ERASED_TEXT)
    await erase_user(gateway)
    assert find_files(gateway.options.data_dir, ERASED_TEXT) == []


async def test_empty_owner_or_user_erases_nothing(gateway):
    for query, name in (("user=", "user"), ("owner=&user=ann", "owner"), ("owner=*&user=ann", "user")):
        response = await gateway.http.delete(f"/v1/memory?everything=true&{query}")
        assert (response.status_code, response.json()["error"]["param"]) == (400, name)
    assert gateway.edge.log.erasures.markers == {}


async def test_erasure_of_queued_job_keeps_job_of_another_user_with_same_id(start_gateway, upstream):
    gateway = await start_gateway(**support.create_settings(job_concurrency=1))
    jobs = {
        user: pipeline_config.build_chat_body(text, "neither", user=user, owner="admin", id="1")
        for user, text in support.SECRETS.items()
    }
    await gateway.http.post("/v1/jobs?wait=30", json=jobs[OTHER_USER])
    release, request_count = threading.Event(), len(upstream.requests)
    upstream.script = lambda request: MockResponse("Done.", release_event=release)
    await gateway.http.post("/v1/jobs", json=pipeline_config.build_chat_body("Hold the only slot.", "general@lab"))
    await wait_until(lambda: len(upstream.requests) > request_count)
    await gateway.edge.bus.publish([Record("request.received", json.dumps(jobs[ERASED_USER]).encode())])
    erasure = asyncio.create_task(erase_user(gateway))
    await wait_until(lambda: gateway.edge.log.erasures.markers)
    release.set()
    await erasure
    await support.wait_until_consumed(gateway)
    assert OTHER_TEXT in (await gateway.http.get("/v1/jobs/1")).text
