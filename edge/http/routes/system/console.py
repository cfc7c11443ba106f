"""The console's files. They contain no data, so they need no key. The page prompts for one on a 401."""

from starlette.responses import Response
from starlette.staticfiles import StaticFiles

from edge.http.request import RequestContext
from edge.http.routing import Routes

routes = Routes()

STATIC_FILES = StaticFiles(packages=[("edge.http.console", "static")])
_BASE_POLICY = "default-src 'none'; script-src 'self'; base-uri 'none'; form-action 'none'"
# Trusted Types with no policy makes the browser block every DOM sink that parses text as markup or code.
POLICY = (
    f"{_BASE_POLICY}; style-src 'self'; img-src 'self'; connect-src 'self'; frame-src 'self'; frame-ancestors 'none';"
    " require-trusted-types-for 'script'; trusted-types 'none'"
)
# A replay report has inline styles, so it is shown in a sandboxed frame with no origin or network access.
VIEWER_POLICY = f"{_BASE_POLICY}; style-src 'unsafe-inline'; frame-ancestors 'self'; sandbox allow-scripts"
HEADERS = {"x-content-type-options": "nosniff", "referrer-policy": "same-origin", "cache-control": "no-cache"}


async def _serve_file(http_context: RequestContext, name: str) -> Response:
    response = await STATIC_FILES.get_response(name, http_context.request.scope)
    response.headers.update(HEADERS | {"content-security-policy": VIEWER_POLICY if name == "viewer.html" else POLICY})
    return response


@routes("GET", "/", access="open", media=("text/html",))
async def get_index_page(http_context: RequestContext) -> Response:
    """Serve the console."""
    return await _serve_file(http_context, "index.html")


@routes("GET", "/help", access="open", media=("text/html",))
async def get_help_page(http_context: RequestContext) -> Response:
    """Serve the console's page on how to connect a client."""
    return await _serve_file(http_context, "index.html")


@routes("GET", "/console/{file}", access="open", media=("text/javascript", "text/css", "text/html", "image/svg+xml"))
async def get_static_file(http_context: RequestContext) -> Response:
    """Serve one of the console's scripts or styles."""
    return await _serve_file(http_context, http_context.request.path_params["file"])
