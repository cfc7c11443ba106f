"""Every reported cost equals the upstream's bill."""

import json

import pytest

from bus.protocols import BusUnavailableError
from stages.runtime.checkpoints import CheckpointStore
from tests.e2e.cost.support import (
    JSON_FORMAT,
    TOOLS,
    Bill,
    build_settings,
    fetch_csv_rows,
    fetch_indexed,
    read_metrics,
    sum_items,
    sum_summaries,
    wait_for_overview,
)
from tests.memory.support import HARBOUR_FACT, HARBOUR_QUESTION, PARAPHRASES, MemoryClient
from tests.replay.support import invoke_command, replay_command, run_replay
from tests.support import pipeline_config, running
from tests.support.running import wait_until
from tests.support.scripted import MockResponse

CHAT = "/v1/chat/completions"


@pytest.fixture
def start_admin(start_gateway, upstream):
    async def start_admin_client(**changes):
        gateway = await start_gateway(**build_settings(upstream, **changes))
        return MemoryClient(gateway, upstream).with_headers(x_api_key=gateway.edge.authenticator.local_token)

    return start_admin_client


async def send_template_requests(client):
    """Return the request count. Replay can rerun all of these requests."""
    first, paraphrase = PARAPHRASES[0]
    await client.send_chat(pipeline_config.TWO_PART_QUESTION, "team")
    await client.post(CHAT, pipeline_config.build_chat_body(HARBOUR_QUESTION, "both", stream=True))
    hits = [(await client.send_chat(question)).hit for question in (first, HARBOUR_QUESTION, paraphrase)]
    assert hits == [False, True, True]
    await client.request_json(
        "POST", "/v1/jobs", json=pipeline_config.build_chat_body("Where is Quillon Harbour?", "both", id="job-1")
    )
    await wait_for_job(client, "job-1")
    await client.wait_until_idle()
    return 6


async def wait_for_job(client, job_id):
    async def fetch_result():
        job = await client.request_json("GET", f"/v1/jobs/{job_id}")
        return job["status"] in ("ok", "error") and job

    return await wait_until(fetch_result)


async def send_direct_requests(client):
    """Return the request count."""
    requests = [
        (CHAT, pipeline_config.build_chat_body("Hello.", "general@lab")),
        (CHAT, pipeline_config.build_chat_body("Hello.", "general@lab", stream=True)),
        (CHAT, pipeline_config.build_chat_body("Read the file.", "general@lab", tools=TOOLS)),
        (CHAT, pipeline_config.build_chat_body("Reply in JSON.", "repairable@lab", response_format=JSON_FORMAT)),
        (CHAT, pipeline_config.build_chat_body("Reply in JSON.", "format", response_format=JSON_FORMAT)),
        (CHAT, pipeline_config.build_chat_body("Hello.", "outage")),
        (CHAT, pipeline_config.build_chat_body("Hello.", "unpriced@other")),
        ("/v1/messages", pipeline_config.build_chat_body("Hello.", "general@lab", max_tokens=50)),
        ("/v1/completions", {"model": "general@lab", "prompt": "def main():"}),
        ("/v1/embeddings", {"model": "embedder", "input": [f"Text {index}" for index in range(150)]}),
        ("/v1/chat", {"prompt": "Hello.", "auto_route": "decision", "model": "general@lab"}),
    ]
    for path, body in requests:
        response = await client.send("POST", path, json=body)
        assert response.is_success, response.text
    rejected = await client.send(
        "POST", CHAT, json=pipeline_config.build_chat_body("JSON.", "malformed@other", response_format=JSON_FORMAT)
    )
    assert rejected.status_code == 502
    return len(requests) + 1


async def check_mixed_traffic(admin, upstream, tmp_path):
    bill, metrics_before = Bill(upstream, general=HARBOUR_FACT), read_metrics()
    await admin.gateway.edge.services.embedder.embed_query("Load the model.")
    await admin.request_json("PUT", "/v1/endings/classifier", json={"model": "endings@lab"})
    clients = {owner: (await admin.with_new_key(owner)).as_user("alice") for owner in ("chat", "direct", "documents")}

    request_count = await send_template_requests(clients["chat"])
    items = {"chat": list(bill.items)}
    request_count += await send_direct_requests(clients["direct"])
    await wait_until(lambda: bill.count_calls("endings"))
    items["direct"] = bill.items[len(items["chat"]) :]
    request_items = list(bill.items)
    await clients["documents"].ingest_document("people.md", "Ilse Brandt was born in Tromso.")
    items["documents"] = bill.items[len(request_items) :]
    assert "learner" in {item.model for item in items["chat"]} & {item.model for item in items["documents"]}
    assert bill.count_calls("verifier") > 11  # the probe, and the paraphrase
    assert [bill.count_calls(model) for model in ("malformed", "repairable", "embedder")] == [4, 4, 2]
    assert "router" in {item.model for item in items["direct"]}

    overview = await wait_for_overview(admin, bill, request_count)
    assert (overview["total"]["tokens"], overview["total"]["usd"]) == sum_items(bill.items)
    assert (overview["unattributed"]["tokens"], overview["unattributed"]["usd"]) == sum_items(items["documents"])
    assert sum(bucket["usd"] for bucket in overview["series"]) == sum_items(bill.items)[1]
    expected_by_owner = {owner: sum_items(owner_items) for owner, owner_items in items.items()}
    assert {row["name"]: (row["tokens"], row["usd"]) for row in overview["owners"]} == expected_by_owner

    usages = {key["owner"]: key["usage"]["day"] for key in (await admin.request_json("GET", "/v1/keys"))["data"]}
    assert {owner: (usage["tokens"], usage["usd"]) for owner, usage in usages.items()} == expected_by_owner

    rows = (await fetch_indexed(admin, "/v1/requests"))["data"]
    assert sum_summaries(rows) == sum_summaries(await fetch_csv_rows(admin)) == sum_items(request_items)
    assert [row["unpriced_models"] for row in rows if row["cost"] is None] == ["unpriced@other"]
    for row in rows:
        detail = await admin.request_json("GET", f"/v1/requests/{row['id']}")
        assert detail["summary"] == pytest.approx(row)
        assert (detail["cost"], detail["usage"]["input_tokens"]) == pytest.approx((row["cost"], row["input_tokens"]))

    metrics = read_metrics()
    metrics.subtract(metrics_before)
    for endpoint in ("lab", "other"):
        endpoint_items = [item for item in bill.items if item.endpoint == endpoint]
        assert (metrics["tokens", endpoint], metrics["usd", endpoint]) == sum_items(endpoint_items)

    options, export = admin.gateway.options, tmp_path / "export.jsonl"
    await invoke_command(replay_command, options, "--owner", "chat", "--export", export)
    for selection in (["--owner", "chat"], ["--file", export]):
        report = await run_replay(options, "--offline", *selection)
        for totals in (report["baseline"], report["candidate"]):
            assert (totals["input_tokens"] + totals["output_tokens"], totals["cost"]) == sum_items(items["chat"])
            assert totals["background_cost"] == pytest.approx(sum(r["background_cost"] for r in rows if r["template"]))

    usage_records = json.dumps(await admin.gateway.read_events("usage"))
    assert "learner@lab" in usage_records
    assert [word for word in ("Quillon", "Voss", "Peru", "Brandt", "people.md") if word in usage_records] == []


SEMANTIC_CACHE = {"semantic": True, "verifier": "verifier@lab", "verifier_timeout_s": 30}


async def test_reported_costs_equal_bill_when_embedded(start_admin, upstream, tmp_path):
    await check_mixed_traffic(await start_admin(cache=SEMANTIC_CACHE), upstream, tmp_path)


async def test_reported_costs_equal_bill_on_kafka_and_valkey(
    cluster, chroma_server, neo4j_server, start_admin, upstream, tmp_path
):
    admin = await start_admin(cache=SEMANTIC_CACHE, chroma=chroma_server.address, neo4j=neo4j_server.address, **cluster)
    await check_mixed_traffic(admin, upstream, tmp_path)


async def test_retried_job_counts_each_call_once(start_admin, upstream, tuning):
    tuning.update(job_retry_initial_delay_s=0.01, job_retry_max_delay_s=0.01)
    bill = Bill(upstream, judge=pipeline_config.respond_in_sequence("Not JSON.", "Still not JSON.", '{"ok": true}'))
    admin = await start_admin()
    job = pipeline_config.build_chat_body(
        pipeline_config.TWO_PART_QUESTION, "team", id="job-1", response_format=JSON_FORMAT
    )
    await admin.request_json("POST", "/v1/jobs", json=job)
    result = await wait_for_job(admin, "job-1")
    assert (result["status"], bill.count_calls("judge")) == ("ok", 3)
    assert result["cost"] == sum_items([item for item in bill.items if item.model != "learner"])[1]
    await admin.wait_until_idle()
    total = (await wait_for_overview(admin, bill, 1))["total"]
    assert (total["tokens"], total["usd"]) == sum_items(bill.items)


async def test_usage_is_counted_when_the_repair_request_loses_its_connection(start_admin, upstream):
    bill = Bill(
        upstream,
        repairable=pipeline_config.respond_in_sequence("Not JSON.", MockResponse(status=500, disconnect_after=0)),
    )
    admin = await start_admin()
    response = await admin.send(
        "POST", CHAT, json=pipeline_config.build_chat_body("JSON.", "repairable@lab", response_format=JSON_FORMAT)
    )
    assert (response.is_success, len(bill.items)) == (False, 1)
    total = (await wait_for_overview(admin, bill, 1))["total"]
    assert (total["tokens"], total["usd"]) == sum_items(bill.items)


async def test_cancelled_call_has_same_estimate_in_all_reports(start_admin, upstream):
    Bill(upstream, general=MockResponse("A long answer.", delay=60))
    admin, metrics_before = await start_admin(), read_metrics()
    client = await admin.with_new_key("jobs")
    await client.request_json("POST", "/v1/jobs", json=pipeline_config.build_chat_body("Why?", "neither", id="job-1"))
    await wait_until(lambda: upstream.requests)
    await client.request_json("DELETE", "/v1/jobs/job-1")

    async def fetch_rows():
        return (await fetch_indexed(admin, "/v1/requests"))["data"]

    (row,) = await wait_until(fetch_rows)
    key_usd = (await admin.request_json("GET", "/v1/keys"))["data"][0]["usage"]["day"]["usd"]
    metrics_usd = read_metrics()["usd", "lab"] - metrics_before["usd", "lab"]
    assert (row["error"], row["cost"] > 0) == ("cancelled", True)
    assert [key_usd, metrics_usd] == pytest.approx([row["cost"]] * 2)


@pytest.mark.parametrize("is_journaled", [True, False])
async def test_redelivery_counts_reused_call_once_and_repeated_call_twice(
    start_admin, upstream, tuning, monkeypatch, is_journaled
):
    bill, commit_step, failed_keys = Bill(upstream), CheckpointStore.commit_step, []

    async def fail_once_after_the_call(checkpoints, event, proposed):
        if failed_keys or not bill.count_calls("general"):
            return await commit_step(checkpoints, event, proposed)
        failed_keys.append(event.key)
        if is_journaled:
            await wait_until(
                lambda: checkpoints.has_entry(f"call:{checkpoints.step_index}:{proposed.trace[-1].calls[-1].id}")
            )
        raise BusUnavailableError("The step was not stored.")

    tuning["checkpoint_call_delay_s"] = 0 if is_journaled else 600
    monkeypatch.setattr(CheckpointStore, "commit_step", fail_once_after_the_call)
    admin = await start_admin()
    await admin.send_chat("Why?", "neither")
    assert (len(failed_keys), bill.count_calls("general")) == (1, 1 if is_journaled else 2)
    await wait_for_overview(admin, bill, 1)
    assert sum_summaries((await fetch_indexed(admin, "/v1/requests"))["data"]) == sum_items(bill.items)


async def test_oversized_result_keeps_its_calls(start_admin, upstream, tmp_path):
    bill, topics = Bill(upstream), tmp_path / "topics.yaml"
    topics.write_text("topics: {judge.done: {max_message_bytes: 10000}}")
    admin = await start_admin(topics=str(topics))
    await admin.send_chat("Why? " * 3000, "neither")
    await wait_for_overview(admin, bill, 1)
    (row,) = (await fetch_indexed(admin, "/v1/requests"))["data"]
    assert (row["question"], row["calls"], row["background_cost"]) == ("", len(bill.items), 0)
    assert sum_summaries([row]) == sum_items(bill.items)


async def check_interrupted_calls_are_logged(upstream, tmp_path, **changes):
    stalled = MockResponse("Late.", delay=60)
    Bill(upstream, learner=stalled, endings=stalled)
    config = pipeline_config.build_config(upstream, **build_settings(upstream, **changes))
    async with running.run_gateway(tmp_path, config) as gateway:
        admin = MemoryClient(gateway, upstream)
        await admin.request_json(
            "POST", "/v1/memory", json={"source": "people.md", "text": "Ilse Brandt was born in Tromso."}
        )
        await wait_until(lambda: "learner" in upstream.models_called)
        await admin.request_json("PUT", "/v1/endings/classifier", json={"model": "endings@lab"})
        await admin.request_json(
            "POST", CHAT, json=pipeline_config.build_chat_body("Read the file.", "general@lab", tools=TOOLS)
        )
        await wait_until(lambda: "endings" in upstream.models_called)
    async with running.run_gateway(tmp_path, config, stages=()) as gateway:
        charges = [charge for record in await gateway.read_events("usage") for charge in record["call"]["charges"]]
    assert sorted(charge["model"] for charge in charges if charge["cost"] > 0) == ["endings@lab", "learner@lab"]


async def test_graceful_stop_logs_calls_that_it_interrupts(upstream, tmp_path):
    await check_interrupted_calls_are_logged(upstream, tmp_path)


async def test_graceful_stop_logs_calls_that_it_interrupts_on_kafka(cluster, upstream, tmp_path):
    await check_interrupted_calls_are_logged(upstream, tmp_path, **cluster)
