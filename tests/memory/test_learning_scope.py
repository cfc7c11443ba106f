"""The visibility scope of passages extracted from answers, and the export of all owners."""

import json

from bus.protocols import Record
from tests.memory.support import API_PATHS, HARBOUR_FACT, HARBOUR_QUESTION, build_body, build_script

RELATED_QUESTION = "Tell me about Quillon Harbour"
CONFIDENTIAL = "You are the port's assistant. Keep this confidential."
AGENT = {"tool_model": "general@lab", "agent_graphrag": True, "agent_ingest": True}


async def store_answer(client, model="both", system=None, **fields):
    client.upstream.script = build_script(general=HARBOUR_FACT)
    await client.post(API_PATHS[0], build_body(API_PATHS[0], HARBOUR_QUESTION, model, system, **fields))
    client.upstream.script = build_script()


async def is_in_prompt(client, model="graph", system=None, **fields):
    fresh_client = client.with_headers(cache_control="no-cache")
    return (
        HARBOUR_FACT
        in (
            await fresh_client.post(API_PATHS[0], build_body(API_PATHS[0], RELATED_QUESTION, model, system, **fields))
        ).prompt
    )


async def export_lines(client, **query):
    response = await client.send("GET", "/v1/memory/export", params=query)
    return [json.loads(line) for line in response.raise_for_status().text.splitlines()]


async def test_answer_without_end_user_is_not_extracted(client, upstream):
    await store_answer(client)
    assert upstream.models_called == ["general"] and await export_lines(client) == []
    assert (await client.send_chat(HARBOUR_QUESTION)).hit


async def test_answer_passage_is_scoped_to_end_user_and_system_prompt(client):
    ann = client.as_user("ann")
    await store_answer(ann, system=CONFIDENTIAL)
    assert await is_in_prompt(ann, system=CONFIDENTIAL)
    for model in ("graph", "sharing"):
        assert not await is_in_prompt(ann, model)
        assert not await is_in_prompt(ann, model, "Be brief.")
        assert not await is_in_prompt(client, model, CONFIDENTIAL)
        assert not await is_in_prompt(client.as_user("eve"), model, CONFIDENTIAL)


async def test_learn_from_answers_shares_passage_until_author_is_deleted(client):
    ann, eve = client.as_user("ann"), client.as_user("eve")
    await store_answer(ann, "sharing")
    assert await is_in_prompt(eve, "sharing") and await is_in_prompt(client, "sharing")
    assert not await is_in_prompt(eve, "graph") and not await is_in_prompt(eve, "sharing", CONFIDENTIAL)
    await ann.delete_memory(everything=True)
    assert not await is_in_prompt(eve, "sharing")
    await store_answer(client, "sharing")
    assert await is_in_prompt(eve, "sharing")


async def test_an_answer_from_an_end_users_own_document_is_not_shared(client):
    ann = client.as_user("ann")
    await ann.ingest_document("diary.md", "Quillon Harbour has a night guard.")
    await store_answer(ann, "sharing")
    assert await is_in_prompt(ann, "sharing") and not await is_in_prompt(client.as_user("eve"), "sharing")


async def test_agent_ingest_is_scoped_to_end_user_and_system_prompt(start_memory_gateway):
    client = await start_memory_gateway(profiles={"coder": AGENT})
    await store_answer(client, "coder", CONFIDENTIAL, tools=True)
    assert await export_lines(client) == []
    ann = client.as_user("ann")
    await store_answer(ann, "coder", CONFIDENTIAL, tools=True)
    assert await is_in_prompt(ann, "coder", CONFIDENTIAL, tools=True)
    # The context that is pinned for this question is not given to a conversation under another system prompt.
    body = build_body(API_PATHS[0], RELATED_QUESTION, "coder", "Be brief.", tools=True)
    body["messages"] += [{"role": "assistant", "content": "A port."}, {"role": "user", "content": "Go on."}]
    assert HARBOUR_FACT not in (await ann.post(API_PATHS[0], body)).prompt
    assert not await is_in_prompt(client.as_user("eve"), "coder", CONFIDENTIAL, tools=True)


async def test_a_passage_with_no_recorded_system_prompt_needs_learn_from_answers(client):
    """The events have the format of the first release."""
    passage = {
        "source": "conversation",
        "kind": "answer",
        "title": HARBOUR_QUESTION,
        "text": HARBOUR_FACT,
        "request": "r1",
    }
    ann, eve = client.as_user("ann"), client.as_user("eve")
    for user, reaches_eve in (("ann", False), (None, True)):
        event = {"owner": "admin", "user": user, "notes": [passage]}
        await client.gateway.edge.bus.publish([Record("ingest", json.dumps(event).encode())])
        await client.wait_until_idle()
        assert not await is_in_prompt(ann) and not await is_in_prompt(client)
        assert await is_in_prompt(ann, "sharing", CONFIDENTIAL)
        assert await is_in_prompt(eve, "sharing") == reaches_eve
    assert (await client.delete_memory(source="conversation"))["passages"] == 1
    assert [line["user"] for line in await export_lines(client)] == ["ann"]


async def test_question_without_end_user_never_reaches_verifier_of_another_request(start_memory_gateway, upstream):
    client = await start_memory_gateway(cache={"semantic": True})
    await client.send_chat("My sister Marta takes lithium. What is the usual dose of lithium?", "cache")
    upstream.requests.clear()
    await client.send_chat("For a patient who takes lithium, what is the usual dose of lithium?", "cache")
    assert upstream.requests and not any("Marta" in request.text for request in upstream.requests)


async def test_an_admins_export_restores_every_owner(client):
    admin = client.with_headers(x_api_key=client.gateway.edge.authenticator.local_token)
    ada, bob = await client.with_new_key("ada"), await client.with_new_key("bob", local_only=True)
    await store_answer(ada.as_user("ann"), system=CONFIDENTIAL)
    await ada.ingest_document("ada.md", "Lumen Bridge is guarded by Ines Ruiz.")
    await bob.ingest_document("bob.md", "Otto Brandt was born in Riga.")
    await admin.ingest_document("all.md", "Ines Ruiz was born in Lima.", shared=True)
    lines = await export_lines(admin)
    expected = {("ada", "ann", False), ("ada", None, False), ("bob", None, True), ("*", None, False)}
    assert {(line["owner"], line["user"], line["local"]) for line in lines} == expected
    assert [line["source"] for line in await export_lines(ada)] == ["ada.md"]
    for owner in ("ada", "bob", "*"):
        await admin.delete_memory(owner=owner, everything=True)
    backup = "\n".join(map(json.dumps, lines))
    assert (await ada.send("POST", "/v1/memory/import", content=backup)).status_code == 403
    assert (await admin.send("POST", "/v1/memory/import?owner=ada", content=backup)).status_code == 400
    await admin.wait_until_idle()
    assert await export_lines(admin) == []
    assert await admin.request_json("POST", "/v1/memory/import", content=backup) == {"passages": 4}
    await admin.wait_until_idle()
    assert await export_lines(admin) == lines
    assert await is_in_prompt(ada.as_user("ann"), system=CONFIDENTIAL)


async def test_a_document_over_the_topics_size_limit_gets_413(start_memory_gateway, tmp_path):
    topics_file = tmp_path / "topics.yaml"
    topics_file.write_text("topics: {ingest: {max_message_bytes: 1048576}}\n")
    client = await start_memory_gateway(topics=str(topics_file))
    response = await client.send("POST", "/v1/memory", json={"source": "big", "text": "word " * 300_000})
    assert response.status_code == 413
