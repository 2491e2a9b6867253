"""Which span encloses which, on each thread."""

from __future__ import annotations

import numpy as np

from opscope.formats.kineto.events import Columns
from opscope.trace.table import Column


def take(columns: Columns, rows: Column | slice) -> Columns:
    return {key: values[rows] for key, values in columns.items()}


def keep(columns: Columns, rows: Column) -> None:
    """As `take`, but in place, so that only one column is ever held twice."""
    for key in columns:
        columns[key] = columns[key][rows]


def pick(values: Column, rows: Column, default: int = -1) -> Column:
    """`values[rows]`, where row -1 gives the default."""
    picked = values[rows] if len(values) else np.empty(len(rows), values.dtype)
    picked[rows < 0] = default
    return picked


def look_up(keys: Column, wanted: Column) -> Column:
    """The last row that has each wanted key, or -1. Negative keys match nothing."""
    order = np.argsort(keys, kind="stable")
    rows = pick(order, np.searchsorted(keys[order], wanted, "right") - 1)
    return np.where((wanted >= 0) & (pick(keys, rows) == wanted), rows, -1)


def distinct(*columns: Column) -> tuple[Column, Column]:
    """Of columns of small integers from -1: a row for each combination, and each row's number."""
    first, group = np.zeros(0, np.int64), np.zeros(len(columns[0]), np.int64)
    for position, values in enumerate(columns):
        if not position or (values != values[:1]).any():
            keys = group * (int(values.max(initial=0)) + 2) + values + 1
            _, first, group = np.unique(keys, return_index=True, return_inverse=True)
    return first, group


class Spans:
    """Sorts its columns by thread, then outermost first. Rows are positions in that order."""

    def __init__(self, columns: Columns) -> None:
        keep(columns, np.lexsort((-columns["end"], columns["begin"], columns["thread"])))
        self.columns = columns
        self.thread, self.begin, self.end, self.name = (
            self.columns[key] for key in ("thread", "begin", "end", "name")
        )
        self.parent = np.arange(-1, len(self.begin) - 1, dtype=np.int32)
        self.parent[np.diff(self.thread, prepend=-1) != 0] = -1
        self._climb(self.parent, self.end)

    def _climb(self, rows: Column, until: Column) -> None:
        """Move each row outwards until it lasts long enough."""
        active = np.flatnonzero(rows >= 0)
        while len(active := active[self.end[rows[active]] < until[active]]):
            rows[active] = self.parent[rows[active]]
            active = active[rows[active] >= 0]

    def innermost(self, thread: Column, time: Column) -> Column:
        """The span that is open at each moment, or -1."""
        rows = np.full(len(time), -1, np.int32)
        if not len(self.begin):
            return rows
        order = np.argsort(thread, kind="stable")
        for asked in np.split(order, np.flatnonzero(np.diff(thread[order])) + 1):
            if len(asked):
                first = np.searchsorted(self.thread, thread[asked[0]], "left")
                last = np.searchsorted(self.thread, thread[asked[0]], "right")
                begun = np.searchsorted(self.begin[first:last], time[asked], "right")
                rows[asked] = np.where(begun > 0, first + begun - 1, -1)
        self._climb(rows, time)
        return rows

    def outermost(self, chosen: Column) -> Column:
        """The chosen rows that are inside no other chosen row.

        Rounding can push a child's end past its parent's, so beginning inside is enough.
        """
        rows = np.flatnonzero(chosen)
        kept = []
        for own in np.split(rows, np.flatnonzero(np.diff(self.thread[rows])) + 1):
            reach = np.maximum.accumulate(self.end[own])
            outside = (self.begin[own[1:]] >= reach[:-1]) & (reach[1:] > reach[:-1])
            kept += [own[:1], own[1:][outside]]
        return np.concatenate(kept)


class Paths:
    """Numbers the distinct chains of names from an outermost span inwards. 0 is the empty one."""

    def __init__(self, spans: Spans) -> None:
        self._spans = spans
        self._links = [(0, 0)]  # the path of the parent, and a name
        self._of_row = np.zeros(len(spans.name) + 1, np.int32)  # the extra one is for row -1
        depth, above = (spans.parent >= 0).astype(np.int32), spans.parent.copy()
        while len(rows := np.flatnonzero(above >= 0)):
            depth[rows] += depth[above[rows]]
            above[rows] = above[above[rows]]
        order = np.argsort(depth, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(depth[order])) + 1):
            parent, name = self._of_row[spans.parent[rows]], spans.name[rows]
            keys, path = np.unique(parent.astype(np.int64) << 32 | name, return_inverse=True)
            self._of_row[rows] = path + len(self._links)
            self._links += zip((keys >> 32).tolist(), (keys & 0xFFFFFFFF).tolist(), strict=True)

    def at(self, thread: Column, time: Column) -> Column:
        return self._of_row[self._spans.innermost(thread, time)]

    def names(self, path: int, limit: int) -> list[int]:
        """Innermost first."""
        names: list[int] = []
        while path and len(names) < limit:
            path, name = self._links[path]
            names.append(name)
        return names
