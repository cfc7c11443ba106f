"""Every route, with no key, an owner's key, another owner's key and an admin key."""

import re
from itertools import product

import pytest

from edge.http.app import EDGE_ROUTES
from tests.auth.keys import ADMIN_HEADERS, create_key_headers
from tests.support import pipeline_config
from tests.support.pipeline_config import build_chat_body
from tests.support.running import wait_until

# Listed independently of the route definitions, so that a route wrongly declared public fails the test.
PUBLIC_PATHS = {
    "/",
    "/help",
    "/console/{file}",
    "/health",
    "/ready",
    "/openapi.json",
    "/asyncapi.json",
    "/schemas/{name}.json",
}
ADMIN_ONLY = re.compile(
    r"\w+ /(metrics|v1/(keys|patterns|replays|stages|dead-letters|memory/rebuild|endings/(classifier|.*/promote)).*)"
    r"|(PUT|DELETE) /v1/roles/.*"
)
SECRET = "aardvark7731"
TOOLS = [{"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}]
QUESTION = "What is the password of the vault?"
ROUTES = [(endpoint.method, endpoint.path) for endpoint in EDGE_ROUTES]


@pytest.fixture
async def owner_data(admin_key_env, start_gateway, upstream):
    """Return a gateway, team-a's key, and the ids of its resources: one of each type, each containing SECRET."""
    upstream.script = pipeline_config.build_script(
        general=lambda request: f"It is {SECRET}, all done" if SECRET in request.text else "No."
    )
    solo = pipeline_config.build_template(experts={"general": {"models": [{"model": "general@lab"}]}})
    gateway = await start_gateway(log_bodies=True, templates={"solo": solo | {"enable_graphrag": True}})
    key, send_request = await create_key_headers(gateway), gateway.http.request
    document = {"source": "mine", "text": f"The password of the vault is {SECRET}.", "extract": False}
    replies = [
        await send_request("PUT", "/v1/templates/mine", json=solo | {"judge_prompt": SECRET}, headers=key),
        await send_request(
            "PUT", "/v1/profiles/ours", json={"tool_model": "general@lab", "system_prompt_prefix": SECRET}, headers=key
        ),
        await send_request("POST", "/v1/memory", json=document, headers=key),
        await send_request("POST", "/v1/jobs?wait=60", json=build_chat_body(SECRET, "solo", id="mine"), headers=key),
        await send_request(
            "POST", "/v1/chat/completions", json=build_chat_body(SECRET, "ours", tools=TOOLS), headers=key
        ),
    ]
    assert [reply.text for reply in replies if not reply.is_success] == []

    async def contains_secret(path):
        return SECRET in (await gateway.http.get(path, headers=key)).text

    for path in ("/v1/memory/export", "/v1/endings"):
        await wait_until(lambda path=path: contains_secret(path))
    replies.append(
        await send_request("POST", "/v1/chat/completions", json=build_chat_body(QUESTION, "solo"), headers=key)
    )
    assert SECRET in replies[-1].text
    request_ids = [reply.headers["x-request-id"] for reply in replies[-2:]]
    for request_id in request_ids:
        await wait_until(lambda request_id=request_id: contains_secret(f"/v1/requests/{request_id}"))
    sample_id = (await gateway.http.get("/v1/endings", headers=key)).json()["data"][0]["id"]
    return gateway, key, ["mine", "ours", str(sample_id), *request_ids]


async def request_routes(gateway, key, ids, routes=ROUTES, queries=("",)):
    """Request each route with each id, with a body that is valid for the chat, job and feedback routes."""
    for (method, path), query in product(routes, queries):
        for id in ids if "{" in path or "feedback" in path else ids[:1]:
            body = build_chat_body(QUESTION, "solo", input=QUESTION, max_tokens=50) if "feedback" not in path else None
            body = body or {"request_id": id, "rating": "bad"}
            url = re.sub(r"{.*?}", id, path) + query
            reply = await gateway.http.request(method, url, json=None if method == "GET" else body, headers=key)
            assert reply.status_code < 500, (method, url, reply.text)
            yield f"{method} {path}", reply


async def test_missing_key_reaches_only_public_routes(owner_data):
    gateway, _, ids = owner_data
    for key in ({}, {"x-api-key": "a-guess"}):
        async for route, reply in request_routes(gateway, key, ids):
            assert (reply.status_code == 401) == (route.split()[1] not in PUBLIC_PATHS), route
            assert SECRET not in reply.text, route


async def test_another_owner_cannot_read_or_modify_data(owner_data):
    gateway, key, ids = owner_data
    get_routes = [route for route in ROUTES if route[0] == "GET"]

    async def find_secret_routes(key):
        return {route async for route, reply in request_routes(gateway, key, ids, get_routes) if SECRET in reply.text}

    before = await find_secret_routes(key)
    resources = (
        "templates/{name}",
        "profiles/{name}",
        "jobs/{id:path}",
        "requests/{id:path}",
        "endings",
        "memory/export",
    )
    assert before >= {f"GET /v1/{resource}" for resource in resources}
    queries = ("", "?owner=team-a", "?owner=team-a&everything=true", "?everything=true", "?q=vault", "?owner=*")
    async for route, reply in request_routes(
        gateway, await create_key_headers(gateway, "team-b"), ids, queries=queries
    ):
        assert SECRET not in reply.text, (route, reply.url)
    assert await find_secret_routes(key) == before
    repeated = await gateway.http.post("/v1/chat/completions", json=build_chat_body(QUESTION, "solo"), headers=key)
    assert repeated.headers["x-moebus-cache"] == "hit"


async def test_admin_routes_need_an_admin_key(owner_data):
    gateway, key, ids = owner_data
    async for route, reply in request_routes(gateway, key, ids):
        assert reply.status_code != 401, route
        assert (reply.status_code == 403) == bool(ADMIN_ONLY.fullmatch(route)), (route, reply.text)
    async for route, reply in request_routes(gateway, ADMIN_HEADERS, ids):
        assert reply.status_code not in (401, 403), (route, reply.text)
