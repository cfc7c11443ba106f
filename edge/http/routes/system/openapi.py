"""The OpenAPI document, generated from the route definitions."""

import asyncio
import inspect
from functools import cache
from http import HTTPStatus
from typing import Any

from pydantic import BaseModel, TypeAdapter
from starlette.routing import compile_path

from edge.http.request import RequestContext
from edge.http.routing import RouteDefinition, Routes
from moebus import __version__
from moebus.core.errors import ErrorInfo
from moebus.dialects.protocols import Json

routes = Routes()

SECURITY = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}
API_DESCRIPTION = (
    "Once a key exists, every route needs one, unless its `x-access` is `open`; `admin` needs an admin key."
    " Every reply has `x-request-id`. A reply may have more fields than are described here."
)
JSON = "application/json"


@routes("GET", "/openapi.json", access="open", response=Json)
async def get_openapi(http_context: RequestContext) -> Json:
    """Describe this API."""
    return await asyncio.to_thread(build_document, tuple(route.endpoint for route in http_context.request.app.routes))


@cache
def build_document(definitions: tuple[RouteDefinition, ...]) -> Json:
    types = dict.fromkeys(
        model for definition in definitions for model in (definition.body, definition.response) if model
    )
    # One call for all types, so that two with the same name get distinct references.
    schemas, shared_schemas = TypeAdapter.json_schemas(
        [(model, "validation", TypeAdapter(model)) for model in types], ref_template="#/components/schemas/{model}"
    )
    json_content = {model: {JSON: {"schema": schema}} for (model, _), schema in schemas.items()}
    paths: dict[str, Json] = {}
    for definition in definitions:
        _, path, variables = compile_path(definition.path)
        operation = _describe_operation(definition, list(variables))
        operation["responses"] = _describe_responses(definition, json_content.get(definition.response, {}))
        raw_content = {definition.raw_body: {"schema": {"type": "string"}}} if definition.raw_body else {}
        if content := json_content.get(definition.body, {}) | raw_content:
            operation["requestBody"] = {"required": True, "content": content}
        paths.setdefault(path, {})[definition.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "moebus", "version": __version__, "description": API_DESCRIPTION},
        "paths": paths,
        "components": {"schemas": shared_schemas["$defs"], "securitySchemes": SECURITY},
    }


def _describe_operation(definition: RouteDefinition, variables: list[str]) -> Json:
    summary, _, description = (inspect.getdoc(definition.handler) or "").partition("\n")
    path_parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in variables
    ]
    module = definition.handler.__module__.rpartition(".")[2]
    return {
        "operationId": f"{module}.{definition.handler.__name__}",
        "summary": summary,
        **({"description": description.strip()} if description else {}),
        "tags": [module],
        "x-access": definition.access,
        "security": [] if definition.access == "open" else [{scheme: []} for scheme in SECURITY],
        "parameters": path_parameters + (_describe_query_parameters(definition.query) if definition.query else []),
    }


def _describe_responses(definition: RouteDefinition, json_content: Json) -> Json:
    content: Json = json_content | {media: {} for media in definition.media}
    example = definition.errors(ErrorInfo("invalid_request", "limit: Input should be a valid integer", "limit"))
    error = {"description": "An error, whose message names the cause.", "content": {JSON: {"example": example}}}
    responses = {
        str(code): {"description": HTTPStatus(code).phrase, "content": content} for code in definition.statuses
    }
    return responses | {"default": error}


def _describe_query_parameters(query: type[BaseModel]) -> list[Json]:
    schema = query.model_json_schema()
    return [
        {
            "name": name,
            "in": "query",
            "required": name in schema.get("required", ()),
            "schema": _remove_null_type(field),
        }
        for name, field in schema.get("properties", {}).items()
    ]


def _remove_null_type(field: dict[str, Any]) -> Json:
    """A query parameter cannot be null; a client omits it instead."""
    choices = [choice for choice in field.pop("anyOf", ()) if choice != {"type": "null"}]
    keywords = {name: value for name, value in field.items() if value is not None}
    return keywords | ({"anyOf": choices} if len(choices) > 1 else choices[0] if choices else {})
