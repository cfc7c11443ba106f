"""Run one stage on one request. The worker, the direct path and replay all call `execute_step`."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

import structlog
from prometheus_client import Histogram
from structlog.contextvars import bind_contextvars, reset_contextvars

from bus.events.redaction import redact_completed
from bus.events.requests import Event
from bus.protocols import BusUnavailableError, Record
from moebus.core.calls import Call, Spend
from moebus.core.errors import ErrorInfo, MoebusError
from moebus.core.response import DeltaSink, Reply
from moebus.providers.failover.errors import redact_request_content
from moebus.providers.recorder import CallRequest
from moebus.store.protocols import StoreUnavailableError
from moebus.telemetry.metrics import LATENCY_BUCKETS_S
from stages.runtime.cancellation import DEADLINE_ERROR
from stages.runtime.context import StageContext
from stages.runtime.definition import Complete, StageDefinition, StageResult
from stages.runtime.services import Services

log = structlog.get_logger()

STAGE_SECONDS = Histogram(
    "moebus_stage_seconds", "Time that a stage spends on an event", ["stage"], buckets=LATENCY_BUCKETS_S
)
MAX_ATTEMPTS = 3  # of a handler that raises an unexpected exception
DIRECT_PATH_ERROR = ErrorInfo("internal", "The direct path failed.")


async def execute_step(context: StageContext) -> StageResult:
    """A failure or the deadline completes the request with an error. Only an outage or a cancellation is raised."""
    stage_name, started = context.stage.name, time.perf_counter()
    tokens = bind_contextvars(stage=stage_name, request_id=context.event.id)
    try:
        if context.recorder.remaining_s <= 0:  # or the handler could start a billed call
            raise TimeoutError
        async with context.recorder.timeout():
            try:
                return await context.stage.handler(context.event, context)
            except Exception as error:  # noqa: BLE001 - converted to the request's error result
                return Complete.from_error(convert_exception(error, stage_name, context.event.id))
    except TimeoutError:
        return Complete.from_error(DEADLINE_ERROR)
    finally:
        reset_contextvars(**tokens)
        STAGE_SECONDS.labels(stage_name).observe(time.perf_counter() - started)


def convert_exception(error: Exception, stage_name: str, request_id: str | None = None) -> ErrorInfo:
    """An outage is raised again, so that the record is redelivered."""
    if isinstance(error, StoreUnavailableError | BusUnavailableError):
        raise error
    if isinstance(error, MoebusError):
        return error.info
    log.error("stage failed", stage=stage_name, request_id=request_id, exc_info=error)
    return ErrorInfo("internal", f"The {stage_name} stage failed. Its log says why.")


class _NullCallCache:
    """Stores nothing. With a call cache, each call gets the id by which a replay finds it."""

    async def get_or_execute_call(self, call_request: CallRequest, execute: Callable[[], Awaitable[Call]]) -> Call:
        return await execute()


async def run_inline(
    stage: StageDefinition,
    event: Event,
    services: Services,
    sink: DeltaSink | None,
    publish: Callable[[Record], None],
    explain_cancellation: Callable[[], ErrorInfo],
) -> Reply:
    """Run a request's only step without the bus, and always publish the result. Raises MoebusError if it fails."""
    log_bodies = services.config.log_bodies and event.request.remember
    context = StageContext(stage, event, services, _NullCallCache() if log_bodies else None, sink)
    completion = Complete.from_error(DIRECT_PATH_ERROR)
    try:
        result = await execute_step(context)
        assert isinstance(result, Complete), f"the inline stage {stage.name} has no next stage"
        completion = result
        if result.outcome.error:
            raise result.outcome.error.to_exception()
        assert result.reply is not None, f"the inline stage {stage.name} must use Complete.from_reply"
        result.outcome.partial = result.reply.partial
        return replace(result.reply, cost=Spend.from_calls(context.recorder.calls).cost)  # includes the router's call
    except asyncio.CancelledError:
        completion = Complete.from_error(explain_cancellation())
        raise
    finally:
        completed = context.build_final_event(completion)
        for derived_event in stage.derive_events(completed, services):
            publish(Record.from_event(derived_event))
        if not log_bodies:
            completed = (
                redact_completed(completed, redact_request_content)
                if completed.request.remember
                else redact_completed(completed)
            )
        publish(Record.from_event(completed))
