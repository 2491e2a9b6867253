"""How much memory was in use on each device, moment by moment."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from opscope.log.codes import Origin
from opscope.trace.lookup import on_device
from opscope.trace.model import BEFORE, NEVER, Blocks, Segments, Steps, Trace
from opscope.trace.table import Column

# The recorder counts the events of several threads in a slightly different order than their times.
_THREAD_JITTER = 1.01


@dataclass(eq=False)
class Timeline:
    """`levels[i]` bytes are in use from `times[i]` on. The first time is always BEFORE."""

    times: Column
    levels: Column
    # Of equal peaks, one from this time on is preferred: earlier ones hold blocks with no line.
    explained_ns: int = BEFORE

    @property
    def peak(self) -> int:
        return int(self.levels.max())

    @property
    def peak_ns(self) -> int:
        times = self.times[self.levels == self.peak]
        return int(times[times.searchsorted(self.explained_ns)])

    def at(self, time_ns: int | Column) -> Column:
        return self.levels[np.searchsorted(self.times, time_ns, "right") - 1]

    def highest(self, edges: Column) -> Column:
        """The highest level within each span between consecutive, sorted `edges`."""
        return self._extremes(np.maximum, edges)

    def peak_without(self, part: Timeline) -> int:
        """What the peak would be if `part` of this memory were not there."""
        return int((self.highest(np.append(part.times, NEVER)) - part.levels).max())

    def highest_in(self, steps: Steps) -> Column:
        return self._extremes(np.maximum, _step_edges(steps))[::2]

    def lowest_in(self, steps: Steps) -> Column:
        return self._extremes(np.minimum, _step_edges(steps))[::2]

    def _extremes(self, extreme: np.ufunc, edges: Column) -> Column:
        starts = np.searchsorted(self.times, edges, "right") - 1
        lasts = np.maximum(np.searchsorted(self.times, edges[1:], "left") - 1, starts[:-1])
        inner = extreme.reduceat(self.levels[: starts[-1] + 1], starts)[:-1]
        return extreme(inner, self.levels[lasts])


def _step_edges(steps: Steps) -> Column:
    return np.maximum.accumulate(np.stack([steps.begin_ns, steps.end_ns], axis=1).ravel())


def sampled(times: Column, levels: Column) -> Timeline:
    """Nothing is in use before the first of these sorted times."""
    if len(times) and times[0] == BEFORE:
        return Timeline(times, levels)
    return Timeline(np.append(BEFORE, times), np.append(0, levels))


def accumulate(times: Column, changes: Column) -> Timeline:
    """Add up changes of level. Those that share a time happen at once."""
    order = np.argsort(times, kind="stable")
    times, levels = times[order], changes[order]
    del order
    np.cumsum(levels, out=levels)
    last_of_time = np.append(times[1:] != times[:-1], True)[: len(times)]
    if not last_of_time.all():
        times, levels = times[last_of_time], levels[last_of_time]
    return sampled(times, levels)


def replay(alloc_ns: Column, free_ns: Column, size: Column) -> Timeline:
    freed = free_ns != NEVER
    return accumulate(
        np.concatenate([alloc_ns, free_ns[freed]]), np.concatenate([size, -size[freed]])
    )


def replay_rows(table: Blocks | Segments, rows: Column | slice = slice(None)) -> Timeline:
    return replay(table.alloc_ns[rows], table.free_ns[rows], table.size[rows])


def equal_spans(begin_ns: int, end_ns: int, count: int) -> Column:
    """The edges of so many spans that cover both times. A float is too coarse for a clock's."""
    return begin_ns + np.linspace(0, end_ns + 1 - begin_ns, count + 1).astype(np.int64)


def device_names(trace: Trace) -> list[str]:
    """The devices of which the trace knows any memory."""
    seen = np.zeros(len(trace.strings), bool)
    for table in (trace.blocks, trace.segments, trace.levels, trace.ooms):
        seen[table.device] = True
    return sorted(trace.strings[index] for index in np.flatnonzero(seen))


def counted_blocks(trace: Trace, device: str) -> Column:
    """A mask of the blocks that count towards the device's level."""
    blocks = trace.blocks
    return (blocks.device == trace.strings.find(device)) & (blocks.origin != Origin.INHERITED)


def lifetimes(trace: Trace) -> tuple[Column, Column]:
    """When each block began and ceased to count: no sooner or later than its process did."""
    blocks, processes = trace.blocks, trace.processes
    if len(processes) < 2 or not all(process.end_ns for process in processes):
        return blocks.alloc_ns, blocks.free_ns
    begins = np.array([process.begin_ns for process in processes])
    ends = np.array([process.end_ns + 1 for process in processes])
    numbers = {(process.host, process.pid): number for number, process in enumerate(processes)}
    for child in processes:  # a parent that closes its log first still holds its memory
        parent = numbers.get((child.host, child.parent_pid or -1))
        if parent is not None and processes[parent].state == "finished":
            ends[parent] = max(ends[parent], child.end_ns + 1)
    begins[begins == begins.min()] = BEFORE
    ends[(ends == ends.max()) | [process.state == "running" for process in processes]] = NEVER
    return (
        np.maximum(blocks.alloc_ns, begins[blocks.process]),
        np.minimum(blocks.free_ns, ends[blocks.process]),
    )


def live_blocks(trace: Trace, device: str, time_ns: int) -> Column:
    alloc_ns, free_ns = lifetimes(trace)
    live = (alloc_ns <= time_ns) & (time_ns < free_ns)
    return np.flatnonzero(live & counted_blocks(trace, device))


def allocated(trace: Trace, device: str) -> Timeline:
    if timeline := reported(trace, device, "allocated"):
        return timeline
    blocks, mask = trace.blocks, counted_blocks(trace, device)
    rows = slice(None) if mask.all() else mask
    alloc_ns, free_ns = lifetimes(trace)
    timeline = replay(alloc_ns[rows], free_ns[rows], blocks.size[rows])
    earlier = mask & (blocks.origin == Origin.EARLIER) & (blocks.free_ns != NEVER)
    if earlier.any() and not trace.folded_spans():
        last_peak_ns = timeline.times[timeline.levels == timeline.peak][-1]
        frees = blocks.free_ns[earlier]
        timeline.explained_ns = int(frees[frees <= last_peak_ns].max(initial=BEFORE))
    return _with_dropped_peak(trace, device, timeline)


def _with_dropped_peak(trace: Trace, device: str, timeline: Timeline) -> Timeline:
    """Where a log has lost the events of its peak, the summary of that step still has the level.

    It is placed at the end of the step, and the blocks explain only a part of it.
    """
    steps = trace.step_memory
    since = np.array([process.detail_from_ns for process in trace.processes], np.int64)
    dropped = (steps.device == trace.strings.find(device)) & (steps.time_ns < since[steps.process])
    peaks = steps.peak * dropped
    if peaks.max(initial=0) <= timeline.peak * _THREAD_JITTER:
        return timeline
    when = int(steps.time_ns[peaks.argmax()]) - 1
    times = merged_times(timeline.times, np.array([when, when + 1]))
    return Timeline(times, np.where(times == when, peaks.max(), timeline.at(times)))


def envelope(trace: Trace, device: str, timeline: Timeline) -> Timeline:
    """The curve to draw: `timeline`, raised to the highest level of each folded stretch."""
    folded = on_device(trace, trace.folded_levels, device)
    for process in np.unique(folded.process):
        own = folded.take(folded.process == process)
        highs = replay(own.begin_ns, own.end_ns, own.highest)
        times = merged_times(timeline.times, highs.times)
        timeline = Timeline(times, np.maximum(timeline.at(times), highs.at(times)))
    return timeline


def merged_times(*columns: Column) -> Column:
    """Of sorted columns. On millions of times, `np.union1d` is many times slower."""
    times = np.sort(np.concatenate(columns), kind="stable")
    return times[np.append(True, times[1:] != times[:-1])]


def reserved(trace: Trace, device: str) -> Timeline | None:
    if timeline := reported(trace, device, "reserved"):
        return timeline
    segments = on_device(trace, trace.segments, device)
    return replay_rows(segments) if len(segments) else None


def reported(trace: Trace, device: str, total: str) -> Timeline | None:
    """One column of the source's own totals, summed over the processes that share the device."""
    levels = trace.levels
    values = getattr(levels, total)
    rows = np.flatnonzero((levels.device == trace.strings.find(device)) & (values >= 0))
    if not len(rows):
        return None
    rows = rows[np.argsort(levels.process[rows], kind="stable")]
    changes = np.diff(values[rows], prepend=0)
    first_of_process = np.diff(levels.process[rows], prepend=-1) != 0
    changes[first_of_process] = values[rows][first_of_process]
    return accumulate(levels.time_ns[rows], changes)
