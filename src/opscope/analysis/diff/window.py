"""The part of a trace that stands on one side of a comparison."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from opscope.analysis.timeline import Timeline, allocated, device_names, envelope, equal_spans
from opscope.trace.model import BEFORE, NEVER, Trace
from opscope.trace.table import Column
from opscope.trace.window import times_of_steps

_CURVE_POINTS = 1001


@dataclass(eq=False)
class Window:
    trace: Trace
    process: int  # the one whose steps and sequence count; devices sum all processes
    step: int | None = None
    begin_ns: int = BEFORE
    end_ns: int = NEVER

    @cached_property
    def folded(self) -> list[tuple[int, int]]:
        """The spans within it in which a long recording is only summarised."""
        spans = self.trace.folded_spans()
        return [(begin, end) for begin, end in spans if begin < self.end_ns and self.begin_ns < end]

    @cached_property
    def timelines(self) -> dict[str, Timeline]:
        return {name: self._cut(allocated(self.trace, name)) for name in device_names(self.trace)}

    def _cut(self, line: Timeline) -> Timeline:
        first = np.searchsorted(line.times, self.begin_ns, "right") - 1
        rows = slice(first, np.searchsorted(line.times, self.end_ns))
        return Timeline(line.times[rows], line.levels[rows])

    def curve(self, device: str) -> Column:
        """The highest level in equal shares of a device's events.

        By time, two runs of one program would not line up: each has its own pauses.
        """
        if device not in self.timelines:
            return np.zeros(_CURVE_POINTS, np.int64)
        if self.folded:  # most events are not here, so time has to do
            edges = equal_spans(*self.trace.span(), _CURVE_POINTS)
            return envelope(self.trace, device, self.timelines[device]).highest(edges)
        levels = self.timelines[device].levels
        return np.maximum.reduceat(levels, np.arange(_CURVE_POINTS) * len(levels) // _CURVE_POINTS)

    def holds(self, time_ns: Column) -> Column:
        return (max(self.begin_ns, 0) <= time_ns) & (time_ns < self.end_ns)


def window(trace: Trace, step: int | None = None) -> Window:
    process = _main_process(trace)
    if step is None:
        return Window(trace, process)
    return Window(trace, process, step, *times_of_steps(trace, range(step, step + 1), process))


def _main_process(trace: Trace) -> int:
    """The lowest rank, or the busiest process that is not a worker with a loop of its own."""
    processes = trace.processes
    if len(processes) < 2:
        return 0
    tables = (trace.ops, trace.blocks, trace.kernels)
    events = sum(np.bincount(table.process, minlength=len(processes)) for table in tables)

    def precedence(row: int) -> tuple[float, bool, int]:
        process = processes[row]
        order = np.inf if process.rank is None else process.rank
        return order, not process.marks_steps, -int(np.asarray(events)[row])

    return min(range(len(processes)), key=precedence)
