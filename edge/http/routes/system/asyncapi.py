"""The Kafka contract as AsyncAPI and JSON Schema, generated from the stage registry and the event types."""

import asyncio
from functools import cache
from typing import Any

from pydantic import BaseModel, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode

from bus.events.requests import RequestCompleted, Result
from bus.events.usage import USAGE_TOPIC, UsageRecord
from bus.job_queue import ORIGIN_HEADER
from bus.protocols import GROUP_PREFIX
from bus.topics import DEAD_LETTERS, DIRECT_LOG, FINISHED, PIPELINE_LOG, QUEUED_JOBS, REQUESTS
from edge.http.request import RequestContext
from edge.http.routing import Routes
from moebus import __version__
from moebus.core.errors import MoebusError
from moebus.dialects.protocols import Json
from stages.registry import REGISTRY
from stages.runtime.jobs.schema import JobBody

routes = Routes()

PUBLIC_SCHEMAS: dict[str, tuple[type[BaseModel], JsonSchemaMode]] = {
    "job": (JobBody, "validation"),
    "result": (Result, "serialization"),
    PIPELINE_LOG: (RequestCompleted, "serialization"),
}
REPLY_TO = {"type": "string", "description": "A topic for the result. It may not be one of moebus's own."}
QUEUE_DESCRIPTION = f"Internal. Copies of the jobs on {REQUESTS}, with their position there in `{ORIGIN_HEADER}`."
DEAD_LETTER = {"summary": "The original record. Headers that begin with `dead.` describe the failure."}


class _AsyncApiSchemas(GenerateJsonSchema):
    def tagged_union_schema(self, schema: Any) -> Json:
        """pydantic writes OpenAPI's `discriminator`, which AsyncAPI rejects. The tags still identify the members."""
        return {key: value for key, value in super().tagged_union_schema(schema).items() if key != "discriminator"}

    def tuple_schema(self, schema: Any) -> Json:
        """Use the tuple syntax of JSON Schema draft 7, on which AsyncAPI is based."""
        return {key.replace("prefixItems", "items"): value for key, value in super().tuple_schema(schema).items()}


@routes("GET", "/asyncapi.json", access="open", response=Json)
async def get_asyncapi(http_context: RequestContext) -> Json:
    """Describe the topics and their records."""
    return await asyncio.to_thread(build_document)


@routes("GET", "/schemas/{name}.json", access="open", response=Json)
async def get_json_schema(http_context: RequestContext) -> Json:
    """Get the JSON Schema of `job`, `result` or `judge.done`."""
    if (name := http_context.request.path_params["name"]) not in PUBLIC_SCHEMAS:
        raise MoebusError("not_found", f"There is no schema '{name[:100]}'. Use one of {', '.join(PUBLIC_SCHEMAS)}.")
    return await asyncio.to_thread(_build_schema, name)


@cache
def _build_schema(name: str) -> Json:
    model, mode = PUBLIC_SCHEMAS[name]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **model.model_json_schema(mode=mode)}


@cache
def build_document() -> Json:
    stage_events = {stage.topic: stage.event_type for stage in REGISTRY.stages.values()}
    events: dict[str, Any] = {**stage_events, DIRECT_LOG: RequestCompleted, USAGE_TOPIC: UsageRecord}
    types: dict[str, tuple[Any, JsonSchemaMode]] = {topic: (model, "serialization") for topic, model in events.items()}
    payloads, schemas = TypeAdapter.json_schemas(
        [(name, mode, TypeAdapter(model)) for name, (model, mode) in (types | PUBLIC_SCHEMAS).items()],
        ref_template="#/components/schemas/{model}",
        schema_generator=_AsyncApiSchemas,
    )
    messages: dict[str, Json] = {name: {"payload": payload} for (name, _), payload in payloads.items()}
    messages["job"]["headers"] = {"type": "object", "properties": {"reply_to": REPLY_TO}}
    channels: dict[str, Json] = {topic: {"address": topic, "messages": {"event": messages[topic]}} for topic in events}
    channels[REQUESTS]["messages"]["job"] = messages["job"]
    channels[QUEUED_JOBS] = channels[REQUESTS] | {"address": QUEUED_JOBS, "description": QUEUE_DESCRIPTION}
    channels["reply_to"] = {"address": None, "messages": {"result": messages["result"]}}
    channels[DEAD_LETTERS] = {"address": DEAD_LETTERS, "messages": {"letter": DEAD_LETTER}}
    operations: dict[str, Json] = {
        group: {
            "action": "receive",
            "channel": _build_channel_ref(topic),
            "bindings": {"kafka": {"groupId": {"type": "string", "enum": [GROUP_PREFIX + group]}}},
        }
        for group, topic in REGISTRY.consumer_groups.items()
    }
    address = {"location": "$message.header#/reply_to"}
    operations["jobs"]["reply"] = {"address": address, "channel": _build_channel_ref("reply_to")}
    for topic in (QUEUED_JOBS, *FINISHED, USAGE_TOPIC, DEAD_LETTERS):
        operations[f"publish.{topic}"] = {"action": "send", "channel": _build_channel_ref(topic)}
    return {
        "asyncapi": "3.0.0",
        "info": {"title": "moebus", "version": __version__},
        "defaultContentType": "application/json",
        "channels": channels,
        "operations": operations,
        "components": {"schemas": schemas["$defs"]},
    }


def _build_channel_ref(name: str) -> Json:
    return {"$ref": f"#/channels/{name}"}
