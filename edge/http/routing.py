"""Declare routes: their access level, error format and response type, which the fuzz test checks."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypedDict

import orjson
import structlog
from pydantic import BaseModel, Field
from pydantic_core import to_jsonable_python
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from bus.protocols import BusUnavailableError
from edge.http.request import CONTEXT_KEY, RequestContext
from moebus.core.errors import ErrorInfo, MoebusError, build_field_error
from moebus.dialects.openai_chat.render_response import write_error
from moebus.dialects.protocols import Json
from moebus.store.protocols import StoreUnavailableError

log = structlog.get_logger()

SHUTTING_DOWN = ErrorInfo("unavailable", "moebus is shutting down, and cancelled this request. Send it again.")


def build_json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(orjson.dumps(content, default=to_jsonable_python), status, headers, "application/json")


def respond_with_etag(content: Json, version: str | None) -> Response:
    return build_json_response(content, headers={"etag": f'"{version}"'} if version else None)


def build_error_response(error_info: ErrorInfo, render_error: Callable[[ErrorInfo], Json] = write_error) -> Response:
    retry_after_s = error_info.retry_after_s or (1 if error_info.status in (429, 503) else None)
    return build_json_response(
        render_error(error_info),
        error_info.status,
        {"retry-after": str(math.ceil(retry_after_s))} if retry_after_s else None,
    )


def describe_error(error: Exception, request_id: str) -> ErrorInfo:
    if isinstance(error, MoebusError):
        return error.info
    if isinstance(error, StoreUnavailableError | BusUnavailableError):
        dependency = "The message bus" if isinstance(error, BusUnavailableError) else "A data store"
        return ErrorInfo("unavailable", f"{dependency} is unavailable. Retry later.")
    log.error("request failed", request_id=request_id, exc_info=error)
    return ErrorInfo("internal", f"Internal error. The moebus log has the cause: request_id={request_id}.")


# Returns a Response, or data to send as JSON, or None when it has sent the response itself.
Handler = Callable[[RequestContext], Awaitable[Any]]


@dataclass(frozen=True)
class RouteDefinition:
    """The fields from `body` on describe the route in the OpenAPI document, as does the handler's docstring."""

    method: str
    path: str
    handler: Handler
    access: Literal["open", "user", "admin"] = "user"
    errors: Callable[[ErrorInfo], Json] = write_error
    body: type[BaseModel] | None = None
    raw_body: str | None = None  # the media type of a body that is not JSON
    query: type[BaseModel] | None = None
    response: Any = None  # the type of a JSON response
    media: tuple[str, ...] = ()  # the media types of other responses
    statuses: tuple[int, ...] = (200,)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http_context: RequestContext = scope[CONTEXT_KEY]
        http_context.route = "" if self.access == "open" else self.path
        if http_context.conflicting_header:
            raise build_field_error(
                http_context.conflicting_header, "this header takes one value, but has different ones"
            )
        if self.access != "open":
            http_context.principal = await http_context.edge.authenticator.authenticate_request(http_context.headers)
        if self.access == "admin" and not http_context.principal.admin:
            raise MoebusError("forbidden", "This route requires an admin key.")
        if self.method == "POST" and self.access == "user":
            await http_context.edge.authenticator.check_rate_limit(http_context.principal)
        if (result := await self.handler(http_context)) is not None:
            await (result if isinstance(result, Response) else build_json_response(result))(scope, receive, send)


class Routes(list[RouteDefinition]):
    """A module's routes: `@routes("GET", "/v1/models")`."""

    def __call__(self, method: str, path: str, **options: Any) -> Callable[[Handler], Handler]:
        def register_handler(handler: Handler) -> Handler:
            self.append(RouteDefinition(method, path, handler, **options))
            return handler

        return register_handler


def define_object(schema_name: str, /, *bases: Any, **fields: Any) -> Any:
    """A TypedDict with `fields` and those of `bases`, which are TypedDicts or models. All fields are required."""
    inherited: dict[str, Any] = {}
    for base in bases:
        if issubclass(base, BaseModel):
            inherited |= {key: field.annotation for key, field in base.model_fields.items()}
        else:
            inherited |= base.__annotations__
    return TypedDict(schema_name, inherited | fields)  # type: ignore[operator]


def define_list(item_type: Any) -> Any:
    """`list[item_type]`, which mypy rejects for a type that is built at run time."""
    return list[item_type]


DELETED_SCHEMA = define_object("Deleted", name=str, deleted=bool)
UNREADABLE_ROW = define_object("UnreadableRow", name=str, error=str)
Version = Annotated[
    str | None, Field(max_length=100, description="As last read. If it is no longer current, a PUT gets 409.")
]
