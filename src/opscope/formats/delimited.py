"""Read CSV files as profilers write them and as spreadsheets save them, some rows at a time."""

from __future__ import annotations

import contextlib
import csv
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, filterfalse, islice
from operator import itemgetter
from pathlib import Path
from typing import TextIO

from opscope.common.errors import OpscopeError
from opscope.formats import cells
from opscope.formats.cells import normalise
from opscope.formats.chunk import Chunk
from opscope.formats.files import MAX_VALUE_BYTES, Unpacked, as_text, damaged, head_text

CHUNK_ROWS = 1024  # few enough to stay in the processor's cache
_HEADER_WITHIN_LINES = 50
_LONGEST_HEADER = 2**13
_LABEL = re.compile(r"\s*[A-Za-z_]{2}")
_END = "\x1eend"  # a row added after the file: it is swallowed if the file ends inside quotes
_NOT_DATA = re.compile(r"\s*(?:#|```|sep=|(?:(?:grand )?totals?|合计|总计):?\s*$)", re.IGNORECASE)


@dataclass
class Sheet:
    """A CSV file whose header has been found."""

    path: Path
    delimiter: str
    header: list[str]
    lines_above: int
    complete: bool = True  # known once the chunks are exhausted
    caveats: list[str] = field(default_factory=list)
    _last_used: int = 0  # the position of the last column that is read

    @property
    def names(self) -> list[str]:
        return [normalise(title) for title in self.header]

    def chunks(self, wanted: Collection[str], optional: Collection[str] = ()) -> Iterator[Chunk]:
        """Rows may stop short of `optional` columns at the end of the header."""
        names = self.names
        used = {name: index for index, name in enumerate(names) if name in wanted}
        if twice := [index for name, index in used.items() if names.count(name) > 1]:
            raise OpscopeError(
                f"{self.path} has two columns named {self.header[twice[0]]!r}: remove one of them"
            )
        min_width = 1 + max(i for i, name in enumerate(names) if name and name not in optional)
        self._last_used = max(used.values(), default=0)
        titles = {name: self.header[index].strip() for name, index in used.items()}
        mark = "." if self.delimiter == "," else ""
        for count, (rows, numbers) in enumerate(self._rows(min_width)):
            columns: dict[str, Sequence[str]] = {
                name: list(map(itemgetter(index), rows)) for name, index in used.items()
            }
            if not count or not mark:
                mark = cells.decimal_mark(self._measurements(rows[:200])) or mark
            yield Chunk(self.path, titles, columns, numbers, mark)

    def _measurements(self, rows: list[list[str]]) -> list[str]:
        # A spreadsheet takes times that end in a tab for text, and so leaves their point alone.
        measured = [i for i, title in enumerate(self.header) if "(" in title]
        return [row[i] for row in rows for i in measured if not row[i].endswith("\t")]

    def _rows(self, min_width: int) -> Iterator[tuple[list[list[str]], Sequence[int]]]:
        if csv.field_size_limit() < MAX_VALUE_BYTES:
            csv.field_size_limit(MAX_VALUE_BYTES)
        number = self.lines_above + 2
        with Unpacked(self.path) as packed, as_text(packed) as file:
            lines = _Lines(file)
            source = chain(islice(lines, self.lines_above + 1, None), ("\n", _END))
            reader = csv.reader(source, delimiter=self.delimiter, skipinitialspace=True)
            try:
                rows = list(islice(reader, CHUNK_ROWS))
                while rows:
                    following = list(islice(reader, CHUNK_ROWS))
                    if len(following) < CHUNK_ROWS or _END in "".join(following[-1]):
                        rows, following = rows + following, []
                        self._trim_end(rows, lines.ended, min_width)
                    kept = self._data_rows(rows, number, min_width)
                    if kept[0]:
                        yield kept
                    number, rows = number + len(rows), following
            except csv.Error as error:
                line = reader.line_num + self.lines_above + 1
                raise damaged(self.path, f"near line {line}: {error}") from None
            self.complete &= not packed.truncated

    def _trim_end(self, rows: list[list[str]], ended: bool, min_width: int) -> None:
        """Remove the added last row, and a row that the end of the file cut."""
        if rows.pop() != [_END]:
            self.complete = False
        elif not ended:
            rows.pop()  # the added line end made an empty row
            if not rows:  # the header itself may be cut
                self.complete = False
                return
            # Editors drop the last line end too, so only missing cells show a cut.
            widths = (len(row) for row in rows[:-1] if len(row) >= min_width)
            if len(rows[-1]) < min(min(widths, default=min_width), len(self.header)):
                self.complete = _is_remark(rows.pop(), min_width)

    def _too_short(self, row: list[str], min_width: int) -> bool:
        """Some exports leave a row a cell or two short, among the counters that are not read."""
        return len(row) < min_width and len(row) <= max(self._last_used + 1, min_width - 3)

    def _data_rows(
        self, rows: list[list[str]], first: int, min_width: int
    ) -> tuple[list[list[str]], Sequence[int]]:
        """The rows that hold data, each as wide as the header, and their numbers."""
        width = len(self.header)
        if first == self.lines_above + 2 and rows and not re.search(r"\d", "".join(rows[0])):
            rows, first = rows[1:], first + 1  # units, or the header's second line
        if set(map(len, rows)) == {width}:
            starts = set(map(itemgetter(0), rows))
            words = list(filterfalse(str.isdecimal, starts))
            odd = self.header[0] in starts or any(map(_NOT_DATA.match, words))
            if not odd and all(map(str.strip, words)):
                return rows, range(first, first + len(rows))
        kept, numbers = [], []
        for number, row in enumerate(rows, first):
            if _is_remark(row, min_width) or row == self.header:
                continue
            if len(row) > width:
                row = _rejoin_braces(row, self.delimiter)
            if self._too_short(row, min_width) or any(map(str.strip, row[width:])):
                raise OpscopeError(
                    f"{self.path}, row {number} has {len(row)} cells where the header has {width}:"
                    " remove the row, or export the file again"
                )
            if len(row) < min_width and not self.caveats:
                self.caveats.append(f"{self.path.name}, row {number} lacks a cell: check it.")
            kept.append(row + [""] * (width - len(row)))
            numbers.append(number)
        return kept, numbers


class _Lines:
    """A file's lines. Once they are exhausted, `ended` tells whether the last had its line end."""

    def __init__(self, file: TextIO) -> None:
        self.file = file
        self.ended = True

    def __iter__(self) -> Iterator[str]:
        while lines := self.file.readlines(2**20):
            self.ended = lines[-1].endswith("\n")
            if not self.ended:
                lines[-1] = lines[-1].rstrip("\0\x1a")  # what a crash or DOS leaves at the end
            yield from lines


def find_sheet(path: Path, is_header: Callable[[set[str]], bool]) -> Sheet | None:
    """Look among the first lines for one whose normalised cells `is_header` accepts."""
    lines = re.split(r"\r\n?|\n", head_text(path), maxsplit=_HEADER_WITHIN_LINES)
    for above, line in enumerate(lines[:_HEADER_WITHIN_LINES]):
        if "\0" not in line and len(line) < _LONGEST_HEADER:
            with contextlib.suppress(csv.Error):  # a title, say, with no separator
                delimiter = csv.Sniffer().sniff(line, ",;\t|").delimiter
                header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                if is_header(set(map(normalise, header))):
                    return Sheet(path, delimiter, header, above)
    return None


def _is_remark(row: list[str], min_width: int) -> bool:
    """An empty row, a comment or a total. A kernel may be named like one, but has more labels."""
    start, *rest = list(filter(str.strip, row)) or ["#"]
    labelled = len(row) >= min_width and any(map(_LABEL.match, rest))
    return bool(_NOT_DATA.match(start)) and not labelled


def _rejoin_braces(row: list[str], delimiter: str) -> list[str]:
    """Repair a `{key:value,key:value}` cell that was written without quotes."""
    first = next((i for i, cell in enumerate(row) if cell.startswith("{")), len(row))
    last = next((i for i in range(first, len(row)) if row[i].endswith("}")), None)
    if last is None:
        return row
    return [*row[:first], delimiter.join(row[first : last + 1]), *row[last + 1 :]]
