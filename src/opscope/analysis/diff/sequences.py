"""Put the operators of two runs side by side, and find where they part."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from opscope.analysis.diff.align import align
from opscope.analysis.diff.results import MAX_DIFFERENCES, Alignment, Difference, Entry, Pair
from opscope.analysis.diff.window import Window
from opscope.analysis.results import Place, place
from opscope.analysis.timeline import replay_rows
from opscope.common.paths import file_name
from opscope.log.codes import Origin
from opscope.trace.lookup import at_rows, step_at
from opscope.trace.model import NEVER, Steps
from opscope.trace.table import Column, Pool


@dataclass(eq=False)
class Sequence:
    """What one process did, in order."""

    window: Window
    names: Pool  # shared by both sides
    name: Column
    site: Column
    time_ns: Column
    allocated: Column
    level: Column

    def __len__(self) -> int:
        return len(self.name)

    def first(self, count: int) -> Sequence:
        columns = (self.name, self.site, self.time_ns, self.allocated, self.level)
        return Sequence(self.window, self.names, *(column[:count] for column in columns))

    def entry(self, index: int) -> Entry:
        trace = self.window.trace
        return Entry(
            index=int(index),
            name=self.names[self.name[index]],
            location=place(trace.sites[self.site[index]].location),
            step=step_at(trace, self.time_ns[index], self.window.process),
            allocated_bytes=int(self.allocated[index]),
            level_bytes=int(self.level[index]),
        )


@dataclass(eq=False)
class Aligned:
    of: str
    a: Sequence
    b: Sequence
    in_a: Column  # the positions of the matched items
    in_b: Column
    thorough: bool

    def rows(self) -> tuple[Column, Column]:
        """Every item of both, in order: its position in each, or -1."""
        only_a, only_b = _unmatched(self.a, self.in_a), _unmatched(self.b, self.in_b)
        after = [np.searchsorted(self.in_a, only_a), np.searchsorted(self.in_b, only_b)]
        order = np.argsort(np.concatenate([*after, np.arange(len(self.in_a))]), kind="stable")
        a = np.concatenate([only_a, np.full(len(only_b), -1), self.in_a])
        b = np.concatenate([np.full(len(only_a), -1), only_b, self.in_b])
        return a[order], b[order]


def align_windows(a: Window, b: Window, lines: dict[Place, Place]) -> Aligned | None:
    """Align the first that both have of operators, kernels and allocations."""
    for of in ("operators", "kernels", "allocations"):
        names = Pool("")
        first, second = _sequence(a, of, names, lines), _sequence(b, of, names, None)
        if first is not None and second is not None:
            in_a, in_b, thorough = align(
                first.name, second.name, *_cuts(first, second), loosely=True
            )
            if (a.folded or b.folded) and len(in_a):  # the two were cut off at different points
                first, second = first.first(in_a[-1] + 1), second.first(in_b[-1] + 1)
            return Aligned(of, first, second, in_a, in_b, thorough)
    return None


def _sequence(
    window: Window, of: str, names: Pool, lines: dict[Place, Place] | None
) -> Sequence | None:
    trace, blocks = window.trace, window.trace.blocks
    table = trace.kernels if of == "kernels" else trace.ops
    if of == "allocations":
        begin = end = blocks.alloc_ns
        own = (blocks.process == window.process) & (blocks.origin != Origin.INHERITED)
    else:
        begin, end, own = table.begin_ns, table.end_ns, table.process == window.process
    whole_until = window.folded[0][0] if window.folded else NEVER
    rows = np.flatnonzero(own & window.holds(begin) & (end <= whole_until))
    if not len(rows):
        return None
    if (np.diff(begin[rows]) < 0).any():
        rows = rows[np.argsort(begin[rows], kind="stable")]

    if of == "allocations":
        site, size = blocks.site[rows], blocks.size[rows]
        labels = [_label(place(each.location), lines) for each in trace.sites]
        name = np.array([names.add(label) for label in labels], np.int32)[site]
    else:
        name = np.array([names.add(text) for text in trace.strings], np.int32)[table.name[rows]]
        if of == "kernels":
            site, size = at_rows(trace.ops.site, trace.kernels.op[rows]), np.zeros_like(rows)
        else:
            by_op = np.bincount(blocks.op + 1, blocks.size, len(trace.ops) + 1)[1:]
            site, size = trace.ops.site[rows], by_op[rows].astype(np.int64)
    return Sequence(window, names, name, site, begin[rows], size, _levels(window, end[rows]))


def _label(at: Place | None, lines: dict[Place, Place] | None) -> str:
    """An allocation has no name, so it goes by its line, as the second run numbers it."""
    if at is None or (lines is not None and at not in lines):
        return "allocation"
    at = lines[at] if lines else at
    return f"allocation at {file_name(at.file)}:{at.line}"


def _levels(window: Window, time_ns: Column) -> Column:
    trace = window.trace
    own = (trace.blocks.process == window.process) & (trace.blocks.origin != Origin.INHERITED)
    curves = list(window.timelines.values())
    if len(trace.processes) > 1 and own.any():  # other processes run at their own pace
        blocks = trace.blocks
        curves = [replay_rows(blocks, own)]
    levels = np.zeros(len(time_ns), np.int64)
    for curve in curves:
        levels += curve.at(time_ns) - curve.at(window.begin_ns)
    return levels


def _cuts(a: Sequence, b: Sequence) -> tuple[Column, Column]:
    """The ends of the steps that both have. An inferred step is too loose to hold to."""
    ends = []
    for window in (a.window, b.window):
        trace, process = window.trace, window.process
        usable = window.step is None and trace.processes[process].marks_steps
        ends.append(trace.steps.of(process) if usable else Steps())
    _, i, j = np.intersect1d(ends[0].number, ends[1].number, return_indices=True)
    in_a, in_b = (np.sort(steps.end_ns[rows]) for steps, rows in zip(ends, (i, j), strict=True))
    return np.searchsorted(a.time_ns, in_a), np.searchsorted(b.time_ns, in_b)


def describe(aligned: Aligned) -> Alignment:
    a, b, in_a, in_b = aligned.a, aligned.b, aligned.in_a, aligned.in_b
    result = Alignment(
        of=aligned.of, matched=len(in_a), only_a=len(a) - len(in_a), only_b=len(b) - len(in_b)
    )
    only_a, only_b = _unmatched(a, in_a), _unmatched(b, in_b)
    first = min(only_a[:1].tolist() + only_b[:1].tolist(), default=None)
    if first is not None:  # up to there, both have the same positions
        result.first_difference = Pair(
            a.entry(first) if first in only_a[:1] else None,
            b.entry(first) if first in only_b[:1] else None,
        )
    resized = a.allocated[in_a] != b.allocated[in_b]
    parted = resized | (a.level[in_a] != b.level[in_b])
    result.first_memory_difference = _first_memory_difference(aligned, parted, only_a, only_b)
    differences = [
        *_grouped(a, only_a, b, None),
        *_grouped(a, None, b, only_b),
        *_grouped(a, in_a[resized], b, in_b[resized]),
    ]
    differences.sort(key=lambda d: (-abs(d.b_allocated_bytes - d.a_allocated_bytes), -d.count))
    result.differences = differences[:MAX_DIFFERENCES]
    return result


def _unmatched(sequence: Sequence, matched: Column) -> Column:
    alone = np.ones(len(sequence), bool)
    alone[matched] = False
    return np.flatnonzero(alone)


def _first_memory_difference(
    aligned: Aligned, parted: Column, only_a: Column, only_b: Column
) -> Pair | None:
    a, b = aligned.a, aligned.b
    # Each candidate comes with the number of matched items before it.
    candidates: list[tuple[int, Pair]] = []
    for i in only_a[a.allocated[only_a] > 0][:1]:
        candidates.append((int(np.searchsorted(aligned.in_a, i)), Pair(a.entry(i), None)))
    for j in only_b[b.allocated[only_b] > 0][:1]:
        candidates.append((int(np.searchsorted(aligned.in_b, j)), Pair(None, b.entry(j))))
    if parted.any():
        k = int(parted.argmax())
        candidates.append((k, Pair(a.entry(aligned.in_a[k]), b.entry(aligned.in_b[k]))))
    return min(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def _grouped(
    a: Sequence, in_a: Column | None, b: Sequence, in_b: Column | None
) -> Iterator[Difference]:
    side, rows = (a, in_a) if in_b is None else (b, in_b)
    places = Pool()
    lines = np.array([places.add(site.location) for site in side.window.trace.sites])
    keys = lines[side.site[rows]] * len(side.names) + side.name[rows]
    _, firsts, group, counts = np.unique(
        keys, return_index=True, return_inverse=True, return_counts=True
    )
    a_bytes, b_bytes = (
        np.zeros(len(counts)) if at is None else np.bincount(group, sequence.allocated[at])
        for sequence, at in ((a, in_a), (b, in_b))
    )
    for k in np.lexsort((-counts, -abs(b_bytes - a_bytes)))[:MAX_DIFFERENCES]:
        first_a = None if in_a is None else a.entry(in_a[firsts[k]])
        first_b = None if in_b is None else b.entry(in_b[firsts[k]])
        yield Difference(
            name=side.names[keys[firsts[k]] % len(side.names)],
            only_in="a" if in_b is None else "b" if in_a is None else None,
            count=int(counts[k]),
            a_allocated_bytes=int(a_bytes[k]),
            b_allocated_bytes=int(b_bytes[k]),
            first=Pair(first_a, first_b),
        )
