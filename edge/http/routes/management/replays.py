"""The reports that `moebus replay` has saved in the data directory."""

import asyncio

from starlette.responses import Response

from edge.http.request import RequestContext
from edge.http.routing import Routes, define_list, define_object
from moebus.dialects.protocols import Json
from replay.report.store import ReportStore

routes = Routes()

# A report contains untrusted text from users and models, so scripts and external resources are blocked.
PAGE_HEADERS = {"content-security-policy": "default-src 'none'; style-src 'unsafe-inline'; sandbox"}
REPLAY = define_object("Replay", id=str, created_at=float, title=str, spent=float | None, verdict=str | None)
REPLAYS = define_object("Replays", data=define_list(define_object("ReplaySummary", REPLAY, compared=int, changed=int)))
REPORT = define_object("ReplayReport", REPLAY, requests=Json, baseline=Json, candidate=Json, metrics=Json)


def _summarize_reports(reports: ReportStore) -> list[Json]:
    return [
        {name: report[name] for name in ("id", "created_at", "title", "spent", "verdict")}
        | {name: report["requests"][name] for name in ("compared", "changed")}
        for report in reports.list_reports()
    ]


async def _read_report(http_context: RequestContext, suffix: str) -> bytes:
    return await asyncio.to_thread(
        ReportStore(http_context.services.data_dir).read, http_context.request.path_params["id"], suffix
    )


@routes("GET", "/v1/replays", access="admin", response=REPLAYS)
async def list_replays(http_context: RequestContext) -> Json:
    """The replay reports of the last 30 days, newest first."""
    return {"data": await asyncio.to_thread(_summarize_reports, ReportStore(http_context.services.data_dir))}


@routes("GET", "/v1/replays/{id}", access="admin", response=REPORT)
async def get_replay(http_context: RequestContext) -> Response:
    """A replay report, as `moebus replay --json` prints it."""
    return Response(await _read_report(http_context, ".json"), media_type="application/json")


@routes("GET", "/v1/replays/{id}/report", access="admin", media=("text/html",))
async def get_replay_page(http_context: RequestContext) -> Response:
    """A replay report as one self-contained HTML page."""
    return Response(await _read_report(http_context, ".html"), headers=PAGE_HEADERS, media_type="text/html")


@routes("DELETE", "/v1/replays/{id}", access="admin", response=define_object("DeletedReplay", id=str, deleted=bool))
async def delete_replay(http_context: RequestContext) -> Json:
    """Delete a replay report."""
    ReportStore(http_context.services.data_dir).remove(http_context.request.path_params["id"])
    return {"id": http_context.request.path_params["id"], "deleted": True}
