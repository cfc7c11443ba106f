"""Unreadable rows, unknown fields and versioned edits, through the HTTP API."""

import asyncio
import json

import pytest

from moebus.config.template import Template
from moebus.store.cached_table import copy_unknown_fields
from tests.auth.keys import ADMIN_HEADERS, create_key_headers
from tests.support import pipeline_config, running

TEMPLATE = {"experts": {"general": {"models": [{"model": "general@lab"}]}}}
CATALOGS = [("templates", TEMPLATE, "description"), ("profiles", {}, "system_prompt_prefix")]


@pytest.fixture
def open_edge(admin_key_env, tmp_path, upstream):
    return lambda name="", **overrides: running.run_gateway(
        tmp_path / name, pipeline_config.build_config(upstream, **overrides), stages=()
    )


@pytest.fixture
async def edge(open_edge):
    async with open_edge() as gateway:
        gateway.http.headers.update(ADMIN_HEADERS)
        yield gateway


def get_key_id(headers):
    return headers["x-api-key"].split("-")[1]


async def get_status(edge, key):
    return (await edge.http.get("/v1/me", headers=key | {"authorization": ""})).status_code


async def get_only_key(edge):
    (key,) = (await edge.http.get("/v1/keys", headers=ADMIN_HEADERS)).json()["data"]
    return key


async def read_row(edge, table, name):
    return json.loads(await edge.edge.services.store.get_field(f"table:{table}", name))


async def write_row(edge, table, name, row):
    encoded = row if isinstance(row, bytes) else json.dumps(row).encode()
    await edge.edge.services.store.set_field(f"table:{table}", name, encoded)


@pytest.mark.parametrize("corruption", [{"expires_at": 1}, {"rpm": "many"}, b"{", b"", b"\xff", b"null"])
async def test_unreadable_key_is_rejected_without_affecting_other_keys(edge, corruption):
    broken, revoked, valid = [await create_key_headers(edge) for _ in range(3)]
    key_id = get_key_id(broken)
    row = corruption if isinstance(corruption, bytes) else await read_row(edge, "keys", key_id) | corruption
    await write_row(edge, "keys", key_id, row)
    assert (await edge.http.delete(f"/v1/keys/{get_key_id(revoked)}")).is_success
    assert [await get_status(edge, key) for key in (broken, revoked, valid)] == [401, 401, 200]
    assert [row["name"] for row in (await edge.http.get("/v1/keys")).json()["unreadable"]] == [key_id]
    assert (await edge.http.put(f"/v1/keys/{key_id}", json={"owner": "ann"})).status_code == 409
    assert (await edge.http.delete(f"/v1/keys/{key_id}")).is_success
    assert (await edge.http.get("/v1/keys")).json()["unreadable"] == []


async def test_an_unreadable_revocation_still_revokes(edge):
    key = await create_key_headers(edge)
    await write_row(edge, "keys", f"revoked:{get_key_id(key)}", b"{")
    assert (await edge.http.get("/v1/keys")).json() == {"data": [], "unreadable": []}
    assert await get_status(edge, key) == 401


async def test_only_an_unreadable_key_row_still_locks(tmp_path, upstream):
    async with running.run_gateway(tmp_path, pipeline_config.build_config(upstream), stages=()) as edge:
        await write_row(edge, "keys", "0" * 12, b"{")
    async with running.run_gateway(tmp_path, pipeline_config.build_config(upstream), stages=()) as edge:
        assert (await edge.http.get("/v1/models")).status_code == 401


async def test_other_tables_list_and_delete_unreadable_rows(edge):
    rows = [
        ("templates", "template", "broken/", b"{"),
        ("profiles", "profile", "broken/", {"moe_mode": "future"}),
        ("roles", "role", "broken", {"tier": "future"}),
        ("patterns", "pattern", "broken", {"pattern": "(", "kind": "regex"}),
    ]
    for _, table, name, row in rows:
        await write_row(edge, table, name, row)
    assert (await edge.http.put("/v1/templates/new", json=TEMPLATE)).is_success
    assert (await edge.http.put("/v1/roles/new", json={"tier": "light"})).is_success
    assert (await edge.http.post("/v1/patterns", json={"pattern": "onwards"})).is_success
    assert (await edge.http.post("/v1/patterns/try", json={"text": "Well, onwards."})).json()["premature"]
    user = await create_key_headers(edge) | {"authorization": ""}
    assert (await edge.http.put("/v1/templates/broken", json=TEMPLATE, headers=user)).status_code == 409
    assert (await edge.http.get("/v1/templates", headers=user)).json()["unreadable"] == []
    for route, *_ in rows:
        assert [row["name"] for row in (await edge.http.get(f"/v1/{route}")).json()["unreadable"]] == ["broken"]
        assert (await edge.http.delete(f"/v1/{route}/broken")).is_success
        assert (await edge.http.get(f"/v1/{route}")).json()["unreadable"] == []


async def test_unknown_fields_are_ignored_and_survive_an_edit(edge):
    expert = {"models": [{"model": "general@lab", "weight": 2}], "colour": "red"}
    await write_row(edge, "template", "mine/", {"experts": {"general": expert}, "future": [1]})
    document = (await edge.http.get("/v1/templates/mine")).json()["document"]
    assert (await edge.http.put("/v1/templates/mine", json=document | {"description": "Edited"})).is_success
    row = await read_row(edge, "template", "mine/")
    expert = row["experts"]["general"]
    assert (row["description"], row["future"], expert["colour"], expert["models"][0]["weight"]) == (
        "Edited",
        [1],
        "red",
        2,
    )

    await write_row(edge, "pattern", "mine", {"pattern": "onwards", "future": 1})
    assert (await edge.http.patch("/v1/patterns/mine", json={"enabled": False})).is_success
    assert (await read_row(edge, "pattern", "mine"))["future"] == 1


@pytest.mark.parametrize(
    ("edited", "expected"),
    [
        ([{"id": 2}, {"id": 1}], [{"id": 2}, {"id": 1, "new": 1}]),
        ([{"id": 3}, {"id": 2}], [{"id": 3, "new": 1}, {"id": 2}]),
        ([{"id": 2}, {"id": 3}], [{"id": 2}, {"id": 3}]),
        ([{"id": 2}], [{"id": 2}]),
    ],
)
def test_unknown_fields_follow_their_list_item(edited, expected):
    copy_unknown_fields([{"id": 1, "new": 1}, {"id": 2}], [{"id": 1}, {"id": 2}], edited)
    assert edited == expected


async def test_a_stale_key_edit_gets_409(edge):
    await create_key_headers(edge, admin=True)
    stale = await get_only_key(edge)
    path = f"/v1/keys/{stale['id']}"
    demoted = await edge.http.put(path, json=stale | {"admin": False, "usd_per_day": 5})
    assert demoted.headers["etag"] == f'"{demoted.json()["version"]}"'
    assert (await edge.http.put(path, json=stale | {"name": "label"})).status_code == 409
    for version in (stale["version"], "invalid"):
        reply = await edge.http.put(path, json={"owner": "ann"}, headers={"if-match": f'"{version}"'})
        assert (reply.status_code, reply.json()["error"]["param"]) == (409, "version")
    assert await get_only_key(edge) == demoted.json()
    headers = {"if-match": f'"other", W/{demoted.headers["etag"]}'}
    assert (await edge.http.put(path, json={"owner": "ann"}, headers=headers)).is_success


async def test_omitted_key_field_grants_no_permission(edge):
    limits = {"models": ["solo"], "rpm": 5, "usd_per_day": 1, "local_only": True, "store_bodies": False}
    path = f"/v1/keys/{get_key_id(await create_key_headers(edge, admin=True, **limits))}"
    key = (await edge.http.put(path, json={"owner": "team-a", "name": "label"})).json()
    assert key.items() >= (limits | {"name": "label", "admin": False}).items()
    assert (await edge.http.put(path, json={"owner": "team-a", "rpm": None})).json()["rpm"] is None
    settings = {name: value for name, value in key.items() if name not in ("id", "created_at", "usage")}
    assert (await edge.http.post("/v1/keys", json=settings)).status_code == 201


@pytest.mark.parametrize(("route", "original", "field"), CATALOGS)
async def test_a_stale_document_gets_409(edge, route, original, field):
    path = f"/v1/{route}/mine"
    await write_row(edge, route[:-1], "mine/", original)  # as earlier releases stored it
    stale = (await edge.http.get(path)).json()["document"]
    saved = await edge.http.put(path, json=stale | {field: "first"})
    for url in (path, f"{path}?dry_run=true"):
        assert (await edge.http.put(url, json=stale | {field: "second"})).status_code == 409
    assert (await edge.http.put(path, json=original, headers={"if-none-match": "*"})).status_code == 409
    assert (await edge.http.get(path)).json() == saved.json()

    for _ in range(2):  # to a new name, then over an existing one
        assert (await edge.http.put(f"/v1/{route}/copy", json=stale)).is_success
    await edge.http.delete(path)
    assert (await edge.http.put(path, json=saved.json()["document"])).status_code == 409
    assert (await edge.http.put(path, json=original)).is_success


async def test_the_version_is_not_part_of_the_template(edge):
    document = (await edge.http.put("/v1/templates/mine", json=TEMPLATE)).json()["document"]
    assert (await edge.http.put("/v1/templates/mine", json=document)).is_success
    expected = Template.model_validate(TEMPLATE).model_dump_json()
    assert edge.edge.services.templates.get("mine").model_dump_json() == expected
    assert await read_row(edge, "template", "mine/") == json.loads(expected)


async def test_a_save_without_a_version_enables_no_omitted_data_switch(edge):
    await edge.http.put("/v1/templates/mine", json=TEMPLATE | {"enable_web_research": False, "description": "Old"})
    document = (await edge.http.put("/v1/templates/mine", json=TEMPLATE)).json()["document"]
    assert (document["enable_web_research"], document["description"]) == (False, "")


async def test_of_concurrent_edits_on_two_edges_one_succeeds(open_edge, valkey):
    async with open_edge("a", redis=valkey) as first, open_edge("b", redis=valkey) as second:
        await create_key_headers(first)
        key = await get_only_key(second)
        document = (await first.http.put("/v1/templates/mine", json=TEMPLATE, headers=ADMIN_HEADERS)).json()["document"]
        for path, body, field in (
            (f"/v1/keys/{key['id']}", key, "name"),
            ("/v1/templates/mine", document, "description"),
        ):
            edits = [
                edge.http.put(path, json=body | {field: str(index)}, headers=ADMIN_HEADERS)
                for index, edge in enumerate([first, second] * 5)
            ]
            assert sorted(reply.status_code for reply in await asyncio.gather(*edits)) == [200] + [409] * 9


@pytest.mark.parametrize(("route", "original", "field"), CATALOGS)
async def test_delete_document_with_stale_if_match_returns_409(edge, route, original, field):
    path = f"/v1/{route}/mine"
    stale_etag = (await edge.http.put(path, json=original)).headers["etag"]
    current_etag = (await edge.http.put(path, json=original | {field: "edited"})).headers["etag"]
    assert (await edge.http.delete(path, headers={"if-match": stale_etag})).status_code == 409
    assert (await edge.http.delete(path, headers={"if-match": current_etag})).status_code == 200


async def test_revoke_key_with_stale_if_match_returns_409(edge):
    path = f"/v1/keys/{get_key_id(await create_key_headers(edge))}"
    stale_etag = (await edge.http.put(path, json={"owner": "ann", "name": "first"})).headers["etag"]
    current_etag = (await edge.http.put(path, json={"owner": "ann", "name": "second"})).headers["etag"]
    assert (await edge.http.delete(path, headers={"if-match": stale_etag})).status_code == 409
    assert (await edge.http.delete(path, headers={"if-match": current_etag})).status_code == 200
