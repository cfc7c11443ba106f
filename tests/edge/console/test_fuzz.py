"""Schemathesis on every route. FUZZ_SEED, FUZZ_EXAMPLES and FUZZ_PHASES vary or extend the run."""

import asyncio
import json
import os
import subprocess
import sys

import pytest
from jsonschema import Draft202012Validator

from bus.protocols import Record
from edge.http.app import EDGE_ROUTES
from tests.agents.support import CHAT_PATH, build_agent_request
from tests.auth.keys import ADMIN_HEADERS, ADMIN_KEY, create_key_headers
from tests.edge.gateway.support import MockEmbeddingServer, build_completion_response
from tests.support import pipeline_config, running
from tests.support.running import wait_until

SEED = os.environ.get("FUZZ_SEED", "1")
EXAMPLES = os.environ.get("FUZZ_EXAMPLES", "8")
PHASES = os.environ.get("FUZZ_PHASES", "fuzzing")
TIMEOUT_S = 300 + 30 * int(EXAMPLES)
CONSUMABLE_COUNT = 12  # stop samples and dead letters, which a request can consume
CHECKS = "not_a_server_error,content_type_conformance,response_schema_conformance"


def respond_in_requested_format(request):
    """Follow `response_format`, because a 502 caused by invalid model output is not a gateway defect."""
    if response_format := request.body.get("response_format"):
        is_valid = Draft202012Validator(response_format.get("json_schema", {}).get("schema") or {}).is_valid
        return json.dumps(next(filter(is_valid, ({}, [], "", 0, True)), None))
    return pipeline_config.build_script()(request)


async def create_resources(gateway, directory):
    """Create a resource of each kind, and return their names."""
    http = gateway.http
    http.headers.update(ADMIN_HEADERS)

    async def list_ids(path, field="data"):
        return [str(item["id"]) for item in (await http.get(path)).json()[field]]

    await http.put("/v1/templates/mine", json=pipeline_config.build_template(enable_graphrag=True))
    await http.put("/v1/profiles/ours", json={"tool_model": "general@lab"})
    ann = await create_key_headers(gateway, "ann")
    await http.post(
        "/v1/jobs?wait=60", json=pipeline_config.build_chat_body(pipeline_config.TWO_PART_QUESTION, id="job")
    )
    for _ in range(CONSUMABLE_COUNT):
        await http.post(CHAT_PATH, json=build_agent_request(), headers={"authorization": f"Bearer {ann['x-api-key']}"})
        await gateway.edge.bus.publish([Record("plan.created", b"not an event")])
    await asyncio.to_thread(running.run_command, directory, "replay")
    models = ["general@lab", "role:planner"]
    by_path = {
        "/v1/templates": {"name": ["mine", "team"], "model": ["general"]},
        "/v1/profiles": {"name": ["ours"]},
        "/v1/roles": {"name": ["planner"]},
        "/v1/models": {"name": models},
        "/v1/embed": {"model": ["vectors", "vectors@lab"]},
        "/v1/messages": {"type": ["text", "image", "tool_use", "tool_result", "thinking", "document"]},
        "/v1/jobs": {"id": ["job"]},
        "/v1/requests": {"id": ["job"]},
        "/v1/keys": {"id": await list_ids("/v1/keys")},
        "/v1/patterns": {"id": await list_ids("/v1/patterns")},
        "/v1/endings": {"id": await wait_until(lambda: list_ids("/v1/endings"))},
        "/v1/dead-letters": {"id": await wait_until(lambda: list_ids("/v1/dead-letters", "dead_letters"))},
        "/v1/replays": {"id": await list_ids("/v1/replays")},
        "/schemas": {"name": ["job", "result"]},
        "/console": {"file": ["main.js"]},
    }
    global_names = {"model": [*models, "team", "mine", "ours"], "owner": ["", "admin"], "request_id": ["job"]}
    global_names |= dict.fromkeys(("judge_model", "planner_model", "tool_model"), ("general@lab",))
    global_names |= dict.fromkeys(("provider", "endpoint"), ("lab",)) | {
        "expert_template_id": ["team"],
        "profile": ["ours"],
    }
    return {"by_path": by_path, "anywhere": global_names}


async def test_openapi_describes_every_route_and_response(edge_only):
    document = (await edge_only.http.get("/openapi.json")).json()
    operations = {
        f"{m.upper()} {path}": item for path, methods in document["paths"].items() for m, item in methods.items()
    }
    described = [route for route in EDGE_ROUTES if route.response or route.media]
    assert set(operations) == {f"{route.method} {route.path.replace(':path', '')}" for route in described}
    assert len({item["operationId"] for item in operations.values() if item["summary"]}) == len(EDGE_ROUTES)


@pytest.mark.timeout(TIMEOUT_S + 120)
async def test_generated_requests_cause_no_5xx_or_schema_violation(start_gateway, upstream, tmp_path, monkeypatch):
    monkeypatch.setenv("MOEBUS_API_KEY", ADMIN_KEY)
    MockEmbeddingServer(upstream)
    upstream.script = respond_in_requested_format
    upstream.pages["/v1/completions"] = build_completion_response
    gateway = await start_gateway(embedders=[{"model": "vectors@lab"}])
    known_names = json.dumps(await create_resources(gateway, tmp_path))
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{gateway.url}/openapi.json", "--no-color"]
    command += ["--seed", SEED, "--max-examples", EXAMPLES, "--phases", PHASES, "--checks", CHECKS]
    command += ["--header", f"x-api-key: {ADMIN_KEY}", "--generation-with-security-parameters", "false"]
    command += ["--generation-database", "none", "--suppress-health-check", "all", "--no-shrink"]
    command += ["--request-timeout", "90", "--max-redirects", "0", "--continue-on-failure"]
    hooks = {"SCHEMATHESIS_HOOKS": "tests.edge.console.fuzz_hooks", "FUZZ_KNOWN": known_names, "FUZZ_SEED": SEED}
    run = await asyncio.to_thread(
        subprocess.run,
        command,
        env=running.build_clean_environment(**hooks),
        capture_output=True,
        text=True,
        timeout=TIMEOUT_S,
    )
    print(run.stdout, run.stderr)
    assert run.returncode == 0
    assert f"Tested: {len(EDGE_ROUTES) - 1}\n" in run.stdout  # schemathesis skips /openapi.json
