"""Completes a process's Trace with its failed allocations, and what its device adapters noted.

An allocator that is followed by its history is logged twice: as the storages that operators met,
which accesses and tags refer to, and as the exact blocks. They are joined here by address and time.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from opscope.log.codes import Origin
from opscope.log.notes.devices import (
    Attached,
    Card,
    DriverTotal,
    OomDetail,
    PrivateSegment,
    Workspace,
)
from opscope.log.reader.definitions import Definitions
from opscope.trace.lookup import at_rows
from opscope.trace.model import (
    BEFORE,
    NEVER,
    WORKSPACE,
    Accesses,
    Blocks,
    Hardware,
    Levels,
    Ooms,
    Ops,
    Trace,
    Values,
    is_time,
)
from opscope.trace.notes import notes_of
from opscope.trace.sites import WORKSPACE_FRAME, Site
from opscope.trace.table import Column


def read_ooms(trace: Trace, definitions: Definitions) -> None:
    if not definitions.ooms:
        return
    time_ns, site, thread, device, size, device_free, stream = np.array(definitions.ooms).T
    op = np.full(len(time_ns), -1)
    for failing in np.unique(thread):
        op[thread == failing] = _op_in_flight(trace.ops, failing, time_ns[thread == failing])
    trace.ooms = Ooms(
        time_ns=time_ns,
        size=size,
        device=definitions.translate("device", device),
        device_free=device_free,
        stream=stream,
        site=definitions.translate("site", site),
        op=op,
    )


def apply_device_notes(trace: Trace) -> None:
    for note in notes_of(trace, Attached):
        used = np.union1d(trace.blocks.device, trace.segments.device).tolist()
        devices = [each for each in used if trace.strings[each].startswith(f"{note.data.type}:")]
        _backdate_segments(trace, devices, note.time_ns)
        for device in devices if note.data.history else ():
            _join_sightings(trace, device)
            _mark_workspaces(trace, _like_workspaces(trace, device, note.data.workspace_sizes))
    _note_hardware(trace)
    _add_driver_totals(trace)
    _add_pools(trace)
    _add_oom_details(trace)
    if serials := [note.data.serial % NEVER for note in notes_of(trace, Workspace)]:
        _mark_workspaces(trace, np.flatnonzero(np.isin(trace.blocks.serial, serials)))


def _note_hardware(trace: Trace) -> None:
    hardware = trace.processes[0].hardware
    for card in notes_of(trace, Card):
        hardware[card.data.device] = Hardware(card.data.uuid, card.data.capacity)
    for total in notes_of(trace, DriverTotal):
        known = hardware.get(total.data.device)
        if known and known.capacity is None:
            hardware[total.data.device] = known._replace(capacity=total.data.capacity)


def _add_driver_totals(trace: Trace) -> None:
    rows = [
        (note.time_ns, trace.strings.add(note.data.device), note.data.bytes)
        for note in notes_of(trace, DriverTotal)
        if 0 <= note.data.bytes < NEVER
    ]
    if rows:
        times, devices, used = np.array(rows).T
        levels = Levels.concatenate([trace.levels, Levels(times, devices, driver=used)])
        trace.levels = levels.take(np.argsort(levels.time_ns, kind="stable"))


def _add_pools(trace: Trace) -> None:
    pools = {note.data.serial: note.data.pool % NEVER for note in notes_of(trace, PrivateSegment)}
    if pools:
        column = [pools.get(serial, 0) for serial in trace.segments.serial.tolist()]
        trace.segments = replace(trace.segments, pool=np.array(column, np.int64))


def _add_oom_details(trace: Trace) -> None:
    ooms = trace.ooms
    order = np.argsort(ooms.time_ns)
    times, pool, limit = ooms.time_ns[order], np.array(ooms.pool), np.array(ooms.limit)
    for note in notes_of(trace, OomDetail):
        latest = order[: np.searchsorted(times, note.time_ns, "right")][-1:]
        for column, value in ((pool, note.data.pool), (limit, note.data.limit)):
            if value is not None:
                column[latest] = value % NEVER
    trace.ooms = replace(ooms, pool=pool, limit=limit)


def _like_workspaces(trace: Trace, device: int, sizes: tuple[int, ...]) -> Column:
    """A history has no C++ stacks. A workspace outlives its operator, and is never a tensor."""
    blocks, ops = trace.blocks, trace.ops
    rows = np.flatnonzero(
        (blocks.device == device) & (blocks.op >= 0) & np.isin(blocks.size, sizes)
    )
    rows = rows[blocks.free_ns[rows] > ops.end_ns[blocks.op[rows]]]
    rows = rows[~np.isin(rows, trace.accesses.block)]
    # What an operator saves for a backward that never runs looks the same, but recurs.
    rows = rows[np.argsort(-blocks.free_ns[rows], kind="stable")]
    keys = np.stack([ops.thread[blocks.op[rows]], blocks.stream[rows], blocks.size[rows]], axis=1)
    return rows[np.unique(keys, axis=0, return_index=True)[1]]


def _mark_workspaces(trace: Trace, rows: Column) -> None:
    if not len(rows):
        return
    blocks = trace.blocks
    category, site = np.array(blocks.category), np.array(blocks.site)
    category[rows] = trace.strings.add(WORKSPACE)
    for row in rows:
        site[row] = trace.sites.add(Site((WORKSPACE_FRAME, *trace.sites[site[row]].call_path)))
    trace.blocks = replace(blocks, category=category, site=site)


def _backdate_segments(trace: Trace, devices: list[int], attached_ns: int) -> None:
    """Those that the adapter found in place were reserved before the recording."""
    held = trace.segments
    found = np.isin(held.device, devices) & (held.alloc_ns <= attached_ns) & (held.site == 0)
    trace.segments = replace(held, alloc_ns=np.where(found, BEFORE, held.alloc_ns))


def _join_sightings(trace: Trace, device: int) -> None:
    blocks = Blocks(**{name: np.array(values) for name, values in trace.blocks.columns().items()})
    observed = blocks.origin == Origin.OBSERVED
    exact = np.flatnonzero((blocks.device == device) & ~observed)
    seen = np.flatnonzero((blocks.device == device) & observed)
    if not len(exact):
        return
    seen = seen[np.argsort(blocks.alloc_ns[seen], kind="stable")]
    owners = _live_at(blocks, exact, blocks.address[seen], blocks.alloc_ns[seen])
    first = np.zeros(len(seen), bool)
    first[np.unique(owners, return_index=True)[1]] = True
    first &= owners >= 0

    # After the last reading of a process that died, the storages are all there is to go by.
    read_ns = NEVER
    if trace.processes[0].state != "finished":
        times = np.append(blocks.alloc_ns[exact], blocks.free_ns[exact])
        read_ns = int(times.max(initial=BEFORE, where=is_time(times)))
        open_ended = first & (blocks.free_ns[owners] == NEVER)
        freed_ns = blocks.free_ns[seen[open_ended]]
        blocks.free_ns[owners[open_ended]] = np.maximum(freed_ns, read_ns + 1)
    unread = (blocks.alloc_ns[seen] > read_ns) & ~first
    owners[unread] = -1
    blocks.origin[seen[(owners < 0) & ~unread]] = Origin.INHERITED  # not the allocator's

    joined, owners, first = seen[owners >= 0], owners[owners >= 0], first[owners >= 0]
    blocks.serial[owners[first]] = blocks.serial[joined[first]]
    for tags in (blocks.category, blocks.module):
        tagged = tags[joined] != 0
        tags[owners[tagged]] = tags[joined[tagged]]
    _place_among_operators(trace, blocks, exact)

    kept = np.ones(len(blocks) + 1, bool)  # the spare last row is for accesses with no block
    kept[joined] = False
    owner_of = np.append(np.arange(len(blocks)), -1)
    owner_of[joined] = owners
    new_rows = np.append(np.cumsum(kept[:-1]) - 1, -1)

    def owners_of(table: Accesses | Values) -> Column:
        touched, moved = table.block, np.flatnonzero(~kept[table.block])
        # A storage can outlast its block, as when it is resized to nothing and back.
        when = np.maximum(trace.ops.begin_ns[table.op[moved]], blocks.alloc_ns[touched[moved]])
        current = _live_at(blocks, exact, blocks.address[touched[moved]], when)
        touched = owner_of[touched]
        touched[moved[current >= 0]] = current[current >= 0]
        return new_rows[touched]

    trace.accesses = replace(trace.accesses, block=owners_of(trace.accesses))
    trace.values = replace(trace.values, block=owners_of(trace.values))
    trace.blocks = blocks.take(kept[:-1])


def _live_at(blocks: Blocks, rows: Column, addresses: Column, times: Column) -> Column:
    """For each address and time, the one of `rows` that was live there, or -1."""
    order = np.lexsort(
        (np.append(blocks.alloc_ns[rows], times), np.append(blocks.address[rows], addresses))
    )
    asked = order >= len(rows)
    latest = np.maximum.accumulate(np.where(asked, -1, np.arange(len(order))))[asked]
    found = np.empty(len(times), np.int64)
    found[order[asked] - len(rows)] = np.where(
        latest >= 0, rows.take(order[latest], mode="clip"), -1
    )
    live = (blocks.address[found] == addresses) & (times < blocks.free_ns[found])
    return np.where(live, found, -1)


def _op_in_flight(ops: Ops, thread: int, times: Column) -> Column:
    """The row of the thread's operator at each time, or -1."""
    own = np.flatnonzero(ops.thread == thread)
    latest = at_rows(own, np.searchsorted(ops.begin_ns[own], times, "right") - 1, -1)
    return np.where(times <= ops.end_ns[latest], latest, -1) if len(own) else latest


def _place_among_operators(trace: Trace, blocks: Blocks, rows: Column) -> None:
    """Give each block the operator in flight at its time, and that one's fuller site."""
    blocks.op[rows] = -1
    ops, rows = trace.ops, rows[blocks.alloc_ns[rows] != BEFORE]
    for thread in np.unique(ops.thread):
        op = _op_in_flight(ops, thread, blocks.alloc_ns[rows])
        inside = (op >= 0) & (blocks.op[rows] < 0)
        placed, op = rows[inside], op[inside]
        pairs, pair = np.unique(
            blocks.site[placed].astype(np.int64) << 32 | ops.site[op], return_inverse=True
        )
        chosen = [_site_within(trace, key >> 32, key & 2**32 - 1) for key in pairs.tolist()]
        sites = np.array(chosen, np.int32)[pair]
        within = sites >= 0
        blocks.op[placed[within]], blocks.site[placed[within]] = op[within], sites[within]


def _site_within(trace: Trace, block_site: int, op_site: int) -> int:
    """-1 if the stacks show that the block was made between operators, as by compiled code."""
    own, called = trace.sites[block_site].stack, trace.sites[op_site]
    if not own or block_site == op_site:
        return op_site
    # On a device's autograd thread, the operator's stack goes on into the thread that called it.
    for frames in (called.stack, called.run_by_node) if called.node else (called.stack,):
        if own[max(len(own) - len(frames), 0) :] == frames:
            return trace.sites.add(called._replace(stack=own + called.stack[len(frames) :]))
    return -1
