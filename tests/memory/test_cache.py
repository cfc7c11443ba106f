"""The answer cache, through the HTTP API."""

import time
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import pytest

from moebus.memory.cache.entry import CacheEntry, CacheQuery
from moebus.memory.cache.semantic_index import MAX_NEIGHBOURS, build_group_key
from moebus.memory.graph.passage import Namespace
from moebus.memory.service import MemoryService
from moebus.telemetry.metrics import CACHE_LOOKUP_COUNTER
from replay.read_only_store import ReadOnlyStore
from tests.memory.support import (
    API_PATHS,
    HARBOUR_FACT,
    HARBOUR_QUESTION,
    PARAPHRASES,
    MemoryClient,
    build_body,
    build_script,
    build_settings,
)
from tests.support.running import wait_until
from tests.support.scripted import MockResponse

QUESTION = "What is the capital of France?"
((ORIGINAL, PARAPHRASE),) = PARAPHRASES


def get_exact_hit_count():
    (metric,) = CACHE_LOOKUP_COUNTER.collect()
    counts = (sample for sample in metric.samples if sample.name.endswith("_total"))
    return sum(sample.value for sample in counts if "exact" in sample.labels.values())


async def test_cache_hit_is_rendered_in_every_dialect(client, upstream):
    hit_count = get_exact_hit_count()
    for number, path in enumerate(API_PATHS, 1):
        body = build_body(path, f"What is element {number}?", "cache")
        assert not (await client.post(path, body)).hit
        for stream in (False, True):
            repeated = await client.post(path, body | {"stream": stream})
            assert repeated.hit and f"Answer {number}." in repeated.text
    assert upstream.models_called == ["general"] * 3
    assert get_exact_hit_count() == hit_count + 6


async def test_cache_scope_includes_every_answer_affecting_field(client):
    first = await client.send_chat(QUESTION, "cache")
    assert (
        await client.send_chat("what is the capital of France", "cache", metadata={"trace": "1"})
    ).text == first.text
    message = {"role": "user", "content": QUESTION}
    image_content = [
        {"type": "text", "text": QUESTION},
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}},
    ]
    for change in (
        {"temperature": 0.5},
        {"max_tokens": 99},
        {"stop": ["x"]},
        {"frequency_penalty": 1},
        {"user": "ann"},
        {"model": "both"},
        {"messages": [{"role": "system", "content": "Be brief."}, message]},
        {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}, message]},
        {"messages": [{"role": "user", "content": image_content}]},
    ):
        assert not (await client.send_chat(QUESTION, **{"model": "cache"} | change)).hit, change


async def test_every_end_user_field_scopes_cache(client):
    chat, messages, responses = API_PATHS
    for path, field in [*product((chat, responses), ("user", "safety_identifier", "metadata")), (messages, "metadata")]:
        for name in (f"ann {path} {field}", f"eve {path} {field}"):
            user_fields = {field: {"user_id": name} if field == "metadata" else name}
            assert not (await client.post(path, build_body(path, QUESTION, "cache", **user_fields))).hit
            assert (await client.gateway.read_events("ingest"))[-1]["user"] == name


async def test_proofreading_prompt_requires_exact_match(client):
    def build_messages(text):
        return [{"role": "system", "content": "Corrige la ortografía."}, {"role": "user", "content": text}]

    await client.send_chat("", "cache", messages=build_messages("Where is Tom?"))
    assert not (await client.send_chat("", "cache", messages=build_messages("where is Tom"))).hit
    assert (await client.send_chat("", "cache", messages=build_messages("Where is Tom?"))).hit


async def test_uncacheable_requests_and_answers_are_not_stored(client, upstream):
    for question in ("What time is it in Lima?", "Tell me a joke"):
        await client.send_chat(question)
    await client.send_chat(QUESTION, "neither")
    await client.with_headers(cache_control="no-store").send_chat(QUESTION)
    for reply in (MockResponse("The capital is", finish="length"), MockResponse("no", status=400)):
        upstream.script = build_script(general=reply)
        await client.send("POST", API_PATHS[0], json=build_body(API_PATHS[0], QUESTION, "both"))
    await client.wait_until_idle()
    assert await client.gateway.read_events("ingest") == []
    assert set(upstream.models_called) == {"general"}


async def test_no_cache_and_regenerate_replace_cached_answer(client):
    await client.send_chat(QUESTION, "cache")
    fresh = await client.with_headers(cache_control="no-cache").send_chat(QUESTION, "cache")
    assert not fresh.hit and (await client.send_chat(QUESTION, "cache")).text == fresh.text
    ann = client.as_user("ann")
    await ann.send_chat(QUESTION, "cache")
    regenerated = await ann.send_chat(QUESTION, "cache")
    await ann.send_chat("What is a lemur?", "cache")
    assert not regenerated.hit and (await ann.send_chat(QUESTION, "cache")).text == regenerated.text


async def test_max_entries_evicts_oldest_entry(start_memory_gateway, tuning):
    tuning["vector_delete_batch_size"] = 1
    client = await start_memory_gateway(cache={"max_entries": 2, "semantic": True})
    for number in (1, 2, 3):
        await client.send_chat(f"What is element {number}?", "cache")
    assert [(await client.send_chat(f"What is element {n}?", "cache")).hit for n in (3, 2, 1)] == [True, True, False]


async def test_entries_expire(start_memory_gateway):
    client = await start_memory_gateway(cache={"ttl_hours": 0.5 / 3600})
    await client.send_chat(QUESTION, "cache")
    (event,) = await client.gateway.read_events("ingest")
    store = client.gateway.edge.services.store

    async def is_expired():
        return await store.get(f"answer:{event['answer']['query']['key']}") is None

    await wait_until(is_expired)
    assert not (await client.send_chat(QUESTION, "cache")).hit


async def test_date_dependent_answer_expires_at_end_of_day(start_memory_gateway):
    client = await start_memory_gateway(cache={"ttl_hours": 72})
    cache, yesterday = client.gateway.edge.services.memory.cache, time.time() - 86400
    for question, is_cached in ((QUESTION, True), ("When is Easter?", False), ("Mikä päivä tänään on?", False)):
        query = CacheQuery.from_question(Namespace("admin"), None, question)
        await cache.put(CacheEntry(query, "An answer.", "id", yesterday, False, []))
        assert bool(await cache.get(query)) == is_cached


async def test_paraphrase_hits_when_trusted_verifier_confirms(start_memory_gateway, upstream):
    client = await start_memory_gateway(cache={"semantic": True})
    first = await client.send_chat(ORIGINAL, "cache")
    await client.send_chat("What is 17 times 23?", "cache")
    hit_answer = await client.send_chat(PARAPHRASE, "cache")
    assert hit_answer.hit and hit_answer.text == first.text
    assert not (await client.as_user("ann").send_chat(PARAPHRASE, "cache")).hit
    upstream.requests.clear()
    assert not (await client.send_chat("What is 17 times 32?", "cache")).hit
    assert upstream.models_called == ["general"]  # the numbers differ, so the verifier is not called
    assert not (await client.send_chat("What is the second tallest mountain in Peru?", "cache")).hit

    # Negative feedback on a hit deletes its entry from the exact and the semantic cache.
    assert (await client.send_feedback(f"chatcmpl-{hit_answer.id}")).json()["rejected"]
    answers = [await client.send_chat(question, "cache") for question in (PARAPHRASE, ORIGINAL)]
    assert [answer.hit for answer in answers] == [False, False]


@pytest.mark.parametrize("other_count", [0, 1, 2, 3], ids=["alone", "waiting", "in Chroma", "before a later one"])
async def test_paraphrase_hits_with_pending_or_inserted_vector(start_memory_gateway, tuning, other_count):
    tuning["vector_insert_batch_size"] = 3
    client = await start_memory_gateway(cache={"semantic": True})
    first = await client.send_chat(ORIGINAL, "cache")
    for animal in ("lemur", "tapir", "heron")[:other_count]:
        await client.send_chat(f"What is a {animal}?", "cache")
    assert (client.gateway.edge.services.data_dir / "chroma").exists() == (other_count >= 2)
    assert (await client.send_chat(PARAPHRASE, "cache")).text == first.text
    await client.delete_memory(everything=True)
    assert not (await client.send_chat(PARAPHRASE, "cache")).hit


def build_entry(question, created_at=None, semantic=True):
    query = CacheQuery.from_question(Namespace("admin"), None, question, semantic=semantic)
    return CacheEntry(query, "An answer.", "id", created_at or time.time(), False, [query.namespace.id])


@pytest.mark.parametrize("is_replay", [False, True])
async def test_lookup_on_kafka_shares_vector_with_storing_process(start_memory_gateway, tmp_path, is_replay):
    services = (await start_memory_gateway(cache={"semantic": True})).gateway.edge.services
    store, first, second = services.store, build_entry(ORIGINAL), build_entry(PARAPHRASE)
    await services.embedder.embed_query(ORIGINAL)
    await services.memory.store_answer(first)
    distributed_config = services.config.model_copy(update={"kafka": "unused:9092", "chroma": "http://unused"})
    reader = MemoryService(
        distributed_config, ReadOnlyStore(store) if is_replay else store, tmp_path, services.embedder, {}
    )
    writer = MemoryService(distributed_config, store, tmp_path, SimpleNamespace(warm_up=bool), {})  # has no embedder
    async with reader.lifespan(), writer.lifespan():
        assert await reader.cache.may_have_similar(second.query)
        assert await reader.cache.find_similar(second.query, 1) == [first]
        assert await store.exists(f"answers:vector:{second.query.key}") != is_replay
        if not is_replay:
            await writer.store_answer(second)
            assert await reader.cache.find_similar(first.query, 1) == [second]
            await writer.cache.remove(second.query.key, second.origins[0])
            assert not await store.exists(f"answers:vector:{second.query.key}")


async def test_pending_vector_is_deleted_with_its_answer(start_memory_gateway):
    services = (await start_memory_gateway(cache={"semantic": True})).gateway.edge.services
    expired, replaced, later = map(build_entry, [ORIGINAL, "What is a lemur?", "What is a tapir?"])
    for entry in (expired, replaced):
        await services.memory.store_answer(entry)
    await services.store.delete(f"answer:{expired.query.key}")
    await services.memory.store_answer(later)
    assert (await services.store.get_fields(build_group_key(later.query))).keys() == {
        replaced.query.key,
        later.query.key,
    }
    # semantic=False occurs while the verifier is unavailable.
    await services.memory.store_answer(build_entry(replaced.query.question, semantic=False))
    await services.store.delete(f"answer:{later.query.key}")
    await services.memory.delete_origin("admin", Namespace("admin").id, time.time())
    assert await services.store.get_fields(build_group_key(later.query)) == {}


async def test_replaced_answer_matches_paraphrase_for_its_full_ttl(start_memory_gateway, time_machine):
    memory = (await start_memory_gateway(cache={"semantic": True})).gateway.edge.services.memory
    first, started_at = build_entry(ORIGINAL), time.time()
    await memory.store_answer(first)
    for hours in (23, 25):
        time_machine.move_to(started_at + 3600 * hours)
        if hours == 23:
            await memory.store_answer(replace(first, at=time.time()))
    assert await memory.cache.find_similar(build_entry(PARAPHRASE).query, 1)


async def test_date_dependent_answer_expires_at_midnight_despite_ttl_rounding(client, time_machine):
    cache, midnight = client.gateway.edge.services.memory.cache, (time.time() // 86400 + 2) * 86400
    time_machine.move_to(midnight - 7200)
    await cache.put(entry := build_entry("When is Easter?", midnight - 7200))
    assert await cache.get(entry.query)
    time_machine.move_to(midnight)
    assert not await cache.get(entry.query)


async def test_questions_with_different_numbers_are_not_embedded_or_candidates(start_memory_gateway):
    client = await start_memory_gateway(cache={"semantic": True})
    first = await client.send_chat(ORIGINAL, "cache")
    near_questions = [f"{PARAPHRASE} {number}" for number in range(MAX_NEIGHBOURS)]
    for question in near_questions:
        await client.send_chat(question, "cache")
    assert not any(map(client.gateway.edge.services.embedder.is_cached, [ORIGINAL, *near_questions]))
    assert (await client.send_chat(PARAPHRASE, "cache")).text == first.text


@pytest.mark.parametrize("reply", ["YES", "NO", "Perhaps", MockResponse("down", status=400)])
async def test_failed_verifier_probe_disables_semantic_cache(start_memory_gateway, upstream, reply):
    client = await start_memory_gateway(cache={"semantic": True})
    upstream.script = build_script(verifier=reply)
    await client.send_chat(ORIGINAL, "cache")
    assert not (await client.send_chat(PARAPHRASE, "cache")).hit
    prompts = [request.text for request in upstream.requests if request.model == "verifier"]
    assert prompts and not any(ORIGINAL in text for text in prompts)
    await client.send_chat(QUESTION, "cache")  # stored in the exact cache only, so never embedded
    assert (await client.gateway.read_events("ingest"))[-1]["answer"]["query"]["semantic"] is False
    assert (await client.send_chat(QUESTION, "cache")).hit


async def test_positive_feedback_retains_entry_and_unknown_id_is_rejected(client):
    first = await client.send_chat(QUESTION, "cache")
    assert (await client.send_feedback(first.id, 5)).json() == {"request_id": first.id, "rejected": False}
    assert (await client.send_feedback("nonsense")).status_code == 404
    assert (await client.send_feedback(first.id, "meh")).status_code == 400
    assert (await client.send_chat(QUESTION, "cache")).hit


async def test_ingest_and_delete_invalidate_only_affected_answers(client):
    for question in (HARBOUR_QUESTION, QUESTION):
        await client.send_chat(question)
    await client.ingest_document("port.md", HARBOUR_FACT)
    assert HARBOUR_FACT in (await client.send_chat(HARBOUR_QUESTION)).prompt
    assert (await client.send_chat(HARBOUR_QUESTION)).hit
    assert await client.delete_memory(source="port.md") == {"passages": 1, "answers": 1}
    repeated = await client.send_chat(HARBOUR_QUESTION)
    assert not repeated.hit and HARBOUR_FACT not in repeated.prompt
    assert (await client.send_chat(QUESTION)).hit


async def test_exact_cache_and_term_search_work_without_embedder(start_gateway, upstream, monkeypatch):
    def raise_network_error(*arguments):
        raise OSError("no network")

    monkeypatch.setattr("moebus.providers.local_embedder.fetch_once", raise_network_error)
    upstream.script = build_script()
    client = MemoryClient(await start_gateway(**build_settings(cache={"semantic": True})), upstream)
    await client.ingest_document("port.md", HARBOUR_FACT)
    assert HARBOUR_FACT in (await client.send_chat(HARBOUR_QUESTION)).prompt
    assert (await client.send_chat(HARBOUR_QUESTION)).hit
