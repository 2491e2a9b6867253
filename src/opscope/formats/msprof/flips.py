"""Tell apart the tasks of one stream that share a 16-bit id."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from opscope.trace.table import Column

_DESTROY = 0xFFFF
# How far, in ids and in tasks, threads that race around a wrap can be out of order.
_RACE = 256
_HIGH = 0x10000 - _RACE


def batch_ids(tasks: Mapping[str, ArrayLike], flips: Mapping[str, ArrayLike]) -> Column:
    """For each task, in the input's order: how often its stream had wrapped or been destroyed.

    Both arguments map `device`, `stream`, `task_id` and `timestamp` to arrays, and `flips` also
    has `flip_num`, which is 65535 for a destroy. Their timestamps must come from one clock.
    """
    task_keys, flip_keys = _sort_keys(tasks), _sort_keys(flips)
    count = len(task_keys[0])
    if not count or not len(flip_keys[0]):
        return np.zeros(count, np.int32)
    order, flip_order = np.lexsort(task_keys), np.lexsort(flip_keys)
    flip_keys = [key[flip_order] for key in flip_keys]
    flip_id = np.asarray(flips["task_id"])[flip_order].astype(np.int64)
    wraps = (np.asarray(flips["flip_num"])[flip_order] != _DESTROY) & (flip_id != _DESTROY)

    # Each flip cuts the sorted tasks at `at`, inside its stream's range from `first` to `last`.
    at = _bisect(task_keys, order, flip_keys, after=True)
    first = _bisect(task_keys[1:], order, flip_keys[1:], after=False)
    last = _bisect(task_keys[1:], order, flip_keys[1:], after=True)
    since = np.maximum(first, np.append(0, at[:-1]))
    until = np.minimum(last, np.append(at[1:], count))
    stream_changes = np.any([key[1:] != key[:-1] for key in flip_keys[1:]], axis=0)
    rows = np.arange(len(at))
    number = rows + 1 - np.maximum.accumulate(np.where(np.append(True, stream_changes), rows, 0))
    batch = _fill_ranges(count, at, until, number.astype(np.int32))

    was_sorted = bool((order[1:] > order[:-1]).all())  # as one stream's log is
    if wraps.any():
        ids = np.asarray(tasks["task_id"])[slice(None) if was_sorted else order]
        after_wrap = (number > 1) & np.roll(wraps, 1)
        previous_id = np.where(after_wrap, np.roll(flip_id, 1), _DESTROY)
        early = _stamped_early(ids, since[wraps], at[wraps], flip_id[wraps], previous_id[wraps])
        batch[early] += 1
        batch[_stamped_late(ids, at[wraps], until[wraps], early)] -= 1
    if was_sorted:
        return batch
    result = np.empty(count, np.int32)
    result[order] = batch
    return result


def _sort_keys(table: Mapping[str, ArrayLike]) -> list[Column]:
    # One type for timestamps: NumPy compares signed with unsigned through floats in places.
    timestamp = np.asarray(table["timestamp"]).astype(np.uint64, copy=False)
    return [timestamp, np.asarray(table["stream"]), np.asarray(table["device"])]


def _bisect(keys: list[Column], order: Column, wanted: list[Column], after: bool) -> Column:
    """`searchsorted` for rows of several keys, the last the most significant, sorted by `order`."""
    low = np.zeros(len(wanted[0]), np.int64)
    for step in reversed(range(len(order).bit_length())):
        probe = low + (1 << step)
        rows = order[np.minimum(probe, len(order)) - 1]
        before = np.full(len(low), after)
        for key, value in zip(keys, wanted, strict=True):
            before = np.where(key[rows] == value, before, key[rows] < value)
        low = np.where(before & (probe <= len(order)), probe, low)
    return low


def _fill_ranges(count: int, starts: Column, stops: Column, values: Column) -> Column:
    """`count` zeros, but for one value over each of the sorted, disjoint ranges."""
    edges = np.column_stack([starts, stops]).ravel()
    runs = np.append(np.column_stack([np.zeros_like(values), values]), values.dtype.type(0))
    return np.repeat(runs, np.diff(edges, prepend=0, append=count))


def _stamped_early(
    ids: Column, since: Column, at: Column, flip_id: Column, previous_id: Column
) -> Column:
    """The tasks that took ids 0, 1, ... after a wrap, before the flip could take its own."""
    lower = np.flatnonzero(ids < _fill_ranges(len(ids), since, at, flip_id.astype(np.uint16)))
    flip = np.searchsorted(at, lower, "right")
    # Runs of such ids: one counts if it reaches the flip, or follows the last ids of the old batch.
    opens = (np.diff(lower, prepend=-2) != 1) | (lower == since[flip])
    starts, flip, run = lower[opens], flip[opens], np.cumsum(opens) - 1
    reaches_flip = starts + np.bincount(run) == at[flip]
    nearby = (starts > since[flip]) & (at[flip] - starts <= _RACE)
    follows_wrap = nearby & (ids[starts - 1] >= _HIGH) & (ids[starts] < _RACE)
    # With every id between two wraps lost, those above the first flip's own are still its batch.
    continues = (starts == since[flip])[run] & (ids[lower] > previous_id[flip][run])
    return lower[(reaches_flip | follows_wrap)[run] & ~continues]


def _stamped_late(ids: Column, at: Column, until: Column, early: Column) -> Column:
    """The tasks that took one of the last ids before a wrap, but were logged after its flip."""
    sizes = np.minimum(until - at, _RACE)
    flip = np.repeat(np.arange(len(at)), sizes)
    near = np.arange(len(flip)) + (at - np.cumsum(sizes) + sizes)[flip]
    # A high id is a leftover only if the new batch's low ids go on after it.
    low = (ids[near] < _RACE) & ~np.isin(near, early)
    last_low = np.zeros(len(at), np.int64)
    np.maximum.at(last_low, flip[low], near[low])
    return near[(ids[near] >= _HIGH) & (near < last_low[flip])]
