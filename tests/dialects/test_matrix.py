"""Every client dialect with every upstream dialect, through the official SDKs."""

import asyncio
import json
import os
import re

import anthropic
import openai
import pytest

from tests.dialects.clients import CLIENTS, PNG, UPSTREAMS, ParsedReply
from tests.support.pipeline_config import REPLIES, TWO_PART_QUESTION
from tests.support.running import ROOT
from tests.support.scripted import MockResponse
from tests.support.scripted_dialects import SIGNATURE

CALLS = [("read", {"path": "a.txt"}), ("read", {"path": 'ü "b"\n.txt'})]
parametrize_clients = pytest.mark.parametrize("client", CLIENTS)


def extract_tool_results(body):
    """Map each tool call's `path` argument to its result in the upstream `body`. A result must follow its call."""
    paths, results = {}, {}
    for turn in body.get("input") or body["messages"]:
        blocks = turn["content"] if isinstance(turn.get("content"), list) else []
        for item in [turn, *blocks, *turn.get("tool_calls", ())]:
            call_id = next(
                (item[field] for field in ("call_id", "tool_use_id", "tool_call_id", "id") if field in item), None
            )
            if arguments := item.get("input") or item.get("function", item).get("arguments"):
                parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
                paths[call_id or len(paths)] = parsed["path"]
            elif item.get("role") == "tool" or item.get("type") in ("tool_result", "function_call_output"):
                results[paths[call_id or len(results)]] = item.get("output") or item["content"]
    return results


@pytest.mark.parametrize("dialect", UPSTREAMS)
@parametrize_clients
async def test_tool_loop_with_image_reasoning_and_parallel_calls(gateway, upstream, client, dialect):
    for stream in (False, True):
        conversation = CLIENTS[client](gateway.url, stream)
        conversation.add_user_message("What is in the files?", image=True)
        upstream.script = lambda request: MockResponse("Two files. 🙂", "I need both.", CALLS, usage=(31, 7))
        reply = await conversation.request_reply(f"m@{dialect}", ["read"])
        assert reply == ParsedReply("Two files. 🙂", "I need both.", CALLS, "tool_calls", (31, 7))
        first = upstream.requests[-1]
        assert all(text in first.text for text in ("Be brief.", "What is in the files?", PNG))
        assert '"required": ["path"]' in json.dumps(first.body["tools"])

        conversation.add_tool_results("alpha", "beta")
        upstream.script = lambda request: MockResponse("They hold alpha and beta.", usage=(60, 6))
        assert await conversation.request_reply(f"m@{dialect}", ["read"]) == ParsedReply(
            "They hold alpha and beta.", "", [], "stop", (60, 6)
        )
        second = upstream.requests[-1]
        assert extract_tool_results(second.body) == {CALLS[0][1]["path"]: "alpha", CALLS[1][1]["path"]: "beta"}
        assert "moebus" not in json.dumps(second.body)
        if dialect == "messages":
            signed_block = {"type": "thinking", "thinking": "I need both.", "signature": SIGNATURE}
            assert second.body["messages"][1]["content"][0] == signed_block
        if dialect == "responses":
            assert second.body["input"][1]["encrypted_content"] == SIGNATURE


@parametrize_clients
async def test_stop_reasons_are_translated_from_every_upstream(gateway, upstream, client):
    for stream in (False, True):
        conversation = CLIENTS[client](gateway.url, stream)
        for dialect in UPSTREAMS:
            for finish in ("stop", "length") if dialect == "ollama" else ("stop", "length", "content_filter"):
                upstream.script = lambda request, finish=finish: MockResponse("Once upon a time.", finish=finish)
                conversation.add_user_message("Go on.")
                reply = await conversation.request_reply(f"m@{dialect}")
                assert (reply.text, reply.finish) == ("Once upon a time.", finish), (stream, dialect)


@parametrize_clients
async def test_upstream_errors_raise_sdk_exceptions(gateway, upstream, client):
    sdk = anthropic if client == "messages" else openai
    for stream in (False, True):
        conversation = CLIENTS[client](gateway.url, stream)
        conversation.add_user_message("Hi")
        for dialect in UPSTREAMS:
            upstream.script = lambda request: MockResponse("that role is unheard of", status=400)
            with pytest.raises(sdk.BadRequestError, match="that role is unheard of"):
                await conversation.request_reply(f"m@{dialect}")
            upstream.script = lambda request: MockResponse("One two three four.", disconnect_after=2)
            with pytest.raises(sdk.APIError, match="was interrupted" if stream else "No model could answer"):
                await conversation.request_reply(f"m@{dialect}")
        with pytest.raises(sdk.NotFoundError):
            await conversation.request_reply("nobody")


@parametrize_clients
async def test_pipeline_serves_every_client_dialect(gateway, client):
    for stream in (False, True):
        conversation = CLIENTS[client](gateway.url, stream)
        conversation.add_user_message(f"{TWO_PART_QUESTION} {'Go on.' * stream}")
        reply = await conversation.request_reply("team")
        assert (reply.text, reply.finish) == (REPLIES["judge"], "stop")


async def test_documented_example_runs(start_gateway, capsys):
    os.environ["MOEBUS_URL"] = (await start_gateway(default_template="solo")).url
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/dialects.md").read_text(), re.DOTALL)
    await asyncio.to_thread(exec, example, {})
    assert capsys.readouterr().out.splitlines().count(REPLIES["general"]) == 3


async def test_both_sdks_list_and_fetch_models(gateway):
    for client in ("chat", "messages"):
        sdk = CLIENTS[client](gateway.url, False).sdk
        assert {"auto", "team", "general@lab"} <= {model.id async for model in sdk.models.list()}
        assert (await sdk.models.retrieve("general@lab")).id == "general@lab"
        with pytest.raises((openai.NotFoundError, anthropic.NotFoundError)):
            await sdk.models.retrieve("nobody")
