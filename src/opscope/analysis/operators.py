"""Which operators cost the most time and memory."""

from __future__ import annotations

import numpy as np

from opscope.analysis.results import OpCost
from opscope.log.codes import Origin
from opscope.trace.model import NEVER, Trace


def operator_costs(trace: Trace) -> list[OpCost]:
    """One row an operator name, slowest first. Time is the host's, nested operators included."""
    ops, blocks, names = trace.ops, trace.blocks, len(trace.strings)
    calls = np.bincount(ops.name, minlength=names)
    time_ns = np.bincount(ops.name, (ops.end_ns - ops.begin_ns) * (ops.end_ns != NEVER), names)
    inside = (blocks.op >= 0) & np.isin(blocks.origin, (Origin.ALLOCATED, Origin.OBSERVED))
    allocated = np.bincount(ops.name[blocks.op[inside]], blocks.size[inside], names)
    omitted = trace.omitted_ops
    calls = calls + np.bincount(omitted.name, omitted.calls, names)
    time_ns = time_ns + np.bincount(omitted.name, omitted.duration, names)
    allocated = allocated + np.bincount(omitted.name, omitted.allocated, names)
    costs = [
        OpCost(trace.strings[name], int(calls[name]), int(time_ns[name]), int(allocated[name]))
        for name in np.flatnonzero(calls)
    ]
    return sorted(costs, key=lambda cost: (-cost.time_ns, cost.name))
