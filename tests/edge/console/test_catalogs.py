import pytest

from tests.edge.console.outcomes import create_key_headers
from tests.support import pipeline_config

ALLOWED_MODELS = ["solo", "general@lab", "planner@lab", "judge@lab"]


def build_solo_template(model="general", **changes):
    return (
        pipeline_config.build_template(experts={"general": {"models": [{"model": model, "endpoint": "lab"}]}}) | changes
    )


async def fetch_entries(gateway, kind, headers=None):
    entries = (await gateway.http.get(f"/v1/{kind}", headers=headers)).json()["data"]
    return {(entry["name"], entry["owner"], entry["read_only"]) for entry in entries}


async def test_template_is_checked_saved_used_and_deleted(gateway, upstream):
    http = gateway.http
    assert (await http.put("/v1/templates/mine?dry_run=true", json=build_solo_template("science"))).status_code == 200
    assert (await http.get("/v1/templates/mine")).status_code == 404
    saved = await http.put("/v1/templates/mine", json=build_solo_template("science"))
    assert (await http.get("/v1/templates/mine")).json() == saved.json()
    await http.post("/v1/chat/completions", json=pipeline_config.build_chat_body("Why?", "mine"))
    assert upstream.models_called == ["science"]
    assert (await http.delete("/v1/templates/mine")).status_code == 200
    assert (
        await http.post("/v1/chat/completions", json=pipeline_config.build_chat_body("Why?", "mine"))
    ).status_code == 404


async def test_invalid_document_error_names_field_path(edge_only):
    for path, document, status, field_path in [
        ("templates/mine", build_solo_template(judge_model="judge@nowhere"), 400, "judge_model"),
        ("templates/mine", build_solo_template(history_max_turns=-1), 400, "history_max_turns"),
        ("templates/mine", build_solo_template(judge_prompt="x" * 300_000), 413, None),
        ("templates/auto", build_solo_template(), 400, "name"),
        ("templates/team", build_solo_template(), 409, None),
        ("profiles/team", {}, 409, None),
        ("profiles/deep", {"expert_template_id": "nothing"}, 400, "expert_template_id"),
    ]:
        reply = await edge_only.http.put(f"/v1/{path}", json=document)
        assert (reply.status_code, reply.json()["error"]["param"]) == (status, field_path), path


async def test_referenced_document_cannot_be_deleted(edge_only):
    await edge_only.http.put("/v1/templates/mine", json=build_solo_template())
    await edge_only.http.put("/v1/profiles/deep", json={"expert_template_id": "mine"})
    await create_key_headers(edge_only, "ann", profile="deep")
    for path in ("templates/mine", "profiles/deep", "templates/team"):
        assert (await edge_only.http.delete(f"/v1/{path}")).status_code == 409


async def test_users_access_only_own_documents(edge_only):
    ann, bob = (
        await create_key_headers(edge_only, "ann", models=ALLOWED_MODELS),
        await create_key_headers(edge_only, "bob"),
    )
    await edge_only.http.put("/v1/templates/shared", json=build_solo_template())
    assert (await edge_only.http.put("/v1/templates/mine", json=build_solo_template(), headers=ann)).status_code == 200
    assert await fetch_entries(edge_only, "templates", ann) == {("solo", "", True), ("mine", "ann", False)}
    assert await fetch_entries(edge_only, "templates", bob) == {
        ("solo", "", True),
        ("team", "", True),
        ("shared", "", True),
    }
    assert ("mine", "ann", False) in await fetch_entries(edge_only, "templates")
    for method, path, document, status in [
        ("GET", "templates/mine", None, 404),
        ("GET", "templates/mine?owner=ann", None, 403),
        ("PUT", "templates/mine?owner=ann", build_solo_template(), 403),
        ("DELETE", "templates/mine", None, 404),
        ("PUT", "templates/shared", build_solo_template(), 409),
        ("DELETE", "templates/shared", None, 409),
        ("PUT", "profiles/deep", {"expert_template_id": "mine"}, 400),
    ]:
        assert (await edge_only.http.request(method, f"/v1/{path}", json=document, headers=bob)).status_code == status
    assert (await edge_only.http.delete("/v1/templates/mine?owner=ann")).status_code == 200


@pytest.mark.parametrize(
    ("kind", "document", "field_path"),
    [
        ("templates", build_solo_template("science"), "experts.general.models[0]"),
        ("templates", build_solo_template(experts={"general": {}}), "experts.general.models"),
        ("templates", build_solo_template(judge_model=None), "judge_model"),
        ("templates", build_solo_template(planner_model=None), "planner_model"),
        ("profiles", {"tool_model": "science@lab", "expert_template_id": "solo"}, "tool_model"),
        ("profiles", {"expert_template_id": "team"}, "expert_template_id"),
        ("profiles", {}, "expert_template_id"),
    ],
)
async def test_user_document_is_limited_to_key_models(start_gateway, kind, document, field_path):
    gateway = await start_gateway(
        models=[{"model": "general@lab"}, {"model": "science@lab"}]
    )  # a role may select either
    ann = await create_key_headers(gateway, "ann", models=ALLOWED_MODELS)
    reply = await gateway.http.put(f"/v1/{kind}/mine", json=document, headers=ann)
    assert (reply.status_code, reply.json()["error"]["param"]) == (403, field_path)
