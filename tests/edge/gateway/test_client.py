"""The Python client, and the examples in the docs."""

import asyncio
import re
import shutil
import subprocess
import sys

import httpx
import pytest
import yaml

from moebus import client
from moebus.client import LLM, StreamError
from tests.edge.gateway.support import ADD_TOOL, SERVER_ERROR, build_completion_response
from tests.support.running import ROOT, build_clean_environment
from tests.support.scripted import MockResponse

DOCS_PATH = ROOT / "docs/gateway-api.md"


async def test_documented_examples_run_with_standalone_client(start_gateway, upstream, embedding_server, tmp_path):
    def extract_code_blocks(language):
        return re.findall(rf"```{language}\n(.*?)```", DOCS_PATH.read_text(), re.DOTALL)

    def respond(request):
        if "token_count" in request.text:
            return "TINY"
        if request.body.get("tools") and request.body["messages"][-1]["role"] != "tool":
            return MockResponse(calls=[("add", {"a": 7, "b": 5})])
        return '{"city": "Oslo"}' if request.body.get("format") else "Hello there."

    upstream.script, upstream.pages["/v1/completions"] = respond, build_completion_response
    config = yaml.safe_load(extract_code_blocks("yaml")[0])
    config["endpoints"] = {name: upstream.endpoint(endpoint["kind"]) for name, endpoint in config["endpoints"].items()}
    gateway = await start_gateway(**config, templates={})
    shutil.copy(client.__file__, tmp_path)
    environment = build_clean_environment(MOEBUS_URL=gateway.url, PYTHONPATH="", http_proxy=upstream.url, no_proxy="")
    script = "\n".join(extract_code_blocks("python"))
    process = await asyncio.to_thread(
        lambda: subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    )
    assert process.stdout.splitlines() == ["Hello there.", "Hello there.", "TINY", "Oslo", "Hello there.", "768"], (
        process.stderr
    )
    commands = "\n".join(extract_code_blocks("sh")).replace("http://localhost:8107", gateway.url)
    process = await asyncio.to_thread(lambda: subprocess.run(["sh", "-ec", commands], capture_output=True, text=True))
    assert process.returncode == 0 and '"text":"Hello there."' in process.stdout and '"fixed_dim":768' in process.stdout


async def test_stream_preserves_characters_and_ends_with_tool_calls(gateway, upstream):
    text = "a\u2028b\u0085c\r\n語"
    upstream.script = lambda request: MockResponse(text, calls=[("add", {"a": 1})], split=list)
    with LLM(f"{gateway.url}/v1/") as llm:
        assert await asyncio.to_thread(lambda: "".join(llm.stream("Hi", provider="gr"))) == text
        *_, last = await asyncio.to_thread(lambda: list(llm.events("Hi", provider="gr", tools=[ADD_TOOL])))
    assert last["tool_calls"][0]["arguments"] == {"a": 1}


async def test_failures_raise_with_the_reason(gateway, upstream):
    with LLM(gateway.url) as llm:
        with pytest.raises(httpx.HTTPStatusError, match=r"400.*Unknown provider"):
            await asyncio.to_thread(lambda: list(llm.stream("Hi", provider="nobody")))
        upstream.script = lambda request: MockResponse("One two three.", disconnect_after=3)
        with pytest.raises(StreamError, match="was interrupted"):
            await asyncio.to_thread(lambda: list(llm.stream("Hi", provider="gr")))
        upstream.script = lambda request: SERVER_ERROR
        with pytest.raises(httpx.HTTPStatusError, match=r"502.*down"):
            await asyncio.to_thread(lambda: llm.chat("Hi", provider="c"))


@pytest.mark.parametrize("cut_after", [None, 1])
def test_stream_without_final_event_raises_stream_error(upstream, cut_after):
    upstream.pages["/v1/chat"] = MockResponse(raw=[b'data: {"delta": "One"}\n\n'] * 2, disconnect_after=cut_after)
    with LLM(upstream.url) as llm, pytest.raises(StreamError):
        list(llm.stream("Hi"))


async def test_api_key_is_read_from_environment(start_vendor_pool, monkeypatch):
    monkeypatch.setenv("MOEBUS_API_KEY", "the-admin-key")
    gateway = await start_vendor_pool(["groq"])
    with LLM(gateway.url) as llm, LLM(gateway.url, api_key="wrong") as unauthorized_client:
        assert list(await asyncio.to_thread(llm.capabilities)) == ["groq"]
        with pytest.raises(httpx.HTTPStatusError, match="401"):
            await asyncio.to_thread(unauthorized_client.capabilities)
