"""Where a long recording has all its events, and what is known of the rest."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from opscope.trace.model import BEFORE, Process, Steps, Trace
from opscope.trace.table import Column


def in_detail(trace: Trace, process: int, times: Column) -> Column:
    """A mask of the times at which all of the process's events are in the trace."""
    own = trace.processes[process]
    folded = np.searchsorted(np.array(own.folded, np.int64).ravel(), times, "right") % 2 == 1
    return ~folded & (times >= (own.detail_from_ns or BEFORE))


def steps_in_detail(steps: Steps, processes: Iterable[Process]) -> Column:
    """A mask of the steps during which all events of these processes are in the trace."""
    whole = np.ones(len(steps), bool)
    for process in processes:
        whole &= steps.begin_ns >= (process.detail_from_ns or BEFORE)
        for begin_ns, end_ns in process.folded:
            whole &= (steps.end_ns <= begin_ns) | (end_ns <= steps.begin_ns)
    return whole


def allocations_between(trace: Trace, process: int, begin_ns: int, end_ns: int) -> Column:
    """How many blocks each site made after `begin_ns`, up to `end_ns`.

    Those that a folded trace omits are taken to be spread evenly over their stretch of time.
    """
    blocks, omitted, sites = trace.blocks, trace.omitted_blocks, len(trace.sites)
    inside = (begin_ns < blocks.alloc_ns) & (blocks.alloc_ns <= end_ns)
    counts = np.bincount(blocks.site[inside & (blocks.process == process)], minlength=sites)
    overlap = np.minimum(omitted.end_ns, end_ns) - np.maximum(omitted.begin_ns, begin_ns)
    share = np.maximum(overlap, 0) / np.maximum(omitted.end_ns - omitted.begin_ns, 1)
    weights = omitted.count * share * (omitted.process == process)
    return counts + np.bincount(omitted.site, weights, sites).round().astype(np.int64)
