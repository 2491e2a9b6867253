"""Memory that a caching allocator holds, does not use, and cannot give back."""

from __future__ import annotations

from collections import Counter
from typing import Annotated

import numpy as np
from msgspec import Struct

from opscope.analysis.context import Context
from opscope.analysis.fragmentation.cache import Cache, cache_at, defragmenting_remedy
from opscope.analysis.fragmentation.oom_causes import explain_oom
from opscope.analysis.options import threshold
from opscope.analysis.results import MAX_FINDING_BLOCKS, Finding, one_per_cause, place, related
from opscope.analysis.timeline import replay_rows
from opscope.common.units import counted, format_bytes
from opscope.trace.model import BEFORE, Trace
from opscope.trace.sites import Frame

KINDS = ("fragmentation",)

_MIN_BYTES = 32 * 2**20  # one segment can waste 20 MiB in the healthiest cache
_LINES_SHOWN = 5


class Thresholds(Struct, frozen=True):
    fragmentation_min_share: Annotated[
        float, threshold("SHARE", "the least share of reserved memory unused", ge=0, le=1)
    ] = 0.2


def find(context: Context) -> list[Finding]:
    trace = context.trace
    caches = set(zip(trace.segments.process.tolist(), trace.segments.device.tolist(), strict=True))
    found = [f for process, device in sorted(caches) if (f := _examine(context, device, process))]
    found.sort(key=lambda finding: -finding.bytes)
    return one_per_cause(found, lambda finding: finding.location or finding.device)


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
        cache, moment = cache_at(trace, device, process, time_ns), "When an allocation failed"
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
        cache = cache_at(trace, device, process, time_ns)
        # A private pool's gaps are no waste: a graph's replay fills them without allocating.
        saving = min(int(cache.stranded(0).sum()), reserved.peak - allocated.peak)
        if saving >= enough and (worst is None or saving > worst.bytes):
            worst = _finding(trace, device, process, cache, 0, saving, moment)
    return worst


def _finding(
    trace: Trace, device: int, process: int, cache: Cache, pool: int, saving: int, moment: str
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
        remedy=defragmenting_remedy(cache, trace.strings[device]),
        device=trace.strings[device],
        evidence={
            "reserved_bytes": reserved,
            "allocated_bytes": allocated,
            "largest_free_gap_bytes": gap,
            "pinned_segments": int(pinned.sum()),
        },
        blocks=rows[np.argsort(-kept_free, kind="stable")][:MAX_FINDING_BLOCKS].tolist(),
    )
