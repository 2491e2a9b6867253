"""Turn the text cells of a table into columns: labels, and numbers in any locale's spelling."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from opscope.trace.table import Column

MISSING = -(2**63)
LARGEST = 2**61  # so that the sum of two numbers stays below NEVER

_BLANKS = frozenset(("", "n/a", "#n/a", "na", "nan", "null", "none", "-"))
_PLAIN = re.compile(r"[0-9.,\t -]*")
_THREE_DECIMALS = re.compile(r"(?:[0-9]{1,16}\.[0-9]{3}\t?,)*")
_IGNORED = re.compile(r"[\s'’\"=_]")  # noqa: RUF001 - grouping marks, and Excel's ="123"
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d*)?")
_NUMBER = re.compile(r"[-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[-+]?\d{1,3})?")
_EXACT_AS_DOUBLE = 2**50


class BadCell(ValueError):
    """A cell that cannot be read. The table that it came from adds the file, row and column."""

    def __init__(self, cell: str, problem: str) -> None:
        super().__init__(problem)
        self.cell = cell


class Rounded(BadCell):
    """A number like 1.69512E+15, whose digits a spreadsheet dropped."""


def normalise(text: str) -> str:
    """A label without its case, spaces and punctuation: `Start Time(µs)` is `starttimeus`."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("μ", "u")
    return re.sub(r"[^\w+]|_", "", text)


def is_blank(cell: str) -> bool:
    return cell.strip().casefold() in _BLANKS


def mapped(
    cells: Sequence[Any], convert: Callable[[Any], int], dtype: DTypeLike = np.int64
) -> Column:
    """Convert each distinct cell once."""
    return np.fromiter(map(cache(convert), cells), dtype, len(cells))


def mapped_pairs(
    first: Sequence[str], second: Sequence[str], convert: Callable[[str, str], int]
) -> Column:
    return np.fromiter(map(cache(convert), first, second), np.int64, len(first))


def numbers(cells: Sequence[str], scale: int = 1, mark: str = ".") -> Column:
    """Each cell times `scale`, exactly, or MISSING. `mark` is the file's decimal mark, if known."""
    if "" in cells:
        filled = np.fromiter(map(bool, cells), bool, len(cells))
        result = np.full(len(cells), MISSING)
        result[filled] = numbers(list(filter(None, cells)), scale, mark)
        return result
    try:
        quick = _plain_numbers(cells, scale, mark)
    except (ValueError, OverflowError):
        quick = None
    if quick is not None and quick.min(initial=0) > -LARGEST and quick.max(initial=0) < LARGEST:
        return quick
    present = [cell for cell in dict.fromkeys(cells) if not is_blank(cell)]
    if len(present) < len(set(cells)):
        values = dict(zip(present, numbers(present, scale, mark).tolist(), strict=True))
        return mapped(cells, lambda cell: values.get(cell, MISSING))
    mark = decimal_mark(present) or mark
    return mapped(cells, lambda cell: _number(cell, scale, mark))


def decimal_mark(cells: Sequence[str]) -> str:
    """The mark that these numbers prove to be the decimal one, or an empty string."""
    marks = set()
    for cell in map(_tidy, cells):
        if _AMBIGUOUS.fullmatch(cell):
            continue
        if grouped := _GROUPED.fullmatch(cell):
            marks.add("," if grouped[1] == "." else ".")
        elif _NUMBER.fullmatch(cell):
            marks.update(mark for mark in ".," if mark in cell)
    return marks.pop() if len(marks) == 1 else ""


def _plain_numbers(cells: Sequence[str], scale: int, mark: str) -> Column | None:
    """The quick way, for cells as a profiler writes them."""
    if scale == 1:
        return np.fromiter(map(int, cells), np.int64, len(cells))
    text = ",".join(cells) + ","
    if mark != "." or text.count(",") != len(cells) or not _PLAIN.fullmatch(text):
        return None
    if scale == 1000 and _THREE_DECIMALS.fullmatch(text):
        return np.fromstring(text[:-1].replace(".", ""), np.int64, sep=",")
    values = np.fromiter(map(float, cells), np.float64, len(cells)) * scale
    if np.abs(values).max(initial=0) < _EXACT_AS_DOUBLE:
        return np.rint(values).astype(np.int64)
    if scale != 1000:
        return None
    parts = (cell.strip().partition(".") for cell in cells)
    digits = (whole + fraction[:3].ljust(3, "0") for whole, _, fraction in parts)
    return np.fromiter(map(int, digits), np.int64, len(cells))


def _tidy(cell: str) -> str:
    text = _IGNORED.sub("", unicodedata.normalize("NFKC", cell)).lower()
    text = text.replace("\N{MINUS SIGN}", "-")
    return f"-{text[1:-1]}" if text.startswith("(") and text.endswith(")") else text


def _number(cell: str, scale: int, mark: str) -> int:
    text = _tidy(cell)
    if _AMBIGUOUS.fullmatch(text):
        if not mark and scale > 1:
            raise BadCell(cell, "could have decimals or thousands: save it without digit grouping")
        if scale == 1 or mark not in text:
            text = text[:-4] + text[-3:]
    elif grouped := _GROUPED.fullmatch(text):
        text = text.replace(grouped[1], "")
    if not _NUMBER.fullmatch(text):
        raise BadCell(cell, "is not a number: correct it, or export the file again")
    value = Decimal(text.replace(",", "."))
    if abs(value) * scale >= LARGEST:
        raise BadCell(cell, "is too large: correct it, or export the file again")
    if "e" in text and abs(value) >= 10**11 and len(value.as_tuple().digits) < 12:
        raise Rounded(cell, "has lost digits in a spreadsheet: use the file as it was written")
    return round(value * scale)
