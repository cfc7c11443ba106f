"""A template's reply reports the model that generated it and the request's cost."""

import pytest

from tests.dialects.clients import CLIENTS, build_minimal_body, parse_sse_events
from tests.support import pipeline_config
from tests.support.running import wait_until

CALL_COST = (10 * 1000 + 5 * 2000) / 1e6  # the mock server's usage at the prices in MODELS
MODELS = [{"model": f"{name}@lab", "price": {"input": 1000, "output": 2000}} for name in pipeline_config.REPLIES]


async def request_provenance(gateway, dialect, stream, model, question):
    body = build_minimal_body(dialect, model, question, stream=stream)
    response = (await gateway.http.post(CLIENTS[dialect].path, json=body)).raise_for_status()
    documents = parse_sse_events(response.content) if stream else [response.json()]
    bodies = [document.get("response", document) for document in documents if isinstance(document, dict)]
    return next(body["moebus"] for body in bodies if "moebus" in body)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("dialect", CLIENTS)
async def test_template_reply_has_model_and_cost(start_gateway, upstream, dialect, stream):
    gateway = await start_gateway(models=MODELS)
    judge_provenance = await request_provenance(gateway, dialect, stream, "team", pipeline_config.TWO_PART_QUESTION)
    assert (judge_provenance["model"], judge_provenance["cost"]) == ("judge@lab", pytest.approx(4 * CALL_COST))

    arguments = gateway, dialect, stream, "solo", "What is the capital of France?"
    expert_provenance = await request_provenance(*arguments)
    assert (expert_provenance["model"], expert_provenance["cost"]) == ("general@lab", pytest.approx(CALL_COST))

    async def request_cache_hit():
        provenance = await request_provenance(*arguments)
        return provenance["model"] != "general@lab" and provenance

    assert await wait_until(request_cache_hit, 15) == {"model": "cache", "attempts": [], "cost": 0}
