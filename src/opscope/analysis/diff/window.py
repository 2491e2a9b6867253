"""The part of a trace that stands on one side of a comparison."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from opscope.analysis.timeline import Timeline, allocated, device_names, envelope
from opscope.common.errors import OpscopeError
from opscope.trace.model import BEFORE, NEVER, Trace
from opscope.trace.table import Column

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
        spans = (span for process in self.trace.processes for span in process.folded)
        return sorted(s for s in spans if s[0] < self.end_ns and self.begin_ns < s[1])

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
            edges = np.linspace(*self.trace.span(), _CURVE_POINTS + 1).astype(np.int64)
            return envelope(self.trace, device, self.timelines[device]).highest(edges)
        levels = self.timelines[device].levels
        return np.maximum.reduceat(levels, np.arange(_CURVE_POINTS) * len(levels) // _CURVE_POINTS)

    def holds(self, time_ns: Column) -> Column:
        return (max(self.begin_ns, 0) <= time_ns) & (time_ns < self.end_ns)


def window(trace: Trace, step: int | None = None) -> Window:
    process = _main_process(trace)
    if step is None:
        return Window(trace, process)
    steps = trace.steps.take(trace.steps.process == process)
    if not len(steps):
        raise OpscopeError(
            f"{trace.path} has no steps: compare two runs, or call opscope.step() in the loop"
        )
    rows = np.flatnonzero(steps.number == step)
    if not len(rows):
        known = f"{steps.number.min()} to {steps.number.max()}"
        raise OpscopeError(f"{trace.path} has no step {step}: choose from {known}")
    begin, end = int(steps.begin_ns[rows[0]]), int(steps.end_ns[rows[0]])
    if trace.processes and begin < trace.processes[process].detail_from_ns:
        raise OpscopeError(
            f"step {step} of {trace.path} was dropped for space: choose a later one, or record"
            " with a larger --max-size"
        )
    return Window(trace, process, step, begin, end)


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
        return order, process.step_source in ("", "loop"), -int(np.asarray(events)[row])

    return min(range(len(processes)), key=precedence)
