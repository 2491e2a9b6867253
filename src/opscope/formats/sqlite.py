"""Read other tools' SQLite files without writing to them or beside them."""

from __future__ import annotations

import shutil
import sqlite3
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from opscope.formats.cells import normalise
from opscope.formats.files import MAX_VALUE_BYTES, Unpacked, damaged, head

_MAGIC = b"SQLite format 3\0"
_CHUNK_ROWS = 1024


def is_sqlite(path: Path) -> bool:
    return head(path, len(_MAGIC)) == _MAGIC


class Database:
    """Only real tables are listed: a view could run any query of the file's choosing."""

    def __init__(self, path: Path, connection: sqlite3.Connection, complete: bool) -> None:
        self.path = path
        self.complete = complete
        self._connection = connection
        listed = connection.execute(
            "SELECT CAST(name AS TEXT) FROM sqlite_master WHERE type = 'table' AND rootpage > 0"
        )
        self.tables = {normalise(name): name for (name,) in listed if name}

    def columns(self, table: str) -> dict[str, str]:
        """From normalised names to the file's own. A missing table has none."""
        if not (name := self.tables.get(normalise(table))):
            return {}
        rows = self._connection.execute(f"PRAGMA table_info({_quoted(name)})")
        return {normalise(row[1]): row[1] for row in rows}

    def chunks(self, table: str, names: Sequence[str], kind: str) -> Iterator[list[Any]]:
        """Rows of these columns as "TEXT" or "INTEGER". NULL and missing columns are '' or -1.

        Tables are only scanned, in the file's order, so that a cut file gives the rows it has.
        """
        columns, blank = self.columns(table), "''" if kind == "TEXT" else "-1"
        if not columns:
            return
        values = [
            _quoted(columns[normalise(n)]) if normalise(n) in columns else "NULL" for n in names
        ]
        selected = ", ".join(f"ifnull(CAST(nullif({v}, '') AS {kind}), {blank})" for v in values)
        name = _quoted(self.tables[normalise(table)])
        query = f"SELECT {selected} FROM {name} NOT INDEXED"
        rows: list[Any] = []
        try:
            for row in self._connection.execute(query):
                rows.append(row)
                if len(rows) == _CHUNK_ROWS:
                    yield rows
                    rows = []
        except sqlite3.DatabaseError:
            if self.complete:
                raise
        if rows:
            yield rows


@contextmanager
def open_database(path: Path) -> Iterator[Database]:
    """Errors from SQLite, here or in the caller's block, become one line."""
    try:
        with ExitStack() as stack:
            uri, complete = _readable_copy(path, stack)
            connection = stack.enter_context(closing(sqlite3.connect(uri, uri=True)))
            connection.text_factory = lambda text: text.decode(errors="replace")
            if hasattr(connection, "setlimit"):
                connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)
            connection.execute("PRAGMA trusted_schema = OFF")
            if not complete:  # this makes SQLite accept a file shorter than its header says
                connection.execute("PRAGMA writable_schema = ON")
            yield Database(path, connection, complete)
    except (sqlite3.Error, UnicodeError) as error:
        raise damaged(path, f"SQLite: {str(error)[:100]}") from None


def _readable_copy(path: Path, stack: ExitStack) -> tuple[str, bool]:
    """A URI to open, and whether the file is whole.

    Even a read-only connection makes -shm and -wal files. An immutable one does not, but ignores
    a journal that holds rows, so such a database is replayed in a temporary folder.
    """
    path = path.resolve()
    journals = [Path(f"{path}{suffix}") for suffix in ("-wal", "-journal")]
    journals = [journal for journal in journals if journal.is_file() and journal.stat().st_size]
    header = head(path, 100)
    page = int.from_bytes(header[16:18], "big")
    page = 65536 if page == 1 else max(page, 512)
    expected = page * int.from_bytes(header[28:32], "big") * (header[24:28] == header[92:96])
    with path.open("rb") as raw:
        packed = raw.read(len(_MAGIC)) != _MAGIC
    size = path.stat().st_size
    if not (journals or packed or size % page):
        return f"{path.as_uri()}?mode=ro&immutable=1", size >= expected
    copy = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="opscope-")), "copy.db")
    with Unpacked(path) as source, copy.open("wb") as target:
        shutil.copyfileobj(source, target)
        size = target.tell()
        target.truncate(size - size % page)  # SQLite would read the rest of a cut page as zeros
    for journal in journals:
        shutil.copyfile(journal, f"{copy}-{journal.name.rpartition('-')[2]}")
    return copy.as_uri(), not size % page and (size >= expected or bool(journals))


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
