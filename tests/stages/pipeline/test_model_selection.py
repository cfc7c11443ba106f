"""A template calls only the models that it names, or that the operator selected for the purpose."""

from dataclasses import replace

import pytest

from moebus.config.providers import ProviderSettings, RoleSpec
from moebus.config.template_models import TemplateModels
from moebus.core.caller import Caller
from moebus.providers.purposes import select_route
from moebus.providers.registry import ModelRegistry
from tests.stages.pipeline.support import IMAGE_PART, build_message
from tests.support import pipeline_config
from tests.support.pipeline_config import build_expert
from tests.support.running import wait_until
from tests.support.scripted import MockResponse

CALLER = Caller("app")
PRICES = {"expensive": 30, "standard": 3, "cheap": 1, "cheapest": 0.1}
TOOLS = [{"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}]


def list_models(**overrides):
    """The most expensive comes first, so it wins every tie in a role's ranking."""
    prices = {name: {"input": price, "output": price} for name, price in PRICES.items()}
    return [{"model": f"{name}@lab", "price": price, **overrides.get(name, {})} for name, price in prices.items()]


def select_models(purpose, template_models, caller=CALLER, **settings):
    endpoints = {"lab": {"kind": "vllm", "local": False}, "home": {"kind": "vllm"}}
    settings = ProviderSettings.model_validate({"endpoints": endpoints, "models": list_models()} | settings)
    return [
        target.model
        for target in select_route(ModelRegistry(settings, {}, None), purpose, template_models, caller).targets
    ]


TEMPLATE_MODELS = TemplateModels(["standard@lab", "cheap@lab"])


@pytest.mark.parametrize("purpose", ["learner", "judge", "verifier"])
def test_background_call_uses_only_the_cheapest_named_model(purpose):
    assert select_models(purpose, TEMPLATE_MODELS) == ["cheap"]


def test_document_uses_the_cheapest_listed_model():
    assert select_models("learner", TemplateModels()) == ["cheapest"]


def test_operator_tags_and_roles_take_precedence():
    tagged_models = list_models(expensive={"tags": ["extraction"]})
    assert select_models("learner", TEMPLATE_MODELS, models=tagged_models) == ["expensive"]
    assert select_models("verifier", TEMPLATE_MODELS, models=tagged_models) == ["cheap"]
    light_models = list_models(cheapest={"tier": "light"})
    assert select_models("learner", TEMPLATE_MODELS, models=light_models, roles={"learner": {"tier": "light"}}) == [
        "cheapest"
    ]
    assert select_models(
        "judge", replace(TEMPLATE_MODELS, roles={"judge": RoleSpec(tier="light")}), models=light_models
    ) == ["cheapest"]


def test_tier_orders_models_with_unknown_prices():
    models = [{"model": "large@lab", "tier": "heavy"}, {"model": "small@lab", "tier": "light"}]
    assert select_models("learner", TemplateModels(["large@lab", "small@lab"]), models=models) == ["small"]


def test_local_only_caller_gets_a_local_model():
    models = [
        *list_models(expensive={"tags": ["extraction"]}),
        {"model": "own@home", "price": {"input": 9, "output": 9}},
    ]
    template_models, caller = TemplateModels(["cheap@lab", "own@home"]), Caller("app", local_only=True)
    assert select_models("learner", template_models, caller, models=models) == ["own"]


def test_name_removed_from_the_configuration_is_skipped():
    assert select_models("learner", TemplateModels(["old@removed"])) == []


@pytest.fixture
async def cheap_pipeline(start_pipeline):
    experts = {"general": build_expert("cheap"), "science": build_expert("standard")}
    experts |= {"creative_writing": {}, "vision": {}, "long_context": {}}
    models = list_models(
        expensive={"tier": "heavy", "context_window": 1_000_000, "capabilities": {"vision": True}},
        standard={"context_window": 4000, "capabilities": {"vision": True}},
        cheap={"context_window": 4000, "capabilities": {"vision": False}},
        cheapest={"tier": "light"},
    )
    replies = {
        "cheap": lambda request: pipeline_config.REPLIES["planner"] if '"tasks"' in request.text else "An answer."
    }
    return await start_pipeline({"enable_graphrag": False, "experts": experts}, replies, models=models)


async def test_every_call_of_a_request_uses_a_named_model(cheap_pipeline):
    reply = await cheap_pipeline.send_chat(pipeline_config.TWO_PART_QUESTION)
    assert reply.plan["chosen_by"] == "planner"
    assert sorted(cheap_pipeline.models_called) == ["cheap", "cheap", "standard", "standard"]
    assert cheap_pipeline.models_called[-1] == "standard"

    await cheap_pipeline.send_chat(
        "### Task:\nGenerate a concise, 3-5 word title with an emoji summarizing the chat history."
    )
    assert cheap_pipeline.models_called == ["cheap"]

    await cheap_pipeline.send_chat([build_message("user", [{"type": "text", "text": "What is this?"}, IMAGE_PART])])
    assert cheap_pipeline.models_called == ["standard"]

    reply = await cheap_pipeline.send_chat("A long report follows here. " * 1500)
    assert not reply.error
    assert len(cheap_pipeline.models_called) > 2
    assert set(cheap_pipeline.models_called) <= {"cheap", "standard"}


async def test_outage_does_not_fail_over_to_unnamed_model(cheap_pipeline):
    cheap_pipeline.upstream.script = lambda request: MockResponse(status=500)
    assert (await cheap_pipeline.send_chat(pipeline_config.TWO_PART_QUESTION)).error
    assert set(cheap_pipeline.models_called) == {"cheap", "standard"}


async def test_key_limited_to_a_template_reaches_only_its_models_with_tools(start_gateway, upstream, monkeypatch):
    monkeypatch.setenv("MOEBUS_API_KEY", "admin-key-for-tests")
    gateway = await start_gateway(
        models=list_models(expensive={"tier": "heavy", "tags": ["synthesis", "tools"]}),
        templates={"budget": {"enable_graphrag": False, "experts": {"general": build_expert("cheap")}}},
        profiles={"coder": {"expert_template_id": "budget"}, "premium": {"tool_model": "expensive@lab"}},
    )
    admin = {"authorization": "Bearer admin-key-for-tests"}
    settings = {"owner": "app", "models": ["budget", "coder"], "profile": "coder"}
    secret = (await gateway.http.post("/v1/keys", json=settings, headers=admin)).json()["secret"]
    gateway.http.headers["authorization"] = f"Bearer {secret}"
    messages = [build_message("user", "Read it.")]
    chat_body = {"messages": messages, "tools": TOOLS}
    messages_body = {
        "messages": messages,
        "max_tokens": 99,
        "tools": [{"name": "read", "input_schema": {"type": "object"}}],
    }
    gateway_body = {"prompt": "Read it.", "tools": [{"name": "read"}]}
    responses_body = {"input": "Read it.", "tools": [{"type": "function", "name": "read"}]}

    for path, body, expected_status in [
        ("/v1/chat/completions", chat_body | {"model": "budget"}, 200),
        ("/v1/chat/completions", chat_body | {"model": "coder"}, 200),
        ("/v1/responses", responses_body | {"model": "budget"}, 200),
        ("/v1/messages", messages_body | {"model": "claude-opus-4-5"}, 200),
        ("/v1/jobs?wait=30", chat_body | {"model": "budget"}, 200),
        ("/v1/chat/completions", chat_body | {"model": "premium"}, 403),
        ("/v1/chat/completions", chat_body | {"model": "role:generator"}, 403),
        ("/v1/jobs", chat_body | {"model": "expensive@lab"}, 403),
        ("/v1/chat", gateway_body, 403),
        ("/v1/chat", gateway_body | {"provider": "lab"}, 403),
        ("/v1/chat", gateway_body | {"auto_route": "decision"}, 403),
    ]:
        upstream.requests.clear()
        response = await gateway.http.post(path, json=body)
        assert response.status_code == expected_status, (path, response.text)
        assert upstream.models_called == (["cheap"] if expected_status == 200 else []), path


async def test_background_calls_of_a_request_use_the_templates_model(start_gateway, upstream):
    templates = {"budget": {"experts": {"general": build_expert("cheap")}}}
    gateway = await start_gateway(models=list_models(expensive={"tier": "heavy"}), templates=templates)
    upstream.script = lambda request: "The capital of France is Paris, which lies on the river Seine."
    body = pipeline_config.build_chat_body("What is the capital of France?", "budget", user="ann")
    (await gateway.http.post("/v1/chat/completions", json=body)).raise_for_status()
    await wait_until(lambda: len(upstream.requests) > 1, 20)
    assert set(upstream.models_called) == {"cheap"}
