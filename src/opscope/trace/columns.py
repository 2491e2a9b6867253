"""Look-ups and grouping over NumPy columns. A row of -1 means that there is none."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from opscope.trace.lookup import at_rows
from opscope.trace.table import Column

Columns = dict[str, Column]


def take(columns: Columns, rows: Column | slice) -> Columns:
    return {name: values[rows] for name, values in columns.items()}


def keep(columns: Columns, rows: Column) -> None:
    """As `take`, but in place, so that only one column is ever held twice."""
    for name in columns:
        columns[name] = columns[name][rows]


def find(keys: Column, wanted: Column, skip: Column | int = 0) -> Column:
    """The first row that has each wanted key, after `skip` that do. Negative keys match nothing."""
    order = np.argsort(keys, kind="stable")
    places = np.searchsorted(keys[order], wanted) + skip
    rows = at_rows(order, np.minimum(places, len(keys)), -1)
    return np.where((wanted >= 0) & (at_rows(keys, rows) == wanted), rows, -1)


def look_up(keys: Column, values: Column, wanted: Column, missing: int = -1) -> Column:
    """The value of the first row that has each wanted key."""
    return at_rows(values, find(keys, wanted), missing)


def translate(keys: Column, meaning: Callable[[int], int]) -> Column:
    """Each key's position in a pool, or another small number. `meaning` sees each key once."""
    distinct, inverse = np.unique(keys, return_inverse=True)
    return np.array([meaning(key) for key in distinct.tolist()], np.int32)[inverse]


def runs(values: Column) -> list[slice]:
    """The stretches of equal values."""
    edges = [0, *(np.flatnonzero(values[1:] != values[:-1]) + 1).tolist(), len(values)]
    return list(map(slice, edges, edges[1:])) if len(values) else []


def repeats(order: Column, *keys: Column) -> Column:
    """For each place in `order`, whether its row has the keys of the one before."""
    same = np.arange(len(order)) > 0
    for key in keys:
        ordered = key[order]
        same[1:] &= ordered[1:] == ordered[:-1]
    return same


def groups(*keys: Column) -> tuple[Column, Column]:
    """The first row of each combination of keys, in sorted order, and each row's combination."""
    varied = [key for key in keys if (key != key[:1]).any()] or [keys[0]]
    order = np.lexsort(varied[::-1])
    opens = ~repeats(order, *varied)
    group = np.empty(len(order), np.int64)
    group[order] = np.cumsum(opens) - 1
    return order[opens], group


def group_ids(*keys: Column) -> Column:
    """A number for each row, which rows share when they agree in every key."""
    return groups(*keys)[1]


def occurrence(*keys: Column) -> Column:
    """For each row, how many earlier rows have the same keys."""
    order = np.lexsort(keys)
    rows = np.arange(len(order))
    result = np.empty_like(rows)
    result[order] = rows - np.maximum.accumulate(np.where(repeats(order, *keys), 0, rows))
    return result


def rows_by_group(*keys: Column) -> list[Column]:
    """The rows of each combination of keys, in sorted order."""
    order = np.lexsort(keys[::-1])
    return np.split(order, np.flatnonzero(~repeats(order, *keys)))[1:]
