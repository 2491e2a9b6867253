"""The totals of each process and device: the pools' own counters, and the driver's sum."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from opscope.common.units import format_bytes
from opscope.formats.memscope.events import Allocator, Events, Kind
from opscope.log.codes import Origin
from opscope.trace.columns import group_ids
from opscope.trace.model import BEFORE, NEVER, Blocks, Levels, Trace
from opscope.trace.table import Column

_DRIFT_WORTH_A_CAVEAT = 0.01  # of the peak


def pool_levels(rows: Events, blocks: Blocks, trace: Trace) -> tuple[list[Levels], list[Blocks]]:
    """The pools' own counters, and a block for what each pool held when the dump began.

    A counter differs from the sum of the rows by what the pool held at first, which is `unseen`.
    Where rows are missing, that difference changes: the `drift`.
    """
    levels, opening, drifting = [], [], set()
    groups = group_ids(rows.process, rows.device)
    for group in np.unique(groups):
        own = rows.take(groups == group)
        device, process = own.device[:1], own.process[:1]
        change = np.where(own.kind == Kind.MALLOC, own.size, -own.size)
        allocated, reserved = np.cumsum(change), np.zeros(len(own), np.int64)
        mine = (blocks.device == device) & (blocks.process == process)
        seen_earlier = int(blocks.size[mine & (blocks.alloc_ns == BEFORE)].sum())
        unseen, drift = 0, np.zeros(len(own), np.int64)
        for allocator in np.unique(own.allocator[own.allocator >= Allocator.PTA]):
            pool = own.allocator == allocator
            reserved += _carried(own.total, pool & (own.total >= 0), 0)
            if (known := pool & (own.used >= 0)).any():
                offset = own.used - np.cumsum(change * pool)
                unseen += (first := int(offset[known.argmax()]))
                drift += _carried(offset, known, first) - first
        start = max(unseen, seen_earlier) if not drift.any() or not unseen else unseen
        if unseen > seen_earlier:
            size = np.array([unseen - seen_earlier])
            opening.append(Blocks(size, device, process=process, origin=np.array([Origin.EARLIER])))
        allocated += drift + start
        if drift.any():
            drifting.add(int(device[0]))
        if (worst := int(np.abs(drift).max())) > _DRIFT_WORTH_A_CAVEAT * allocated.max():
            trace.caveats.append(
                f"On {trace.strings[device[0]]}, rows are missing for up to {format_bytes(worst)}:"
                " the peak is from the pool's own counter."
            )
        levels.append(
            Levels(
                time_ns=np.append(BEFORE, own.time_ns),
                device=np.repeat(device, len(own) + 1),
                process=np.repeat(process, len(own) + 1),
                allocated=np.append(start, allocated).clip(0),
                reserved=np.append(-1, np.where(reserved > 0, reserved, -1)),
            )
        )
    # Where the blocks add up to the counter, they say the same and more.
    kept = [
        part if part.device[0] in drifting else replace(part, allocated=np.full(len(part), -1))
        for part in levels
    ]
    return [part.take((part.allocated >= 0) | (part.reserved >= 0)) for part in kept], opening


def _carried(values: Column, known: Column, first: int) -> Column:
    """Each row's value is that of the last known row."""
    return np.append(first, values[known])[np.cumsum(known)]


def driver_levels(reservations: Blocks) -> list[Levels]:
    levels = []
    groups = group_ids(reservations.process, reservations.device)
    for group in np.unique(groups):
        own = reservations.take(groups == group)
        times = np.concatenate([own.alloc_ns, own.free_ns])
        order = np.argsort(times, kind="stable")[: (times != NEVER).sum()]
        level = np.cumsum(np.concatenate([own.size, -own.size])[order])
        levels.append(Levels(times[order], own.device[0], own.process[0], driver=level))
    return levels
