"""Every policy on every entry point. Each cell is a subtest, so that all cells share one gateway."""

import json
import secrets
from dataclasses import dataclass

import pytest

from bus.events.requests import MAX_REQUEST_BYTES
from stages.runtime.no_store import JOB_RESULT_TTL_S
from tests.auth.entry_points import (
    HTTP_ENTRY_POINTS,
    KAFKA_JOB,
    create_key,
    scan_data_directory,
    scan_long_lived_topics,
    scan_redis,
    send_request,
    wait_for_list_rows,
)
from tests.auth.keys import ADMIN_HEADERS
from tests.support import pipeline_config
from tests.support.running import RunningGateway, wait_until
from tests.support.scripted import MockModelServer, MockResponse

NO_STORE = {"Cache-Control": "no-store"}
# The first two occur only in no-store requests. The third is in stored requests, and shows that each scan works.
PROMPT_MARKER, ANSWER_MARKER, CONTROL_MARKER = "zqprompt", "zqanswer", "zqcontrol"
PRICE = {"input": 1000, "output": 1000}
CALL_COST = 0.015  # the mock server reports 15 tokens per call


def reply_with_markers(request):
    if PROMPT_MARKER not in request.text:
        return pipeline_config.build_script()(request)
    if request.model == "broken":
        return MockResponse(status=400, raw={"error": {"message": f"Cannot process: {request.text}"}})
    if request.model == "planner":
        tasks = [task | {"task": f"{task['task']} {PROMPT_MARKER}"} for task in pipeline_config.TWO_TASKS["tasks"]]
        return json.dumps({"tasks": tasks})
    if request.body.get("tools"):
        return MockResponse(calls=[("lookup", {"query": ANSWER_MARKER})])
    return MockResponse(f"The answer is {ANSWER_MARKER}.", reasoning=f"They said {PROMPT_MARKER}.", delay=0.03)


@dataclass
class MatrixCell:
    gateway: RunningGateway
    upstream: MockModelServer
    entry_point: str

    def select_model(self, template, model):
        """`/v1/chat` does not serve templates."""
        return model if self.entry_point == "gateway_chat" else template

    async def send(self, key, model, prompt=None, **options):
        """Return the response and the models that were called. The default prompt is unique, to miss the cache."""
        call_count = len(self.upstream.foreground_models)
        prompt = prompt or f"Name the capital of {secrets.token_hex(4)}."
        response = await send_request(self.gateway, self.entry_point, key, model, prompt, **options)
        return response, self.upstream.foreground_models[call_count:]


async def check_no_store(cell, key, headers):
    prompt = f"{pipeline_config.TWO_PART_QUESTION} {PROMPT_MARKER}"
    gold = {"expected": PROMPT_MARKER} if cell.entry_point.endswith("job") else {}
    model = cell.select_model("team", "general@lab")
    call_counts = {}
    for model_name, options, expected_status in (
        (model, gold, 200),
        (model, {"tool_description": PROMPT_MARKER}, 200),
        ("broken@lab", {}, 502 if cell.entry_point == "gateway_chat" else 400),
    ):
        response, models_called = await cell.send(key, model_name, prompt, headers=headers, **options)
        assert response.status == expected_status, response.text
        assert (ANSWER_MARKER if expected_status == 200 else "Cannot process") in response.text
        call_counts[response.request_id] = len(models_called) if expected_status == 200 else None
    rows = await wait_for_list_rows(cell.gateway, key, len(call_counts))
    assert {row["id"]: row["question"] for row in rows} == dict.fromkeys(call_counts, "")
    for row in rows:
        if (call_count := call_counts[row["id"]]) is not None:
            assert call_count and (row["calls"], row["cost"]) == (call_count, pytest.approx(CALL_COST * call_count))
    detail = await cell.gateway.http.get(f"/v1/requests/{next(iter(call_counts))}", headers=key.headers)
    assert detail.json()["redacted"] is True
    assert PROMPT_MARKER not in detail.text and ANSWER_MARKER not in detail.text


async def check_no_store_header(cell):
    await check_no_store(cell, await create_key(cell.gateway), NO_STORE)


async def check_store_bodies_false(cell):
    await check_no_store(cell, await create_key(cell.gateway, store_bodies=False), {})


async def check_stored_by_default(cell):
    key = await create_key(cell.gateway)
    await cell.send(key, cell.select_model("solo", "general@lab"), f"What is {CONTROL_MARKER}?")
    assert CONTROL_MARKER in (await wait_for_list_rows(cell.gateway, key, 1))[0]["question"]


async def check_model_list(cell):
    listed_model = cell.select_model("cheap", "general@lab")
    key = await create_key(cell.gateway, models=[listed_model])
    for options in ({}, {"tool_description": "Look up a fact"}):
        response, models_called = await cell.send(key, listed_model, **options)
        assert (response.status, set(models_called)) == (200, {"general"}), response.text
        for unlisted_model in ("premium@lab", cell.select_model("team", "judge@lab")):
            response, models_called = await cell.send(key, unlisted_model, **options)
            assert (response.status, models_called) == (403, []), response.text
    response, models_called = await cell.send(key, listed_model, fallbacks=["premium"])
    if cell.entry_point == "gateway_chat":  # forwards no unknown field
        assert models_called == ["general"] and not any(
            "fallbacks" in request.body for request in cell.upstream.requests
        )
    else:
        assert (response.status, models_called) == (403, []), response.text


async def check_local_only(cell):
    unrestricted_key = await create_key(cell.gateway)
    assert (await cell.send(unrestricted_key, "remote@cloud"))[1] == ["remote"]
    restrictions = [(await create_key(cell.gateway, local_only=True), {})]
    if cell.entry_point.endswith("job"):
        restrictions += [(unrestricted_key, {"local_only": True}), (restrictions[0][0], {"local_only": False})]
    if cell.entry_point == KAFKA_JOB:
        restrictions.append((unrestricted_key, {"headers": {"local_only": "true"}}))
    for key, options in restrictions:
        response, models_called = await cell.send(key, "remote@cloud", **options)
        assert (response.status, models_called) == (403, []), response.text
        response, models_called = await cell.send(key, cell.select_model("hosted-first", "general@lab"), **options)
        assert (response.status, models_called) == (200, ["general"]), response.text


async def check_budgets(cell):
    model = cell.select_model("solo", "general@lab")
    for budget in ({"tokens_per_day": 15}, {"usd_per_month": CALL_COST / 2}):
        key = await create_key(cell.gateway, **budget)
        response, models_called = await cell.send(key, model)
        assert (response.status, models_called) == (200, ["general"]), response.text
        response, models_called = await cell.send(key, model)
        assert (response.status, models_called) == (429, []), response.text
        assert "budget" in response.text


async def check_size_limit(cell):
    key = await create_key(cell.gateway)
    limit = 32 * 2**20 if cell.entry_point == "gateway_chat" else MAX_REQUEST_BYTES
    response, models_called = await cell.send(key, cell.select_model("solo", "general@lab"), "x" * limit)
    assert (response.status, models_called) == (413, []), response.text
    assert f"{limit // 2**20} MiB" in response.text


POLICY_CHECKS = (
    check_no_store_header,
    check_store_bodies_false,
    check_stored_by_default,
    check_model_list,
    check_local_only,
    check_budgets,
    check_size_limit,
)


async def run_matrix(start, upstream, subtests, entry_points, **settings):
    upstream.script = reply_with_markers
    templates = pipeline_config.build_config(upstream)["templates"]
    templates["cheap"] = {"experts": {"general": pipeline_config.build_expert("general")}, "enable_graphrag": False}
    hosted_first = [{"model": "remote", "endpoint": "cloud"}, {"model": "general", "endpoint": "lab"}]
    templates["hosted-first"] = pipeline_config.build_template(experts={"general": {"models": hosted_first}})
    names = ("general", "planner", "judge", "science", "creative_writing", "broken")
    gateway = await start(
        endpoints={"lab": upstream.endpoint(local=True), "cloud": upstream.endpoint(local=False)},
        models=[
            {"model": "premium@lab", "tier": "heavy", "price": PRICE},
            {"model": "remote@cloud"},
            *({"model": f"{name}@lab", "price": PRICE} for name in names),
        ],
        templates=templates,
        log_bodies=True,
        **settings,
    )
    for check_policy in POLICY_CHECKS:
        for entry_point in entry_points:
            with subtests.test(policy=check_policy.__name__, entry_point=entry_point):
                await check_policy(MatrixCell(gateway, upstream, entry_point))
    for path in ("/v1/requests.csv", "/v1/calls?limit=1000", "/v1/endings", "/v1/dead-letters", "/v1/status"):
        reply = await gateway.http.get(path, headers=ADMIN_HEADERS)
        assert reply.status_code == 200 and PROMPT_MARKER not in reply.text and ANSWER_MARKER not in reply.text, path
    assert "judge.done" in await scan_long_lived_topics(gateway, CONTROL_MARKER)
    for marker in (PROMPT_MARKER, ANSWER_MARKER):
        assert await scan_long_lived_topics(gateway, marker) == []
    return gateway


async def test_policies_on_the_embedded_bus(admin_key_env, start_gateway, upstream, subtests):
    gateway = await run_matrix(start_gateway, upstream, subtests, HTTP_ENTRY_POINTS)
    assert any(path.startswith("log.db") for path in scan_data_directory(gateway, CONTROL_MARKER))
    # Only results remain: for two keys, one error that quotes the prompt and two answers.
    for marker, result_count in ((PROMPT_MARKER, 2), (ANSWER_MARKER, 4)):
        assert [path.split("/")[0] for path in scan_data_directory(gateway, marker)] == ["no-store"] * result_count


async def test_policies_on_kafka(admin_key_env, start_gateway, upstream, subtests, cluster):
    gateway = await run_matrix(start_gateway, upstream, subtests, (*HTTP_ENTRY_POINTS, KAFKA_JOB), **cluster)
    await wait_until(lambda: scan_redis(cluster["redis"], CONTROL_MARKER))
    for marker, result_count in ((PROMPT_MARKER, 4), (ANSWER_MARKER, 8)):
        assert scan_data_directory(gateway, marker) == []
        ttls = scan_redis(cluster["redis"], marker)
        assert [key.split(":")[1] for key in ttls] == ["no-store-result"] * result_count
        assert all(0 < ttl <= JOB_RESULT_TTL_S for ttl in ttls.values())
