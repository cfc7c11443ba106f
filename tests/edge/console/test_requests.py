import csv
import io
import time

import pytest

from bus.events.decisions import ExpertResults, Task, TaskResult
from bus.protocols import Record
from moebus.core.errors import ErrorInfo
from tests.edge.console.outcomes import build_result_record, create_key_headers
from tests.support import pipeline_config, running
from tests.support.running import wait_until


async def fetch_indexed(gateway, route, headers=None, **query):
    """Return the response body once the request index is up to date."""

    async def fetch_if_complete():
        body = (await gateway.http.get(route, params=query, headers=headers)).json()
        return body["complete"] and body

    return await wait_until(fetch_if_complete)


async def fetch_ids(gateway, headers=None, **query):
    return [row["id"] for row in (await fetch_indexed(gateway, "/v1/requests", headers, **query))["data"]]


async def test_pipeline_and_direct_requests_are_listed_with_details(gateway):
    request_ids = []
    for model in ("team", "general@lab"):
        reply = await gateway.http.post(
            "/v1/chat/completions", json=pipeline_config.build_chat_body(pipeline_config.TWO_PART_QUESTION, model)
        )
        request_ids.insert(0, reply.headers["x-request-id"])

    async def are_both_listed():
        return await fetch_ids(gateway) == request_ids

    await wait_until(are_both_listed)
    direct, pipeline = (await fetch_indexed(gateway, "/v1/requests"))["data"]
    assert (direct["path"], direct["question"], direct["models"]) == ("direct", "", "general@lab")
    assert (pipeline["path"], pipeline["calls"], pipeline["input_tokens"]) == ("pipeline", 4, 40)
    detail = (await gateway.http.get(f"/v1/requests/{pipeline['id']}")).json()
    assert [step["stage"] for step in detail["trace"]] == ["classify", "plan", "expert", "judge"]
    assert (detail["answer"], detail["summary"]) == (pipeline_config.REPLIES["judge"], pipeline)


async def test_search_requires_all_terms_ignores_case_and_escapes_wildcards(edge_only):
    failure = ErrorInfo("upstream_failed", "No model answered.")
    await edge_only.edge.bus.publish(
        [
            build_result_record("a", "Wie groß ist ÖSTERREICH?"),
            build_result_record("b", "Is 100% of it blue?", answer="Mostly azure."),
            build_result_record("c", "Is it red?", answer=None, error=failure),
            build_result_record("d", "Is it blue?", cached=True),
        ]
    )
    assert await fetch_ids(edge_only, q="österreich GROSS") == ["a"]
    assert await fetch_ids(edge_only, q="blue azure") == await fetch_ids(edge_only, q="%") == ["b"]
    assert await fetch_ids(edge_only, q="' OR 1=1 --") == []
    assert await fetch_ids(edge_only, status="error") == await fetch_ids(edge_only, q="upstream_failed") == ["c"]
    assert await fetch_ids(edge_only, path="cache") == ["d"]


async def test_pagination_is_exact_despite_ties_duplicates_and_invalid_records(edge_only):
    now = time.time()
    records = [build_result_record(f"r{number}", at=now - number // 7) for number in range(600)]
    await edge_only.edge.bus.publish([*records, Record("judge.done", b"not ours"), *records[:9]])
    rows, query = [], {"limit": 100}
    while True:
        page = await fetch_indexed(edge_only, "/v1/requests", **query)
        rows += page["data"]
        if not page["next"]:
            break
        query["after"] = page["next"]
    assert sorted(row["id"] for row in rows) == sorted(f"r{number}" for number in range(600))
    assert rows == sorted(rows, key=lambda row: -row["received_at"])


async def test_requests_with_same_id_are_scoped_to_owner(edge_only):
    ann, bob = await create_key_headers(edge_only, "ann"), await create_key_headers(edge_only, "bob")
    await edge_only.edge.bus.publish(
        [
            build_result_record("job/1", "Ann's", owner="ann"),
            build_result_record("job/1", "Bob's", owner="bob"),
            build_result_record("2", owner="bob"),
        ]
    )
    assert len(await fetch_ids(edge_only)) == 3
    assert (
        await fetch_ids(edge_only, owner="ann")
        == await fetch_ids(edge_only, ann)
        == await fetch_ids(edge_only, ann, owner="bob")
        == ["job/1"]
    )
    for headers, owner, question in ((ann, "bob", "Ann's"), (bob, "", "Bob's"), (None, "ann", "Ann's")):
        detail = await edge_only.http.get("/v1/requests/job%2F1", headers=headers, params={"owner": owner})
        assert detail.json()["summary"]["question"] == question
    assert (await edge_only.http.get("/v1/requests/2?owner=bob", headers=ann)).status_code == 404
    assert "bob" not in (await edge_only.http.get("/v1/requests.csv?owner=bob", headers=ann)).text.lower()
    assert [
        owner["name"] for owner in (await fetch_indexed(edge_only, "/v1/overview", ann, owner="bob"))["owners"]
    ] == ["ann"]


async def test_csv_export_has_all_rows_and_escapes_formulas(edge_only):
    formulas = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "\r=1", "＝1"]
    plain = ['He said "a, b"\nand left', "Grüße; =1"]
    records = [build_result_record(f"={number}", text) for number, text in enumerate(formulas + plain)]
    await edge_only.edge.bus.publish(records + [build_result_record(f"r{number}") for number in range(1000)])
    text = (await edge_only.http.get("/v1/requests.csv")).content.decode("utf-8-sig")
    rows = {row["id"]: row["question"] for row in csv.DictReader(io.StringIO(text, newline=""))}
    assert len(rows) == 1010
    assert [rows[f"'={number}"] for number in range(10)] == [f"'{formula}" for formula in formulas] + plain


async def test_overview_aggregates_time_window(edge_only):
    task = Task("a", "general", "")
    not_escalated = TaskResult(task, confidence="high", saved=0.5)
    escalated = TaskResult(task, confidence="low", escalated=True, saved=-0.125)
    await edge_only.edge.bus.publish(
        [
            build_result_record("old", at=time.time() - 7200, cost=100.0),
            build_result_record("a", ms=100, cost=1.0, tokens=100, decision=ExpertResults([not_escalated, escalated])),
            build_result_record("b", ms=200, cost=3.0, tokens=300),
            build_result_record("hit", ms=10, cost=0.25, tokens=20, cached=True),
            build_result_record("failed", ms=900, cost=None, tokens=0, error=ErrorInfo("internal", "")),
        ]
    )
    overview = await fetch_indexed(edge_only, "/v1/overview", window_s=3600)
    spend = {"requests": 4, "errors": 1, "calls": 4, "tokens": 420, "usd": 4.25, "background_usd": 0, "unpriced": 1}
    assert overview["models"] == [{"name": "team", **spend}]
    assert overview["stages"]["expert"] == {"requests": 4, "per_minute": 4 / 60, "p50_ms": 100, "p95_ms": 900}
    assert overview["stages"]["judge"] == {"requests": 0, "per_minute": 0, "p50_ms": None, "p95_ms": None}
    assert overview["cache"] == {"hits": 1, "tokens": 180, "usd": 1.75}
    assert overview["escalation"] == {"kept": 1, "escalated": 1, "usd": 0.375}
    assert sum(bucket["requests"] for bucket in overview["series"][-2:]) == 4


async def test_every_stage_has_a_rate_and_a_latency(gateway):
    async def fetch_stages():
        by_stage = {row["stage"]: row for row in (await gateway.http.get("/v1/stages")).json()["stages"]}
        return by_stage["curate"]["per_minute"] == by_stage["expert"]["per_minute"] == 2 and by_stage

    for question in ("Why?", "How?"):
        await gateway.http.post("/v1/chat/completions", json=pipeline_config.build_chat_body(question, "solo"))
    by_stage = await wait_until(fetch_stages)
    assert 0 < by_stage["curate"]["p50_ms"] <= by_stage["curate"]["p95_ms"]
    assert (by_stage["jobs"]["per_minute"], by_stage["jobs"]["p50_ms"]) == (0, None)


@pytest.mark.parametrize(("same_log", "expected"), [(True, ["new", "old"]), (False, ["new"])])
async def test_index_survives_restart_and_resets_with_log(tmp_path, upstream, same_log, expected):
    async with running.run_gateway(tmp_path, pipeline_config.build_config(upstream), stages=()) as first:
        await first.edge.bus.publish([build_result_record("old")])
        assert await fetch_ids(first) == ["old"]
    for path in [] if same_log else tmp_path.glob("data/log.db*"):
        path.unlink()
    async with running.run_gateway(tmp_path, pipeline_config.build_config(upstream), stages=()) as second:
        await second.edge.bus.publish([build_result_record("new")])
        assert await fetch_ids(second) == expected


async def test_index_expires_with_log(edge_only):
    await edge_only.edge.bus.publish([build_result_record("a"), build_result_record("b")])
    assert await fetch_ids(edge_only) == ["b", "a"]
    await edge_only.edge.request_index.fetch_rows(
        "UPDATE requests SET logged_at = logged_at - 31 * 86400 WHERE id = 'a'"
    )
    assert await fetch_ids(edge_only) == ["b"]
