"""How a process's host memory, tensors aside, moved from some time to the end of its work.

It is measured against the program's progress and not the clock, so a busy machine changes nothing.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from opscope.analysis.host.usage import samples_of
from opscope.trace.model import HostMemory, Trace
from opscope.trace.table import Column

_LEVELS = 16  # the growth is cut into so many equal parts, to see how long each one took
_LONGEST_PAUSE = 1.5  # at the end, against the longest before it
_LEAST_LAST_THIRD = 0.03  # of the growth, for it to have gone on
_LEAST_PROGRESS = 4


@dataclass
class Trend:
    unit: str  # "step" or "batch"; "" if progress is a count of allocations, or time
    samples: HostMemory
    progress: Column  # at each sample
    floor: Column  # the lowest that memory was from each sample on
    begin: float = 0
    is_timed: bool = False  # nothing but the clock moved
    last_level: int | None = None  # as the recording stopped, if the process finished

    @property
    def end(self) -> float:
        return float(self.progress[-1])

    def at_time(self, time_ns: int) -> float:
        times = self.samples.time_ns
        return float(np.interp(time_ns - times[0], times - times[0], self.progress))

    def rise(self, begin: float, end: float) -> float:
        low, high = np.interp([begin, end], self.progress, self.floor)
        return float(high - low)

    def thirds(self) -> Column:
        """How far it rose in each."""
        return np.diff(np.interp(np.linspace(self.begin, self.end, 4), self.progress, self.floor))

    def rate(self, begin: float) -> float:
        """For each unit of progress. A fit evens out growth that comes every few steps."""
        grid = np.linspace(0, self.end - begin, 64)
        if not grid[-1]:
            return 0
        return float(np.polyfit(grid, np.interp(begin + grid, self.progress, self.floor), 1)[0])

    def cgroup_rate(self) -> float:
        used = np.interp([self.begin, self.end], self.progress, self.samples.cgroup_used)
        return float(used[1] - used[0]) / max(self.end - self.begin, 1)

    def goes_on(self) -> bool:
        """Whether it rose all along, and had not stopped at the end."""
        thirds = self.thirds()
        if thirds.sum() <= 0 or min(thirds[1:]) < _LEAST_LAST_THIRD * thirds.sum():
            return False
        heights = self.floor[-1] - thirds.sum() * (np.arange(_LEVELS, 0, -1) - 0.5) / _LEVELS
        reached = np.interp(heights, self.floor, self.progress)
        pauses = np.diff(reached[_LEVELS // 2 - 1 :])
        return self.end - reached[-1] <= max(_LONGEST_PAUSE * pauses.max(), 2 * bool(self.unit))

    def is_released(self) -> bool:
        """Whether most of it was given back after the loop."""
        left = self.floor[-1] - self.rise(self.begin, self.end) / 2
        return self.last_level is not None and bool(self.last_level < left)

    def resident_rise(self) -> float:
        """That of the pages that were touched, but for tensors and what malloc keeps."""
        samples = self.samples
        level = samples.anonymous + np.maximum(samples.swapped, 0) - samples.warm_up
        level = level - samples.tensors - samples.malloc_free
        low, high = np.interp([self.begin, self.end], self.progress, _floor(level))
        return float(high - low)


def find_trend(trace: Trace, process: int, since_ns: int, until_ns: int) -> Trend | None:
    """For growth that was seen between these times."""
    samples = samples_of(trace, process)
    samples = samples.take(samples.allocations >= 0)
    last_level = None
    if trace.processes[process].state == "finished" and len(samples):
        last_level = int(samples.allocated[-1] - samples.warm_up[-1])
        samples = samples.take(slice(-1))  # by its last sample, the program has let go of things
    if len(samples) < _LEAST_PROGRESS:
        return None
    seen = np.searchsorted(samples.time_ns, [since_ns, until_ns], side="right") - 1
    unit, progress = _progress(trace, process, samples, *np.maximum(seen, 0))
    is_timed = not unit and progress is not samples.allocations
    # Setting up comes before the first step, and saving results after the last.
    first = int(np.searchsorted(progress, 1)) if unit else 0
    rows = slice(first, int(np.searchsorted(progress, progress[-1])) + 1)
    samples, progress = samples.take(rows), progress[rows].astype(float)
    if len(samples) < _LEAST_PROGRESS:
        return None
    trend = Trend(unit, samples, progress, _floor(samples.allocated - samples.warm_up))
    trend.begin, trend.is_timed, trend.last_level = trend.at_time(since_ns), is_timed, last_level
    # The last sample of the loop may have caught a step's temporaries.
    is_inflated = len(samples) > 8 and trend.thirds()[2] > 2 * trend.thirds()[1]
    if is_inflated and last_level is not None and last_level > trend.floor[len(samples) // 2]:
        trend.floor = np.minimum(trend.floor, last_level)
    return trend if trend.end > trend.begin else None


def _progress(
    trace: Trace, process: int, samples: HostMemory, since: int, until: int
) -> tuple[str, Column]:
    """The first measure that moved while the growth was seen."""
    has_steps = trace.processes[process].marks_steps
    if samples.steps[until] > samples.steps[since]:
        return "step" if has_steps else "batch", np.maximum.accumulate(samples.steps)
    steps, times = trace.steps.of(process), samples.time_ns
    if len(steps) and not has_steps:
        ends = np.append(steps.begin_ns[0], steps.end_ns) - times[0]
        done = np.interp(times - times[0], ends, np.append(steps.number[0], steps.number + 1))
        if done[until] - done[since] >= 1:
            return "step", done
    if samples.allocations[-1] - samples.allocations[since] >= _LEAST_PROGRESS:
        return "", samples.allocations
    return "", times - times[0]


def _floor(level: Column) -> Column:
    return np.minimum.accumulate(level[::-1])[::-1]
