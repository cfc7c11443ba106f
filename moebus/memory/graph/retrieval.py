"""Retrieve passages for a question by lexical search, vector search and hops over shared entities."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from moebus.config.memory import GraphSettings
from moebus.core.errors import MoebusError
from moebus.core.tasks import gather_or_cancel
from moebus.memory.errors import MemoryUnavailableError
from moebus.memory.graph.passage import Fact, Namespace, Passage, build_claim_keys, is_contradiction
from moebus.memory.graph.protocols import GraphStore, scope_key
from moebus.memory.graph.writer import get_collection_name, get_subject
from moebus.memory.terms import extract_names, extract_terms, split_words
from moebus.memory.tombstones import Tombstones
from moebus.memory.vector_store import VectorStore, unpack_vectors
from moebus.providers.local_embedder import MAX_CHARS, LocalEmbedder

if TYPE_CHECKING:
    from moebus.providers.local_embedder import Vectors

AnswerFilter = Callable[[Passage], bool]

DEFAULT_LIMIT = 8
MAX_CANDIDATES = 20  # from each of the lexical and the dense search
MAX_TERMS = 48
SEED_COUNT = 3  # the best candidates, from which hops start
MAX_MENTIONS = 24  # an entity with more mentions is too common to link passages
MAX_LINKED = 60
MAX_CONFLICTS = 8  # for each claim

# A passage's score is its cosine similarity to the question, plus these.
COVERAGE_WEIGHT = 0.5  # times the IDF-weighted fraction of the question's terms that are in the passage
LEXICAL_WEIGHT = 1.3  # replaces the cosine and COVERAGE_WEIGHT when there is no vector
SUBJECT_BONUS = 0.2  # if the question names its subject
LINK_BONUS = 0.4  # if it shares an entity with a selected passage; lower when other passages do too
SUBJECT_LINK_BONUS = 0.25  # if that entity is the subject of either
LINK_DECAY = 0.85  # per rank of the selected passage
MIN_TOP_SCORE = 0.58  # if the best passage scores lower, the result is empty
MIN_SCORE = 0.45
MIN_COSINE = 0.35  # unless a passage shares an entity with the question and has at least this cosine

# Trust multipliers for a contradicted passage.
OVERRULED_FACTOR = 0.4
DISPUTED_FACTOR = 0.8


@dataclass(slots=True)
class PassageMatch:
    passage: Passage
    score: float
    trust: float = 0.0
    contradicted: set[Fact] = field(default_factory=set)


@dataclass(slots=True)
class RetrievalResult:
    matches: list[PassageMatch] = field(default_factory=list)
    complete: bool = True  # False when vector search was unavailable or timed out

    @property
    def documents(self) -> list[str]:
        return [match.passage.id for match in self.matches if match.passage.kind == "document"]


class _Scorer:
    def __init__(self, question: str, terms: Sequence[str], vector: Vectors | None, pool: Sequence[Passage]) -> None:
        self._question = f" {' '.join(split_words(question))} "
        self._vector = vector
        # IDF is computed over the candidates, so it is independent of the backend and of other owners' text.
        texts = [f" {passage.terms} " for passage in pool]
        counts = {f" {term} ": sum(f" {term} " in text for text in texts) for term in terms}
        weights = {term: math.log(1 + len(pool) / (count + 1)) for term, count in counts.items()}
        total = sum(weights.values())
        self._weights = {term: weight / total for term, weight in weights.items()}

    def is_mentioned(self, entity: str) -> bool:
        return bool(entity) and f" {entity} " in self._question

    def score_passages(self, passages: Sequence[Passage]) -> list[PassageMatch]:
        cosines = (
            (unpack_vectors([p.vector for p in passages]) @ self._vector).tolist() if self._vector is not None else None
        )
        matches = []
        for index, passage in enumerate(passages):
            text = f" {passage.terms} "
            coverage = sum(weight for term, weight in self._weights.items() if term in text)
            score = (
                cosines[index] + COVERAGE_WEIGHT * coverage if cosines and passage.vector else LEXICAL_WEIGHT * coverage
            )
            matches.append(PassageMatch(passage, score + SUBJECT_BONUS * self.is_mentioned(get_subject(passage))))
        return matches


@dataclass
class Retriever:
    _store: GraphStore
    _vectors: VectorStore | None
    _embedder: LocalEmbedder
    _tombstones: Tombstones
    _settings: GraphSettings

    async def search(
        self,
        reader_namespace: Namespace,
        question: str,
        limit: int = DEFAULT_LIMIT,
        allows_answer: AnswerFilter | None = None,
    ) -> RetrievalResult:
        """Best first, and empty when nothing is relevant. Without `allows_answer` it finds only documents."""
        visible = reader_namespace.list_visible()
        nonempty_ids = await self._store.find_nonempty_origins([namespace.id for namespace in visible])
        if not (namespaces := [namespace for namespace in visible if namespace.id in nonempty_ids]):
            return RetrievalResult()
        min_trust = self._settings.min_trust
        question = question[:MAX_CHARS]
        terms = list(dict.fromkeys(extract_terms(question)))[:MAX_TERMS]
        vector_search = asyncio.create_task(self._search_vectors(namespaces, question))
        try:
            scoped_terms = [scope_key(namespace, term) for namespace in namespaces for term in terms]
            pool = {p.id: p for p in await self._store.search_terms(scoped_terms, MAX_CANDIDATES)} if terms else {}
            vector, ids, complete = await vector_search
        finally:
            vector_search.cancel()
        await self._fetch_missing(ids, pool)
        candidates = await self._filter_answers(
            self._filter_usable(list(pool.values()), namespaces, min_trust), allows_answer
        )
        if not candidates:
            return RetrievalResult([], complete)
        scorer = _Scorer(question, terms, vector, candidates)
        matches = sorted(scorer.score_passages(candidates), key=lambda match: -match.score)
        if matches[0].score < MIN_TOP_SCORE and not (matches := _filter_on_topic(matches, question, vector)):
            return RetrievalResult([], complete)
        seeds = [match.passage for match in matches[:SEED_COUNT]]
        links = await self._find_links(
            namespaces, {name for seed in seeds for name in seed.entities if not scorer.is_mentioned(name)}
        )
        linked_ids = [
            passage_id for ids in sorted(links.values(), key=len) for passage_id in ids if passage_id not in pool
        ]
        fetched = await self._fetch_missing(list(dict.fromkeys(linked_ids))[:MAX_LINKED], pool)
        fetched = await self._filter_answers(self._filter_usable(fetched, namespaces, min_trust), allows_answer)
        selected = _select_matches([*matches, *scorer.score_passages(fetched)], links, limit)
        await self.assign_trust(selected, namespaces)
        return RetrievalResult([match for match in selected if match.trust >= min_trust], complete)

    async def assign_trust(self, matches: Sequence[PassageMatch], namespaces: Sequence[Namespace]) -> None:
        """Contradictions are detected at read time, so deleting one passage restores the other's trust."""
        pool = {match.passage.id: match.passage for match in matches}
        claim_keys = {
            claim for match in matches for fact in match.passage.facts or () for claim in build_claim_keys(fact)
        }
        if claim_keys:
            keys = [scope_key(namespace, claim) for namespace in namespaces for claim in claim_keys]
            await self._fetch_missing(await self._store.find_by_claim(keys, MAX_CONFLICTS), pool)
        claimants: dict[str, list[tuple[Passage, Fact]]] = {}
        for passage in self._filter_usable(list(pool.values()), namespaces, 0):
            for fact in passage.facts or ():
                for claim in claim_keys.intersection(build_claim_keys(fact)):
                    claimants.setdefault(claim, []).append((passage, fact))
        now = time.time()
        for match in matches:
            own, factor = match.passage, 1.0
            for fact in own.facts or ():
                for claimant, other in (pair for claim in build_claim_keys(fact) for pair in claimants.get(claim, ())):
                    if (
                        claimant is own
                        or (own.kind, claimant.kind) == ("document", "answer")
                        or not is_contradiction(fact, other)
                    ):
                        continue
                    match.contradicted.add(fact)
                    stronger = claimant.kind != own.kind or claimant.learned_at > own.learned_at
                    factor = min(factor, OVERRULED_FACTOR if stronger else DISPUTED_FACTOR)
            match.trust = own.compute_trust(now, self._settings.half_life_days, factor)

    async def _search_vectors(
        self, namespaces: Sequence[Namespace], question: str
    ) -> tuple[Vectors | None, list[str], bool]:
        """The question's vector, the nearest passages' ids, and False if the search was skipped or failed."""
        vector, store = None, self._vectors
        if not self._embedder.has_capacity(question):
            return None, [], False
        try:
            async with asyncio.timeout(self._settings.timeout_s / 2):
                vector = await self._embedder.embed_query(question)
                if store is None:
                    return vector, [], True
                results = await gather_or_cancel(
                    *(
                        store.find_nearest(get_collection_name(namespace), vector, MAX_CANDIDATES)
                        for namespace in namespaces
                    )
                )
        except MoebusError:  # no embedder is available
            return None, [], True
        except MemoryUnavailableError, TimeoutError:
            return vector, [], False
        distances = {passage: distance for result in results for passage, distance in result.items()}
        return vector, sorted(distances, key=distances.__getitem__)[:MAX_CANDIDATES], True

    async def _find_links(self, namespaces: Sequence[Namespace], entities: set[str]) -> dict[str, list[str]]:
        keys = {entity: [scope_key(namespace, entity) for namespace in namespaces] for entity in sorted(entities)}
        mentions = await self._store.find_by_entity(
            [key for entity_keys in keys.values() for key in entity_keys], MAX_MENTIONS + 1
        )
        links = {entity: [passage for key in keys[entity] for passage in mentions.get(key, ())] for entity in keys}
        return {entity: ids for entity, ids in links.items() if 1 < len(ids) <= MAX_MENTIONS}

    async def _fetch_missing(self, ids: Sequence[str], pool: dict[str, Passage]) -> list[Passage]:
        missing = [passage for passage in ids if passage not in pool]
        fetched = await self._store.get(missing) if missing else []
        pool.update((passage.id, passage) for passage in fetched)
        return fetched

    async def _filter_answers(self, passages: list[Passage], allows_answer: AnswerFilter | None) -> list[Passage]:
        """An invalidated answer is stored until the ingest stage deletes it, so its tombstone is checked here."""
        answers = [p for p in passages if p.kind == "answer" and allows_answer and allows_answer(p)]
        withheld = await self._tombstones.find_withheld([(passage.origins, passage.at) for passage in answers])
        allowed_ids = {passage.id for passage, is_withheld in zip(answers, withheld, strict=True) if not is_withheld}
        return [passage for passage in passages if passage.kind == "document" or passage.id in allowed_ids]

    def _filter_usable(
        self, passages: Sequence[Passage], namespaces: Sequence[Namespace], min_trust: float
    ) -> list[Passage]:
        now, settings, allowed = time.time(), self._settings, {(s.owner, s.user, s.local) for s in namespaces}
        return [
            passage
            for passage in passages
            if (passage.owner, passage.user, passage.local) in allowed
            and passage.get_expiry(settings) > now
            and passage.compute_trust(now, settings.half_life_days) >= min_trust
        ]


def _filter_on_topic(matches: list[PassageMatch], question: str, vector: Vectors | None) -> list[PassageMatch]:
    """Low-scoring matches that share an entity with `question`: facts on a service help with any question on it."""
    names = set(extract_names(question))
    named = [match for match in matches if names.intersection(match.passage.entities)]
    if vector is None or not named:
        return []
    cosines = unpack_vectors([match.passage.vector for match in named]) @ vector
    return [
        PassageMatch(m.passage, m.score + SUBJECT_BONUS)
        for m, cosine in zip(named, cosines, strict=True)
        if cosine >= MIN_COSINE
    ]


def _select_matches(matches: list[PassageMatch], links: dict[str, list[str]], limit: int) -> list[PassageMatch]:
    """Greedy selection: take the best passage, add a bonus to the passages that it links to, and repeat."""
    remaining = {match.passage.id: match for match in sorted(matches, key=lambda match: match.passage.id)}
    bonus = dict.fromkeys(remaining, 0.0)
    subjects = {passage: get_subject(match.passage) for passage, match in remaining.items()}
    selected: list[PassageMatch] = []
    while remaining and len(selected) < limit:
        best = remaining.pop(max(remaining, key=lambda passage: remaining[passage].score + bonus[passage]))
        best.score += bonus[best.passage.id]
        if best.score < MIN_SCORE and bonus[best.passage.id] < LINK_BONUS:  # a strong link overrides MIN_SCORE
            remaining = {passage: match for passage, match in remaining.items() if bonus[passage] >= LINK_BONUS}
            continue
        for entity in links.keys() & best.passage.entities:
            for linked in remaining.keys() & links[entity]:
                is_subject = entity in (subjects[best.passage.id], subjects[linked])
                strength = LINK_BONUS / math.sqrt(len(links[entity]) - 1) + SUBJECT_LINK_BONUS * is_subject
                bonus[linked] = max(bonus[linked], strength * LINK_DECAY ** len(selected))
        selected.append(best)
    return selected
