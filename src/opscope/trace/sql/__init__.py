"""SQL over a Trace, run by DuckDB. docs/sql.md describes the tables."""

from __future__ import annotations

import re

from opscope.common.errors import OpscopeError
from opscope.trace.sql.database import Source, connect, explained
from opscope.trace.sql.result import Rows
from opscope.trace.sql.tables import TABLES

__all__ = ["Rows", "Source", "query", "table", "table_names"]

_ABOUT_THE_SCHEMA = re.compile(r"\b(?:show|information_schema|duckdb_\w+|sqlite_\w+)\b")


def table_names() -> list[str]:
    return list(TABLES)


def table(source: Source, name: str) -> Rows:
    """All of one table, in order of `id`."""
    return query(source, f"FROM {name} ORDER BY id")


def query(source: Source, text: str) -> Rows:
    """Run `text` on a private database that cannot reach files or the network."""
    text = text.encode(errors="backslashreplace").decode()
    words = set(re.findall(r"\w+", text.lower()))
    used = [name for name in TABLES if name in words]
    listed = TABLES if _ABOUT_THE_SCHEMA.search(text.lower()) else ()
    with explained():
        database = connect(source, used, empty=[name for name in listed if name not in used])
        relation = database.sql(text)
        if relation is None:
            raise OpscopeError("the query gives no rows: write one like `SELECT * FROM ops`")
        return Rows(database, relation)
