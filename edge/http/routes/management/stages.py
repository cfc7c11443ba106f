"""Stage status and the dead-letter queue."""

import asyncio
from contextlib import suppress

from pydantic import BaseModel, Field

from bus.protocols import BusUnavailableError
from edge.http.request import RequestContext
from edge.http.routing import Routes, define_object
from moebus.dialects.protocols import Json
from moebus.store.protocols import StoreUnavailableError
from stages.runtime.dead_letters import DeadLetter
from stages.runtime.monitor import SCRAPE_TIMEOUT_S, StageStatus

routes = Routes()

STAGES = define_object("Stages", stages=list[StageStatus], problems=list[str])
DEAD_LETTERS = define_object("DeadLetters", total=int, dead_letters=list[DeadLetter])
REDRIVEN = define_object("Redriven", id=str, topic=str, job_id=str | None)


class PageQuery(BaseModel):
    limit: int = Field(100, ge=0, le=100_000)


@routes("GET", "/v1/stages", access="admin", response=STAGES)
async def list_stages(http_context: RequestContext) -> Json:
    """Get each stage's workers, work in flight, lag, oldest open event, rate and latency, over all processes."""
    edge, services = http_context.edge, http_context.services
    if problems := await edge.check_readiness():
        with suppress(BusUnavailableError, StoreUnavailableError, TimeoutError):
            return {
                "stages": await asyncio.wait_for(edge.monitor.get_statuses(), SCRAPE_TIMEOUT_S),
                "problems": problems,
            }
        return {"stages": [], "problems": problems}
    statuses = await edge.monitor.get_statuses()
    problems += [
        f"No worker runs {status.stage}, whose lag is {status.lag}"
        for status in statuses
        if status.lag and not status.workers
    ]
    problems += [
        *await edge.bus.get_topic_drift(),
        *await services.store.get_durability_warnings(),
        *await services.memory.check_readiness(),
    ]
    problems += edge.eraser.describe_incomplete_markers()
    return {"stages": statuses, "problems": problems}


@routes("GET", "/v1/dead-letters", access="admin", query=PageQuery, response=DEAD_LETTERS)
async def list_dead_letters(http_context: RequestContext) -> Json:
    """List the unresolved dead letters, newest first."""
    limit = http_context.parse_query(PageQuery).limit
    letters = await http_context.edge.dead_letters.list_unresolved()
    return {"total": len(letters), "dead_letters": letters[:limit]}


@routes("POST", "/v1/dead-letters/{id}/redrive", access="admin", response=REDRIVEN)
async def redrive_dead_letter(http_context: RequestContext) -> Json:
    """Republish a dead letter. A request restarts as a job with a new id, since its first result is final."""
    letter_id = http_context.request.path_params["id"]
    topic, job_id = await http_context.edge.dead_letters.redrive(letter_id)
    return {"id": letter_id, "topic": topic, "job_id": job_id}


@routes("DELETE", "/v1/dead-letters/{id}", access="admin", response=define_object("Dismissed", id=str))
async def dismiss_dead_letter(http_context: RequestContext) -> Json:
    """Mark a dead letter as resolved, without republishing it."""
    await http_context.edge.dead_letters.dismiss(letter_id := http_context.request.path_params["id"])
    return {"id": letter_id}
