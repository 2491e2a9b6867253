"""Which spans of time are outermost, and which one a moment falls in, for each thread."""

from __future__ import annotations

import numpy as np

from opscope.trace.table import Column


def outermost(thread: Column, begin: Column, end: Column) -> Column:
    """The rows that no other span of their thread contains, in order of their begin."""
    order = np.lexsort((-end, begin, thread))
    keep = np.ones(len(order), bool)
    for rows in _runs(thread[order]):
        ends = end[order[rows]]
        keep[rows][1:] = ends[1:] > np.maximum.accumulate(ends)[:-1]
    kept = order[keep]
    return kept[np.argsort(begin[kept], kind="stable")]


def enclosing(thread: Column, begin: Column, end: Column, of: Column, time: Column) -> Column:
    """For each `time` on the thread `of`, the last span to begin there if still open, or -1."""
    last = latest(thread, begin, of, time)
    return np.where(time <= np.append(end, -1)[last], last, -1)


def latest(group: Column, begin: Column, of: Column, time: Column) -> Column:
    """For each `time`, the row of the group `of` that began last but no later, or -1."""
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


def _runs(values: Column) -> list[slice]:
    edges = [0, *(np.flatnonzero(values[1:] != values[:-1]) + 1).tolist(), len(values)]
    return list(map(slice, edges, edges[1:]))
