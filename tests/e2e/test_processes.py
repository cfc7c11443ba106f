"""The edge and the stages as separate processes, on real Kafka and Valkey."""

import asyncio
import json
import threading

import openai
import pytest
from aiokafka import AIOKafkaConsumer

from stages.registry import REGISTRY
from tests.support import pipeline_config
from tests.support.pipeline_config import REPLIES, TWO_PART_QUESTION, build_chat_body
from tests.support.running import create_http_client, create_openai_client, run_gateway, wait_until, write_config
from tests.support.scripted import MockResponse


@pytest.fixture(autouse=True)
def config_file(tmp_path, upstream, cluster):
    write_config(tmp_path, pipeline_config.build_config(upstream, **cluster))


async def consume_first_events(kafka, topics):
    events = {}
    consumer = AIOKafkaConsumer(*topics, bootstrap_servers=kafka, auto_offset_reset="earliest")
    async with asyncio.timeout(60), consumer:
        async for record in consumer:
            events.setdefault(record.topic, json.loads(record.value))
            if len(events) == len(topics):
                break
    return events


async def test_answer_streams_through_one_process_per_stage(spawn_process, upstream, kafka):
    question = "What is the difference between a prism and a lens?"
    # A creative task would keep the answer out of `ingest`.
    tasks = [pipeline_config.TWO_TASKS["tasks"][0], pipeline_config.TWO_TASKS["tasks"][1] | {"category": "general"}]
    upstream.script = pipeline_config.build_script(planner=json.dumps({"tasks": tasks}))
    processes = [
        spawn_process("edge", "--port", "0"),
        *(spawn_process("stage", name) for name in REGISTRY.process_groups),
    ]
    url = [process.wait_until_ready().url for process in processes][0]  # noqa: RUF015
    stream = await create_openai_client(url).chat.completions.create(**build_chat_body(question, stream=True))
    assert "".join([chunk.choices[0].delta.content or "" async for chunk in stream]) == REPLIES["judge"]
    events = await consume_first_events(kafka, [REGISTRY.stages[name].topic for name in REGISTRY.process_groups])
    assert {event["id"] for event in events.values()} == {stream.response.headers["x-request-id"]}
    assert [step["stage"] for step in events["judge.done"]["trace"]] == ["classify", "plan", "expert", "judge"]

    # Judge calls block until all 200 are in flight, which far exceeds the partition count.
    release = threading.Event()
    upstream.script = pipeline_config.build_script(judge=MockResponse("Done.", release_event=release))
    client = create_openai_client(url)
    replies = asyncio.gather(
        *(client.chat.completions.create(**build_chat_body(f"{question} {n}")) for n in range(200))
    )
    await wait_until(lambda: upstream.models_called.count("judge") == 201, 90)
    release.set()
    assert {reply.choices[0].message.content for reply in await replies} == {"Done."}


async def test_cancellation_propagates_on_disconnect_and_edge_kill(spawn_process, upstream):
    upstream.script = pipeline_config.build_script(general=MockResponse("One two.", release_event=threading.Event()))
    edge, stages = spawn_process("edge", "--port", "0"), spawn_process("stage", *REGISTRY.process_groups)
    stages.wait_until_ready()
    async with create_http_client(edge.wait_until_ready().url) as http:
        terminating = asyncio.create_task(http.post("/v1/chat/completions", json=build_chat_body("Hi", "solo")))
        await wait_until(lambda: len(upstream.requests) == 1)
        terminating.cancel()
        await wait_until(lambda: upstream.requests[0].disconnected)

        orphaned_request = asyncio.create_task(http.post("/v1/chat/completions", json=build_chat_body("Hello", "solo")))
        await wait_until(lambda: len(upstream.requests) == 2)
        edge.stop(kill=True)
        await wait_until(lambda: upstream.requests[1].disconnected)
        await asyncio.gather(orphaned_request, return_exceptions=True)


async def test_killed_worker_repeats_only_in_flight_call_and_interrupts_stream(spawn_process, upstream):
    release = threading.Event()
    upstream.script = pipeline_config.build_script(
        science=MockResponse("Scattering.", release_event=release),
        general=MockResponse("One two.", release_event=release),
    )
    edge, others = spawn_process("edge", "--port", "0"), spawn_process("stage", "classify", "plan", "judge")
    expert = spawn_process("stage", "expert").wait_until_ready()
    others.wait_until_ready()
    client = create_openai_client(edge.wait_until_ready().url)
    reply = asyncio.create_task(client.chat.completions.create(**build_chat_body(TWO_PART_QUESTION)))
    await wait_until(lambda: any(s.finished for s in upstream.requests if s.model == "creative_writing"))
    stream = await client.chat.completions.create(**build_chat_body("Count", "solo", stream=True))
    while (await anext(stream)).choices[0].delta.content != "One":
        pass

    expert.stop(kill=True)
    upstream.script = pipeline_config.build_script(general=MockResponse("Eins zwei.", delay=0.3, chunk_delay=0.2))
    spawn_process("stage", "expert")

    assert (await reply).choices[0].message.content == REPLIES["judge"]
    assert [upstream.models_called.count(name) for name in ("planner", "creative_writing", "science")] == [1, 1, 2]
    with pytest.raises(openai.APIError) as raised:
        async for chunk in stream:  # the replacement worker's progress events arrive first
            assert not chunk.choices[0].delta.content
    assert raised.value.code == "interrupted"


async def test_sigterm_reassigns_new_requests_and_drains_open_stream(spawn_process, upstream, cluster):
    release = threading.Event()
    upstream.script = pipeline_config.build_script(
        general=lambda request: MockResponse("One two.", release_event=release if "Count" in request.text else None)
    )
    terminating = spawn_process("stage", "expert")
    async with run_gateway(
        terminating.directory.parent, pipeline_config.build_config(upstream, **cluster), ["classify", "plan", "judge"]
    ) as edge:
        stream = await create_openai_client(edge.url).chat.completions.create(
            **build_chat_body("Count", "solo", stream=True)
        )
        while (await anext(stream)).choices[0].delta.content != "One":
            pass
        successor = await asyncio.to_thread(spawn_process("stage", "expert", "--port", "0").wait_until_ready)
        terminating.process.stdin.close()

        async with create_http_client(successor.url) as http:

            async def has_in_flight_metrics():
                metrics = (await http.get("/metrics")).text
                return all(f'moebus_stage_{name}{{stage="expert"}} 1.0' in metrics for name in ("lag", "in_flight"))

            await wait_until(has_in_flight_metrics)
            assert [(await http.get(path)).status_code for path in ("/ready", "/v1/models")] == [200, 404]
        requests = (edge.http.post("/v1/chat/completions", json=build_chat_body(f"Hi {n}", "solo")) for n in range(20))
        assert all(reply.is_success for reply in await asyncio.gather(*requests))
        assert terminating.process.poll() is None

        release.set()
        assert "".join([chunk.choices[0].delta.content or "" async for chunk in stream]) == " two."
        await wait_until(lambda: terminating.process.poll() == 0)
    assert sum("Count" in request.text for request in upstream.requests) == 1
