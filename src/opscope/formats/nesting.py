"""Which span of time encloses which, on each thread. A row of -1 means that there is none."""

from __future__ import annotations

import numpy as np

from opscope.trace.columns import Columns, keep, runs
from opscope.trace.lookup import at_rows
from opscope.trace.table import Column


class Nesting:
    """Spans with `thread`, `begin`, `end` and any other columns.

    It sorts the columns in place, by thread and then outermost first. Rows follow that order.
    """

    def __init__(self, columns: Columns) -> None:
        keep(columns, np.lexsort((-columns["end"], columns["begin"], columns["thread"])))
        self.columns = columns
        self.thread, self.begin, self.end = columns["thread"], columns["begin"], columns["end"]
        self.parent = np.arange(-1, len(self.begin) - 1, dtype=np.int32)
        self.parent[1:][self.thread[1:] != self.thread[:-1]] = -1
        self._climb(self.parent, self.end)

    def _climb(self, rows: Column, until: Column) -> None:
        """Move each row outwards until it lasts long enough."""
        active = np.flatnonzero(rows >= 0)
        while len(active := active[self.end[rows[active]] < until[active]]):
            rows[active] = self.parent[rows[active]]
            active = active[rows[active] >= 0]

    def innermost(self, thread: Column, time: Column) -> Column:
        """The span that is open at each moment, its ends included."""
        rows = np.full(len(time), -1, np.int32)
        if not len(self.begin):
            return rows
        order = np.argsort(thread, kind="stable")
        for run in runs(thread[order]):
            asked = order[run]
            first = np.searchsorted(self.thread, thread[asked[0]], "left")
            last = np.searchsorted(self.thread, thread[asked[0]], "right")
            begun = np.searchsorted(self.begin[first:last], time[asked], "right")
            rows[asked] = np.where(begun > 0, first + begun - 1, -1)
        self._climb(rows, time)
        return rows

    def outermost(self, rows: Column) -> Column:
        """Those of the ascending `rows` that are inside no other of them.

        Rounding can push a span's end past its parent's, or its begin into the span before it.
        So a span is inside another if at least half of it is.
        """
        outside = np.ones(len(rows), bool)
        for run in runs(self.thread[rows]):
            begin, end = self.begin[rows[run]], self.end[rows[run]]
            reach = np.maximum.accumulate(end)[:-1]
            outside[run][1:] = end[1:] - reach > np.maximum(reach - begin[1:], 0)
        return rows[outside]


def outermost(thread: Column, begin: Column, end: Column) -> Column:
    """The rows that are inside no other span of their thread, in order of their begin."""
    nesting = _numbered(thread, begin, end)
    rows = nesting.columns["row"][nesting.outermost(np.arange(len(begin)))]
    return rows[np.argsort(begin[rows], kind="stable")]


def innermost(thread: Column, begin: Column, end: Column, on: Column, time: Column) -> Column:
    """For each `time`, the row of the innermost span that is open on the thread `on`."""
    nesting = _numbered(thread, begin, end)
    return at_rows(nesting.columns["row"], nesting.innermost(on, time), -1)


def latest(group: Column, begin: Column, of: Column, time: Column) -> Column:
    """For each `time`, the row of the group `of` that began last but no later."""
    count, groups = len(begin), np.concatenate([group, of])
    order = np.lexsort((np.concatenate([begin, time]), groups))
    last = np.maximum.accumulate(np.where(order < count, np.arange(len(order)), -1))
    asked = order >= count
    rows = order[last[asked]]
    found = np.empty(len(time), np.int64)
    found[order[asked] - count] = np.where(
        (last[asked] >= 0) & (groups[rows] == groups[order[asked]]), rows, -1
    )
    return found


def _numbered(thread: Column, begin: Column, end: Column) -> Nesting:
    return Nesting({"thread": thread, "begin": begin, "end": end, "row": np.arange(len(begin))})
