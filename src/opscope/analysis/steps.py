"""Find the steps of a program that marks none, from the sites that it keeps coming back to."""

from __future__ import annotations

from itertools import pairwise, takewhile
from typing import NamedTuple

import numpy as np

from opscope.common.paths import Owner, owner
from opscope.log.codes import Origin
from opscope.log.notes.program import Loops
from opscope.trace.model import NEVER, Steps, Trace
from opscope.trace.notes import notes_of
from opscope.trace.sites import Frame
from opscope.trace.table import Column

_MIN_ITERATIONS = 3
_MIN_OUTER_ITERATIONS = 10  # a few long passes are epochs, and the steps are inside them
_SAMPLE = 100_000  # events
SAME_LOOP = 0.7  # of the longest loop's share of the run
_MOST_REPEATS = 16  # of one point within one iteration
_STEADY = 0.75  # of the events must keep the rhythm: a line that only logs now and then breaks it
# Loops under these go over a model's parts. The user's own names decide nothing.
_CONSTRUCTORS = {"__init__", "__deepcopy__"}
_LIBRARY_SETUP = {
    "reset_parameters",
    "load_state_dict",
    "from_pretrained",
    "_apply",
    "persistent_load",
}


class _Loop(NamedTuple):
    """A loop in the user's source."""

    file: str
    first_line: int
    last_line: int
    iterations: int  # 0 if the source does not say

    def contains(self, frame: Frame) -> bool:
        return frame.file == self.file and self.first_line <= frame.line <= self.last_line


def infer_steps(trace: Trace) -> None:
    """Add the iterations of each process's main loop, where it has no steps."""
    parts = [trace.steps]
    setup = np.array([_sets_up(site.stack) for site in trace.sites])
    working = np.array([bool(site.module or site.node) for site in trace.sites])
    for number, process in enumerate(trace.processes):
        if (trace.steps.process == number).any():
            continue
        sites, names, begins, ends = _events(trace, number)
        starts, last = _iterations(trace, number, sites, names, begins, setup)
        if len(starts) and _only_prepares(working[sites], last):
            rest = slice(last + 1, None)
            later, later_last = _iterations(
                trace, number, sites[rest], names[rest], begins[rest], setup
            )
            if len(later) >= _MIN_ITERATIONS or process.exit_status or process.state != "finished":
                starts, last = later + last + 1, later_last + last + 1
        if len(starts) < _MIN_ITERATIONS or _over_layers(trace, sites[starts[0] : starts[-1]]):
            continue
        process.step_source = "loop"
        end = int(ends[last] if ends[last] != NEVER else begins[last]) + 1
        edges, count = np.append(begins[starts], end), len(starts)
        parts.append(Steps(edges[:-1], edges[1:], np.arange(count), np.full(count, number)))
    trace.steps = Steps.concatenate(parts)


def _sets_up(stack: tuple[Frame, ...]) -> bool:
    for frame in stack:
        if frame.function == "_bootstrap" and owner(frame.file) == Owner.RUNTIME:
            return False  # in a forked child, the frames from here on are its parent's
        if frame.function in _CONSTRUCTORS:
            return True
        if frame.function in _LIBRARY_SETUP and owner(frame.file) != Owner.USER:
            return True
    return not stack


def _only_prepares(working: Column, last: int) -> bool:
    """Whether a loop ended before the model first ran, as one that reads the data set does."""
    return int(working.argmax()) > last


def _over_layers(trace: Trace, sites: Column) -> bool:
    """Without module paths a model's layers share their sites, and so look like iterations."""
    inside = [trace.sites[site] for site in np.unique(sites[:_SAMPLE])]
    if any(site.module for site in inside):
        return False
    outer_frames = zip(*(reversed(site.stack) for site in inside if site.stack), strict=False)
    shared = [f for f, *_ in takewhile(lambda frames: len(set(frames)) == 1, outer_frames)]
    return any(
        caller.function == "_call_impl" and owner(called.file) != Owner.RUNTIME
        for caller, called in pairwise(shared)
    )


def _events(trace: Trace, process: int) -> tuple[Column, Column, Column, Column]:
    """The sites, names and times of the busiest thread's operators, or else of the allocations."""
    ops, blocks = trace.ops, trace.blocks
    own = (ops.process == process) & (ops.begin_ns >= trace.processes[process].detail_from_ns)
    if own.any():
        sample = np.flatnonzero(own[:: len(ops) // _SAMPLE + 1]) * (len(ops) // _SAMPLE + 1)
        threads, counts = np.unique(ops.thread[sample if len(sample) else own], return_counts=True)
        own &= ops.thread == threads[counts.argmax()]
        rows = slice(None) if own.all() else own
        return ops.site[rows], ops.name[rows], ops.begin_ns[rows], ops.end_ns[rows]
    recent = blocks.alloc_ns >= trace.processes[process].detail_from_ns
    new = np.flatnonzero((blocks.process == process) & (blocks.origin != Origin.EARLIER) & recent)
    new = new[np.argsort(blocks.alloc_ns[new], kind="stable")]
    return blocks.site[new], np.zeros_like(new), blocks.alloc_ns[new], blocks.alloc_ns[new]


def _frees_before(trace: Trace, process: int, times: Column) -> Column:
    """For each of these sorted times, how many blocks the process has freed since the first."""
    blocks = trace.blocks
    rows = np.flatnonzero((times[0] < blocks.free_ns) & (blocks.free_ns <= times[-1]))
    return np.searchsorted(np.sort(blocks.free_ns[rows[blocks.process[rows] == process]]), times)


def _iterations(
    trace: Trace, process: int, sites: Column, names: Column, times: Column, setup: Column
) -> tuple[Column, int]:
    """The events that begin the iterations, and the last event of the loop."""
    # A point in the program is a site and an operator: one line often runs several.
    used = np.zeros(int(names.max(initial=0)) + 1, bool)
    used[names] = True
    width = max(int(used.sum()), 1)
    points = sites * np.int64(width) + (np.cumsum(used, dtype=np.int32) - 1)[names]
    count = np.bincount(points, minlength=len(setup) * width)
    repeats = (count >= _MIN_ITERATIONS) & ~np.repeat(setup, width)
    if not repeats.any():
        return np.zeros(0, np.int64), 0
    first, last = np.zeros_like(count), np.zeros_like(count)
    events = np.arange(len(points), dtype=np.int32)
    last[points], first[points[::-1]] = events, events[::-1]
    reach = np.where(repeats, (last - first) * count / np.maximum(count - 1, 1), 0)
    in_loop = reach >= SAME_LOOP * min(reach.max(), len(points))
    # The head is the point that begins an iteration. An outer loop's first line runs before
    # anything in its inner loops.
    head = np.flatnonzero(in_loop)[first[in_loop].argmin()]
    starts = np.flatnonzero(points == head)

    end = int(last[in_loop].max())
    if len(outer := _outer_iterations(trace, process, sites[: end + 1], times, starts)):
        return outer, end

    # Where the source does not tell, the head is in an inner loop (one that loads the samples of a
    # batch, say) if most of the loop's points run less often. Occasional logging is a minority.
    rarer = in_loop & (2 * count <= count[head])
    if 2 * rarer.sum() > in_loop.sum():
        usual = np.bincount(count[rarer]).argmax()
        if len(starts) % usual == 0:
            starts = starts[:: len(starts) // usual]
        else:
            anchors = np.flatnonzero(points == np.flatnonzero(rarer & (count == usual))[0])
            starts = _first_after_each(starts, anchors[:-1])
    else:
        starts = starts[:: _repeats_in_a_pass(trace, process, times, starts)]
    return starts, end


def _first_after_each(events: Column, anchors: Column) -> Column:
    """The first of all the events, and the first after each anchor."""
    after = np.searchsorted(events, anchors)
    return events[np.unique(np.append(0, after[after < len(events)]))]


def _outer_iterations(
    trace: Trace, process: int, sites: Column, times: Column, heads: Column
) -> Column:
    """Those of `heads` that begin an outer loop's iterations, if the source has loops in loops."""
    head = trace.sites[sites[heads[0]]]
    loops = _loops_around(trace, process, head.stack)
    own = trace.processes[process]
    ran_to_end = own.state == "finished" and not own.exit_status and not own.detail_from_ns
    runs = 1  # of the outer loop
    for outer, inner in pairwise(loops):
        runs *= outer.iterations
        if runs > 0 and ran_to_end and len(heads) % runs == 0:
            period = len(heads) // runs
        elif head.module:  # each layer has its own sites, so the head need not repeat in `inner`
            break
        elif inner.iterations > 0 and inner is loops[-1]:
            repeats = _repeats_in_a_pass(trace, process, times, heads)
            period = repeats * inner.iterations if repeats % inner.iterations else repeats
        else:
            period = _period_of_frees(trace, process, times[heads[:_SAMPLE]])
        between = np.array(
            [
                any(map(outer.contains, site.stack)) and not any(map(inner.contains, site.stack))
                for site in trace.sites
            ]
        )
        starts = _first_after_each(heads, np.flatnonzero(between[sites]))
        if period and np.isin(starts, heads[::period]).all():  # the outer lines may run seldom
            starts = heads[::period]
        fewest = min(_MIN_OUTER_ITERATIONS, len(heads) / len(starts))
        if len(starts) >= max(_MIN_ITERATIONS, fewest):
            return starts
    return heads[:0]


def _loops_around(trace: Trace, process: int, stack: tuple[Frame, ...]) -> list[_Loop]:
    """The outermost comes first."""
    files = {note.data.file: note.data.loops for note in notes_of(trace, Loops, process)}
    loops = [_Loop(file, *row) for file, rows in files.items() for row in rows]
    # A comprehension's own frame is inside the same loops as its caller's.
    rows = (row for f in reversed(stack) for row, loop in enumerate(loops) if loop.contains(f))
    return [loops[row] for row in dict.fromkeys(rows)]


def _period_of_frees(trace: Trace, process: int, times: Column) -> int:
    """After how many of these times a burst of frees recurs, as when a list is dropped; or 0."""
    frees = np.diff(_frees_before(trace, process, times))
    gaps = np.diff(np.flatnonzero(frees > np.median(frees) + 1))
    return int(gaps[0]) if len(gaps) and (gaps == gaps[0]).all() else 0


def _repeats_in_a_pass(trace: Trace, process: int, times: Column, events: Column) -> int:
    """How often a line passes one point each time it runs, as `x * 2 + 1` allocates four times.

    It shows as a rhythm: in which of the events come straight after another, and in the frees.
    """
    events = events[:1000]
    frees = _frees_before(trace, process, times[events])
    beats = np.where(np.diff(events) == 1, np.diff(frees), -1)
    for period in range(1, min(_MOST_REPEATS, len(events) // _MIN_ITERATIONS) + 1):
        steady = beats[period:]  # the first pass has no earlier result to free
        if len(steady) > period and np.mean(steady[period:] == steady[:-period]) > _STEADY:
            return period
    return 1


def main_steps(trace: Trace) -> Steps:
    """Those of the process that marks most, or else of the first: a worker has its own loop."""
    if len(trace.processes) < 2:
        return trace.steps
    counts = np.bincount(trace.steps.process, minlength=len(trace.processes))
    marked = counts * [process.marks_steps for process in trace.processes]
    main = marked.argmax() if marked.any() else (counts > 0).argmax()
    return trace.steps.of(int(main))
