"""One run of a stage on one request."""

import math
import time
from dataclasses import InitVar, dataclass

from bus.events.decisions import Decision
from bus.events.requests import Event, RequestCompleted, Step, build_final_event, build_next_event
from moebus.core.calls import Cause
from moebus.core.response import DeltaSink
from moebus.providers.recorder import CallCache
from stages.runtime.answer_stream import AnswerWriter
from stages.runtime.definition import Complete, StageDefinition
from stages.runtime.services import Services


@dataclass(eq=False)
class StageContext:
    """`sink` receives the final answer as it is written. It is None if no client streams, as in a replay."""

    stage: StageDefinition
    event: Event
    services: Services
    journal: InitVar[CallCache | None]
    sink: DeltaSink | None = None
    learned_before: float = math.inf  # the graph lookup omits answers that were learned at or after this time

    def __post_init__(self, journal: CallCache | None) -> None:
        stage, event, services, request = self.stage, self.event, self.services, self.event.request
        self._started_at = time.time()
        # Only time in steps counts towards a job's timeout, so that a job survives a stopped server or stage.
        active_s = sum(step.active_duration_s for step in event.trace)
        deadline = request.deadline or self._started_at + services.config.request_timeout_s - active_s
        cause = Cause(event.id, request.received_at, background=False)
        # An inline step is never redelivered, so its trace has every call.
        self.recorder = services.create_recorder(
            request.caller, deadline, journal, cause=cause, log_usage=not stage.is_inline
        )

    def send_progress(self, text: str) -> None:
        if isinstance(self.sink, AnswerWriter):
            self.sink.send_progress(text)

    def build_next_event(self, topic: str, decision: Decision) -> Event:
        return build_next_event(self.event, self._build_step(topic, decision))

    def build_final_event(self, result: Complete) -> RequestCompleted:
        return build_final_event(self.event, self._build_step(self.stage.final_topic, result.decision), result.outcome)

    def _build_step(self, topic: str, decision: Decision | None) -> Step:
        duration_ms = (time.time() - self._started_at) * 1000
        calls, queued_ms = self.recorder.calls, self.recorder.queued_s * 1000
        return Step(self.stage.name, self._started_at, duration_ms, topic, decision, calls, queued_ms)
