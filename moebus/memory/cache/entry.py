"""Cache entries: an answer, with its question and scope."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import orjson

from moebus.config.memory import CacheSettings
from moebus.core.chat import ChatRequest, Message
from moebus.core.digest import digest
from moebus.memory.graph.passage import DAY_S, Namespace
from moebus.memory.question_heuristics import MAX_CHARS, may_depend_on_date, normalize_question
from moebus.store.protocols import KeyValueStore

FLAGGED, UNJUDGED, MIN_CONFIDENCE, PROMOTED = 0.0, 0.6, 0.85, 0.9  # confidences
MIDNIGHT_MARGIN_S = 10  # the embedded store rounds an expiry up to the half minute
# Request fields that affect only delivery or billing. Any other field may change the answer.
DELIVERY_FIELDS = frozenset(
    ["stream_options", "metadata", "client_metadata", "store", "include", "service_tier", "safety_identifier"]
) | {"prompt_cache_key", "prompt_cache_retention", "cache_control", "system"}


@dataclass(slots=True)
class CacheQuery:
    """A question, and in `scope` a digest of every other input that affects its answer."""

    owner: str
    user: str | None
    scope: str
    key: str
    question: str  # truncated to MAX_CHARS
    semantic: bool  # whether a paraphrase's answer may be served
    local: bool = False

    @classmethod
    def from_question(
        cls, namespace: Namespace, scope: object, question: str, *, semantic: bool = False, literal: bool = False
    ) -> CacheQuery:
        """With `literal`, the question is not normalised."""
        scope_digest = digest(namespace.id, scope)
        is_semantic = semantic and 0 < len(question) <= MAX_CHARS
        key = digest(scope_digest, question if literal else normalize_question(question))
        return cls(
            namespace.owner, namespace.user, scope_digest, key, question[:MAX_CHARS], is_semantic, namespace.local
        )

    @property
    def namespace(self) -> Namespace:
        return Namespace(self.owner, self.user, self.local)


def extract_content(message: Message) -> object:
    """The parts of `message` that a model receives, without prompt-caching markers."""
    calls = [(call.name, call.arguments) for call in message.tool_calls]
    return message.role, message.name, message.text, message.attachments, calls


def extract_parameters(chat: ChatRequest) -> object:
    extra = {name: value for name, value in chat.extra.items() if name not in DELIVERY_FIELDS}
    return replace(chat, messages=[], model="", stream=False, user=None, dialect="", headers={}, extra=extra)


@dataclass(slots=True)
class CacheEntry:
    query: CacheQuery
    answer: str
    request: str  # id of the request that produced the answer
    at: float  # when that request arrived
    short_lived: bool
    origins: list[str]
    confidence: float = 1.0
    documents: list[str] | None = None  # ids of the document passages in the prompt; None if the graph was disabled
    checked_at: float = 0.0  # when `documents` was last validated against the graph
    slot: int = field(default=-1, compare=False)

    def get_expiry(self, settings: CacheSettings) -> float:
        hours = min(settings.ttl_hours, settings.short_ttl_hours) if self.short_lived else settings.ttl_hours
        expires, midnight = self.at + 3600 * hours, (self.at // DAY_S + 1) * DAY_S
        return min(expires, midnight - MIDNIGHT_MARGIN_S) if may_depend_on_date(self.query.question) else expires


def build_entry_key(key: str) -> str:
    return f"answer:{key}"


async def read_entries(store: KeyValueStore, keys: Sequence[str]) -> list[CacheEntry]:
    """The entries that exist, in the order of `keys`."""
    documents = map(orjson.loads, filter(None, await store.get_many([build_entry_key(key) for key in keys])))
    return [CacheEntry(CacheQuery(**fields.pop("query")), **fields) for fields in documents]
