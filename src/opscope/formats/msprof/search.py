"""Vectorised look-ups by key and time. Each gives row numbers, with -1 for no match."""

from __future__ import annotations

import numpy as np

from opscope.formats.intervals import latest
from opscope.trace.table import Column


def find(keys: Column, wanted: Column, skip: Column | int = 0) -> Column:
    """The first row that has each wanted key, after `skip` rows that have it."""
    if not len(keys):
        return np.full(len(wanted), -1)
    order = np.argsort(keys, kind="stable")
    places = np.searchsorted(keys[order], wanted) + skip
    rows = order[np.minimum(places, len(keys) - 1)]
    return np.where((places < len(keys)) & (keys[rows] == wanted), rows, -1)


def occurrence(*keys: Column) -> Column:
    """For each row, how many earlier rows have the same keys."""
    order = np.lexsort(keys)
    rows = np.arange(len(order))
    result = np.empty_like(rows)
    result[order] = rows - np.maximum.accumulate(np.where(repeats(order, *keys), 0, rows))
    return result


def repeats(order: Column, *keys: Column) -> Column:
    """For each place in `order`, whether its row has the keys of the one before."""
    same = np.arange(len(order)) > 0
    for key in keys:
        key = key[order]
        same[1:] &= key[1:] == key[:-1]
    return same


def innermost(calls: Column, thread: Column, ticks: Column) -> Column:
    """The innermost call that was open on each thread at each time, its ends included.

    `calls` is sorted by thread, then begin, and the longer first.
    """
    if not len(calls):
        return np.full(len(thread), -1)
    threads, end = np.ascontiguousarray(calls["thread"]), np.ascontiguousarray(calls["end"])
    rows = latest(threads, calls["ticks"], thread, ticks)
    # `outer` starts as the call before, and leaps back until it is one that ends later.
    outer = np.arange(len(calls)) - 1
    outer[1:][threads[1:] != threads[:-1]] = -1
    for pointers, until in ((outer, end + 1), (rows, ticks)):
        pending = np.arange(len(pointers))
        while len(pending):
            target = pointers[pending]
            pending = pending[(target >= 0) & (end[target] < until[pending])]
            pointers[pending] = outer[pointers[pending]]
    return rows
