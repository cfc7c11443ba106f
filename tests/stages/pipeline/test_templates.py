import json
import re

import pytest

from moebus.config.loader import load_file, read_document
from moebus.config.settings import load_config
from moebus.config.template import Expert, Template
from tests.stages.pipeline.support import (
    PipelineHarness,
    build_message,
    build_plan,
    build_planned_template,
    build_solo_template,
)
from tests.support import pipeline_config
from tests.support.running import ROOT, run_gateway

EXAMPLES = ROOT / "examples/templates"
DOCS = (ROOT / "docs/templates.md").read_text()


@pytest.mark.parametrize(
    ("settings", "template", "requested_effort", "expected_effort"),
    [
        ({"thinking_mode": True}, {}, None, "medium"),
        ({"thinking_mode": True}, {}, "high", "high"),
        ({"thinking_mode": False}, {}, "high", "none"),
        ({"thinking_mode": False}, {"force_think": True}, None, "medium"),
        ({}, {}, "low", "low"),
    ],
)
async def test_thinking_mode_sets_reasoning_effort(
    start_pipeline, settings, template, requested_effort, expected_effort
):
    harness = await start_pipeline(build_solo_template(template=template, **settings))
    await harness.send_chat(reasoning_effort=requested_effort)
    assert harness.get_last_request("general").body["reasoning_effort"] == expected_effort


@pytest.mark.parametrize(("template_limit", "global_limit", "expected_turns"), [(2, 3, 2), (0, 3, 3), (0, 0, 5)])
async def test_history_max_turns(start_pipeline, template_limit, global_limit, expected_turns):
    harness = await start_pipeline(
        build_solo_template(template={"history_max_turns": template_limit}), history_max_turns=global_limit
    )
    turns = [build_message(role, f"Turn {n}") for n in range(5) for role in ("user", "assistant")]
    await harness.send_chat([*turns, build_message("user", "Well?")])
    assert harness.get_last_request("general").body["messages"][1:-1] == turns[-2 * expected_turns :]


async def test_expert_system_prompt_precedes_client_system_prompt(start_pipeline):
    harness = await start_pipeline(build_solo_template(system_prompt="You are a pirate."))
    await harness.send_chat([build_message("system", "Be Welsh."), build_message("user", "Hello")])
    assert (
        harness.get_last_request("general").body["messages"][0]["content"].startswith("You are a pirate.\n\nBe Welsh.")
    )


async def test_unpinned_models_are_selected_by_tier_and_template_roles(start_pipeline):
    models = [{"model": f"{tier}@lab", "tier": tier} for tier in ("heavy", "medium", "light", "reasoning")]
    roles = {"planner": {"tier": "medium"}, "generator": {"tier": "reasoning"}}
    template = build_planned_template(
        planner_model=None, judge_model=None, judge_prompt="Sum up.", roles=roles, experts={"general": {}}
    )
    harness = await start_pipeline(template, {"medium": build_plan(("a", "general", "Say"))}, models=models)
    await harness.send_chat()
    assert harness.models_called == ["medium", "light", "reasoning"]
    await harness.send_chat("word " * 3000)
    assert harness.models_called == ["medium", "heavy", "reasoning"]


async def test_template_reload_applies_valid_edit_and_rejects_invalid_edits(start_gateway, upstream, tmp_path):
    path = tmp_path / "team.json"
    path.write_text(json.dumps(build_solo_template("first")))
    harness = PipelineHarness(await start_gateway(templates={"team": str(path)}), upstream)
    unknown_endpoint = pipeline_config.build_template(
        experts={"general": {"models": [{"model": "x", "endpoint": "nowhere"}]}}
    )
    for index, edit in enumerate(
        [
            json.dumps(build_solo_template("second")),
            "{",
            json.dumps(unknown_endpoint),
            json.dumps(build_solo_template() | {"x": 1}),
        ]
    ):
        path.write_text(edit)
        await harness.gateway.edge.services.templates.reload_files()
        await harness.send_chat(f"Question {index}")
        assert harness.models_called == ["second"]


@pytest.mark.parametrize("name", ["local", "best", "free"])
async def test_example_templates_return_answers(tmp_path, upstream, name):
    config = json.loads(json.dumps(read_document(EXAMPLES / "moebus.yaml")))
    config["templates"] = {"team": str(load_config(EXAMPLES / "moebus.yaml", {}).templates[name])}
    config |= {"default_template": "team", "endpoints": dict.fromkeys(config["endpoints"], upstream.endpoint())}
    upstream.script = lambda request: (
        json.dumps(pipeline_config.TWO_TASKS) if '"tasks"' in request.text else "CONFIDENCE: high\nBlue."
    )
    async with run_gateway(tmp_path, config) as instance:
        reply = await PipelineHarness(instance, upstream).send_chat(pipeline_config.TWO_PART_QUESTION)
    assert (reply.error, len(reply.get_decisions("results")[0]["results"])) == (None, 2)


def test_docs_list_every_field_and_their_examples_load(tmp_path):
    assert [name for name in (*Template.model_fields, *Expert.model_fields) if f"`{name}`" not in DOCS] == []
    config, *templates = re.findall(r"```yaml\n(.*?)```", DOCS, re.DOTALL)
    (path := tmp_path / "example.yaml").write_text(config)
    assert load_config(path, {}).templates
    for text in templates:
        path.write_text(text)
        assert load_file(Template, path).experts


async def test_small_real_model_in_every_role_returns_an_answer(start_gateway, real_model, upstream):
    url, model = real_model
    expert_config = {"models": [{"model": model, "endpoint": "real", "role": role} for role in ("primary", "fallback")]}
    template = {
        "experts": {"general": expert_config, "science": expert_config},
        "max_agentic_rounds": 1,
        "enable_graphrag": False,
    }
    endpoints = {"real": {"kind": "ollama", "url": url, "num_ctx": 1024}}
    models = [{"model": f"{model}@real", "max_output_tokens": 40}]
    harness = PipelineHarness(
        await start_gateway(endpoints=endpoints, models=models, templates={"team": template}), upstream
    )
    reply = await harness.send_chat(pipeline_config.TWO_PART_QUESTION, stream=True, max_tokens=40, temperature=0)
    assert reply.error is None and len(reply.text.split()) > 2
    assert reply.text == reply.final_event["answer"]
