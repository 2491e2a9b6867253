"""Blocks, levels and failures, from `[memory]` and `[OutOfMemory]` instants."""

from __future__ import annotations

import numpy as np

from opscope._codes import Origin
from opscope.formats.kineto.events import Columns
from opscope.formats.kineto.host import Host
from opscope.formats.kineto.nesting import distinct, keep, take
from opscope.trace.model import BEFORE, NEVER, Blocks, Levels, Ooms, Trace
from opscope.trace.table import Column, strictly_increasing

ROCM = 6
# c10::DeviceType. torch calls ROCm devices cuda too.
_DEVICE_TYPES = {
    0: "cpu",
    1: "cuda",
    ROCM: "cuda",
    9: "xla",
    12: "xpu",
    13: "mps",
    15: "hpu",
    19: "mtia",
    20: "privateuseone",
}


def add_memory(trace: Trace, host: Host, events: Columns, failures: Columns) -> None:
    """Uses up `events`."""
    sizes = events["size"]
    trace.counts |= {"allocations": int((sizes > 0).sum()), "frees": int((sizes < 0).sum())}
    count = len(sizes)
    del sizes
    for key in events:
        events[key] = np.append(events[key], failures[key])
    events["failed"] = np.arange(len(events["begin"])) >= count
    events["device"] = _devices(trace, events.pop("device_type"), events.pop("device_id"))
    keep(events, np.lexsort((events["begin"], events["device"])))
    events["op"] = host.operators.innermost(events["thread"], events["begin"])
    events["site"] = host.sites_at(events.pop("thread"), events["begin"])
    events["time"] = events.pop("begin")
    for rows in _runs(events["device"]):
        events["time"][rows] = strictly_increasing(events["time"][rows])
    failed = take(events, events["failed"])
    keep(events, ~events.pop("failed"))
    columns = {key: failed[key] for key in ("size", "device", "site", "op")}
    trace.ooms = Ooms(failed["time"], **columns).take(np.argsort(failed["time"]))

    levels = []
    for rows in _runs(events["device"]):
        if (events["allocated"][rows] >= 0).any():
            levels.append(_levels(take(events, rows)))
        else:
            trace.caveats.append(
                f"This trace has no totals for {trace.strings[events['device'][rows.start]]}, so"
                " its peak leaves out what was allocated before profiling began."
            )
    del events["allocated"], events["reserved"]
    trace.levels = Levels.concatenate(levels)
    if len(levels) > 1:
        del levels
        trace.levels = trace.levels.take(np.argsort(trace.levels.time_ns, kind="stable"))
    keep(events, events["size"] != 0)
    trace.blocks = Blocks.concatenate([_blocks(take(events, r)) for r in _runs(events["device"])])


def _runs(device: Column) -> list[slice]:
    edges = np.flatnonzero(np.diff(device, prepend=-1, append=-1)).tolist()
    return list(map(slice, edges, edges[1:]))


def _devices(trace: Trace, types: Column, ids: Column) -> Column:
    first, group = distinct(types, ids)
    names = []
    for code, index in zip(types[first].tolist(), ids[first].tolist(), strict=True):
        name = _DEVICE_TYPES.get(code, f"device{code}")
        names.append(trace.strings.add(name if name == "cpu" or index < 0 else f"{name}:{index}"))
    return np.array(names, np.int32)[group]


def _levels(events: Columns) -> Levels:
    first = (events["allocated"] >= 0).argmax()
    opening = max(events["allocated"][first] - events["size"][: first + 1].sum(), 0)
    reserved = events["reserved"]
    if not (reserved > 0).any():  # an allocator with no cache reports zero
        reserved = np.full(len(reserved), -1)
    return Levels(
        time_ns=np.append(BEFORE, events["time"]),
        device=events["device"][0],
        allocated=np.append(opening, events["allocated"]),
        reserved=np.append(-1, reserved),
    )


def _blocks(events: Columns) -> Blocks:
    """Order the events so that each allocation is followed by whatever ends it."""
    if events["address"].any():
        keys = [events["address"]]
    else:  # 2021 has no addresses: a free is taken to end the latest allocation of its size
        size = np.abs(events["size"])
        order = np.argsort(size, kind="stable")
        depth = np.empty_like(size)
        depth[order] = np.cumsum(np.sign(events["size"][order]))
        keys = [depth + (events["size"] < 0), size]
    order = np.lexsort(keys)
    size, time, site = (events[key][order] for key in ("size", "time", "site"))
    allocates = size > 0
    ended = allocates & np.logical_and.reduce(
        [key[order] == np.roll(key[order], -1) for key in keys]
    )
    ended[-1:] = False
    rows = np.flatnonzero(allocates | ~np.roll(ended, 1))
    new, ended = allocates[rows], ended[rows]
    end = np.where(new, np.minimum(rows + 1, len(size) - 1), rows)
    return Blocks(
        size=np.abs(size[rows]),
        device=events["device"][order[rows]],
        address=events["address"][order[rows]],
        alloc_ns=np.where(new, time[rows], BEFORE),
        free_ns=np.where(ended | ~new, time[end], NEVER),
        site=np.where(new, site[rows], 0),
        free_site=np.where((ended | ~new) & ~allocates[end], site[end], 0),
        op=np.where(new, events["op"][order[rows]], -1),
        origin=np.where(new, Origin.ALLOCATED, Origin.EARLIER),
    )
