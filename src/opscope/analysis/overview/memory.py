"""One device's memory in an overview, with the names, stacks and shapes that it refers to."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from opscope.analysis.overview import payload
from opscope.analysis.overview.bands import groupings
from opscope.analysis.overview.selection import Moments, Spans, every_moment, origins_of, select
from opscope.analysis.results import MAX_FINDING_BLOCKS
from opscope.analysis.timeline import counted_blocks
from opscope.common.paths import owner
from opscope.log.codes import Role
from opscope.trace.columns import translate
from opscope.trace.lookup import accesses_of, at_rows, first_layouts, on_device
from opscope.trace.model import BEFORE, NEVER, Accesses, Trace, is_time
from opscope.trace.sites import Frame
from opscope.trace.table import Column, Pool

_USES_A_BLOCK = 3  # on average, where a trace fills the page
_MOST_USES_A_BLOCK = 40
_MOST_OOMS = 100
_ADDRESS_BITS = 48


class Renumbering:
    """Renumbers references into a trace, so that only what is used reaches the page."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._strings, self._sites, self._layouts = Pool(""), Pool(0), Pool(0)

    def strings(self, column: Column) -> Column:
        return translate(column, lambda row: self._strings.add(self._trace.strings[row]))

    def sites(self, column: Column) -> Column:
        return translate(column, self._sites.add)

    def layouts(self, column: Column) -> Column:
        return translate(column, self._layouts.add)

    def catalogue(self) -> payload.Catalogue:
        frames, calls = Pool(Frame("", 0)), Pool((0, 0))

        def stack(innermost_first: Sequence[Frame]) -> int:
            """Stacks share their outer calls, so each is a leaf of one tree."""
            call = 0
            for frame in reversed(innermost_first):
                call = calls.add((call, frames.add(frame)))
            return call

        sites = []
        for site in (self._trace.sites[row] for row in self._sites):
            location = frames.add(site.location) if site.location else 0
            names = map(self._strings.add, (site.module, site.scope, site.node))
            sites.append((stack(site.stack), stack(site.forward), location, *names))
        layouts = (self._trace.layouts[row] for row in self._layouts)
        return payload.Catalogue(
            sites=payload.SiteColumns(*np.array(sites).T),
            calls=payload.CallColumns(*np.array(calls).T),
            frames=[payload.StackFrame(f.file, f.line, f.function, owner(f.file)) for f in frames],
            layouts=[each.dtype and f"{each.dtype} {list(each.shape)}" for each in layouts],
            strings=list(self._strings),
        )


def relative(times: Column, begin_ns: int) -> Column:
    return np.maximum(times - begin_ns, 0)


def device_memory(
    trace: Trace, device: str, names: Renumbering, highlights: Sequence[Sequence[int]], limit: int
) -> payload.Memory:
    """`highlights` has the block rows of each finding. At most `limit` blocks are listed."""
    begin, end = trace.span()
    pinned = np.array([row for rows in highlights for row in rows], np.int64)
    moments, spans = select(trace, device, every_moment(trace, device, end), pinned, limit)
    count = int(counted_blocks(trace, device).sum())
    listed = np.where(spans.summed == 0, spans.block, -1)
    times = relative(moments.times, begin)
    _, examples, origin = np.unique(
        origins_of(trace, spans.block), return_index=True, return_inverse=True
    )
    origins = trace.blocks.take(spans.block[examples])
    tensors, accesses = uses_of(trace, listed, _USES_A_BLOCK * limit)
    tensors.layout = names.layouts(tensors.layout)
    op_rows, op_of_use = np.unique(accesses.op, return_inverse=True)
    ops = trace.ops.take(op_rows)
    return payload.Memory(
        moments=payload.MomentColumns(times, moments.order, moments.allocated, moments.reserved),
        peak=moments.peak,
        blocks=_blocks(trace, spans, origin, names, times),
        origins=payload.OriginColumns(
            site=names.sites(origins.site),
            op=names.strings(at_rows(trace.ops.name, origins.op)),
            category=names.strings(origins.category),
            module=names.strings(origins.module),
        ),
        tensors=tensors,
        uses=payload.UseColumns(op_of_use, accesses.role),
        ops=payload.OpColumns(
            relative(ops.begin_ns, begin), names.strings(ops.name), names.sites(ops.site)
        ),
        groupings=groupings(trace, moments, spans, examples),
        segments=_segments(trace, device, moments, limit),
        ooms=_failed_requests(trace, device, moments),
        highlights=[np.flatnonzero(np.isin(listed, rows)).tolist() for rows in highlights],
        some_highlights=[len(rows) >= MAX_FINDING_BLOCKS for rows in highlights],
        all_blocks=count,
        every_block=count <= limit,
    )


def _blocks(
    trace: Trace, spans: Spans, origin: Column, names: Renumbering, times: Column
) -> payload.BlockColumns:
    blocks, listed, begin = trace.blocks.take(spans.block), spans.summed == 0, trace.span()[0]

    def lag(events: Column, moments: Column) -> Column:
        """Nearly always zero, since the event is what made the moment."""
        nearest = times[np.minimum(moments, len(times) - 1)]
        return (relative(events, begin) - nearest) * (is_time(events) & listed)

    return payload.BlockColumns(
        first=spans.first,
        length=spans.last - spans.first,
        size=spans.size,
        summed=spans.summed,
        origin=origin,
        alloc_lag=lag(blocks.alloc_ns, spans.first),
        free_lag=lag(blocks.free_ns, spans.last),
        earlier=(blocks.alloc_ns == BEFORE) & listed,
        freed=(blocks.free_ns != NEVER) & listed,
        free_site=names.sites(blocks.free_site * listed),
        process=blocks.process * listed,
        address=_low_bits(blocks.address) * listed,
        address_top=(blocks.address >> np.uint64(_ADDRESS_BITS)) * listed,
    )


def _low_bits(addresses: Column) -> Column:
    return addresses & np.uint64(2**_ADDRESS_BITS - 1)


def uses_of(trace: Trace, rows: Column, limit: int) -> tuple[payload.TensorColumns, Accesses]:
    """Each block as it was first seen, and its earliest and latest uses: about `limit` in all.

    A row of -1 stands for no block.
    """
    position = np.full(len(trace.blocks) + 1, -1, np.int32)
    position[rows] = np.arange(len(rows))
    accesses = accesses_of(trace, rows)
    layout = first_layouts(accesses, rows)
    found = np.flatnonzero((accesses.role < Role.VIEW) & (accesses.op >= 0))
    found = found[np.argsort(position[accesses.block[found]], kind="stable")]
    block = position[accesses.block[found]]
    total = np.bincount(block, minlength=len(rows))
    most = _MOST_USES_A_BLOCK
    while most > 2 and np.minimum(total, most).sum() > limit:
        most -= 2
    turn = np.arange(len(found)) - (np.cumsum(total) - total)[block]
    kept = (turn < most // 2) | (turn >= total[block] - most // 2)
    return payload.TensorColumns(layout, total, np.minimum(total, most)), accesses.take(found[kept])


def _segments(
    trace: Trace, device: str, moments: Moments, limit: int
) -> payload.SegmentColumns | None:
    segments = on_device(trace, trace.segments, device)
    first = np.searchsorted(moments.times, segments.alloc_ns)
    last = np.searchsorted(moments.times, segments.free_ns)
    rows = np.flatnonzero((first < last) & (segments.address > 0))
    if not len(rows):
        return None
    kept = rows[np.argsort(first[rows] - last[rows], kind="stable")[:limit]]
    kept = kept[np.lexsort((segments.address[kept], segments.process[kept]))]
    return payload.SegmentColumns(
        first=first[kept],
        last=last[kept],
        size=segments.size[kept],
        address=_low_bits(segments.address[kept]),
        process=segments.process[kept],
        expandable=segments.expandable[kept],
        left_out=len(rows) - len(kept),
    )


def _failed_requests(trace: Trace, device: str, moments: Moments) -> list[payload.FailedRequest]:
    ooms = on_device(trace, trace.ooms, device)
    ooms = ooms.take(slice(-_MOST_OOMS, None))
    at = np.maximum(np.searchsorted(moments.times, ooms.time_ns, "right") - 1, 0)
    return list(map(payload.FailedRequest, at.tolist(), ooms.size.tolist()))
