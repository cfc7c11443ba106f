"""Restrictions on prompt destinations, and redaction of API keys."""

import json
from urllib.parse import quote

import pytest

from moebus.config.providers import Endpoint
from moebus.core.caller import Caller
from moebus.providers.targets import make_provider, make_target
from tests.providers.support import KEY, configure_three_models
from tests.support import pipeline_config
from tests.support.running import create_http_client, run_command, wait_until, write_config
from tests.support.scripted import MockModelServer, MockResponse
from tests.support.scripted_dialects import encode_event

ADMIN_KEY = "a-made-up-admin-key"
STATUS_PAGES = "/v1/status", "/v1/providers", "/v1/routers", "/v1/embedders", "/v1/capabilities", "/v1/calls"
ECHO = f"Bad key {KEY}, or {quote(KEY, safe='')}"
ECHOES = {
    **{f"s{status}": MockResponse(ECHO, status=status) for status in (400, 429, 500, 401)},
    "page": MockResponse(status=502, raw=[f"<html>{ECHO}</html>".encode()]),
    "within": MockResponse(raw={"error": {"message": ECHO}}),
    "late": MockResponse(
        raw=[encode_event({"choices": [{"index": 0, "delta": {"content": "Hi"}}]}), encode_event({"error": ECHO})]
    ),
    "garbled": MockResponse(raw=[f"data: {{{ECHO}\n\n".encode()]),
    "answer": MockResponse(ECHO.partition(",")[0]),
}


@pytest.mark.parametrize(
    ("settings", "model", "local"),
    [
        ({"kind": "ollama"}, "m", True),
        ({"kind": "ollama"}, "gpt-oss:120b-cloud", False),
        ({"kind": "vllm", "url": "http://192.168.1.9:8000"}, "m", True),
        ({"kind": "openai", "url": "http://gpu.internal/v1"}, "m", True),
        ({"kind": "openai", "url": "https://models.example.com/v1"}, "m", False),
        ({"kind": "openai", "url": "https://models.example.com/v1", "local": True}, "m", True),
        ({"kind": "groq", "url": "http://127.0.0.1:9/v1"}, "m", False),
    ],
)
def test_model_locality_depends_on_kind_and_url(settings, model, local):
    assert make_target(model, make_provider("lab", Endpoint(**settings), {})).local == local


def test_vendor_key_is_sent_only_to_vendor_url():
    environment = {"OPENAI_API_KEY": KEY}
    assert make_provider("lab", Endpoint(kind="openai"), environment).key == KEY
    assert make_provider("lab", Endpoint(kind="openai", url="http://lab/v1"), environment).key is None


async def test_endpoint_is_restricted_to_its_owners(start_harness, upstream):
    harness = await start_harness(configure_three_models(upstream, owners=["bo"]) | {"models": [{"model": "a@one"}]})
    assert [(await harness.chat(caller=Caller(owner))).model for owner in ("bo", "ann")] == ["a@one", "b@two"]
    assert (await harness.expect_error("a@one")).code == "forbidden"
    assert harness.registry.list_names("ann") == ["all"]


@pytest.mark.parametrize("status", [429, 500])
async def test_error_quoting_request_is_hidden_from_next_caller(start_harness, upstream, status):
    upstream.script = pipeline_config.build_script(a=MockResponse("Cannot handle: bo's diary", status=status))
    harness = await start_harness(configure_three_models(upstream))
    assert "diary" in (await harness.chat(caller=Caller("bo"))).attempts[0].reason
    reason = (await harness.chat()).attempts[0].reason
    assert reason.startswith(f"backoff: HTTP {status}.") and "diary" not in reason


@pytest.fixture
def hosted_upstream():
    with MockModelServer(lambda request: "LARGE") as server:
        server.pages["/v1/embeddings"] = server.requests.append
        yield server


async def test_local_only_key_reaches_no_hosted_model(start_gateway, upstream, hosted_upstream, monkeypatch):
    monkeypatch.setenv("MOEBUS_API_KEY", ADMIN_KEY)
    template = pipeline_config.build_template(
        planner_model="planner@far", judge_model="judge@far", enable_graphrag=True
    )
    template["experts"]["science"]["models"].insert(0, {"model": "science", "endpoint": "far"})
    gateway = await start_gateway(
        endpoints={"far": hosted_upstream.endpoint(local=False), "lab": upstream.endpoint()},
        models=[{"model": "general@far"}, {"model": "general@lab"}],
        aliases={"both": ["general@far", "general@lab"], "ailing": ["broken@lab", "general@far"]},
        routers=["router@far"],
        embedders=[{"model": "vectors@far"}],
        templates={"pinned": template, "open": {"experts": {"general": {"models": []}}, "enable_graphrag": True}},
    )
    upstream.script = pipeline_config.build_script(broken=MockResponse("down", status=500))
    created = await gateway.http.post(
        "/v1/keys", json={"owner": "ann", "local_only": True}, headers={"x-api-key": ADMIN_KEY}
    )
    gateway.http.headers["x-api-key"] = created.json()["secret"]

    async def fetch_status(model):
        return (
            await gateway.http.post(
                "/v1/chat/completions", json=pipeline_config.build_chat_body(pipeline_config.TWO_PART_QUESTION, model)
            )
        ).status_code

    expected = {"both": 200, "general": 200, "role:judge": 200, "open": 200, "ailing": 503, "general@far": 403}
    assert {model: await fetch_status(model) for model in expected} == expected
    await fetch_status("pinned")
    routed = await gateway.http.post("/v1/chat", json={"prompt": "Hi", "auto_route": "decision"})
    assert (routed.json()["provider"], routed.json()["router_decision"]["fallback_used"]) == ("lab", True)
    assert (await gateway.http.post("/v1/embed", json={"text": "Hi"})).status_code in (403, 503)
    assert "far" not in (await gateway.http.get("/v1/roles")).text
    assert hosted_upstream.requests == []
    gateway.http.headers["x-api-key"] = ADMIN_KEY
    assert (await fetch_status("both"), len(hosted_upstream.requests)) == (200, 1)


async def test_key_echoed_by_upstream_is_redacted_everywhere(tmp_path, upstream, spawn_process):
    upstream.script = lambda request: ECHOES[request.model]
    upstream.pages["/v1/models"] = MockResponse(status=401, raw={"error": ECHO})
    endpoints = {name: upstream.endpoint(api_key_env="TEST_KEY") for name in ("lab", "streams", "team")}
    templates = {"team": {"experts": {"general": {"models": [{"model": "s500", "endpoint": "team"}]}}}}
    write_config(
        tmp_path,
        pipeline_config.build_config(
            upstream, endpoints=endpoints, models=[{"model": "s500@team"}], templates=templates, log_bodies=True
        ),
    )
    server = spawn_process("serve", "--port", "0", "--log-level", "debug", TEST_KEY=KEY).wait_until_ready()
    outputs = []
    async with create_http_client(server.url) as http:
        models = sorted(ECHOES, key=lambda name: name == "s401")  # a 401 opens the endpoint's circuit
        for model in [*(f"{name}@{endpoint}" for name in models for endpoint in ("lab", "streams")), "team"]:
            reply = await http.post(
                "/v1/chat/completions", json=pipeline_config.build_chat_body("Hi", model, stream="streams" in model)
            )
            outputs.append(reply.text + json.dumps(dict(reply.headers)))
        await wait_until(lambda: http.get(f"/v1/requests/{reply.headers['x-request-id']}"))
        for path in ("/v1/requests", "/v1/roles", "/v1/models", "/v1/overview", "/metrics", *STATUS_PAGES):
            outputs.append((await http.get(path)).raise_for_status().text)
    server.stop()
    result = run_command(tmp_path, "check", TEST_KEY=KEY)
    stored = [path.read_bytes().decode(errors="replace") for path in (tmp_path / "data").glob("*.db*")]
    assert {request.headers["authorization"] for request in upstream.requests} == {f"Bearer {KEY}"}
    for text in ("".join(outputs), "".join(stored), result.stdout):
        assert "[secret]" in text
    assert KEY[-18:] not in "".join([*outputs, *stored, server.output, result.stdout, result.stderr])
