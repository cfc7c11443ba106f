"""Web search against Debian's searx, and against a mock server for failure cases."""

import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from moebus.config.pipeline import PipelineSettings
from moebus.core.errors import MoebusError
from moebus.tools.registry import ToolRegistry


async def run_search(settings, query="anything"):
    registry = ToolRegistry(PipelineSettings(search=settings), {})
    async with registry.lifespan():
        return await registry.search_web(query)


async def search_mock_server(respond, **settings):
    async def handle(request):
        return respond()

    async with RawTestServer(handle) as server:
        return await run_search({"url": str(server.make_url("/")), **settings})


async def test_results_have_title_url_and_plain_text(searx):
    assert await run_search(searx, "What's the Zorblat toll & when? #1 100% 橋") == [
        {
            "title": "The Zorblat bridge",
            "url": "https://bridges.example/zorblat",
            "text": "The Zorblat bridge opened in 1987.",
        },
        {
            "title": "Zorblat tolls",
            "url": "https://tolls.example/zorblat",
            "text": "Crossing costs 4 crowns & is free at night.",
        },
    ]
    assert "\n" not in (await run_search(searx, "quuxle"))[0]["text"]


@pytest.mark.parametrize(
    ("query", "expected_count"),
    [
        ("lichen", 3),
        ("nothing known", 0),
        (" !! ", 0),
        ("lichen " + "é" * 100_000, 3),
        ("!!ddg !images :fr <1 lichen", 3),
    ],
    ids=["capped at results", "no result", "no words", "very long", "operators are ignored"],
)
async def test_query_returns_expected_result_count(searx, query, expected_count):
    assert len(await run_search(searx | {"url": searx["url"] + "/search/", "results": 3}, query)) == expected_count


async def test_infobox_is_included_and_non_http_urls_are_dropped():
    infobox = {"infobox": "Moss", "id": "https://plants.example/moss", "content": "A small plant."}
    results = [{"title": "Click", "url": "javascript:alert(1)", "content": "x" * 5000}, {"url": "https://a.example"}]
    assert await search_mock_server(lambda: web.json_response({"results": results, "infoboxes": [infobox]})) == [
        {"title": "Moss", "url": "https://plants.example/moss", "text": "A small plant."},
        {"title": "Click", "url": "", "text": "x" * 1000},
    ]


@pytest.mark.parametrize(
    ("reason", "respond"),
    [
        ("Add json to search.formats", lambda: web.Response(status=403)),
        ("HTTP 302", lambda: web.Response(status=302, headers={"location": "/elsewhere"})),
        ("not SearXNG's JSON", lambda: web.Response(text="<html>")),
        ("not SearXNG's JSON", lambda: web.json_response({"results": [1]})),
        ("too large", lambda: web.Response(body=b" " * 5_000_000)),
        ("engines did not answer", lambda: web.json_response({"results": [], "unresponsive_engines": [["a", "b"]]})),
    ],
)
async def test_invalid_response_error_names_cause(reason, respond):
    with pytest.raises(MoebusError, match=reason):
        await search_mock_server(respond)


@pytest.mark.parametrize(("reason", "timeout_s"), [("did not answer in 0.2 s", 0.2), ("could not be reached", 60)])
async def test_timeout_or_disconnect_raises_error(reason, timeout_s):
    async def handle(reader, writer):
        await reader.read(-1 if timeout_s < 1 else 1)
        writer.close()

    async with await asyncio.start_server(handle, "127.0.0.1", 0) as server:
        with pytest.raises(MoebusError, match=reason):
            await run_search({"url": f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", "timeout_s": timeout_s})
