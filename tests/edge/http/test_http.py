"""Repeated headers, 405 replies and cancelled requests."""

import asyncio
import threading

import httpx
import pytest
from starlette.middleware.cors import CORSMiddleware
from structlog.testing import capture_logs

from edge.http import middleware, server
from edge.http.app import create_app
from edge.http.request import read_headers
from tests.support import pipeline_config
from tests.support.pipeline_config import build_chat_body
from tests.support.running import create_http_client, wait_until, write_config
from tests.support.scripted import MockResponse

CHAT = "/v1/chat/completions"


def test_list_headers_are_joined_and_equal_single_values_are_merged():
    lines = [(b"anthropic-beta", b"a"), (b"host", b"h"), (b"anthropic-beta", b"b,c"), (b"host", b"h")]
    assert read_headers(lines) == ({"anthropic-beta": "a,b,c", "host": "h"}, None)


@pytest.mark.parametrize("values", [("no-store", "max-age=0"), ("max-age=0", "no-store")])
async def test_no_store_applies_on_any_cache_control_line(gateway, values):
    headers = [("cache-control", value) for value in values]
    assert (await gateway.http.post(CHAT, json=build_chat_body("Hi", "general@lab"), headers=headers)).is_success
    (event,) = await wait_until(lambda: gateway.read_events("direct.done"))
    assert event["request"]["remember"] is False


async def test_conflicting_single_value_headers_are_refused(gateway, upstream):
    for name in ("authorization", "x-api-key", "origin", "x-openwebui-user-id", "idempotency-key"):
        reply = await gateway.http.post(CHAT, json=build_chat_body("Hi"), headers=[(name, "first"), (name, "second")])
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, name)
    assert not upstream.requests


async def test_405_lists_every_method_of_the_path(gateway):
    for path, expected in [
        ("/v1/keys", "GET, HEAD, POST"),
        ("/v1/keys/abc", "DELETE, PUT"),
        ("/v1/templates/team", "DELETE, GET, HEAD, PUT"),
    ]:
        reply = await gateway.http.patch(path)
        assert (reply.status_code, reply.headers["allow"]) == (405, expected)
        assert expected in reply.json()["error"]["message"]
    assert "allow" not in (await gateway.http.patch("/v1/missing")).headers


async def test_added_middleware_wraps_streams_and_errors(tmp_path, upstream):
    upstream.script = pipeline_config.build_script()
    app = create_app(write_config(tmp_path, pipeline_config.build_config(upstream)), tmp_path / "data", [])
    app.add_middleware(CORSMiddleware, allow_origins=["http://localhost"])
    options = {"base_url": "http://localhost", "headers": {"origin": "http://localhost"}}
    async with (
        app.router.lifespan_context(app),
        httpx.AsyncClient(transport=httpx.ASGITransport(app), **options) as http,
    ):
        replies = [
            await http.post(CHAT, json=build_chat_body("Hi", model, stream=True))
            for model in ("general@lab", "missing")
        ]
        replies.append(await http.get("/missing"))
    assert [reply.status_code for reply in replies] == [200, 404, 404]
    assert {reply.headers["access-control-allow-origin"] for reply in replies} == {"http://localhost"}
    assert len({reply.headers["x-request-id"] for reply in replies}) == 3


@pytest.fixture
def get_statuses(monkeypatch):
    with capture_logs() as lines:
        monkeypatch.setattr(middleware, "log", middleware.structlog.get_logger())
        yield lambda: [line["status"] for line in lines if line["event"] == "request"]


async def test_client_disconnect_is_logged_as_499(gateway, upstream, get_statuses):
    upstream.script = pipeline_config.build_script(general=MockResponse("Never sent.", release_event=threading.Event()))
    request = asyncio.create_task(gateway.http.post(CHAT, json=build_chat_body("Hi", "general@lab")))
    await wait_until(lambda: upstream.requests)
    request.cancel()
    assert await wait_until(get_statuses) == [499]


@pytest.mark.parametrize(("model", "topic"), [("general@lab", "direct.done"), ("solo", "judge.done")])
async def test_shutdown_cancellation_gives_503_and_propagates(gateway, upstream, get_statuses, model, topic):
    upstream.script = pipeline_config.build_script(general=MockResponse("Never sent.", release_event=threading.Event()))
    app, listener, errors = create_app(None, gateway.options.data_dir, []), server.bind_socket("127.0.0.1", 0), []
    app.state.edge = gateway.edge  # in place of the lifespan, so that the services outlive this server
    route = app.build_middleware_stack()

    async def record_cancellation(*arguments):
        try:
            await route(*arguments)
        except asyncio.CancelledError as error:
            errors.append(error)

    app.middleware_stack = record_cancellation
    async with create_http_client(server.get_listener_url(listener)) as http:
        async with server.serve_app(app, listener, drain_timeout_s=0):
            request = asyncio.create_task(http.post(CHAT, json=build_chat_body("Hi", model)))
            await wait_until(lambda: upstream.requests)
        reply = await request
    assert (reply.status_code, "shutting down" in reply.text) == (503, True)
    assert (await wait_until(get_statuses), len(errors)) == ([503], 1)
    (event,) = await wait_until(lambda: gateway.read_events(topic))
    assert event["error"]["code"] == "unavailable"
