"""The contract of the embedded stores and of Valkey, Chroma server and Neo4j; outages, TLS and credentials."""

import asyncio
import ssl
import subprocess
import time
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit

import numpy
import pytest

from bus.events.memory import Ingest
from moebus.memory.graph.passage import Namespace
from moebus.memory.vector_store import ChromaServer, EmbeddedChroma
from moebus.providers.local_embedder import DIMENSIONS
from tests.memory.support import (
    HARBOUR_FACT,
    HARBOUR_QUESTION,
    PARAPHRASES,
    TUNING,
    MemoryClient,
    build_script,
    build_settings,
)
from tests.support import pipeline_config
from tests.support.pipeline_config import build_chat_body
from tests.support.running import run_gateway

((QUESTION, PARAPHRASE),) = PARAPHRASES
FAR_FUTURE = 1e11
BIRTH_FACT = "Marta Voss was born in Tallinn."
TWO_HOP_QUESTION = "From which town does the guard of Quillon Harbour come?"
SPECIAL_CHARACTERS = """Lumen's "gate" AND (NOT x*) OR {y}: \\ $z ` 'DETACH DELETE' \x00 灯台の管理人"""


@pytest.fixture(autouse=True)
def small_insert_batch(tuning):
    tuning["vector_insert_batch_size"] = 2


@pytest.fixture
def servers(valkey, chroma_server, neo4j_server):
    return {"redis": valkey, "chroma": chroma_server.address, "neo4j": neo4j_server.address}


@pytest.fixture(params=["embedded", pytest.param("servers", marks=pytest.mark.servers)])
def stores(request):
    return {} if request.param == "embedded" else request.getfixturevalue("servers")


async def test_memory_backend_contract(start_memory_gateway, upstream, stores):
    client = await start_memory_gateway(cache={"semantic": True}, **stores)
    memory = client.gateway.edge.services.memory
    await memory.graph.delete_expired(FAR_FUTURE)  # delete data that other tests left on the shared server
    assert await client.find_passages(HARBOUR_QUESTION) == [] and await memory.check_readiness() == []
    for source, text in {"port.md": HARBOUR_FACT, "people.md": BIRTH_FACT, "odd.md": SPECIAL_CHARACTERS}.items():
        await client.ingest_document(source, text)
    await client.ingest_document("cats.md", "Felines doze for most of the day.")
    assert await client.find_passages(TWO_HOP_QUESTION) == [HARBOUR_FACT, BIRTH_FACT]
    assert await client.find_passages("Do cats sleep nearly all day?") == ["Felines doze for most of the day."]
    assert await client.find_passages(SPECIAL_CHARACTERS) == [SPECIAL_CHARACTERS]
    assert (await client.search_memory(HARBOUR_QUESTION, owner="bob"))["passages"] == []
    await client.ingest_document("rival.md", "Marta Voss was born in Riga.")
    assert [edge["contradicted"] for edge in (await client.search_memory("Where was Marta Voss born?"))["edges"]][
        :2
    ] == [True] * 2

    first = await client.send_chat(QUESTION, "cache")
    rejected = await client.send_chat("What is a lemur?", "cache")
    assert [(await client.send_chat(question, "cache")).text for question in (QUESTION, PARAPHRASE)] == [first.text] * 2
    await client.send_feedback(rejected.id)
    assert await client.delete_memory(source="port.md") == {"passages": 1, "answers": 0}
    assert HARBOUR_FACT not in await client.find_passages(HARBOUR_QUESTION)

    # An export can be imported completely under another owner.
    exported = (await client.send("GET", "/v1/memory/export")).text
    assert await client.request_json("POST", "/v1/memory/import?owner=bob", content=exported) == {"passages": 4}
    await client.wait_until_idle()
    copied = (await client.send("GET", "/v1/memory/export?owner=bob")).text
    assert sorted(copied.splitlines()) == sorted(exported.replace(',"owner":"admin"', "").splitlines())
    assert (await client.delete_memory(owner="bob", everything=True))["passages"] == 4

    # Delete all data, including the tombstones, then rebuild from the log.
    assert await memory.graph.delete_expired(FAR_FUTURE) == 4
    await memory.cache.purge_origin("admin", Namespace("admin").id, time.time())
    for event in map(Ingest.model_validate, await client.gateway.read_events("ingest")):
        for origin in event.invalidated_origins:
            await client.gateway.edge.services.store.delete(f"memory:cutoff:{origin}")
    upstream.requests.clear()
    assert (await client.request_json("POST", "/v1/memory/rebuild"))["unreadable"] == 0
    assert upstream.requests == []
    assert (await client.send("GET", "/v1/memory/export")).text == exported
    assert (await client.send("GET", "/v1/memory/export?owner=bob")).text == ""
    assert (await client.send_chat(PARAPHRASE, "cache")).text == first.text
    assert not (await client.send_chat("What is a lemur?", "cache")).hit
    assert await client.delete_memory(everything=True) == {"passages": 4, "answers": 2}
    await memory.delete_expired()


@asynccontextmanager
async def run_tcp_proxy(server, received, tls=None, port=0):
    """Yield the port of a TCP proxy to `server`. On exit, close the listener and all its connections."""
    writers = []

    async def copy_stream(reader, writer):
        writers.append(writer)
        with suppress(OSError):
            while data := await reader.read(65536):
                received.append(data)
                writer.write(data)
        writer.close()

    async def handle_connection(reader, writer):
        server_reader, server_writer = await asyncio.open_connection("127.0.0.1", server.port)
        await asyncio.gather(copy_stream(reader, server_writer), copy_stream(server_reader, writer))

    proxy = await asyncio.start_server(handle_connection, "127.0.0.1", port, ssl=tls)
    try:
        yield proxy.sockets[0].getsockname()[1]
    finally:
        proxy.close()
        for writer in writers:
            writer.close()


async def test_backends_use_tls_and_credentials(tmp_path, upstream, chroma_server, neo4j_server, monkeypatch):
    options = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", "key.pem", "-out", "ca.pem"]
    await asyncio.to_thread(
        subprocess.run,
        ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *options],
        check=True,
        capture_output=True,
    )
    upstream.script, received = build_script(), []
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "ca.pem", tmp_path / "key.pem")
    async with (
        run_tcp_proxy(chroma_server, received, tls) as chroma,
        run_tcp_proxy(neo4j_server, received, tls) as neo4j,
    ):
        addresses = {"chroma": f"https://127.0.0.1:{chroma}", "neo4j": f"bolt+s://127.0.0.1:{neo4j}"}
        with_ca_files = addresses | {name: str(tmp_path / "ca.pem") for name in ("chroma_ca_file", "neo4j_ca_file")}
        monkeypatch.setenv("CHROMA_TOKEN", "open-sesame")
        monkeypatch.setenv("NEO4J_PASSWORD", "not-the-password")
        async with run_gateway(
            tmp_path, pipeline_config.build_config(upstream, tuning=TUNING, **build_settings(**addresses))
        ) as instance:
            assert len(await instance.edge.services.memory.check_readiness()) == 2 and received == []
        async with run_gateway(
            tmp_path, pipeline_config.build_config(upstream, tuning=TUNING, **build_settings(**with_ca_files))
        ) as instance:
            (problem,) = await instance.edge.services.memory.check_readiness()
            assert "NEO4J_PASSWORD" in problem and "not-the-password" not in problem
        monkeypatch.setenv("NEO4J_PASSWORD", urlsplit(neo4j_server.address).password)
        async with run_gateway(
            tmp_path, pipeline_config.build_config(upstream, tuning=TUNING, **build_settings(**with_ca_files))
        ) as instance:
            client = MemoryClient(instance, upstream).as_user("over-tls")
            await client.ingest_document("port.md", HARBOUR_FACT)
            assert await client.find_passages(HARBOUR_QUESTION) == [HARBOUR_FACT]
    assert b"Bearer open-sesame" in b"".join(received)


async def test_backend_outage_does_not_fail_requests_and_ingestion_resumes(
    start_memory_gateway, servers, chroma_server, neo4j_server, request
):
    def restart_chroma():
        if chroma_server.process.poll() is not None:
            chroma_server.start()
            chroma_server.wait_until_ready()

    # Neo4j restarts slowly, so its outage is simulated by closing a TCP proxy.
    async with run_tcp_proxy(neo4j_server, []) as port:
        neo4j = f"{neo4j_server.address.rpartition(':')[0]}:{port}"
        client = await start_memory_gateway(cache={"semantic": True}, **servers | {"neo4j": neo4j})
        await client.gateway.edge.services.memory.graph.delete_expired(FAR_FUTURE)
        await client.ingest_document("people.md", BIRTH_FACT)
        await client.send_chat("What is a lemur?")
        request.addfinalizer(restart_chroma)  # later tests share the server, even if this one fails
        await asyncio.to_thread(chroma_server.stop)
        await ingest_and_chat(client, "no Chroma")
    await ingest_and_chat(client, "no Neo4j")
    assert len(await client.gateway.edge.services.memory.check_readiness()) == 2
    assert (await client.send("GET", "/v1/memory/export")).status_code == 503
    assert await client.delete_memory(source="people.md") is None
    await asyncio.to_thread(restart_chroma)
    async with run_tcp_proxy(neo4j_server, [], port=port):
        await client.wait_until_idle()
        assert await client.find_passages(TWO_HOP_QUESTION) == [HARBOUR_FACT, HARBOUR_FACT]
        assert (await client.send_chat(PARAPHRASE)).hit
        await client.delete_memory(everything=True)


async def ingest_and_chat(client, name):
    await client.request_json("POST", "/v1/memory", json={"source": name, "text": HARBOUR_FACT})
    for question in (QUESTION, f"Where was Marta Voss born, with {name}?"):
        assert (
            "Answer" in (await client.send("POST", "/v1/chat/completions", json=build_chat_body(question, "both"))).text
        )


async def test_chroma_gets_basic_credentials_and_no_proxy_is_used(chroma_server, monkeypatch):
    direct, proxied = [], []
    async with run_tcp_proxy(chroma_server, direct) as port, run_tcp_proxy(chroma_server, proxied) as proxy_port:
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy_port}")
        monkeypatch.setenv("no_proxy", "")
        store = ChromaServer(f"http://ann:p%40ss@127.0.0.1:{port}/", None, {})
        assert await store.find_nearest("absent", numpy.ones(DIMENSIONS, numpy.float32), 1) == {}
        await store.close()
    assert (b"Basic YW5uOnBAc3M=" in b"".join(direct), proxied) == (True, [])


async def test_expired_vectors_are_deleted_from_unopened_chroma_directory(tmp_path):
    vector = numpy.ones(DIMENSIONS, numpy.float32)
    first_store, second_store = EmbeddedChroma(tmp_path / "chroma"), EmbeddedChroma(tmp_path / "chroma")
    await first_store.put("swept", ["old", "new"], [vector, vector], [1, FAR_FUTURE])
    await first_store.close()
    await second_store.delete_expired(time.time())
    assert list(await second_store.find_nearest("swept", vector, 2)) == ["new"]
    await second_store.close()


async def test_unused_index_slots_are_zeroed_and_vectors_survive(tmp_path):
    directory, vectors = tmp_path / "chroma", numpy.random.default_rng(1).random((1100, DIMENSIONS), "float32")
    store = EmbeddedChroma(directory)
    await store.put("small", ["0"], [vectors[0]], [FAR_FUTURE])
    (small_index,) = directory.glob("*/data_level0.bin")
    await store.put("large", list(map(str, range(1100))), list(vectors), [FAR_FUTURE] * 1100)
    await store.close()
    assert not any(small_index.read_bytes())
    small_index.write_bytes(b"heap text".ljust(small_index.stat().st_size))

    store = EmbeddedChroma(directory)
    assert list(await store.find_nearest("large", vectors[1099], 1)) == ["1099"]
    assert not any(small_index.read_bytes())
    assert list(await store.find_nearest("small", vectors[0], 1)) == ["0"]
    await store.close()
