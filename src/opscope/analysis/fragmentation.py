"""Memory that a caching allocator holds, does not use, and cannot give back."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from msgspec import Struct

from opscope.analysis.allocator import ROUNDING, segment_size
from opscope.analysis.context import Context
from opscope.analysis.options import threshold
from opscope.analysis.results import MAX_FINDING_BLOCKS, Finding, fold, place, related
from opscope.analysis.timeline import replay_rows
from opscope.common.units import counted, format_bytes
from opscope.trace.model import BEFORE, Blocks, Segments, Trace
from opscope.trace.sites import Frame
from opscope.trace.table import Column

KINDS = ("fragmentation",)

_MIN_BYTES = 32 * 2**20  # one segment can waste 20 MiB in the healthiest cache
_FULL = 0.01  # with less than this share free, the cache is full however its gaps lie
_DRIVER_RESERVE = 64 * 2**20  # a driver may refuse a request although it counts this much more free
_LINES_SHOWN = 5
_POOL_REMEDIES = {  # by whether the request itself was made in a private pool
    False: "Delete the graphs and MemPools that are no longer needed, or let them share one pool.",
    True: "Call `torch.cuda.empty_cache()` before entering the pool, or let graphs share one pool.",
}


class Thresholds(Struct, frozen=True):
    fragmentation_min_share: Annotated[
        float, threshold("SHARE", "the least share of reserved memory unused", ge=0, le=1)
    ] = 0.2


@dataclass(frozen=True)
class OomCause:
    """The allocator's state when a request failed. With none of the first three, it was full."""

    fragmented: bool
    in_other_pools: bool  # the request would have fitted in what other pools left idle
    capped: bool  # the device had room, but the process was not allowed it
    allocated: int
    reserved: int
    largest_gap: int  # in the request's pool, on its stream
    message: str
    remedy: str  # "" if only using less memory helps


@dataclass(eq=False)
class _Cache:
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


def explain_oom(trace: Trace, row: int) -> OomCause | None:
    """Why a request failed. None if nothing is known of the allocator's state."""
    ooms = trace.ooms
    requested, device_free = int(ooms.size[row]), int(ooms.device_free[row])
    pool, limit = int(ooms.pool[row]), int(ooms.limit[row])
    cache = _cache_at(trace, ooms.device[row], ooms.process[row], ooms.time_ns[row])
    reserved, allocated = int(cache.size.sum()), int(cache.used.sum())
    needed = segment_size(requested)
    if limit >= 0:
        capped = needed <= device_free and limit < reserved + device_free
        room = min(max(device_free, 0), max(limit - reserved, 0))
    else:
        capped = needed + _DRIVER_RESERVE <= device_free and "segments" in trace.features
        room = max(device_free, 0)
    if requested <= 0 or not (reserved or capped):
        return None
    room = room if room < requested else 0  # or else it was not to be had
    own_idle = cache.idle(pool)
    other_idle = reserved - allocated - own_idle
    fragmented = own_idle + room >= requested and own_idle >= _FULL * reserved > 0
    in_other_pools = own_idle + other_idle + room >= requested and other_idle > _FULL * reserved
    in_other_pools &= not fragmented
    usable = (cache.pool == pool) & (cache.stream == ooms.stream[row])
    gap = int(cache.largest_gap[usable].max(initial=0))

    figures = f"{format_bytes(allocated)} of {format_bytes(reserved)} reserved was allocated"
    if device_free >= 0:
        figures += f" and the driver had {format_bytes(device_free)} left"
    if fragmented:
        message = (
            f"Memory was fragmented, not exhausted: {figures}, but the largest free gap was"
            f" {format_bytes(gap)} and the request {format_bytes(requested)}."
        )
    elif capped or in_other_pools:
        message = f"The device was not full: {figures}."
    else:
        message = f"Memory was exhausted: {figures}, for a request of {format_bytes(requested)}."
    sentences, remedies = [message], []
    if fragmented:
        remedies.append(_defragment(cache, trace.strings[ooms.device[row]]))
    if other_idle > _FULL * reserved:
        sentences.append(_describe_pools(other_idle, pool))
    if in_other_pools:
        remedies.append(_POOL_REMEDIES[bool(pool)])
    if capped:
        sentences.append(_describe_cap(limit))
        remedies.append(
            "Raise the cap, unless the rest of the device is meant for other processes."
        )
    message, remedy = " ".join(sentences), " ".join(remedies)
    return OomCause(fragmented, in_other_pools, capped, allocated, reserved, gap, message, remedy)


def _defragment(cache: _Cache, device: str) -> str:
    remedy = "Allocate long-lived tensors before short-lived large ones"
    if cache.expandable.all():
        return f"{remedy}."
    vendor = "NPU" if device.startswith("npu") else "CUDA"
    return f"{remedy}, or set PYTORCH_{vendor}_ALLOC_CONF=expandable_segments:True."


def _describe_pools(idle: int, pool: int) -> str:
    if pool:
        return (
            "The request was made in a private pool (a MemPool's or a CUDA graph's), which cannot"
            f" use the {format_bytes(idle)} that lay idle in other pools."
        )
    return (
        f"{format_bytes(idle)} lay idle in private pools (of MemPools or CUDA graphs), which serve"
        " no other request."
    )


def _describe_cap(limit: int) -> str:
    if limit >= 0:
        return f"A memory fraction capped the process at {format_bytes(limit)}."
    return "So a cap on the process, such as a memory fraction, was most likely in the way."


def find(context: Context) -> list[Finding]:
    trace = context.trace
    caches = set(zip(trace.segments.process.tolist(), trace.segments.device.tolist(), strict=True))
    found = [f for process, device in sorted(caches) if (f := _examine(context, device, process))]
    found.sort(key=lambda finding: -finding.bytes)
    return fold(found, lambda finding: finding.location or finding.device)


def blind_spots(context: Context) -> dict[str, str]:
    trace = context.trace
    only_cpu = set(context.timelines) == {"cpu"}  # which has no cache to fragment
    if only_cpu or "segments" in trace.features or len(trace.segments):
        return {}
    return {"fragmentation": "the allocator's segments were not recorded"}


def _examine(context: Context, device: int, process: int) -> Finding | None:
    trace, ooms = context.trace, context.trace.ooms
    failures = np.flatnonzero((ooms.device == device) & (ooms.process == process))
    cause = explain_oom(trace, failures[-1]) if len(failures) else None
    if cause and cause.fragmented:
        time_ns, pool = ooms.time_ns[failures[-1]], ooms.pool[failures[-1]]
        cache, moment = _cache_at(trace, device, process, time_ns), "When an allocation failed"
        return _finding(trace, device, process, cache, pool, cache.idle(pool), moment)

    blocks, segments = trace.blocks, trace.segments
    own = (blocks.device == device) & (blocks.process == process)
    allocated = replay_rows(blocks, own)
    own = (segments.device == device) & (segments.process == process)
    reserved = replay_rows(segments, own)
    enough = max(_MIN_BYTES, context.options.of(Thresholds).fragmentation_min_share * reserved.peak)
    if reserved.peak - allocated.peak < enough:
        return None
    # Between peaks most of a healthy cache is free. Gaps cost only when it is fullest, or grows.
    moments = {allocated.peak_ns: "At the highest known level"}
    if reserved.peak_ns != BEFORE:
        moments[reserved.peak_ns] = "When the cache grew to its peak"
    worst = None
    for time_ns, moment in moments.items():
        cache = _cache_at(trace, device, process, time_ns)
        # A private pool's gaps are no waste: a graph's replay fills them without allocating.
        saving = min(int(cache.stranded(0).sum()), reserved.peak - allocated.peak)
        if saving >= enough and (worst is None or saving > worst.bytes):
            worst = _finding(trace, device, process, cache, 0, saving, moment)
    return worst


def _finding(
    trace: Trace, device: int, process: int, cache: _Cache, pool: int, saving: int, moment: str
) -> Finding:
    reserved, allocated = int(cache.size.sum()), int(cache.used.sum())
    gap, stranded = int(cache.largest_gap[cache.pool == pool].max(initial=0)), cache.stranded(pool)
    pinned = stranded > cache.used
    pins = pinned[cache.segment_of_block]
    rows, segment = cache.blocks[pins], cache.segment_of_block[pins]
    kept_free = stranded[segment] // np.bincount(segment)[segment]
    lines: Counter[Frame | None] = Counter()
    by_site = np.bincount(trace.blocks.site[rows], kept_free)
    for site in np.flatnonzero(by_site):
        lines[trace.sites[site].location] += int(by_site[site])
    worst_lines = [(line, size) for line, size in lines.most_common() if line][:_LINES_SHOWN]

    message = (
        f"{moment}, {trace.strings[device]} had {format_bytes(reserved)} reserved for"
        f" {format_bytes(allocated)} allocated, and its largest free gap was {format_bytes(gap)}."
    )
    if len(rows):
        message += (
            f" {format_bytes(int(cache.used[pinned].sum()))} in {counted(len(rows), 'block')} kept"
            f" {format_bytes(int(cache.size[pinned].sum()))} in"
            f" {counted(int(pinned.sum()), 'segment')} from being released."
        )
    return Finding(
        kind="fragmentation",
        severity="advice",
        message=message,
        rank=trace.processes[process].rank,
        location=place(worst_lines[0][0]) if worst_lines else None,
        related=related(*(("pins a segment", line) for line, _ in worst_lines)),
        bytes=saving,
        remedy=_defragment(cache, trace.strings[device]),
        device=trace.strings[device],
        evidence={
            "reserved_bytes": reserved,
            "allocated_bytes": allocated,
            "largest_free_gap_bytes": gap,
            "pinned_segments": int(pinned.sum()),
        },
        blocks=rows[np.argsort(-kept_free, kind="stable")][:MAX_FINDING_BLOCKS].tolist(),
    )


def _cache_at(trace: Trace, device: int, process: int, time_ns: int) -> _Cache:
    def live_by_address(table: Segments | Blocks) -> Column:
        own = (table.device == device) & (table.process == process)
        rows = np.flatnonzero(own & (table.alloc_ns <= time_ns) & (time_ns < table.free_ns))
        return rows[np.argsort(table.address[rows], kind="stable")]

    ranges = trace.segments.take(live_by_address(trace.segments))
    if not len(ranges):
        return _Cache(*[np.zeros(0, np.int64)] * 8)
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
    return _Cache(size, used, gaps, joined.stream, joined.pool, joined.expandable, rows, segment)
