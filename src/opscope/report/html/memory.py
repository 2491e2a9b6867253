"""One device's memory, in the columns that web/src/data.ts describes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from opscope.analysis.overview.bands import groupings
from opscope.analysis.overview.moments import Moments, every_moment
from opscope.analysis.overview.selection import Spans, origins_of, select
from opscope.analysis.overview.uses import uses_of
from opscope.analysis.timeline import counted_blocks
from opscope.report.html.catalogue import Catalogue
from opscope.report.html.packing import Steps
from opscope.report.source import short_place, source_line
from opscope.trace.lookup import at_rows
from opscope.trace.model import BEFORE, NEVER, Trace, is_time
from opscope.trace.table import Column

_USES_A_BLOCK = 3  # on average, where a trace fills the page
_MOST_OOMS = 100
_ADDRESS_BITS = 48  # the rest go in a column of their own, since a double holds only 53


def memory_data(
    trace: Trace,
    device: str,
    catalogue: Catalogue,
    highlights: Sequence[Sequence[int]],
    limit: int,
) -> dict[str, Any]:
    """`highlights` has the block rows of each finding. At most `limit` blocks are listed."""
    begin, end = trace.span()
    pinned = np.array([row for rows in highlights for row in rows], np.int64)
    everything = every_moment(trace, device, end)
    moments, spans = select(trace, device, everything, pinned, limit)
    count = int(counted_blocks(trace, device).sum())
    listed = np.where(spans.summed == 0, spans.block, -1)
    times = relative(moments.times, begin)
    _, examples, origin = np.unique(
        origins_of(trace, spans.block), return_index=True, return_inverse=True
    )
    return {
        "moments": {
            "time": Steps(times),
            "order": Steps(moments.order),
            "allocated": Steps(moments.allocated),
            "reserved": None if moments.reserved is None else Steps(moments.reserved),
        },
        "blocks": _blocks(trace, spans, catalogue, times, begin) | {"origin": origin},
        "origins": _origins(trace, spans.block[examples], catalogue),
        **_uses(trace, listed, catalogue, begin, _USES_A_BLOCK * limit),
        "groupings": [
            {
                "name": name,
                "labels": [_label(key, begin) for key in bands.keys],
                "band": bands.of_span[examples],
            }
            for name, bands in groupings(trace, moments, spans).items()
        ],
        "segments": _segments(trace, device, moments, limit),
        "ooms": _ooms(trace, device, moments),
        "highlights": [np.flatnonzero(np.isin(listed, rows)).tolist() for rows in highlights],
        "allBlocks": count,
        "everyBlock": count <= limit,
    }


def relative(times: Column, begin_ns: int) -> Column:
    """Time since the trace began, which fits a double where time since 1970 does not."""
    return np.maximum(times - begin_ns, 0)


def _label(key: str | tuple[str, int], begin_ns: int) -> dict[str, str]:
    if isinstance(key, str):
        return {"name": key, "code": ""}
    return {"name": short_place(*key), "code": source_line(*key, begin_ns)}


def _blocks(
    trace: Trace, spans: Spans, catalogue: Catalogue, times: Column, begin_ns: int
) -> dict[str, Any]:
    blocks, listed = trace.blocks.take(spans.block), spans.summed == 0

    def lag(events: Column, moments: Column) -> Column:
        """Nearly always zero, since the event is what made the moment."""
        nearest = times[np.minimum(moments, len(times) - 1)]
        return (relative(events, begin_ns) - nearest) * (is_time(events) & listed)

    return {
        "first": Steps(spans.first),
        "length": spans.last - spans.first,
        "size": spans.size,
        "summed": spans.summed,
        "allocLag": lag(blocks.alloc_ns, spans.first),
        "freeLag": lag(blocks.free_ns, spans.last),
        "earlier": (blocks.alloc_ns == BEFORE) & listed,
        "freed": (blocks.free_ns != NEVER) & listed,
        "freeSite": catalogue.sites(blocks.free_site * listed),
        "process": blocks.process * listed,
        "address": _low_bits(blocks.address) * listed,
        "addressTop": (blocks.address >> np.uint64(_ADDRESS_BITS)) * listed,
    }


def _origins(trace: Trace, rows: Column, catalogue: Catalogue) -> dict[str, Column]:
    blocks = trace.blocks.take(rows)
    return {
        "site": catalogue.sites(blocks.site),
        "op": catalogue.strings(at_rows(trace.ops.name, blocks.op)),
        "category": catalogue.strings(blocks.category),
        "module": catalogue.strings(blocks.module),
    }


def _low_bits(addresses: Column) -> Column:
    return addresses & np.uint64(2**_ADDRESS_BITS - 1)


def _uses(
    trace: Trace, rows: Column, catalogue: Catalogue, begin_ns: int, limit: int
) -> dict[str, Any]:
    uses = uses_of(trace, rows, limit)
    op_rows, op_of_use = np.unique(uses.accesses.op, return_inverse=True)
    ops = trace.ops.take(op_rows)
    return {
        "tensors": {
            "layout": catalogue.layouts(uses.layout),
            "uses": uses.total,
            "usesShown": uses.shown,
        },
        "uses": {"op": Steps(op_of_use), "role": uses.accesses.role},
        "ops": {
            "time": Steps(relative(ops.begin_ns, begin_ns)),
            "name": catalogue.strings(ops.name),
            "site": catalogue.sites(ops.site),
        },
    }


def _segments(trace: Trace, device: str, moments: Moments, limit: int) -> dict[str, Any] | None:
    segments = trace.segments.take(trace.segments.device == trace.strings.find(device))
    first = np.searchsorted(moments.times, segments.alloc_ns)
    last = np.searchsorted(moments.times, segments.free_ns)
    rows = np.flatnonzero((first < last) & (segments.address > 0))
    if not len(rows):
        return None
    kept = rows[np.argsort(first[rows] - last[rows], kind="stable")[:limit]]
    kept = kept[np.lexsort((segments.address[kept], segments.process[kept]))]
    return {
        "first": first[kept],
        "last": last[kept],
        "size": segments.size[kept],
        "address": Steps(_low_bits(segments.address[kept])),
        "process": segments.process[kept],
        "expandable": segments.expandable[kept],
        "leftOut": len(rows) - len(kept),
    }


def _ooms(trace: Trace, device: str, moments: Moments) -> list[dict[str, int]]:
    ooms = trace.ooms.take(trace.ooms.device == trace.strings.find(device))
    ooms = ooms.take(slice(-_MOST_OOMS, None))
    at = np.maximum(np.searchsorted(moments.times, ooms.time_ns, "right") - 1, 0)
    return [{"moment": m, "size": s} for m, s in zip(at.tolist(), ooms.size.tolist(), strict=True)]
