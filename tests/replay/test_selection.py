"""Request selection, export to a file, and counting of unreadable records."""

import json
import time

import click
import pytest

from bus.protocols import Record
from edge.cli.commands.load import generate_load
from edge.cli.commands.replay import replay_requests as replay_command
from moebus.core.errors import SetupError
from tests.replay.support import build_questions, count_logged, invoke_command, run_replay, send_requests
from tests.support import pipeline_config
from tests.support.running import wait_until
from tests.support.scripted import MockResponse


async def export_events(gateway, path, *arguments):
    await invoke_command(replay_command, gateway.options, "--export", path, *arguments)
    return [json.loads(line) for line in path.read_text().splitlines()]


async def test_traffic_is_selected_by_time_offset_id_template_owner_and_sample(start_gateway, bus, tmp_path):
    gateway, path = await start_gateway(**bus), tmp_path / "out.jsonl"
    await send_requests(gateway, build_questions(4))
    midpoint = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(now := time.time())) + f"{now % 1:.6f}Z"[1:]
    later_ids = [
        response.headers["x-request-id"] for response in await send_requests(gateway, build_questions(36, "solo"))
    ]

    async def export_ids(*arguments):
        return {event["id"] for event in await export_events(gateway, path, *arguments)}

    all_ids = await export_ids("--since", "1h")
    assert len(all_ids) == 40
    assert await export_ids("--since", midpoint) == await export_ids("--only-template", "solo") == set(later_ids)
    assert await export_ids("--until", midpoint) == all_ids - set(later_ids)
    assert await export_ids("--id", later_ids[0], "--id", later_ids[1]) == set(later_ids[:2])
    assert len(await export_ids("--limit", 7)) == 7
    assert await export_ids("--sample", 0.4) < await export_ids("--sample", 0.9) <= all_ids
    record = [record async for record in gateway.edge.log.read("judge.done")][-1]
    assert await export_ids("--offset", f"judge.done:{record.partition}:{record.offset}") == {
        json.loads(record.value)["id"]
    }
    assert await export_ids("--owner", json.loads(record.value)["owner"]) == all_ids
    with pytest.raises(click.ClickException, match="No request is selected"):
        await export_ids("--owner", "somebody else")
    assert len(path.read_text().splitlines()) == 40


async def test_file_with_bom_and_crlf_replays_and_reports_invalid_lines(gateway, upstream, tmp_path):
    await send_requests(gateway, build_questions(3))
    events = await export_events(gateway, path := tmp_path / "traffic.jsonl")
    lines = [json.dumps(event).encode() for event in events]
    invalid_lines = [lines[0][:-40], json.dumps(events[0] | {"version": 7}).encode(), b"\xff\xfe", b"[]", b"", lines[0]]
    path.write_bytes(b"\xef\xbb\xbf" + b"\r\n".join([lines[0], *invalid_lines, *lines[1:]]))
    report = await run_replay(gateway.options, "--file", path, "--offline", "--fail-if", "changed > 0", code=3)
    assert (report["requests"]["compared"], report["requests"]["changed"], report["calls"]["missed"]) == (3, 0, 0)
    assert report["skipped"] == {"damaged": 3, "unknown_version": 1, "duplicate": 1}
    assert [note.split(": ")[0] for note in report["notes"]] == [f"{path}:{line}" for line in (2, 3, 4, 5)]
    assert "version 7" in report["notes"][1]


async def test_unreplayable_records_are_counted_as_skipped(start_gateway, tmp_path):
    gateway = await start_gateway()
    await send_requests(gateway, [*build_questions(1), *build_questions(2, "general@lab")])
    await gateway.edge.bus.publish([Record("direct.done", b"{"), Record("request.received", b"{")])

    async def is_fully_logged():
        return await count_logged(gateway) == 5

    await wait_until(is_fully_logged)
    report = await run_replay(gateway.options, "--results", results := tmp_path / "results.jsonl")
    assert report["skipped"] == {"no_body": 2, "bad_job": 1, "damaged": 1}
    with pytest.raises(click.ClickException, match="no request nope"):
        await run_replay(gateway.options, "--id", "nope", "--results", results)
    assert json.loads(results.read_text())["verdict"] == "same"


async def test_a_range_that_retention_removed_is_reported(gateway):
    await send_requests(gateway, build_questions(3))
    database = gateway.edge.log.unfiltered.database
    database.execute("UPDATE records SET timestamp = 1000 WHERE topic = 'judge.done'")
    await wait_until(lambda: not database.execute("SELECT 1 FROM records WHERE topic = 'judge.done'").fetchall())
    await send_requests(gateway, build_questions(2, "solo"))
    for arguments in (["--since", "90d"], ["--offset", "0-"]):
        report = await run_replay(gateway.options, *arguments)
        assert (report["requests"]["compared"], report["skipped"]) == (2, {"removed": 1})
        assert "retention has removed" in report["notes"][0]


async def test_a_range_that_kafka_removed_is_reported(start_gateway, cluster):
    from aiokafka import TopicPartition
    from aiokafka.admin import AIOKafkaAdminClient, RecordsToDelete

    gateway = await start_gateway(**cluster)
    await send_requests(gateway, build_questions(3))
    first_record = [record async for record in gateway.edge.log.read("judge.done")][0]  # noqa: RUF015
    admin = AIOKafkaAdminClient(bootstrap_servers=cluster["kafka"])
    await admin.start()
    await admin.delete_records(
        {TopicPartition("judge.done", first_record.partition): RecordsToDelete(first_record.offset + 1)}
    )
    await admin.close()
    for arguments in (["--since", "1d"], ["--offset", "0-"]):
        report = await run_replay(gateway.options, *arguments)
        assert (report["requests"]["compared"], report["skipped"]) == (2, {"removed": 1})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--since", "yesterday"], "not a time"),
        (["--since", "1h", "--until", "2h"], "earlier"),
        (["--offset", "9-3"], "not a range"),
        (["--sample", "nan"], "not a number"),
        (["--from-stage", "curate"], "moebus rebuild"),
        (["--offline", "--live"], "cannot go with --live"),
        (["--template", "taem"], "one of team, solo"),
        (["--file", "none.jsonl"], "none.jsonl: No such file"),
        (["--file", "a.jsonl", "--results", "./a.jsonl"], "Name another file"),
        (["--fail-if", "changd > 1"], "Unknown metric 'changd'"),
        (["--export", "a.jsonl", "--template", "team"], "cannot go with --template"),
        (["--report", "no/directory/report.html"], "no directory"),
    ],
)
async def test_invalid_option_is_rejected_with_cause(gateway, arguments, message):
    with pytest.raises((click.ClickException, SetupError), match=message):
        await run_replay(gateway.options, *arguments)


async def test_load_sends_in_arrival_order_at_requested_speed(start_gateway, upstream, tmp_path):
    gateway = await start_gateway(log_bodies=True)
    await send_requests(
        gateway, [*build_questions(2, "solo", stream=True), *build_questions(4, "general@lab", temperature=0.5)[2:]]
    )
    events = await export_events(gateway, path := tmp_path / "traffic.jsonl")
    for event in events:  # arrival order is the reverse of the numbering, at 10 s intervals
        event["request"]["received_at"] = 1000 - 10 * int(json.dumps(event["request"]["chat"]).split("Number ")[1][0])
    path.write_text("\n".join(map(json.dumps, events)))
    upstream.requests.clear()
    arguments = ["--file", path, "--url", gateway.url, "--no-cache", "--json"]
    result = json.loads(
        (await invoke_command(generate_load, gateway.options, *arguments, "--speed", 100, "--concurrency", 1)).output
    )
    assert [request.text.split("Number ")[1][0] for request in upstream.requests] == list("3210")
    assert upstream.requests[0].body["temperature"] == 0.5
    assert (result["outcomes"], result["recorded_seconds"]) == ({"ok": 4}, 30)
    assert result["seconds"] > 0.29 and result["latency"]["first_token"]["count"] == 2

    upstream.script = pipeline_config.build_script(general=MockResponse("One two three.", disconnect_after=2))
    command_result = await invoke_command(generate_load, gateway.options, *arguments, "--flat-out")
    assert (command_result.code, json.loads(command_result.output)["failed"]) == (3, 4)


async def test_load_enforces_local_only_and_skips_no_store_requests(start_gateway, tmp_path, monkeypatch):
    gateway = await start_gateway()
    await send_requests(gateway, build_questions(3, "solo"))
    local_event, no_store_event, _ = events = await export_events(gateway, path := tmp_path / "traffic.jsonl")
    local_event["request"]["caller"]["local_only"], no_store_event["request"]["remember"] = True, False
    path.write_text("\n".join(map(json.dumps, events)))
    arguments = ["--file", path, "--url", gateway.url, "--flat-out", "--json"]
    result = json.loads((await invoke_command(generate_load, gateway.options, *arguments)).output)
    assert (result["outcomes"], result["skipped"]) == ({"ok": 1}, {"local_only": 1, "no_store": 1})

    key = await gateway.http.post("/v1/keys", json={"owner": "ada", "local_only": True})
    monkeypatch.setenv("LOAD_KEY", key.json()["secret"])
    result = json.loads(
        (await invoke_command(generate_load, gateway.options, *arguments, "--key-env", "LOAD_KEY")).output
    )
    assert (result["sent"], result["skipped"]) == (2, {"no_store": 1})
