"""Sampled, unverified, regenerated and corrected answers are excluded from the cache and the graph."""

import asyncio
import json
import threading

import pytest

from moebus.memory import review
from moebus.memory.durability import is_clearly_durable
from tests.memory.support import (
    API_PATHS,
    HARBOUR_FACT,
    HARBOUR_QUESTION,
    PARAPHRASES,
    TUNING,
    MemoryClient,
    build_body,
    build_reviewer,
    build_script,
    build_settings,
)
from tests.memory.test_learning_scope import RELATED_QUESTION, export_lines, is_in_prompt, store_answer
from tests.support import pipeline_config
from tests.support.running import run_command, run_gateway, wait_until, write_config
from tests.support.scripted import MockResponse

QUESTION = "What is the capital of France?"
GERMAN_QUESTION = "Wer bewacht Quillon Harbour?"
WORKSPACE = "You are an agent.\nWorking directory: /srv/port"
AGENT = {"tool_model": "general@lab", "agent_cache": True, "agent_graphrag": True, "agent_ingest": True}


def build_messages(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


@pytest.mark.parametrize(
    "question",
    [
        QUESTION,
        HARBOUR_QUESTION,
        "what's a lemur",
        "What is 17 times 23?",
        "Who wrote Dune?",
        "Where was Marta Voss born?",
        "How many legs does a spider have?",
        "How does a transistor work?",
        "How do I sort a list in Python?",
        "When did World War II end?",
        "What year did the Berlin Wall fall?",
        "Who was the first person on the moon?",
        "How many planets are in the solar system?",
        "Which planet is the largest?",
        "What is the tallest mountain in Peru?",
        "What is the height of Mount Kenya?",
        "What is the Pythagorean theorem?",
        "What is Apache Kafka?",
        "What language is spoken in Brazil?",
        "Why do leaves change colour?",
        "Is a tomato a fruit?",
        "Explain how a hash table works.",
    ],
)
def test_time_invariant_question_skips_reviewer(question):
    assert is_clearly_durable(question, "An answer.", ["Be brief."])
    assert not is_clearly_durable(question, "An answer.", ["You narrate a fantasy game."])
    assert not is_clearly_durable(question, "An answer.", ["Du bist ein Zauberer in Mittelerde."])
    assert not is_clearly_durable(question, "As of this morning, 12.", [])
    assert not is_clearly_durable(question, "It is 14:05.", [])


@pytest.mark.parametrize(
    "question",
    [
        "Wie steht der DAX gerade?",
        "And in Hamburg?",
        "How is the DAX doing?",
        "What is gold doing?",
        "What is Tesla worth?",
        "What is Bitcoin at?",
        "Who leads the Premier League?",
        "Who is the CEO of Siemens?",
        "Who is Prime Minister?",
        "Is the M25 congested?",
        "How long is the wait at Heathrow?",
        "Where is the ISS?",
        "What is the temperature in Oslo?",
        "What is Tokyo time?",
        "what is oslo temperature",
        "What is Delhi AQI?",
        "What are Arsenal fixtures?",
        "What is the height of the tide in Dover?",
        "What is the depth of snow in Zermatt?",
        "What is the length of the wait at Heathrow?",
        "When did the train leave?",
        "What is the capital of my kingdom?",
        "Spin a yarn about a lighthouse keeper.",
        "Suppose Lyon ruled. What is the capital of France?",
    ],
)
def test_unrecognized_question_requires_reviewer(question):
    assert not is_clearly_durable(question, "An answer.", [])


def test_answer_from_documents_skips_reviewer():
    question, documents = "How long is the warranty of the Kestrel?", "The Kestrel has a warranty of three years."
    assert is_clearly_durable(question, "It is three years.", [], documents)
    assert not is_clearly_durable(question, "It is three years.", [])
    assert not is_clearly_durable(question, "Dealers quote about five years.", [], documents)


async def test_sampled_answer_is_neither_served_nor_stored_on_any_api(start_memory_gateway):
    client = await start_memory_gateway(profiles={"coder": AGENT})
    for path in API_PATHS:
        for fields in ({"model": "both"}, {"model": "coder", "system": WORKSPACE, "tools": True}):
            body = build_body(path, QUESTION, **fields, temperature=0.7)
            assert [(await client.post(path, body)).hit for _ in range(2)] == [False, False]
    assert await client.gateway.read_events("ingest") == []
    for fields in ({"temperature": 0}, {"temperature": 1, "seed": 7}):
        assert [(await client.send_chat(QUESTION, **fields)).hit for _ in range(2)] == [False, True]


@pytest.mark.parametrize("fields", [{"temperature": 1}, {}])
def test_equal_batch_lines_are_separate_samples(tmp_path, upstream, fields):
    upstream.script = build_script()
    write_config(tmp_path, pipeline_config.build_config(upstream, **build_settings()))
    jobs = [pipeline_config.build_chat_body(QUESTION, "cache", id=f"job-{index}", **fields) for index in range(12)]
    (tmp_path / "jobs.jsonl").write_text("\n".join(map(json.dumps, jobs)))
    output = run_command(tmp_path, "submit", "jobs.jsonl", "--concurrency", "2").stdout
    assert len({json.loads(line)["answer"] for line in output.splitlines()}) == 12


@pytest.mark.parametrize("models", [[{"model": "main"}], []], ids=["alias", "registry"])
async def test_the_cache_scope_includes_the_resolved_models(tmp_path, upstream, models):
    upstream.script = lambda request: f"From {request.model}."
    for model, expected_hit in (("old", False), ("old", True), ("new", False)):
        config = build_settings(
            templates={"both": {"experts": {"general": {"models": models}}}},
            aliases={"main": [f"{model}@lab"]},
            models=[{"model": "other@lab" if models else f"{model}@lab"}],
        )
        async with run_gateway(tmp_path, pipeline_config.build_config(upstream, tuning=TUNING, **config)) as instance:
            answer = await MemoryClient(instance, upstream).send_chat(QUESTION)
        assert (answer.text, answer.hit) == (f"From {model}.", expected_hit)


@pytest.mark.parametrize(
    ("verifier", "is_stored"),
    [
        (build_reviewer("Stands, lasting."), True),
        (build_reviewer("STANDS TEMPORARY"), False),
        (build_reviewer("STANDS FICTION"), False),
        (build_reviewer("It STANDS, but is not LASTING"), False),
        ("YES", False),
        ("STANDS LASTING", False),  # fails the probe
        (MockResponse("down", status=400), False),
    ],
)
async def test_non_english_answer_is_stored_only_on_trusted_verdict(client, upstream, verifier, is_stored):
    upstream.script = build_script(general=HARBOUR_FACT, verifier=verifier)
    ann = client.as_user("ann")
    await ann.send_chat(GERMAN_QUESTION)
    assert bool(await export_lines(client)) == bool(await client.gateway.read_events("ingest")) == is_stored
    assert (await ann.with_headers(cache_control="max-stale").send_chat(GERMAN_QUESTION)).hit == is_stored


@pytest.mark.parametrize("cache_control", ["", "no-cache"])
@pytest.mark.parametrize(
    "fields", [{"model": "both"}, {"model": "graph"}, {"model": "coder", "system": WORKSPACE, "tools": True}]
)
async def test_regenerate_omits_previous_answer_from_prompt_and_invalidates_it(
    start_memory_gateway, fields, cache_control
):
    ann = (await start_memory_gateway(profiles={"coder": AGENT})).as_user("ann")
    await store_answer(ann, **fields)
    assert [line["text"] for line in await export_lines(ann)] == [HARBOUR_FACT]
    repeated = await ann.with_headers(cache_control=cache_control).post(
        API_PATHS[0], build_body(API_PATHS[0], HARBOUR_QUESTION, **fields)
    )
    assert not repeated.hit and HARBOUR_FACT not in repeated.prompt and await export_lines(ann) == []
    await ann.request_json("POST", "/v1/memory/rebuild")
    assert await export_lines(ann) == []


async def test_regenerate_invalidates_passage_repeated_by_rejected_answer(client, upstream):
    ann = client.as_user("ann")
    await store_answer(ann)
    assert [HARBOUR_FACT in (await ann.send_chat("Who guards Quillon?")).prompt for _ in range(2)] == [
        True,
        True,
    ]  # not repeated
    upstream.script = build_script(general=HARBOUR_FACT)
    assert [HARBOUR_FACT in (await ann.send_chat(RELATED_QUESTION)).prompt for _ in range(2)] == [True, False]
    assert not (await ann.send_chat(HARBOUR_QUESTION)).hit


@pytest.mark.parametrize(
    ("verifier", "cache_control", "is_valid"),
    [
        (build_reviewer("STANDS OTHER"), "", True),
        (build_reviewer("DISPUTED LASTING"), "", False),
        ("Hello there.", "", False),
        (build_reviewer("STANDS OTHER"), "no-store", False),
    ],
)
async def test_follow_up_invalidates_answer_unless_reviewer_confirms_it(
    client, upstream, verifier, cache_control, is_valid
):
    ann = client.as_user("ann")
    await store_answer(ann)
    await ann.send_chat(QUESTION)
    upstream.script = build_script(verifier=verifier)
    messages = build_messages(HARBOUR_QUESTION, f"<think>Hm.</think>{HARBOUR_FACT}", "Ei, tuo on väärin.")
    await ann.with_headers(cache_control=cache_control).send_chat("", messages=messages)
    assert bool(await export_lines(ann)) == is_valid
    assert (await ann.send_chat(HARBOUR_QUESTION)).hit == is_valid
    assert (await ann.send_chat(QUESTION)).hit


async def test_late_correction_invalidates_answers_of_all_earlier_turns(client, upstream):
    ann, texts = client.as_user("ann"), []
    for question, answer in (
        (HARBOUR_QUESTION, HARBOUR_FACT),
        ("Und?", "Marta Voss was born in Riga."),
        ("Und Otto?", "Otto was born in Lima."),
    ):
        upstream.script = build_script(general=answer)
        await ann.send_chat("", messages=build_messages(*texts, question))
        texts += [question, answer]
    assert len(await export_lines(ann)) == 3
    upstream.script = build_script(verifier=build_reviewer("DISPUTED OTHER"))
    await ann.send_chat("", messages=build_messages(*texts, "Danke.", "Bitte.", "Das war alles falsch."))
    assert await export_lines(ann) == []


async def test_correction_of_semantic_hit_invalidates_entry(start_memory_gateway, upstream):
    client = await start_memory_gateway(cache={"semantic": True})
    ((question, paraphrase),) = PARAPHRASES
    await client.send_chat(question, "cache")
    hit_answer = await client.send_chat(paraphrase, "cache")
    upstream.script = build_script(verifier=build_reviewer("DISPUTED OTHER"))
    await client.send_chat("", "cache", messages=build_messages(paraphrase, hit_answer.text, "No, that is wrong."))
    assert hit_answer.hit and not (await client.send_chat(question, "cache")).hit


async def test_answer_is_suspended_during_follow_up_review(client, upstream):
    ann, reviewer_may_reply = client.as_user("ann"), threading.Event()
    await store_answer(ann)
    upstream.script = build_script(
        verifier=build_reviewer(MockResponse("STANDS OTHER", release_event=reviewer_may_reply))
    )
    follow_up = pipeline_config.build_chat_body("", "both") | {
        "messages": build_messages(HARBOUR_QUESTION, HARBOUR_FACT, "Sure?")
    }
    await ann.request_json("POST", API_PATHS[0], json=follow_up)
    await wait_until(lambda: any(review.PROMPT in request.text for request in upstream.requests))
    upstream.requests.clear()
    await ann.request_json("POST", API_PATHS[0], json=pipeline_config.build_chat_body(HARBOUR_QUESTION, "both"))
    assert upstream.requests[0].model == "general" and HARBOUR_FACT not in upstream.requests[0].text
    reviewer_may_reply.set()
    await ann.wait_until_idle()
    assert await is_in_prompt(ann)


async def test_correction_cancels_pending_extraction(client, upstream):
    ann, learner_may_reply = client.as_user("ann"), threading.Event()
    facts = json.dumps([["Quillon Harbour", "is guarded by", "Marta Voss"]])
    upstream.script = build_script(
        general=HARBOUR_FACT, learner=MockResponse(facts, release_event=learner_may_reply), verifier="Hello there."
    )
    await ann.request_json("POST", API_PATHS[0], json=pipeline_config.build_chat_body(HARBOUR_QUESTION, "both"))
    await wait_until(lambda: "learner" in upstream.models_called)
    correction = pipeline_config.build_chat_body("", "both") | {
        "messages": build_messages(HARBOUR_QUESTION, HARBOUR_FACT, "No, that is wrong.")
    }
    await ann.request_json("POST", API_PATHS[0], json=correction)
    learner_may_reply.set()
    await ann.wait_until_idle()
    assert await export_lines(ann) == [] and not (await ann.send_chat(HARBOUR_QUESTION)).hit


async def test_suspension_overflow_invalidates_answer(client):
    tombstones, origin = client.gateway.edge.services.memory.tombstones, "request-a"
    await asyncio.gather(*(tombstones.suspend_origin(origin, f"turn{index}", 2.0) for index in range(40)))
    await asyncio.gather(*(tombstones.end_suspension(origin, f"turn{index}", 2.0) for index in range(40)))
    assert await tombstones.find_withheld([([origin], 1.0), ([origin], 3.0)]) == [True, False]
