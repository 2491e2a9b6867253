"""Blocks, levels and failures, from `[memory]` and `[OutOfMemory]` instants."""

from __future__ import annotations

import numpy as np

from opscope.formats.kineto.host import Host
from opscope.formats.lifetimes import lifetimes, partners
from opscope.formats.torch_names import DEVICE_TYPES
from opscope.trace.columns import Columns, groups, keep, runs, take
from opscope.trace.model import BEFORE, Blocks, Levels, Ooms, Trace
from opscope.trace.table import Column, strictly_increasing


def add_memory(trace: Trace, host: Host, events: Columns, failures: Columns) -> None:
    """Changes `events` in place and drops columns early: they can fill most of the memory."""
    trace.counts["allocations"] = int((events["size"] > 0).sum())
    trace.counts["frees"] = int((events["size"] < 0).sum())
    count = len(events["size"])
    for key in events:
        events[key] = np.append(events[key], failures[key])
    events["failed"] = np.arange(len(events["begin"])) >= count
    events["device"] = _devices(trace, events.pop("device_type"), events.pop("device_id"))
    keep(events, np.lexsort((events["begin"], events["device"])))
    events["op"] = host.operators.innermost(events["thread"], events["begin"])
    events["site"] = host.sites_at(events.pop("thread"), events["begin"])
    events["time"] = events.pop("begin")
    for rows in runs(events["device"]):
        events["time"][rows] = strictly_increasing(events["time"][rows])
    failed = take(events, events["failed"])
    keep(events, ~events.pop("failed"))
    columns = {key: failed[key] for key in ("size", "device", "site", "op")}
    trace.ooms = Ooms(failed["time"], **columns).take(np.argsort(failed["time"]))

    levels = []
    for rows in runs(events["device"]):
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
    trace.blocks = Blocks.concatenate([_blocks(take(events, r)) for r in runs(events["device"])])


def _devices(trace: Trace, types: Column, ids: Column) -> Column:
    first, group = groups(types, ids)
    names = []
    for code, index in zip(types[first].tolist(), ids[first].tolist(), strict=True):
        name = DEVICE_TYPES.get(code, f"device{code}")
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
    if events["address"].any():
        keys = [events["address"]]
    else:  # 2021 has no addresses: a free is taken to end the latest allocation of its size
        size = np.abs(events["size"])
        order = np.argsort(size, kind="stable")
        depth = np.empty_like(size)
        depth[order] = np.cumsum(np.sign(events["size"][order]))
        keys = [depth + (events["size"] < 0), size]
    allocates = events["size"] > 0
    partner = partners(allocates, *keys)
    rows = np.flatnonzero(allocates | (partner < 0))
    return Blocks(
        size=np.abs(events["size"][rows]),
        device=events["device"][rows],
        address=events["address"][rows],
        op=np.where(allocates[rows], events["op"][rows], -1),
        **lifetimes(rows, allocates, partner, events["time"], events["site"]),
    )
