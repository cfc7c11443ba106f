"""Finished requests: the list, its export, and the full trace of one request."""

import csv
import io
from collections.abc import AsyncIterator, Iterable
from datetime import UTC, datetime

from starlette.responses import Response, StreamingResponse

from bus.events.usage import BilledResult
from edge.http.request import RequestContext
from edge.http.request_index.index import Row
from edge.http.request_index.search import FilterQuery, OwnerQuery, PageQuery, build_where_clause, search_requests
from edge.http.request_index.summary import SUMMARY_FIELDS, Summary, build_summary
from edge.http.routing import Routes, define_object
from moebus.core.calls import Spend
from moebus.core.errors import MoebusError
from moebus.dialects.protocols import Json

routes = Routes()

EXPORT_PAGE_SIZE = 1000
USAGE_REFRESH_TIMEOUT_S = 0.1  # an indexed request can only lack its latest usage records
FORMULA_PREFIXES = ("=", "+", "-", "@", "＝", "＋", "－", "＠")
REQUESTS = define_object("Requests", data=list[Summary], next=str | None, complete=bool)


class RequestDetail(BilledResult):
    summary: Summary


@routes("GET", "/v1/requests", query=PageQuery, response=REQUESTS)
async def list_requests(http_context: RequestContext) -> Json:
    """List finished requests, newest first. `complete` is false while the index is catching up with the log."""
    page = http_context.parse_query(PageQuery)
    is_complete = await http_context.edge.request_index.sync_with_log()
    rows, next_cursor = await search_requests(http_context.edge.request_index, http_context.principal, page)
    return {"data": rows, "next": next_cursor, "complete": is_complete}


@routes("GET", "/v1/requests.csv", query=FilterQuery, media=("text/csv",))
async def export_requests(http_context: RequestContext) -> Response:
    """Export every request that matches, as CSV."""
    page = PageQuery(**dict(http_context.parse_query(FilterQuery)), limit=EXPORT_PAGE_SIZE)
    while not await http_context.edge.request_index.sync_with_log():
        pass

    async def generate_lines() -> AsyncIterator[str]:
        yield "\ufeff" + _format_csv([SUMMARY_FIELDS])  # without the byte order mark, Excel does not read UTF-8
        while True:
            rows, page.after = await search_requests(http_context.edge.request_index, http_context.principal, page)
            yield _format_csv(map(_format_cells, rows))
            if page.after is None:
                return

    headers = {"content-disposition": 'attachment; filename="requests.csv"'}
    return StreamingResponse(generate_lines(), headers=headers, media_type="text/csv")


@routes("GET", "/v1/requests/{id:path}", query=OwnerQuery, response=RequestDetail)
async def get_request(http_context: RequestContext) -> Json:
    """Get one request from the log, with every stage's decision and calls, `background_calls` and `summary`."""
    request_index, request_id = http_context.edge.request_index, http_context.request.path_params["id"]
    conditions = http_context.parse_query(OwnerQuery).build_conditions(http_context.principal) | {"id = ?": request_id}
    sql = f"SELECT * FROM requests WHERE {build_where_clause(conditions)} ORDER BY received_at DESC LIMIT 1"
    is_indexed = await request_index.fetch_rows(sql, *conditions.values())
    is_complete = await (
        request_index.sync_with_log(USAGE_REFRESH_TIMEOUT_S) if is_indexed else request_index.sync_with_log()
    )
    if not (rows := await request_index.fetch_rows(sql, *conditions.values())) and not is_complete:
        raise MoebusError("unavailable", "The index of requests is catching up with the log. Try again shortly.")
    if not (rows and (result := await request_index.load_billed_result(rows[0]))):
        raise MoebusError("not_found", f"There is no finished request '{request_id[:200]}' in the log.")
    return result.model_dump(mode="json") | {
        "summary": build_summary(result, Spend.from_calls(result.background_calls))
    }


def _format_cells(row: Row) -> list[object]:
    row["received_at"] = datetime.fromtimestamp(row["received_at"], UTC).isoformat(timespec="milliseconds")
    return [_escape_formula(value) if isinstance(value, str) else value for value in row.values()]


def _escape_formula(cell: str) -> str:
    """Prevent CSV injection: a spreadsheet evaluates a cell that starts with a formula prefix."""
    return f"'{cell}" if cell.lstrip().startswith(FORMULA_PREFIXES) or cell.startswith(("\t", "\r", "\n")) else cell


def _format_csv(rows: Iterable[Iterable[object]]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC).writerows(rows)
    return buffer.getvalue()
