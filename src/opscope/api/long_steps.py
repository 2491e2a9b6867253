"""The steps of a long log that marks none."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np

from opscope.analysis.steps import SAME_LOOP, infer_steps
from opscope.log.reader.events import LogReader
from opscope.trace.merge import select
from opscope.trace.model import NEVER, Steps, Trace, is_time


def steps_of_long_log(trace: Trace, number: int) -> Steps:
    """Find the main loop in a window, and then each of its passes in the log."""
    process = trace.processes[number]
    edges = [process.detail_from_ns, *np.ravel(process.folded).tolist(), NEVER]
    own = trace.ops.process == number
    # Without operators, the steps are found from the allocations.
    sites, begins, ends = trace.ops.site[own], trace.ops.begin_ns[own], trace.ops.end_ns[own]
    if not (has_ops := own.any()):
        own = trace.blocks.process == number
        sites, begins = trace.blocks.site[own], trace.blocks.alloc_ns[own]
        ends = begins
    loops = []
    for window in zip(edges[::2], edges[1::2], strict=True):
        part = select(trace, [number], window)
        part.processes = [replace(process, detail_from_ns=window[0], folded=[])]
        infer_steps(part)
        if len(part.steps):
            head = int((begins == part.steps.begin_ns[0]).argmax())
            loops.append((np.ptp(begins[sites == sites[head]]), head, part.steps))
    if not loops:
        return Steps()
    process.step_source = "loop"
    longest = max(lasts for lasts, _, _ in loops)
    _, head, seen = next(loop for loop in loops if loop[0] >= SAME_LOOP * longest)
    if not process.folded:
        return replace(seen, process=np.full(len(seen), number))

    row, op, thread = np.flatnonzero(own)[head], None, None
    if has_ops:
        op, thread = trace.strings[trace.ops.name[row]], int(trace.ops.thread[row])
    times = LogReader(Path(process.folder)).times_at(trace.sites[sites[head]], op, thread)
    times = times[(process.detail_from_ns <= times) & (times <= process.end_ns)]
    positions = times.searchsorted(seen.begin_ns)
    stride = max(int(np.median(np.diff(positions))), 1)  # the head may run several times a pass
    starts = times[positions[0] % stride :: stride]
    in_a_pass = (seen.begin_ns[1] <= begins) & (begins < seen.begin_ns[2])
    in_loop = np.isin(sites, sites[in_a_pass])
    last_ns = np.where(is_time(ends), ends, begins)[in_loop].max(initial=starts.max(initial=0))
    step_ends = np.append(starts, last_ns + 1)[1:]
    return Steps(starts, step_ends, np.arange(len(starts)), np.full(len(starts), number))
