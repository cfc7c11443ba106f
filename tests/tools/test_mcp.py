"""The MCP client against a real server built on the official SDK."""

import asyncio
import re
import sys
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import pytest
from structlog.testing import capture_logs

from moebus.config.pipeline import PipelineSettings
from moebus.core.errors import MoebusError, SetupError
from moebus.tools.registry import ToolRegistry
from tests.support.real_servers import run_server
from tests.support.running import wait_until
from tests.support.tool_servers import create_shop_server
from tests.tools.support import find_child_processes

STOCK_CALL = ("stock", {"item": "kettle"})


@pytest.fixture
async def connect_server(tuning):
    initial_children = set(find_child_processes(""))
    async with AsyncExitStack() as stack:

        async def connect_server(settings, **environment):
            registry = ToolRegistry(PipelineSettings(mcp_servers={"shop": settings}, tuning=tuning), environment)
            await stack.enter_async_context(registry.lifespan())
            return registry.servers["shop"]

        yield connect_server
    assert set(find_child_processes("")) <= initial_children


async def try_call_stock(shop):
    with suppress(MoebusError):
        return await shop.call_tool(*STOCK_CALL)


@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_tools_are_listed_and_called(mcp_stdio, mcp_http, connect_server, transport):
    shop = await connect_server(mcp_stdio if transport == "stdio" else mcp_http)
    tools = {tool["own_name"]: tool for tool in await shop.list_tools()}
    assert tools["stock"]["name"] == "shop_stock" and tools["stock"]["parameters"]["required"] == ["item"]
    assert tools["stock"]["read_only"] and not tools["order"]["read_only"]
    assert re.fullmatch(r"shop_catalogue_page_\w+", tools["catalogue.page"]["name"])

    assert await asyncio.gather(*(shop.call_tool(*STOCK_CALL) for _ in range(10))) == ["17 in stock"] * 10
    assert await shop.call_tool("catalogue.page", {"chars": 2}) == "xx\n[image: not shown]"
    long_result = await shop.call_tool("catalogue.page", {"chars": 150_000})
    assert long_result == "x" * 100_000 + "\n[50019 more characters were left out]"
    for call, reason in (
        (("stock", {"item": "anvils"}), "We do not sell anvils"),
        (("stock", {}), "item"),
        (("steal", {}), "steal"),
    ):
        with pytest.raises(MoebusError, match=reason):
            await shop.call_tool(*call)

    hanging_call = asyncio.create_task(shop.call_tool("hang", {}))
    assert await shop.call_tool(*STOCK_CALL) == "17 in stock"
    hanging_call.cancel()
    assert await shop.call_tool(*STOCK_CALL) == "17 in stock"


async def test_hanging_call_times_out(mcp_http, connect_server):
    shop = await connect_server(mcp_http | {"timeout_s": 0.5})
    with pytest.raises(MoebusError, match=r"no result in 0\.5 s"):
        await shop.call_tool("hang", {})
    assert await wait_until(lambda: try_call_stock(shop)) == "17 in stock"


async def test_stdio_server_gets_only_configured_environment_and_restarts_after_crash(
    mcp_stdio, connect_server, monkeypatch
):
    monkeypatch.setenv("LAB_KEY", "secret")
    shop = await connect_server(mcp_stdio | {"env": {"A": "1"}, "pass_env": ["B"]}, B="2", LAB_KEY="secret")
    assert [await shop.call_tool("setting", {"name": name}) for name in ("A", "B", "LAB_KEY")] == ["1", "2", "unset"]
    first_pid = await shop.call_tool("setting", {"name": "pid"})
    with pytest.raises(MoebusError, match="The MCP server shop failed"):
        await shop.call_tool("crash", {})
    assert await shop.call_tool("setting", {"name": "pid"}) != first_pid


async def test_http_server_requires_key_and_reconnects_after_restart(connect_server, tmp_path, tuning):
    tuning["mcp_retry_interval_s"] = 0.1
    with run_server(lambda directory: create_shop_server(directory, "right-key"), tmp_path) as server:
        settings = {"url": server.address, "api_key_env": "SHOP_KEY"}
        with capture_logs() as logs, pytest.raises(MoebusError, match="not available"):
            await (await connect_server(settings, SHOP_KEY="wrong-key")).list_tools()
        assert "401" in logs[0]["error"] and "wrong-key" not in str(logs)

        shop = await connect_server(settings, SHOP_KEY="right-key")
        assert await shop.call_tool(*STOCK_CALL) == "17 in stock"
        with pytest.raises(MoebusError, match="failed"):
            await shop.call_tool("crash", {})
        server.stop()
        assert await try_call_stock(shop) is None
        server.start()
        assert await wait_until(lambda: try_call_stock(shop)) == "17 in stock"


@pytest.mark.parametrize(
    "program", [{"command": "no-such-program"}, {"command": sys.executable, "args": ["-c", "print('hello')"]}]
)
async def test_non_mcp_program_is_unavailable(connect_server, program):
    shop = await connect_server(program)
    with capture_logs() as logs:
        for _ in range(3):
            with pytest.raises(MoebusError, match="not available"):
                await shop.list_tools()
    assert [entry["event"] for entry in logs] == ["MCP server failed"]


@pytest.mark.parametrize("connect_timed_out", [False, True])
async def test_unresponsive_program_does_not_block_and_is_terminated(connect_server, tuning, connect_timed_out):
    tuning["mcp_startup_wait_s"] = 0.1
    tuning["mcp_connect_timeout_s"] = 1 if connect_timed_out else 600
    unresponsive_script = "import sys, time; sys.stdin.read(); open('closed', 'w'); time.sleep(600)"
    shop = await connect_server({"command": sys.executable, "args": ["-c", unresponsive_script]})
    with pytest.raises(MoebusError, match="not available"):
        await shop.list_tools()
    # After the connect timeout, moebus shuts down while the SDK is still waiting for the process to exit.
    await wait_until(Path("closed").exists if connect_timed_out else lambda: find_child_processes(unresponsive_script))


def test_missing_environment_variable_fails_startup():
    with pytest.raises(SetupError, match=r"mcp_servers\.shop: SHOP_KEY is not set"):
        ToolRegistry(PipelineSettings(mcp_servers={"shop": {"command": "shop", "pass_env": ["SHOP_KEY"]}}), {})
