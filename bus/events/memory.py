"""Ingest and delete events. The cache and the graph can be rebuilt from them without model calls."""

import builtins
import secrets
import time
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationInfo, model_validator

from bus.events.requests import Envelope
from moebus.config.providers import RoleSpec
from moebus.config.template_models import TemplateModels
from moebus.core.caller import Caller, Priority
from moebus.core.digest import digest
from moebus.memory.cache.entry import CacheEntry
from moebus.memory.graph.documents import MAX_TEXT_CHARS, MAX_TITLE_CHARS
from moebus.memory.graph.passage import CONVERSATION_SOURCE, Fact, Namespace, PassageKind
from moebus.memory.provenance import Provenance

TOPIC = "ingest"
MAX_ORIGINS = 1000
MAX_CLOCK_SKEW_S = 3600
MAX_PASSAGE_RECORD_CHARS = 20_000


def _validate_source(source: str) -> str:
    if source == CONVERSATION_SOURCE:
        raise ValueError(f"'{CONVERSATION_SOURCE}' is the source of what is learned from answers; choose another name")
    return source


def _validate_timestamp(timestamp: float) -> float:
    if timestamp > time.time() + MAX_CLOCK_SKEW_S:
        raise ValueError("timestamp is in the future; give it in seconds, or omit it")
    return timestamp


SourceName = Annotated[str, Field(min_length=1, max_length=1000)]
Origin = Annotated[str, Field(pattern=r"^[a-z0-9-]{1,64}$")]
DocumentSource = Annotated[SourceName, AfterValidator(_validate_source)]


class EventPayload(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class Document(EventPayload):
    """Plain text or Markdown. It replaces any earlier document with the same source."""

    source: DocumentSource
    text: str = Field(min_length=1, max_length=MAX_TEXT_CHARS)
    title: str | None = Field(None, max_length=MAX_TITLE_CHARS)
    extract: bool = True  # whether the learner extracts its facts


class PassageRecord(EventPayload):
    """A passage with its facts: one line of an export."""

    version: Literal[1] = 1
    source: SourceName
    kind: PassageKind = "document"
    title: str = Field("", max_length=MAX_TITLE_CHARS)
    text: str = Field(min_length=1, max_length=MAX_PASSAGE_RECORD_CHARS)
    facts: list[Fact] | None = Field(None, max_length=200)
    user: Annotated[str, Field(min_length=1)] | None = None
    local: bool = False  # for local-only keys
    learned_at: Annotated[float, AfterValidator(_validate_timestamp)] | None = None
    model: str = ""
    request: str | None = None
    doubts: list[str] = Field([], max_length=100)
    derived_from: list[Origin] = Field(
        [], max_length=MAX_ORIGINS
    )  # deleting any of these origins deletes this passage too
    system_prompt: Origin | None = None  # an answer's, as a digest
    turns: list[Origin] = Field([], max_length=2)  # ids of the turns whose retirement removes this answer


@dataclass(slots=True)
class ExtractionInput:
    """An answer from which the learner extracts facts."""

    question: str
    answer: str
    told: str  # the retrieved graph context in its prompt
    origins: list[str]  # of that context
    model: str | None = None  # with `roles`, replaces `models` in events of earlier releases
    roles: dict[str, RoleSpec] = field(default_factory=dict)
    judge_first: bool = False
    models: TemplateModels | None = None
    system_prompt: str | None = None  # a digest; with None the answer is only judged, and no facts are learned
    turns: list[str] = field(default_factory=list)
    for_owner: bool = False  # store its facts in the owner's namespace, not the end user's


@dataclass(slots=True)
class ReviewInput:
    """A conversation to be reviewed."""

    transcript: str
    models: TemplateModels
    turn_id: str
    suspended: list[str]  # origins that the verdict releases or retires


@dataclass(slots=True)
class ExtractionResult:
    """The facts extracted from one passage of a document."""

    passage: str
    facts: list[Fact]
    model: str


class DeleteCommand(EventPayload):
    """Deletes `source`. Without it, deletes all data of the end user, or without an end user all of the owner."""

    source: SourceName | None = None

    def get_origin(self, namespace: Namespace) -> str:
        return (
            namespace.get_source_origin(self.source) if self.source else namespace.origins[namespace.user is not None]
        )


class _MemoryEvent(Envelope):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    id: str = Field(default_factory=lambda: secrets.token_hex(12))
    owner: str = Field("kafka", min_length=1)  # "*" for the shared namespace
    user: Annotated[str, Field(min_length=1)] | None = None
    at: float = Field(default_factory=time.time)  # derived events inherit this time
    key_id: str | None = None
    local_only: bool = False

    @classmethod
    def from_caller(cls, caller: Caller, **fields: Any) -> Self:
        key_fields = {"key_id": caller.key_id, "local_only": caller.local_only}
        return cls(**{"owner": caller.owner, "user": caller.end_user or None, **key_fields, **fields})

    @property
    def namespace(self) -> Namespace:
        return Namespace.from_owner(self.owner, self.user, self.local_only)

    @property
    def caller(self) -> Caller:
        return Caller(self.owner, self.user, Priority.BACKGROUND, self.key_id, self.local_only)

    def derive_event[E: _MemoryEvent](self, event_type: builtins.type[E], **fields: Any) -> E:
        """Build an event of `event_type` with the same id, time and caller."""
        return event_type.from_caller(self.caller, id=self.id, at=self.at, **fields)


class Ingest(_MemoryEvent):
    """Has at least one of the fields from `document` on."""

    type: Literal["ingest"] = "ingest"
    for_owner: bool = False  # `notes` are stored for the owner, and deleted with `user`
    document: Document | None = None
    notes: list[PassageRecord] | None = None
    answer: CacheEntry | None = None
    lesson: ExtractionInput | None = None
    reading: ExtractionResult | None = None
    forget: DeleteCommand | None = None
    bad_feedback: Provenance | None = None  # on the request `id`
    retire: list[Origin] = Field([], max_length=MAX_ORIGINS)  # of answers that were regenerated or corrected

    @model_validator(mode="before")
    @classmethod
    def _set_stable_defaults(cls, data: Any, info: ValidationInfo) -> Any:
        """Default `at` and `id` to values that are stable across deliveries."""
        if not (isinstance(data, dict) and (timestamp := (info.context or {}).get("timestamp"))):
            return data
        if isinstance(at := data.get("at"), int | float) and at > timestamp + MAX_CLOCK_SKEW_S:
            raise ValueError("`at` is in the future; give it in seconds, or omit it")
        return {"at": timestamp, "id": data.get("id") or digest(timestamp, data), **data}

    @model_validator(mode="after")
    def _require_content(self) -> Self:
        writes = self.document, self.notes, self.answer, self.lesson, self.reading
        if not any((*writes, self.forget, self.bad_feedback, self.retire)):
            raise ValueError("an ingest event needs a `document`, `notes` or `forget`")
        return self

    @property
    def key(self) -> str:
        """Two versions of a document reach the same worker."""
        return self.namespace.get_source_origin(self.document.source) if self.document else super().key

    @property
    def invalidated_origins(self) -> list[str]:
        """The origins whose data from before this event is invalidated."""
        origins = [self.namespace.get_source_origin(self.document.source)] if self.document else []
        if self.forget:
            origins.append(self.forget.get_origin(self.namespace))
        if self.bad_feedback:
            origins.append(self.bad_feedback.get_origin(self.owner, self.id))
        return [*origins, *self.retire]


class Learn(_MemoryEvent):
    """Input for a model: `review` if set, else `lesson`, else one `passage` of a document."""

    type: Literal["learn"] = "learn"
    lesson: ExtractionInput | None = None
    answer: CacheEntry | None = None  # cached after the reviewer's verdict or the judge's score
    review: ReviewInput | None = None
    source: str = ""
    passage: str = ""

    @property
    def key(self) -> str:
        return self.passage or super().key
