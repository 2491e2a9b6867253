"""The result of a query."""

from __future__ import annotations

import html
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from opscope.common.errors import OpscopeError
from opscope.common.text import printable
from opscope.common.units import counted
from opscope.trace.sql.database import explained
from opscope.trace.table import Column

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection, DuckDBPyRelation

_STORED = "hidden.result"
_BATCH = 10_000
_PREVIEW = 20


class Rows:
    """Iterate for a tuple a row, or index by a column's name for a NumPy array.

    NULL is None in a tuple, and masked in an array.
    """

    def __init__(self, database: DuckDBPyConnection, relation: DuckDBPyRelation) -> None:
        # The rows stay in DuckDB, which holds them compactly, until they are asked for.
        relation.create(_STORED)
        self._database = database
        stored = database.table(_STORED)
        self.columns: list[str] = stored.columns
        self._types = dict(zip(stored.columns, map(str, stored.types), strict=True))
        self._count: int = stored.shape[0]

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        with explained():
            cursor = self._database.cursor().execute(f"FROM {_STORED}")
            while rows := cursor.fetchmany(_BATCH):
                yield from rows

    def __getitem__(self, column: str) -> Column:
        if column not in self._types:
            raise KeyError(f"there is no column {column!r}: choose from {', '.join(self.columns)}")
        with explained():
            return self._select([column]).fetchnumpy()[column]

    def to_pandas(self) -> Any:
        try:
            import pandas  # noqa: F401
        except ImportError:
            raise OpscopeError("to_pandas needs pandas: run `pip install pandas`") from None
        with explained():
            return self._select(self.columns).df()

    def __repr__(self) -> str:
        return "\n".join([*text_lines(self.columns, islice(self, _PREVIEW)), self._footer()])

    def _repr_html_(self) -> str:
        def line(tag: str, values: Iterable[Any]) -> str:
            return "".join(f"<{tag}>{html.escape(_cell(value))}</{tag}>" for value in values)

        body = "".join(f"<tr>{line('td', row)}</tr>" for row in islice(self, _PREVIEW))
        head = f"<thead><tr>{line('th', self.columns)}</tr></thead>"
        return f"<table>{head}<tbody>{body}</tbody></table><p>{self._footer()}</p>"

    def _footer(self) -> str:
        shown = f"first {_PREVIEW} of " if len(self) > _PREVIEW else ""
        return f"({shown}{counted(len(self), 'row')})"

    def _select(self, columns: Sequence[str]) -> DuckDBPyRelation:
        selected = []
        for column in columns:
            name = '"{}"'.format(column.replace('"', '""'))
            # A sum has 128 bits, and NumPy would get it as a rounded float.
            too_wide = f"FROM {_STORED} WHERE abs({name}) >= {2**63} LIMIT 1"
            narrow = (
                self._types[column] == "HUGEINT" and not self._database.sql(too_wide).fetchall()
            )
            selected.append(f"{name}::BIGINT AS {name}" if narrow else name)
        return self._database.sql(f"SELECT {', '.join(selected)} FROM {_STORED}")


def text_lines(columns: Sequence[str], rows: Iterable[tuple[Any, ...]]) -> Iterator[str]:
    """An aligned table. The first rows set the widths, so that a long one can stream."""
    rows = iter(rows)
    first = list(islice(rows, _BATCH))
    by_column = list(zip(columns, *first, strict=True))
    widths = [max(_width(_cell(value)) for value in values) for values in by_column]
    numeric = [any(type(v) in (int, float, Decimal) for v in values) for values in by_column]
    for row in chain([columns, ["-" * width for width in widths]], first, rows):
        cells = []
        for text, width, right in zip(map(_cell, row), widths, numeric, strict=True):
            padding = " " * (width - _width(text))
            cells.append(padding + text if right else text + padding)
        yield "  ".join(cells).rstrip()


def _cell(value: Any) -> str:
    return "NULL" if value is None else printable(str(value))


def _width(text: str) -> int:
    wide = 0 if text.isascii() else sum(unicodedata.east_asian_width(c) in "WF" for c in text)
    return len(text) + wide
