"""The liveness probe, the readiness probe and the metrics. A stage process with a port serves these too."""

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.responses import Response

from edge.http.request import RequestContext
from edge.http.routing import Routes, build_json_response, define_object
from moebus.dialects.protocols import Json

routes = Routes()

READINESS = define_object("Readiness", status=str, problems=list[str])


@routes("GET", "/health", access="open", response=define_object("Health", status=str))
async def get_health(http_context: RequestContext) -> Json:
    """Liveness probe."""
    return {"status": "ok"}


@routes("GET", "/ready", access="open", response=READINESS, statuses=(200, 503))
async def get_readiness(http_context: RequestContext) -> Response:
    """Readiness probe: 503, with the causes, unless the bus works and the state store accepts a write."""
    if problems := await http_context.edge.check_readiness():
        return build_json_response({"status": "not ready", "problems": problems}, 503)
    return build_json_response({"status": "ready", "problems": []})


@routes("GET", "/metrics", access="admin", media=("text/plain",))
async def get_metrics(http_context: RequestContext) -> Response:
    """Get this process's metrics in Prometheus's text format, and every stage's lag."""
    await http_context.edge.monitor.refresh_gauges()
    return Response(generate_latest(), media_type=CONTENT_TYPE_PLAIN_0_0_4)
