"""Fill a Trace from the rows of a dump."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from opscope.formats.memscope.events import Events, Kind
from opscope.formats.memscope.memory import add_memory, containing
from opscope.formats.memscope.operators import (
    add_kernels,
    add_steps_and_marks,
    as_ops,
    find_ops,
    op_of,
)
from opscope.log.codes import Role
from opscope.trace.lookup import at_rows
from opscope.trace.model import Accesses, Levels, Ooms, Ops, Process, Trace
from opscope.trace.table import strictly_increasing

_ACCESSES = (Kind.READ, Kind.WRITE, Kind.READ_OR_WRITE)


def build(events: Events, trace: Trace) -> None:
    pids, process = np.unique(events.process, return_inverse=True)
    events = replace(events, time_ns=strictly_increasing(events.time_ns), process=process)
    first, last = np.zeros((2, len(pids)), np.int64)
    first[process[::-1]], last[process] = events.time_ns[::-1], events.time_ns
    for pid, begin, end in zip(pids.tolist(), first.tolist(), last.tolist(), strict=True):
        trace.processes.append(Process(pid=pid, begin_ns=begin, end_ns=end))

    touches = events.of(*_ACCESSES)
    _add_ops(events, touches, trace)
    add_memory(events, trace)
    _add_accesses(touches, trace)
    add_kernels(events, trace)
    add_steps_and_marks(events, trace)
    _add_ooms(events.of(Kind.OOM), trace)
    _add_snapshots(events.of(Kind.SNAPSHOT), trace)
    trace.levels = trace.levels.take(np.argsort(trace.levels.time_ns, kind="stable"))
    if trace.blocks.site.any() or trace.ops.site.any():
        trace.features.add("stacks")


def _add_ops(events: Events, touches: Events, trace: Trace) -> None:
    ops = find_ops(events)
    if len(ops):
        trace.features.add("operators")
    # Launches can be filtered out of a dump. An access then stands for the operator that it names.
    loose = touches.take(op_of(ops, touches) < 0)
    if len(loose):
        trace.counts["ops"] = len(ops)
        ops = Ops.concatenate([ops, as_ops(loose, loose.time_ns)])
        ops = ops.take(np.argsort(ops.begin_ns, kind="stable"))
    inside = op_of(ops, touches)
    site = ops.site.copy()
    site[inside] = np.where(site[inside] > 0, site[inside], touches.site)
    trace.ops = replace(ops, site=site)


def _add_accesses(rows: Events, trace: Trace) -> None:
    if not len(rows):
        return
    trace.features.add("accesses")
    blocks, op = trace.blocks, op_of(trace.ops, rows)
    block = containing(blocks, rows)
    new = (block >= 0) & (at_rows(blocks.op, block, -1) == op)
    # A write to older memory may read it too: the dump does not say.
    role = np.select([rows.kind == Kind.READ, new], [Role.READ, Role.OUTPUT], Role.UPDATE)
    start = at_rows(blocks.address, block)
    itemsize = np.array([max(layout.itemsize, 1) for layout in trace.layouts])[rows.detail]
    offset = np.where(block >= 0, (rows.address - start).astype(np.int64) // itemsize, 0)
    accesses = Accesses(op, block, role, rows.detail, offset)
    trace.accesses = accesses.take(np.lexsort((role == Role.OUTPUT, op)))


def _add_ooms(rows: Events, trace: Trace) -> None:
    if len(rows):
        busiest = np.bincount(trace.blocks.device).argmax() if len(trace.blocks) else 0
        trace.ooms = Ooms(
            time_ns=rows.time_ns,
            size=rows.size.clip(-1),
            device=np.where(rows.device > 0, rows.device, busiest or trace.strings.add("npu")),
            site=rows.site,
            op=op_of(trace.ops, rows),
            process=rows.process,
        )


def _add_snapshots(rows: Events, trace: Trace) -> None:
    """Occasional readings of the totals, which serve only where there is nothing finer."""
    rows = rows.take((rows.device > 0) & ~np.isin(rows.device, trace.blocks.device))
    readings = Levels(
        rows.time_ns, rows.device, rows.process, rows.used.clip(-1), rows.total.clip(-1)
    )
    if len(readings):
        trace.levels = Levels.concatenate([trace.levels, readings])
        trace.caveats.append("Memory is known only at the snapshots, so the peak may be higher.")
