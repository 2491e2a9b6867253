"""Pair begin and end events into operators, kernels and steps."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from opscope.formats.memscope.events import Events, Kind
from opscope.formats.nesting import innermost, latest, outermost
from opscope.trace.columns import group_ids
from opscope.trace.lookup import at_rows
from opscope.trace.model import NEVER, KernelKind, Kernels, Marks, Ops, Steps, Trace
from opscope.trace.table import Column


def find_ops(events: Events) -> Ops:
    """The top-level operators."""
    rows = events.of(Kind.OP_BEGIN, Kind.OP_END)
    threads = group_ids(rows.process, rows.thread)
    order = np.argsort(threads, kind="stable")
    rows, threads = rows.take(order), threads[order]
    begins = rows.kind == Kind.OP_BEGIN
    same_thread = np.append(threads[1:] == threads[:-1], False)[: len(rows)]
    next_ns = np.where(same_thread, np.roll(rows.time_ns, -1), NEVER)
    # Most operators end before another begins, so few rows are left for the loop.
    simple = begins & ~np.roll(begins, -1) & same_thread & (rows.name == np.roll(rows.name, -1))
    # One that raised has no end. It is over once its thread goes on to the next.
    end_ns = np.where(simple | (next_ns == NEVER), next_ns, next_ns - 1)
    waiting: dict[tuple[int, int], list[int]] = defaultdict(list)
    for row in np.flatnonzero(~simple & ~np.roll(simple, 1)).tolist():
        stack = waiting[threads[row], rows.name[row]]
        if begins[row]:
            stack.append(row)
        elif stack:
            end_ns[stack.pop()] = rows.time_ns[row]
    top = np.flatnonzero(begins)[outermost(threads[begins], rows.time_ns[begins], end_ns[begins])]
    return as_ops(rows.take(top), end_ns[top])


def as_ops(rows: Events, end_ns: Column) -> Ops:
    return Ops(rows.time_ns, end_ns, rows.name, rows.site, rows.thread, rows.process)


def op_of(ops: Ops, events: Events) -> Column:
    """The operator open on each event's thread, or -1."""
    threads = group_ids(
        np.concatenate([ops.process, events.process]), np.concatenate([ops.thread, events.thread])
    )
    own, theirs = np.split(threads, [len(ops)])
    return innermost(own, ops.begin_ns, ops.end_ns, theirs, events.time_ns)


def add_kernels(events: Events, trace: Trace) -> None:
    """Only recent dumps say when a kernel ran. The others give a count."""
    rows = events.of(Kind.LAUNCH, Kind.KERNEL_BEGIN, Kind.KERNEL_END)
    tasks = group_ids(rows.process, rows.address)

    def before(kind: Kind, later: Column) -> Column:
        earlier = np.flatnonzero(rows.kind == kind)
        found = latest(tasks[earlier], rows.time_ns[earlier], tasks[later], rows.time_ns[later])
        return at_rows(earlier, found, -1)

    ends = np.flatnonzero(rows.kind == Kind.KERNEL_END)
    begins = before(Kind.KERNEL_BEGIN, ends)
    begins, first = np.unique(begins, return_index=True)
    begins, ends = begins[begins >= 0], ends[first][begins >= 0]
    if len(begins):
        launches = before(Kind.LAUNCH, begins)
        began, launched = rows.take(begins), rows.take(launches)
        name = np.where((began.name == 0) & (launches >= 0), launched.name, began.name)
        collective = np.array([s.lower().startswith(("hcom", "hccl")) for s in trace.strings])
        trace.features.add("kernels")
        trace.kernels = Kernels(
            begin_ns=began.time_ns,
            end_ns=rows.time_ns[ends],
            name=name,
            kind=np.where(collective[name], KernelKind.COMMUNICATION, KernelKind.COMPUTE),
            device=began.device,
            stream=began.address >> np.uint64(32),
            op=np.where(launches >= 0, op_of(trace.ops, launched), -1),
            launch_ns=np.where(launches >= 0, launched.time_ns, -1),
            task_id=began.address & np.uint64(2**32 - 1),
            process=began.process,
        )
    elif launched_count := int((rows.kind == Kind.LAUNCH).sum()):
        trace.counts["kernels"] = launched_count
        trace.caveats.append("The dump counts kernel launches but does not say how long they ran.")


def add_steps_and_marks(events: Events, trace: Trace) -> None:
    """A step is a range named `step start`, or the time up to a call of `msmemscope.step()`."""
    rows = events.of(Kind.RANGE_BEGIN, Kind.RANGE_END, Kind.STEP_END, Kind.MARK)
    is_step = np.array([text.casefold() == "step start" for text in trace.strings])[rows.name]
    marks = rows.take((rows.kind == Kind.MARK) | ((rows.kind == Kind.RANGE_BEGIN) & ~is_step))
    trace.marks = Marks(marks.time_ns, marks.name, marks.process)
    parts = []
    for index, process in enumerate(trace.processes):
        own = (rows.process == index) & (rows.kind != Kind.MARK)
        calls = rows.take(own & (rows.kind == Kind.STEP_END))
        steps = _ranges(rows.take(own), is_step[own], index)
        if not len(steps) and len(calls):
            names = [trace.strings[name] for name in calls.name]
            steps = Steps(
                begin_ns=np.append(process.begin_ns, calls.time_ns[:-1]),
                end_ns=calls.time_ns,
                number=np.array(
                    [int(n[:15]) if n.isdecimal() else i for i, n in enumerate(names, 1)]
                ),
                process=np.full(len(calls), index),
            )
        process.step_source = "explicit" if len(steps) else ""
        parts.append(steps)
    trace.steps = Steps.concatenate(parts)


def _ranges(rows: Events, is_step: Column, process: int) -> Steps:
    """An end does not name its range, so it closes the innermost. A new step ends an open one."""
    spans: list[tuple[int, int]] = []
    begin, inner = None, 0
    for kind, time, step in zip(rows.kind.tolist(), rows.time_ns.tolist(), is_step, strict=True):
        if kind == Kind.RANGE_BEGIN and step:
            spans += [] if begin is None else [(begin, time)]
            begin, inner = time, 0
        elif kind == Kind.RANGE_BEGIN:
            inner += 1
        elif kind == Kind.RANGE_END and inner:
            inner -= 1
        elif kind == Kind.RANGE_END and begin is not None:
            spans.append((begin, time))
            begin = None
    begins, ends = np.array(spans, np.int64).reshape(-1, 2).T
    return Steps(begins, ends, np.arange(1, len(spans) + 1), np.full(len(spans), process))
