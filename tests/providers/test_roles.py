import pytest

from moebus.config.providers import RoleSpec
from moebus.core.errors import MoebusError, SetupError
from tests.providers.support import configure_one_model
from tests.support import pipeline_config
from tests.support.running import wait_until
from tests.support.scripted import MockResponse

MODELS = [
    {"model": "small@lab", "tier": "light"},
    {"model": "middle@lab", "tags": ["plan", "json"]},
    {"model": "big@lab", "tier": "heavy", "tags": ["synthesis", "plan"]},
    {"model": "deep@lab", "tier": "reasoning"},
]


@pytest.fixture
def settings(upstream):
    return {"endpoints": {"lab": upstream.endpoint()}, "models": MODELS, "roles": {"coder": {"tier": "medium"}}}


def format_models(route):
    return " ".join(target.model for target in route.targets)


async def test_role_ranks_tags_before_tier_distance(start_harness, settings):
    registry = (await start_harness(settings)).registry
    assert {name: format_models(registry.resolve_role(name)) for name in registry.get_roles()} == {
        "planner": "middle small big deep",
        "generator": "big deep middle small",
        "learner": "big deep middle small",
        "judge": "deep big middle small",
        "rlm-executor": "small middle big deep",
        "rlm-sublm": "small middle big deep",
        "rlm-proposer": "big deep middle small",
        "coder": "middle big small deep",
    }


async def test_role_precedence_is_call_then_override_then_config(start_harness, settings):
    first, second = (await start_harness(settings)).registry, (await start_harness(settings)).registry
    await first.set_role("coder", RoleSpec(tier="reasoning"))
    await wait_until(lambda: format_models(second.resolve_route("role:coder")).startswith("deep"))
    assert format_models(second.resolve_role("coder", {"coder": RoleSpec(tier="light")})).startswith("small")
    assert format_models(second.resolve_route("role:coder:light+plan+synthesis")).startswith("big")
    for name in ("role:nobody", "role:coder:huge"):
        with pytest.raises(MoebusError) as raised:
            second.resolve_route(name)
        assert raised.value.info.status == 404


async def test_role_call_disables_reasoning_by_default(start_gateway, settings, upstream):
    gateway = await start_gateway(**settings)
    upstream.script = pipeline_config.build_script(
        deep=lambda request: MockResponse("down", status=500) if upstream.requests[1:] else "Hi"
    )
    for fields, model in (({}, "deep@lab"), ({"reasoning_effort": "high"}, "big@lab")):
        reply = await gateway.http.post(
            "/v1/chat/completions", json=pipeline_config.build_chat_body("Hi", "role:judge", **fields)
        )
        assert reply.headers["x-moebus-model"] == model
    assert [request.body["reasoning_effort"] for request in upstream.requests] == ["none", "high", "high"]


async def test_role_override_requires_admin_and_reset_restores_config(start_gateway, settings, monkeypatch):
    monkeypatch.setenv("MOEBUS_API_KEY", "a-made-up-admin-key")
    http = (await start_gateway(**settings)).http
    http.headers["x-api-key"] = "a-made-up-admin-key"
    user = {"x-api-key": (await http.post("/v1/keys", json={"owner": "ann"})).json()["secret"]}

    async def fetch_coder_role():
        role = (await http.get("/v1/roles", headers=user)).json()["roles"][-1]
        return role["name"], role["source"], role["models"][0]

    assert (await http.put("/v1/roles/coder", json={"tier": "light"}, headers=user)).status_code == 403
    assert (await http.put("/v1/roles/coder", json={"tier": "light"})).status_code == 200
    assert await fetch_coder_role() == ("coder", "live", "small@lab")
    assert (await http.delete("/v1/roles/coder", headers=user)).status_code == 403
    assert [(await http.delete("/v1/roles/coder")).status_code for _ in range(2)] == [200, 404]
    assert await fetch_coder_role() == ("coder", "config", "middle@lab")
    for name, body in (("coder", {"tier": "huge"}), ("coder", {"tags": ["x"] * 99}), ("coder", []), ("a:b", {})):
        assert (await http.put(f"/v1/roles/{name}", json=body)).status_code == 400


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"endpoints": {"lab": {"kind": "grok"}}}, "endpoints.lab.kind: use one of ollama"),
        ({"endpoints": {"lab": {"kind": "groq"}}}, "GROQ_API_KEY is not set"),
        ({"endpoints": {"lab": {"kind": "openai", "url": "http://lab/v1?key=x"}}}, "A key goes in `api_key_env`"),
        ({"models": [{"model": "m@lab"}] * 2}, "listed twice"),
        ({"aliases": {"all": ["m@typo"]}}, "aliases.all: Unknown model 'm@typo'"),
    ],
)
async def test_invalid_setting_error_names_path_and_fix(start_harness, upstream, change, message):
    with pytest.raises(SetupError, match=message):
        await start_harness(configure_one_model(upstream) | change)
