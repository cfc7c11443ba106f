"""The Starlette application. Its lifespan starts and drains the services."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match, Route

from edge.app.backends import open_log
from edge.app.services import open_services
from edge.http.middleware import ContextMiddleware, ErrorMiddleware
from edge.http.routes.gateway import chat as gateway_chat
from edge.http.routes.gateway import status
from edge.http.routes.inference import chat, embeddings, jobs, text_completions
from edge.http.routes.management import keys, memory, overview, patterns, replays, requests, roles, stages, templates
from edge.http.routes.system import asyncapi, console, health, openapi
from edge.http.routing import RouteDefinition, build_error_response
from edge.http.state import AppState
from moebus.core.errors import ErrorInfo
from moebus.dialects.registry import find_dialect

STAGE_ROUTES = tuple(health.routes)
# Routes are matched in order, so the busiest come first.
EDGE_ROUTES = (
    *(route for module in (chat, gateway_chat, embeddings, jobs, text_completions, status) for route in module.routes),
    *(route for module in (keys, memory, overview, patterns, replays, requests, roles) for route in module.routes),
    *(route for module in (stages, templates, asyncapi, console, openapi) for route in module.routes),
    *STAGE_ROUTES,
)
BASE_URL_HINT = "An OpenAI client's base URL ends in /v1, and an Anthropic client's does not."


def create_app(
    config_file: Path | None,
    data_dir: Path,
    stage_names: Sequence[str],
    routes: Sequence[RouteDefinition] = EDGE_ROUTES,
    *,
    starter: bool = True,
) -> Starlette:
    """Serve `routes`, and run the stages of `stage_names` in the same process. `starter` is for `open_services`."""

    @asynccontextmanager
    async def run_lifespan(app: Starlette) -> AsyncIterator[None]:
        async with open_services(config_file, data_dir, starter=starter) as services, AsyncExitStack() as stack:
            edge = app.state.edge = AppState(services, stack.enter_context(open_log(services.config, data_dir)))
            if any(route not in STAGE_ROUTES for route in routes):
                await stack.enter_async_context(edge.pipeline_client.lifespan())
                await stack.enter_async_context(edge.request_index.lifespan())
            await stack.enter_async_context(edge.lifespan(stage_names))
            if routes:
                await stack.enter_async_context(
                    edge.authenticator.lock.lifespan()
                )  # last, since it may read from the bus
            yield

    app = Starlette(
        routes=[Route(route.path, route, methods=[route.method]) for route in routes],
        middleware=[Middleware(ContextMiddleware), Middleware(ErrorMiddleware)],
        exception_handlers={HTTPException: _handle_unknown_route},
        lifespan=run_lifespan,
    )
    app.router.redirect_slashes = False  # behind a TLS proxy, the redirect would lead to http://
    return app


async def _handle_unknown_route(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    dialect = find_dialect(path)
    message = f"There is no route {request.method} {path[:200]}."
    if not (isinstance(error, HTTPException) and error.status_code == 405):
        return build_error_response(ErrorInfo("not_found", f"{message} {BASE_URL_HINT}"), dialect.write_error)
    # Each method is a Route of its own, and Starlette's `Allow` header covers only the first that matches.
    matching_routes = [route for route in request.app.routes if route.matches(request.scope)[0] is not Match.NONE]
    allowed_methods = ", ".join(sorted({method for route in matching_routes for method in route.methods}))
    response = build_error_response(
        ErrorInfo("method_not_allowed", f"{message} Use {allowed_methods}."), dialect.write_error
    )
    response.headers["allow"] = allowed_methods
    return response
