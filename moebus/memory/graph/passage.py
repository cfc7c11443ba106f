"""The graph's data model: passages, with their facts, provenance and trust scores."""

from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Literal

import orjson

from moebus.config.memory import GraphSettings
from moebus.core.digest import digest
from moebus.memory.terms import MAX_NAME_CHARS, extract_terms, normalize_entity, split_words

SHARED_OWNER = "*"  # the owner of the passages that every key can read
CONVERSATION_SOURCE = "conversation"  # the source of the passages that are learned from answers
REQUEST_PREFIX = "request-"

ANSWER_TRUST = 0.6
MIN_DOCUMENT_TRUST = 0.65  # above ANSWER_TRUST, so a document always outranks a model's answer
FEEDBACK_FACTOR = 0.6  # trust multiplier per negative rating
DAY_S = 86400

PassageKind = Literal["document", "answer"]


@dataclass(frozen=True)
class Namespace:
    """A tenant's partition of memory. An *origin* is a provenance key: deleting it deletes all data derived from it."""

    owner: str
    user: str | None = None
    local: bool = False  # written with a local-only key, so hidden from keys that may use a hosted model

    @classmethod
    def from_owner(cls, owner: str, user: str | None, local: bool) -> Namespace:
        """The shared owner's namespace is never local, since every key must be able to read it."""
        return cls(owner, user or None, local and owner != SHARED_OWNER)

    @cached_property
    def id(self) -> str:
        return digest(self.owner, self.user, *["local"] * self.local)[:20]

    @cached_property
    def origins(self) -> list[str]:
        """The origins of the owner, of the end user and, if it is local, of this namespace."""
        return [*Namespace(self.owner, self.user).origins, self.id] if self.local else [digest(self.owner), self.id]

    def get_source_origin(self, source: str) -> str:
        return digest(self.owner, self.user, source)

    def get_request_origin(self, request_id: str) -> str:
        return REQUEST_PREFIX + digest(self.owner, request_id)

    def get_turn_origin(self, turn_id: str) -> str:
        """The origin of every answer to one turn of a conversation (`turns.py`)."""
        return REQUEST_PREFIX + digest(self.owner, "turn", turn_id)

    def list_visible(self) -> list[Namespace]:
        """The namespaces that a reader of this one can read."""
        own = [Namespace(self.owner, user, local) for user in (self.user, None) for local in (self.local, False)]
        return list(dict.fromkeys([*own, Namespace(SHARED_OWNER)]))


@dataclass(slots=True, unsafe_hash=True)  # frozen=True makes construction three times as slow
class Fact:
    subject: str
    relation: str
    object: str
    exclusive: bool = False  # the subject can have only one such object at a time

    @property
    def sentence(self) -> str:
        return f"{self.subject} {self.relation} {self.object}."


@dataclass(slots=True)
class Passage:
    id: str
    owner: str
    user: str | None
    source: str
    kind: PassageKind
    title: str
    text: str
    at: float  # of the event that wrote it
    learned_at: float  # differs from `at` after an import
    origins: list[str]
    facts: list[Fact] | None = None  # None until fact extraction has run
    model: str = ""  # that extracted the facts
    request: str | None = None  # id of the request that produced this answer
    doubts: list[str] = field(default_factory=list)  # ids of negatively rated requests that had it in their prompt
    local: bool = False
    # Index fields, computed when the passage is written.
    terms: str = ""
    entities: list[str] = field(default_factory=list)
    vector: str = ""  # packed, so that a passage reached by a hop is scored with no further query
    system_prompt: str | None = None  # an answer's, as a digest; None when it was not recorded
    turns: list[str] = field(default_factory=list)  # ids of the turns whose invalidation deletes this answer

    @property
    def answer_origins(self) -> list[str]:
        """The origins by which this answer can be invalidated."""
        namespace = self.namespace
        return [
            *([namespace.get_request_origin(self.request)] if self.request else []),
            *map(namespace.get_turn_origin, self.turns),
        ]

    @property
    def namespace(self) -> Namespace:
        return Namespace(self.owner, self.user, self.local)

    def compute_trust(self, now: float, half_life_days: float, conflict_factor: float = 1.0) -> float:
        """`conflict_factor` is below 1 if another passage contradicts this one."""
        age_days = max(0.0, now - self.learned_at) / DAY_S
        factor: float = conflict_factor * FEEDBACK_FACTOR ** len(self.doubts) * 0.5 ** (age_days / half_life_days)
        return (
            MIN_DOCUMENT_TRUST + (1 - MIN_DOCUMENT_TRUST) * factor if self.kind == "document" else ANSWER_TRUST * factor
        )

    def get_expiry(self, settings: GraphSettings) -> float:
        days = settings.document_retention_days if self.kind == "document" else settings.answer_retention_days
        return self.learned_at + days * DAY_S

    def encode(self) -> str:
        return orjson.dumps(self).decode()

    @classmethod
    def decode(cls, body: str) -> Passage:
        passage = orjson.loads(body)
        if passage["facts"]:
            passage["facts"] = [Fact(**fact) for fact in passage["facts"]]
        return cls(**passage)


@dataclass(slots=True, frozen=True)
class AnswerScope:
    """Which of the passages that were learned from answers may reach a request's prompt."""

    system_prompt: str  # a digest
    owner_wide: bool  # the template has `learn_from_answers`

    def allows_passage(self, passage: Passage) -> bool:
        """`passage` must be in a namespace that the request can read."""
        if passage.user is None or passage.system_prompt is None:
            return self.owner_wide and passage.system_prompt in (None, self.system_prompt)
        return passage.system_prompt == self.system_prompt


NEGATIONS = frozenset(["not", "no", "never", "cannot"])
# Relations that cannot both hold between the same two things.
_OPPOSED = [
    ("treats", "causes"),
    ("prevents", "causes"),
    ("cures", "causes"),
    ("treats", "contraindicated"),
    ("increases", "decreases"),
    ("increases", "reduces"),
    ("raises", "lowers"),
    ("enables", "disables"),
    ("allows", "forbids"),
]
_OPPOSED_TERMS = {frozenset(extract_terms(" ".join(pair))) for pair in _OPPOSED}


@lru_cache(10_000)
def _parse_relation(relation: str) -> tuple[str, bool]:
    """The stemmed predicate, and whether it is negated."""
    words = split_words(relation[:MAX_NAME_CHARS].replace("n't", " not"))
    predicate = " ".join(word for word in words if word not in NEGATIONS)
    return (" ".join(extract_terms(predicate)) or predicate)[:MAX_NAME_CHARS], bool(NEGATIONS.intersection(words))


def build_claim_keys(fact: Fact) -> tuple[str, str]:
    """Keys that a fact shares with any fact that may contradict it."""
    subject = normalize_entity(fact.subject)
    return f"{subject}|{_parse_relation(fact.relation)[0]}", f"{subject}>{normalize_entity(fact.object)}"


def is_contradiction(fact: Fact, other: Fact) -> bool:
    if normalize_entity(fact.subject) != normalize_entity(other.subject):
        return False
    (first, first_negated), (second, second_negated) = _parse_relation(fact.relation), _parse_relation(other.relation)
    affirmed = not (first_negated or second_negated)
    if normalize_entity(fact.object) != normalize_entity(other.object):
        return first == second and affirmed and (fact.exclusive or other.exclusive)
    if first == second:
        return first_negated != second_negated
    return affirmed and frozenset((first, second)) in _OPPOSED_TERMS
