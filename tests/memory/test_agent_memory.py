"""The cache and the graph for coding agents."""

import pytest

from tests.memory.support import API_PATHS, HARBOUR_FACT, HARBOUR_QUESTION, build_body, build_script
from tests.support.scripted import MockResponse

FLAGS = {"agent_cache": True, "agent_graphrag": True, "agent_ingest": True}
QUESTION = "What does the parser do?"
CHAT = API_PATHS[0]


@pytest.fixture
async def client(start_memory_gateway):
    plain = {"tool_model": "general@lab"}
    forced = plain | FLAGS | {"tool_choice": "required"}
    return await start_memory_gateway(profiles={"plain": plain, "coder": plain | FLAGS, "forced": forced})


def build_turn(question=QUESTION, model="coder", workspace="/home/ann/my project", path=CHAT, **fields):
    system = f"You are an agent.\nWorking directory: {workspace}\nPlatform: linux" if workspace else "You are an agent."
    return path, build_body(path, question, model, system, tools=True, **fields)


def append_tool_result(body, name="read"):
    call = {"id": "call_1", "type": "function", "function": {"name": name, "arguments": "{}"}}
    tool_messages = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "ok"},
    ]
    return CHAT, body | {"messages": [*body["messages"], *tool_messages]}


async def test_promoted_answer_is_served_on_every_api(client):
    for number, path in enumerate(API_PATHS, 1):
        assert not (await client.post(*build_turn(f"What does module {number} do?", path=path))).hit
        for stream in (False, True):
            repeated = await client.post(*build_turn(f"what does module {number} do", path=path, stream=stream))
            assert repeated.hit and f"Answer {number}." in repeated.text
    confidences = [
        event["answer"]["confidence"] for event in await client.gateway.read_events("ingest") if event["answer"]
    ]
    assert confidences == [0.6, 0.9] * 3


@pytest.mark.parametrize(
    ("score", "expected_confidence"), [("SCORE: 2", 0.0), ("SCORE: 6", 0.6), ("Hard to say.", 0.6)]
)
async def test_unpromoted_answer_is_not_served_or_extracted(client, upstream, score, expected_confidence):
    upstream.script = build_script(scorer=score)
    await client.post(*build_turn())
    assert (await client.gateway.read_events("ingest"))[-1]["answer"]["confidence"] == expected_confidence
    assert not (await client.post(*build_turn())).hit
    assert "learner" not in upstream.models_called


async def test_uncacheable_or_differently_scoped_request_misses(client):
    for uncacheable in (
        build_turn("Fix the parser"),
        build_turn(workspace=None),
        build_turn(model="plain"),
        build_turn(model="forced"),
    ):
        await client.post(*uncacheable)
        assert not (await client.post(*uncacheable)).hit
    await client.post(*build_turn())
    for other_scope in (
        build_turn(workspace="/home/ann/my other"),
        build_turn(tool_choice="required"),
        build_turn(user="eve"),
    ):
        assert not (await client.post(*other_scope)).hit
    assert not (await client.post(*append_tool_result(build_turn()[1]))).hit
    assert not (await (await client.with_new_key("bob")).post(*build_turn())).hit


async def test_cache_key_includes_editor_selection(client):
    questions = [f"<system-reminder>Selected: {name}()</system-reminder>What does this do?" for name in ("f", "g", "f")]
    assert [(await client.post(*build_turn(question))).hit for question in questions] == [False, False, True]


async def test_answer_after_tool_calls_is_stored_unless_tool_is_mcp(client, upstream):
    upstream.script = build_script(general=HARBOUR_FACT)
    await client.post(*append_tool_result(build_turn(HARBOUR_QUESTION)[1], "mcp__port__guards"))
    assert await client.gateway.read_events("ingest") == []
    client = client.as_user("ann")
    await client.post(*append_tool_result(build_turn(HARBOUR_QUESTION)[1]))
    assert await client.find_passages(HARBOUR_QUESTION) == [HARBOUR_FACT]
    assert (await client.post(*build_turn(HARBOUR_QUESTION))).hit


async def test_conversation_context_is_pinned_until_source_is_deleted(client, upstream):
    upstream.script = build_script(general=MockResponse(calls=[("read", {})], finish="tool_calls"))
    await client.ingest_document("port.md", HARBOUR_FACT)
    assert HARBOUR_FACT not in (await client.post(*build_turn(HARBOUR_QUESTION, "plain"))).prompt
    for path in reversed(API_PATHS):
        assert HARBOUR_FACT in (await client.post(*build_turn(HARBOUR_QUESTION, path=path))).prompt
    first_system = upstream.requests[-1].body["messages"][0]
    await client.ingest_document("news.md", "Quillon Harbour is guarded by Otto Brandt.")
    follow_up = append_tool_result(build_turn(HARBOUR_QUESTION)[1])
    await client.post(*follow_up)
    assert upstream.requests[-1].body["messages"][0] == first_system
    await client.delete_memory(source="port.md")
    assert HARBOUR_FACT not in (await client.post(*follow_up)).prompt
