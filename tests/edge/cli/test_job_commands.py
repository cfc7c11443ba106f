"""`submit`, `status` and `dead-letters`, and a poison job that crashes its worker."""

import asyncio
import json
import threading
from contextlib import suppress

import httpx

from tests.support import pipeline_config
from tests.support.pipeline_config import REPLIES, build_chat_body
from tests.support.running import create_http_client, run_command, wait_until, write_config
from tests.support.scripted import MockResponse


def parse_results_by_line(text):
    results = [json.loads(line) for line in text.splitlines()]
    assert len({result["line"] for result in results}) == len(results)
    return {result["line"]: result for result in results}


def test_submit_accepts_both_line_formats_and_isolates_invalid_lines(tmp_path, upstream):
    write_config(tmp_path, pipeline_config.build_config(upstream))
    batch_line = {
        "custom_id": "one",
        "method": "POST",
        "url": "/v1/chat/completions",
        "body": build_chat_body("Hey", "solo"),
    }
    lines = [
        json.dumps(build_chat_body("Grüße", "solo", id="set/1"), ensure_ascii=False),
        "",
        json.dumps({"messages": [{"role": "user", "content": "No id, no model"}]}),
        json.dumps(batch_line),
        json.dumps(batch_line | {"custom_id": "two", "url": "/v1/embeddings"}),
        "{not json",
        json.dumps(build_chat_body("Hi", "nope")),
        json.dumps(build_chat_body("x" * 33 * 2**20)),
    ]
    (tmp_path / "jobs.jsonl").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    completed = run_command(tmp_path, "submit", "jobs.jsonl", "--model", "solo")
    results = parse_results_by_line(completed.stdout)
    assert (completed.returncode, completed.stderr.splitlines()[-1]) == (3, "3 answered, 4 failed")
    assert "Line 6: The job is not valid JSON, at character 2" in completed.stderr
    assert "No moebus process is running" in run_command(tmp_path, "status").stdout
    assert (results[1]["id"], results[1]["answer"], results[3]["answer"]) == ("set/1", *[REPLIES["general"]] * 2)
    assert (results[4]["custom_id"], results[4]["error"], results[4]["response"]["status_code"]) == ("one", None, 200)
    assert results[4]["response"]["body"]["choices"][0]["message"]["content"] == REPLIES["general"]
    assert (results[5]["custom_id"], results[5]["response"]["status_code"]) == ("two", 400)
    assert [results[line]["error"]["code"] for line in (6, 7, 8)] == ["invalid_request", "model_not_found", "too_large"]

    (tmp_path / "list.json").write_text(json.dumps([build_chat_body("Hi")], indent=2))
    assert "list.json is JSON, not JSONL" in run_command(tmp_path, "submit", "list.json").stderr

    (tmp_path / "notes.txt").write_text("Mine")
    rejected = run_command(tmp_path, "submit", "jobs.jsonl", "-o", "notes.txt")
    assert "not a result" in rejected.stderr and (tmp_path / "notes.txt").read_text() == "Mine"


async def test_submit_resumes_after_kill_without_duplicates(tmp_path, upstream, spawn_process):
    release = threading.Event()
    upstream.script = pipeline_config.build_script(
        general=lambda request: MockResponse("Done.", release_event=release if "slow" in request.text else None)
    )
    write_config(tmp_path, pipeline_config.build_config(upstream))
    jobs, output = tmp_path / "jobs.jsonl", tmp_path / "results.jsonl"
    jobs.write_text("".join(json.dumps(build_chat_body(question, "solo")) + "\n" for question in ["quick", "slow"] * 5))
    spawn_process("serve", "--port", "0").wait_until_ready()
    arguments = ("submit", str(jobs), "--no-cache", "--output", str(output))
    first = spawn_process(*arguments)
    await wait_until(lambda: len(upstream.foreground_models) == 10 and output.read_text().count("\n") == 5)
    first.stop(kill=True)
    with output.open("a") as file:
        file.write('{"line":2,"vers')

    status = await asyncio.to_thread(run_command, tmp_path, "status")
    assert status.returncode == 0 and status.stdout.splitlines()[4].split()[:3] == ["expert", "plan.created", "1"]
    release.set()
    assert (await asyncio.to_thread(run_command, tmp_path, *arguments)).returncode == 0
    assert {
        line: result["answer"] for line, result in parse_results_by_line(output.read_text()).items()
    } == dict.fromkeys(range(1, 11), "Done.")
    assert len(upstream.foreground_models) == 10

    jobs.write_text(json.dumps(build_chat_body("quick", "solo")) + "\n\n" + json.dumps(build_chat_body("slow", "solo")))
    before = {result["id"]: line for line, result in parse_results_by_line(output.read_text()).items()}
    assert (await asyncio.to_thread(run_command, tmp_path, *arguments)).returncode == 0
    moved = {before[result["id"]]: result["line"] for result in map(json.loads, output.read_text().splitlines())}
    assert moved == dict.fromkeys(range(1, 11)) | {1: 1, 2: 3}


async def test_poison_job_is_dead_lettered_and_other_jobs_succeed(tmp_path, upstream, spawn_process):
    accepted, servers = threading.Event(), []

    def respond(request):
        if "deadly" not in request.text:
            return MockResponse("Fine.", delay=0.5, release_event=accepted)
        if accepted.is_set():
            threading.Timer(0.2, servers[-1].stop, kwargs={"kill": True}).start()
        return MockResponse("Never sent.", release_event=threading.Event())

    async def fetch_statuses():
        if servers[-1].process.poll() is not None:
            servers.append(spawn_process("serve", "--port", "0"))
        with suppress(AssertionError, httpx.TransportError):  # the server was killed again
            async with create_http_client((await asyncio.to_thread(servers[-1].wait_until_ready)).url) as http:
                results = [(await http.get(f"/v1/jobs/{name}", params={"wait": 60})).json() for name in names]
                return [result["status"] for result in results]

    upstream.script = pipeline_config.build_script(general=respond)
    write_config(tmp_path, pipeline_config.build_config(upstream))
    servers.append(spawn_process("serve", "--port", "0").wait_until_ready())
    names = ["before", "deadly", "after"]
    async with create_http_client(servers[0].url) as http:
        for name in names:
            await http.post("/v1/jobs", json=build_chat_body(name, "solo", id=name))
    await wait_until(lambda: len(upstream.requests) == 3)
    servers[0].stop(kill=True)
    accepted.set()
    assert await wait_until(fetch_statuses, 150) == ["ok", "error", "ok"]

    listed = (await asyncio.to_thread(run_command, tmp_path, "dead-letters")).stdout.splitlines()
    assert listed[0].split()[-3:] == ["expert", "admin", "deadly"] and "died" in listed[1] and len(listed) == 2
    upstream.script = pipeline_config.build_script()
    redrive_result = await asyncio.to_thread(run_command, tmp_path, "dead-letters", "redrive", "--all")
    names = [redrive_result.stdout.split()[-1]]
    assert await fetch_statuses() == ["ok"]
