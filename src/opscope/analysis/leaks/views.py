"""Small views that keep large storages alive."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from opscope.analysis.leaks.notes import Holder, Sample
from opscope.analysis.leaks.piles import Pile
from opscope.analysis.leaks.thresholds import Thresholds
from opscope.analysis.leaks.use import Uses
from opscope.analysis.study import Study
from opscope.trace.model import Trace
from opscope.trace.sites import Frame
from opscope.trace.table import Column


class Pin(NamedTuple):
    wasted: int
    viewed: int  # bytes of one storage
    storage: int
    made: Frame | None  # the line whose operator made the view


def lasting(
    trace: Trace, site: int, rows: Column, sightings: list[tuple[Holder, Sample]], step_ends: Column
) -> list[Pile]:
    """The few blocks of a site that were seen, if they stay for at least half of the steps."""
    blocks = trace.blocks
    serials = [serial for _, seen in sightings for serial in seen.serials]
    rows = rows[np.isin(blocks.serial[rows], serials)]
    first, last = (np.searchsorted(step_ends, t[rows]) for t in (blocks.alloc_ns, blocks.free_ns))
    rows = rows[last - first >= max(len(step_ends) / 2, 3)]
    if not len(rows):
        return []
    made, size = blocks.alloc_ns[rows], int(blocks.size[rows].sum())
    times = int(made[0]), int(made[-1]), int(blocks.free_ns[rows].min())
    return [Pile(site, rows, np.arange(len(rows)), False, len(rows), 0.0, size, *times)]


def pin(study: Study, uses: Uses, pile: Pile, seen: Sample) -> Pin | None:
    trace, ratio = study.trace, study.options.of(Thresholds).pinned_view_ratio
    blocks, accesses = trace.blocks, trace.accesses
    viewed = dict(zip(seen.serials, seen.viewed, strict=True))
    rows = pile.rows[np.isin(blocks.serial[pile.rows], seen.serials)]
    if not len(rows):
        return None
    sizes = blocks.size[rows]
    parts = np.array([viewed[serial] for serial in blocks.serial[rows].tolist()], float)
    if (parts * ratio > sizes).any():
        return None
    # A use of more than the views shows a holder that the scan did not see.
    if len(pile.rows) > 1 and uses.needed(pile, least_bytes=2 * parts.max() + 1):
        return None
    own, _ = uses.of(rows[:1])
    sites, touched = trace.ops.site[accesses.op[own]], uses.layout_bytes[accesses.layout[own]]
    if (uses.backward[sites] & (touched > 2 * parts[0])).any():
        return None  # the graph needs all of it anyway
    small = sites[touched == parts[0]]
    made = trace.sites[small[0]].location if len(small) else None
    wasted = round(pile.bytes * (1 - parts.sum() / max(sizes.sum(), 1)))
    return Pin(wasted, int(parts[0]), int(sizes[0]), made)


def together(first: Pin | None, second: Pin | None) -> Pin | None:
    if first and second:
        return first._replace(wasted=first.wasted + second.wasted)
    return first or second
