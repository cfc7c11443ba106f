"""The direct path: one model answers, with no experts. It runs inline in the edge, or in a stage for a job."""

from bus.events.requests import Event, RequestReceived
from bus.topics import DIRECT_LOG
from moebus.core.response import DeltaSink, Reply
from moebus.providers.targets import Route
from stages.direct.agent_memory import answer_with_memory, build_turn_events
from stages.direct.kanban import run_kanban_task
from stages.direct.tool_call_repair import ToolCallRepairer
from stages.runtime.context import StageContext
from stages.runtime.definition import Complete, StageDefinition
from stages.runtime.profiles import build_tool_chat, select_tool_route


async def answer_directly(
    event: Event, context: StageContext, sink: DeltaSink | None, route: Route | None = None
) -> Reply:
    """The reply does not depend on `sink`, which receives either all of its content or none."""
    request = event.request
    route, chat = route or select_tool_route(request, context.services.registry), build_tool_chat(request)
    if not chat.uses_tools:
        return await context.recorder.chat("direct", route, chat, sink=sink)
    if reply := await run_kanban_task(event, context):
        return reply
    return await answer_with_memory(
        event, context, chat, lambda upstream: ToolCallRepairer(event, context, route, upstream, sink).generate_reply()
    )


async def handle_direct(event: Event, context: StageContext) -> Complete:
    return Complete.from_reply(await answer_directly(event, context, context.sink))


DIRECT = StageDefinition(
    name="direct",
    event_type=RequestReceived,
    handler=handle_direct,
    final_topic=DIRECT_LOG,
    is_inline=True,
    derive_events=lambda done, services: build_turn_events(done, services.registry),
)
