"""Some rows of a CSV or SQLite table as text, and errors that name the cell at fault."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from opscope.common.errors import OpscopeError
from opscope.formats import cells
from opscope.formats.cells import MISSING, BadCell, Rounded
from opscope.trace.table import Column


@dataclass
class Chunk:
    """Columns go by their names as `cells.normalise` spells them."""

    path: Path
    titles: dict[str, str]  # as the file spells them
    columns: dict[str, Sequence[str]]
    rows: Sequence[int]  # their numbers, for messages
    mark: str = "."  # the decimal mark, or "" if it is unknown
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


def require_columns(
    path: Path, names: Collection[str], required: Mapping[str, Sequence[str]]
) -> None:
    """`required` maps a column's usual title to the normalised names that it can have."""
    for title, choices in required.items():
        if not set(choices) & set(names):
            raise OpscopeError(f"{path} has no {title} column: give the file as it was written")
