"""Open the memory without a gateway, and fill it from the evaluation data."""

import json
import re
import time
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import replace

import numpy

from bus.events.requests import Request
from edge.app.backends import open_store
from moebus.config.settings import Config
from moebus.core.caller import Caller
from moebus.core.chat import ChatRequest, Message
from moebus.core.digest import digest
from moebus.local_stack.servers import SERVER_FACTORIES
from moebus.memory.cache.entry import CacheEntry
from moebus.memory.graph.passage import Fact, Namespace, Passage
from moebus.memory.question_heuristics import normalize_question
from moebus.memory.service import MemoryService
from moebus.providers.local_embedder import DIMENSIONS, LocalEmbedder
from stages.common.cache_lookup import build_query

OWNER = "bench"
BATCH_SIZE = 2000
ANSWER = "An answer of about the usual length. " * 30


def load_rows(data, name):
    with (data / f"{name}.jsonl").open() as file:
        return [json.loads(line) for line in file]


class FileCachedEmbedder(LocalEmbedder):
    """Caches document vectors in a file, so that only the first run computes them. Queries are never cached."""

    def __init__(self, path):
        super().__init__()
        self._path = path
        self._document_vectors = dict(zip(*numpy.load(path).values(), strict=True)) if path.exists() else {}
        self.synthetic = {}

    async def embed(self, texts):
        if new := [text for text in texts if text not in self.synthetic and digest(text) not in self._document_vectors]:
            self._document_vectors |= zip(map(digest, new), await super().embed(new), strict=True)
            numpy.savez(self._path, list(self._document_vectors), list(self._document_vectors.values()))
        return numpy.array(
            [self.synthetic[t] if t in self.synthetic else self._document_vectors[digest(t)] for t in texts]
        )


@asynccontextmanager
async def open_memory(data_dir, embedder, servers=None):
    config = Config.model_validate(servers or {})
    async with open_store(config, data_dir) as store:
        memory = MemoryService(config, store, data_dir, embedder, {})
        async with memory.lifespan():
            await embedder.embed_query("Load the model.")
            yield memory


@contextmanager
def start_real_servers(directory):
    """Yield the settings for Valkey, a Chroma server and Neo4j, whose data persists in `directory`."""
    with ExitStack() as stack:
        servers = {}
        for name in ("redis", "chroma", "neo4j"):
            (directory / name).mkdir(parents=True, exist_ok=True)
            servers[name] = SERVER_FACTORIES[name](directory / name)
            servers[name].start()
            stack.callback(servers[name].stop)
        for server in servers.values():
            server.wait_until_ready()
        yield {name: server.address for name, server in servers.items()}


def build_passage(namespace, row):
    facts = [Fact(*triple) for triple in row.get("triples", ())]
    text, now = row.get("text") or "".join(row["sentences"]), time.time()
    origins = [*namespace.origins, namespace.get_source_origin(row["id"])]
    key = digest(namespace.id, row["id"])
    return Passage(key, namespace.owner, None, row["id"], "document", row["title"], text, now, now, origins, facts)


def get_embedded_text(passage):
    return f"{passage.title}\n{passage.text}"


def build_cache_query(question, owner=OWNER):
    """A request with no template names no model, so its scope needs no registry."""
    return build_query(Request(Caller(owner), ChatRequest([Message.from_text("user", question)]), 0), None)


def load_questions(data):
    pairs = [row["a"] for name in ("pairs_short", "pairs_math") for row in load_rows(data, name)]
    return list(dict.fromkeys([*pairs, *(row["text"][:600] for row in load_rows(data, "domains"))]))


async def fill_stores(data_dir, data, vectors_file, *, size=100_000, owner=OWNER, servers=None):
    """Give one owner `size` cached answers, all in one scope, and at least `size` facts.

    Real questions and passages are stored unchanged. The rest are renamed copies, whose vectors are blends
    of real ones, since embedding them all would take ten minutes and change no timing.
    """
    embedder, rng = FileCachedEmbedder(vectors_file), numpy.random.default_rng(1)
    async with open_memory(data_dir, embedder, servers) as memory:
        await _fill_graph(memory, embedder, rng, load_rows(data, "musique_corpus"), size, Namespace(owner))
        await _fill_cache(memory, embedder, rng, load_questions(data), size, build_cache_query("?", owner))


def _blend_vectors(rng, vectors, index):
    blend = vectors[index] + 0.7 * rng.choice(vectors) + rng.normal(0, 0.02, DIMENSIONS)
    return (blend / numpy.linalg.norm(blend)).astype(numpy.float32)


async def _fill_graph(memory, embedder, rng, corpus, size, namespace):
    real = [build_passage(namespace, row) for row in corpus]
    vectors = await embedder.embed([get_embedded_text(passage) for passage in real])
    await memory.graph.add(real)
    for copy in range(1, -(-size // sum(len(passage.facts) for passage in real))):
        renamed = [json.loads(re.sub(r"(?<= |\")[A-Z][a-z]{3,}", rf"\g<0>x{copy}", json.dumps(row))) for row in corpus]
        passages = [build_passage(namespace, row | {"id": f"{row['id']}-{copy}"}) for row in renamed]
        embedder.synthetic = {
            get_embedded_text(p): _blend_vectors(rng, vectors, index) for index, p in enumerate(passages)
        }
        await memory.graph.add(passages)


async def _fill_cache(memory, embedder, rng, questions, size, base_query):
    vectors = await embedder.embed(questions)
    for start in range(0, size, BATCH_SIZE):
        entries, embedder.synthetic = [], {}
        for number in range(start, min(size, start + BATCH_SIZE)):
            copy, index = divmod(number, len(questions))
            # No numeric suffix: it would put each round of copies in a partition that no lookup searches.
            question = f"{questions[index]} ({'x' * copy})" if copy else questions[index]
            if copy:
                embedder.synthetic[question] = _blend_vectors(rng, vectors, index)
            query = replace(base_query, key=digest(base_query.scope, normalize_question(question)), question=question)
            entries.append(CacheEntry(query, ANSWER, str(number), time.time(), False, base_query.namespace.origins))
            await memory.cache.put(entries[-1])
        await memory.cache.index_queries([entry.query for entry in entries])
