"""Query the request index."""

from typing import Literal

from pydantic import BaseModel, Field

from edge.http.auth import Principal
from edge.http.request_index.index import RequestIndex, Row
from edge.http.request_index.summary import SUMMARY_FIELDS


class OwnerQuery(BaseModel):
    owner: str | None = Field(None, max_length=200, description="Filter by owner. Ignored for a user key.")

    def build_conditions(self, principal: Principal) -> dict[str, object]:
        """Map each WHERE condition to its parameter value."""
        owner = principal.owner_filter or self.owner
        return {"owner = ?": owner} if owner else {}


class FilterQuery(OwnerQuery):
    q: str = Field("", max_length=200, description="Words that must all occur, in any case.")
    status: Literal["ok", "error"] | None = None
    path: Literal["pipeline", "cache", "direct"] | None = None
    since: float | None = Field(None, allow_inf_nan=False, description="Unix time.")

    def build_conditions(self, principal: Principal) -> dict[str, object]:
        filters = {"status = ?": self.status, "path = ?": self.path, "received_at >= ?": self.since}
        return super().build_conditions(principal) | {sql: value for sql, value in filters.items() if value is not None}


class PageQuery(FilterQuery):
    limit: int = Field(50, ge=1, le=1000)
    after: str | None = Field(None, pattern=r"^-?[0-9]{1,20}(\.[0-9]{1,20})?_[0-9]{1,18}$", description="A `next`.")


def build_where_clause(conditions: dict[str, object]) -> str:
    return " AND ".join(conditions) or "1"


async def search_requests(
    request_index: RequestIndex, principal: Principal, page: PageQuery
) -> tuple[list[Row], str | None]:
    """Return the summaries, newest first, and the next page's `after` cursor or None."""
    conditions, words = page.build_conditions(principal), page.q.casefold().split()
    sql = f"SELECT number, {', '.join(SUMMARY_FIELDS)} FROM requests WHERE {build_where_clause(conditions)}"
    sql += " AND instr(searched, ?)" * len(words)
    values = [*conditions.values(), *words]
    if page.after:
        received_at, row_id = page.after.split("_")
        sql += " AND (received_at, number) < (?, ?)"
        values += [float(received_at), int(row_id)]
    rows = await request_index.fetch_rows(
        f"{sql} ORDER BY received_at DESC, number DESC LIMIT ?", *values, page.limit + 1
    )
    cursors = [f"{row['received_at']:.17f}_{row.pop('number')}" for row in rows]
    return rows[: page.limit], cursors[page.limit - 1] if len(rows) > page.limit else None
