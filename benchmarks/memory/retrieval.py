"""Recall of the supporting passages, compared with dense and lexical search over the same vectors and terms."""

import math
from collections import Counter

import numpy

from benchmarks.memory.stores import build_passage, get_embedded_text, load_rows, open_memory
from moebus.memory.graph.passage import Namespace
from moebus.memory.terms import extract_terms

TOP_K = 5


def _build_tf_idf_scorer(texts):
    counts = [Counter(extract_terms(text)) for text in texts]
    frequencies = Counter(term for count in counts for term in count)

    def compute_weights(count):
        raw = {
            t: (1 + math.log(n)) * math.log(len(texts) / frequencies[t]) for t, n in count.items() if t in frequencies
        }
        length = math.hypot(*raw.values()) or 1
        return {term: weight / length for term, weight in raw.items()}

    documents = [compute_weights(count) for count in counts]

    def compute_cosines(question):
        query = compute_weights(Counter(extract_terms(question))).items()
        return numpy.array([sum(weight * document.get(term, 0) for term, weight in query) for document in documents])

    return compute_cosines


def _compute_recall(questions, retrieved):
    recalls = [
        len(set(q["support"]) & set(ids)) / len(q["support"]) for q, ids in zip(questions, retrieved, strict=True)
    ]
    return 100 * sum(recalls) / len(recalls)


async def measure_retrieval(data, data_dir, embedder, servers):
    async with open_memory(data_dir, embedder, servers) as memory:
        for name in ("musique", "hotpot"):
            namespace, questions = Namespace(name), load_rows(data, f"{name}_questions")
            passages = [build_passage(namespace, row) for row in load_rows(data, f"{name}_corpus")]
            if not await memory.graph.get([passages[-1].id]):
                await memory.graph.add(passages)
            texts = [get_embedded_text(passage) for passage in passages]
            vectors, lexical = await embedder.embed(texts), _build_tf_idf_scorer(texts)
            retrieved = {"moebus": [], "dense": [], "dense plus lexical": []}
            for question in (row["question"] for row in questions):
                matches = (await memory.retriever.search(namespace, question, TOP_K)).matches
                retrieved["moebus"].append([match.passage.source for match in matches])
                dense = vectors @ await embedder.embed_query(question)
                for method, scores in (("dense", dense), ("dense plus lexical", dense + lexical(question))):
                    retrieved[method].append([passages[index].source for index in numpy.argsort(-scores)[:TOP_K]])
            summary = ", ".join(f"{method} {_compute_recall(questions, ids):.1f}" for method, ids in retrieved.items())
            halves = [f"{_compute_recall(questions[h::2], retrieved['moebus'][h::2]):.1f}" for h in (0, 1)]
            print(f"{name} recall@{TOP_K}: {summary}; moebus on odd and even questions {' and '.join(halves)}")
        unrelated = [row["text"] for row in load_rows(data, "domains") if row["split"] == "test"][::2]
        has_matches = [bool((await memory.retriever.search(Namespace("musique"), text)).matches) for text in unrelated]
        print(
            f"Unrelated prompts that get any passage: {sum(has_matches) / len(has_matches):.1%} of {len(has_matches)}"
        )
