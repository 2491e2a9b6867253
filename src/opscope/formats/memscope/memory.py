"""From MALLOC and FREE rows to blocks, segments and levels.

Driver (HAL) allocations back the pools at the same addresses, so on a device with a pool they
are segments and the driver's level. On a device without one they are the blocks.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from dataclasses import replace

import numpy as np

from opscope._codes import Origin
from opscope._units import format_bytes
from opscope.formats.memscope.events import Allocator, Events, Kind, group_ids
from opscope.formats.memscope.operators import op_of
from opscope.trace.model import BEFORE, NEVER, Blocks, Levels, Segments, Trace
from opscope.trace.table import Column

_DEFAULT_CATEGORIES = {Allocator.WORKSPACE: "workspace", Allocator.ATB: "ATB"}
_DRIFT_WORTH_A_CAVEAT = 0.01  # of the peak


def add_memory(events: Events, trace: Trace) -> None:
    rows = events.of(Kind.MALLOC, Kind.FREE)
    if not len(rows):
        return
    trace.features.add("allocations")
    rows = _without_exit_frees(rows)
    rows.size = np.where(rows.size < -(2**62), 0, np.abs(rows.size))
    rows.device = np.where(rows.allocator == Allocator.HOST, trace.strings.add("cpu"), rows.device)
    rows, partner = _pair(rows)
    _relabel_workspace(rows, partner)
    rows.detail = _categories(rows, trace)
    pool = rows.allocator >= Allocator.PTA
    driver = (rows.allocator == Allocator.HAL) & np.isin(rows.device, rows.device[pool])
    # A free without its allocation gives a block from before the dump, if it says how large.
    own = (rows.device > 0) & (rows.size > 0) & ((rows.kind == Kind.MALLOC) | (partner < 0))
    counted = own & ~driver
    if (atb := np.flatnonzero(counted & (rows.allocator == Allocator.ATB))).size:
        # ATB can carve its pool out of a tensor, which is counted already.
        tensors = _blocks(rows, partner, counted & (rows.allocator == Allocator.PTA), trace)
        counted[atb] = containing(tensors, rows.take(atb)) < 0

    blocks = _blocks(rows, partner, counted, trace)
    reservations = _blocks(rows, partner, own & driver, trace)
    changing = counted | ((partner >= 0) & counted[partner])
    levels, opening = _pool_levels(rows.take(changing), blocks, trace)
    trace.blocks = Blocks.concatenate([blocks, *opening])
    levels += _driver_levels(reservations)
    trace.levels = Levels.concatenate(levels)
    # With some segments or blocks from before the dump, the gaps between blocks would be wrong.
    if len(reservations) and not opening:
        _add_segments(reservations, rows.take(counted & pool), trace)


def containing(blocks: Blocks, events: Events) -> Column:
    """For each event, the block of its process that is live then and holds its address, or -1."""
    count = len(blocks)
    times = np.concatenate([blocks.alloc_ns, events.time_ns, blocks.free_ns])
    starts, addresses = (
        _located(blocks.process, blocks.address),
        _located(events.process, events.address),
    )
    sizes, frees_from = blocks.size.tolist(), count + len(events)
    found = [-1] * len(events)
    live: list[int] = []
    block_at: dict[int, int] = {}
    order = np.argsort(times, kind="stable")
    for row in order[times[order] <= events.time_ns.max(initial=BEFORE)].tolist():
        if row < count:
            if starts[row] not in block_at:
                insort(live, starts[row])
            block_at[starts[row]] = row
        elif row < frees_from:
            address = addresses[row - count]
            if position := bisect_right(live, address):
                block = block_at[live[position - 1]]
                if address < starts[block] + sizes[block]:
                    found[row - count] = block
        elif block_at.get(start := starts[row - frees_from]) == row - frees_from:
            del block_at[start], live[bisect_left(live, start)]
    return np.array(found, np.int64)


def _located(process: Column, address: Column) -> list[int]:
    if not process.any():
        return address.tolist()
    return [(p << 65) + a for p, a in zip(process.tolist(), address.tolist(), strict=True)]


def _without_exit_frees(rows: Events) -> Events:
    """The tool closes every live block when the process exits. Those blocks were never freed."""
    last_real = np.full(rows.process.max() + 1, BEFORE)
    np.maximum.at(last_real, rows.process[~rows.shadow], rows.time_ns[~rows.shadow])
    made_up = rows.shadow & (rows.kind == Kind.FREE) & (rows.time_ns > last_real[rows.process])
    return rows.take(~made_up)


def _pair(rows: Events) -> tuple[Events, Column]:
    """For each allocation the row that ends it, for each free the allocation, or -1.

    An allocation at a live address ends the block there: the dump lost its free.
    """
    host_or_driver = np.maximum(rows.allocator, Allocator.HOST)  # a HAL free can end a pinned block
    keys = group_ids(rows.process, host_or_driver, rows.address)
    # Addresses are unique in a process, unless a pool numbers each device's from the same base.
    pool_device = np.where(rows.allocator >= Allocator.PTA, rows.device, 0)
    devices = np.unique(pool_device[rows.allocator >= Allocator.PTA])
    if len(devices) > 1 and devices.all():
        keys = group_ids(keys, pool_device)
    order = np.argsort(keys, kind="stable")
    follows = (keys[order][1:] == keys[order][:-1]) & (rows.kind[order][:-1] == Kind.MALLOC)
    begins, ends = order[:-1][follows], order[1:][follows]
    partner = np.full(len(rows), -1)
    partner[begins] = ends
    freed = rows.kind[ends] == Kind.FREE
    begins, ends = begins[freed], ends[freed]
    partner[ends] = begins
    rows.device[ends], rows.size[ends] = rows.device[begins], rows.size[begins]
    # Only the first event at an address can be the free of an earlier block.
    again = order[1:][keys[order][1:] == keys[order][:-1]]
    rows.size[again[(rows.kind[again] == Kind.FREE) & (partner[again] < 0)]] = 0
    return rows, partner


def _relabel_workspace(rows: Events, partner: Column) -> None:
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
    latest = np.append(counters, -1)[np.searchsorted(counters, candidates) - 1]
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


def _categories(rows: Events, trace: Trace) -> Column:
    category = rows.detail
    for allocator, name in _DEFAULT_CATEGORIES.items():
        if (unlabelled := (rows.allocator == allocator) & (category == 0)).any():
            category = np.where(unlabelled, trace.strings.add(name), category)
    return category


def _blocks(rows: Events, partner: Column, chosen: Column, trace: Trace) -> Blocks:
    own, ends = rows.take(chosen), partner[chosen]
    earlier = own.kind == Kind.FREE
    op = np.where(earlier, -1, op_of(trace.ops, own))
    site = np.where(own.site > 0, own.site, np.append(trace.ops.site, 0)[op])
    freed = (ends >= 0) & (rows.kind[ends] == Kind.FREE)
    return Blocks(
        size=own.size,
        device=own.device,
        address=own.address,
        alloc_ns=np.where(earlier, BEFORE, own.time_ns),
        free_ns=np.select([earlier, ends >= 0], [own.time_ns, rows.time_ns[ends]], NEVER),
        site=np.where(earlier, 0, site),
        free_site=np.select([earlier, freed], [own.site, rows.site[ends]], 0),
        op=op,
        process=own.process,
        origin=np.where(earlier | own.shadow, Origin.EARLIER, Origin.ALLOCATED),
        category=own.detail,
    )


def _pool_levels(rows: Events, blocks: Blocks, trace: Trace) -> tuple[list[Levels], list[Blocks]]:
    """The pools' own counters, and a block for what each pool held when the dump began."""
    levels, opening, doubted = [], [], set()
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
            doubted.add(int(device[0]))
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
        part if part.device[0] in doubted else replace(part, allocated=np.full(len(part), -1))
        for part in levels
    ]
    return [part.take((part.allocated >= 0) | (part.reserved >= 0)) for part in kept], opening


def _carried(values: Column, known: Column, first: int) -> Column:
    """Each row's value is that of the last known row."""
    return np.append(first, values[known])[np.cumsum(known)]


def _driver_levels(reservations: Blocks) -> list[Levels]:
    levels = []
    groups = group_ids(reservations.process, reservations.device)
    for group in np.unique(groups):
        own = reservations.take(groups == group)
        times = np.concatenate([own.alloc_ns, own.free_ns])
        order = np.argsort(times, kind="stable")[: (times != NEVER).sum()]
        level = np.cumsum(np.concatenate([own.size, -own.size])[order])
        levels.append(Levels(times[order], own.device[0], own.process[0], driver=level))
    return levels


def _add_segments(reservations: Blocks, pooled: Events, trace: Trace) -> None:
    """The driver's allocations that pool blocks lie in. The runtime keeps others for itself."""
    holder = containing(reservations, pooled)
    if not len(holder) or (holder < 0).any():
        return
    held = reservations.take(np.unique(holder))
    trace.segments = Segments(
        held.size, held.device, held.address, held.alloc_ns, held.free_ns, held.site, held.process
    )
    trace.features.add("segments")
