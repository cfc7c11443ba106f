"""The events of a request. Each contains the request and the trace so far, so the last has the full history."""

import builtins
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import cache, cached_property, lru_cache
from typing import Annotated, Any, Literal

import orjson
from pydantic import BaseModel, BeforeValidator, ConfigDict, TypeAdapter, ValidationInfo, model_validator
from pydantic_core import to_json

from bus.events.decisions import Decision
from bus.events.redaction import redact_completed
from moebus.config.profile import Profile
from moebus.config.template import Template
from moebus.core.caller import Caller
from moebus.core.calls import Call, select_model_calls, sum_costs
from moebus.core.chat import ChatRequest, ToolCall
from moebus.core.errors import ErrorInfo, MoebusError
from moebus.core.response import FinishReason, Reply, Usage

VERSION: Literal[1] = 1
MAX_REQUEST_BYTES = 8 * 1024 * 1024

get_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def build_request_key(owner: str, request_id: str) -> str:
    """Ids are per owner. The length prefix distinguishes owner `a:b` with id `c` from owner `a` with id `b:c`."""
    return f"{len(owner)}:{owner}:{request_id}"


def parse_request_key(key: str) -> tuple[str, str] | None:
    """Return the owner and the request id, or None if `key` is not a request key."""
    length, _, rest = key.partition(":")
    size = int(length) if length.isdecimal() and len(length) < 9 else 0
    owner, request_id = rest[:size], rest[size + 1 :]
    return (owner, request_id) if request_id and build_request_key(owner, request_id) == key else None


@lru_cache(64)
def _parse_template(template_json: bytes) -> Template:
    return Template.model_validate_json(template_json)


def _validate_template_cached(value: Any) -> Any:
    """Most events contain one of a few templates, and validating it dominates the parse time of a small event."""
    return _parse_template(orjson.dumps(value)) if isinstance(value, dict) else value


@dataclass
class Request:
    caller: Caller
    chat: ChatRequest
    received_at: float
    deadline: float | None = None  # None for a job, whose timeout counts only the time in its steps
    template_name: str | None = None
    template: Annotated[Template | None, BeforeValidator(_validate_template_cached)] = (
        None  # a snapshot from its arrival
    )
    profile: Profile | None = None
    profile_name: str | None = None
    direct: bool = False  # served by one model, with no experts
    use_cache: bool = True
    remember: bool = True  # False for `no-store`: none of its text is stored
    edge: str | None = None  # the id of the client's edge process; the request is cancelled when that process dies
    reply_to: str | None = None
    expected: str | None = None  # a job's gold answer, for replay to score
    repeat_regenerates: bool = True  # False for `max-stale`: an end user's repeat may be served from the cache

    @property
    def is_job(self) -> bool:
        """For a request on the bus: True if no client waits for it, False if it is interactive."""
        return not self.edge

    @cached_property
    def encoded(self) -> bytes:
        """Its later events reuse this, so a request must not change once it has been published."""
        return get_adapter(Request).dump_json(self)


@dataclass(slots=True)
class Step:
    """One run of one stage."""

    stage: str
    started_at: float
    duration_ms: float
    next: str  # the topic that the request went to
    decision: Decision | None = None
    calls: list[Call] = field(default_factory=list)
    queued_ms: float = 0.0  # of a job's step: the time for which all its calls were queued

    @property
    def active_duration_s(self) -> float:
        return (self.duration_ms - self.queued_ms) / 1000


@dataclass(slots=True)
class Outcome:
    answer: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    finish: FinishReason = "stop"
    error: ErrorInfo | None = None
    cached: bool = False
    partial: bool = False  # an expert failed or had low confidence, so the answer is not cached
    redacted: bool = False  # the answer, tool calls and error message have been removed
    model: str | None = None  # the model@endpoint that wrote the answer

    @classmethod
    def from_reply(cls, reply: Reply) -> Outcome:
        return cls(reply.text, reply.tool_calls, reply.finish, cached=reply.cached, model=reply.model or None)


class Envelope(BaseModel):
    """The fields common to all events. `type` is the topic name."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    version: Literal[1] = VERSION
    type: str
    id: str
    owner: str

    @property
    def key(self) -> str:
        return build_request_key(self.owner, self.id)

    def encode(self) -> bytes:
        return to_json(self)


class Event(Envelope):
    request: Request
    trace: list[Step] = []

    def encode(self) -> bytes:
        rest = to_json(self, exclude={"request"})
        return b"".join((rest[:-1], b',"request":', self.request.encoded, b"}"))

    @property
    def template(self) -> Template:
        assert self.request.template is not None, "a direct request has no experts"
        return self.request.template

    def get_decisions[D](self, decision_type: builtins.type[D]) -> list[D]:
        """Every decision of `decision_type` in the trace, oldest first."""
        return [step.decision for step in self.trace if isinstance(step.decision, decision_type)]


IN_FLIGHT: dict[str, type[InFlightEvent]] = {}  # the subclasses of InFlightEvent, by topic


class InFlightEvent(Event):
    """The input of a stage on the request path. A subclass declares its topic as the default of `type`."""

    type: str = ""

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        IN_FLIGHT[cls.model_fields["type"].default] = cls


class RequestReceived(InFlightEvent):
    type: Literal["request.received"] = "request.received"


class TierClassified(InFlightEvent):
    type: Literal["tier.classified"] = "tier.classified"


class PlanCreated(InFlightEvent):
    type: Literal["plan.created"] = "plan.created"


class ExpertResult(InFlightEvent):
    type: Literal["expert.result"] = "expert.result"


class Result(Envelope):
    """The result of a request, as sent to its `reply_to` topic."""

    type: str = "result"
    status: Literal["ok", "error"]
    answer: str | None = None
    tool_calls: list[ToolCall] = []
    finish: FinishReason = "stop"
    error: ErrorInfo | None = None
    cached: bool = False
    partial: bool = False
    redacted: bool = False
    model: str | None = None  # the model@endpoint that wrote the answer; null for a cache hit
    usage: Usage = Usage()  # the sum over all calls
    cost: float | None = None  # USD; null when a price is unknown

    @classmethod
    def from_outcome(cls, request_id: str, owner: str, outcome: Outcome, **fields: Any) -> Result:
        return cls(id=request_id, owner=owner, **build_result_fields(outcome), **fields)

    def to_reply(self) -> Reply:
        """Raises MoebusError if the request failed."""
        if self.error:
            raise self.error.to_exception()
        if self.redacted:
            raise MoebusError("interrupted", "The answer to this no-store request was lost in transit. Send it again.")
        text, model = self.answer or "", self.model or ""
        return Reply(text, "", self.tool_calls, self.finish, self.usage, model, self.cost, cached=self.cached)


class RequestCompleted(Event, Result):
    type: Literal["judge.done", "direct.done"] = "judge.done"

    @model_validator(mode="after")
    def _redact_no_store(self, info: ValidationInfo) -> RequestCompleted:
        """Older releases logged the text of no-store requests. This hides it from every reader of a log or export."""
        return redact_completed(self) if info.mode == "json" and not (self.request.remember or self.redacted) else self

    def to_result(self) -> Result:
        return Result(**{name: getattr(self, name) for name in Result.model_fields if name != "type"})


_OUTCOME_FIELDS = [outcome_field.name for outcome_field in fields(Outcome)]


def get_outcome(result: Result) -> Outcome:
    return Outcome(**{name: getattr(result, name) for name in _OUTCOME_FIELDS})


def build_result_fields(outcome: Outcome) -> dict[str, Any]:
    return {"status": "error" if outcome.error else "ok", **{name: getattr(outcome, name) for name in _OUTCOME_FIELDS}}


def build_next_event(event: Event, step: Step) -> Event:
    """For a `step` that does not complete the request."""
    return IN_FLIGHT[step.next](id=event.id, owner=event.owner, request=event.request, trace=[*event.trace, step])


def sum_trace_usage(trace: list[Step]) -> dict[str, Any]:
    calls = select_model_calls(call for step in trace for call in step.calls)
    usage = sum((call.usage for call in calls), Usage())
    return {"usage": usage, "cost": sum_costs(call.cost for call in calls)}


def build_final_event(event: Event, step: Step, outcome: Outcome) -> RequestCompleted:
    trace = [*event.trace, step]
    fields = {"type": step.next, "id": event.id, "owner": event.owner, "request": event.request, "trace": trace}
    return RequestCompleted.model_validate(fields | sum_trace_usage(trace) | build_result_fields(outcome))
