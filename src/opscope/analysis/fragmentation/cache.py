"""A caching allocator's segments at one moment: what is used in them, and the gaps."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from opscope.analysis.allocator import ROUNDING
from opscope.trace.model import Blocks, Segments, Trace
from opscope.trace.table import Column


@dataclass(eq=False)
class Cache:
    """The segments of one process and device at one moment, and the blocks in them."""

    size: Column  # this and the next five: one row a segment, adjacent mapped ranges joined
    used: Column
    largest_gap: Column
    stream: Column
    pool: Column
    expandable: Column
    blocks: Column  # rows of the trace's blocks
    segment_of_block: Column

    def stranded(self, pool: int) -> Column:
        """Free bytes that the driver cannot have back. An expandable segment unmaps its own."""
        return (self.size - self.used) * ((self.used > 0) & ~self.expandable & (self.pool == pool))

    def idle(self, pool: int) -> int:
        return int((self.size - self.used)[self.pool == pool].sum())


def defragmenting_remedy(cache: Cache, device: str) -> str:
    remedy = "Allocate long-lived tensors before short-lived large ones"
    if cache.expandable.all():
        return f"{remedy}."
    vendor = "NPU" if device.startswith("npu") else "CUDA"
    return f"{remedy}, or set PYTORCH_{vendor}_ALLOC_CONF=expandable_segments:True."


def cache_at(trace: Trace, device: int, process: int, time_ns: int) -> Cache:
    def live_by_address(table: Segments | Blocks) -> Column:
        own = (table.device == device) & (table.process == process)
        rows = np.flatnonzero(own & (table.alloc_ns <= time_ns) & (time_ns < table.free_ns))
        return rows[np.argsort(table.address[rows], kind="stable")]

    ranges = trace.segments.take(live_by_address(trace.segments))
    if not len(ranges):
        return Cache(*[np.zeros(0, np.int64)] * 8)
    starts = ranges.address.astype(np.int64)
    joins = (starts[1:] == (starts + ranges.size)[:-1]) & ranges.expandable[1:]
    for column in (ranges.expandable, ranges.stream, ranges.pool):
        joins &= column[1:] == column[:-1]
    first = np.flatnonzero(np.append(True, ~joins))
    starts, size = starts[first], np.add.reduceat(ranges.size, first)
    ends = starts + size

    rows = live_by_address(trace.blocks)
    begin = trace.blocks.address[rows].astype(np.int64)
    segment = np.searchsorted(starts, begin, "right") - 1
    inside = (segment >= 0) & (begin < ends[segment])
    rows, begin, segment = rows[inside], begin[inside], segment[inside]
    end = np.minimum(begin - (-trace.blocks.size[rows] // ROUNDING) * ROUNDING, ends[segment])
    end[:-1] = np.minimum(end[:-1], begin[1:])

    # A gap lies before each block, and after the last of each segment.
    used, gaps, filled_to = np.zeros_like(size), np.zeros_like(size), starts.copy()
    np.add.at(used, segment, end - begin)
    np.maximum.at(gaps, segment, begin - np.maximum(np.append(0, end[:-1]), starts[segment]))
    np.maximum.at(filled_to, segment, end)
    gaps = np.maximum(gaps, ends - filled_to)
    joined = ranges.take(first)
    return Cache(size, used, gaps, joined.stream, joined.pool, joined.expandable, rows, segment)
