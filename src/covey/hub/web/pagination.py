"""Keyset pagination from the newest row to the oldest."""

from typing import Any, Protocol

import sqlalchemy as sa

from covey.hub.db.repository import Condition, Repository
from covey.hub.errors import build_validation_error
from covey.hub.web.routing import PAGE_SIZE, PageContext


class Timestamped(Protocol):
    """A row with the columns that the cursor encodes."""

    id: str
    created_at: int


def fetch_page_rows(context: PageContext, table: Repository[Any], *conditions: Condition) -> list[Any]:
    """Return up to `PAGE_SIZE + 1` rows of `table` that follow the `before` query parameter."""
    if cursor := context.params.get("before"):
        timestamp, _, row_id = cursor.partition(".")
        if not (timestamp.isascii() and timestamp.isdigit() and len(timestamp) < 16):
            raise build_validation_error(
                "The `before` parameter is not a valid cursor.", "Open the first page of the list."
            )
        created_at = table.c.created_at
        conditions += (created_at <= int(timestamp), sa.or_(created_at < int(timestamp), table.c.id < row_id))
    return table.find_rows(context.tx, *conditions, order="-created_at -id", limit=PAGE_SIZE + 1)


def slice_page[Row: Timestamped](rows: list[Row]) -> tuple[list[Row], str | None]:
    """Return the newest `PAGE_SIZE` of `rows`, and the next page's cursor if there is one."""
    rows = sorted(rows, key=lambda row: (row.created_at, row.id), reverse=True)
    page_rows = rows[:PAGE_SIZE]
    return page_rows, f"{page_rows[-1].created_at}.{page_rows[-1].id}" if len(rows) > PAGE_SIZE else None
