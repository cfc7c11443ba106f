"""Ingestion, trust scores and deletion, through the HTTP API."""

import json
import threading
import time

import pytest

from bus.protocols import Record
from tests.memory.support import API_PATHS, HARBOUR_FACT, HARBOUR_QUESTION, build_body, build_script
from tests.support.running import wait_until
from tests.support.scripted import MockResponse

CONFLICTING_FACT = "Quillon Harbour is guarded by Otto Brandt."


async def get_trust_scores(client):
    return {p["text"]: p["trust"] for p in (await client.search_memory(HARBOUR_QUESTION))["passages"]}


async def test_relevant_document_reaches_prompt_with_source(client):
    await client.ingest_document("port.md", f"{HARBOUR_FACT} " + "Ships moor along the quay. " * 20)
    prompt = (await client.send_chat(HARBOUR_QUESTION, "graph")).prompt
    assert HARBOUR_FACT in prompt and "source: port.md" in prompt
    assert "port.md" not in (await client.send_chat("How do I sort a list in Python?", "graph")).prompt
    assert "port.md" not in (await client.send_chat(HARBOUR_QUESTION, "cache")).prompt
    truncated = (await client.send_chat(HARBOUR_QUESTION, "brief")).prompt
    assert truncated.index("…") - truncated.index("[source: port.md") < 150
    result = await client.search_memory(HARBOUR_QUESTION)
    assert [entity["name"] for entity in result["entities"]] == ["Quillon Harbour", "Marta Voss"]
    assert [(e["from"], e["to"], e["source"]) for e in result["edges"]] == [
        ("quillon harbour", "marta voss", "port.md")
    ]
    assert (await client.search_memory(""))["edges"][0]["relation"] == "is guarded by"


async def test_entity_name_in_question_retrieves_passage(client):
    text = "Checkout is owned by the Payments team. It depends on Postgres, is written in Go and deployed twice a week."
    await client.ingest_document("services.md", text)
    assert await client.find_passages("Why does Checkout time out?") == [text]
    assert await client.find_passages("How do I undo a git checkout?") == []


async def test_document_update_replaces_passages_and_extracts_only_changes(client, upstream):
    await client.ingest_document("port.md", f"# Guards\n{HARBOUR_FACT}\n# People\nMarta Voss was born in Tallinn.")
    await client.ingest_document("port.md", f"# Guards\n{CONFLICTING_FACT}\n# People\nMarta Voss was born in Tallinn.")
    (source,) = (await client.request_json("GET", "/v1/memory"))["sources"]
    assert (source["passages"], source["facts"], source["unread"]) == (2, 2, 0)
    assert upstream.models_called == ["learner"] * 3
    assert f"# Guards\n{HARBOUR_FACT}" not in await client.find_passages(HARBOUR_QUESTION)


async def test_answer_passage_is_not_refreshed_by_repetition_or_redelivery(client, upstream):
    client, upstream.script = client.as_user("ann"), build_script(general=HARBOUR_FACT)
    first = await client.send_chat(HARBOUR_QUESTION, "graph")
    (original,) = (await client.search_memory(HARBOUR_QUESTION))["passages"]
    assert (original["text"], original["request"], original["model"]) == (HARBOUR_FACT, first.id, "learner@lab")
    assert "unverified" in (await client.send_chat("Tell me who guards Quillon Harbour", "graph")).prompt
    bus = client.gateway.edge.bus
    await bus.publish([Record("ingest", json.dumps(e).encode()) for e in await client.gateway.read_events("ingest")])
    await client.wait_until_idle()
    (current,) = (await client.search_memory(HARBOUR_QUESTION))["passages"]
    assert current["learned_at"] == original["learned_at"] and current["trust"] < original["trust"] <= 0.6

    await client.send_feedback(first.id)
    assert await client.find_passages(HARBOUR_QUESTION) == []


async def test_word_problem_and_translation_are_not_extracted(client, upstream):
    for question in ("Bo has 4 pens and buys 3. How many has he?", "Translate: Der Mond ist aus Käse."):
        await client.as_user("ann").send_chat(question, "graph")
    assert upstream.models_called == ["general"] * 2


async def test_document_overrides_answer_and_newer_document_lowers_trust_of_older(client, upstream):
    client, upstream.script = client.as_user("ann"), build_script(general=CONFLICTING_FACT)
    await client.send_chat(HARBOUR_QUESTION, "graph")
    await client.ingest_document("old.md", HARBOUR_FACT)
    assert await get_trust_scores(client) == {HARBOUR_FACT: pytest.approx(1, abs=0.01)}
    await client.ingest_document("new.md", CONFLICTING_FACT)
    result = await client.search_memory(HARBOUR_QUESTION)
    trust = {edge["source"]: edge["trust"] for edge in result["edges"] if edge["contradicted"]}
    assert trust["old.md"] < trust["new.md"] < 0.95
    for source in ("old.md", "new.md"):
        await client.delete_memory(source=source)
    assert await get_trust_scores(client) == {CONFLICTING_FACT: pytest.approx(0.6, abs=0.01)}


async def test_trust_decays_with_age_and_once_per_negative_rating(client):
    def build_answer_line(text, days):
        return json.dumps({"source": "x", "kind": "answer", "text": text, "learned_at": time.time() - days * 86400})

    await client.request_json(
        "POST",
        "/v1/memory/import",
        content=f"{build_answer_line(HARBOUR_FACT, 90)}\r\n\r\n{build_answer_line(CONFLICTING_FACT, 200)}",
    )
    await client.wait_until_idle()
    assert await get_trust_scores(client) == {HARBOUR_FACT: pytest.approx(0.6 / 2**0.5, abs=0.01)}
    await client.ingest_document("port.md", CONFLICTING_FACT)
    answer = await client.send_chat(HARBOUR_QUESTION, "sharing")
    for _ in range(2):
        await client.send_feedback(answer.id)
    assert await get_trust_scores(client) == {CONFLICTING_FACT: pytest.approx(0.86, abs=0.01)}


async def test_source_deletion_removes_derived_passages(client, upstream):
    await client.ingest_document("port.md", HARBOUR_FACT)
    upstream.script = build_script(general=f"{HARBOUR_FACT} Marta Voss was born in Tallinn.")
    await client.send_chat(HARBOUR_QUESTION, "sharing")
    assert "Marta Voss was born in Tallinn." in await client.find_passages("Where was Marta Voss born?")
    assert (await client.delete_memory(source="port.md"))["passages"] == 2
    assert await client.find_passages("Where was Marta Voss born?") == []


async def test_extraction_waits_for_idle_models_without_blocking_writes(start_memory_gateway, upstream):
    client, release = await start_memory_gateway(stage_concurrency=2), threading.Event()
    upstream.script = build_script(slow=MockResponse("Done.", release_event=release))
    await client.request_json("POST", "/v1/jobs", json=build_body(API_PATHS[0], "Hi", "slow@lab"))
    await wait_until(lambda: upstream.requests)
    for index in range(4):
        await client.request_json("POST", "/v1/memory", json={"source": f"{index}.md", "text": HARBOUR_FACT})

    async def is_fully_stored():
        return len(await client.find_passages(HARBOUR_QUESTION)) == 4

    await wait_until(is_fully_stored)
    assert upstream.models_called == ["slow"]
    release.set()
    await client.wait_until_idle()
    assert upstream.models_called == ["slow", *["learner"] * 4]


async def test_a_producer_can_publish_a_document(client):
    body = {"owner": "admin", "document": {"source": "feed", "text": HARBOUR_FACT}}
    await client.gateway.edge.bus.publish([Record("ingest", json.dumps(body).encode())])
    await client.wait_until_idle()
    assert await client.find_passages(HARBOUR_QUESTION) == [HARBOUR_FACT]


async def test_invalid_input_gets_400_with_cause(client):
    for method, path, options, cause in (
        ("POST", "/v1/memory", {"json": {"source": "a"}}, "text"),
        ("POST", "/v1/memory", {"json": {"source": "conversation", "text": "x"}}, "another name"),
        ("POST", "/v1/memory?source=a.pdf", {"content": b"not a PDF"}, "PDF"),
        ("POST", "/v1/memory/import", {"content": b'{"source": "a", "text": "b"}\n{"source": "a"}'}, "line 2"),
        ("POST", "/v1/memory/import", {"content": b'{"source": "a", "text": "b", "learned_at": 1.7e12}'}, "seconds"),
        ("DELETE", "/v1/memory", {}, "everything"),
        ("DELETE", "/v1/memory?everything=true&usr=ann", {}, "usr"),
    ):
        response = await client.send(method, path, **options)
        assert response.status_code == 400 and cause in response.json()["error"]["message"]
    assert await client.gateway.read_events("ingest") == []


async def test_owners_and_end_users_are_isolated_on_every_api(start_memory_gateway, upstream):
    client = await start_memory_gateway(cache={"semantic": True})
    admin = client.with_headers(x_api_key=client.gateway.edge.authenticator.local_token)
    ada, ada_rotated, bob = [await client.with_new_key(owner) for owner in ("ada", "ada", "bob")]
    await admin.ingest_document("all.md", "Lumen Bridge is guarded by Ines Ruiz.", shared=True)
    for data_owner, other_client in ((ada.as_user("ann"), ada.as_user("eve")), (ada, bob)):
        await data_owner.ingest_document("secret.md", HARBOUR_FACT)
        upstream.script = build_script(general="Marta Voss was born in Tallinn.")
        secrets = [await data_owner.post(path, build_body(path, HARBOUR_QUESTION, "both")) for path in API_PATHS]
        assert HARBOUR_FACT in secrets[0].prompt
        upstream.script = build_script()
        for path in API_PATHS:
            answer = await other_client.post(path, build_body(path, HARBOUR_QUESTION, "both"))
            assert "Voss" not in answer.text + answer.prompt
        for path in ("/v1/memory", "/v1/memory/search", "/v1/memory/search?q=Marta+Voss", "/v1/memory/export"):
            assert "secret.md" in (await data_owner.send("GET", path)).text
            body = (await other_client.send("GET", path)).text
            assert "secret.md" not in body and "Voss" not in body
        assert (await other_client.send_feedback(secrets[0].id)).status_code == 404
        await other_client.delete_memory(source="secret.md")
        await other_client.delete_memory(everything=True)
        assert HARBOUR_FACT in await data_owner.find_passages(HARBOUR_QUESTION)
        assert "Ines Ruiz" in (await other_client.send_chat("Who guards Lumen Bridge?")).prompt
    assert (await ada_rotated.send_chat(HARBOUR_QUESTION)).hit
    assert "Tallinn" not in (await ada.as_user("eve").send("GET", "/v1/memory/export?user=ann")).text
    for caller, method, path in (
        (bob, "GET", "/v1/memory/search?owner=ada"),
        (bob, "GET", "/v1/memory/export?owner=ada"),
        (bob, "DELETE", "/v1/memory?owner=*&everything=true"),
        (bob, "POST", "/v1/memory?owner=*&source=a"),
        (bob, "POST", "/v1/memory/import?owner=ada"),
        (bob, "POST", "/v1/memory/rebuild"),
        (ada.as_user("eve"), "GET", "/v1/memory/export?all_users=true"),
    ):
        assert (await caller.send(method, path)).status_code == 403, path


async def test_local_only_passages_are_visible_only_to_local_only_keys(start_memory_gateway, upstream):
    client = await start_memory_gateway(cache={"semantic": True})
    admin = client.with_headers(x_api_key=client.gateway.edge.authenticator.local_token)
    local, unrestricted = await client.with_new_key("ada", local_only=True), await client.with_new_key("ada")
    await unrestricted.ingest_document("open.md", "Lumen Bridge is guarded by Ines Ruiz.")
    await local.ingest_document("secret.md", HARBOUR_FACT)
    upstream.script = build_script(general="Marta Voss was born in Tallinn.")
    assert (
        HARBOUR_FACT in (await local.send_chat(HARBOUR_QUESTION, "sharing")).prompt
        and (await local.send_chat(HARBOUR_QUESTION, "sharing")).hit
    )
    assert "Ines Ruiz" in (await local.as_user("ann").send_chat("Who guards Lumen Bridge?")).prompt
    backup = (await admin.send("GET", "/v1/memory/export?owner=ada")).text
    assert "Tallinn" in backup and HARBOUR_FACT in backup

    async def assert_isolated():
        upstream.script = build_script()
        upstream.requests.clear()
        for question in ("Who is guarding Quillon Harbour?", HARBOUR_QUESTION):
            assert "Voss" not in (await unrestricted.send_chat(question, "sharing")).text
        assert not any("Voss" in request.text for request in upstream.requests)
        for path in ("/v1/memory", "/v1/memory/search", "/v1/memory/search?q=Marta+Voss", "/v1/memory/export"):
            body = (await unrestricted.send("GET", path)).text
            assert "secret.md" not in body and "Voss" not in body

    await assert_isolated()
    await unrestricted.delete_memory(everything=True)
    assert (
        await local.find_passages(HARBOUR_QUESTION) == []
        and not (await local.send_chat(HARBOUR_QUESTION, "sharing")).hit
    )
    await admin.request_json("POST", "/v1/memory/import?owner=ada", content=backup)
    await admin.wait_until_idle()
    assert HARBOUR_FACT in await local.find_passages(HARBOUR_QUESTION)
    await assert_isolated()
