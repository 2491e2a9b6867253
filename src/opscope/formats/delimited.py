"""Read CSV files as profilers write them and as spreadsheets save them, some rows at a time."""

from __future__ import annotations

import csv
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, filterfalse, islice
from operator import itemgetter
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from opscope._errors import OpscopeError
from opscope.formats import cells
from opscope.formats.cells import MISSING, BadCell, Rounded, fold
from opscope.formats.files import MAX_VALUE_BYTES, damaged
from opscope.formats.text import TextFile, head_text
from opscope.trace.table import Column

CHUNK_ROWS = 1024  # few enough to stay in the processor's cache
_HEADER_WITHIN_LINES = 50
_END = "\x1eend"  # a row added after the file: it is swallowed if the file ends inside quotes
_NOT_DATA = re.compile(r"\s*(?:#|```|sep=|(?:(?:grand )?totals?|合计|总计):?\s*$)", re.IGNORECASE)


@dataclass
class Chunk:
    """Some rows of a table of text. Columns go by their folded names."""

    path: Path
    titles: dict[str, str]  # as the file spells them
    columns: dict[str, Sequence[str]]
    rows: Sequence[int]  # their numbers, for messages
    mark: str = "."
    rounded: str = ""  # a time that has lost its digits, if `times` met one

    def text(self, *names: str) -> Sequence[str]:
        """The first of these columns that the file has, or else blanks."""
        return self.columns.get(self._choose(names)) or ("",) * len(self.rows)

    def convert(
        self, meaning: Callable[[str], int], *names: str, dtype: DTypeLike = np.int64
    ) -> Column:
        """What each cell stands for. `meaning` may raise BadCell."""
        try:
            return cells.mapped(self.text(*names), meaning, dtype)
        except BadCell as error:
            raise self.bad_cell(self._choose(names), error) from None

    def numbers(self, *names: str, scale: int = 1) -> Column:
        name = self._choose(names)
        if name not in self.columns:
            return np.full(len(self.rows), MISSING)
        try:
            return cells.numbers(self._without_unit(name), scale, self.mark)
        except BadCell as error:
            raise self.bad_cell(name, error) from error

    def times(self, *names: str, scale: int) -> Column:
        """Like `numbers`, but times that a spreadsheet rounded become 0, and set `rounded`."""
        try:
            return self.numbers(*names, scale=scale)
        except OpscopeError as error:
            if not isinstance(error.__cause__, Rounded):
                raise
            self.rounded = error.__cause__.cell.strip()
            return cells.mapped(self.text(*names), lambda cell: MISSING * cells.is_blank(cell))

    def require(self, valid: Column, *names: str) -> None:
        if not valid.all():
            name, row = self._choose(names), int(valid.argmin())
            problem = "is missing or out of range: correct it, or export the file again"
            raise self._error(name, row, problem)

    def bad_cell(self, name: str, error: BadCell) -> OpscopeError:
        row = next((i for i, cell in enumerate(self.text(name)) if error.cell in cell), 0)
        return self._error(name, row, str(error))

    def _error(self, name: str, row: int, problem: str) -> OpscopeError:
        title, cell = self.titles.get(name, name), self.text(name)[row].strip()[:80]
        return OpscopeError(f"{self.path}, row {self.rows[row]}: {title} {cell!r} {problem}")

    def _without_unit(self, name: str) -> Sequence[str]:
        """A spreadsheet's number format can repeat the header's unit in each cell."""
        column, unit = self.columns[name], re.search(r"\((\w+)\)", self.titles[name])
        if unit and unit[1] in "".join(column):
            return [cell.strip().removesuffix(unit[1]) for cell in column]
        return column

    def _choose(self, names: Sequence[str]) -> str:
        return next((name for name in names if name in self.columns), names[0])


@dataclass
class Sheet:
    """A CSV file whose header has been found."""

    path: Path
    delimiter: str
    header: list[str]
    lines_above: int
    complete: bool = True  # known once the chunks are exhausted
    caveats: list[str] = field(default_factory=list)
    _last_used: int = 0

    @property
    def names(self) -> list[str]:
        return [fold(title) for title in self.header]

    def chunks(self, wanted: Collection[str], optional: Collection[str] = ()) -> Iterator[Chunk]:
        """Rows may stop short of `optional` columns at the end of the header."""
        names = self.names
        used = {name: index for index, name in enumerate(names) if name in wanted}
        if twice := [index for name, index in used.items() if names.count(name) > 1]:
            raise OpscopeError(
                f"{self.path} has two columns named {self.header[twice[0]]!r}: remove one of them"
            )
        least = 1 + max(i for i, name in enumerate(names) if name and name not in optional)
        self._last_used = max(used.values(), default=0)
        titles = {name: self.header[index].strip() for name, index in used.items()}
        mark = "." if self.delimiter == "," else ""
        for count, (rows, numbers) in enumerate(self._rows(least)):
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

    def _rows(self, least: int) -> Iterator[tuple[list[list[str]], Sequence[int]]]:
        if csv.field_size_limit() < MAX_VALUE_BYTES:
            csv.field_size_limit(MAX_VALUE_BYTES)
        number = self.lines_above + 2
        with TextFile(self.path) as file:
            lines = _Lines(file)
            source = chain(islice(lines, self.lines_above + 1, None), ("\n", _END))
            reader = csv.reader(source, delimiter=self.delimiter, skipinitialspace=True)
            try:
                rows = list(islice(reader, CHUNK_ROWS))
                while rows:
                    following = list(islice(reader, CHUNK_ROWS))
                    if len(following) < CHUNK_ROWS or _END in "".join(following[-1]):
                        rows, following = rows + following, []
                        self._trim_end(rows, lines.ended, least)
                    kept = self._data_rows(rows, number, least)
                    if kept[0]:
                        yield kept
                    number, rows = number + len(rows), following
            except csv.Error as error:
                line = reader.line_num + self.lines_above + 1
                raise damaged(self.path, f"near line {line}: {error}") from None
            self.complete &= not file.source.truncated

    def _trim_end(self, rows: list[list[str]], ended: bool, least: int) -> None:
        """Remove the added last row, and a row that the end of the file cut."""
        if rows.pop() != [_END]:
            self.complete = False
        elif not ended:
            rows.pop()  # the added line end made an empty row
            if not rows:  # the header itself may be cut
                self.complete = False
                return
            last, width = rows[-1] or [""], len(self.header)
            earlier = {row[-1] for row in rows[:-1] if len(row) == width}
            shortened = last[-1] not in earlier and any(c.startswith(last[-1]) for c in earlier)
            narrowest = min((len(row) for row in rows[:-1] if len(row) >= least), default=least)
            if len(last) < min(narrowest, width) or (
                len(last) == self._last_used + 1 and shortened
            ):
                rows.pop()
                self.complete = not "".join(last).strip() or bool(_NOT_DATA.match(last[0]))

    def _too_short(self, row: list[str], least: int) -> bool:
        """Some exports leave a row a cell or two short, among the counters that are not read."""
        return len(row) < least and len(row) <= max(self._last_used + 1, least - 3)

    def _data_rows(
        self, rows: list[list[str]], first: int, least: int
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
            start = next(filter(str.strip, row), None)
            if start is None or _NOT_DATA.match(start) or row == self.header:
                continue
            if len(row) > width:
                row = _rejoin_braces(row, self.delimiter)
            if self._too_short(row, least) or any(map(str.strip, row[width:])):
                raise OpscopeError(
                    f"{self.path}, row {number} has {len(row)} cells where the header has {width}:"
                    " remove the row, or export the file again"
                )
            if len(row) < least and not self.caveats:
                self.caveats.append(f"{self.path.name}, row {number} lacks a cell: check it.")
            kept.append(row + [""] * (width - len(row)))
            numbers.append(number)
        return kept, numbers


class _Lines:
    """A file's lines. Once they are exhausted, `ended` tells whether the last had its line end."""

    def __init__(self, file: TextFile) -> None:
        self.file = file
        self.ended = True

    def __iter__(self) -> Iterator[str]:
        while lines := self.file.readlines(2**20):
            self.ended = lines[-1].endswith("\n")
            if not self.ended:
                lines[-1] = lines[-1].rstrip("\0\x1a")  # what a crash or DOS leaves at the end
            yield from lines


def find_sheet(path: Path, is_header: Callable[[set[str]], bool]) -> Sheet | None:
    """Look among the first lines for one whose folded cells `is_header` accepts."""
    lines = re.split(r"\r\n?|\n", head_text(path), maxsplit=_HEADER_WITHIN_LINES)
    for above, line in enumerate(lines[:_HEADER_WITHIN_LINES]):
        for delimiter in ",;\t|":
            if delimiter in line and "\0" not in line and len(line) < 2**14:
                header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                if is_header(set(map(fold, header))):
                    return Sheet(path, delimiter, header, above)
    return None


def require_columns(
    path: Path, names: Collection[str], required: Mapping[str, Sequence[str]]
) -> None:
    """`required` maps a column's usual title to the folded names that it can have."""
    for title, choices in required.items():
        if not set(choices) & set(names):
            raise OpscopeError(f"{path} has no {title} column: give the file as it was written")


def _rejoin_braces(row: list[str], delimiter: str) -> list[str]:
    """Mend a `{key:value,key:value}` cell that was written without quotes."""
    first = next((i for i, cell in enumerate(row) if cell.startswith("{")), len(row))
    last = next((i for i in range(first, len(row)) if row[i].endswith("}")), None)
    if last is None:
        return row
    return [*row[:first], delimiter.join(row[first : last + 1]), *row[last + 1 :]]
