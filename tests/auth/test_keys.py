"""Keys, their limits and their budgets, through the HTTP API."""

import asyncio
import threading
from contextlib import AsyncExitStack

import pytest

from moebus.auth.api_keys import ApiKeyStore, KeySettings
from moebus.core.errors import MoebusError
from moebus.local_stack import servers
from moebus.providers import prices
from moebus.store.sqlite import SqliteStore
from tests.auth.keys import create_key_headers
from tests.support import pipeline_config, running
from tests.support.pipeline_config import TWO_PART_QUESTION, build_chat_body
from tests.support.real_servers import run_server
from tests.support.running import create_http_client, wait_until
from tests.support.scripted import MockResponse

CHAT = "/v1/chat/completions"


async def get_daily_usage(gateway, key):
    return (await gateway.http.get("/v1/me", headers=key)).json()["key"]["usage"]["day"]


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({"authorization": "Bearer anything"}, 200),
        ({"host": "localhost:1", "origin": "http://localhost:1"}, 200),
        ({"host": "[::1]:8107"}, 200),
        ({"host": "rebound.example"}, 403),
        ({"host": "127.0.0.1.rebound.example"}, 403),
        ({"origin": "https://page.example"}, 403),
        ({"origin": "null"}, 403),
    ],
)
async def test_gateway_without_keys_serves_only_loopback_hosts(gateway, headers, expected_status):
    assert (await gateway.http.get("/v1/models", headers=headers)).status_code == expected_status


async def test_first_key_locks_gateway_permanently(tmp_path, upstream):
    async with running.run_gateway(tmp_path, pipeline_config.build_config(upstream)) as gateway:
        key = await create_key_headers(gateway, admin=True)
        bearer = {"authorization": f"Bearer {key['x-api-key']}"}
        forged = {"x-api-key": key["x-api-key"][:-48] + "0" * 48}
        statuses = [(await gateway.http.get("/v1/keys", headers=h)).status_code for h in ({}, forged, key, bearer)]
        assert statuses == [401, 401, 200, 200]
        await gateway.http.delete(f"/v1/keys/{key['x-api-key'].split('-')[1]}", headers=key)
    async with running.run_gateway(tmp_path, pipeline_config.build_config(upstream)) as gateway:
        assert [(await gateway.http.get("/v1/models", headers=h)).status_code for h in ({}, key)] == [401, 401]


@pytest.fixture
async def store(tmp_path):
    async with SqliteStore(tmp_path / "state.db").lifespan() as sqlite_store:
        yield sqlite_store


async def test_an_edit_on_another_edge_cannot_undo_a_revocation(store, monkeypatch):
    first_edge, second_edge, swap_field = ApiKeyStore(store), ApiKeyStore(store), store.swap_field
    key, secret = await first_edge.create_key(KeySettings(owner="team-a"))

    async def revoke_first(*arguments):
        monkeypatch.setattr(store, "swap_field", swap_field)
        await first_edge.revoke_key(key.id)
        return await swap_field(*arguments)

    monkeypatch.setattr(store, "swap_field", revoke_first)
    with pytest.raises(MoebusError, match="no key"):
        await second_edge.update_key(key.id, KeySettings(owner="team-a", name="renamed"))
    assert (await second_edge.verify_secret(secret), await first_edge.list_keys()) == (None, [])


async def test_a_key_uses_only_its_models(admin_key_env, gateway, upstream):
    key = await create_key_headers(gateway, models=["solo"])
    for model, expected_status in (
        ("solo", 200),
        ("team", 403),
        ("auto", 403),
        ("general@lab", 403),
        ("role:judge", 403),
    ):
        assert (
            await gateway.http.post(CHAT, json=build_chat_body("Hi", model), headers=key)
        ).status_code == expected_status, model
    assert [model["id"] for model in (await gateway.http.get("/v1/models", headers=key)).json()["data"]] == ["solo"]
    assert len(upstream.requests) == 1


async def test_rate_limit_response_has_retry_after(admin_key_env, gateway):
    key = await create_key_headers(gateway, rpm=3)
    requests = (gateway.http.post(CHAT, json=build_chat_body("Hi", "general@lab"), headers=key) for _ in range(10))
    rejected = [reply for reply in await asyncio.gather(*requests) if reply.status_code == 429]
    assert len(rejected) == 7
    assert 0 < int(rejected[0].headers["retry-after"]) <= 61


async def test_every_call_of_the_pipeline_is_charged(admin_key_env, start_gateway):
    names = ("planner", "science", "creative_writing", "judge", "general")
    gateway = await start_gateway(
        models=[{"model": f"{name}@lab", "price": {"input": 1000, "output": 0}} for name in names]
    )
    key = await create_key_headers(gateway, usd_per_day=0.04)
    assert (await gateway.http.post(CHAT, json=build_chat_body(TWO_PART_QUESTION), headers=key)).status_code == 200
    assert await get_daily_usage(gateway, key) == {"tokens": 60, "usd": pytest.approx(0.04)}
    rejected = await gateway.http.post(CHAT, json=build_chat_body("And now?", "solo"), headers=key)
    assert (rejected.status_code, "usd_per_day" in rejected.text) == (429, True)


@pytest.mark.parametrize("model", ["general@lab", "solo"])
async def test_a_cancelled_stream_is_charged(admin_key_env, gateway, upstream, model):
    upstream.script = pipeline_config.build_script(
        general=MockResponse("Supercalifragilistic words.", release_event=threading.Event())
    )
    key = await create_key_headers(gateway, tokens_per_day=10**6)
    async with gateway.http.stream(
        "POST", CHAT, json=build_chat_body("word " * 400, model, stream=True), headers=key
    ) as reply:
        async for line in reply.aiter_lines():
            if "Supercalifragilistic" in line:
                break

    async def get_charge():
        return (await get_daily_usage(gateway, key))["tokens"]

    assert await wait_until(get_charge) > 400


async def test_cancelled_unstreamed_call_is_charged_for_estimated_output(
    admin_key_env, start_gateway, upstream, monkeypatch
):
    monkeypatch.setattr(prices, "ESTIMATED_TOKENS_PER_S", 10**6)
    upstream.script = pipeline_config.build_script(general=MockResponse("Never seen.", release_event=threading.Event()))
    gateway = await start_gateway(models=[{"model": "general@lab", "price": {"input": 0, "output": 1000}}])
    key, body = (
        await create_key_headers(gateway, usd_per_day=1000),
        build_chat_body("Hi", "general@lab", max_tokens=700),
    )
    call = asyncio.create_task(gateway.http.post(CHAT, json=body, headers=key))
    await wait_until(lambda: upstream.requests)
    call.cancel()

    async def get_charge():
        return (await get_daily_usage(gateway, key))["usd"]

    assert await wait_until(get_charge) == pytest.approx(0.7)


async def test_stream_cancelled_after_failover_is_charged_at_fallback_price(admin_key_env, start_gateway, upstream):
    upstream.script = pipeline_config.build_script(
        free=MockResponse("Down.", status=503), dear=MockResponse("Costly words.", release_event=threading.Event())
    )
    rates = {"free@lab": 0, "dear@lab": 1000}
    models = [{"model": name, "price": {"input": usd, "output": usd}} for name, usd in rates.items()]
    gateway = await start_gateway(models=models, aliases={"either": list(rates)})
    key = await create_key_headers(gateway, usd_per_day=1000)
    async with gateway.http.stream(
        "POST", CHAT, json=build_chat_body("Hi", "either", stream=True), headers=key
    ) as reply:
        async for line in reply.aiter_lines():
            if "Costly" in line:
                break

    async def get_charge():
        return (usage := await get_daily_usage(gateway, key))["tokens"] and usage

    usage = await wait_until(get_charge)
    assert usage["usd"] == pytest.approx(usage["tokens"] / 1000)


async def test_discarded_replies_are_charged(admin_key_env, start_gateway, upstream):
    gateway = await start_gateway(models=[{"model": "general@lab", "price": {"input": 1000, "output": 0}}])
    key = await create_key_headers(gateway, usd_per_day=1000)
    body = build_chat_body("Hi", "general@lab", response_format={"type": "json_object"})
    assert (await gateway.http.post(CHAT, json=body, headers=key)).status_code == 502
    assert len(upstream.requests) == 2
    assert await get_daily_usage(gateway, key) == {"tokens": 30, "usd": pytest.approx(0.02)}


async def test_model_allowlist_covers_upstream_fallbacks_and_other_owners_templates(admin_key_env, gateway):
    key = await create_key_headers(gateway, "bob", models=["solo", "science@lab"])
    body = build_chat_body("Hi", "science@lab", prompt="Hi", max_tokens=9, models=["judge"])
    for path in (CHAT, "/v1/messages", "/v1/completions", "/v1/jobs"):
        assert (await gateway.http.post(path, json=body, headers=key)).status_code == 403, path
    assert (await gateway.http.get("/v1/roles", headers=key)).json()["models"] == []

    other, bob = await create_key_headers(gateway, "sales/bob"), await create_key_headers(gateway, "bob")
    assert (
        await gateway.http.put("/v1/templates/secret", json=pipeline_config.build_template(), headers=other)
    ).is_success
    assert (await gateway.http.post(CHAT, json=build_chat_body("Hi", "secret/sales"), headers=bob)).status_code == 404


async def test_100_requests_on_two_edges_exceed_budget_by_at_most_one_call(
    admin_key_env, start_gateway, tmp_path, upstream, valkey
):
    upstream.script = pipeline_config.build_script(general=MockResponse("Hi.", usage=(100, 900), delay=0.02))
    edges = [await start_gateway(tmp_path / name, redis=valkey) for name in "ab"]
    key = await create_key_headers(edges[0], tokens_per_day=20_500)
    body = build_chat_body("Hi", "general@lab", max_tokens=900)
    async with AsyncExitStack() as stack:
        clients = [
            await stack.enter_async_context(create_http_client(edges[n % 2].url, headers=key)) for n in range(100)
        ]
        await wait_until(lambda: edges[1].edge.authenticator.has_keys)
        replies = await asyncio.gather(*(client.post(CHAT, json=body) for client in clients))
    assert sorted(reply.status_code for reply in replies) == [200] * 21 + [429] * 79
    assert len(upstream.requests) == 21
    assert (await get_daily_usage(edges[0], key))["tokens"] == 21_000


@pytest.mark.servers
async def test_store_outage_allows_only_cached_keys_without_budget(admin_key_env, start_gateway, tmp_path):
    with run_server(servers.configure_valkey, tmp_path / "valkey") as store:
        gateway = await start_gateway(redis=store.address)
        plain, budgeted = (
            await create_key_headers(gateway, rpm=100),
            await create_key_headers(gateway, tokens_per_day=1000),
        )
    unknown = {"x-api-key": f"moebus-{'0' * 12}-{'0' * 48}"}
    replies = [
        await gateway.http.post(CHAT, json=build_chat_body("Hi", "general@lab"), headers=k)
        for k in (plain, budgeted, unknown)
    ]
    assert [reply.status_code for reply in replies] == [200, 503, 401]
