"""Tell the operators' workspace from tensors, where a dump labels both as PTA."""

from __future__ import annotations

import numpy as np

from opscope.formats.memscope.events import Allocator, Events, Kind
from opscope.trace.columns import group_ids
from opscope.trace.lookup import at_rows
from opscope.trace.table import Column


def relabel_workspace(rows: Events, partner: Column) -> None:
    """Recent dumps call the workspace allocator PTA too, but it has counters of its own.

    A block that is all that its pool holds cannot share that pool with other live blocks.
    """
    pta = rows.allocator == Allocator.PTA
    alone = pta & (rows.kind == Kind.MALLOC) & (rows.used == rows.size)
    if not alone.any():
        return
    groups = group_ids(rows.process, rows.device)
    others = pta & ~alone & ~((partner >= 0) & alone[partner]) & (rows.used >= 0)
    for group in np.unique(groups[alone]):
        counters = np.flatnonzero(others & (groups == group))
        candidates = np.flatnonzero(alone & (groups == group))
        chosen = _beside_live_blocks(rows, partner, candidates, counters)
        rows.allocator[chosen] = Allocator.WORKSPACE
        frees = partner[chosen][partner[chosen] >= 0]
        rows.allocator[frees[rows.kind[frees] == Kind.FREE]] = Allocator.WORKSPACE


def _beside_live_blocks(
    rows: Events, partner: Column, candidates: Column, counters: Column
) -> Column:
    """The candidates that were allocated while the tensors' pool was not empty.

    One that is not chosen is in that pool, so its free can empty it after the last of `counters`.
    """
    latest = at_rows(counters, np.searchsorted(counters, candidates) - 1, -1)
    before = np.where(latest >= 0, rows.used[latest], 0)
    chosen, free, outdated = [], -1, -1
    for row, counter, used in zip(
        candidates.tolist(), latest.tolist(), before.tolist(), strict=True
    ):
        if counter < free < row and rows.kind[free] == Kind.FREE and rows.size[free] == used:
            outdated = counter
        if used > 0 and counter != outdated:
            chosen.append(row)
        elif free < row:
            free = int(partner[row])
    return np.array(chosen, np.int64)
