"""Number the chains of nested names that make up stacks and scopes."""

from __future__ import annotations

import numpy as np

from opscope.formats.nesting import Nesting
from opscope.trace.columns import Columns, runs
from opscope.trace.table import Column


class Paths:
    """Numbers the distinct chains of names from an outermost span inwards. 0 is the empty one."""

    def __init__(self, columns: Columns) -> None:
        spans = self._spans = Nesting(columns)
        self._links = [(0, 0)]  # the path of the parent, and a name
        self._of_row = np.zeros(len(spans.begin) + 1, np.int32)  # the extra one is for row -1
        depth, above = (spans.parent >= 0).astype(np.int32), spans.parent.copy()
        while len(rows := np.flatnonzero(above >= 0)):
            depth[rows] += depth[above[rows]]
            above[rows] = above[above[rows]]
        order = np.argsort(depth, kind="stable")
        for level in runs(depth[order]):
            rows = order[level]
            parent, name = self._of_row[spans.parent[rows]], columns["name"][rows]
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
