"""How a stage declares itself, what its handler returns, and the registry that maps a result to a topic."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from bus.events.decisions import Decision
from bus.events.requests import Envelope, Event, InFlightEvent, Outcome, Request, RequestCompleted
from bus.job_queue import JOBS_GROUP
from bus.protocols import DRAIN_TIMEOUT_S
from bus.topics import PIPELINE_LOG, QUEUED_JOBS
from moebus.core.errors import ErrorInfo
from moebus.core.response import Reply
from stages.runtime.services import Services

if TYPE_CHECKING:
    from stages.runtime.context import StageContext


@dataclass(slots=True)
class Forward:
    """Send the request to the next stage."""

    decision: Decision


@dataclass(slots=True)
class Repeat:
    """Send the request back to the stage that starts a round."""

    decision: Decision


@dataclass(slots=True)
class Complete:
    """End the request. `reply` has the reasoning and usage that an inline caller returns to its client."""

    outcome: Outcome
    decision: Decision | None = None
    reply: Reply | None = None

    @classmethod
    def from_reply(cls, reply: Reply) -> Complete:
        return cls(Outcome.from_reply(reply), reply=reply)

    @classmethod
    def from_error(cls, problem: ErrorInfo) -> Complete:
        return cls(Outcome(error=problem))


type StageResult = Forward | Repeat | Complete


@dataclass(frozen=True, kw_only=True)
class BaseStageDefinition[E: Envelope]:
    name: str  # also the name of its consumer group
    event_type: type[E]
    process_group: str | None = None  # the stage whose processes also run this one
    drain_timeout_s: float = DRAIN_TIMEOUT_S
    on_start: Callable[[Services], None] | None = None

    @property
    def topic(self) -> str:
        return str(self.event_type.model_fields["type"].default)


@dataclass(frozen=True, kw_only=True)
class StageDefinition(BaseStageDefinition[InFlightEvent]):
    """A stage on the request path."""

    handler: Callable[[Event, StageContext], Awaitable[StageResult]]
    handles_direct: bool = False  # a job for a single model skips the other stages
    starts_round: bool = False  # the target of `Repeat`
    final_topic: str = PIPELINE_LOG  # the target of `Complete`
    is_inline: bool = False  # runs in the edge's process, so is never redelivered
    derive_events: Callable[[RequestCompleted, Services], list[Envelope]] = (
        lambda completed, services: []
    )  # of an inline stage


@dataclass(frozen=True, kw_only=True)
class BackgroundStageDefinition[E: Envelope](BaseStageDefinition[E]):
    """A stage that runs after the client has its answer. Its handler returns the events to publish."""

    handler: Callable[[E, Services], Awaitable[list[Envelope]]]
    drain_timeout_s: float = 2.0  # no client waits for this work
    waits_for_idle: bool = False  # its handler blocks until all other work has finished


type AnyStageDefinition = StageDefinition | BackgroundStageDefinition[Any]


class StageRegistry:
    """The order of `stages` is the order of the pipeline."""

    def __init__(self, *stages: AnyStageDefinition, direct: StageDefinition) -> None:
        self.stages = {stage.name: stage for stage in stages}
        self.pipeline = {stage.name: stage for stage in stages if isinstance(stage, StageDefinition)}
        self.first = next(iter(self.pipeline.values()))
        self.direct = direct
        self.step_names = (*self.pipeline, direct.name)  # the values of `Step.stage` that have a duration
        self.process_groups = tuple(stage.name for stage in stages if not stage.process_group)
        self.consumer_groups = {JOBS_GROUP: QUEUED_JOBS} | {stage.name: stage.topic for stage in stages}

    def get_next_stage(self, stage: StageDefinition, request: Request, result: Forward | Repeat) -> StageDefinition:
        pipeline = list(self.pipeline.values())
        if isinstance(result, Repeat):
            return next(candidate for candidate in pipeline if candidate.starts_round)
        downstream = pipeline[list(self.pipeline).index(stage.name) + 1 :]
        return next(candidate for candidate in downstream if candidate.handles_direct or not request.direct)

    def build_next_event(self, context: StageContext, result: StageResult) -> Event:
        if isinstance(result, Complete):
            return context.build_final_event(result)
        next_stage = self.get_next_stage(context.stage, context.event.request, result)
        return context.build_next_event(next_stage.topic, result.decision)
