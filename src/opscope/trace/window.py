"""Cut a trace to some of its steps."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from opscope.common.errors import OpscopeError
from opscope.trace.merge import select
from opscope.trace.model import BEFORE, NEVER, Trace


def times_of_steps(trace: Trace, numbers: range, process: int | None = None) -> tuple[int, int]:
    """From the first to the last: in `process`, or else in all that mark their steps if any do."""
    steps = trace.steps if process is None else trace.steps.of(process)
    if not len(steps):
        raise OpscopeError(
            f"{trace.path} has no steps: leave out --steps, or call opscope.step() in the loop"
        )
    marked = np.array([each.marks_steps for each in trace.processes])[steps.process]
    if marked.any():
        steps = steps.take(marked)
    chosen = steps.take((numbers.start <= steps.number) & (steps.number < numbers.stop))
    if not len(chosen):
        known = f"{steps.number.min()} to {steps.number.max()}"
        raise OpscopeError(f"{trace.path} has no step {numbers.start}: choose from {known}")
    begin = int(chosen.begin_ns.min())
    processes = trace.processes if process is None else [trace.processes[process]]
    if begin < max(each.detail_from_ns for each in processes):
        raise OpscopeError(
            f"step {numbers.start} of {trace.path} was dropped for space: choose a later one, or"
            " record with a larger --max-size"
        )
    return begin, int(chosen.end_ns.max())


def cut(trace: Trace, begin: int, end: int) -> Trace:
    """The trace as if it had been recorded only between these times."""
    part = select(trace, range(len(trace.processes)), (begin, end))
    for name in ("blocks", "segments"):
        table = getattr(part, name)
        table = table.take((begin < table.free_ns) & (table.alloc_ns < end))
        alloc_ns = np.where(table.alloc_ns < begin, BEFORE, table.alloc_ns)
        free_ns = np.where(table.free_ns > end, NEVER, table.free_ns)
        setattr(part, name, replace(table, alloc_ns=alloc_ns, free_ns=free_ns))
    for name, table in part.tables().items():
        times = table.columns().get("time_ns", table.columns().get("begin_ns"))
        if times is not None:
            setattr(part, name, table.take((begin <= times) & (times < end)))
    part.processes = [
        replace(process, begin_ns=begin, end_ns=end, folded=[]) for process in trace.processes
    ]
    return part
