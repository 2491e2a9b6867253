"""Choose the blocks to list one by one, and sum the rest by where they came from."""

# ruff: noqa: RUF009 (`column` makes a dataclass field)
from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from opscope.analysis.overview.moments import Moments, thin, windows
from opscope.analysis.timeline import counted_blocks, lifetimes
from opscope.trace.lookup import at_rows
from opscope.trace.model import Trace
from opscope.trace.table import Column, Table, column

_FEWEST_MOMENTS = 256


@dataclass(eq=False)
class Spans(Table):
    """`size` bytes are live from moment `first` up to, but not at, moment `last`."""

    first: Column = column(np.int64)
    last: Column = column(np.int64)
    size: Column = column(np.int64)
    block: Column = column(np.int64)  # for a sum, one block with the same origins
    summed: Column = column(np.int64, 0)  # how many blocks; 0 for a block that is listed itself


def select(
    trace: Trace, device: str, moments: Moments, pinned: Column, limit: int
) -> tuple[Moments, Spans]:
    """Spans that add up, at each of the moments returned, to the blocks that were live then.

    At most `limit` blocks are listed, starting with the `pinned` rows.
    """
    rows = np.flatnonzero(counted_blocks(trace, device))
    begins, ends = (times[rows] for times in lifetimes(trace))
    sizes = trace.blocks.size[rows]
    listed = np.ones(len(rows), bool)
    count = 3 * limit
    if len(rows) > limit:
        count = 4 * limit // 3
        worth = _worth(moments, begins, ends, sizes, limit)
        worth[np.isin(rows, pinned)] = np.inf
        listed[np.argpartition(worth, -limit)[:-limit]] = False
    origins = origins_of(trace, rows[~listed])
    while True:
        kept = thin(moments, count)
        first, last = np.searchsorted(kept.times, begins), np.searchsorted(kept.times, ends)
        spans = Spans(first, np.maximum(first, last), sizes, rows)
        sums = _sum(spans.take(~listed), origins, len(kept))
        if len(sums) <= 2 * limit or count <= _FEWEST_MOMENTS:
            break
        count //= 2
    spans = Spans.concatenate([spans.take(listed), sums])
    return kept, spans.take(np.argsort(spans.first, kind="stable"))


def _worth(moments: Moments, begins: Column, ends: Column, sizes: Column, limit: int) -> Column:
    """Highest for the largest at a landmark, then for those near one, then by area on a chart."""
    times = moments.times
    area = sizes * (np.searchsorted(times, ends) - np.searchsorted(times, begins)).astype(float)
    worth = area / (area.max() + 1)
    for first, last in windows(moments, limit):
        for events in (begins, ends):
            worth[(times[first] <= events) & (events <= times[last]) & (worth < 1)] += 1
    for time in moments.landmarks:
        live = np.flatnonzero((begins <= time) & (time < ends))
        worth[live[np.argsort(-sizes[live], kind="stable")[: limit // 10]]] = 2
    return worth


def origins_of(trace: Trace, rows: Column) -> Column:
    """The same number for blocks that share a site, a category, a module and an operator."""
    blocks = trace.blocks
    number = blocks.site[rows].astype(np.int64)
    operator = at_rows(trace.ops.name, blocks.op[rows])
    for names in (blocks.category[rows], blocks.module[rows], operator):
        if names.any():
            number = np.unique(number * len(trace.strings) + names, return_inverse=True)[1]
    return number


def _sum(spans: Spans, origins: Column, moments: int) -> Spans:
    """One span for each stretch over which the blocks of one origin hold a steady total."""
    seen = spans.first < spans.last
    spans, origins = spans.take(seen), origins[seen]
    if not len(spans):
        return Spans()
    example = np.zeros(origins.max() + 1, np.int64)
    example[origins] = spans.block
    stride = moments + 1
    keys = np.concatenate([origins * stride + spans.first, origins * stride + spans.last])
    order = np.argsort(keys)
    keys = keys[order]
    settled = np.append(keys[1:] != keys[:-1], True)
    size = np.cumsum(np.concatenate([spans.size, -spans.size])[order])[settled]
    count = np.cumsum(np.where(order < len(spans), 1, -1))[settled]
    changed = (np.diff(size, prepend=0) != 0) | (np.diff(count, prepend=0) != 0)
    origin, moment = np.divmod(keys[settled][changed], stride)
    # Each origin's last row brings its count back to zero, so no span runs into the next origin.
    sums = Spans(moment, np.roll(moment, -1), size[changed], example[origin], count[changed])
    return sums.take(sums.summed > 0)
