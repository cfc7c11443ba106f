"""Model selection for agent requests, and the effect of profile settings."""

import pytest
import yaml

from tests.agents.support import CHAT_PATH, build_agent_request
from tests.dialects.clients import build_endpoints, build_minimal_body
from tests.edge.console.outcomes import create_key_headers
from tests.support import pipeline_config, running
from tests.support.pipeline_config import build_chat_body, build_expert, respond_in_sequence
from tests.support.running import ROOT
from tests.support.scripted import MockResponse

PREFIX = "You are careful."
CODER_PROFILE = {"tool_model": "coder", "tool_endpoint": "lab", "expert_template_id": "solo"}
PROFILES = {
    "plain": CODER_PROFILE,
    "native": CODER_PROFILE | {"moe_mode": "native"},
    "bare": {"expert_template_id": "staffed"},
    "deep": CODER_PROFILE
    | {
        "moe_mode": "moe_orchestrated",
        "tool_max_tokens": 500,
        "reasoning_max_tokens": 900,
        "tool_choice": "required",
        "stream_think": False,
        "system_prompt_prefix": PREFIX,
    },
    "claude": {"tool_model": "m@messages", "system_prompt_prefix": PREFIX, "stream_think": False},
}
TOOL_CALL_RESPONSE = MockResponse("On it.", "A thought.", calls=[("read", {"path": "a"})])


@pytest.fixture
async def gateway(start_gateway, upstream):
    agent = build_expert("agent", system_prompt="Use your tools.")
    agent_template = pipeline_config.build_template(experts={"general": build_expert("general"), "tool_agent": agent})
    templates = pipeline_config.build_config(upstream)["templates"] | {"staffed": agent_template}
    models = [{"model": "general@lab"}, {"model": "big@lab"}]
    settings = {"templates": templates, "profiles": PROFILES, "models": models, "aliases": {"any": ["big@lab"]}}
    return await start_gateway(endpoints=build_endpoints(upstream), default_template="solo", **settings)


async def get_called_models(gateway, upstream, body, path=CHAT_PATH, headers=None):
    upstream.requests = []
    response = await gateway.http.post(path, json=body, headers=headers)
    return upstream.models_called if response.status_code == 200 else response.status_code


async def test_request_with_tools_bypasses_pipeline(gateway, upstream, open_conversation):
    conversation = open_conversation(gateway)
    for name, model in {"plain": "coder", "bare": "agent", "staffed": "agent", "team": "judge", "any": "big"}.items():
        upstream.script, upstream.requests, conversation.history = (
            respond_in_sequence(TOOL_CALL_RESPONSE, "It is fixed."),
            [],
            [],
        )
        conversation.add_user_message(pipeline_config.TWO_PART_QUESTION)
        assert (await conversation.request_reply(name, ["read"])).reasoning == "A thought."
        conversation.add_tool_results("print(1)")
        assert (
            await conversation.request_reply(name)
        ).text == "It is fixed."  # a tool result routes the same way without `tools`
        assert upstream.models_called == [model, model]
        assert ("Use your tools." in upstream.requests[0].text) == (model == "agent")
    assert await gateway.read_events("request.received") == []


async def test_profile_fields_apply_throughout_tool_loop(gateway, upstream, open_conversation):
    conversation = open_conversation(gateway)
    upstream.script = respond_in_sequence(
        TOOL_CALL_RESPONSE, MockResponse("It is fixed.", "A thought."), TOOL_CALL_RESPONSE
    )
    conversation.add_user_message("Fix the build.")
    replies = [await conversation.request_reply("deep", ["read"])]
    conversation.add_tool_results("print(1)")
    replies.append(await conversation.request_reply("deep", ["read"]))
    conversation.add_user_message("Now the tests.")
    replies.append(await conversation.request_reply("deep", ["read"]))
    assert [(reply.finish, reply.reasoning) for reply in replies] == [
        ("tool_calls", ""),
        ("stop", ""),
        ("tool_calls", ""),
    ]
    first, second, third = bodies = [request.body for request in upstream.requests]
    assert [body.get("tool_choice", "auto") for body in bodies] == ["required", "auto", "required"]
    assert [body["max_tokens"] for body in bodies] == [500] * 3
    assert upstream.requests[0].text.startswith(f"system\n{PREFIX}")
    for earlier, later in ((first, second), (second, third)):
        assert later["messages"][: len(earlier["messages"])] == earlier["messages"]
        assert later["tools"] == earlier["tools"]


@pytest.mark.parametrize(
    ("thinking_mode", "force_think", "requested_effort", "expected_effort"),
    [
        (True, False, None, "medium"),
        (False, False, "high", "none"),
        (False, True, None, "medium"),
        (None, False, "low", "low"),
    ],
)
async def test_tool_agent_uses_expert_thinking_settings(
    start_gateway, upstream, thinking_mode, force_think, requested_effort, expected_effort
):
    experts = {"general": build_expert("general"), "tool_agent": build_expert("agent", thinking_mode=thinking_mode)}
    gateway = await start_gateway(
        templates={"team": pipeline_config.build_template(experts=experts, force_think=force_think)}
    )
    await gateway.http.post(CHAT_PATH, json=build_agent_request("team", reasoning_effort=requested_effort))
    assert upstream.requests[0].body["reasoning_effort"] == expected_effort


async def test_client_max_tokens_and_tool_choice_override_profile(gateway, upstream):
    await gateway.http.post(CHAT_PATH, json=build_agent_request("deep", max_tokens=20, tool_choice="none"))
    assert [(request.body["max_tokens"], request.body["tool_choice"]) for request in upstream.requests] == [
        (20, "none")
    ]


async def test_request_without_tools_is_routed_by_moe_mode(gateway, upstream):
    assert await get_called_models(gateway, upstream, build_chat_body("Why?", "native")) == ["coder"]
    assert await get_called_models(gateway, upstream, build_chat_body("Why?", "deep")) == ["general"]
    assert (upstream.requests[0].text.count(PREFIX), upstream.requests[0].body["max_tokens"]) == (1, 900)


async def test_auxiliary_request_bypasses_experts(gateway, upstream):
    for text, headers, model in [
        ("Name this session.", {"user-agent": "claude-cli/2.1.358 (external, cli)"}, "coder"),
        ("Name this chat.", {"user-agent": "opencode/1.19.5"}, "coder"),
        ("Summarise it.", {"x-claude-code-request-class": "compaction"}, "coder"),
        ("Why is that?", {"user-agent": "claude-cli/2.1.358", "x-claude-code-request-class": "main"}, "general"),
    ]:
        assert await get_called_models(gateway, upstream, build_chat_body(text, "plain"), headers=headers) == [model], (
            text
        )


async def test_anthropic_upstream_receives_billing_block_first_and_hidden_thinking(
    gateway, upstream, open_conversation
):
    system = [{"type": "text", "text": "x-anthropic-billing-header: cch=1;"}, {"type": "text", "text": "Be brief."}]
    await gateway.http.post(
        "/v1/messages", json=build_minimal_body("messages", "claude", tools=["read"], system=system)
    )
    assert [block["text"] for block in upstream.requests[0].body["system"]] == [system[0]["text"], PREFIX, "Be brief."]
    upstream.script, conversation = respond_in_sequence(TOOL_CALL_RESPONSE, "It is fixed."), open_conversation(gateway)
    conversation.add_user_message("Fix the build.")
    assert (await conversation.request_reply("claude", ["read"])).reasoning == ""
    conversation.add_tool_results("print(1)")
    await conversation.request_reply("claude", ["read"])
    assert upstream.requests[-1].body["messages"][1]["content"][0].get("thinking") == "A thought."


async def test_claude_model_name_resolves_to_key_profile_then_default(gateway, start_gateway, upstream, tmp_path):
    body = build_minimal_body("messages", "claude-opus-5-5", tools=["read"])
    assert await get_called_models(gateway, upstream, body, "/v1/messages") == ["judge"]
    assert await get_called_models(gateway, upstream, build_agent_request("claude-opus-5-5")) == 404
    assert await get_called_models(gateway, upstream, body | {"model": "typo"}, "/v1/messages") == 404
    profiles = {"plain": CODER_PROFILE, "other": {"tool_model": "other@lab"}}
    other_gateway = await start_gateway(tmp_path / "other", profiles=profiles, default_profile="plain")
    assert await get_called_models(other_gateway, upstream, body, "/v1/messages") == ["coder"]
    for settings, expected in [({"profile": "other"}, ["other"]), ({"models": ["solo"]}, 403)]:
        key = await create_key_headers(other_gateway, "ann", **settings)
        assert await get_called_models(other_gateway, upstream, body, "/v1/messages", key) == expected


async def test_model_allowlist_cannot_be_bypassed_by_indirect_names(gateway, upstream):
    unrestricted_key = await create_key_headers(gateway, "ann")
    restricted_key = await create_key_headers(gateway, "ann", models=["general@lab", "role:planner", "sly", "claude-x"])
    base_template = {"experts": {"general": build_expert("general")}, "judge_model": "general@lab"}
    for path, document in {
        "templates/fair": base_template,
        "templates/sly": base_template | {"judge_model": "big@lab"},
        "templates/aliased": base_template | {"judge_model": "any"},
        "templates/recast": base_template | {"roles": {"planner": {"tier": "heavy"}}},
        "profiles/mine": {"expert_template_id": "fair"},
        "profiles/through": {"expert_template_id": "sly"},
        "profiles/claude-x": {"tool_model": "big@lab", "moe_mode": "native"},
    }.items():
        assert (await gateway.http.put(f"/v1/{path}", json=document, headers=unrestricted_key)).status_code == 200
    for name in ("general@lab", "general", "fair", "mine"):
        assert await get_called_models(gateway, upstream, build_agent_request(name), headers=restricted_key) == [
            "general"
        ], name
    for name in ("sly", "aliased", "recast", "through", "claude-x", "any", "big", "role:judge", "auto", "plain"):
        assert await get_called_models(gateway, upstream, build_agent_request(name), headers=restricted_key) == 403, (
            name
        )
    listed_models = (await gateway.http.get("/v1/models", headers=restricted_key)).json()["data"]
    assert {model["id"] for model in listed_models} == {"fair", "mine", "general@lab"}


@pytest.mark.parametrize("page", ["agents", "clients"])
async def test_documented_config_serves_claude_code(tmp_path, upstream, page):
    config = yaml.safe_load((ROOT / f"docs/{page}.md").read_text().split("```yaml\n")[1].split("```")[0])
    config["endpoints"]["local"]["url"] = upstream.url
    async with running.run_gateway(tmp_path, config, stages=()) as gateway:
        body = build_minimal_body("messages", "claude-opus-5-5", tools=["read"])
        assert await get_called_models(gateway, upstream, body, "/v1/messages") == ["qwen3-coder:30b"]
