"""How busy a device was over time."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from opscope.analysis.timeline import accumulate
from opscope.trace.model import KernelKind, Kernels, Trace
from opscope.trace.table import Column

_SPANS = 2000


@dataclass(eq=False)
class Activity:
    begin_ns: int
    end_ns: int
    busy: dict[str, Column]  # by kind of task: the percentage of each equal span that it ran for


def activity(trace: Trace, device: str) -> Activity | None:
    kernels = trace.kernels.take(trace.kernels.device == trace.strings.find(device))
    if not len(kernels):
        return None
    begin, end = int(kernels.begin_ns.min()), int(kernels.end_ns.max())
    edges = np.linspace(0, max(end - begin, 1), _SPANS + 1)
    busy = {
        kind.name.lower(): _busy(kernels.take(kernels.kind == kind), begin, edges)
        for kind in KernelKind
        if (kernels.kind == kind).any()
    }
    return Activity(begin, end, busy)


def _busy(kernels: Kernels, begin_ns: int, edges: Column) -> Column:
    times = np.concatenate([kernels.begin_ns, kernels.end_ns]) - begin_ns
    running = accumulate(times, np.repeat([1, -1], len(kernels)))
    so_far = np.append(0, np.cumsum(np.diff(running.times) * (running.levels[:-1] > 0)))
    share = np.diff(np.interp(edges, running.times, so_far)) / edges[1]
    return np.ceil(share * 100).clip(0, 100).astype(np.int64)  # up, so that short tasks show
