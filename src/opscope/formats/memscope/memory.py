"""From MALLOC and FREE rows to blocks, segments and levels.

Driver (HAL) allocations back the pools at the same addresses, so on a device with a pool they
give the driver's level, and each is a segment or else a driver block. On a device without a pool
they are the blocks.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort

import numpy as np

from opscope.formats.cells import MISSING
from opscope.formats.lifetimes import lifetimes, partners
from opscope.formats.memscope.events import Allocator, Events, Kind
from opscope.formats.memscope.levels import driver_levels, pool_levels
from opscope.formats.memscope.operators import op_of
from opscope.formats.memscope.workspace import relabel_workspace
from opscope.log.codes import Origin
from opscope.trace.columns import group_ids, groups, occurrence
from opscope.trace.lookup import at_rows
from opscope.trace.model import BEFORE, Blocks, Levels, Segments, Trace
from opscope.trace.table import Column

_DEFAULT_CATEGORIES = {Allocator.WORKSPACE: "workspace", Allocator.ATB: "ATB"}
_SEGMENT_COLUMNS = ("size", "device", "address", "alloc_ns", "free_ns", "site", "process")


def add_memory(events: Events, trace: Trace) -> None:
    rows = events.of(Kind.MALLOC, Kind.FREE)
    if not len(rows):
        return
    trace.features.add("allocations")
    rows = _without_exit_frees(rows)
    rows.size = np.where(rows.size == MISSING, 0, np.abs(rows.size))
    rows.device = np.where(rows.allocator == Allocator.HOST, trace.strings.add("cpu"), rows.device)
    partner = _pair(rows)
    relabel_workspace(rows, partner)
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
    levels, opening = pool_levels(rows.take(changing), blocks, trace)
    trace.blocks = Blocks.concatenate([blocks, *opening])
    levels += driver_levels(reservations)
    trace.levels = Levels.concatenate(levels)
    if len(reservations):
        holder = containing(reservations, rows.take(counted & pool))
        backs_pool = np.isin(np.arange(len(reservations)), holder)
        if (holder < 0).any():
            backs_pool |= _grows_pool(reservations, rows.take(pool))
        elif len(holder) and not opening:  # else the gaps between blocks would be wrong
            held = reservations.take(backs_pool).columns()
            trace.segments = Segments(**{name: held[name] for name in _SEGMENT_COLUMNS})
            trace.features.add("segments")
        trace.driver_blocks = reservations.take(~backs_pool)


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


def _pair(rows: Events) -> Column:
    """Each row's partner. A free takes its allocation's device and size, which it may lack."""
    host_or_driver = np.maximum(rows.allocator, Allocator.HOST)  # a HAL free can end a pinned block
    keys = group_ids(rows.process, host_or_driver, rows.address)
    # Addresses are unique in a process, unless a pool numbers each device's from the same base.
    pool_device = np.where(rows.allocator >= Allocator.PTA, rows.device, 0)
    devices = np.unique(pool_device[rows.allocator >= Allocator.PTA])
    if len(devices) > 1 and devices.all():
        keys = group_ids(keys, pool_device)
    frees = rows.kind == Kind.FREE
    partner = partners(~frees, keys)
    paired = frees & (partner >= 0)
    rows.device[paired], rows.size[paired] = (
        rows.device[partner[paired]],
        rows.size[partner[paired]],
    )
    # Only the first event at an address can be the free of an earlier block.
    rows.size[frees & ~paired & (occurrence(keys) > 0)] = 0
    return partner


def _categories(rows: Events, trace: Trace) -> Column:
    category = rows.detail
    for allocator, name in _DEFAULT_CATEGORIES.items():
        if (unlabelled := (rows.allocator == allocator) & (category == 0)).any():
            category = np.where(unlabelled, trace.strings.add(name), category)
    return category


def _blocks(rows: Events, partner: Column, chosen: Column, trace: Trace) -> Blocks:
    own, allocates = rows.take(chosen), rows.kind == Kind.MALLOC
    life = lifetimes(np.flatnonzero(chosen), allocates, partner, rows.time_ns, rows.site)
    op = np.where(allocates[chosen], op_of(trace.ops, own), -1)
    life["site"] = np.where(life["site"] > 0, life["site"], at_rows(trace.ops.site, op))
    life["origin"][own.shadow] = Origin.EARLIER
    return Blocks(
        own.size, own.device, own.address, op=op, process=own.process, category=own.detail, **life
    )


def _grows_pool(reservations: Blocks, events: Events) -> Column:
    """An expandable segment's pages have addresses of their own, so only its growth shows them.

    They are the last to be reserved before the event at which the pool's total rises by as much.
    """
    pages = np.zeros(len(reservations), bool)
    events = events.take(events.total >= 0)
    for row in groups(events.process, events.device, events.allocator)[0]:
        process, device = events.process[row], events.device[row]
        same = (events.process == process) & (events.device == device)
        pool = events.take(same & (events.allocator == events.allocator[row]))
        own = np.flatnonzero((reservations.process == process) & (reservations.device == device))
        own = own[reservations.alloc_ns[own] != BEFORE]
        following = np.searchsorted(pool.time_ns, reservations.alloc_ns[own])
        growth = np.append(np.diff(pool.total, prepend=0), 0)[following]
        reserved = np.cumsum(reservations.size[own])
        later = reserved[np.searchsorted(following, following, "right") - 1] - reserved
        pages[own] |= later < growth
    return pages
