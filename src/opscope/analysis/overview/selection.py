"""Choose the moments to show and the blocks to list, and sum the other blocks by their origin."""

# ruff: noqa: RUF009 (`column` makes a dataclass field)
from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from opscope.analysis.timeline import (
    allocated,
    counted_blocks,
    envelope,
    lifetimes,
    merged_times,
    reserved,
)
from opscope.trace.lookup import at_rows, on_device
from opscope.trace.model import BEFORE, Trace
from opscope.trace.table import Column, Table, column

_FEWEST_MOMENTS = 256
_OOMS_IN_DETAIL = 2


@dataclass(eq=False)
class Moments:
    times: Column
    order: Column  # each one's position among all the device's moments
    allocated: Column
    reserved: Column | None
    landmarks: Column  # the times of the peak, the last failed requests and the end

    def __len__(self) -> int:
        return len(self.times)

    @property
    def peak(self) -> int:
        return int(np.searchsorted(self.times, self.landmarks[0]))

    def take(self, rows: Column) -> Moments:
        held = None if self.reserved is None else self.reserved[rows]
        return Moments(
            self.times[rows], self.order[rows], self.allocated[rows], held, self.landmarks
        )


def every_moment(trace: Trace, device: str, end_ns: int) -> Moments:
    """Each time at which a level changed or a request failed, as far back as detail was kept."""
    used, held = allocated(trace, device), reserved(trace, device)
    failures = on_device(trace, trace.ooms, device).time_ns
    detail_ns = max((process.detail_from_ns for process in trace.processes), default=0)
    start = min(detail_ns or BEFORE, used.peak_ns)
    drawn = envelope(trace, device, used)
    curves = [curve.times for curve in (drawn, held) if curve]
    times = merged_times(*curves, failures, np.array([start, end_ns]))
    times = times[times >= start]
    levels = drawn.at(times)
    landmarks = np.array([used.peak_ns, *failures[-_OOMS_IN_DETAIL:], times[-1]])
    return Moments(
        times, np.arange(len(times)), levels, held.at(times) if held else None, landmarks
    )


def _windows(moments: Moments, count: int) -> list[tuple[int, int]]:
    """The first and last row of a run around each landmark: about `count` moments in all."""
    width = min(count // len(moments.landmarks), len(moments) - 1)
    centres = np.searchsorted(moments.times, moments.landmarks)
    starts = np.clip(centres - width // 2, 0, len(moments) - 1 - width)
    return [(start, start + width) for start in starts.tolist()]


def _thin(moments: Moments, count: int) -> Moments:
    """At most about `count` moments: all those near a landmark, and the highest elsewhere."""
    if len(moments) <= count:
        return moments
    spans, times = max(count // 16, 1), moments.times
    by_order = np.linspace(0, len(moments), spans + 1).astype(np.int64)
    # A quiet stretch has few events but takes up room on a time axis, so time has its own spans.
    offsets = np.linspace(0, times[-1] - times[1], spans // 4 + 2).astype(np.int64)
    by_time = np.unique(np.searchsorted(times, times[1] + offsets))
    rows: list[Column | list[int]] = [
        [0, 1],
        _highest(moments.allocated, by_order),
        _highest(moments.allocated, by_time),
        by_time - 1,
        [0 if moments.reserved is None else int(moments.reserved.argmax())],
        *(np.arange(first, last + 1) for first, last in _windows(moments, count * 3 // 4)),
    ]
    return moments.take(np.unique(np.concatenate(rows)).astype(np.int64))


def _highest(levels: Column, edges: Column) -> list[int]:
    return [low + int(levels[low:high].argmax()) for low, high in pairwise(edges.tolist())]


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
        kept = _thin(moments, count)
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
    for first, last in _windows(moments, limit):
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
