"""Pure ASGI middleware for the request id, the access log and errors, outermost first."""

import asyncio
from dataclasses import dataclass

import structlog
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from edge.http.request import CONTEXT_KEY, RequestContext
from edge.http.routing import SHUTTING_DOWN, build_error_response, describe_error
from moebus.core.errors import ErrorInfo
from moebus.dialects.openai_chat.render_response import write_error
from moebus.telemetry.metrics import REQUEST_DURATION

log = structlog.get_logger()

CLIENT_CLOSED_REQUEST = 499


@dataclass
class ContextMiddleware:
    """Create the request's context and id. Log and time the request if its route needs a key."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        http_context = scope[CONTEXT_KEY] = RequestContext(scope, receive, send)
        tokens = structlog.contextvars.bind_contextvars(request_id=http_context.id)
        try:
            await self.app(scope, receive, http_context.send)
        finally:
            if route := http_context.route:
                elapsed_s, owner = http_context.elapsed_s, http_context.principal.owner
                REQUEST_DURATION.labels(route, http_context.status).observe(elapsed_s)
                log.info("request", route=route, status=http_context.status, owner=owner, ms=round(elapsed_s * 1000, 1))
            structlog.contextvars.reset_contextvars(**tokens)
            del scope[CONTEXT_KEY]  # a reference cycle would keep the request until the next garbage collection


@dataclass
class ErrorMiddleware:
    """Render errors in the route's dialect. Starlette's exception handlers do not see a cancellation."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not (http_context := scope.get(CONTEXT_KEY)):
            return await self.app(scope, receive, send)
        try:
            await self.app(scope, receive, send)
        except ClientDisconnect:
            http_context.status = CLIENT_CLOSED_REQUEST
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if http_context.client_disconnected and task and not task.uncancel():
                http_context.status = CLIENT_CLOSED_REQUEST
                return None
            if not http_context.status:
                await _send_error(SHUTTING_DOWN, scope, receive, send)
            http_context.status = SHUTTING_DOWN.status
            raise
        except Exception as error:
            if http_context.status:  # the server logs it and closes the connection, so the client sees a truncated body
                raise
            await _send_error(describe_error(error, http_context.id), scope, receive, send)


async def _send_error(error_info: ErrorInfo, scope: Scope, receive: Receive, send: Send) -> None:
    await build_error_response(error_info, getattr(scope.get("endpoint"), "errors", write_error))(scope, receive, send)
