"""Stage definitions, the registry's routing, and the step executor that every path shares."""

import json
from contextlib import AsyncExitStack
from typing import Literal

import pytest
from prometheus_client import REGISTRY as METRICS
from structlog.contextvars import get_contextvars

from bus.events.decisions import Classification
from bus.events.requests import IN_FLIGHT, InFlightEvent
from stages.registry import REGISTRY
from stages.runtime.definition import Forward, StageDefinition, StageRegistry
from tests.support import pipeline_config, running
from tests.support.pipeline_config import REPLIES, build_chat_body
from tests.support.running import wait_until

DIRECT_MODEL = "general@lab"


async def test_inserting_a_stage_changes_no_other_stage(tmp_path, upstream, monkeypatch):
    log_contexts = []

    async def audit_request(event, context):
        log_contexts.append(get_contextvars())
        return Forward(event.get_decisions(Classification)[-1])

    async with AsyncExitStack() as stack:

        class AuditRequested(InFlightEvent):
            type: Literal["audit.requested"] = "audit.requested"

        stack.callback(IN_FLIGHT.pop, "audit.requested")
        first, *others = REGISTRY.stages.values()
        inserted = StageDefinition(name="audit", event_type=AuditRequested, handler=audit_request)
        registry = StageRegistry(first, inserted, *others, direct=REGISTRY.direct)
        monkeypatch.setattr("edge.app.node.REGISTRY", registry)
        for module in ("summary", "index"):
            monkeypatch.setattr(f"edge.http.request_index.{module}.TIMED_STAGES", registry.step_names)
        topics_file = tmp_path / "topics.yaml"
        topics_file.write_text(json.dumps({"topics": {"audit.requested": {}}}))
        config = pipeline_config.build_config(upstream, topics=str(topics_file))
        gateway = await stack.enter_async_context(running.run_gateway(tmp_path, config, registry.process_groups))

        response = await gateway.http.post("/v1/chat/completions", json=build_chat_body("Hi", "solo"))
        assert response.json()["choices"][0]["message"]["content"] == REPLIES["general"]
        await wait_until(lambda: gateway.read_events("judge.done"))
        await gateway.http.post("/v1/jobs", json=build_chat_body("Hi", DIRECT_MODEL), params={"wait": 30})

        async def list_both_results():
            results = await gateway.read_events("judge.done")
            return results if len(results) == 2 else None

        results = await wait_until(list_both_results)
        assert await gateway.edge.request_index.sync_with_log(timeout_s=30)
        query = "SELECT count(audit_ms) FROM requests"
        assert await gateway.edge.request_index.run_query(lambda database: database.execute(query).fetchone()[0]) == 1
    assert [[step["stage"] for step in result["trace"]] for result in results] == [
        ["classify", "audit", "plan", "expert", "judge"],
        ["classify", "expert"],
    ]
    assert log_contexts == [{"stage": "audit", "request_id": results[0]["id"]}]


@pytest.mark.parametrize(("model", "stage_name"), [(DIRECT_MODEL, "direct"), ("solo", "expert")])
async def test_each_step_is_measured_once(gateway, model, stage_name):
    def get_step_count():
        return METRICS.get_sample_value("moebus_stage_seconds_count", {"stage": stage_name}) or 0

    count_before = get_step_count()
    assert (await gateway.http.post("/v1/chat/completions", json=build_chat_body("Hi", model))).status_code == 200
    assert get_step_count() == count_before + 1


async def test_exception_on_direct_path_is_logged_internal_error(gateway, monkeypatch):
    async def raise_error(event, context):
        raise ZeroDivisionError("internal detail")

    monkeypatch.setitem(vars(REGISTRY.direct), "handler", raise_error)
    response = await gateway.http.post("/v1/chat/completions", json=build_chat_body("Hi", DIRECT_MODEL))
    assert response.status_code == 500
    assert "internal detail" not in response.text
    (result,) = await wait_until(lambda: gateway.read_events("direct.done"))
    assert result["error"]["code"] == "internal"
